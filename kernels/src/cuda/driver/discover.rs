//! Finding cards, and the libraries that they need. cudarc panics on a missing library, so each is probed first.

use std::{ffi::CStr, sync::LazyLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::status::check;
use crate::{Error, Result};

/// Ampere brought bf16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: u32 = 80;
/// CUDA 12.8 is the first that has every entry point that we call.
const OLDEST_DRIVER: i32 = 12_080;

/// How many cards this process can see: 0 without a driver. It opens none of them.
pub fn gpu_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let mut count = 0;
        // SAFETY: the library is probed before its first use, and initialised before the second.
        let found = unsafe {
            sys::is_culib_present()
                && sys::cuInit(0).result().is_ok()
                && sys::cuDeviceGetCount(&mut count).result().is_ok()
        };
        if found { count as usize } else { 0 }
    });
    *COUNT
}

pub(super) fn usable_device(ordinal: usize) -> Result<sys::CUdevice> {
    let refuse = |why: String| Err(Error::Unsupported(format!("{why}, or use --device cpu")));
    match gpu_count() {
        0 => return refuse("no NVIDIA GPU was found: check that nvidia-smi lists one".into()),
        count if ordinal >= count => return refuse(format!("there is no GPU {ordinal}: choose one below {count}")),
        _ => {}
    }
    let (mut device, mut version) = (0, 0);
    // SAFETY: `gpu_count` initialised the driver.
    unsafe {
        check(sys::cuDeviceGet(&mut device, ordinal as i32), "finding a card")?;
        check(sys::cuDriverGetVersion(&mut version), "reading the driver's version")?;
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return refuse(format!("the NVIDIA driver supports CUDA {major}.{minor}: upgrade it to one for 12.8 or later"));
    }
    let capability = capability(device)?;
    if capability < OLDEST_CAPABILITY {
        return refuse(format!("the {} is sm_{capability}: use a card of sm_80 (Ampere) or later", name(device)?));
    }
    match *MISSING_LIBRARY {
        Some(library) => refuse(format!("{library} was not found: install CUDA and add it to LD_LIBRARY_PATH")),
        None => Ok(device),
    }
}

static MISSING_LIBRARY: LazyLock<Option<&str>> = LazyLock::new(|| {
    // SAFETY: loading NVIDIA's libraries runs only their own initialisers.
    let present = unsafe { [cudarc::nvrtc::sys::is_culib_present(), cudarc::cublaslt::sys::is_culib_present()] };
    ["libnvrtc", "libcublasLt"].into_iter().zip(present).find_map(|(library, present)| (!present).then_some(library))
});

pub(super) fn name(device: sys::CUdevice) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the driver writes no more than the length that it is given.
    check(unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device) }, "naming a card")?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

pub(super) fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the driver is initialised and gave us `device`.
    check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }, "reading a card's properties")?;
    Ok(value as u32)
}

pub(super) fn capability(device: sys::CUdevice) -> Result<u32> {
    let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}
