//! The indexer of sparse attention, which ranks the tokens that a query could attend to. It caches a key for each.

use baton_kernels::{Device, Indexer, Result};

use super::Forward;
use crate::builder::{Builder, widen};
use crate::parameters::{MatrixId, VectorId};

pub(crate) struct IndexerLayer {
    /// Gives `[key | a weight for each head]`.
    input: MatrixId,
    norm: VectorId,
    norm_bias: VectorId,
    queries: MatrixId,
}

impl IndexerLayer {
    pub(crate) fn declare(b: &mut Builder, Indexer { heads, head_size, .. }: Indexer, query_rank: usize) -> Self {
        widen(&mut b.widths.index, head_size + heads);
        widen(&mut b.widths.index_queries, head_size * heads);
        Self {
            input: b
                .matrix(&[("self_attn.indexer.wk", head_size), ("self_attn.indexer.weights_proj", heads)], b.hidden),
            norm: b.vector("self_attn.indexer.k_norm.weight", head_size),
            norm_bias: b.vector("self_attn.indexer.k_norm.bias", head_size),
            queries: b.matrix(&[("self_attn.indexer.wq_b", heads * head_size)], query_rank),
        }
    }

    pub(crate) fn store<D: Device>(
        &self,
        Forward { device, batch, weights, t }: &mut Forward<D>,
        cache: usize,
    ) -> Result<()> {
        device.linear(batch, &t.x, &weights[self.input], &mut t.index)?;
        device.store_index_key(batch, cache, &t.index, &weights[self.norm], &weights[self.norm_bias])
    }

    /// Makes the index queries from the normalised query latent, which is in `inner`.
    pub(crate) fn project_queries<D: Device>(
        &self,
        Forward { device, batch, weights, t }: &mut Forward<D>,
    ) -> Result<()> {
        device.linear(batch, &t.inner, &weights[self.queries], &mut t.index_queries)
    }
}
