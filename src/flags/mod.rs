//! The command line. Flags take vLLM's names, with SGLang's as aliases.

mod api;
mod cache;
mod config;
mod foreign;
mod groups;
#[cfg(test)]
mod page;
mod parse;
mod ranks;
#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

pub(crate) use api::ApiFlags;
use cache::CacheFlags;
pub(crate) use groups::{EngineFlags, MeshFlags, ModelFlags, RouterModelFlags, TransferFlags};
pub(crate) use parse::{Parsed, command, parse, variable};
use ranks::RankFlags;
pub(crate) use ranks::{ParallelFlags, SizeFlags};
pub(crate) use values::{bind_address, count, duration, role, size};

use crate::bench::Bench;
use crate::client::{ChatFlags, DrainFlags, RoleFlags, ScaleFlags, StatusFlags};
use crate::logging::LogFormat;

/// Of one role, on one host.
pub(crate) const WORKERS_MAX: u64 = 256;

/// A disaggregated LLM serving mesh. Start with `baton up`.
#[derive(Parser)]
#[command(name = "baton", version = env!("VERSION_AND_COMMIT"), arg_required_else_help = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// One of error, warn, info, debug and trace
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL", display_order = 99)]
    #[arg(value_parser = values::log_level)]
    pub log_level: LevelFilter,
    /// With json, each line of the log is an object
    #[arg(long, global = true, default_value = "text", value_name = "FORMAT", display_order = 99)]
    pub log_format: LogFormat,
    /// Set by `baton up` on its children
    #[arg(long, global = true, hide = true)]
    pub supervised: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a router and its workers on this host
    #[command(visible_alias = "serve")]
    Up(Box<Up>),
    /// Run a router: the OpenAI-compatible endpoint
    Router(Router),
    /// Run a worker that computes prompts' KV pages
    Prefill(Worker),
    /// Run a worker that generates tokens
    Decode(Worker),
    /// Run a worker that turns images into embeddings
    Encode(Worker),
    /// Stream an answer in the terminal
    Chat(ChatFlags),
    /// Show the live state of every worker
    Status(StatusFlags),
    /// Set the number of workers in a role
    Scale(ScaleFlags),
    /// Move a worker's streams to others, and let it exit
    Drain(DrainFlags),
    /// Change a worker's role, keeping its weights and cache
    Role(RoleFlags),
    /// Change a running mesh to other weights of the same shape, with no request lost
    Update(crate::client::UpdateFlags),
    /// Finish the running requests, and free every worker's device memory
    Sleep(crate::client::OrderFlags),
    /// Take that memory back, and serve again
    Wake(crate::client::OrderFlags),
    /// Manage the cached pages
    #[command(subcommand)]
    Cache(crate::client::CacheCommand),
    /// Check this host, or the link to a worker, and say how to mend what is wrong
    Doctor(crate::doctor::Flags),
    /// Fetch a model into the cache, and print its folder
    Download(ModelFlags),
    /// Work out from a model's config how it fits GPUs, and how fast a link it needs
    Plan(crate::plan::Flags),
    /// Measure speed
    #[command(subcommand)]
    Bench(Bench),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct Up {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    pub model_operand: Option<String>,
    #[command(flatten)]
    config: ConfigFlag,
    /// Prefill workers. With 0, decode workers compute prompts too [default: 0 on a single GPU, or else 1]
    #[arg(long, value_name = "N", value_parser = count(0..=WORKERS_MAX))]
    pub prefill: Option<usize>,
    /// Decode workers
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(1..=WORKERS_MAX))]
    pub decode: usize,
    /// Encode workers, for a model that takes images. With 0, whoever computes a prompt encodes its images
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = count(0..=WORKERS_MAX))]
    pub encode: usize,
    /// Add and drain workers as the router's estimate asks, never going below the counts that it began with
    #[arg(long)]
    pub autoscale: bool,
    /// The most workers that --autoscale gives one role
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = count(1..=WORKERS_MAX))]
    pub max_workers: usize,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub api: ApiFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub sizes: SizeFlags,
    #[command(flatten)]
    pub cache: CacheFlags,
    #[command(flatten)]
    pub mesh: MeshFlags,
    #[command(flatten)]
    pub transfer: TransferFlags,
}

#[derive(Args)]
pub(crate) struct Router {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    pub models: RouterModelFlags,
    #[command(flatten)]
    pub api: ApiFlags,
    #[command(flatten)]
    pub mesh: MeshFlags,
    /// Set by `baton up`: the prefill workers that `/ready` first waits for
    #[arg(long, hide = true, default_value_t = 0)]
    pub expect_prefill: usize,
    /// Likewise the decode workers
    #[arg(long, hide = true, default_value_t = 0)]
    pub expect_decode: usize,
}

#[derive(Args)]
pub(crate) struct Worker {
    #[command(flatten)]
    config: ConfigFlag,
    /// The mesh address that a router printed. Use this or --etcd
    #[arg(long, value_name = "ADDR", value_parser = values::resolved_address, conflicts_with = "etcd")]
    pub join: Option<std::net::SocketAddr>,
    /// Set by `baton up`: where it takes orders
    #[arg(long, hide = true, value_parser = values::peer)]
    pub supervisor: Option<baton_protocol::Peer>,
    /// Names these weights, to roll them out beside others. Without it, weights that differ from the mesh's get no work
    #[arg(long, value_name = "NAME")]
    pub weight_version: Option<String>,
    /// The address for /health, /ready and /metrics
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port for them. With 0, the system picks one
    #[arg(long, default_value_t = 0)]
    pub port: u16,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten)]
    pub ranks: RankFlags,
    #[command(flatten)]
    pub cache: CacheFlags,
    #[command(flatten)]
    pub mesh: MeshFlags,
    #[command(flatten)]
    pub transfer: TransferFlags,
}

/// [`parse`] has put the file's flags among the others by the time that this is filled in.
#[derive(Args)]
struct ConfigFlag {
    /// A YAML file of further flags, with lines such as `max-model-len: 8192`. The command line wins over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}
