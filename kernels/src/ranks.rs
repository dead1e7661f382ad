//! Who holds what when a model runs on several ranks.
//!
//! ```text
//! --tensor-parallel-size 2 --expert-parallel-size 4 --pipeline-parallel-size 2
//!
//!            replica 0   replica 1
//! stage 0    0  1        2  3        a stage's ranks share its experts
//! stage 1    4  5        6  7        0 and 2 lead, and 4 and 6 sample
//! ```

use std::fmt;
use std::ops::Range;

/// A prompt's step of this many rows divides them among the tensor ranks from one block's sum to the next one's norm.
/// With fewer, one all-reduce is quicker than its two halves.
const SPLIT_ROWS_MIN: usize = 256;
/// An MLP is cut at multiples of the first of these that leaves every rank a part. No format's blocks are wider.
const WIDTH_UNITS: [usize; 6] = [128, 64, 32, 16, 8, 1];
/// Rows of logits stay aligned for a GPU.
const VOCABULARY_UNIT: usize = 8;

/// The sizes of a worker's group. Of `tensor` and `experts`, one divides the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parallelism {
    pub tensor: usize,
    pub pipeline: usize,
    /// The parts that a stage's routed experts are dealt into.
    pub experts: usize,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self { tensor: 1, pipeline: 1, experts: 1 }
    }
}

impl Parallelism {
    pub fn stage_ranks(self) -> usize {
        self.tensor.max(self.experts)
    }

    pub fn ranks(self) -> usize {
        self.stage_ranks() * self.pipeline
    }

    /// Each has a scheduler and sequences of its own.
    pub fn replicas(self) -> usize {
        self.stage_ranks() / self.tensor
    }

    /// The ranks that each expert is sliced over.
    pub fn slices(self) -> usize {
        self.stage_ranks() / self.experts
    }

    pub fn rank(self, index: usize) -> Rank {
        Rank { sizes: self, index }
    }
}

/// As flags, without those that are 1.
impl fmt::Display for Parallelism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut flags = Vec::new();
        for (name, size) in [("tensor", self.tensor), ("pipeline", self.pipeline), ("expert", self.experts)] {
            if size > 1 {
                flags.push(format!("--{name}-parallel-size {size}"));
            }
        }
        f.write_str(&if flags.is_empty() { "one rank".into() } else { flags.join(" ") })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rank {
    pub sizes: Parallelism,
    pub index: usize,
}

/// The ranks of one collective, and this one's place among them.
#[derive(Clone, Debug)]
pub struct Team {
    pub ranks: Vec<usize>,
    pub place: usize,
}

impl Team {
    pub fn others(&self) -> Vec<usize> {
        self.ranks.iter().copied().filter(|&rank| rank != self.ranks[self.place]).collect()
    }
}

/// A rank's heads, and the groups that they belong to, such as their KV heads. A group may lie on several ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadShare {
    pub heads: Range<usize>,
    pub groups: Range<usize>,
}

/// Part `index` of `count`. No two differ by more than one, and the last is among the largest.
pub(crate) fn part(len: usize, index: usize, count: usize) -> Range<usize> {
    len * index / count..len * (index + 1) / count
}

fn width_part(width: usize, index: usize, count: usize) -> Range<usize> {
    let unit = WIDTH_UNITS.into_iter().find(|&unit| width.div_ceil(unit) >= count).unwrap_or(1);
    let units = part(width.div_ceil(unit), index, count);
    units.start * unit..width.min(units.end * unit)
}

impl Rank {
    pub fn stage(self) -> usize {
        self.index / self.sizes.stage_ranks()
    }

    pub fn is_last_stage(self) -> bool {
        self.stage() + 1 == self.sizes.pipeline
    }

    pub fn tensor_rank(self) -> usize {
        self.index % self.sizes.tensor
    }

    fn in_stage(self) -> usize {
        self.index % self.sizes.stage_ranks()
    }

    /// Which part of the routed experts it holds.
    pub fn expert_rank(self) -> usize {
        self.in_stage() / self.sizes.slices()
    }

    /// Which slice of each of those.
    pub fn slice(self) -> usize {
        self.index % self.sizes.slices()
    }

    /// The rank that has its replica's scheduler.
    pub fn leader(self) -> usize {
        self.in_stage() - self.tensor_rank()
    }

    pub fn is_leader(self) -> bool {
        self.index == self.leader()
    }

    /// The rank that draws its replica's tokens.
    pub fn sampler(self) -> usize {
        self.leader() + self.sizes.ranks() - self.sizes.stage_ranks()
    }

    fn team(self, place: usize, stride: usize, count: usize) -> Team {
        Team { ranks: (self.index - place * stride..).step_by(stride).take(count).collect(), place }
    }

    pub fn tensor_team(self) -> Team {
        self.team(self.tensor_rank(), 1, self.sizes.tensor)
    }

    pub fn pipeline_team(self) -> Team {
        self.team(self.stage(), self.sizes.stage_ranks(), self.sizes.pipeline)
    }

    /// The ranks of its stage that have the same slice of their experts.
    pub fn expert_team(self) -> Team {
        self.team(self.expert_rank(), self.sizes.slices(), self.sizes.experts)
    }

    pub fn stage_team(self) -> Team {
        self.team(self.in_stage(), 1, self.sizes.stage_ranks())
    }

    /// Its counterpart in every replica.
    pub fn counterparts(self) -> Team {
        self.team(self.in_stage() / self.sizes.tensor, self.sizes.tensor, self.sizes.replicas())
    }

    /// The ranks of its replica but the leader.
    pub fn followers(self) -> Vec<usize> {
        let is_follower = |&index: &usize| index != self.leader() && self.sizes.rank(index).leader() == self.leader();
        (0..self.sizes.ranks()).filter(is_follower).collect()
    }

    /// Ranks take whole groups if there are enough, and otherwise divide each group's heads. Too few leave some none.
    pub fn heads(self, heads: usize, groups: usize) -> HeadShare {
        let (own, ranks, each) = (self.tensor_rank(), self.sizes.tensor, heads / groups);
        if ranks <= groups {
            let groups = part(groups, own, ranks);
            return HeadShare { heads: groups.start * each..groups.end * each, groups };
        }
        let group = (0..groups).find(|&group| part(ranks, group, groups).contains(&own)).unwrap_or(0);
        let sharing = part(ranks, group, groups);
        let within = part(each, own - sharing.start, sharing.len());
        HeadShare { heads: group * each + within.start..group * each + within.end, groups: group..group + 1 }
    }

    /// Its part of a dense MLP's width.
    pub fn mlp_width(self, width: usize) -> Range<usize> {
        width_part(width, self.tensor_rank(), self.sizes.tensor)
    }

    pub fn expert_width(self, width: usize) -> Range<usize> {
        width_part(width, self.slice(), self.sizes.slices())
    }

    pub fn experts(self, experts: usize) -> Range<usize> {
        part(experts, self.expert_rank(), self.sizes.experts)
    }

    /// The tokens of every tensor rank but perhaps the last.
    pub fn vocabulary_share(self, vocab: usize) -> usize {
        vocab.div_ceil(self.sizes.tensor).next_multiple_of(VOCABULARY_UNIT)
    }

    pub fn vocabulary(self, vocab: usize) -> Range<usize> {
        share(vocab, self.vocabulary_share(vocab), self.tensor_rank())
    }

    /// Its part of a step's rows, where they are divided.
    pub(crate) fn rows(self, rows: usize) -> Range<usize> {
        share(rows, rows.div_ceil(self.sizes.tensor), self.tensor_rank())
    }
}

/// Collectives take equal shares, so the last ranks' may be short or empty.
pub(crate) fn share(len: usize, each: usize, index: usize) -> Range<usize> {
    len.min(index * each)..len.min((index + 1) * each)
}

impl crate::DeviceSpec {
    /// Whether a step's rows are divided between the norms, which is sequence parallelism.
    pub(crate) fn splits_rows(&self, step: &baton_protocol::Step) -> bool {
        self.rank.sizes.tensor > 1 && self.streams.is_none() && step.prompt_rows() >= SPLIT_ROWS_MIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor_ranks(tensor: usize) -> impl Iterator<Item = Rank> + Clone {
        (0..tensor).map(move |index| Parallelism { tensor, ..Parallelism::default() }.rank(index))
    }

    #[test]
    fn every_head_has_one_rank_which_holds_its_group() {
        for (heads, groups, tensor) in [(9, 3, 2), (9, 3, 4), (6, 2, 4), (64, 8, 16), (5, 5, 4), (128, 128, 8)] {
            let shares = Vec::from_iter(tensor_ranks(tensor).map(|rank| rank.heads(heads, groups)));
            assert!(shares.iter().flat_map(|share| share.heads.clone()).eq(0..heads));
            for HeadShare { heads: own, groups: held } in shares {
                assert!(!own.is_empty() && own.len().is_multiple_of(held.len()));
                assert!(own.into_iter().all(|head| held.contains(&(head / (heads / groups)))));
            }
        }
    }

    #[test]
    fn an_mlp_is_cut_between_blocks_of_scales_where_it_has_enough() {
        let widths = |width, tensor| Vec::from_iter(tensor_ranks(tensor).map(|rank| rank.mlp_width(width).len()));
        assert_eq!(widths(2048, 8), [256; 8]);
        assert_eq!(widths(2880, 4), [640, 768, 768, 704]);
        assert_eq!(widths(32, 4), [8; 4]);
    }

    #[test]
    fn teams_are_as_the_diagram_has_them() {
        let rank = Parallelism { tensor: 2, pipeline: 2, experts: 4 }.rank(7);
        let teams = [rank.tensor_team(), rank.pipeline_team(), rank.expert_team(), rank.counterparts()];
        assert_eq!(teams.map(|team| team.ranks), [vec![6, 7], vec![3, 7], vec![4, 5, 6, 7], vec![5, 7]]);
        assert_eq!((rank.leader(), rank.sampler(), rank.followers()), (2, 6, vec![3, 6, 7]));
        let sliced = Parallelism { tensor: 4, pipeline: 1, experts: 2 }.rank(3);
        assert_eq!(
            (sliced.expert_team().ranks, sliced.experts(8), sliced.expert_width(256)),
            (vec![1, 3], 4..8, 128..256)
        );
    }
}
