//! Mapping a file that another program may cut short.
//!
//! Reading past its new end raises SIGBUS, which would end the process with no word of why. `cp` does that to its target
//! before it writes. So a handler puts zeros in the file's place and takes note, and [`super::WeightFiles::check`] fails
//! before anything that was computed from them is used. A page that the disk cannot read goes the same way.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::{io, iter, mem, ptr};

use libc::{c_int, c_void, sigaction, siginfo_t};
use memmap2::{Advice, Mmap, UncheckedAdvice};

pub(super) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// `MADV_COLLAPSE`, which the libc crate has only for glibc.
const COLLAPSE: c_int = 25;

/// A list that only grows, since the handler can take no lock. It has an entry for each file that was ever mapped.
static REGIONS: OnceLock<&Region> = OnceLock::new();
static EARLIER_ACTION: OnceLock<sigaction> = OnceLock::new();

/// Where a file is mapped, or was.
pub(super) struct Region {
    start: usize,
    /// 0 once it is unmapped.
    len: AtomicUsize,
    faulted: AtomicBool,
    next: OnceLock<&'static Region>,
}

impl Region {
    pub(super) fn is_mapped(&self) -> bool {
        self.len.load(SeqCst) > 0
    }

    /// Whether a read failed, after which the whole file reads as zeros.
    pub(super) fn has_faulted(&self) -> bool {
        self.faulted.load(SeqCst)
    }
}

pub(super) struct Mapping {
    map: Mmap,
    pub(super) region: &'static Region,
}

impl Mapping {
    pub(super) fn new(file: &File) -> io::Result<Self> {
        EARLIER_ACTION.get_or_init(install_handler);
        // SAFETY: another program can change these bytes. Past the header they are only ever numbers, of which any
        // is valid, and nothing that was computed from them is used before the file is known to be as it was.
        let map = unsafe { Mmap::map(file) }?;
        let (start, len) = (map.as_ptr().addr(), AtomicUsize::new(map.len()));
        let region =
            &*Box::leak(Box::new(Region { start, len, faulted: AtomicBool::new(false), next: OnceLock::new() }));
        let mut link = &REGIONS;
        while link.set(region).is_err() {
            link = &link.wait().next;
        }
        Ok(Self { map, region })
    }

    /// Reads a byte, and says whether the system had it in its cache. `mincore` tells that only to the file's owner.
    pub(super) fn was_cached(&self, offset: usize) -> bool {
        let waits = || {
            // SAFETY: all zeros is a valid `rusage`, which the call fills in.
            unsafe {
                let mut usage = mem::zeroed();
                libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
                usage.ru_majflt
            }
        };
        let before = waits();
        self.enter(offset..offset + 1) && waits() == before
    }

    /// Takes these bytes' page faults now and all at once. It fails before Linux 5.14, and past the file's end.
    pub(super) fn enter(&self, range: Range<usize>) -> bool {
        self.map.advise_range(Advice::PopulateRead, range.start, range.len()).is_ok()
    }

    /// Has the system cache this part of the file in one huge page. Only some kernels and file systems can.
    pub(super) fn collapse(&self, page: usize) -> bool {
        let bytes = &self.map[page * HUGE_PAGE_BYTES..][..HUGE_PAGE_BYTES];
        // SAFETY: the range is mapped, and keeps its bytes and its address.
        unsafe { libc::madvise(bytes.as_ptr().cast_mut().cast(), bytes.len(), COLLAPSE) == 0 }
    }

    /// Undoes [`Self::enter`]. Otherwise a large model leaves gigabytes of page tables, and unmapping it stalls the process.
    pub(super) fn leave(&self, range: Range<usize>) {
        // SAFETY: a mapped file's bytes stay what they are, and are faulted in again by whoever still reads them.
        drop(unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) });
    }
}

/// Lets `Bytes` share a mapping.
pub(super) struct Shared(pub(super) Arc<Mapping>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.region.len.store(0, SeqCst);
    }
}

/// Returns the action that it replaced.
fn install_handler() -> sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that SA_SIGINFO asks for.
    unsafe {
        let (mut action, mut earlier): (sigaction, sigaction) = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

/// The read that failed runs again when this returns.
extern "C" fn on_bus_error(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    for region in iter::successors(REGIONS.get(), |region| region.next.get()) {
        let len = region.len.load(SeqCst);
        if !(region.start..region.start + len).contains(&address) {
            continue;
        }
        region.faulted.store(true, SeqCst);
        let (start, flags) = (region.start as *mut c_void, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
        // SAFETY: this replaces exactly the mapping that the interrupted thread has borrowed, so it is still ours.
        if unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) } == start {
            return;
        }
    }
    // Not a fault in the weights, so it is raised again for whoever handled such faults before.
    if let Some(earlier) = EARLIER_ACTION.get() {
        // SAFETY: the kernel wrote this action.
        unsafe { sigaction(libc::SIGBUS, earlier, ptr::null_mut()) };
    }
}
