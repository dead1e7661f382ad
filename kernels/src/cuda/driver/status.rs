//! What every call into the driver shares.

use cudarc::driver::sys::CUresult;

use crate::{Error, Result};

/// A place in device memory, or in pinned host memory as the device sees it.
pub(in crate::cuda) type Address = u64;

pub(super) fn check(result: CUresult, doing: &str) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(Error::Driver(format!("the GPU failed while {doing}: {failure:?}"))),
    }
}
