//! A worker's side of the directory: getting listed, staying listed and leaving.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::embedded::{self, Joined};
#[cfg(feature = "etcd")]
use super::etcd;
use super::retry::{self, Failure};
use super::{DirectoryError, Location};
use crate::Endpoint;
use baton_protocol::Member;

/// A worker that cannot say goodbye in this time drops out when its lease or its link expires.
const LEAVE_WAIT: Duration = Duration::from_secs(2);

/// Keeps a worker listed. Dropping it stops the renewals, and closing the endpoint takes the worker off the list.
#[derive(Debug)]
#[must_use = "the worker is listed only while this lives"]
pub struct Registration {
    leave: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Registration {
    /// Takes the worker off the list. Waits at most two seconds for the directory.
    pub async fn leave(self) {
        self.leave.send(()).ok();
        self.task.await.ok();
    }
}

/// Checks that the directory answers, so that a worker can fail before it loads any weights.
pub async fn reach(location: &Location, endpoint: &Endpoint) -> Result<(), DirectoryError> {
    let attempt = || async {
        match location {
            Location::Router(router) => embedded::reach(*router, endpoint).await,
            #[cfg(feature = "etcd")]
            Location::Etcd(cluster) => etcd::connect(cluster).await.map(drop),
            #[cfg(not(feature = "etcd"))]
            Location::Etcd(_) => Err(DirectoryError::BuiltWithoutEtcd.into()),
        }
    };
    retry::briefly(location, attempt).await
}

/// Who is listed now, and which updates there have been.
pub async fn list(location: &Location, endpoint: &Endpoint) -> Result<baton_protocol::Listing, DirectoryError> {
    let attempt = || async {
        match location {
            Location::Router(router) => embedded::list(*router, endpoint).await,
            #[cfg(feature = "etcd")]
            Location::Etcd(cluster) => etcd::list(cluster).await,
            #[cfg(not(feature = "etcd"))]
            Location::Etcd(_) => Err(DirectoryError::BuiltWithoutEtcd.into()),
        }
    };
    retry::briefly(location, attempt).await
}

/// Returns once `member` is listed, or fails within ten seconds. From then on it is listed again, without the
/// caller's help, after any outage, lost lease or restart of the directory.
pub async fn register(
    location: &Location,
    endpoint: &Endpoint,
    member: Member,
) -> Result<Registration, DirectoryError> {
    let mut listing = retry::briefly(location, || Listing::new(location, endpoint, &member)).await?;
    let (location, endpoint) = (location.clone(), endpoint.clone());
    let (leave, asked_to_leave) = oneshot::channel();
    let task = tokio::spawn(async move {
        let stay_listed = async {
            loop {
                match listing.lost().await {
                    Failure::ShutDown => tracing::info!("{location} has shut down"),
                    cause => tracing::warn!("lost touch with {location}: {cause}; serving on, and registering again"),
                }
                listing = retry::for_ever(|| Listing::new(&location, &endpoint, &member)).await;
                tracing::info!("registered again with {location}");
            }
        };
        let asked = tokio::select! {
            biased;
            asked = asked_to_leave => asked.is_ok(),
            () = endpoint.closed() => true,
            () = stay_listed => false,
        };
        if asked {
            timeout(LEAVE_WAIT, listing.leave()).await.ok();
        }
    });
    Ok(Registration { leave, task })
}

enum Listing {
    Router(Box<Joined>),
    #[cfg(feature = "etcd")]
    Etcd(Box<etcd::Leased>),
}

impl Listing {
    async fn new(location: &Location, endpoint: &Endpoint, member: &Member) -> Result<Self, Failure> {
        match location {
            Location::Router(router) => Ok(Self::Router(Joined::new(*router, endpoint, member).await?.into())),
            #[cfg(feature = "etcd")]
            Location::Etcd(cluster) => Ok(Self::Etcd(etcd::Leased::new(cluster, member).await?.into())),
            #[cfg(not(feature = "etcd"))]
            Location::Etcd(_) => Err(DirectoryError::BuiltWithoutEtcd.into()),
        }
    }

    /// Keeps the entry alive until that fails.
    async fn lost(&mut self) -> Failure {
        match self {
            Self::Router(joined) => joined.lost().await,
            #[cfg(feature = "etcd")]
            Self::Etcd(leased) => leased.lost().await,
        }
    }

    async fn leave(self) {
        match self {
            Self::Router(joined) => joined.leave().await,
            #[cfg(feature = "etcd")]
            Self::Etcd(leased) => leased.leave().await,
        }
    }
}
