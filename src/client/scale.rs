//! `baton scale`.

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use baton_mesh::{Request, Role};
use baton_router::{MeshStatus, WorkerState};
use clap::Args;

use super::{ClientFlags, SecretFlags};
use crate::flags::{self, WORKERS_MAX};

#[derive(Args)]
pub(crate) struct ScaleFlags {
    #[arg(value_parser = flags::role())]
    role: Role,
    /// How many there should be. Those that go are drained first
    #[arg(value_parser = flags::count(0..=WORKERS_MAX))]
    count: usize,
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    secret: SecretFlags,
}

pub(crate) async fn scale(ScaleFlags { role, count, client, secret }: ScaleFlags) -> Result<()> {
    let client = client.client();
    let MeshStatus { workers, .. } = client.status()?;
    let supervisor = workers.iter().find_map(|worker| worker.status.supervisor);
    let supervisor =
        supervisor.context("this mesh has no worker that `baton up` started, so nothing here can scale it")?;
    let answer: Result<bool, String> = secret.ask(supervisor, &Request::Scale { role, count }).await?;
    if answer.map_err(|cause| anyhow!(cause))? {
        return Ok(writeln!(io::stdout(), "{role} workers: {count}, until `baton up --autoscale` changes that again")?);
    }
    client.until(|workers| {
        let ours = workers.iter().filter(|worker| worker.role == role && worker.status.supervisor == Some(supervisor));
        ours.filter(|worker| worker.state == WorkerState::Ready).count() == count
    })?;
    Ok(writeln!(io::stdout(), "{role} workers: {count}")?)
}
