//! What the fills and links of one worker share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use baton_mesh::Endpoint;
use baton_pages::{BufferDescriptor, Memory, Pool, SPARE_BYTES, Span, checksum};
use baton_protocol::{BytesReceived, random_u64};

use crate::source::Offered;
use crate::staging::Slots;
use crate::wire::{Ask, Extent, Offer, Ticket};
use crate::{Config, Error, Ports, Transport, Tuning, local, quic, rdma};

/// Half of a pool's spare bytes are for peers to read, and half for our own test reads to land in.
pub(crate) const PROOF_BYTES: usize = SPARE_BYTES / 2;

/// What a pool is for. A worker has at most one of each.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cargo {
    Pages,
    Weights,
}

impl Cargo {
    /// Addresses a question to the peer's pool of this kind.
    pub(crate) fn ask(self, ask: Ask) -> Ask {
        if self == Self::Weights { Ask::Weights(ask.into()) } else { ask }
    }

    pub(crate) fn name(self) -> &'static str {
        if self == Self::Weights { "weights" } else { "pages" }
    }
}

pub(crate) struct Node {
    pub(crate) cargo: Cargo,
    pub(crate) config: Config,
    pub(crate) tuning: Tuning,
    pub(crate) endpoint: Endpoint,
    pub(crate) pool: Arc<dyn Pool>,
    pub(crate) lanes: Vec<quic::Lane>,
    pub(crate) cards: rdma::Cards,
    /// For QUIC.
    pub(crate) slots: Slots,
    /// For `local`, if the pool is sharded.
    pub(crate) shared_slots: local::Staging,
    /// The fills that are being served.
    pub(crate) offered: Mutex<HashMap<Ticket, Arc<Offered>>>,
    pub(crate) received: Mutex<BytesReceived>,
    /// What a test read must find.
    pub(crate) proof: Vec<u8>,
    /// Held during a test read.
    pub(crate) landing: tokio::sync::Mutex<()>,
}

impl Node {
    pub(crate) fn start(ports: &Ports, cargo: Cargo, pool: Arc<dyn Pool>) -> Result<Arc<Self>, Error> {
        let Ports { config, tuning, endpoint, lanes, .. } = ports.clone();
        let proof: Vec<u8> = (0..PROOF_BYTES / 8).flat_map(|_| random_u64().to_le_bytes()).collect();
        if let Some(extent) = pool.extent() {
            pool.write(&[spare(extent)[0]], &proof)?;
        }
        let node = Arc::new(Self {
            slots: Slots::new(&*pool, lanes.len())?,
            cards: rdma::Cards::default(),
            shared_slots: local::Staging::default(),
            offered: Mutex::default(),
            received: Mutex::default(),
            landing: tokio::sync::Mutex::default(),
            cargo,
            config,
            tuning,
            endpoint,
            pool,
            lanes,
            proof,
        });
        match node.config.transport {
            Some(Transport::Local) => local::check(&node)?,
            Some(Transport::Rdma) => rdma::check(&node)?,
            Some(Transport::Quic) | None => {}
        }
        Ok(node)
    }

    /// Those of a page and then those of a state slot, as a fill numbers them.
    pub(crate) fn all_buffers(&self) -> Vec<BufferDescriptor> {
        [self.pool.buffers(), self.pool.state_buffers()].concat()
    }

    pub(crate) fn on_gpu(&self) -> bool {
        self.pool.buffers().iter().any(|buffer| buffer.memory == Memory::Device)
    }

    pub(crate) fn offer(&self) -> Offer {
        Offer {
            named: self.config.transport,
            lanes: self.lanes.iter().map(quic::Lane::peer).collect(),
            proof: checksum(&self.proof),
            pool: self.pool.extent().map(|extent| Extent::of(extent, &self.all_buffers(), self.on_gpu())),
        }
    }
}

/// Where a pool keeps its proof, and where its test reads land.
pub(crate) fn spare(extent: Span) -> [Span; 2] {
    [2, 1].map(|back| Span { address: extent.address + (extent.len - back * PROOF_BYTES) as u64, len: PROOF_BYTES })
}
