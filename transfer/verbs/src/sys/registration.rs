//! One range of memory, registered with one NIC.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use rdma_sys::*;

use super::{Device, During, Owned};
use crate::{Access, Result};

pub(crate) struct Registration {
    _region: Owned<ibv_mr>,
    _device: Arc<Device>,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
}

impl Registration {
    /// # Safety
    ///
    /// The NIC may use the range as `access` says until the result is dropped.
    pub(crate) unsafe fn host(device: &Arc<Device>, range: &Range<u64>, access: Access) -> Result<Self> {
        let (address, bytes) = (range.start as *mut c_void, (range.end - range.start) as usize);
        // SAFETY: the caller vouches for the range, and the region is new.
        unsafe {
            Self::own(device, ibv_reg_mr(device.domain.as_ptr(), address, bytes, flags(access)), "register memory")
        }
    }

    /// # Safety
    ///
    /// As for [`Registration::host`].
    pub(crate) unsafe fn dmabuf(
        device: &Arc<Device>,
        dmabuf: BorrowedFd,
        offset: u64,
        range: &Range<u64>,
        access: Access,
    ) -> Result<Self> {
        let (domain, bytes) = (device.domain.as_ptr(), (range.end - range.start) as usize);
        // SAFETY: the caller vouches for the buffer, and the region is new.
        unsafe {
            let region = ibv_reg_dmabuf_mr(domain, offset, bytes, range.start, dmabuf.as_raw_fd(), flags(access));
            Self::own(device, region, "register a dma-buf")
        }
    }

    /// # Safety
    ///
    /// `region` must be what a verb has just returned for this device.
    unsafe fn own(device: &Arc<Device>, region: *mut ibv_mr, action: &'static str) -> Result<Self> {
        // SAFETY: by this function's contract.
        let region = unsafe { Owned::new(region, ibv_dereg_mr) }.during(&device.choice, action)?;
        // SAFETY: the region is live, and its keys never change.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.as_ptr() };
        Ok(Self { _region: region, _device: device.clone(), local_key: lkey, remote_key: rkey })
    }
}

fn flags(access: Access) -> c_int {
    let flags = match access {
        Access::Export => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
        Access::Land => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
        Access::Both => ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
    };
    // Many hosts need this for a NIC's full speed, and others ignore it. A completion still comes after its bytes.
    (flags | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING).0 as c_int
}
