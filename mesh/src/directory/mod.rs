//! Who is in the mesh: kept in etcd, or by one router for the workers that join it.
//!
//! The directory is only a directory. Links and the work on them go on while it is away.

mod embedded;
#[cfg(feature = "etcd")]
mod etcd;
mod registration;
mod retry;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::watch;

pub use self::embedded::Embedded;
pub use self::registration::{Registration, reach, register};
use self::retry::STARTUP_WAIT;
use crate::{LinkError, Member};

/// The workers that are listed now, sorted by id.
pub type Members = watch::Receiver<Arc<Vec<Member>>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// Members of one etcd cluster, as `HOST:PORT` or `http://HOST:PORT`. The prefix keeps meshes apart.
    Etcd { urls: Vec<String>, prefix: String },
    /// The mesh address of a router that holds the directory.
    Router(SocketAddr),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Etcd { urls, .. } => write!(f, "etcd at {}", urls.join(",")),
            Self::Router(address) => write!(f, "the router at {address}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("{location} is still unreachable after {STARTUP_WAIT:?}: {cause}; {}", match location {
        Location::Etcd { .. } => "check --etcd, and that etcd is running",
        Location::Router(_) => "check that --join is the mesh address that the router printed",
    })]
    Unreachable { location: Location, cause: String },
    #[error("cannot join the router: {0}")]
    Link(LinkError),
    #[error(
        "the router at {0} turned this worker away; if it was started with --etcd, use that here instead of --join"
    )]
    TurnedAway(SocketAddr),
    #[error("--etcd {url:?} {problem}")]
    Url { url: String, problem: &'static str },
    #[error("this binary was built without the `etcd` feature; use --join, or build it with the default features")]
    BuiltWithoutEtcd,
}

/// Follows the workers listed in etcd, for as long as any clone of the result lives.
///
/// Returns after the first snapshot. While etcd is away the last view stands, and a fresh snapshot then replaces it.
pub async fn watch_etcd(urls: &[String], prefix: &str) -> Result<Members, DirectoryError> {
    #[cfg(feature = "etcd")]
    return etcd::watch(urls, prefix).await;
    #[cfg(not(feature = "etcd"))]
    {
        let _ = (urls, prefix);
        Err(DirectoryError::BuiltWithoutEtcd)
    }
}

/// Shows `members` to the watchers, and wakes them only for a change. Of two entries for one worker the first counts.
fn publish(view: &watch::Sender<Arc<Vec<Member>>>, members: impl Iterator<Item = Member>) {
    let mut members: Vec<_> = members.collect();
    members.sort_by(|a, b| (&a.id, a.peer.boot).cmp(&(&b.id, b.peer.boot)));
    members.dedup_by(|a, b| a.id == b.id && a.peer.boot == b.peer.boot);
    view.send_if_modified(|current| {
        let changed = **current != members;
        if changed {
            *current = Arc::new(members);
        }
        changed
    });
}
