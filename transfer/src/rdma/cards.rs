//! The network cards, and what is registered with them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};

use baton_pages::Span;
use baton_verbs::{Access, Memory, Nics, Options};

use super::failure;
use crate::item_pool::ItemPool;
use crate::node::Node;
use crate::staging::{Slot, Slots};
use crate::{Error, Transport::Rdma, lock};

/// Staging slots in each direction: enough to keep a card and the GPU's copy engine busy at once.
pub(super) const SLOTS: usize = 16;

/// Which of the host's ports a link uses at one end.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    /// Those nearest the GPU.
    Nearest,
    Every,
}

/// Opened by the first link that needs them, because registering a pool makes all of it resident.
#[derive(Default)]
pub(crate) struct Cards {
    /// By [`Side`].
    registered: Mutex<[Option<Arc<Registered>>; 2]>,
    /// Outgoing and incoming. Both sides share them, so a request to stage a piece need not name one.
    staging: OnceLock<[Staging; 2]>,
}

struct Staging {
    slots: ItemPool<Slot>,
    ranges: Vec<Range<u64>>,
}

pub(super) struct Registered {
    pub(super) nics: Nics,
    /// What peers may read.
    pub(super) exported: Memory,
    /// Where our reads may land.
    pub(super) landing: Memory,
    pub(super) reach: Reach,
}

pub(super) enum Reach {
    /// The cards reach the pool itself, which starts at this address.
    Pool(u64),
    /// Our reads land in these, since the cards cannot reach the GPU, for this reason.
    Slots(ItemPool<Slot>, String),
}

impl Cards {
    /// Blocks. A failure is not remembered.
    pub(super) fn open(&self, node: &Node, side: Side) -> Result<Arc<Registered>, Error> {
        let open = &mut lock(&self.registered)[side as usize];
        match open {
            Some(registered) => Ok(Arc::clone(registered)),
            None => Ok(Arc::clone(open.insert(Arc::new(self.register(node, side)?)))),
        }
    }

    /// `None` unless some cards cannot reach the GPU.
    pub(super) fn slots(&self) -> Option<Slots> {
        let [outgoing, incoming] = self.staging.get()?.each_ref().map(|staging| staging.slots.clone());
        Some(Slots { outgoing, incoming })
    }

    fn register(&self, node: &Node, side: Side) -> Result<Registered, Error> {
        let extent = node.pool.extent().ok_or_else(|| Rdma.unavailable("the pool cannot be registered"))?;
        let options = Options {
            devices: node.config.rdma_device.clone(),
            gid_index: node.config.rdma_gid_index,
            gpu_pci: node.pool.pci_address(),
            every_port: side == Side::Every,
            traffic_class: node.config.rdma_traffic_class,
            service_level: node.config.rdma_service_level,
            pkey_index: node.config.rdma_pkey_index,
            queue_depth: node.tuning.queue_depth,
        };
        let nics = Nics::open(&options).map_err(failure)?;
        let why = match register_pool(node, &nics, extent)? {
            Ok(pool) => {
                let reach = Reach::Pool(extent.address);
                return Ok(Registered { nics, exported: pool.clone(), landing: pool, reach });
            }
            Err(why) => why,
        };
        let [outgoing, incoming] = match self.staging.get() {
            Some(staging) => staging,
            None => {
                let staging = [Staging::new(node)?, Staging::new(node)?];
                self.staging.get_or_init(|| staging)
            }
        };
        let (exported, landing) = (outgoing.register(&nics, Access::Export)?, incoming.register(&nics, Access::Land)?);
        Ok(Registered { nics, exported, landing, reach: Reach::Slots(incoming.slots.clone(), why) })
    }
}

/// The inner error says why the cards cannot reach a GPU's pool.
fn register_pool(node: &Node, nics: &Nics, Span { address, len }: Span) -> Result<Result<Memory, String>, Error> {
    let (extent, owner) = (address..address + len as u64, Arc::new(Arc::clone(&node.pool)));
    if !node.on_gpu() {
        // SAFETY: a pool keeps its extent while it lives. Reads land only in reserved pages, inside their gate.
        return unsafe { nics.register(&[extent], Access::Both, owner) }.map(Ok).map_err(failure);
    }
    Ok(match node.config.rdma_gpu_direct {
        Some(false) => Err("--rdma-gpu-direct is off".into()),
        None if !nics.are_beside_gpu() => Err("a NIC shares no PCIe switch with the GPU".into()),
        _ => node.pool.dma_buf().map_err(|error| error.to_string()).and_then(|handle| {
            // SAFETY: as above.
            let registered = unsafe { nics.register_dmabuf(handle.as_fd(), 0, extent, Access::Both, owner) };
            registered.map_err(|error| error.to_string())
        }),
    })
}

impl Staging {
    fn new(node: &Node) -> Result<Self, Error> {
        let mut slots = (0..SLOTS).map(|_| Slot::new(&*node.pool)).collect::<Result<Vec<_>, _>>()?;
        let ranges = slots.iter_mut().map(|slot| slot.bytes().as_mut_ptr_range());
        let ranges = ranges.map(|range| range.start as u64..range.end as u64).collect();
        Ok(Self { ranges, slots: ItemPool::from_iter(slots) })
    }

    fn register(&self, nics: &Nics, access: Access) -> Result<Memory, Error> {
        // SAFETY: a slot's bytes never move, and every slot returns to its pool. A read lands only in one that it holds.
        unsafe { nics.register(&self.ranges, access, Arc::new(self.slots.clone())) }.map_err(failure)
    }
}
