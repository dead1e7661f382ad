//! DeepSeek-V4's attention, over a window and compressed rows. Only the compressed rows and their index keys are pages.

use baton_kernels::{CompressedOperands, CompressedSpec, Device, Groups, Result};

use super::Forward;
use crate::builder::{Builder, of_heads, widen};
use crate::parameters::{MatrixId, VectorId};

#[derive(Clone, Debug, PartialEq)]
pub struct CompressedConfig {
    pub spec: CompressedSpec,
    /// The size of the latent that queries are made from.
    pub query_rank: usize,
    /// The heads form this many groups, and each group's results are brought down to `output_rank` values.
    pub groups: usize,
    pub output_rank: usize,
}

const COMPRESSORS: [&str; 2] = ["attn.compressor", "attn.indexer.compressor"];

pub(crate) struct CompressedLayer {
    cache: usize,
    norm_eps: f32,
    /// Gives the query latent, and then what [`CompressedOperands::projected`] lists.
    input: MatrixId,
    query_norm: VectorId,
    queries: MatrixId,
    index_queries: Option<MatrixId>,
    window_norm: VectorId,
    sinks: VectorId,
    compressors: Vec<VectorId>,
    groups: usize,
    out: [MatrixId; 2],
}

impl CompressedLayer {
    pub(crate) fn declare(b: &mut Builder, config: &CompressedConfig) -> Self {
        let &CompressedConfig { ref spec, query_rank, groups, output_rank } = config;
        let (queries, outputs) = (spec.heads * spec.head_size, groups * output_rank);
        widen(&mut b.widths.projected, query_rank + spec.input_width());
        let own = b.rank().heads(spec.heads, groups);
        let (own_queries, own_outputs) =
            (of_heads(&own.heads, spec.head_size, 0), of_heads(&own.groups, output_rank, 0));
        widen(&mut b.widths.inner, own_queries.len().max(query_rank));
        widen(&mut b.widths.queries, own_queries.len().max(own_outputs.len()));
        // A rank that has only some of a group's heads makes one term of that group's output.
        let first = own_queries.start % (queries / groups);
        let by_group = b.module("attn.wo_a", outputs, queries / groups).with_rows(own_outputs.clone());
        let by_group = by_group.with_columns(first..first + own_queries.len() / own.groups.len());

        let mut input = vec![("attn.wq_a".to_owned(), query_rank), ("attn.wkv".to_owned(), spec.head_size)];
        let mut compressors = Vec::new();
        for (compressor, name) in spec.compressors().zip(COMPRESSORS) {
            input.extend(["wkv", "wgate"].map(|part| (format!("{name}.{part}"), compressor.width())));
            let [norm, by_place] = ["norm.weight", "ape"].map(|part| format!("{name}.{part}"));
            compressors.push(
                b.joined_vector(&[(&norm, &[compressor.size]), (&by_place, &[compressor.ratio, compressor.width()])]),
            );
        }
        let index_queries = spec.indexer.map(|indexer| {
            input.push(("attn.indexer.weights_proj".to_owned(), indexer.heads));
            widen(&mut b.widths.index_queries, indexer.heads * indexer.keys.size);
            b.matrix(&[("attn.indexer.wq_b", indexer.heads * indexer.keys.size)], query_rank)
        });
        Self {
            cache: b.device.add_compressed_layer(&CompressedSpec { heads: own.heads.len(), ..spec.clone() }),
            norm_eps: b.norm_eps,
            input: b.matrix(&Vec::from_iter(input.iter().map(|(name, rows)| (name.as_str(), *rows))), b.hidden),
            query_norm: b.norm("attn.q_norm", query_rank),
            queries: b.own_rows(&[("attn.wq_b", queries, own_queries)], query_rank),
            index_queries,
            window_norm: b.head_norm("attn.kv_norm", spec.head_size),
            sinks: b.own_values(&[("attn.attn_sink", &[spec.heads], own.heads)]),
            compressors,
            groups: own.groups.len(),
            out: [b.own_table(by_group), b.own_columns("attn.wo_b", outputs, own_outputs)],
        }
    }

    /// A window takes new rows only once the old ones have been read, so this attends too.
    pub(crate) fn store<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.linear(batch, &t.x, &weights[self.input], &mut t.projected)?;
        device.norm(batch, &t.projected, &weights[self.query_norm], self.norm_eps, &mut t.inner)?;
        device.linear(batch, &t.inner, &weights[self.queries], &mut t.queries)?;
        if let Some(index_queries) = self.index_queries {
            device.linear(batch, &t.inner, &weights[index_queries], &mut t.index_queries)?;
        }
        let operands = CompressedOperands {
            projected: &t.projected,
            queries: &mut t.queries,
            index_queries: &mut t.index_queries,
            window_norm: &weights[self.window_norm],
            sinks: &weights[self.sinks],
            compressors: &Vec::from_iter(self.compressors.iter().map(|&compressor| &weights[compressor])),
        };
        device.attend_compressed(batch, self.cache, operands, &mut t.inner)
    }

    pub(crate) fn project<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        let groups = Groups { count: self.groups, share_weights: false };
        device.linear_by_group(batch, &t.inner, &weights[self.out[0]], groups, &mut t.queries)?;
        device.linear(batch, &t.queries, &weights[self.out[1]], &mut t.x)
    }
}
