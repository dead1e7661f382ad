//! Accepting links and streams. Each has its own task, so a slow or broken peer holds up nobody else.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use baton_protocol::{BootId, Request};
use quinn::Connecting;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::timeout;

use crate::liveness::Pulse;
use crate::stream::{Deliveries, frame};
use crate::{LinkError, Stream};

/// Links and handshakes together: far more than the peers of any one process.
const LINKS_MAX: usize = 8192;
/// Past this many links a dialler must first show that it owns its address, so forged packets cannot fill the rest.
const UNVALIDATED_LINKS_MAX: usize = 256;
/// Requests that have been read and wait for `accept`. Further ones wait on their streams, which are limited too.
const QUEUE_LENGTH: usize = 1024;
/// A peer sends its request as it opens the stream, so this need only cover the largest message on a busy link.
const REQUEST_WAIT: Duration = Duration::from_secs(30);

/// The first thing that the accepting end says. It also tells the dialler that its own proof was accepted.
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub(crate) boot: BootId,
}

pub(crate) struct Inbound {
    queue: Mutex<mpsc::Receiver<(Request, Stream)>>,
    stopped: watch::Sender<bool>,
}

impl Inbound {
    pub(crate) fn start(quic: quinn::Endpoint, boot: BootId, pulse: Pulse, deliveries: Deliveries) -> Self {
        let (requests, queue) = mpsc::channel(QUEUE_LENGTH);
        tokio::spawn(Acceptor { boot, pulse, deliveries, requests }.accept_links(quic));
        Self { queue: Mutex::new(queue), stopped: watch::Sender::new(false) }
    }

    pub(crate) async fn next(&self) -> Option<(Request, Stream)> {
        tokio::select! {
            biased;
            () = self.stopped() => None,
            next = async { self.queue.lock().await.recv().await } => next,
        }
    }

    pub(crate) fn stop(&self) {
        self.stopped.send_replace(true);
    }

    pub(crate) async fn stopped(&self) {
        self.stopped.subscribe().wait_for(|&stopped| stopped).await.ok();
    }
}

#[derive(Clone)]
struct Acceptor {
    boot: BootId,
    pulse: Pulse,
    deliveries: Deliveries,
    requests: mpsc::Sender<(Request, Stream)>,
}

impl Acceptor {
    async fn accept_links(self, quic: quinn::Endpoint) {
        while let Some(incoming) = quic.accept().await {
            let (links, address) = (quic.open_connections(), incoming.remote_address());
            if links >= LINKS_MAX {
                incoming.refuse();
            } else if links >= UNVALIDATED_LINKS_MAX && !incoming.remote_address_validated() {
                incoming.retry().ok();
            } else {
                // Accepted here rather than in the task, so that the next count includes it.
                let Ok(handshake) = incoming.accept() else { continue };
                let acceptor = self.clone();
                tokio::spawn(async move {
                    let Err(error) = acceptor.accept_streams(handshake, address).await;
                    // Strangers can cause this at will. It is the dialler that reports a wrong secret.
                    tracing::debug!("a link from a peer ended: {error}");
                });
            }
        }
    }

    async fn accept_streams(&self, handshake: Connecting, address: SocketAddr) -> Result<Infallible, LinkError> {
        let lost = |error| LinkError::lost(address, error);
        let link = handshake.await.map_err(lost)?;
        let greeting = frame(&Greeting { boot: self.boot })?;
        let written = link.open_uni().await.map_err(lost)?.write_all(&greeting).await;
        written.map_err(|error| LinkError::writing(address, error))?;
        let mut beats = pin!(self.pulse.keep(&link));
        loop {
            let halves = tokio::select! {
                halves = link.accept_bi() => halves.map_err(lost)?,
                never = &mut beats => match never {},
            };
            let stream = Stream::new(halves, address, self.deliveries.clone());
            tokio::spawn(read_request(stream, address, self.requests.clone()));
        }
    }
}

async fn read_request(mut stream: Stream, address: SocketAddr, requests: mpsc::Sender<(Request, Stream)>) {
    match timeout(REQUEST_WAIT, stream.receiver.recv()).await {
        Ok(Ok(request)) => {
            // Waiting no longer than the peer does is what lets the limit on its streams bound these tasks.
            let abandoned = stream.sender.closed();
            tokio::select! {
                biased;
                room = requests.reserve() => room.map_or((), |room| room.send((request, stream))),
                () = abandoned => {}
            }
        }
        Ok(Err(error @ (LinkError::Malformed(_) | LinkError::TooLarge(_)))) => {
            tracing::warn!("refused a request from {address}: {error}");
        }
        // The peer gave up first.
        Ok(Err(_)) => {}
        Err(_) => tracing::warn!("{address} opened a stream and sent no request within {REQUEST_WAIT:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Endpoint, EndpointConfig, Secret};

    #[tokio::test]
    async fn slow_junk_and_unknown_requests_hold_up_no_others() {
        let secret = Secret::from_bytes(b"the secret of this mesh").unwrap();
        let bind = ([127, 0, 0, 1], 0).into();
        let config = EndpointConfig { bind, advertise: None, secret, peer_timeout: Duration::from_secs(60) };
        let (client, server) = (Endpoint::bind(config.clone()).unwrap(), Endpoint::bind(config).unwrap());
        let link = client.dial(server.peer().address).await.unwrap();

        let (mut slow, _reply) = link.open_bi().await.unwrap();
        let late = frame(&Request::WatchLoad).unwrap();
        slow.write_all(&late[..6]).await.unwrap();
        for refused in [vec![0xff; 64], vec![0, 0, 0, 1, 0xff], frame(&"FromALaterVersion").unwrap()] {
            let (mut request, mut reply) = link.open_bi().await.unwrap();
            request.write_all(&refused).await.unwrap();
            assert!(matches!(reply.read(&mut [0]).await, Err(quinn::ReadError::Reset(_))));
        }
        let _prompt = client.open_on(&link, &Request::Status).await.unwrap();
        assert_eq!(server.accept().await.unwrap().0, Request::Status);
        slow.write_all(&late[6..]).await.unwrap();
        assert_eq!(server.accept().await.unwrap().0, Request::WatchLoad);
    }
}
