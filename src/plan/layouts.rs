//! Weighing the ways to lay a model out on GPUs, for each role.

use std::fmt;

use anyhow::Result;
use baton_engine::{Estimate, Hardware, Parallelism, estimate};
use baton_models::Pretrained;
use serde::Serialize;

use super::Flags;

/// What `baton bench model` measures on an H200.
const H200_GB_PER_S: usize = 4250;
const H200_TFLOPS: usize = 795;
/// The most hosts that one group is given.
const NODES_MAX: usize = 8;
/// Of the numbers of GPUs that give a useful pool, this many of the smallest are weighed. Those within a host all are.
const SIZES_WEIGHED: usize = 2;
/// A larger group must gain this much to be advised, since it loses more when one card fails.
const WORTH_MORE_GPUS: f64 = 1.1;

#[derive(Clone, Serialize)]
struct Layout {
    gpus: usize,
    tensor_parallel_size: usize,
    pipeline_parallel_size: usize,
    expert_parallel_size: usize,
    /// In each replica.
    kv_tokens: usize,
    modelled: Estimate,
}

#[derive(Serialize)]
pub(super) struct Layouts {
    /// Each takes whole hosts or an even share of one, and has a useful pool.
    layouts: Vec<Layout>,
    prefill_layout: Option<Layout>,
    decode_layout: Option<Layout>,
    quickest_stream_layout: Option<Layout>,
    /// Where the figures come from.
    basis: String,
}

/// Tensor ranks stay within a host, and a pipeline has a stage on each.
fn candidates(gpus: usize, node: usize) -> Vec<Parallelism> {
    let mut all = Vec::new();
    for pipeline in [1, gpus / node].into_iter().take(if gpus > node { 2 } else { 1 }) {
        let stage = gpus / pipeline;
        for tensor in (1..=node).filter(|&tensor| stage.is_multiple_of(tensor) && node.is_multiple_of(tensor)) {
            all.push(Parallelism { tensor, pipeline, experts: if tensor == stage { 1 } else { stage } });
        }
    }
    all
}

impl Layouts {
    pub(super) fn weigh(flags: &Flags, checkpoint: &Pretrained, useful_tokens: usize) -> Result<Self> {
        let (node, mut layouts, mut sizes_left) = (flags.gpus_per_node, Vec::new(), SIZES_WEIGHED);
        let (gb_per_s, tflops) =
            (flags.memory_gb_per_s.unwrap_or(H200_GB_PER_S), flags.product_tflops.unwrap_or(H200_TFLOPS));
        let hardware =
            Hardware { memory_gb_per_s: gb_per_s as f64, product_tflops: tflops as f64, gpus_per_node: node };
        for gpus in (1..=NODES_MAX * node).filter(|gpus| gpus.is_multiple_of(node) || node.is_multiple_of(*gpus)) {
            if gpus > node && sizes_left == 0 {
                break;
            }
            let before = layouts.len();
            for sizes in candidates(gpus, node) {
                let Some(rank) = flags.rank(checkpoint, sizes).ok().filter(|it| it.kv_tokens >= useful_tokens) else {
                    continue;
                };
                layouts.push(Layout {
                    gpus,
                    tensor_parallel_size: sizes.tensor,
                    pipeline_parallel_size: sizes.pipeline,
                    expert_parallel_size: sizes.experts,
                    kv_tokens: rank.kv_tokens,
                    modelled: estimate(checkpoint, &flags.settings(sizes), rank.kv_tokens, hardware)?,
                });
            }
            sizes_left = sizes_left.saturating_sub(usize::from(layouts.len() > before));
        }
        let best = |merit: fn(&Estimate) -> f64| {
            let better = |best: &Layout, other: &Layout| {
                merit(&other.modelled)
                    > merit(&best.modelled) * if other.gpus > best.gpus { WORTH_MORE_GPUS } else { 1.0 }
            };
            layouts.iter().reduce(|best, other| if better(best, other) { other } else { best }).cloned()
        };
        let card = match (flags.memory_gb_per_s, flags.product_tflops) {
            (None, None) => "Measured, on one H200",
            _ => "Given, or else measured on one H200",
        };
        let basis = format!(
            "Counted from the config: memory and pools.\n\
             {card}: {gb_per_s} GB/s and {tflops} TFLOP/s.\n\
             Modelled: every speed. Each is the best that such a card could do at 4,096 tokens a sequence, with collectives at\n\
             assumed rates. None has been measured across GPUs."
        );
        Ok(Self {
            prefill_layout: best(|it| it.prefill_tokens_per_s_per_gpu),
            decode_layout: best(|it| it.decode_tokens_per_s_per_gpu),
            quickest_stream_layout: best(|it| it.lone_stream_ms.recip()),
            layouts,
            basis,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.layouts.is_empty()
    }
}

impl fmt::Display for Layouts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return Ok(());
        }
        writeln!(f, "\n\nGPUS  TENSOR  PIPELINE  EXPERT  POOL TOKENS  PREFILL/S/GPU  DECODE/S/GPU  ONE STREAM")?;
        for layout in &self.layouts {
            let Layout {
                gpus,
                tensor_parallel_size: tensor,
                pipeline_parallel_size: stages,
                expert_parallel_size: experts,
                kv_tokens,
                ..
            } = layout;
            let Estimate { prefill_tokens_per_s_per_gpu: prefill, decode_tokens_per_s_per_gpu: decode, lone_stream_ms } =
                layout.modelled;
            write!(f, "{gpus:>4}  {tensor:>6}  {stages:>8}  {experts:>6}  {kv_tokens:>11}  ")?;
            writeln!(f, "{prefill:>13.0}  {decode:>12.0}  {lone_stream_ms:>7.1} ms")?;
        }
        writeln!(f)?;
        for (purpose, layout) in [
            ("prefill", &self.prefill_layout),
            ("decode", &self.decode_layout),
            ("the quickest stream", &self.quickest_stream_layout),
        ] {
            let Some(it) = layout else { continue };
            let sizes = Parallelism {
                tensor: it.tensor_parallel_size,
                pipeline: it.pipeline_parallel_size,
                experts: it.expert_parallel_size,
            };
            writeln!(f, "For {purpose}: {sizes}")?;
        }
        write!(f, "\n{}", self.basis)
    }
}
