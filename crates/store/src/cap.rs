//! Keeps a store within its size, with no word between the workers that share it.
//!
//! A sweep lists the store and evicts until a slice of the cap is free. The worker may then write that much, and
//! sweeps again when half of it is gone. So one worker never passes the cap, and each further one adds a slice at most.

use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::access::{Access, PATIENCE, lock, spawn};
use crate::{Entry, Error};

const DEFAULT_MAX_BYTES: u64 = 100 << 30;
/// By default a store takes one part in this many of the room that its disk has for it.
const DEFAULT_DISK_PARTS: u64 = 4;
const SLICES: u64 = 16;
/// A temporary file of this age has no writer.
const ABANDONED: Duration = Duration::from_secs(600);

pub(crate) struct Cap {
    access: Arc<Access>,
    max_bytes: Option<u64>,
    page_bytes: u64,
    state: Mutex<State>,
    changed: Condvar,
}

/// This worker's writes since it started, in pages: `ended <= begun <= allowed` unless the cap has shrunk.
#[derive(Default)]
struct State {
    begun: u64,
    ended: u64,
    allowed: u64,
    /// The next sweep is due when this many have ended.
    due: u64,
    sweeping: bool,
    /// Why the last sweep failed.
    failure: Option<String>,
}

/// The right to write one page, held until the write has ended.
pub(crate) struct Permit(Arc<Cap>);

impl Drop for Permit {
    fn drop(&mut self) {
        lock(&self.0.state).ended += 1;
        self.0.sweep_if_due();
    }
}

impl Cap {
    pub(crate) fn new(access: Arc<Access>, max_bytes: Option<u64>, page_bytes: u64) -> Result<Arc<Self>, Error> {
        let least = 2 * page_bytes;
        if let Some(bytes) = max_bytes.filter(|&bytes| bytes < least) {
            return Err(Error::Config(format!("a store of {bytes} bytes is too small: two pages take {least}")));
        }
        Ok(Arc::new(Self { access, max_bytes, page_bytes, state: Mutex::default(), changed: Condvar::new() }))
    }

    /// Waits, if a sweep has yet to make room.
    pub(crate) fn admit(self: &Arc<Self>) -> io::Result<Permit> {
        self.sweep_if_due();
        let waiting = |state: &mut State| state.begun >= state.allowed && state.failure.is_none();
        let waited = self.changed.wait_timeout_while(lock(&self.state), PATIENCE, waiting);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.begun >= state.allowed {
            let why = state.failure.as_deref().unwrap_or("eviction is still under way");
            return Err(io::Error::other(format!("no room was made for a page: {why}")));
        }
        state.begun += 1;
        Ok(Permit(self.clone()))
    }

    pub(crate) fn sweep_if_due(self: &Arc<Self>) {
        let (mut state, cap) = (lock(&self.state), self.clone());
        if !state.sweeping && state.ended >= state.due {
            // The listing is sure to see only the writes that have ended, so the others come out of the new slice.
            let seen = state.ended;
            state.sweeping = spawn(move || cap.sweep(seen));
            state.failure = None;
        }
    }

    fn sweep(self: Arc<Self>, seen: u64) {
        let outcome = self.evict();
        let mut state = lock(&self.state);
        match &outcome {
            Ok(slice) => (state.allowed, state.due) = (seen + slice, seen + slice.div_ceil(2)),
            Err(error) => state.failure = Some(error.to_string()),
        }
        state.sweeping = false;
        drop(state);
        self.changed.notify_all();
        match outcome {
            Ok(_) => self.sweep_if_due(),
            Err(error) => self.access.count(&error),
        }
    }

    /// Returns the pages that there is room for.
    fn evict(&self) -> io::Result<u64> {
        self.access.call(|backend| backend.prepare())?;
        let (mut pages, mut temporary): (Vec<_>, Vec<_>) = self.access.list()?.into_iter().partition(Entry::is_page);
        temporary.retain(|entry| entry.used.elapsed().is_ok_and(|age| age > ABANDONED));
        self.access.remove(&temporary)?;

        let mut stored: u64 = pages.iter().map(|page| page.bytes).sum();
        let max_bytes = self.max_bytes.map_or_else(|| self.default_bytes(stored), Ok)?;
        let slice = (max_bytes / SLICES / self.page_bytes).max(1);
        let keep = max_bytes.checked_sub(slice * self.page_bytes);
        // The order is the same for every worker, so two that sweep at once do not evict twice as much.
        pages.sort_unstable_by(|a, b| (a.used, &a.name).cmp(&(b.used, &b.name)));
        let mut victims = 0;
        while stored > keep.unwrap_or(0) {
            stored -= pages[victims].bytes;
            victims += 1;
        }
        self.access.remove(&pages[..victims])?;
        keep.map(|_| slice).ok_or(io::ErrorKind::StorageFull.into())
    }

    fn default_bytes(&self, stored: u64) -> io::Result<u64> {
        let free = self.access.call(|backend| backend.free_bytes())?;
        Ok(free.map_or(u64::MAX, |free| free.saturating_add(stored) / DEFAULT_DISK_PARTS).min(DEFAULT_MAX_BYTES))
    }
}
