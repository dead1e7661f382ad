//! `baton bench model`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use baton_engine::{Engine, Rates, Settings, Workload, bench_model};
use baton_pages::PAGE_TOKENS;
use clap::Args;

use crate::flags::{EngineFlags, ModelFlags, count};

#[derive(Args)]
pub(crate) struct Flags {
    /// Sequences that decode together
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(1..=2048))]
    batch: usize,
    /// Cached tokens in each when decoding starts
    #[arg(long, default_value_t = 512, value_name = "N", value_parser = count(0..=1 << 24))]
    context: usize,
    /// Decode steps to time. The context grows with each
    #[arg(long, default_value_t = 32, value_name = "N", value_parser = count(1..=1 << 16))]
    steps: usize,
    /// Prompts that are prefilled together
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(1..=2048))]
    prompts: usize,
    /// Tokens in each prompt
    #[arg(long, default_value_t = 512, value_name = "N", value_parser = count(1..=1 << 24))]
    prompt_tokens: usize,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

pub(super) fn run(flags: &Flags) -> Result<()> {
    let &Flags { batch, context, steps, prompts, prompt_tokens, .. } = flags;
    let workload = Workload { batch, context, steps, prompts, prompt_tokens };
    let checkpoint = flags.model.open()?;
    let (len, limit) = (workload.max_len(), checkpoint.max_model_len());
    ensure!(len <= limit, "the workload needs sequences of {len} tokens, and the model's limit is {limit}");
    let settings = Settings {
        kv_cache_tokens: Some(workload.pages() * PAGE_TOKENS),
        max_model_len: None,
        max_num_seqs: Some(batch.max(prompts)),
        ..flags.engine.settings(&flags.model)
    };

    let rates = bench_model(&mut Engine::load(&checkpoint, &settings)?, workload)?;
    let Rates { prefill_tokens_per_s, prefill_ms, decode_tokens_per_s, decode_step_ms } = rates;
    let report = match flags.json {
        true => serde_json::to_string(&rates)?,
        false => format!(
            "prefill, {prompts} x {prompt_tokens} tokens: {prefill_ms:.1} ms, {prefill_tokens_per_s:.0} tokens/s\n\
             decode, batch {batch}, context {context}: {decode_step_ms:.2} ms a step, {decode_tokens_per_s:.1} tokens/s"
        ),
    };
    Ok(writeln!(io::stdout(), "{report}")?)
}
