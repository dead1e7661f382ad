//! The CUDA driver behind owning types. Everything here frees itself, and keeps its context alive until then.

#![allow(unsafe_code)]

mod discover;
mod fence;
mod kernel;
mod memory;
mod shared;
mod stream;
mod timer;

use std::{ptr, sync::Arc};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

pub use discover::{Gpu, gpu_count, gpus};
pub(super) use fence::Fence;
pub(super) use kernel::{Argument, Kernel, Kernels, PANEL, TensorMap};
pub(super) use memory::{Buffer, Pinned, footprint};
pub(super) use shared::Shared;
pub(super) use stream::{Graph, Stream};

use crate::{Error, Result};

/// A place in device memory, or in pinned host memory as the device sees it.
pub(super) type Address = u64;

fn check(result: CUresult, doing: &str) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(Error::Driver(format!("the GPU failed while {doing}: {failure:?}"))),
    }
}

/// A claim on one card's primary context.
pub(super) struct Context {
    device: sys::CUdevice,
    raw: sys::CUcontext,
    /// The compute capability: 90 for 9.0.
    pub(super) capability: u32,
    pub(super) processors: usize,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Opens a card, and binds it to this thread.
    pub(super) fn open(ordinal: usize) -> Result<Arc<Self>> {
        let device = discover::usable_device(ordinal)?;
        let capability = capability(device)?;
        let processors = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let mut raw = ptr::null_mut();
        // SAFETY: the driver is initialised and gave us `device`.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, device) }, "opening a context")?;
        let context = Arc::new(Self { device, raw, capability, processors });
        context.bind()?;
        Ok(context)
    }

    /// Makes this the context of the calling thread.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        check(unsafe { sys::cuCtxSetCurrent(self.raw) }, "binding a context")
    }

    /// Frees something from a destructor. A failure means that the device has failed, which its user has been told.
    fn release(&self, free: impl FnOnce() -> CUresult) {
        if let Err(error) = self.bind().and_then(|()| check(free(), "freeing a resource")) {
            tracing::debug!(%error);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this matches the retain in `open`, and all that was made in the context held `self`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the driver is initialised and gave us `device`.
    check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }, "reading a card's properties")?;
    Ok(value as u32)
}

fn capability(device: sys::CUdevice) -> Result<u32> {
    let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}
