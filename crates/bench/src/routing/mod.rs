//! `baton bench routing`.

mod replay;
mod timing;
mod worker;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId, PAGE_TOKENS};
use baton_protocol::{BootId, Limits, Member, Peer, Role};
use clap::Args;
use serde::Serialize;

use self::replay::{Mesh, Outcome, Outcomes};
use self::timing::Timing;
use self::worker::Rates;
use crate::{count, trace};

#[derive(Args)]
pub struct Options {
    /// Requests in Mooncake's format: JSON lines with timestamp, input_length, output_length and hash_ids
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// Simulated prefill workers
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = count(1..=4096))]
    workers: usize,
    /// The size of each one's pool
    #[arg(long, default_value_t = 2_000_000, value_name = "N", value_parser = count(PAGE_TOKENS as u64..=1 << 40))]
    cache_tokens: usize,
    /// The size of each one's host tier
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = count(0..=1 << 40))]
    host_cache_tokens: usize,
    /// Tokens that each one computes in a second
    #[arg(long, default_value_t = 20_000, value_name = "N", value_parser = count(1..=1 << 30))]
    prefill_rate: usize,
    /// Tokens that it loads from its host tier in a second
    #[arg(long, default_value_t = 160_000, value_name = "N", value_parser = count(1..=1 << 30))]
    host_rate: usize,
    /// Tokens that it fetches from a peer in a second. It fetches none unless that is quicker than computing them
    #[arg(long, default_value_t = 160_000, value_name = "N", value_parser = count(1..=1 << 30))]
    peer_rate: usize,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    requests: usize,
    prompt_tokens: usize,
    #[serde(flatten)]
    placed: Outcome,
    round_robin: Outcome,
    pooled: Outcome,
    placement_time: Timing,
}

/// Prints the figures.
pub fn run(options: &Options) -> Result<()> {
    let records = trace::read(&options.trace)?;
    let (pages, host_pages) = (options.cache_tokens / PAGE_TOKENS, options.host_cache_tokens / PAGE_TOKENS);
    let rates = Rates { prefill: options.prefill_rate, host: options.host_rate, peer: options.peer_rate };
    let mesh = Mesh { workers: options.workers, pages, host_pages, rates };
    let Outcomes { placed, round_robin, pooled } = replay::run(&records, mesh)?;
    let prompt_tokens = records.iter().map(|record| record.input_length).sum();
    let placement_time = timing::run()?;
    let report = Report { requests: records.len(), prompt_tokens, placed, round_robin, pooled, placement_time };
    let text = if options.json { serde_json::to_string(&report)? } else { report.table() };
    Ok(writeln!(io::stdout(), "{text}")?)
}

impl Report {
    fn table(&self) -> String {
        let mut lines = vec![
            format!("{} requests, {} prompt tokens", self.requests, self.prompt_tokens),
            format!(
                "{:12} {:>9} {:>10} {:>11} {:>15} {:>17}",
                "", "hit rate", "from host", "from peers", "busiest / mean", "mean time to fill"
            ),
        ];
        let rows = [("Baton", &self.placed), ("round robin", &self.round_robin), ("one cache", &self.pooled)];
        for (name, Outcome { hit_rate, host_hit_rate, peer_hit_rate, busiest_over_mean, mean_fill_s, .. }) in rows {
            let [all, host, peers] = [hit_rate, host_hit_rate, peer_hit_rate].map(|share| 100.0 * share);
            lines.push(format!(
                "{name:12} {all:8.1}% {host:9.1}% {peers:10.1}% {busiest_over_mean:15.3} {mean_fill_s:15.2} s"
            ));
        }
        if self.placed.too_long > 0 {
            lines.push(format!("prompts that fit in no worker's pool, counted as misses: {}", self.placed.too_long));
        }
        let Timing { tokens, workers, median_us, p99_us } = self.placement_time;
        lines.push(format!("placing {tokens} tokens among {workers} workers: median {median_us} µs, p99 {p99_us} µs"));
        lines.join("\n")
    }
}

fn fingerprint() -> Fingerprint {
    let any = Digest::of(["simulated"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false }
}

/// A simulated worker, whose boot id is its `index`. Nothing is ever sent to its address.
fn member(role: Role, index: usize, pages: usize, max_num_seqs: usize) -> Member {
    Member {
        id: format!("{role}-{index}"),
        followers: Vec::new(),
        role,
        peer: Peer { boot: BootId(index as u64), address: ([127, 0, 0, 1], 0).into() },
        fingerprint: fingerprint(),
        limits: Limits { max_model_len: pages * PAGE_TOKENS, max_num_seqs, pages, state_slots: 0 },
        provenance: Default::default(),
    }
}
