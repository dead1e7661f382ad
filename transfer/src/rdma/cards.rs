//! The network cards, and what is registered with them.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use baton_pages::Span;
use baton_verbs::{Access, Memory, Nics, Options};

use super::failure;
use crate::item_pool::ItemPool;
use crate::node::Node;
use crate::staging::{Slot, Slots};
use crate::{Error, Transport::Rdma, lock};

/// Staging slots in each direction: enough to keep a card and the GPU's copy engine busy at once.
pub(super) const SLOTS: usize = 16;

/// Opened by the first link that needs them, because registering a pool makes all of it resident.
#[derive(Default)]
pub(crate) struct Cards(Mutex<Option<Arc<Registered>>>);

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
    /// They cannot reach the GPU, for this reason.
    Slots(Slots, String),
}

impl Cards {
    /// Blocks. A failure is not remembered.
    pub(super) fn open(&self, node: &Node) -> Result<Arc<Registered>, Error> {
        let mut open = lock(&self.0);
        match &*open {
            Some(registered) => Ok(Arc::clone(registered)),
            None => Ok(Arc::clone(open.insert(Arc::new(register(node)?)))),
        }
    }
}

fn register(node: &Node) -> Result<Registered, Error> {
    let Span { address, len } = node.pool.extent().ok_or_else(|| Rdma.unavailable("the pool cannot be registered"))?;
    let options = Options {
        devices: node.config.rdma_device.clone(),
        gid_index: node.config.rdma_gid_index,
        gpu_pci: node.pool.pci_address(),
        queue_depth: node.tuning.queue_depth,
    };
    let nics = Nics::open(&options).map_err(failure)?;
    let (extent, owner) = (address..address + len as u64, Arc::new(Arc::clone(&node.pool)));
    let pool = if node.on_gpu() {
        node.pool.dma_buf().map_err(|error| error.to_string()).and_then(|handle| {
            // SAFETY: a pool keeps its extent while it lives. Reads land only in reserved pages, inside their gate.
            let registered = unsafe { nics.register_dmabuf(handle.as_fd(), 0, extent, Access::Both, owner) };
            registered.map_err(|error| error.to_string())
        })
    } else {
        // SAFETY: as above.
        Ok(unsafe { nics.register(&[extent], Access::Both, owner) }.map_err(failure)?)
    };
    match pool {
        Ok(pool) => Ok(Registered { nics, exported: pool.clone(), landing: pool, reach: Reach::Pool(address) }),
        Err(why) => {
            let (outgoing, exported) = slots(node, &nics, Access::Export)?;
            let (incoming, landing) = slots(node, &nics, Access::Land)?;
            Ok(Registered { nics, exported, landing, reach: Reach::Slots(Slots { outgoing, incoming }, why) })
        }
    }
}

fn slots(node: &Node, nics: &Nics, access: Access) -> Result<(ItemPool<Slot>, Memory), Error> {
    let mut slots = (0..SLOTS).map(|_| Slot::new(&*node.pool)).collect::<Result<Vec<_>, _>>()?;
    let ranges = slots.iter_mut().map(|slot| slot.bytes().as_mut_ptr_range());
    let ranges: Vec<_> = ranges.map(|range| range.start as u64..range.end as u64).collect();
    let buffers = ItemPool::from_iter(slots);
    // SAFETY: a slot's bytes never move, and every slot returns to its pool. A read lands only in one that it holds.
    let memory = unsafe { nics.register(&ranges, access, Arc::new(buffers.clone())) }.map_err(failure)?;
    Ok((buffers, memory))
}
