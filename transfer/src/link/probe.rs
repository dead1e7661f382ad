//! Trying every transport to a worker, for diagnosis.

use std::time::Duration;

use baton_mesh::{Endpoint, Path};
use baton_protocol::Peer;

use super::choose::{offer, prove};
use crate::node::{Cargo, Node};
use crate::ports::small_pool;
use crate::{Config, Error, Ports, Transport, Tuning};

/// With the pauses between them, enough for the search for the packet size to end on a data centre's network.
const ROUND_TRIPS: usize = 50;
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Probe {
    pub path: Path,
    /// Each transport, fastest first, with how it works or why it does not.
    pub transports: Vec<(Transport, Result<String, String>)>,
}

/// Makes a test read from `worker` by each transport, into a small pool in host memory. `config.transport` is ignored.
pub async fn probe(config: Config, endpoint: Endpoint, worker: Peer) -> Result<Probe, Error> {
    let ports = Ports::open(Config { transport: None, ..config }, Tuning::default(), endpoint)?;
    let node = Node::start(&ports, Cargo::Pages, small_pool()?)?;
    for _ in 0..ROUND_TRIPS {
        offer(&node, worker).await?;
        tokio::time::sleep(PAUSE).await;
    }
    let (offer, _lifeline) = offer(&node, worker).await?;
    let mut transports = Vec::new();
    for transport in Transport::FASTEST_FIRST {
        let outcome = prove(&node, worker, &offer, transport).await;
        transports.push((transport, outcome.map(|proven| proven.detail).map_err(|error| error.reason())));
    }
    Ok(Probe { path: node.endpoint.path(worker).await?, transports })
}
