//! The flags of the router's HTTP API.

use baton_router::{Config, WithoutPrefill};
use clap::Args;

use super::{ModelFlags, values};

#[derive(Args)]
#[command(next_help_heading = "API")]
pub(crate) struct ApiFlags {
    /// The address to serve on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to serve on
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The model's name in the API [default: --model as typed]
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,
    /// Require this bearer token on every route but /health and /ready
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// While no prefill worker is alive: compute prompts on decode workers, or wait
    #[arg(long, default_value = "local", value_name = "POLICY", value_parser = values::without_prefill())]
    pub without_prefill: WithoutPrefill,
}

impl ApiFlags {
    pub(crate) fn config(self, model: &ModelFlags, expected_prefill: usize, expected_decode: usize) -> Config {
        Config {
            served_model_name: self.served_model_name.unwrap_or_else(|| model.model.clone()),
            api_key: self.api_key,
            without_prefill: self.without_prefill,
            expected_prefill,
            expected_decode,
        }
    }
}
