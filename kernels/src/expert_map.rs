//! Which rank runs each expert, and how that follows the load.
//!
//! An expert never leaves its *home* rank. Each rank also has spare slots for copies of other ranks' experts. The rows
//! that choose an expert fall into [`SHARES`] equal shares, and the map gives each share to the home or to a copy.

use std::ops::Range;

use crate::ranks::part;

pub const SHARES: usize = 64;
/// A new map must leave the busiest rank with no more than this much of its load. Smaller gains are mostly noise.
const WORTHWHILE: f64 = 0.98;

#[derive(Clone, Debug, PartialEq)]
pub struct ExpertMap {
    experts: usize,
    /// For each rank, the expert in each spare slot.
    copies: Vec<Vec<Option<usize>>>,
    /// The rank of each *cell*, which is `expert * SHARES + share`.
    cells: Vec<usize>,
}

/// A copy to make.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub expert: usize,
    pub from: usize,
    pub to: usize,
    pub spare: usize,
}

/// The cell of a row's choice. `spread.cu` computes the same.
pub(crate) fn cell(expert: usize, position: usize, row: usize) -> usize {
    expert * SHARES + baton_pages::mix(position as u64, row as u64) as usize % SHARES
}

impl ExpertMap {
    /// Every expert runs at home. No rank has more spare slots than experts.
    pub fn new(experts: usize, ranks: usize, spares: usize) -> Self {
        let cells = (0..ranks).flat_map(|rank| vec![rank; part(experts, rank, ranks).len() * SHARES]).collect();
        Self { experts, copies: vec![vec![None; spares]; ranks], cells }
    }

    pub(crate) fn rank_of(&self, cell: usize) -> usize {
        self.cells[cell]
    }

    pub(crate) fn homed(&self, rank: usize) -> Range<usize> {
        part(self.experts, rank, self.copies.len())
    }

    fn home(&self, expert: usize) -> usize {
        ((expert + 1) * self.copies.len() - 1) / self.experts
    }

    /// The spare slot in which `rank` has a copy of `expert`.
    pub(crate) fn spare_of(&self, rank: usize, expert: usize) -> Option<usize> {
        self.copies[rank].iter().position(|&copy| copy == Some(expert))
    }

    /// The busiest rank's load over the mean, if each cell has this many rows.
    pub fn imbalance(&self, loads: &[u64]) -> f64 {
        let mut by_rank = vec![0; self.copies.len()];
        self.cells.iter().zip(loads).for_each(|(&rank, load)| by_rank[rank] += load);
        let (most, total) = (by_rank.iter().max().copied().unwrap_or(0), by_rank.iter().sum::<u64>());
        if total == 0 { 1.0 } else { (most * by_rank.len() as u64) as f64 / total as f64 }
    }

    /// A map that is clearly better for these loads, if there is one. Every rank works out the same.
    pub fn rebalanced(&self, loads: &[u64]) -> Option<Self> {
        // Which share a row falls into is chance, so only an expert's total says anything of the future.
        let even = Vec::from_iter(loads.chunks(SHARES).flat_map(|cells| [cells.iter().sum::<u64>(); SHARES]));
        let mut map = Self::new(self.experts, self.copies.len(), self.copies[0].len());
        let wanted = map.shed(&even);
        for (rank, wanted) in wanted.iter().enumerate() {
            let mut new = wanted.iter().filter(|&&expert| self.spare_of(rank, expert).is_none());
            map.copies[rank].clone_from(&self.copies[rank]);
            for slot in map.copies[rank].iter_mut().filter(|slot| !slot.is_some_and(|old| wanted.contains(&old))) {
                *slot = new.next().copied().or(*slot);
            }
        }
        (map.imbalance(&even) < WORTHWHILE * self.imbalance(&even)).then_some(map)
    }

    /// Has the busiest rank give shares of its heaviest expert to the idlest that can take it, again and again.
    /// Returns the copies that each rank then needs.
    fn shed(&mut self, loads: &[u64]) -> Vec<Vec<usize>> {
        let (ranks, spares) = (self.copies.len(), self.copies[0].len());
        let (mut by_rank, mut wanted) = (vec![0; ranks], vec![Vec::new(); ranks]);
        self.cells.iter().zip(loads).for_each(|(&rank, load)| by_rank[rank] += load);
        let (mean, mut at_home) = (by_rank.iter().sum::<u64>() / ranks as u64, vec![SHARES; self.experts]);
        loop {
            let busiest = (0..ranks).max_by_key(|&rank| by_rank[rank]).unwrap_or(0);
            let heaviest = self.homed(busiest).max_by_key(|&expert| loads[expert * SHARES] * at_home[expert] as u64);
            let Some(expert) = heaviest.filter(|&expert| loads[expert * SHARES] > 0) else { return wanted };
            let can_take = |&rank: &usize| wanted[rank].len() < spares || wanted[rank].contains(&expert);
            let Some(idlest) = (0..ranks).filter(can_take).min_by_key(|&rank| by_rank[rank]) else { return wanted };
            let (each, gap) = (loads[expert * SHARES], by_rank[busiest] - by_rank[idlest]);
            // A slot is scarcer than a rank's time, so a rank that can be given load back sheds all that the other takes.
            let mut room = mean.saturating_sub(by_rank[idlest]);
            if wanted[busiest].len() == spares {
                room = room.min(by_rank[busiest] - mean);
            }
            let shares = ((room / each) as usize).max(usize::from(each < gap)).min(at_home[expert]);
            if shares == 0 {
                return wanted;
            }
            at_home[expert] -= shares;
            self.cells[expert * SHARES + at_home[expert]..][..shares].fill(idlest);
            by_rank[busiest] -= shares as u64 * each;
            by_rank[idlest] += shares as u64 * each;
            if !wanted[idlest].contains(&expert) {
                wanted[idlest].push(expert);
            }
        }
    }

    /// What turns `old` into this map.
    pub fn moves_from(&self, old: &Self) -> Vec<Move> {
        let mut moves = Vec::new();
        for (to, (new, old)) in self.copies.iter().zip(&old.copies).enumerate() {
            for (spare, (&new, _)) in new.iter().zip(old).enumerate().filter(|(_, (new, old))| new != old) {
                moves.extend(new.map(|expert| Move { expert, from: self.home(expert), to, spare }));
            }
        }
        moves
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loads(of_expert: impl Fn(usize) -> u64) -> Vec<u64> {
        (0..256).flat_map(|expert| [of_expert(expert); SHARES]).collect()
    }

    #[test]
    fn skewed_loads_end_within_15_percent_of_the_mean_and_then_stay_put() {
        let zipf = |seed| move |expert| 100_000 / (1 + (expert as u64 * 77 + seed) % 256);
        let skews = [loads(zipf(0)), loads(zipf(131)), loads(|expert| if expert < 8 { 1200 } else { 100 })];
        let mut map = ExpertMap::new(256, 8, 2);
        for loads in skews {
            assert!(map.imbalance(&loads) > 1.5);
            let new = map.rebalanced(&loads).unwrap();
            assert!(new.imbalance(&loads) < 1.15, "{}", new.imbalance(&loads));
            assert!(new.moves_from(&map).iter().all(|it| new.homed(it.from).contains(&it.expert) && it.from != it.to));
            let holds =
                |cell: usize, rank| new.home(cell / SHARES) == rank || new.spare_of(rank, cell / SHARES).is_some();
            assert!(new.cells.iter().enumerate().all(|(cell, &rank)| holds(cell, rank)));
            assert_eq!(new.rebalanced(&loads), None);
            map = new;
        }
    }

    #[test]
    fn even_loads_and_none_move_nothing() {
        assert_eq!([0, 9].map(|load| ExpertMap::new(256, 8, 2).rebalanced(&loads(|_| load))), [None, None]);
    }

    #[test]
    fn an_experts_home_holds_it_even_if_the_ranks_do_not_divide_them() {
        let map = ExpertMap::new(16, 3, 0);
        assert!((0..16).all(|expert| map.homed(map.home(expert)).contains(&expert)));
    }
}
