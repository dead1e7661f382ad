//! `baton bench routing`.

mod replay;
mod timing;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId, PAGE_TOKENS};
use baton_protocol::{BootId, Limits, Member, Peer, Role};
use clap::Args;
use serde::Serialize;

use self::replay::{Outcome, Outcomes};
use self::timing::Timing;
use super::trace;
use crate::flags::count;

#[derive(Args)]
pub(crate) struct Flags {
    /// Requests in Mooncake's format: JSON lines with timestamp, input_length, output_length and hash_ids
    #[arg(long, value_name = "FILE")]
    trace: PathBuf,
    /// Simulated prefill workers
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = count(1..=4096))]
    workers: usize,
    /// The size of each one's pool
    #[arg(long, default_value_t = 2_000_000, value_name = "N", value_parser = count(PAGE_TOKENS as u64..=1 << 40))]
    cache_tokens: usize,
    /// Tokens that each one computes in a second
    #[arg(long, default_value_t = 20_000, value_name = "N", value_parser = count(1..=1 << 30))]
    prefill_rate: usize,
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

pub(super) fn run(flags: &Flags) -> Result<()> {
    let records = trace::read(&flags.trace)?;
    let pages = flags.cache_tokens / PAGE_TOKENS;
    let Outcomes { placed, round_robin, pooled } = replay::run(&records, flags.workers, pages, flags.prefill_rate)?;
    let prompt_tokens = records.iter().map(|record| record.input_length).sum();
    let placement_time = timing::run()?;
    let report = Report { requests: records.len(), prompt_tokens, placed, round_robin, pooled, placement_time };
    let text = if flags.json { serde_json::to_string(&report)? } else { report.table() };
    Ok(writeln!(io::stdout(), "{text}")?)
}

impl Report {
    fn table(&self) -> String {
        let mut lines = vec![
            format!("{} requests, {} prompt tokens", self.requests, self.prompt_tokens),
            format!("{:12} {:>9} {:>15} {:>17}", "", "hit rate", "busiest / mean", "mean time to fill"),
        ];
        let rows = [("Baton", &self.placed), ("round robin", &self.round_robin), ("one cache", &self.pooled)];
        for (name, Outcome { hit_rate, busiest_over_mean, mean_fill_s, .. }) in rows {
            lines.push(format!("{name:12} {:8.1}% {busiest_over_mean:15.3} {mean_fill_s:15.2} s", 100.0 * hit_rate));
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
        role,
        peer: Peer { boot: BootId(index as u64), address: ([127, 0, 0, 1], 0).into() },
        fingerprint: fingerprint(),
        limits: Limits { max_model_len: pages * PAGE_TOKENS, max_num_seqs, pages },
        provenance: Default::default(),
    }
}
