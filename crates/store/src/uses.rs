//! A bounded memory of when pages were used.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::SystemTime;

use twox_hash::XxHash3_64;

use crate::access::lock;

/// At least this many of the latest are remembered, and at most twice as many.
const GENERATION: usize = 100_000;

/// The current generation and the one before. A collision of two names' hashes can only misplace a page in eviction.
#[derive(Default)]
pub(crate) struct Uses(Mutex<[HashMap<u64, SystemTime>; 2]>);

impl Uses {
    pub(crate) fn note(&self, name: &str, used: SystemTime) {
        let [current, previous] = &mut *lock(&self.0);
        if current.len() == GENERATION {
            *previous = std::mem::take(current);
        }
        current.insert(hash(name), used);
    }

    pub(crate) fn get(&self, name: &str) -> Option<SystemTime> {
        lock(&self.0).iter().find_map(|generation| generation.get(&hash(name)).copied())
    }

    pub(crate) fn take(&self, name: &str) -> Option<SystemTime> {
        let [current, previous] = lock(&self.0).each_mut().map(|generation| generation.remove(&hash(name)));
        current.or(previous)
    }
}

fn hash(name: &str) -> u64 {
    XxHash3_64::oneshot(name.as_bytes())
}
