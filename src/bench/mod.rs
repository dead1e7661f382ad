//! `baton bench`.

mod kernels;
mod model;
mod serve;
mod transfer;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Bench {
    /// Time the attention kernels on a GPU, with DeepSeek-V3.2's sizes
    Kernels(kernels::Flags),
    /// Time the model's prefill and decode steps alone, in this process
    Model(model::Flags),
    /// Replay a trace through placement and the cache, with simulated workers
    Routing(baton_bench::routing::Options),
    /// Send requests to any OpenAI endpoint, and time the answers
    Serve(Box<serve::Flags>),
    /// Time KV pages on their way between two processes
    Transfer(transfer::Flags),
}

pub(crate) fn run(bench: Bench) -> Result<()> {
    match bench {
        Bench::Kernels(flags) => kernels::run(&flags),
        Bench::Model(flags) => model::run(&flags),
        Bench::Routing(options) => baton_bench::routing::run(&options),
        Bench::Serve(flags) => serve::run(*flags),
        Bench::Transfer(flags) => transfer::run(&flags),
    }
}
