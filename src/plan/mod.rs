//! `baton plan`: what a model needs of GPUs and links, from its config alone.

mod layouts;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use baton_engine::{Budget, Bytes, Parallelism, Settings, token_bytes};
use baton_group::RANKS_MAX;
use baton_models::Pretrained;
use baton_pages::{CacheDtype, PAGE_TOKENS};
use clap::Args;
use serde::Serialize;

use self::layouts::Layouts;
use crate::flags::{EngineFlags, ModelFlags, ParallelFlags, count, size};

/// A pool that is of use holds a long prompt, or some thirty chats of ordinary length.
const USEFUL_TOKENS: usize = 131_072;

#[derive(Args)]
pub(crate) struct Flags {
    /// The memory of one card, in GiB or with a unit, such as the 81559MiB that nvidia-smi shows
    #[arg(long, value_name = "G", value_parser = memory_size)]
    gpu_memory: usize,
    /// Cards in one host. The group that is advised takes whole hosts, or an even share of one
    #[arg(long, default_value_t = 8, value_name = "N", value_parser = count(1..=RANKS_MAX as u64))]
    gpus_per_node: usize,
    /// What one card reads in a second, as `baton bench model` measures it [default: an H200's 4250]
    #[arg(long, value_name = "GB", value_parser = count(1..=1 << 20))]
    memory_gb_per_s: Option<usize>,
    /// What one card multiplies in bf16, likewise [default: an H200's 795]
    #[arg(long, value_name = "TFLOPS", value_parser = count(1..=1 << 20))]
    product_tflops: Option<usize>,
    /// Prompt tokens a second that one replica prefills, and whose pages its link must carry
    #[arg(long, default_value_t = 10_000, value_name = "N", value_parser = count(1..=1 << 30))]
    prefill_rate: usize,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    parallel: ParallelFlags,
}

#[derive(Serialize)]
struct Plan {
    #[serde(flatten)]
    rank: Rank,
    prefill_tokens_per_s: usize,
    link_gbit_per_s: f64,
    /// These two vary only the expert-parallel size. The first is looked for only if the one asked for does not fit.
    smallest_group: Option<Rank>,
    /// The smallest that suits the hosts and has a useful pool. Looked for only if the one asked for has no such pool.
    advised_group: Option<Rank>,
    #[serde(flatten)]
    layouts: Layouts,
}

/// The rank of a group that has the least room. One that does not fit has no pool.
#[derive(Serialize)]
struct Rank {
    tensor_parallel_size: usize,
    pipeline_parallel_size: usize,
    expert_parallel_size: usize,
    fits: bool,
    problem: Option<String>,
    usable_bytes: usize,
    weight_bytes: usize,
    working_bytes: usize,
    kv_bytes_per_token: usize,
    kv_tokens: usize,
    state_bytes_per_slot: usize,
    state_slots: usize,
    max_model_len: usize,
}

pub(crate) fn run(flags: &Flags) -> Result<()> {
    let checkpoint = flags.model.open()?;
    let asked = flags.parallel.sizes();
    let (rank, whole_token) = (flags.rank(&checkpoint, asked)?, token_bytes(&checkpoint, &flags.settings(asked))?);
    let fitting = |experts| flags.rank(&checkpoint, Parallelism { experts, ..asked }).ok().filter(|rank| rank.fits);
    let useful_tokens = flags.engine.settings(&flags.model).kv_cache_tokens.unwrap_or(USEFUL_TOKENS);
    let is_useful = |rank: &Rank| rank.kv_tokens >= useful_tokens;
    let node = flags.gpus_per_node;
    let even_sizes = (1..=RANKS_MAX).filter(|ranks| ranks.is_multiple_of(node) || node.is_multiple_of(*ranks));
    let plan = Plan {
        prefill_tokens_per_s: flags.prefill_rate,
        link_gbit_per_s: flags.prefill_rate as f64 * whole_token as f64 * 8.0 / 1e9,
        smallest_group: if rank.fits { None } else { (1..=RANKS_MAX).find_map(fitting) },
        advised_group: if is_useful(&rank) { None } else { even_sizes.filter_map(fitting).find(is_useful) },
        layouts: Layouts::weigh(flags, &checkpoint, useful_tokens)?,
        rank,
    };
    let text = if flags.json { serde_json::to_string(&plan)? } else { report(&plan) };
    Ok(writeln!(io::stdout(), "{text}")?)
}

impl Flags {
    fn settings(&self, parallelism: Parallelism) -> Settings {
        Settings { parallelism, ..self.parallel.apply(self.engine.settings(&self.model)) }
    }

    fn rank(&self, checkpoint: &Pretrained, sizes: Parallelism) -> Result<Rank> {
        let settings = self.settings(sizes);
        ensure!(settings.kv_cache_dtype != CacheDtype::Float32, "a GPU has no float32 pages: use bf16 or fp8");
        settings.check(checkpoint)?;
        let share = (self.gpu_memory as f64 * settings.gpu_memory_utilization) as usize;
        let budget = Budget::new(checkpoint, &settings, share)?;
        let length = budget.max_model_len(checkpoint, &settings, "such a card");
        Ok(Rank {
            tensor_parallel_size: sizes.tensor,
            pipeline_parallel_size: sizes.pipeline,
            expert_parallel_size: sizes.experts,
            fits: length.is_ok(),
            problem: length.as_ref().err().map(ToString::to_string),
            usable_bytes: share,
            weight_bytes: budget.weights,
            working_bytes: budget.working,
            kv_bytes_per_token: budget.bytes_per_token,
            kv_tokens: if length.is_ok() { budget.size.pages * PAGE_TOKENS } else { 0 },
            state_bytes_per_slot: budget.bytes_per_slot,
            state_slots: if length.is_ok() { budget.size.state_slots } else { 0 },
            max_model_len: length.unwrap_or(0),
        })
    }
}

impl Rank {
    fn sizes(&self) -> Parallelism {
        Parallelism {
            tensor: self.tensor_parallel_size,
            pipeline: self.pipeline_parallel_size,
            experts: self.expert_parallel_size,
        }
    }
}

fn report(
    Plan { rank, prefill_tokens_per_s, link_gbit_per_s, smallest_group, advised_group, layouts }: &Plan,
) -> String {
    let (Rank { kv_bytes_per_token, kv_tokens, max_model_len, .. }, ranks) = (rank, rank.sizes().ranks());
    let [usable, weights, working, pool] =
        [rank.usable_bytes, rank.weight_bytes, rank.working_bytes, kv_tokens * kv_bytes_per_token].map(Bytes);
    let state = match (rank.state_slots, rank.state_bytes_per_slot) {
        (_, 0) => String::new(),
        (slots, bytes) => {
            format!("State slots     {}: {slots} sequences or snapshots of {}\n", Bytes(slots * bytes), Bytes(bytes))
        }
    };
    let group = |rank: &Rank| format!("{}, with {} tokens in each replica", rank.sizes(), rank.kv_tokens);
    let mut verdict = match &rank.problem {
        None => format!("It fits, with sequences of up to {max_model_len} tokens."),
        Some(problem) => format!("{problem}."),
    };
    if let Some(advised) = advised_group {
        verdict += &format!("\nFor a pool that is of use, take {}.", group(advised));
    } else if let Some(smallest) = smallest_group {
        verdict += &format!("\nThe smallest group that fits is {}.", group(smallest));
    } else if !rank.fits && layouts.is_empty() {
        verdict += "\nNo group fits such cards.";
    }
    format!(
        "Ranks           {ranks}, each with at most:\n\
         Usable memory   {usable}\n\
         Weights         {weights}\n\
         Working memory  {working}\n\
         KV pool         {pool}: {kv_tokens} tokens of {kv_bytes_per_token} bytes\n\
         {state}\
         Link            {link_gbit_per_s:.1} Gbit/s to prefill {prefill_tokens_per_s} tokens/s\n\n\
         {verdict}{layouts}"
    )
}

fn memory_size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse::<f64>().map_or_else(|_| size(text), |_| size(&format!("{text}GiB")));
    let bytes = bytes.ok().filter(|bytes| (1 << 30..=1 << 42).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("expected a size from 1 to 4096 GiB, such as 80, 80GiB or 81559MiB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memory_size_takes_a_unit_or_none_and_stays_in_range() {
        assert_eq!(["80", "80.0", "80 GiB", "81920MiB"].map(memory_size), [Ok(80 << 30); 4]);
        assert_eq!(["0", "-1", "nan", "81920", "80TB", ""].map(|text| memory_size(text).ok()), [None; 6]);
    }
}
