//! Owners for libibverbs' objects. Each holds what it was made from, so any order of dropping is a right one.
//!
//! Only the classic verbs are used, because rdma-sys gets the extended ones wrong on 64-bit hosts. The results of the
//! calls that destroy are ignored: with the order assured, they fail only once the device itself is gone.

#![allow(unsafe_code)]

mod completions;
mod device;
mod queue_pair;
mod registration;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub(crate) use completions::wait;
pub(crate) use device::{Address, Device, device_names};
pub(crate) use queue_pair::{QueuePair, Role};
pub(crate) use registration::Registration;

use crate::{Choice, Error, Result};

/// A libibverbs object, and the call that destroys it.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe, and ties no object to a thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a verb has just returned, which is null with `errno` set if it failed.
    ///
    /// # Safety
    ///
    /// `destroy` must be the right call for the object, which nothing else may own.
    unsafe fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        Ok(Self { object: NonNull::new(object).ok_or_else(io::Error::last_os_error)?, destroy })
    }

    fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: by the contract of `new`.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// Most verbs return an error's number. A few providers return -1 and set `errno`.
fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

trait During<T> {
    /// Says which device failed, and at what.
    fn during(self, choice: &Choice, action: &'static str) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, choice: &Choice, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Verb { device: choice.device.clone(), action, cause })
    }
}
