//! `baton drain` and `baton role`. Each order goes straight to its worker, whose `--drain-timeout` bounds the wait.
//! A rank passes it on to its group.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use baton_protocol::{Request, Role, Status};
use baton_router::{MeshStatus, WorkerStatus};
use clap::Args;

use super::{ClientFlags, SecretFlags};
use crate::flags;

#[derive(Args)]
pub(crate) struct DrainFlags {
    /// The worker's id as `baton status` shows it, or the name of its pod or host
    worker: String,
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    secret: SecretFlags,
}

#[derive(Args)]
pub(crate) struct RoleFlags {
    #[command(flatten)]
    drain: DrainFlags,
    #[arg(value_parser = flags::role())]
    role: Role,
}

pub(crate) async fn drain(DrainFlags { worker, client, secret }: DrainFlags) -> Result<()> {
    if let Some(release) = client.release.release() {
        return release.order("drain", &[&worker]);
    }
    let peer = client.client()?.find(&worker)?;
    let status: Status = secret.ask(peer, &Request::Drain).await.with_context(|| format!("cannot drain {worker}"))?;
    let worker = subject(worker, &status);
    let report = match status.load.running {
        0 if status.group.is_some() => {
            format!(
                "{worker} has drained, and is exiting. If another rank ran out of time, its requests are recomputed."
            )
        }
        0 => format!("{worker} has drained, and is exiting."),
        left => format!("{worker} ran out of time and is exiting. Others will recompute its last {left} requests."),
    };
    let undone = if status.supervisor.is_some() {
        " `baton up` replaces it only if it was the last decode worker."
    } else {
        " Kubernetes or systemd, if it runs under one, will start it again."
    };
    Ok(writeln!(io::stdout(), "{report}{undone}")?)
}

pub(crate) async fn role(RoleFlags { drain: DrainFlags { worker, client, secret }, role }: RoleFlags) -> Result<()> {
    if let Some(release) = client.release.release() {
        return release.order("role", &[&worker, &role.to_string()]);
    }
    let client = client.client()?;
    let (peer, MeshStatus { workers, .. }) = (client.find(&worker)?, client.status()?);
    let named = workers.iter().find(|other| other.boot == peer.boot).with_context(|| format!("{worker} has left"))?;
    if named.role == role {
        return Ok(writeln!(io::stdout(), "{worker} is a {role} worker already.")?);
    }
    ensure!(named.role != Role::Encode, "{worker} has loaded only a vision tower, so it can take no other role");
    let others = workers.iter().filter(|other| !other.is_with(named) && other.state.takes_work());
    let decoders_left = others.filter(|other| other.role == Role::Decode).count();
    ensure!(role == Role::Decode || decoders_left > 0, "{worker} is the only decode worker, and a mesh needs one");

    let status: Status =
        secret.ask(peer, &Request::Become(role)).await.with_context(|| format!("cannot change {worker}"))?;
    let has_changed = |other: &&WorkerStatus| other.is_with(named) && other.role == role;
    client.until(|workers| workers.iter().filter(has_changed).count() == named.ranks())?;
    let worker = subject(worker, &status);
    let undone =
        if status.supervisor.is_some() { "" } else { " If it or its pod restarts, it takes its old role again." };
    Ok(writeln!(io::stdout(), "{worker} is now a {role} worker, with its weights and its cache.{undone}")?)
}

/// Who has followed an order that was given to `worker`.
fn subject(worker: String, status: &Status) -> String {
    match status.group {
        Some(seat) => format!("{worker}'s group of {} ranks", seat.size),
        None => worker,
    }
}
