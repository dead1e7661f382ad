//! `baton drain`.

use std::io::{self, Write};

use anyhow::{Context, Result};
use baton_mesh::{Request, Status};
use clap::Args;

use super::{ClientFlags, SecretFlags};

#[derive(Args)]
pub(crate) struct DrainFlags {
    /// The worker's id, as `baton status` shows it
    worker: String,
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    secret: SecretFlags,
}

/// The order goes straight to the worker, over a link that proves the mesh secret. Its `--drain-timeout` bounds the wait.
pub(crate) async fn drain(DrainFlags { worker, client, secret }: DrainFlags) -> Result<()> {
    let peer = client.client().find(&worker)?;
    let endpoint = secret.dial(peer)?;
    let answer = async { endpoint.open(peer, &Request::Drain).await?.receiver.recv().await };
    let answer: Result<Status, _> = answer.await;
    endpoint.close().await;
    let report = match answer.with_context(|| format!("cannot drain {worker}"))?.load.running {
        0 => format!("{worker} has drained, and is exiting."),
        left => {
            format!("{worker} ran out of time and is exiting. Other workers will recompute its last {left} requests.")
        }
    };
    Ok(writeln!(io::stdout(), "{report} If it runs under Kubernetes or systemd, they may start it again.")?)
}
