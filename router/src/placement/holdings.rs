//! Which workers hold which pages, arranged so that one pass over a prompt matches it against all of them.
//!
//! A page's holders are a sparse bit set. A page that few workers have needs no allocation, and a system prompt that
//! a thousand have is 32 words.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;

/// A worker's number. Numbers are small, since they are used again.
pub(super) type Slot = usize;

const GROUP_SLOTS: usize = u32::BITS as usize;
/// A map that grows is rehashed while every request waits, so there are many small ones.
const SHARDS: usize = 64;

/// The holders among one group of slots.
struct Row {
    group: u32,
    members: u32,
}

pub(super) struct Holdings {
    by_key: Vec<HashMap<u64, SmallVec<[Row; 2]>>>,
    /// So that a worker is forgotten without a search of everyone's pages.
    by_slot: Vec<HashSet<u64>>,
    len: usize,
    len_max: usize,
}

impl Holdings {
    pub(super) fn new(len_max: usize) -> Self {
        Self { by_key: (0..SHARDS).map(|_| HashMap::new()).collect(), by_slot: Vec::new(), len: 0, len_max }
    }

    /// A page counts once for each holder.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn contains(&self, key: u64) -> bool {
        self.by_key[shard(key)].contains_key(&key)
    }

    pub(super) fn has(&self, slot: Slot, key: u64) -> bool {
        self.by_slot.get(slot).is_some_and(|keys| keys.contains(&key))
    }

    /// Says whether there was room.
    pub(super) fn insert(&mut self, slot: Slot, key: u64) -> bool {
        if self.len == self.len_max {
            return false;
        }
        self.by_slot.resize_with(self.by_slot.len().max(slot + 1), HashSet::new);
        if self.by_slot[slot].insert(key) {
            self.len += 1;
            let (rows, new) = (self.by_key[shard(key)].entry(key).or_default(), Row::of(slot));
            match rows.iter_mut().find(|row| row.group == new.group) {
                Some(row) => row.members |= new.members,
                None => rows.push(new),
            }
        }
        true
    }

    pub(super) fn remove(&mut self, slot: Slot, key: u64) {
        if self.by_slot.get_mut(slot).is_some_and(|keys| keys.remove(&key)) {
            self.unlink(slot, key);
        }
    }

    pub(super) fn clear(&mut self, slot: Slot) {
        for key in self.by_slot.get_mut(slot).map(std::mem::take).unwrap_or_default() {
            self.unlink(slot, key);
        }
    }

    fn unlink(&mut self, slot: Slot, key: u64) {
        let Entry::Occupied(mut rows) = self.by_key[shard(key)].entry(key) else { return };
        let old = Row::of(slot);
        rows.get_mut().retain(|row| {
            if row.group == old.group {
                row.members &= !old.members;
            }
            row.members != 0
        });
        if rows.get().is_empty() {
            rows.remove();
        }
        self.len -= 1;
    }

    fn rows(&self, key: u64) -> &[Row] {
        self.by_key[shard(key)].get(&key).map_or(&[], |rows| rows)
    }
}

impl Row {
    fn of(slot: Slot) -> Self {
        Self { group: (slot / GROUP_SLOTS) as u32, members: 1 << (slot % GROUP_SLOTS) }
    }
}

fn shard(key: u64) -> usize {
    key as usize % SHARDS
}

/// For each of `slots` workers, how many of the first `keys` it has in a row, each in any of `places`.
pub(super) fn leading(places: &[Holdings], slots: usize, keys: &[u64]) -> Vec<usize> {
    let groups = slots.div_ceil(GROUP_SLOTS);
    let mut lengths = vec![keys.len(); groups * GROUP_SLOTS];
    let (mut matching, mut holding) = (vec![u32::MAX; groups], vec![0; groups]);
    for (page, &key) in keys.iter().enumerate() {
        for place in places {
            place.rows(key).iter().for_each(|row| holding[row.group as usize] |= row.members);
        }
        let mut any_left = false;
        for (group, (matching, holding)) in matching.iter_mut().zip(&mut holding).enumerate() {
            let mut ended = *matching & !std::mem::take(holding);
            *matching ^= ended;
            any_left |= *matching != 0;
            while ended != 0 {
                lengths[group * GROUP_SLOTS + ended.trailing_zeros() as usize] = page;
                ended &= ended - 1;
            }
        }
        if !any_left {
            break;
        }
    }
    lengths
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SLOTS: [Slot; 5] = [0, 31, 32, 70, 99];
    const LEN_MAX: usize = 16;

    proptest! {
        #[test]
        fn matches_are_those_of_plain_sets(
            changes in prop::collection::vec((0..12u8, 0..2usize, prop::sample::select(&SLOTS), 0..5u64), 0..150),
        ) {
            let mut places = [Holdings::new(LEN_MAX), Holdings::new(LEN_MAX)];
            let mut plain: [HashSet<(Slot, u64)>; 2] = Default::default();
            for (kind, place, slot, key) in changes {
                let (holdings, set) = (&mut places[place], &mut plain[place]);
                match kind {
                    0 => {
                        holdings.clear(slot);
                        set.retain(|held| held.0 != slot);
                    }
                    1 | 2 => {
                        holdings.remove(slot, key);
                        set.remove(&(slot, key));
                    }
                    _ => set.extend(holdings.insert(slot, key).then_some((slot, key))),
                }
                prop_assert!(holdings.len() == set.len() && set.len() <= LEN_MAX);
                let lengths = leading(&places, 100, &[0, 1, 2, 3, 4]);
                for slot in SLOTS {
                    let expected = (0..5).take_while(|&key| plain.iter().any(|set| set.contains(&(slot, key))));
                    prop_assert_eq!(lengths[slot], expected.count());
                }
            }
            SLOTS.into_iter().for_each(|slot| places[0].clear(slot));
            prop_assert!(places[0].by_key.iter().all(HashMap::is_empty));
        }
    }
}
