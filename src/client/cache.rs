//! `baton cache clear`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use baton_protocol::{Peer, Request};
use baton_router::{MeshStatus, WorkerStatus};
use baton_store::{Cleared, Location};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Subcommand};
use futures_util::{StreamExt, stream};

use super::{ClientFlags, SecretFlags, printable};

const WORKERS_AT_ONCE: usize = 16;

#[derive(Subcommand)]
pub(crate) enum CacheCommand {
    /// Forget every cached page: on each worker's device and host, and in its store
    Clear(ClearFlags),
}

#[derive(Args)]
pub(crate) struct ClearFlags {
    /// Clear just this store, a folder or s3://BUCKET[/PREFIX]. It needs no running mesh
    #[arg(long, value_name = "URL_OR_FOLDER")]
    kv_store: Option<Location>,
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    secret: SecretFlags,
}

pub(crate) async fn cache(
    CacheCommand::Clear(ClearFlags { kv_store, client, secret }): CacheCommand,
    matches: &ArgMatches,
) -> Result<()> {
    // A variable that is set for the workers' sake must not leave their own caches uncleared.
    let clear = matches.subcommand_matches("cache").and_then(|cache| cache.subcommand_matches("clear"));
    let is_typed = clear.is_some_and(|clear| clear.value_source("kv_store") == Some(ValueSource::CommandLine));
    if let Some(store) = kv_store.as_ref().filter(|_| is_typed) {
        return clear_store(store);
    }
    if let Some(release) = client.release.release() {
        return release.order("cache clear", &[]);
    }
    match (client.client()?.status::<MeshStatus>(), kv_store) {
        (Ok(status), _) => clear_workers(&status.workers, &secret).await,
        (Err(error), Some(store)) => {
            tracing::warn!("only the store is cleared: {error:#}");
            clear_store(&store)
        }
        (Err(error), None) => Err(error.context("without --kv-store, a cache is cleared through its mesh")),
    }
}

fn clear_store(store: &Location) -> Result<()> {
    let Cleared { pages, bytes } = store.clear()?;
    Ok(writeln!(io::stdout(), "Removed {} ({:.1} MB) from {store}.", counted(pages, "page"), bytes as f64 / 1e6)?)
}

async fn clear_workers(workers: &[WorkerStatus], secret: &SecretFlags) -> Result<()> {
    ensure!(!workers.is_empty(), "the mesh has no workers; --kv-store clears a store without them");
    let answers = stream::iter(workers).map(|worker| clear_worker(worker, secret)).buffered(WORKERS_AT_ONCE);
    let failures: Vec<String> = answers.filter_map(std::future::ready).collect().await;
    let all = counted(workers.len() as u64, "worker");
    ensure!(failures.is_empty(), "cannot clear the cache of {} of {all}: {}", failures.len(), failures.join("; "));
    Ok(writeln!(io::stdout(), "Cleared the cache of {all}, in every tier.")?)
}

/// Says what went wrong, if anything did.
async fn clear_worker(worker: &WorkerStatus, secret: &SecretFlags) -> Option<String> {
    let answer = secret.ask(Peer { boot: worker.boot, address: worker.address }, &Request::ClearCache).await;
    let answer: Result<(), String> = answer.unwrap_or_else(|error| Err(format!("{error:#}")));
    answer.err().map(|why| printable(&format!("{}: {why}", worker.id)))
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
