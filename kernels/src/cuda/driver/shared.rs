//! Device memory that other processes and network cards can reach, and copies that need no kernel.

use std::{
    ffi::{CStr, c_void},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    ptr,
    sync::Arc,
};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUmemAccess_flags as Access, CUresult};

use super::{Address, Context, Stream, discover::attribute, status::check};
use crate::{Error, Result};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A mapping of device memory, which lives until every process has dropped its own.
pub(in crate::cuda) struct Shared {
    context: Arc<Context>,
    handle: sys::CUmemGenericAllocationHandle,
    /// 0 until addresses are reserved.
    pub(in crate::cuda) address: Address,
    pub(in crate::cuda) bytes: usize,
    is_mapped: bool,
}

fn location(context: &Context) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: context.device }
}

impl Shared {
    /// At least `bytes`, not initialised.
    pub(in crate::cuda) fn new(context: &Arc<Context>, what: &'static str, bytes: usize) -> Result<Self> {
        context.bind()?;
        let rdma = attribute(context.device, Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        let properties = |rdma: u32| sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: location(context),
            win32HandleMetaData: ptr::null_mut(),
            allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: rdma as u8,
                usage: 0,
                reserved: [0; 4],
            },
        };
        let (mut granule, mut handle) = (0, 0);
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the context is bound.
        check(unsafe { sys::cuMemGetAllocationGranularity(&mut granule, &properties(rdma), least) }, "sizing memory")?;
        let bytes = bytes.next_multiple_of(granule.max(1));
        // SAFETY: as above.
        let mut create = |rdma| unsafe { sys::cuMemCreate(&mut handle, bytes, &properties(rdma), 0) };
        // Memory that a network card cannot reach can still be shared with a neighbour.
        match if create(rdma) == CUresult::CUDA_SUCCESS { CUresult::CUDA_SUCCESS } else { create(0) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(Error::OutOfMemory { what, bytes }),
            other => check(other, "allocating memory that can be shared")?,
        }
        Self::map(context, handle, bytes, Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    }

    /// Maps all `bytes` of what another process exported.
    pub(in crate::cuda) fn import(
        context: &Arc<Context>,
        exported: &OwnedFd,
        bytes: usize,
        writable: bool,
    ) -> Result<Self> {
        context.bind()?;
        let (mut handle, descriptor) = (0, exported.as_raw_fd() as usize as *mut c_void);
        // SAFETY: the context is bound. The driver takes the descriptor's number in the place of a pointer.
        let result = unsafe { sys::cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR) };
        check(result, "opening another process's memory")?;
        let access =
            if writable { Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { Access::CU_MEM_ACCESS_FLAGS_PROT_READ };
        Self::map(context, handle, bytes, access)
    }

    fn map(
        context: &Arc<Context>,
        handle: sys::CUmemGenericAllocationHandle,
        bytes: usize,
        flags: Access,
    ) -> Result<Self> {
        let mut this = Self { context: context.clone(), handle, address: 0, bytes, is_mapped: false };
        let access = sys::CUmemAccessDesc { location: location(context), flags };
        // SAFETY: the context is bound, and each call gets what the one before it made. The driver checks the size.
        unsafe {
            check(sys::cuMemAddressReserve(&mut this.address, bytes, 0, 0, 0), "reserving addresses")?;
            check(sys::cuMemMap(this.address, bytes, 0, handle, 0), "mapping memory")?;
            this.is_mapped = true;
            check(
                sys::cuMemSetAccess(this.address, bytes, &access, 1),
                "reaching memory (is it on a card with no peer access?)",
            )?;
        }
        Ok(this)
    }

    pub(in crate::cuda) fn export(&self) -> Result<OwnedFd> {
        // SAFETY: the handle is ours.
        self.descriptor("exporting memory", |out| unsafe {
            sys::cuMemExportToShareableHandle(out, self.handle, DESCRIPTOR, 0)
        })
    }

    pub(in crate::cuda) fn dma_buf(&self) -> Result<OwnedFd> {
        if attribute(self.context.device, Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? == 0 {
            return Err(Error::Unsupported("the GPU's driver has no dma-buf; NVIDIA's open kernel modules do".into()));
        }
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the range is our whole mapping.
        self.descriptor("making a dma-buf", |out| unsafe {
            sys::cuMemGetHandleForAddressRange(out, self.address, self.bytes, kind, 0)
        })
    }

    fn descriptor(&self, doing: &str, open: impl FnOnce(*mut c_void) -> CUresult) -> Result<OwnedFd> {
        self.context.bind()?;
        let mut descriptor = -1;
        check(open(ptr::from_mut(&mut descriptor).cast()), doing)?;
        // SAFETY: the driver has opened it, for its caller to close.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Each step and each copy has run to its end before it returned, so no work uses the memory.
        if self.is_mapped {
            // SAFETY: we made this mapping.
            self.context.release(|| unsafe { sys::cuMemUnmap(self.address, self.bytes) });
        }
        if self.address != 0 {
            // SAFETY: we reserved these addresses, and nothing is mapped there.
            self.context.release(|| unsafe { sys::cuMemAddressFree(self.address, self.bytes) });
        }
        // SAFETY: the handle is ours.
        self.context.release(|| unsafe { sys::cuMemRelease(self.handle) });
    }
}

impl Context {
    /// As sysfs writes it.
    pub(in crate::cuda) fn pci_address(&self) -> Option<String> {
        let mut text = [0u8; 32];
        // SAFETY: the driver writes no more than the length that it is given.
        unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, self.device) }.result().ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().to_lowercase())
    }
}

impl Stream {
    /// Whether copy engines can use `bytes` in place.
    pub(in crate::cuda) fn is_pinned(&self, bytes: &[u8]) -> bool {
        let (mut asked, mut kind) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
        // Only this form succeeds for memory that the driver does not know, and debuggers report every failed call.
        // SAFETY: the one attribute is a `u32`, and the driver only looks the address up.
        let result =
            unsafe { sys::cuPointerGetAttributes(1, &mut asked, &mut (&raw mut kind).cast(), bytes.as_ptr() as u64) };
        result == CUresult::CUDA_SUCCESS && kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
    }

    /// Fills `bytes` from each place in turn, as much as its length says, and waits.
    pub(in crate::cuda) fn download_each(
        &self,
        from: impl Iterator<Item = (Address, usize)>,
        mut bytes: &mut [u8],
    ) -> Result<()> {
        let queued = { from }.try_for_each(|(address, len)| {
            let part = bytes.split_off_mut(..len).ok_or(Error::BadSpan)?;
            // SAFETY: the target stays borrowed until the wait below, which a failure does not skip.
            check(unsafe { sys::cuMemcpyDtoHAsync_v2(part.as_mut_ptr().cast(), address, len, self.raw) }, "downloading")
        });
        self.finish().and(queued)
    }

    /// Zeroes memory, and waits.
    pub(in crate::cuda) fn clear(&self, memory: &Shared) -> Result<()> {
        // SAFETY: the range is the mapping's own.
        check(unsafe { sys::cuMemsetD8Async(memory.address, 0, memory.bytes, self.raw) }, "clearing memory")?;
        self.finish()
    }
}
