//! Experts that are spread over ranks, with rows that travel between hosts as floats.

use super::Cpu;
use super::batch::Batch;
use super::experts::Experts;
use super::grid::GridMut;
use crate::{Peers, Result};

impl Cpu {
    /// Runs this rank's experts on every rank's rows, and replaces its own with the sum of what all ranks made of them.
    pub(super) fn mix_among(&mut self, peers: &dyn Peers, batch: &Batch, experts: &Experts, x: GridMut) -> Result<()> {
        let (hidden, own) = (x.columns(), Vec::from_iter(x.into_rows()));
        let mut all = peers.all_gather(&own.iter().map(|row| &**row).collect::<Vec<_>>().concat())?;
        // Every token id is exact in float32.
        let mut tokens = Vec::new();
        if experts.needs_tokens() {
            let own = Vec::from_iter(batch.rows.iter().map(|row| row.token as f32));
            tokens.extend(peers.all_gather(&own)?.into_iter().map(|token| token as u32));
        }
        // In blocks, so that the mixer's scratch need not grow with the group.
        for (index, block) in all.chunks_mut(self.limits.rows * hidden).enumerate() {
            let tokens = tokens.get(index * self.limits.rows..).unwrap_or_default();
            self.moe.mix(
                &mut self.context,
                experts,
                tokens,
                GridMut::new(block, block.len() / hidden, hidden, hidden),
            )?;
        }
        let counts: Vec<usize> = batch.ranks.iter().map(|rank| rank.rows * hidden).collect();
        let sums = peers.reduce_scatter(&all, &counts)?;
        own.into_iter().zip(sums.chunks_exact(hidden)).for_each(|(row, sum)| row.copy_from_slice(sum));
        Ok(())
    }
}
