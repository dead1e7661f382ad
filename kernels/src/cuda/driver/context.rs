//! A card that is open.

use std::{mem, ptr, sync::Arc};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::{
    Gpu,
    discover::{attribute, capability, name, usable_device},
    status::check,
};
use crate::{Error, Result};

/// A claim on one card's primary context.
pub(in crate::cuda) struct Context {
    pub(super) device: sys::CUdevice,
    raw: sys::CUcontext,
    /// The compute capability: 90 for 9.0.
    pub(in crate::cuda) capability: u32,
    pub(in crate::cuda) processors: usize,
}

// SAFETY: a context may be current on any number of threads at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Opens a card until the process ends, and binds it to this thread. Libraries such as compute-sanitizer's use a
    /// context that has run kernels as they unload, and crash if it is gone.
    pub(in crate::cuda) fn open(ordinal: usize) -> Result<Arc<Self>> {
        let context = Self::open_briefly(ordinal)?;
        mem::forget(context.clone());
        Ok(context)
    }

    /// As [`Self::open`], until it is dropped.
    pub(super) fn open_briefly(ordinal: usize) -> Result<Arc<Self>> {
        let device = usable_device(ordinal)?;
        let capability = capability(device)?;
        let processors = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let mut raw = ptr::null_mut();
        // SAFETY: the driver is initialised and gave us `device`.
        let opened = unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, device) };
        let refuse = |why| Error::Unsupported(format!("cuda:{ordinal} {why}: nvidia-smi lists what holds it"));
        match opened {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(refuse("has no free memory")),
            CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE => return Err(refuse("is in exclusive mode, and is taken")),
            opened => check(opened, "opening a context")?,
        }
        let context = Arc::new(Self { device, raw, capability, processors });
        context.bind()?;
        Ok(context)
    }

    /// Makes this the context of the calling thread.
    pub(in crate::cuda) fn bind(&self) -> Result<()> {
        // SAFETY: `self` keeps the context alive.
        check(unsafe { sys::cuCtxSetCurrent(self.raw) }, "binding a context")
    }

    /// Frees something from a destructor. A failure means that the device has failed, which its user has been told.
    pub(super) fn release(&self, free: impl FnOnce() -> CUresult) {
        if let Err(error) = self.bind().and_then(|()| check(free(), "freeing a resource")) {
            tracing::debug!(%error);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this matches the retain in `open_briefly`, and all that was made in the context held `self`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Opens one card until the process ends, and measures it. A context takes a third of a second to make again.
pub fn keep_open(ordinal: usize) -> Result<Gpu> {
    Context::open(ordinal)?.describe()
}

impl Context {
    pub(in crate::cuda) fn describe(&self) -> Result<Gpu> {
        self.bind()?;
        let (mut free_bytes, mut total_bytes) = (0, 0);
        // SAFETY: the context is bound.
        check(unsafe { sys::cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes) }, "measuring free memory")?;
        Ok(Gpu { name: name(self.device)?, free_bytes, total_bytes, seats: None })
    }
}
