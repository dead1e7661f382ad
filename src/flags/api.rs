//! The flags of the router's HTTP API.

use std::time::Duration;

use baton_router::{Config, ReasoningParser, Targets, ToolCallParser, WithoutPrefill};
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
    /// Require this bearer token on every route but /health, /ready and the status page
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,
    /// Let pages from these origins call the API, or from any with '*'
    #[arg(long, value_name = "ORIGIN[,ORIGIN]", value_delimiter = ',', value_parser = origin)]
    pub allowed_origins: Vec<String>,
    /// A Jinja file, or a template itself, in place of the checkpoint's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<String>,
    /// deepseek_v3, deepseek_v31, deepseek_v32, kimi_k2, glm47 or hermes [default: from the checkpoint]
    #[arg(long, value_name = "NAME")]
    pub tool_call_parser: Option<ToolCallParser>,
    /// deepseek_r1, deepseek_v3, kimi_k2, glm45, qwen3 or none [default: from the checkpoint]
    #[arg(long, value_name = "NAME")]
    pub reasoning_parser: Option<ReasoningParser>,
    /// vLLM needs this beside --tool-call-parser. Here it is always on
    #[arg(long, hide = true)]
    enable_auto_tool_choice: bool,
    /// While no prefill worker is alive: compute prompts on decode workers, or wait
    #[arg(long, default_value = "local", value_name = "POLICY", value_parser = values::without_prefill())]
    pub without_prefill: WithoutPrefill,
    /// The time to first token that the number of prefill workers should meet
    #[arg(long, default_value = "2s", value_name = "TIME", value_parser = values::duration(0.001))]
    pub ttft_target: Duration,
    /// The time between tokens that the number of decode workers should meet
    #[arg(long, default_value = "100ms", value_name = "TIME", value_parser = values::duration(0.001))]
    pub itl_target: Duration,
    /// How long load must stay low before fewer workers are asked for
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = values::duration(0.0))]
    pub scale_down_delay: Duration,
    /// Serve no page at /
    #[arg(long)]
    pub disable_status_page: bool,
}

impl ApiFlags {
    pub(crate) fn config(self, model: &ModelFlags, expected_prefill: usize, expected_decode: usize) -> Config {
        Config {
            served_model_name: self.served_model_name.unwrap_or_else(|| model.model.clone()),
            api_key: self.api_key,
            allowed_origins: self.allowed_origins,
            chat_template: self.chat_template,
            tool_call_parser: self.tool_call_parser,
            reasoning_parser: self.reasoning_parser,
            without_prefill: self.without_prefill,
            targets: Targets { ttft: self.ttft_target, itl: self.itl_target, scale_down_delay: self.scale_down_delay },
            disable_status_page: self.disable_status_page,
            expected_prefill,
            expected_decode,
        }
    }
}

/// vLLM takes its origins as a JSON list, so brackets and quotes around them are dropped.
fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim_matches([' ', '[', ']', '"']);
    if origin != "*" && !origin.contains("://") {
        return Err("an origin has a scheme, as in http://localhost:3000");
    }
    Ok(origin.to_owned())
}
