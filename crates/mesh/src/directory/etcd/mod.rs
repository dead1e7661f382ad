//! The directory in etcd: one record a worker, under a lease.

mod access;
mod lease;
mod record;
mod view;

use std::error::Error;
use std::time::Duration;

use baton_protocol::{Listing, Member};
use etcd_client::{Client, GetOptions};
use tokio::task::JoinSet;
use tokio::time::timeout;

pub(super) use self::lease::Leased;
pub(super) use self::view::watch;
use super::retry::Failure;
use super::{DirectoryError, Etcd};

/// Covers a leader election. A server that takes longer is given up for another.
const CALL_WAIT: Duration = Duration::from_secs(3);
/// How etcd words its refusals. Their status codes are shared with errors that pass.
const DENIALS: [&str; 3] = ["authentication failed", "permission denied", "user name is empty"];

/// A client of whichever server first answers a read, which only one that is in touch with a quorum can do.
///
/// A client of all the servers would go on sending a share of its calls to a dead one.
pub(super) async fn connect(cluster: &Etcd) -> Result<Client, Failure> {
    let mut attempts = JoinSet::new();
    for (url, options) in access::servers(cluster)? {
        let folder = record::folder(&cluster.prefix);
        attempts.spawn(async move {
            let mut client = call(Client::connect([url], Some(options))).await?;
            probe(&mut client, &folder).await?;
            Ok(client)
        });
    }
    let mut failure = no_answer();
    while let Some(Ok(attempt)) = attempts.join_next().await {
        match attempt {
            Ok(client) => return Ok(client),
            Err(_) if matches!(failure, Failure::Lasting(_)) => {}
            Err(latest) => failure = latest,
        }
    }
    Err(failure)
}

pub(super) async fn list(cluster: &Etcd) -> Result<Listing, Failure> {
    let client = connect(cluster).await?;
    let live = read_all(&client, record::folder(&cluster.prefix)).await?;
    Ok(Listing { live, updated: read_all(&client, record::updates_folder(&cluster.prefix)).await? })
}

async fn read_all(client: &Client, prefix: String) -> Result<Vec<Member>, Failure> {
    let mut store = client.kv_client().max_decoding_message_size(view::SNAPSHOT_BYTES_MAX);
    let records = call(store.get(prefix, Some(GetOptions::new().with_prefix()))).await?;
    Ok(records.kvs().iter().filter_map(|stored| record::decode(stored.value()).ok()).collect())
}

/// Keeps a worker's record beyond its death, if it has the latest update.
async fn remember(client: &mut Client, cluster: &Etcd, member: &Member) -> Result<(), Failure> {
    let (Some(folder), updated @ Some(_)) = (member.provenance.folder, member.provenance.updated_us()) else {
        return Ok(());
    };
    let key = format!("{}{folder}", record::updates_folder(&cluster.prefix));
    if read_all(client, key.clone()).await?.iter().all(|known| known.provenance.updated_us() < updated) {
        call(client.put(key, record::encode(member), None)).await?;
    }
    Ok(())
}

/// What the cheapest read of one key shows.
struct Probe {
    exists: bool,
    revision: i64,
}

async fn probe(client: &mut Client, key: &str) -> Result<Probe, Failure> {
    let reply = call(client.get(key, Some(GetOptions::new().with_count_only()))).await?;
    Ok(Probe { exists: reply.count() > 0, revision: reply.header().map_or(0, |header| header.revision()) })
}

async fn call<T>(call: impl Future<Output = Result<T, etcd_client::Error>>) -> Result<T, Failure> {
    Ok(timeout(CALL_WAIT, call).await.map_err(|_| no_answer())??)
}

fn no_answer() -> Failure {
    Failure::Passing(format!("no answer within {CALL_WAIT:?}"))
}

impl From<etcd_client::Error> for Failure {
    /// Keeps the innermost cause, such as "Connection refused", and leaves out gRPC's layers around it.
    fn from(error: etcd_client::Error) -> Self {
        let innermost = |error: &dyn Error| {
            std::iter::successors(error.source(), |&cause| cause.source()).last().map(ToString::to_string)
        };
        match &error {
            etcd_client::Error::GRpcStatus(status) => {
                let message = status.message().trim_start_matches("etcdserver: ");
                if DENIALS.iter().any(|denial| message.starts_with(denial)) {
                    return DirectoryError::Denied(message.into()).into();
                }
                Self::Passing(innermost(status).unwrap_or_else(|| message.into()))
            }
            // Nothing has been dialled when this comes, so it is about the certificates.
            etcd_client::Error::TransportError(cause) => {
                DirectoryError::Tls(innermost(cause).unwrap_or_else(|| cause.to_string())).into()
            }
            other => Self::Passing(other.to_string()),
        }
    }
}
