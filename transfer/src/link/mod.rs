//! The one link that a receiver keeps to each source, for as long as that source lives.

mod answer;
mod choose;
mod probe;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use baton_mesh::LinkError;
use baton_pages::BufferDescriptor;
use baton_protocol::{LinkStatus, Peer};
use tokio::sync::watch;
use tokio::time::sleep;

pub(crate) use answer::answer;
pub(crate) use choose::ask;
pub use probe::{Probe, probe};

use crate::node::Node;
use crate::piece::Reader;
use crate::{Error, lock};

/// A transport to one source that has passed a test read.
pub(crate) struct Link {
    pub(crate) reader: Reader,
    /// The source's pool, by offsets, if the transport reads it in place.
    pub(crate) buffers: Option<Vec<BufferDescriptor>>,
    status: LinkStatus,
    failure: watch::Sender<Option<Error>>,
}

impl Link {
    /// Retires the link if a fill's error may be its fault.
    pub(crate) fn report(&self, error: &Error) {
        if matches!(error, Error::Transport { .. } | Error::Corrupt(_)) {
            self.failure.send_replace(Some(error.clone()));
        }
    }

    fn is_sound(&self) -> bool {
        self.failure.borrow().is_none()
    }
}

/// `None` until the first attempt at a link has ended.
type Latest = Option<Result<Arc<Link>, Error>>;
type Table = Mutex<HashMap<Peer, watch::Receiver<Latest>>>;

/// A source that could not be reached is not remembered, so one glitch bans nobody.
#[derive(Clone, Default)]
pub(crate) struct Links(Arc<Table>);

impl Links {
    pub(crate) async fn get(&self, node: &Arc<Node>, source: Peer) -> Result<Arc<Link>, Error> {
        // In a task of its own, so that a caller who gives up does not fail the others.
        let start = || {
            let (publisher, latest) = watch::channel(None);
            tokio::spawn(keep(Arc::clone(node), source, publisher, Arc::downgrade(&self.0)));
            latest
        };
        let mut latest = lock(&self.0).entry(source).or_insert_with(start).clone();
        let settled =
            |latest: &Latest| latest.as_ref().is_some_and(|link| link.as_ref().map_or(true, |link| link.is_sound()));
        let outcome = latest.wait_for(settled).await.ok().and_then(|latest| latest.clone());
        outcome.unwrap_or(Err(LinkError::Closed.into()))
    }

    pub(crate) fn statuses(&self) -> Vec<LinkStatus> {
        let status = |latest: &watch::Receiver<Latest>| Some(latest.borrow().as_ref()?.as_ref().ok()?.status.clone());
        let mut statuses: Vec<_> = lock(&self.0).values().filter_map(status).collect();
        statuses.sort_by_key(|status| status.peer);
        statuses
    }
}

/// Ends with the source or with the table. The link then goes with its last fill, and frees what it has mapped.
async fn keep(node: Arc<Node>, source: Peer, publisher: watch::Sender<Latest>, table: Weak<Table>) {
    let error = tokio::select! {
        error = renew(&node, source, &publisher) => error,
        () = publisher.closed() => return,
    };
    table.upgrade().map(|table| lock(&table).remove(&source));
    publisher.send_replace(Some(Err(error)));
}

/// Makes a link, and a new one whenever that fails or a better one may be had.
async fn renew(node: &Arc<Node>, source: Peer, publisher: &watch::Sender<Latest>) -> Error {
    let (mut failed, mut logged) = (None, None);
    loop {
        let (link, mut lifeline) = match choose::choose(node, source, failed.take()).await {
            Ok((link, lifeline)) => (Arc::new(link), lifeline),
            Err(error) => return error,
        };
        if logged.replace(link.status.clone()).as_ref() != Some(&link.status) {
            let LinkStatus { peer, transport, reason, degraded } = &link.status;
            let line = format!("{} from {peer} travel by {transport}: {reason}", node.cargo.name());
            if *degraded { tracing::warn!("{line}") } else { tracing::info!("{line}") }
        }
        publisher.send_replace(Some(Ok(Arc::clone(&link))));
        let mut failure = link.failure.subscribe();
        tokio::select! {
            ended = lifeline.receiver.recv::<()>() => return ended.err().unwrap_or(LinkError::Ended).into(),
            Ok(error) = failure.wait_for(Option::is_some) => {
                failed = error.clone().map(|error| (link.reader.transport(), error));
            }
            () = sleep(node.tuning.retry_after), if link.status.degraded => {}
        }
    }
}
