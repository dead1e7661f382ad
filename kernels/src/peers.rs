//! The other ranks of an expert-parallel group, as a device sees them.

use crate::Result;

/// Links between the ranks' hosts. Every rank makes the same calls in the same order, and each call waits for them all.
pub trait Peers: Send + Sync {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;

    /// Rank 0's `bytes`.
    fn broadcast(&self, bytes: &[u8]) -> Result<Vec<u8>>;

    /// Every rank's `values`, in rank order.
    fn all_gather(&self, values: &[f32]) -> Result<Vec<f32>>;

    /// Cuts `values` into a share of `counts[r]` for each rank `r`, and returns the sum of every rank's share for ours.
    fn reduce_scatter(&self, values: &[f32], counts: &[usize]) -> Result<Vec<f32>>;

    /// Whether the group has failed. It waits for nobody.
    fn check(&self) -> Result<()>;

    /// Has `abort` called, on a thread that it may block, when the group fails.
    fn on_failure(&self, abort: Box<dyn FnOnce() + Send>);
}

/// The size of one rank's step.
#[derive(Clone, Copy, Debug)]
pub struct RankStep {
    pub rows: usize,
    pub has_chunks: bool,
}
