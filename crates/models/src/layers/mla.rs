//! Multi-head latent attention, dense or sparse. It caches the normalised latent and the rope key.

use baton_kernels::{AttentionKind, AttentionSpec, Device, IndexQueries, Mla, Result, Rope};

use super::Forward;
use super::sparse::IndexerLayer;
use crate::builder::{Builder, of_heads, widen};
use crate::parameters::{MatrixId, VectorId};

#[derive(Clone, Debug, PartialEq)]
pub struct MlaConfig {
    pub heads: usize,
    pub sizes: Mla,
    pub softmax_scale: f32,
    pub rope: Rope,
    /// The size of the latent that queries are made from. An indexer needs one.
    pub query_rank: Option<usize>,
    /// Whether it attends to the tokens that the last indexer before it chose, and so has none of its own.
    pub reuses_selection: bool,
}

pub(crate) struct MlaLayer {
    cache: usize,
    norm_eps: f32,
    /// Gives `[queries or their latent | latent | rope key]`.
    input: MatrixId,
    latent_norm: VectorId,
    /// The norm of the query latent, and what makes queries of it.
    query: Option<(VectorId, MatrixId)>,
    is_sparse: bool,
    indexer: Option<IndexerLayer>,
    up: MatrixId,
    out: MatrixId,
}

impl MlaLayer {
    pub(crate) fn declare(b: &mut Builder, config: &MlaConfig) -> Self {
        let &MlaConfig { heads, sizes, softmax_scale, ref rope, query_rank, reuses_selection } = config;
        let (queries, cached, values) =
            (heads * (sizes.nope + sizes.rope), sizes.latent + sizes.rope, heads * sizes.value);
        // Every tensor rank makes the latents, and runs the indexer, for itself.
        let own = b.rank().heads(heads, heads).heads;
        let own_queries = of_heads(&own, sizes.nope + sizes.rope, 0);
        let first = match query_rank {
            Some(rank) => ("self_attn.q_a_proj", rank, 0..rank),
            None => ("self_attn.q_proj", queries, own_queries.clone()),
        };
        widen(&mut b.widths.projected, first.2.len() + cached);
        widen(&mut b.widths.inner, own.len() * sizes.value);
        let query = query_rank.map(|rank| {
            widen(&mut b.widths.inner, rank);
            widen(&mut b.widths.queries, own_queries.len());
            (b.norm("self_attn.q_a_layernorm", rank), b.own_rows(&[("self_attn.q_b_proj", queries, own_queries)], rank))
        });
        let indexer = match (sizes.indexer, query_rank) {
            (Some(indexer), Some(rank)) if !reuses_selection => Some(IndexerLayer::declare(b, indexer, rank)),
            _ => None,
        };

        let norm_eps = b.norm_eps;
        let spec = AttentionSpec {
            heads: own.len(),
            kind: AttentionKind::Mla(sizes),
            softmax_scale,
            rope: rope.clone(),
            norm_eps,
        };
        let up = b.module("self_attn.kv_b_proj", heads * (sizes.nope + sizes.value), sizes.latent);
        Self {
            cache: b.device.add_layer(&spec, indexer.is_some()),
            norm_eps,
            input: b.own_rows(&[first, ("self_attn.kv_a_proj_with_mqa", cached, 0..cached)], b.hidden),
            latent_norm: b.vector("self_attn.kv_a_layernorm.weight", sizes.latent),
            query,
            is_sparse: sizes.indexer.is_some(),
            indexer,
            up: b.own_table(up.with_rows(of_heads(&own, sizes.nope + sizes.value, 0))),
            out: b.own_columns("self_attn.o_proj", values, of_heads(&own, sizes.value, 0)),
        }
    }

    pub(crate) fn store<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let Forward { device, batch, weights, t } = forward;
        device.linear(batch, &t.x, &weights[self.input], &mut t.projected)?;
        device.store_latent(batch, self.cache, &t.projected, &weights[self.latent_norm])?;
        match &self.indexer {
            Some(indexer) => indexer.store(forward, self.cache),
            None => Ok(()),
        }
    }

    /// [`MlaLayer::store`] and then [`MlaLayer::attend`]. A device may store while it absorbs the queries.
    pub(crate) fn run<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        if self.is_sparse {
            self.store(forward)?;
            return self.attend(forward);
        }
        let Forward { device, batch, weights, t } = forward;
        device.linear(batch, &t.x, &weights[self.input], &mut t.projected)?;
        self.project_queries(forward)?;
        let Forward { device, batch, weights, t } = forward;
        let (fresh, queries) = ((&mut t.projected, &weights[self.latent_norm]), self.query.and(Some(&mut t.queries)));
        device.store_and_attend_mla(batch, self.cache, fresh, queries, &weights[self.up], &mut t.inner)?;
        device.linear(batch, &t.inner, &weights[self.out], &mut t.x)
    }

    /// Makes the queries, if they come from a latent of their own. That latent is left in `inner`.
    fn project_queries<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        let Some((norm, up)) = self.query else { return Ok(()) };
        device.norm(batch, &t.projected, &weights[norm], self.norm_eps, &mut t.inner)?;
        device.linear(batch, &t.inner, &weights[up], &mut t.queries)
    }

    pub(crate) fn attend<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        self.project_queries(forward)?;
        if let Some(indexer) = &self.indexer {
            indexer.project_queries(forward)?;
        }
        let Forward { device, batch, weights, t } = forward;
        let queries = if self.query.is_some() { &mut t.queries } else { &mut t.projected };
        if self.is_sparse {
            let index =
                self.indexer.as_ref().map(|_| IndexQueries { queries: &mut t.index_queries, head_weights: &t.index });
            device.attend_sparse(batch, self.cache, queries, index, &weights[self.up], &mut t.inner)?;
        } else {
            device.attend_mla(batch, self.cache, queries, &weights[self.up], &mut t.inner)?;
        }
        device.linear(batch, &t.inner, &weights[self.out], &mut t.x)
    }
}
