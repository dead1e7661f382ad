//! Queues of work, and recordings of them.

use std::{ffi::c_void, ptr, sync::Arc};

use cudarc::driver::sys;

use super::{Address, Buffer, Context, Kernel, kernel::Argument, status::check};
use crate::Result;

/// More parameters than any kernel has.
const MAX_ARGUMENTS: usize = 24;

/// A queue that never waits for another. Its callers have bound the context, and pass addresses that they own.
pub(in crate::cuda) struct Stream {
    pub(in crate::cuda) context: Arc<Context>,
    pub(in crate::cuda) raw: sys::CUstream,
    overlap: bool,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for Stream {}

impl Stream {
    /// A stream for steps. With `overlap` a kernel starts before the last has ended, and waits in `await_inputs`.
    pub(in crate::cuda) fn for_steps(context: &Arc<Context>, overlap: bool) -> Result<Self> {
        Self::new(context, -1, overlap)
    }

    /// A stream whose kernels go ahead of a step's.
    pub(in crate::cuda) fn urgent(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, -2, false)
    }

    /// A stream whose kernels give way to a step's.
    pub(in crate::cuda) fn patient(context: &Arc<Context>) -> Result<Self> {
        Self::new(context, 0, false)
    }

    fn new(context: &Arc<Context>, priority: i32, overlap: bool) -> Result<Self> {
        let (mut raw, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the context is bound.
        check(unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags, priority) }, "making a stream")?;
        Ok(Self { context: context.clone(), raw, overlap })
    }

    /// Queues `kernel`, unless the grid is empty. `arguments` must match its parameters.
    pub(in crate::cuda) fn launch(&self, kernel: &Kernel, grid: [usize; 3], arguments: &[&dyn Argument]) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        let mut pointers = [ptr::null_mut::<c_void>(); MAX_ARGUMENTS];
        for (index, &argument) in arguments.iter().enumerate() {
            pointers[index] = ptr::from_ref(argument).cast_mut().cast();
        }
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: kernel.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared_bytes,
            hStream: self.raw,
            attrs: &mut overlap,
            numAttrs: self.overlap.into(),
        };
        // SAFETY: the driver copies the arguments before it returns. Kernels reach only what those point to.
        check(
            unsafe { sys::cuLaunchKernelEx(&config, kernel.raw, pointers.as_mut_ptr(), ptr::null_mut()) },
            kernel.name,
        )
    }

    /// Queues a copy. Pinned `bytes` must stay as they are until it is done; others have been read on return.
    pub(in crate::cuda) fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the source is a live slice, and pinned memory is not freed under a copy.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.raw) }, "uploading")
    }

    /// Queues a copy within the device. The caller keeps both ranges until it has ended.
    pub(in crate::cuda) fn queue_copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory is involved, and the driver refuses a range outside its allocations.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw) }, "copying")
    }

    /// Queues the clearing of such a range.
    pub(in crate::cuda) fn zero(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: as above.
        check(unsafe { sys::cuMemsetD8Async(address, 0, bytes, self.raw) }, "clearing memory")
    }

    /// Copies to the host, and waits for that and all before it.
    pub(in crate::cuda) fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the target stays borrowed until the copy is done.
        let result = unsafe { sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.raw) };
        check(result, "downloading")?;
        self.finish()
    }

    /// Copies within the card, and waits.
    pub(in crate::cuda) fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.queue_copy(to, from, bytes)?;
        self.finish()
    }

    pub(in crate::cuda) fn zeroed(&self, what: &'static str, bytes: usize) -> Result<Buffer> {
        let buffer = Buffer::new(&self.context, what, bytes)?;
        self.zero(buffer.address, bytes)?;
        self.finish().map(|()| buffer)
    }

    /// Waits for all that was queued.
    pub(in crate::cuda) fn finish(&self) -> Result<()> {
        // SAFETY: `self` keeps the stream alive.
        check(unsafe { sys::cuStreamSynchronize(self.raw) }, "running its work")
    }

    /// From now until [`Stream::end_recording`], work is recorded instead of run. Other streams carry on.
    pub(in crate::cuda) fn begin_recording(&self) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `self` keeps the stream alive.
        check(unsafe { sys::cuStreamBeginCapture_v2(self.raw, mode) }, "starting a graph")
    }

    pub(in crate::cuda) fn end_recording(&self) -> Result<Graph> {
        let (mut recording, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the recording is used only if it was made, and the executable graph does not refer to it.
        unsafe {
            check(sys::cuStreamEndCapture(self.raw, &mut recording), "recording a graph")?;
            let result = sys::cuGraphInstantiateWithFlags(&mut raw, recording, 0);
            sys::cuGraphDestroy(recording);
            check(result, "building a graph")?;
        }
        Ok(Graph { context: self.context.clone(), raw })
    }

    pub(in crate::cuda) fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both are alive, and a step's caller promises the same tensors that were recorded.
        check(unsafe { sys::cuGraphLaunch(graph.raw, self.raw) }, "launching a graph")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: we own the stream, and the driver lets its work finish.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.raw) });
    }
}

pub(in crate::cuda) struct Graph {
    context: Arc<Context>,
    raw: sys::CUgraphExec,
}

// SAFETY: a graph may move between threads, so long as one uses it at a time.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: we own the graph, and the driver lets a running one finish.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(self.raw) });
    }
}
