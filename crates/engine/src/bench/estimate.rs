//! What a layout could do at best: its floors, and the time of its collectives. It is a model, for comparing layouts.

use baton_models::Pretrained;
use serde::Serialize;

use super::floor::{Floors, Work};
use crate::{DeviceChoice, Error, Settings};

/// The length of the sequences that it is worked out for.
const CONTEXT: usize = 4096;
/// Assumed: a collective's least time, and the bytes a second that each card moves, within a host and between hosts.
const NVLINK: Link = Link { seconds: 10e-6, bytes_per_s: 300e9 };
const NETWORK: Link = Link { seconds: 30e-6, bytes_per_s: 40e9 };

#[derive(Clone, Copy)]
struct Link {
    seconds: f64,
    bytes_per_s: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub memory_gb_per_s: f64,
    pub product_tflops: f64,
    pub gpus_per_node: usize,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    pub prefill_tokens_per_s_per_gpu: f64,
    /// With as many sequences as may run and fit the pool.
    pub decode_tokens_per_s_per_gpu: f64,
    pub lone_stream_ms: f64,
}

impl Hardware {
    fn seconds(self, work: Work) -> f64 {
        (work.bytes / (1e9 * self.memory_gb_per_s)).max(2.0 * work.multiplications / (1e12 * self.product_tflops))
    }

    /// One collective among neighbouring `ranks`, in which each sends `bytes`.
    fn collective(self, ranks: usize, bytes: usize) -> f64 {
        let link = if ranks <= self.gpus_per_node { NVLINK } else { NETWORK };
        if ranks == 1 { 0.0 } else { link.seconds + bytes as f64 / link.bytes_per_s }
    }
}

/// Each replica's pool holds `kv_tokens`.
pub fn estimate(
    checkpoint: &Pretrained,
    settings: &Settings,
    kv_tokens: usize,
    hardware: Hardware,
) -> Result<Estimate, Error> {
    let (model, sizes) = (checkpoint.config(), settings.parallelism);
    let floors = Floors::new(checkpoint, settings.kv_cache_dtype, sizes);
    let collectives = |rows: usize, is_prompt: bool| {
        let (tensor, bytes) = (sizes.tensor, 2 * rows * model.hidden);
        let mut seconds =
            2.0 * model.layers.len() as f64 * hardware.collective(tensor, 2 * bytes * (tensor - 1) / tensor);
        for moe in model.layers.iter().filter_map(|layer| layer.moe()).filter(|_| sizes.replicas() > 1) {
            let reached = if is_prompt { moe.spec.active.min(sizes.experts - 1) } else { sizes.experts - 1 };
            seconds += 2.0 * hardware.collective(sizes.experts, reached * bytes.div_ceil(tensor));
        }
        seconds + (sizes.pipeline - 1) as f64 * hardware.collective(sizes.ranks(), bytes)
    };
    let context = CONTEXT.min(checkpoint.max_model_len());
    let step = |batch| Ok::<_, Error>(hardware.seconds(floors.decode(batch, context)?) + collectives(batch, false));
    let batch = (kv_tokens / context).clamp(1, settings.max_num_seqs(DeviceChoice::AnyCuda));
    // The middle token stands for them all.
    let prompt = Work { bytes: 0.0, multiplications: context as f64 * floors.prompt_token(context / 2)? };
    Ok(Estimate {
        // A pipeline's stages all work on prompts at once, but take turns at decodes.
        prefill_tokens_per_s_per_gpu: context as f64
            / (hardware.seconds(prompt) + collectives(context, true))
            / sizes.tensor as f64,
        decode_tokens_per_s_per_gpu: batch as f64 / step(batch)? / (sizes.tensor * sizes.pipeline) as f64,
        lone_stream_ms: 1e3 * step(1)?,
    })
}
