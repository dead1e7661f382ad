//! What a model needs and what is left for pages, worked out from its config alone.

mod host;
mod weights;

use std::fmt;

use baton_models::Pretrained;
use baton_pages::{Layout, PAGE_TOKENS, pages_for};

use crate::{Error, Settings, gpu_working_bytes};
pub use host::host_bytes_available;
use weights::expert_padding_bytes;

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

/// How one rank divides its share of a GPU. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub share: usize,
    pub weights: usize,
    pub working: usize,
    /// The pool that was asked for, or else what is left. It is never less than a page, even if that does not fit.
    pub pages: usize,
    pub bytes_per_token: usize,
    pool: usize,
}

impl Budget {
    pub fn new(checkpoint: &Pretrained, settings: &Settings, share: usize) -> Result<Self, Error> {
        let network = settings.network(checkpoint.config(), false);
        let (layout, weights) =
            (network.device.layout(settings.kv_cache_dtype)?, network.parameters.gpu_bytes(checkpoint));
        let working =
            gpu_working_bytes(&network, settings, checkpoint.max_model_len()) + expert_padding_bytes(&network);
        let pages = pool_pages(settings, &layout, share.saturating_sub(weights + working));
        let (bytes_per_token, pool) = (layout.bytes_per_token(), layout.pool_bytes(pages));
        Ok(Self { share, weights, working, pages, bytes_per_token, pool })
    }

    /// The longest sequence that a worker would accept, or why it would not start on the card called `place`.
    pub fn max_model_len(&self, checkpoint: &Pretrained, settings: &Settings, place: &str) -> Result<usize, Error> {
        if self.weights + self.working + self.pool > self.share {
            let [weights, working, pool, share] = [self.weights, self.working, self.pool, self.share].map(Bytes);
            return Err(Error::WillNotFit(format!(
                "{weights} of weights, {working} of working memory and a KV pool of at least {pool} will not fit the \
                 {share} that a worker may take on {place} (see --gpu-memory-utilization)"
            )));
        }
        max_model_len(settings, checkpoint.max_model_len(), self.pages)
    }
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

/// The default pool on a CPU leaves most of the free memory to weights and to other workers. Pools are touched only as
/// they fill, so those that start together see the same free memory, and each must keep within its `share` of it.
pub(crate) fn cpu_pool_bytes(share: f64) -> usize {
    let Some(free) = host_bytes_available() else { return CPU_POOL_BYTES };
    let part = f64::min(0.25, share * 2.0 / 3.0);
    CPU_POOL_BYTES.min((free as f64 * part) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_pool_lowers_the_default_length_but_refuses_one_that_was_asked_for() {
        assert_eq!(max_model_len(&Settings::default(), 8192, 4).unwrap(), 256);
        let asked = |len| max_model_len(&Settings { max_model_len: Some(len), ..Settings::default() }, len, 4);
        assert_eq!(asked(256).unwrap(), 256);
        assert!(asked(257).unwrap_err().to_string().contains("--max-model-len 257"));
    }
}
