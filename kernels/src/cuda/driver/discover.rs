//! Finding cards.

use std::{ffi::CStr, sync::LazyLock, thread};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::{
    libraries::{self, LIBRARIES},
    status::check,
};
use crate::{Error, Result};

/// Ampere brought bf16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: u32 = 80;

/// How many cards this process can see: 0 without a driver. It opens none of them.
pub fn gpu_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        if !libraries::load("cuda") {
            return 0;
        }
        let mut count = 0;
        let found = thread::scope(|scope| {
            // Either takes tenths of a second.
            scope.spawn(|| LazyLock::force(&LIBRARIES));
            // SAFETY: the library is loaded, and is initialised before its second use.
            unsafe { sys::cuInit(0).result().is_ok() && sys::cuDeviceGetCount(&mut count).result().is_ok() }
        });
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
    if let Some(fault) = libraries::fault(version, &LIBRARIES) {
        return refuse(fault);
    }
    let capability = capability(device)?;
    if capability < OLDEST_CAPABILITY {
        return refuse(format!("the {} is sm_{capability}: use a card of sm_80 (Ampere) or later", name(device)?));
    }
    Ok(device)
}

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
