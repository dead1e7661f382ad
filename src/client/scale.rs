//! `baton scale`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use baton_protocol::{Request, Role};
use baton_router::MeshStatus;
use clap::Args;

use super::{ClientFlags, SecretFlags};
use crate::flags::{self, WORKERS_MAX};

#[derive(Args)]
pub(crate) struct ScaleFlags {
    /// Routers can be scaled only in a release
    #[arg(value_parser = ["prefill", "decode", "encode", "router"])]
    role: String,
    /// How many there should be. Those that go are drained first
    #[arg(value_parser = flags::count(0..=WORKERS_MAX))]
    count: usize,
    /// How long to wait for a release's pods
    #[arg(long, default_value = "30m", value_name = "TIME", value_parser = flags::duration(0.0))]
    timeout: Duration,
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    secret: SecretFlags,
}

pub(crate) async fn scale(ScaleFlags { role, count, timeout, client, secret }: ScaleFlags) -> Result<()> {
    if let Some(release) = client.release.release() {
        return release.scale(&role, count, timeout);
    }
    let role = match role.as_str() {
        "prefill" => Role::Prefill,
        "decode" => Role::Decode,
        "encode" => Role::Encode,
        _ => bail!("`baton up` runs one router; only a Helm release, named with --release, can have more"),
    };
    let client = client.client()?;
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
        let ready: Vec<_> = ours.filter(|worker| worker.state.takes_work()).collect();
        let sizes = ready.iter().filter(|worker| worker.is_first()).map(|worker| worker.ranks());
        (sizes.clone().count(), sizes.sum()) == (count, ready.len())
    })?;
    Ok(writeln!(io::stdout(), "{role} workers: {count}")?)
}
