//! A lane is a thread with a QUIC endpoint to itself.
//!
//! A packet is then received, decrypted, copied and summed on one core, and however busy the lanes are, the worker's
//! own endpoint, socket and threads are free for control.

use std::sync::mpsc;
use std::thread;

use baton_mesh::{Endpoint, Stream};
use baton_protocol::{Peer, Request};
use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;

use crate::{Error, Transport};

#[derive(Clone)]
pub(crate) struct Lane {
    pub(crate) endpoint: Endpoint,
    pub(super) runtime: Handle,
}

/// Dropping it closes the lanes and ends their threads.
pub(crate) struct Running(watch::Sender<()>);

pub(crate) fn start(endpoint: &Endpoint, count: usize) -> Result<(Vec<Lane>, Running), Error> {
    let running = Running(watch::Sender::new(()));
    let lanes = (1..).take(count).map(|nth| Lane::start(endpoint.clone(), nth, running.0.subscribe()));
    Ok((lanes.collect::<Result<_, _>>().map_err(|reason| Transport::Quic.unavailable(reason))?, running))
}

impl Lane {
    fn start(first: Endpoint, nth: u16, mut running: watch::Receiver<()>) -> Result<Self, String> {
        let (report, started) = mpsc::channel();
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Err(error) => drop(report.send(Err(format!("cannot start a lane: {error}")))),
            Ok(runtime) => runtime.block_on(async move {
                let bound = first.sibling(nth).map_err(|error| error.to_string());
                drop(first);
                report.send(bound.clone().map(|endpoint| Self { endpoint, runtime: Handle::current() })).ok();
                if let Ok(endpoint) = bound {
                    running.changed().await.ok();
                    endpoint.close().await;
                }
            }),
        };
        thread::Builder::new()
            .name(format!("lane-{nth}"))
            .spawn(run)
            .map_err(|error| format!("cannot start a lane: {error}"))?;
        started.recv().map_err(|_| "a lane ended as it started")?
    }

    pub(crate) fn peer(&self) -> Peer {
        self.endpoint.peer()
    }

    /// Answers each `Request::Link` in a task of its own.
    pub(crate) fn serve<Answer>(&self, answer: impl Fn(Stream) -> Answer + Send + 'static)
    where
        Answer: Future<Output = ()> + Send + 'static,
    {
        let endpoint = self.endpoint.clone();
        self.runtime.spawn(async move {
            while let Some((request, stream)) = endpoint.accept().await {
                if request == Request::Link {
                    tokio::spawn(answer(stream));
                }
            }
        });
    }
}
