//! `baton bench model`.

use std::io::{self, Write};

use anyhow::Result;
use baton_engine::{Bytes, Parallelism, Rates, Settings, Workload, bench_model};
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
    /// Time the first of this many tensor ranks, alone on its card. Every collective is left out
    #[arg(long, aliases = ["tp-size", "tp"], default_value_t = 1, value_name = "N", value_parser = count(1..=512))]
    tensor_parallel_size: usize,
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
    let parallelism = Parallelism { tensor: flags.tensor_parallel_size, ..Parallelism::default() };
    let rates =
        bench_model(&flags.model.open()?, &Settings { parallelism, ..flags.engine.settings(&flags.model) }, workload)?;
    let report = if flags.json { serde_json::to_string(&rates)? } else { describe(workload, &rates) };
    Ok(writeln!(io::stdout(), "{report}")?)
}

fn describe(Workload { batch, context, prompts, prompt_tokens, .. }: Workload, rates: &Rates) -> String {
    let &Rates { prefill_ms, prefill_tokens_per_s, decode_step_ms, decode_tokens_per_s, ceilings, .. } = rates;
    let floor = |ms: f64, share: f64| format!("floor {ms:.2} ms, {:.0}%", 100.0 * share);
    let in_all = rates.gpu_bytes.map(|bytes| format!(", of {} taken on the card", Bytes(bytes))).unwrap_or_default();
    let mut lines = vec![
        format!("ceilings: {:.0} GB/s, {:.3} TFLOP/s", ceilings.memory_gb_per_s, ceilings.product_tflops),
        format!("weights: {}{in_all}", Bytes(rates.weight_bytes)),
        format!(
            "prefill, {prompts} x {prompt_tokens} tokens: {prefill_ms:.1} ms, {prefill_tokens_per_s:.0} tokens/s ({})",
            floor(rates.prefill_floor_ms, rates.prefill_share_of_floor)
        ),
        format!(
            "decode, batch {batch}, context {context}: {decode_step_ms:.2} ms a step, {decode_tokens_per_s:.1} tokens/s ({})",
            floor(rates.decode_floor_ms, rates.decode_share_of_floor)
        ),
    ];
    lines.extend(rates.left_out.as_ref().map(|what| format!("left out: {what}")));
    if let Some(timed) = rates.speculation {
        for (verdict, ms) in [("rejected", timed.rejected_step_ms), ("accepted", timed.accepted_step_ms)] {
            let (drafts, cost) = (timed.drafts, ms / decode_step_ms);
            lines
                .push(format!("speculating, {drafts} drafted and {verdict}: {ms:.2} ms a step, {cost:.2} plain steps"));
        }
    }
    lines.join("\n")
}
