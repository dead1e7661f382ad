//! `baton bench`.

mod model;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Bench {
    /// Time the model's prefill and decode steps alone, in this process
    Model(model::Flags),
}

pub(crate) fn run(bench: Bench) -> Result<()> {
    match bench {
        Bench::Model(flags) => model::run(&flags),
    }
}
