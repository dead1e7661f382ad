//! The memory that all of a process's grammars hold together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Beyond this, lexers forget what they have learnt, unused grammars go, and large new ones have to wait.
pub(crate) const MEMORY_MAX: usize = 256 << 20;

#[derive(Clone)]
pub(crate) struct Memory {
    used: Arc<AtomicUsize>,
    max: usize,
}

/// Counts until it is dropped.
pub(crate) struct Charge {
    memory: Memory,
    bytes: AtomicUsize,
}

impl Memory {
    pub(crate) fn new(max: usize) -> Self {
        Self { used: Arc::default(), max }
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.used() > self.max
    }

    pub(crate) fn charge(&self, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, Ordering::Relaxed);
        Charge { memory: self.clone(), bytes: bytes.into() }
    }
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn grow_to(&self, bytes: usize) {
        let before = self.bytes.fetch_max(bytes, Ordering::Relaxed);
        self.memory.used.fetch_add(bytes.saturating_sub(before), Ordering::Relaxed);
    }
}

impl Clone for Charge {
    fn clone(&self) -> Self {
        self.memory.charge(self.bytes())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes(), Ordering::Relaxed);
    }
}
