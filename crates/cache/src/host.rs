//! The host tier's memory: page images side by side, pinned if the pool is on a GPU.

use std::sync::Mutex;

use baton_pages::{PageId, Pool, PoolError, Staging};

use crate::{Eviction, PagePool, image_bytes, lock};

/// One allocation, unless a single page is more. Copies in different slabs run side by side.
const SLAB_BYTES: usize = 64 << 20;
/// Images start on a page of the system's, as copy engines like, unless several fit in one.
const ALIGNMENT: usize = 4096;

pub(crate) struct Host {
    /// Says which slot has which key, and which goes next.
    pub(crate) slots: PagePool,
    slabs: Vec<Mutex<Box<dyn Staging>>>,
    slots_per_slab: usize,
    image_bytes: usize,
    stride: usize,
}

impl Host {
    pub(crate) fn new(pool: &dyn Pool, pages: usize, eviction: Eviction) -> Result<Self, PoolError> {
        let image_bytes = image_bytes(pool);
        let stride = image_bytes.next_multiple_of(ALIGNMENT.min(image_bytes.next_power_of_two()));
        let slots_per_slab = (SLAB_BYTES / stride).max(1);
        let slab = |first: usize| pool.staging(slots_per_slab.min(pages - first) * stride).map(Mutex::new);
        let slabs = (0..pages).step_by(slots_per_slab).map(slab).collect::<Result<_, _>>()?;
        Ok(Self { slots: PagePool::new(pages, Some(eviction)), slabs, slots_per_slab, image_bytes, stride })
    }

    /// The caller has a claim on `slot`.
    pub(crate) fn with_image<T>(&self, slot: PageId, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let (slab, index) = (slot as usize / self.slots_per_slab, slot as usize % self.slots_per_slab);
        let (mut slab, start) = (lock(&self.slabs[slab]), index * self.stride);
        work(&mut (**slab).as_mut()[start..][..self.image_bytes])
    }
}
