//! Timing work on the card's own clock.

use std::{ptr, sync::Arc};

use cudarc::driver::sys;

use super::{Buffer, Context, Stream, status::check};
use crate::Result;

/// A point in a stream's work.
pub(in crate::cuda) struct Event {
    context: Arc<Context>,
    raw: sys::CUevent,
}

impl Event {
    /// The time from `earlier` to this. Their stream has passed both.
    pub(in crate::cuda) fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive.
        check(unsafe { sys::cuEventElapsedTime_v2(&mut milliseconds, earlier.raw, self.raw) }, "reading its clock")?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we own the event, and the driver keeps it until its stream has passed it.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}

impl Stream {
    /// Marks the end of all that was queued.
    pub(in crate::cuda) fn mark(&self) -> Result<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the context is bound.
        check(unsafe { sys::cuEventCreate(&mut raw, 0) }, "making an event")?;
        let event = Event { context: self.context.clone(), raw };
        // SAFETY: the event and the stream are alive.
        check(unsafe { sys::cuEventRecord(event.raw, self.raw) }, "queueing an event").map(|()| event)
    }

    /// Queues writing zeros over all of `buffer`, which pushes as many bytes out of L2.
    pub(in crate::cuda) fn overwrite(&self, buffer: &Buffer) -> Result<()> {
        // SAFETY: the range is the buffer's own.
        check(unsafe { sys::cuMemsetD8Async(buffer.address, 0, buffer.bytes, self.raw) }, "clearing memory")
    }

    /// Queues a copy of the first half of `buffer` over the second.
    pub(in crate::cuda) fn copy_half(&self, buffer: &Buffer) -> Result<()> {
        let half = buffer.bytes / 2;
        // SAFETY: both ranges are the buffer's own, and they do not overlap.
        check(
            unsafe { sys::cuMemcpyDtoDAsync_v2(buffer.address + half as u64, buffer.address, half, self.raw) },
            "copying",
        )
    }
}
