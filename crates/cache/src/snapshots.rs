//! Finding a snapshot in the tiers. Saving and lending one need nothing of their own: it is a chain of one page.

use std::sync::Arc;

use baton_pages::{Filled, PageKey};
use baton_protocol::{SnapshotStatus, Tier};
use baton_store::Store;

use crate::{PendingPages, Tiers, image};

/// Snapshots that the store is asked about at once, from the deepest back.
const LOOKUP_BATCH: usize = 64;

impl Tiers {
    /// Adds the tiers of the pool's state slots.
    pub fn with_snapshots(mut self, snapshots: Self) -> Self {
        self.snapshots = Some(Arc::new(snapshots));
        self
    }

    pub fn snapshots(&self) -> Option<&Arc<Self>> {
        self.snapshots.as_ref()
    }

    /// How many pages a snapshot weighs.
    pub fn snapshot_pages(&self) -> usize {
        let weigh =
            |snapshots: &Self| image::image_bytes(&*snapshots.memory).div_ceil(image::image_bytes(&*self.memory));
        self.snapshots.as_deref().map_or(0, weigh)
    }

    pub fn snapshot_status(&self) -> Option<SnapshotStatus> {
        let snapshots = self.snapshots.as_ref()?;
        let usage = snapshots.pages.usage();
        Some(SnapshotStatus {
            slots_total: usage.total,
            slots_in_use: usage.in_use,
            cached: usage.cached,
            bytes_per_slot: snapshots.memory.buffers().iter().map(|buffer| buffer.row_bytes).sum(),
            tiers: snapshots.statuses(),
        })
    }

    /// The pool may have a snapshot whose pages have only now come back, so it is asked too.
    pub(crate) fn load_snapshot_from_host(&self, pending: &mut PendingPages) {
        let (Some(snapshots), wanted) = (&self.snapshots, pending.wanted_snapshots()) else { return };
        for &(pages, key) in &wanted {
            if let Some(snapshot) = snapshots.pages.pin_one(key) {
                return pending.commit_snapshot(pages, snapshot);
            }
            if let Some(snapshot) = snapshots.load_one_from_host(key) {
                snapshots.count_lookup(Tier::Host, 1, 1);
                return pending.commit_snapshot(pages, snapshot);
            }
        }
        snapshots.count_lookup(Tier::Host, wanted.len().min(1), 0);
    }

    fn load_one_from_host(&self, key: PageKey) -> Option<Filled> {
        let host = self.host.as_ref()?;
        let (saved, slot) = (host.slots.pin_one(key)?, self.pages.reserve_one()?);
        if host.with_image(saved.id(), |image| image::load(&*self.memory, &key, image, &slot)) {
            return Some(slot.commit());
        }
        host.slots.allocator().forget(saved.id());
        self.count(Tier::Host, |counts| counts.errors += 1);
        None
    }

    /// Restores the snapshot that follows `pages` from an image that the store had, and says whether that was sound.
    pub fn load_stored_snapshot(
        &self,
        (pages, key): (usize, PageKey),
        image: &[u8],
        pending: &mut PendingPages,
    ) -> bool {
        let Some((snapshots, slot)) = self.snapshots.as_ref().and_then(|it| Some((it, it.pages.reserve_one()?))) else {
            return false;
        };
        let is_sound = image::load(&*snapshots.memory, &key, image, &slot);
        snapshots.count(Tier::Storage, |counts| counts.errors += u64::from(!is_sound));
        if is_sound {
            pending.commit_snapshot(pages, slot.commit());
        }
        is_sound
    }
}

/// The first of `keys` that the store has whole, by its index, and its image.
pub fn first_stored(store: &Store, keys: &[PageKey]) -> Option<(usize, impl AsRef<[u8]> + Send + use<>)> {
    for (batch, first) in keys.chunks(LOOKUP_BATCH).zip((0..).step_by(LOOKUP_BATCH)) {
        let missing = store.missing(batch);
        for index in (0..batch.len()).filter(|index| !missing.contains(index)) {
            if let Some(image) = store.get(&batch[index..=index]).pop() {
                return Some((first + index, image));
            }
        }
    }
    None
}
