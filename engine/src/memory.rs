//! What a model needs and what is left for pages, worked out from its config alone.

use std::{fmt, fs};

use baton_geometry::{Attention, Geometry};
use baton_pages::{Layout, PAGE_TOKENS, pages_for};

use crate::{Error, Settings};

/// The default pool on a CPU, unless memory is short.
const CPU_POOL_BYTES: usize = 1 << 30;
/// More pages than this, 16 million tokens, would cost a small model more in bookkeeping than they could ever save.
const DEFAULT_PAGES_MAX: usize = 1 << 18;

/// A size, shown in the unit that suits it.
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match [("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter().find(|(_, shift)| self.0 >> shift > 0) {
            Some((unit, shift)) => write!(f, "{:.1} {unit}", self.0 as f64 / (1u64 << shift) as f64),
            None => write!(f, "{} B", self.0),
        }
    }
}

/// The size of the model's matrices in bf16. Its vectors are too small to count.
pub(crate) fn weight_bytes(geometry: &Geometry) -> usize {
    let &Geometry { layers, hidden, vocab, heads, .. } = geometry;
    let attention = match geometry.attention {
        Attention::Gqa(gqa) => 2 * (heads + gqa.kv_heads) * gqa.head_size * hidden,
        Attention::Mla(mla) => {
            let (rank, query) = (mla.query_rank.unwrap_or(0), heads * (mla.nope + mla.rope));
            let queries = if rank == 0 { query * hidden } else { rank * (hidden + query) };
            let cached = (mla.latent + mla.rope) * hidden + heads * (mla.nope + mla.value) * mla.latent;
            let index = mla.indexer.map_or(0, |i| (i.head_size + i.heads) * hidden + i.heads * i.head_size * rank);
            queries + cached + index + heads * mla.value * hidden
        }
    };
    let (expert_layers, experts) = geometry
        .moe
        .as_ref()
        .map_or((0, 0), |moe| (moe.layers.len(), (3 * (moe.experts + moe.shared) * moe.width + moe.experts) * hidden));
    let dense = 3 * geometry.dense_width * hidden;
    let tables = if geometry.tied_head { 1 } else { 2 } * vocab * hidden;
    2 * (tables + layers * attention + expert_layers * experts + (layers - expert_layers) * dense)
}

/// The pool's size in pages: what was asked for, or else what `default_bytes` holds.
pub(crate) fn pool_pages(settings: &Settings, layout: &Layout, default_bytes: usize) -> usize {
    let default = (default_bytes / (layout.bytes_per_token() * PAGE_TOKENS)).clamp(1, DEFAULT_PAGES_MAX);
    settings.kv_cache_tokens.map_or(default, pages_for)
}

/// The longest sequence to accept: the checkpoint's limit, or what the pool holds if that is less.
pub(crate) fn max_model_len(settings: &Settings, model_limit: usize, pages: usize) -> Result<usize, Error> {
    let held = pages * PAGE_TOKENS;
    match settings.max_model_len {
        Some(asked) if asked > held => Err(Error::WillNotFit(format!(
            "--max-model-len {asked} cannot fit a KV pool of {held} tokens: lower it, or make the pool larger with \
             --kv-cache-tokens or --gpu-memory-utilization"
        ))),
        asked => Ok(asked.unwrap_or(model_limit).min(held)),
    }
}

/// The default pool on a CPU leaves most of the free memory to weights and to other workers.
pub(crate) fn cpu_pool_bytes() -> usize {
    host_bytes_available().map_or(CPU_POOL_BYTES, |free| CPU_POOL_BYTES.min(free / 4))
}

/// What the host has free, or the container's limit if that is less. Unknown outside Linux.
pub(crate) fn host_bytes_available() -> Option<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let free_kib: usize = line.split_whitespace().next()?.parse().ok()?;
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some((free_kib << 10).min(limit.unwrap_or(usize::MAX)))
}

#[cfg(test)]
mod tests {
    use baton_checkpoint::{Checkpoint, Spec};

    use super::*;

    fn open(folder: &str) -> Checkpoint {
        let model = format!("{}/../tests/reference/{folder}", env!("CARGO_MANIFEST_DIR"));
        Checkpoint::open(&Spec { model, revision: None, max_model_len: None }).unwrap()
    }

    #[test]
    fn the_estimate_is_within_two_percent_of_the_file() {
        for name in ["llama", "llama3", "deepseek_v2_lite", "deepseek_v2_grouped", "deepseek_v32_aligned"] {
            let checkpoint = open(&format!("models/{name}"));
            let file = checkpoint.folder().join("model.safetensors").metadata().unwrap().len();
            let share = weight_bytes(checkpoint.geometry()) as f64 / file as f64;
            assert!((0.98..=1.0).contains(&share), "{name}: {share}");
        }
    }

    #[test]
    fn v2_lite_has_its_published_15_7_billion_parameters() {
        assert_eq!(weight_bytes(open("v2-lite").geometry()) / 2 / 100_000_000, 157);
    }

    #[test]
    fn a_small_pool_lowers_the_default_length_but_refuses_one_that_was_asked_for() {
        assert_eq!(max_model_len(&Settings::default(), 8192, 4).unwrap(), 256);
        let asked = |len| max_model_len(&Settings { max_model_len: Some(len), ..Settings::default() }, len, 4);
        assert_eq!(asked(256).unwrap(), 256);
        assert!(asked(257).unwrap_err().to_string().contains("--max-model-len 257"));
    }
}
