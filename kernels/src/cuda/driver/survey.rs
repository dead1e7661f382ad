//! Measuring a card without opening it. A context takes memory and time, and fails on a card that is full or taken.

use std::{
    ffi::{CString, c_char, c_int, c_uint, c_void},
    ptr,
    sync::LazyLock,
};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use libloading::Library;

use super::{
    Context,
    discover::{attribute, name, usable_device},
    status::check,
};
use crate::{Error, Result};

/// A little more than a context takes on an H200.
const CONTEXT_BYTES: usize = 600 << 20;
const NVML_INSUFFICIENT_SIZE: c_int = 7;

#[derive(Clone, Debug)]
pub struct Gpu {
    pub name: String,
    /// What is left once a process has opened the card.
    pub free_bytes: usize,
    pub total_bytes: usize,
    /// How many more processes its compute mode admits, if it has a limit.
    pub seats: Option<usize>,
}

/// One card, or the reason why it cannot be used. It is opened for a moment only where NVML does not know it.
pub fn survey(ordinal: usize) -> Result<Gpu> {
    let (device, mut total_bytes) = (usable_device(ordinal)?, 0);
    // SAFETY: the driver is initialised and gave us `device`.
    check(unsafe { sys::cuDeviceTotalMem_v2(&mut total_bytes, device) }, "measuring memory")?;
    let (free_bytes, is_in_use) = match NVML.as_ref().and_then(|nvml| usage(nvml, device)) {
        Some((free_bytes, is_in_use)) => (free_bytes.saturating_sub(CONTEXT_BYTES), is_in_use),
        None => match Context::open_briefly(ordinal) {
            Ok(context) => (context.describe()?.free_bytes, false),
            // It is full, or taken.
            Err(Error::Unsupported(_)) => (0, true),
            Err(error) => return Err(error),
        },
    };
    let mode = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)?;
    // Under MPS the one process is its server, which any number of others share.
    let is_shared = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED)? != 0;
    let mut seats = None;
    if mode == sys::CUcomputemode::CU_COMPUTEMODE_PROHIBITED as u32 {
        seats = Some(0);
    } else if mode == sys::CUcomputemode::CU_COMPUTEMODE_EXCLUSIVE_PROCESS as u32 && !is_shared {
        seats = Some(usize::from(!is_in_use));
    }
    Ok(Gpu { name: name(device)?, free_bytes, total_bytes, seats })
}

/// The library behind nvidia-smi, which comes with the driver.
static NVML: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: its initialisers ask nothing of us, and the type is that of `nvml.h`.
    unsafe {
        let library = Library::new("libnvidia-ml.so.1").ok()?;
        let status = library.get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2").ok()?();
        (status == 0).then_some(library)
    }
});

/// A card's free bytes, and whether any process computes on it.
fn usage(nvml: &Library, device: sys::CUdevice) -> Option<(usize, bool)> {
    type Card = *mut c_void;
    type Find = unsafe extern "C" fn(*const c_char, *mut Card) -> c_int;
    type Memory = unsafe extern "C" fn(Card, *mut [u64; 3]) -> c_int;
    type Processes = unsafe extern "C" fn(Card, *mut c_uint, *mut c_void) -> c_int;

    let (mut uuid, mut card, mut memory, mut processes) = (sys::CUuuid { bytes: [0; 16] }, ptr::null_mut(), [0; 3], 0);
    // SAFETY: both libraries are initialised, and each type is that of `nvml.h`. With a count of 0 no process is written.
    unsafe {
        sys::cuDeviceGetUuid_v2(&mut uuid, device).result().ok()?;
        let find = nvml.get::<Find>("nvmlDeviceGetHandleByUUID").ok()?;
        // The two libraries number cards differently, so the UUID is the link.
        let names = ["GPU", "MIG"].map(|kind| uuid_text(kind, uuid.bytes.map(|byte| byte as u8)));
        names.iter().find(|name| find(name.as_ptr(), &mut card) == 0)?;
        if nvml.get::<Memory>("nvmlDeviceGetMemoryInfo").ok()?(card, &mut memory) != 0 {
            return None;
        }
        let list = nvml.get::<Processes>("nvmlDeviceGetComputeRunningProcesses_v3").ok()?;
        let [_total, free, _used] = memory;
        Some((free as usize, list(card, &mut processes, ptr::null_mut()) == NVML_INSUFFICIENT_SIZE))
    }
}

fn uuid_text(kind: &str, bytes: [u8; 16]) -> CString {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    let groups = [kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
    CString::new(groups.join("-")).unwrap_or_default()
}
