//! `baton bench serve`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::flags::duration;
use crate::signals::Signals;

/// More would only take cores from a server on the same host.
const THREADS_MAX: usize = 4;

#[derive(Args)]
pub(crate) struct Flags {
    /// A request fails when it has waited this long for its next token
    #[arg(long, default_value = "600s", value_name = "TIME", value_parser = duration(0.001))]
    timeout: Duration,
    #[command(flatten)]
    options: baton_bench::serve::Options,
}

pub(super) fn run(Flags { timeout, options }: Flags) -> Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
    crate::block_on(threads, baton_bench::serve::run(options, timeout, || Ok(Signals::listen(false)?.leave())))
}
