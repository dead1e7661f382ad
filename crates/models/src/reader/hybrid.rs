//! The settings of delta layers, compressed attention and residual streams.

use baton_checkpoint::{Error, fields};
use baton_kernels::{CompressedSpec, Compressor, DeltaSpec, Rope, RowIndexer, StreamsSpec};

use super::attention::paired;
use super::{HEAD_SIZE_MAX, HEADS_MAX, POSITIONS_MAX, Reader, WIDTH_MAX};
use crate::CompressedConfig;

/// These bound a state slot.
const DELTA_HEAD_SIZE_MAX: usize = 1 << 10;
const TAPS_MAX: usize = 16;
const WINDOW_MAX: usize = 1 << 16;
const STREAMS_MAX: usize = 16;
const ITERATIONS_MAX: usize = 1 << 10;

impl Reader<'_> {
    fn norm_eps(&self) -> Result<f32, Error> {
        Ok(self.fields.positive("rms_norm_eps")?.unwrap_or(self.defaults.norm_eps) as f32)
    }

    pub(crate) fn delta(&self, by_key_head: bool) -> Result<DeltaSpec, Error> {
        let size = |key, max, default| Ok::<_, Error>(self.fields.size(key, max)?.unwrap_or(default));
        let (heads, key_heads) =
            (size("linear_num_value_heads", HEADS_MAX, 32)?, size("linear_num_key_heads", HEADS_MAX, 16)?);
        if !heads.is_multiple_of(key_heads) {
            return Err(self.fields.error(format!(
                "linear_num_value_heads {heads} is not a multiple of linear_num_key_heads {key_heads}"
            )));
        }
        Ok(DeltaSpec {
            heads,
            key_heads,
            key_size: size("linear_key_head_dim", DELTA_HEAD_SIZE_MAX, 128)?,
            value_size: size("linear_value_head_dim", DELTA_HEAD_SIZE_MAX, 128)?,
            taps: size("linear_conv_kernel_dim", TAPS_MAX, 4)?,
            by_key_head,
            norm_eps: self.norm_eps()?,
        })
    }

    pub(crate) fn streams(&self) -> Result<StreamsSpec, Error> {
        let count = self.fields.size("hc_mult", STREAMS_MAX)?.unwrap_or(4);
        Ok(StreamsSpec {
            count,
            width: self.hidden,
            norm_eps: self.norm_eps()?,
            eps: self.fields.positive("hc_eps")?.unwrap_or(1e-6) as f32,
            iterations: self.fields.size("hc_sinkhorn_iters", ITERATIONS_MAX)?.unwrap_or(20),
        })
    }

    /// The attention of each layer, and then that of the draft layer, which has only a window.
    pub(crate) fn compressed(&mut self) -> Result<(Vec<CompressedConfig>, CompressedConfig), Error> {
        self.refuse_bias("attention_bias")?;
        let (fields, heads) = (self.fields, self.heads);
        let size = |key, max, default| Ok::<_, Error>(fields.size(key, max)?.unwrap_or(default));
        let (head_size, index_size) =
            (size("head_dim", HEAD_SIZE_MAX, 512)?, size("index_head_dim", HEAD_SIZE_MAX, 128)?);
        let rotated = paired(fields, "qk_rope_head_dim", size("qk_rope_head_dim", HEAD_SIZE_MAX, 64)?)?;
        let (groups, theta) =
            (size("o_groups", HEADS_MAX, 8)?, fields.positive("compress_rope_theta")?.unwrap_or(160_000.0));
        let problem = if !heads.is_multiple_of(groups) {
            format!("num_attention_heads {heads} is not a multiple of o_groups {groups}")
        } else if size("num_key_value_heads", HEADS_MAX, 1)? != 1 {
            "num_key_value_heads must be 1".into()
        } else if rotated > head_size.min(index_size) || !index_size.is_power_of_two() {
            format!(
                "index_head_dim {index_size} must be a power of two, and neither it nor head_dim less than qk_rope_head_dim"
            )
        } else if theta <= 1.0 {
            format!("compress_rope_theta is {theta}, but must be above 1")
        } else {
            String::new()
        };
        if !problem.is_empty() {
            return Err(fields.error(problem));
        }

        let spec = CompressedSpec {
            heads,
            head_size,
            window: size("sliding_window", WINDOW_MAX, 128)?,
            rope: self.unscaled_rope(rotated)?,
            norm_eps: self.norm_eps()?,
            compressor: None,
            indexer: None,
        };
        let (query_rank, output_rank) = (size("q_lora_rank", WIDTH_MAX, 1024)?, size("o_lora_rank", WIDTH_MAX, 1024)?);
        let window_only = CompressedConfig { spec, query_rank, groups, output_rank };
        let rope = Rope { amplitude: 1.0, ..self.rope_with_base(Some(theta), rotated, true)?.0 };
        let indexer = RowIndexer {
            heads: size("index_n_heads", HEADS_MAX, 64)?,
            keys: Compressor { ratio: 4, size: index_size, overlaps: true },
            top_k: size("index_topk", POSITIONS_MAX, 512)?,
        };
        let layer = |ratio| {
            let mut layer = window_only.clone();
            if ratio > 0 {
                let selects = ratio == indexer.keys.ratio;
                layer.spec.rope = rope.clone();
                layer.spec.compressor = Some(Compressor { ratio, size: head_size, overlaps: selects });
                layer.spec.indexer = selects.then_some(indexer);
            }
            layer
        };
        Ok((self.compress_ratios()?.into_iter().map(layer).collect(), window_only))
    }

    fn compress_ratios(&self) -> Result<Vec<usize>, Error> {
        let expected = format!("a list with 0, 4 or 128 for each of {} layers", self.layers);
        let ratios = self.fields.parse("compress_ratios", &expected, |list| {
            let ratio =
                |value| fields::whole(value).filter(|ratio| matches!(ratio, 0 | 4 | 128)).map(|ratio| ratio as usize);
            list.as_array()?.get(..self.layers)?.iter().map(ratio).collect()
        });
        ratios?.ok_or_else(|| self.fields.error("compress_ratios is missing"))
    }
}
