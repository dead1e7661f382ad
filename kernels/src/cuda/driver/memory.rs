//! Device memory, and host memory that the device can reach.

use std::{ptr, slice, sync::Arc};

use cudarc::driver::sys::{self, CUresult};

use super::{Address, Context, status::check};
use crate::{Error, Result};

/// The driver hands out memory in units of this size.
const GRANULE: usize = 2 << 20;

/// The most device memory that buffers of these sizes take.
pub(in crate::cuda) fn footprint(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().map(|bytes| bytes.max(1).next_multiple_of(GRANULE)).sum()
}

fn check_allocation(result: CUresult, what: &'static str, bytes: usize) -> Result<()> {
    match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { what, bytes }),
        other => check(other, "allocating memory"),
    }
}

/// Device memory, aligned to 256 bytes and not initialised. It is freed with its last clone.
#[derive(Clone)]
pub(in crate::cuda) struct Buffer {
    _allocation: Arc<Allocation>,
    pub(in crate::cuda) address: Address,
    pub(in crate::cuda) bytes: usize,
}

impl Buffer {
    pub(in crate::cuda) fn new(context: &Arc<Context>, what: &'static str, bytes: usize) -> Result<Self> {
        context.bind()?;
        let mut address = 0;
        // SAFETY: the context is bound.
        check_allocation(unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) }, what, bytes)?;
        Ok(Self { _allocation: Arc::new(Allocation { context: context.clone(), address }), address, bytes })
    }
}

struct Allocation {
    context: Arc<Context>,
    address: Address,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: we own the allocation, and the driver waits for work that uses it.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Zeroed host memory that kernels and copy engines use in place. Its owner waits for them before touching it.
pub(in crate::cuda) struct Pinned {
    context: Arc<Context>,
    start: *mut u32,
    words: usize,
}

// SAFETY: it owns its memory, as a `Box` does.
unsafe impl Send for Pinned {}

impl Pinned {
    pub(in crate::cuda) fn new(context: &Arc<Context>, what: &'static str, words: usize) -> Result<Self> {
        context.bind()?;
        let (mut start, bytes) = (ptr::null_mut(), 4 * words.max(1));
        // SAFETY: the context is bound, and the memory is written only once it exists.
        unsafe {
            check_allocation(sys::cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP), what, bytes)?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { context: context.clone(), start: start.cast(), words })
    }

    /// Host and device share one address space.
    pub(in crate::cuda) fn address(&self) -> Address {
        self.start as Address
    }

    pub(in crate::cuda) fn words(&mut self) -> &mut [u32] {
        // SAFETY: the memory is ours, initialised, and aligned to a page.
        unsafe { slice::from_raw_parts_mut(self.start, self.words) }
    }

    pub(in crate::cuda) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: as in `words`.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), 4 * self.words) }
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: as in `words`.
        unsafe { slice::from_raw_parts(self.start.cast(), 4 * self.words) }
    }
}

impl AsMut<[u8]> for Pinned {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes()
    }
}

impl baton_pages::Staging for Pinned {}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: we own the allocation, and the driver waits for work that uses it.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}
