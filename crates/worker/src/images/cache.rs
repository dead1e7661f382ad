//! The embeddings that a worker has computed or pulled, in the host's memory. The least recently used go first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use baton_pages::Digest;
use tokio::sync::OnceCell;

use super::Rows;

const BYTES_MAX: usize = 512 << 20;
const IMAGES_MAX: usize = 4096;

/// Empty while the image is under way.
type Slot = Arc<OnceCell<Rows>>;

#[derive(Default)]
pub(crate) struct Cache(Mutex<HashMap<Digest, (Instant, Slot)>>);

impl Cache {
    fn lock(&self) -> MutexGuard<'_, HashMap<Digest, (Instant, Slot)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn slot(&self, salt: &str, image: Digest) -> Slot {
        let (mut slots, now) = (self.lock(), Instant::now());
        slots.retain(|_, (_, slot)| slot.initialized() || Arc::strong_count(slot) > 1);
        let key = Digest::of([salt.as_bytes(), image.as_bytes()]);
        let (used, slot) = slots.entry(key).or_insert_with(|| (now, Slot::default()));
        *used = now;
        slot.clone()
    }

    pub(super) fn trim(&self) {
        let mut slots = self.lock();
        let mut held = Vec::from_iter(
            slots.iter().filter_map(|(&key, (used, slot))| Some((*used, key, slot.get()?.blob.0.len()))),
        );
        held.sort_unstable();
        let mut total = 0;
        for (newer, (_, key, bytes)) in held.into_iter().rev().enumerate() {
            total += bytes;
            if total > BYTES_MAX || newer >= IMAGES_MAX {
                slots.remove(&key);
            }
        }
    }

    pub(crate) fn clear(&self) {
        self.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use baton_protocol::Blob;

    use super::*;

    #[test]
    fn the_least_recently_used_go_first_and_salts_share_nothing() {
        let (cache, [a, b, c]) = (Cache::default(), ["a", "b", "c"].map(|name| Digest::of([name])));
        // Memory that is never written is never taken.
        let rows = Rows { blob: Blob(vec![0; BYTES_MAX / 2].into()), checksum: a };
        for image in [a, b, a, c] {
            drop(cache.slot("", image).set(rows.clone()));
            cache.trim();
        }
        assert_eq!([a, b, c].map(|image| cache.slot("", image).initialized()), [true, false, true]);
        assert!(!cache.slot("other", a).initialized());
    }
}
