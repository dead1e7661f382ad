//! The limit on locked memory, which each NIC's registration counts against anew.

use std::{fs, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::Error;

/// What this process may lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memlock {
    Unlimited,
    /// The hard limit, up to which opening a NIC raises the soft one.
    Bytes(u64),
}

impl Memlock {
    pub fn of_this_process() -> Self {
        match getrlimit(Resource::Memlock).maximum {
            Some(bytes) if !is_exempt() => Self::Bytes(bytes),
            _ => Self::Unlimited,
        }
    }
}

/// The kernel honours the capability only in the first user namespace, which maps every user to itself.
fn is_exempt() -> bool {
    let is_capable = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let is_whole = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    is_capable && fs::read_to_string("/proc/self/uid_map").map_or(true, is_whole)
}

pub(crate) fn raise_soft_limit() {
    let maximum = getrlimit(Resource::Memlock).maximum;
    // If this is refused, the limit in force is the one that `explain` reports.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
}

/// Blames the limit for a failure to lock `more` bytes, if it is to blame.
pub(crate) fn explain(error: Error, more: u64) -> Error {
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt());
    blame(error, limit, pinned_bytes().unwrap_or(0).saturating_add(more))
}

pub(crate) fn blame(error: Error, limit: Option<u64>, needed: u64) -> Error {
    // A limit of zero gives EPERM, and any other ENOMEM.
    let is_refusal = matches!(&error, Error::Verb { cause, .. }
        if matches!(cause.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied));
    match limit {
        Some(limit) if is_refusal && needed > limit => Error::Memlock { limit, needed },
        _ => error,
    }
}

fn pinned_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? * 1024)
}
