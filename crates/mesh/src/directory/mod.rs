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
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;

pub use self::embedded::Embedded;
pub use self::registration::{Registration, list, reach, register};
use self::retry::STARTUP_WAIT;
use crate::LinkError;
use baton_protocol::Member;

/// The workers that are listed now, sorted by id.
pub type Members = watch::Receiver<Arc<Vec<Member>>>;

/// An etcd cluster and the way in. The files are read for every connection, so they can be replaced in place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Etcd {
    /// Its servers, as `HOST:PORT` with or without `http://` or `https://`. Without, a certificate file means TLS.
    pub urls: Vec<String>,
    /// Keeps meshes apart.
    pub prefix: String,
    /// The authorities that vouch for the servers, in PEM. The system's are used otherwise.
    pub ca_file: Option<PathBuf>,
    /// A client certificate and its key, in PEM.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Etcd(Etcd),
    /// The mesh address of a router that holds the directory.
    Router(SocketAddr),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Etcd(Etcd { urls, .. }) => write!(f, "etcd at {}", urls.join(",")),
            Self::Router(address) => write!(f, "the router at {address}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum DirectoryError {
    #[error("{location} is still unreachable after {STARTUP_WAIT:?}: {cause}; {}", match **location {
        Location::Etcd(_) => "check that etcd is running, and --etcd and its options",
        Location::Router(_) => "check that --join is the mesh address that the router printed",
    })]
    Unreachable { location: Box<Location>, cause: String },
    #[error("cannot join the router: {0}")]
    Link(LinkError),
    #[error(
        "the router at {0} turned this worker away; if it was started with --etcd, use that here instead of --join"
    )]
    TurnedAway(SocketAddr),
    #[error("--etcd {url:?} {problem}")]
    Url { url: String, problem: &'static str },
    #[error("{flag} {}: {cause}", path.display())]
    File { flag: &'static str, path: PathBuf, cause: String },
    #[error("{0} and {1} must be given together")]
    Unpaired(&'static str, &'static str),
    #[error("cannot set up TLS for etcd: {0}; check --etcd-ca-file, --etcd-cert-file and --etcd-key-file")]
    Tls(String),
    #[error("etcd refused: {0}; check --etcd-user and --etcd-password-file, and that the user may use --etcd-prefix")]
    Denied(String),
    #[error("this binary was built without the `etcd` feature; use --join, or build it with the default features")]
    BuiltWithoutEtcd,
}

impl Etcd {
    /// Follows the workers listed here, for as long as any clone of the result lives.
    ///
    /// Returns after the first snapshot. While etcd is away the last view stands, until a fresh snapshot replaces it.
    pub async fn watch(&self) -> Result<Members, DirectoryError> {
        #[cfg(feature = "etcd")]
        return etcd::watch(self.clone()).await;
        #[cfg(not(feature = "etcd"))]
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
