//! Waiting for a part of a stream's work.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{self, CUresult};

use super::{Context, Stream, status::check};
use crate::Result;

/// A point in a stream's work that the host can wait for. It holds up nothing on the card, and can be placed again.
pub(in crate::cuda) struct Fence {
    context: Arc<Context>,
    raw: sys::CUevent,
}

// SAFETY: any thread may use an event.
unsafe impl Send for Fence {}

impl Fence {
    pub(in crate::cuda) fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the context is bound.
        check(unsafe { sys::cuEventCreate(&mut raw, flags) }, "making an event")?;
        Ok(Self { context: context.clone(), raw })
    }

    /// Puts it behind all that was queued.
    pub(in crate::cuda) fn place(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        check(unsafe { sys::cuEventRecord(self.raw, stream.raw) }, "queueing an event")
    }

    /// Has the work that is queued on `next` from now on wait for all that is queued on `first`.
    pub(in crate::cuda) fn order(&self, first: &Stream, next: &Stream) -> Result<()> {
        self.place(first)?;
        // SAFETY: the event and the stream are alive.
        check(unsafe { sys::cuStreamWaitEvent(next.raw, self.raw, 0) }, "ordering two streams")
    }

    /// Nothing is pending on a card that has failed. [`Fence::wait`] then says why.
    pub(in crate::cuda) fn is_pending(&self) -> bool {
        // SAFETY: `self` keeps the event alive.
        unsafe { sys::cuEventQuery(self.raw) == CUresult::CUDA_ERROR_NOT_READY }
    }

    pub(in crate::cuda) fn wait(&self) -> Result<()> {
        // SAFETY: `self` keeps the event alive.
        check(unsafe { sys::cuEventSynchronize(self.raw) }, "running its work")
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: we own the event, and the driver keeps it until its stream has passed it.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}
