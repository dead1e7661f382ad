//! What a model needs and what is left for pages, worked out from its config alone.

mod host;
mod weights;

use std::cmp::Reverse;
use std::fmt;

use baton_models::Pretrained;
use baton_pages::{Layout, PAGE_TOKENS, pages_for};

use crate::{DeviceChoice, Error, Rank, Settings, gpu_working_bytes};
pub use host::host_bytes_available;
use weights::expert_padding_bytes;

/// The default pool on a CPU, unless memory is short.
const CPU_POOL_BYTES: usize = 1 << 30;
/// More pages than this, 16 million tokens, would cost a small model more in bookkeeping than they could ever save.
const DEFAULT_PAGES_MAX: usize = 1 << 18;
/// By default there are this many state slots for each sequence that may run, unless they would take over half the pool.
const SLOTS_PER_SEQUENCE: usize = 4;
/// One slot in this many is kept from running sequences, so that snapshots can be taken under any load.
const SNAPSHOT_SHARE: usize = 8;
const SNAPSHOT_INTERVAL_MIN: usize = 1024;
const SMALL_SNAPSHOT_BYTES: usize = 4 << 20;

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
    pub size: PoolSize,
    pub bytes_per_token: usize,
    pub bytes_per_slot: usize,
    pool: usize,
}

impl Budget {
    /// That of this rank or, where there is no group yet, of the rank that has the least room.
    pub fn new(checkpoint: &Pretrained, settings: &Settings, share: usize) -> Result<Self, Error> {
        let of_rank = |rank| Self::of_rank(checkpoint, settings, rank, share);
        let all = settings.ranks_to_plan().into_iter().map(of_rank).collect::<Result<Vec<_>, _>>()?;
        let room = |it: &&Self| (it.weights + it.working + it.pool <= share, it.size.pages, Reverse(it.weights));
        let mut tightest = *all.iter().min_by_key(room).expect("a group has a rank");
        let slots = all.iter().map(|it| it.size.state_slots).filter(|&slots| slots > 0).min();
        tightest.size.state_slots = slots.unwrap_or(0);
        Ok(tightest)
    }

    fn of_rank(checkpoint: &Pretrained, settings: &Settings, rank: Rank, share: usize) -> Result<Self, Error> {
        let network = settings.network_of(rank, checkpoint.config(), false);
        let (mut layout, weights) =
            (network.device.layout(settings.kv_cache_dtype)?, network.parameters.gpu_bytes(checkpoint));
        layout.state_bytes += network.device.backlog_bytes();
        let working =
            gpu_working_bytes(&network, settings, checkpoint.max_model_len()) + expert_padding_bytes(&network);
        let size = PoolSize::new(settings, DeviceChoice::AnyCuda, &layout, share.saturating_sub(weights + working));
        let (bytes_per_token, bytes_per_slot) = (layout.bytes_per_token(), layout.state_bytes);
        Ok(Self { share, weights, working, size, bytes_per_token, bytes_per_slot, pool: size.bytes(&layout) })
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
        max_model_len(settings, checkpoint.max_model_len(), self.size.pages)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PoolSize {
    pub pages: usize,
    pub state_slots: usize,
}

impl PoolSize {
    /// What was asked for, or else what `default_bytes` holds.
    pub(crate) fn new(settings: &Settings, device: DeviceChoice, layout: &Layout, default_bytes: usize) -> Self {
        let (half, bytes_of) = (default_bytes / 2, |tokens| layout.pool_bytes(pages_for(tokens)));
        let for_pages = match settings.kv_cache_tokens {
            // On the CPU the default is no limit, and pages that were asked for come on top of it.
            Some(tokens) if device == DeviceChoice::Cpu => bytes_of(tokens).min(half),
            Some(tokens) => bytes_of(tokens),
            None => layout.pool_bytes(DEFAULT_PAGES_MAX).min(half).max(bytes_of(settings.max_model_len.unwrap_or(0))),
        };
        let state_slots =
            default_bytes.saturating_sub(for_pages).checked_div(layout.state_bytes).map_or(0, |fitting| {
                settings.state_slots.unwrap_or(fitting.clamp(2, SLOTS_PER_SEQUENCE * settings.max_num_seqs(device)))
            });
        let fitting = default_bytes.saturating_sub(state_slots * layout.state_bytes) / layout.page_bytes();
        Self { pages: settings.kv_cache_tokens.map_or(fitting.clamp(1, DEFAULT_PAGES_MAX), pages_for), state_slots }
    }

    pub(crate) fn bytes(self, layout: &Layout) -> usize {
        layout.pool_bytes(self.pages) + self.state_slots * layout.state_bytes
    }

    /// How many of `max_num_seqs` can run.
    pub(crate) fn seats(self, max_num_seqs: usize) -> usize {
        match self.state_slots {
            0 => max_num_seqs,
            slots => max_num_seqs.min(slots - slots.div_ceil(SNAPSHOT_SHARE)),
        }
    }
}

/// A long sequence's snapshots take no more memory than its pages, and cut no more than one chunk in two short.
pub(crate) fn snapshot_interval(layout: &Layout, max_num_batched_tokens: usize) -> usize {
    let pages = layout.state_bytes.div_ceil(layout.page_bytes());
    pages.max(pages_for(max_num_batched_tokens.max(SNAPSHOT_INTERVAL_MIN))) * PAGE_TOKENS
}

/// A large snapshot that stands for few tokens takes longer to copy than they take to compute.
pub(crate) fn pages_worth_a_saved_snapshot(layout: &Layout) -> usize {
    layout.state_bytes.saturating_sub(SMALL_SNAPSHOT_BYTES) / (4 * layout.page_bytes())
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
    fn state_slots_take_half_of_a_pool_unless_more_pages_were_asked_for() {
        let layout = Layout { regions: vec![baton_pages::Region::of_tokens(0, vec![1 << 16])], state_bytes: 128 << 20 };
        let size = |settings| {
            let size = PoolSize::new(&settings, DeviceChoice::AnyCuda, &layout, 16 << 30);
            (size.pages * PAGE_TOKENS, size.state_slots, size.seats(256))
        };
        assert_eq!(size(Settings::default()), (131_072, 64, 56));
        assert_eq!(size(Settings { max_model_len: Some(196_608), ..Settings::default() }), (196_608, 32, 28));
        assert_eq!(size(Settings { kv_cache_tokens: Some(196_608), ..Settings::default() }), (196_608, 32, 28));
        assert_eq!(size(Settings { state_slots: Some(2), ..Settings::default() }), (258_048, 2, 1));
    }

    #[test]
    fn a_small_pool_lowers_the_default_length_but_refuses_one_that_was_asked_for() {
        assert_eq!(max_model_len(&Settings::default(), 8192, 4).unwrap(), 256);
        let asked = |len| max_model_len(&Settings { max_model_len: Some(len), ..Settings::default() }, len, 4);
        assert_eq!(asked(256).unwrap(), 256);
        assert!(asked(257).unwrap_err().to_string().contains("--max-model-len 257"));
    }
}
