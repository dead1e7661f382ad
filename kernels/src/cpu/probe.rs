//! Sparse attention in its two halves, so that another device's selection and output can each be checked.

use super::{Batch, Cpu, Index, Tensor};
use crate::Result;

impl Cpu {
    pub(crate) fn values(batch: &Batch, tensor: &Tensor) -> Result<Vec<Vec<f32>>> {
        let grid = tensor.read(batch.len(), tensor.width())?;
        Ok((0..grid.rows()).map(|row| grid.row(row).to_vec()).collect())
    }

    /// The positions that each row keeps. A row that had to choose is left with its queries as they were scored.
    pub(crate) fn select(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: &mut Tensor,
        head_weights: &Tensor,
    ) -> Result<Vec<Vec<u32>>> {
        let cache = self.pages.layer(self.context.isa, layer)?;
        let indexer = cache.indexer()?;
        let queries = queries.edit(batch.len(), indexer.heads * indexer.head_size)?;
        let weights = head_weights.read_last(batch.len(), indexer.heads)?;
        Ok(Index { indexer, batch, cache }.select(&mut self.context, queries, weights))
    }

    /// Stands in for an earlier layer's indexer.
    pub(crate) fn set_selection(&mut self, selected: &[Vec<u32>]) {
        self.selected = selected.to_vec();
    }
}
