//! The sources that this worker cannot reach. A router may well reach both, so it has to be told.

use std::time::Duration;

use baton_mesh::{Endpoint, LinkError};
use baton_protocol::{Peer, Request, Status};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// The pause between tries at a lost source.
const PROBE_PAUSE: Duration = Duration::from_millis(500);
/// How long a lost source is tried. Most have died. If this one has not, the next fill from it starts the tries again.
const PROBE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Default)]
pub(crate) struct Reachability(watch::Sender<Vec<Peer>>);

impl Reachability {
    pub(crate) fn unreachable(&self) -> Vec<Peer> {
        self.0.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Vec<Peer>> {
        self.0.subscribe()
    }

    /// Lists `source` until it answers again. The tries are made in the background, so that no request waits for one.
    pub(crate) fn lost(&self, endpoint: &Endpoint, source: Peer) {
        let is_new = self.0.send_if_modified(|sources| {
            let is_new = !sources.contains(&source);
            if is_new {
                sources.push(source);
            }
            is_new
        });
        if !is_new {
            return;
        }
        let (sources, endpoint) = (self.0.clone(), endpoint.clone());
        tokio::spawn(async move {
            let probing = async {
                while probe(&endpoint, source).await.is_err() {
                    sleep(PROBE_PAUSE).await;
                }
            };
            if timeout(PROBE_TIMEOUT, probing).await.is_ok() {
                tracing::info!("the worker at {} answers again", source.address);
            }
            sources.send_modify(|sources| sources.retain(|&other| other != source));
        });
    }
}

async fn probe(endpoint: &Endpoint, source: Peer) -> Result<Status, LinkError> {
    endpoint.open(source, &Request::Status).await?.receiver.recv().await
}
