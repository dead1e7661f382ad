//! `baton doctor`. Each check is a function that reads facts and another that judges them.

mod etcd;
mod finding;
mod gpu;
mod network;
mod peer;
mod rdma;
mod secret;

use std::io::{self, Write};

use anyhow::{Result, bail};
use clap::Args;

use crate::client::ClientFlags;
use crate::flags::{MeshFlags, TransferFlags};
use finding::{Finding, Verdict};

#[derive(Args)]
pub(crate) struct Flags {
    /// Check the link to this worker instead of this host. The router at --url says where it is
    #[arg(long, value_name = "WORKER")]
    peer: Option<String>,
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    mesh: MeshFlags,
    #[command(flatten)]
    transfer: TransferFlags,
}

pub(crate) async fn run(Flags { peer, client, mesh, transfer }: Flags) -> Result<()> {
    if client.names_release() {
        bail!("doctor checks the host that it runs on: in a release, run `kubectl exec POD -- baton doctor`");
    }
    let mut failures = 0;
    // Some checks take seconds, so each is shown as soon as it is done.
    let mut show = |findings: Vec<Finding>| {
        failures += findings.iter().filter(|finding| finding.verdict == Verdict::Failure).count();
        findings.iter().try_for_each(|finding| writeln!(io::stdout(), "{finding}"))
    };
    if let Some(worker) = peer {
        show(peer::check(&worker, client, mesh, transfer.config()).await)?;
    } else {
        show(gpu::check())?;
        show(rdma::check(&transfer.config()))?;
        show(network::check(&mesh))?;
        show(vec![secret::check(&mesh)])?;
        show(etcd::check(&mesh).await)?;
    }
    match failures {
        0 => Ok(()),
        1 => bail!("1 check failed"),
        _ => bail!("{failures} checks failed"),
    }
}
