//! Dialling, and the one link that is kept to each peer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use baton_protocol::{BootId, Peer};
use quinn::{ConnectError, Connection};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::inbound::Greeting;
use crate::{LinkError, Receiver};

/// TLS wants a name. Nothing checks it.
const SERVER_NAME: &str = "baton";

#[derive(Clone)]
pub(crate) struct Dialler {
    pub(crate) quic: quinn::Endpoint,
    pub(crate) peer_timeout: Duration,
    pub(crate) on_loopback: bool,
}

impl Dialler {
    /// Makes a new link, and learns who is at the other end.
    pub(crate) async fn dial(&self, address: SocketAddr) -> Result<(Connection, BootId), LinkError> {
        match timeout(self.peer_timeout, self.handshake(address)).await {
            Err(_) | Ok(Err(LinkError::Silent(_))) if self.on_loopback && !address.ip().is_loopback() => {
                Err(LinkError::BeyondLoopback(address))
            }
            outcome => outcome.unwrap_or(Err(LinkError::Silent(address))),
        }
    }

    async fn handshake(&self, address: SocketAddr) -> Result<(Connection, BootId), LinkError> {
        let connecting = self.quic.connect(address, SERVER_NAME).map_err(|error| match error {
            ConnectError::EndpointStopping => LinkError::Closed,
            ConnectError::InvalidRemoteAddress(_) => LinkError::Undialable(address),
            other => LinkError::Broken { address, cause: other.to_string() },
        })?;
        let lost = |error| LinkError::lost(address, error);
        let link = connecting.await.map_err(lost)?;
        let Greeting { boot } = Receiver::new(link.accept_uni().await.map_err(lost)?, address).recv().await?;
        Ok((link, boot))
    }

    async fn dial_peer(&self, peer: Peer) -> Result<Connection, LinkError> {
        let (link, boot) = self.dial(peer.address).await?;
        if boot == peer.boot { Ok(link) } else { Err(LinkError::Restarted(peer.address)) }
    }
}

/// The outcome of one dial, shared by all who wait for it. `None` while it is under way.
type Dial = watch::Receiver<Option<Result<Connection, LinkError>>>;

/// Live links and dials under way. A failure is not remembered, so one glitch bans nobody.
#[derive(Clone, Default)]
pub(crate) struct Links(Arc<Mutex<HashMap<Peer, Dial>>>);

impl Links {
    pub(crate) async fn get(&self, peer: Peer, dialler: &Dialler) -> Result<Connection, LinkError> {
        let mut dial = self.join_or_start(peer, dialler);
        let outcome = dial.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or(Err(LinkError::Closed))
    }

    fn join_or_start(&self, peer: Peer, dialler: &Dialler) -> Dial {
        let mut dials = self.lock();
        if let Some(dial) = dials.get(&peer).filter(|dial| !is_dead(dial)) {
            return dial.clone();
        }
        let (publisher, dial) = watch::channel(None);
        dials.insert(peer, dial.clone());

        // In a task of its own, so that a caller who gives up does not fail the others.
        let (links, dialler) = (self.clone(), dialler.clone());
        tokio::spawn(async move {
            let outcome = dialler.dial_peer(peer).await;
            publisher.send_replace(Some(outcome.clone()));
            if let Ok(link) = outcome {
                link.closed().await;
            }
            links.forget_if_dead(peer);
        });
        dial
    }

    /// A caller may have started a new dial in the dead one's place already.
    fn forget_if_dead(&self, peer: Peer) {
        let mut dials = self.lock();
        if dials.get(&peer).is_some_and(is_dead) {
            dials.remove(&peer);
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Peer, Dial>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_dead(dial: &Dial) -> bool {
    match &*dial.borrow() {
        None => false,
        Some(Ok(link)) => link.close_reason().is_some(),
        Some(Err(_)) => true,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::{Endpoint, EndpointConfig, Secret, quic};

    #[tokio::test]
    async fn callers_share_one_link_which_is_replaced_when_lost_and_forgotten_when_dead() {
        let (bind, peer_timeout) = (([127, 0, 0, 1], 0).into(), Duration::from_secs(60));
        let secret = Secret::from_bytes(b"the secret of this mesh").unwrap();
        let quic =
            quic::endpoint(quic::socket(bind).unwrap(), bind, &secret, peer_timeout, quic::Traffic::Control).unwrap();
        let dialler = Dialler { quic, peer_timeout, on_loopback: true };
        let server = Endpoint::bind(EndpointConfig { bind, advertise: None, secret, peer_timeout }).unwrap();
        let links = Links::default();

        let shared = join_all((0..50).map(|_| links.get(server.peer(), &dialler))).await;
        assert!(shared.iter().all(Result::is_ok));
        assert_eq!(dialler.quic.open_connections(), 1);

        shared[0].as_ref().unwrap().close(0u8.into(), b"");
        let second = links.get(server.peer(), &dialler).await.unwrap();
        assert_eq!((second.close_reason(), links.lock().len()), (None, 1));

        server.close().await;
        let forgotten = async {
            while !links.lock().is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(peer_timeout, forgotten).await.expect("the dead link is still kept");
    }
}
