//! Flags for the prefix cache and its tiers.

use std::time::Duration;

use baton_cache::{Eviction, WritePolicy};
use baton_store::Location;
use baton_worker::{CacheConfig, Prefetching, StoreWait};
use clap::{Args, ValueEnum};

use super::values::{self, count};

#[derive(Args)]
#[command(next_help_heading = "Cache")]
pub(crate) struct CacheFlags {
    /// Keep no pages for later requests with the same prefix
    #[arg(long, alias = "disable-radix-cache")]
    no_enable_prefix_caching: bool,
    /// A decode worker computes a tail this short after a cached prefix itself
    #[arg(long, default_value_t = 128, value_name = "N")]
    pub local_prefill_tokens: usize,
    /// Which cached page makes room first: the least recently or the least frequently used
    #[arg(long, alias = "radix-eviction-policy", default_value = "lru", value_name = "ORDER")]
    cache_eviction: EvictionOrder,
    /// Each worker keeps this many more tokens' pages in host memory
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = count(0..=1 << 30))]
    host_cache_tokens: usize,
    /// Workers share pages through this folder, or s3://BUCKET[/PREFIX]
    #[arg(long, value_name = "URL_OR_FOLDER")]
    kv_store: Option<Location>,
    /// The store's size, such as 500GiB, beyond which the least recently used pages go [default: 100GiB, or a quarter
    /// of a folder's disk room if that is less]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    kv_store_max_size: Option<u64>,
    /// When a page is copied to host memory and the store
    #[arg(long, alias = "hicache-write-policy", default_value = "write-through", value_name = "POLICY")]
    cache_write_policy: Write,
    /// How long a request waits for stored pages
    #[arg(long, alias = "hicache-storage-prefetch-policy", default_value = "timeout", value_name = "POLICY")]
    kv_store_prefetch: Wait,
    /// Fewer stored tokens than this are computed instead
    #[arg(long, default_value_t = 256, value_name = "N")]
    kv_store_prefetch_min_tokens: usize,
    /// The timeout's base
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = values::duration(0.0))]
    kv_store_prefetch_timeout: Duration,
    /// What each 1,024 tokens add to the timeout
    #[arg(long, default_value = "250ms", value_name = "TIME", value_parser = values::duration(0.0))]
    kv_store_prefetch_timeout_per_1k: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum EvictionOrder {
    Lru,
    Lfu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Write {
    #[value(name = "write-through", alias = "write_through")]
    Through,
    #[value(name = "write-back", alias = "write_back")]
    Back,
    #[value(alias = "write_through_selective")]
    SecondHit,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wait {
    Timeout,
    #[value(alias = "best_effort")]
    BestEffort,
    #[value(name = "wait-complete", alias = "wait_complete")]
    Complete,
}

impl CacheFlags {
    pub(crate) fn config(&self) -> anyhow::Result<CacheConfig> {
        anyhow::ensure!(
            !self.no_enable_prefix_caching || (self.host_cache_tokens == 0 && self.kv_store.is_none()),
            "--host-cache-tokens and --kv-store keep cached prefixes, which --no-enable-prefix-caching turns off"
        );
        let eviction = match self.cache_eviction {
            EvictionOrder::Lru => Eviction::Lru,
            EvictionOrder::Lfu => Eviction::Lfu,
        };
        let write = match self.cache_write_policy {
            Write::Through => WritePolicy::Through,
            Write::Back => WritePolicy::Back,
            Write::SecondHit => WritePolicy::SecondHit,
        };
        let (base, per_1024_tokens) = (self.kv_store_prefetch_timeout, self.kv_store_prefetch_timeout_per_1k);
        let wait = match self.kv_store_prefetch {
            Wait::Timeout => StoreWait::Timeout { base, per_1024_tokens },
            Wait::BestEffort => StoreWait::BestEffort,
            Wait::Complete => StoreWait::UntilComplete,
        };
        let store = |location| baton_store::Config { location, max_bytes: self.kv_store_max_size };
        Ok(CacheConfig {
            eviction: (!self.no_enable_prefix_caching).then_some(eviction),
            host_tokens: self.host_cache_tokens,
            store: self.kv_store.clone().map(store),
            write,
            prefetch: Prefetching { wait, min_tokens: self.kv_store_prefetch_min_tokens },
        })
    }
}
