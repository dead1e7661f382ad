//! One worker's end of every transfer.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_kernels::Pool;
use baton_mesh::{BytesReceived, Endpoint, Fill, Peer, Stream};
use baton_pages::Reserved;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::{Error, Failed, Received, Supply};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    Quic,
    Rdma,
    Local,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Quic => "quic",
            Self::Rdma => "rdma",
            Self::Local => "local",
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// `None` takes the fastest that both ends prove.
    pub transport: Option<Transport>,
    pub rdma_device: Option<String>,
    pub rdma_gid_index: Option<u8>,
}

#[derive(Clone)]
pub struct Transfer {
    endpoint: Endpoint,
    pool: Arc<dyn Pool>,
    received: Arc<AtomicU64>,
}

impl Transfer {
    pub fn new(config: Config, endpoint: Endpoint, pool: Arc<dyn Pool>) -> Result<Self, Error> {
        match config.transport {
            None | Some(Transport::Quic) => Ok(Self { endpoint, pool, received: Arc::default() }),
            Some(transport) => Err(Error::Unavailable { transport, reason: "this build lacks it".into() }),
        }
    }

    pub async fn pull(&self, source: Peer, fill: Fill, pages: Vec<Reserved>) -> Result<Received, Failed> {
        crate::pull(&self.endpoint, source, fill, &*self.pool, pages, &self.received).await
    }

    pub async fn serve(&self, stream: Stream, fill: &Fill, supplies: mpsc::Receiver<Supply>) -> Result<(), Error> {
        let Stream { sender, receiver: _held_open } = stream;
        crate::serve(sender, fill, &*self.pool, supplies).await
    }

    pub async fn serve_link(&self, stream: Stream) {
        drop(stream);
    }

    pub fn bytes_received(&self) -> BytesReceived {
        BytesReceived { quic: self.received.load(Ordering::Relaxed), ..BytesReceived::default() }
    }
}
