//! Keeping the best few of many scores, without holding them all.

use std::cmp::Ordering;

/// The `count` highest scores offered, which come in order of index. The lower index wins a tie, and NaN loses.
pub(super) struct Best {
    count: usize,
    entries: Vec<(u32, f32)>,
    /// The score to beat, once `count` are known to reach it.
    floor: Option<f32>,
}

impl Best {
    pub(super) fn new(count: usize) -> Self {
        Self { count, entries: Vec::new(), floor: None }
    }

    /// The best of `scores`, best first.
    pub(super) fn of(count: usize, scores: &[f32]) -> Vec<(u32, f32)> {
        let mut best = Self::new(count);
        best.offer(0, scores);
        best.prune();
        best.entries.sort_unstable_by(better_first);
        best.entries
    }

    /// Offers the scores of the indices from `first` on.
    pub(super) fn offer(&mut self, first: usize, scores: &[f32]) {
        if self.count == 0 {
            return;
        }
        for (index, &score) in (first as u32..).zip(scores) {
            if self.floor.is_none_or(|floor| score > floor) {
                // Adding zero makes -0 equal to 0 in the total order.
                self.entries.push((index, score.max(f32::NEG_INFINITY) + 0.0));
                if self.entries.len() == 2 * self.count {
                    self.prune();
                }
            }
        }
    }

    /// The best indices, lowest first.
    pub(super) fn indices(mut self) -> Vec<u32> {
        self.prune();
        let mut indices: Vec<u32> = self.entries.iter().map(|entry| entry.0).collect();
        indices.sort_unstable();
        indices
    }

    fn prune(&mut self) {
        if self.entries.len() > self.count {
            self.floor = Some(self.entries.select_nth_unstable_by(self.count - 1, better_first).1.1);
            self.entries.truncate(self.count);
        }
    }
}

fn better_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}
