//! Sparse attention in its two halves, so that another device's selection and output can each be checked.

use super::{Batch, Cpu, Index, Inputs, Matrix, Tensor, mla::ABSORBED_ROWS};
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
        let (indexer, cache) = (self.context.indexer()?, self.pages.layer(self.context.isa, layer)?);
        let queries = queries.edit(batch.len(), indexer.heads * indexer.head_size)?;
        let weights = head_weights.read_last(batch.len(), indexer.heads)?;
        Ok(Index { indexer, batch, cache }.select(&mut self.context, 0, queries, weights))
    }

    pub(crate) fn attend_selected(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: &mut Tensor,
        selected: &[Vec<u32>],
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        let cache = self.pages.layer(self.context.isa, layer)?;
        let inputs = Inputs::new(&mut self.context, batch, cache, queries, up)?;
        let out = out.write(batch.len(), self.context.geometry.heads * inputs.mla.value)?;
        for (out, first) in out.row_blocks(ABSORBED_ROWS).zip((0..).step_by(ABSORBED_ROWS)) {
            self.absorbed.attend(&mut self.context, inputs, first, Some(&selected[first..]), out)?;
        }
        Ok(())
    }
}
