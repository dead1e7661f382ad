//! The flags of the router's HTTP API.

use std::path::PathBuf;
use std::time::Duration;

use baton_router::{Config, EdgeConfig, KeyError, Keys, ReasoningParser, Targets, ToolCallParser, WithoutPrefill};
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
    /// Require this key on every route but /health, /ready and the status page. Repeat it for more tenants
    #[arg(long, value_name = "KEY", num_args = 1..)]
    pub api_key: Vec<String>,
    /// A file of lines `TENANT KEY`, which is read again when it changes. Unlike --api-key, it does not show in `ps`
    #[arg(long, value_name = "PATH")]
    pub api_key_file: Option<PathBuf>,
    /// The memory that all requests together may hold in the router: bodies, parsed values, grammars and answers
    #[arg(long, default_value = "512MiB", value_name = "SIZE", value_parser = request_memory)]
    pub max_request_memory: usize,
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
    pub(crate) fn edge(&self, is_on_loopback: bool) -> Result<EdgeConfig, KeyError> {
        Ok(EdgeConfig {
            keys: Keys::new(&self.api_key, self.api_key_file.as_deref())?,
            allowed_origins: self.allowed_origins.clone(),
            is_on_loopback,
            max_request_memory: self.max_request_memory,
        })
    }

    pub(crate) fn config(
        self,
        edge: EdgeConfig,
        model: &ModelFlags,
        expected_prefill: usize,
        expected_decode: usize,
    ) -> Config {
        Config {
            served_model_name: self.served_model_name.unwrap_or_else(|| model.model.clone()),
            edge,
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

/// Bodies have a quarter of it, and the largest must fit.
fn request_memory(text: &str) -> Result<usize, String> {
    let bytes = values::size(text)?;
    if bytes < 64 << 20 {
        return Err("it must be at least 64MiB".into());
    }
    Ok(bytes as usize)
}

/// vLLM takes its origins as a JSON list, so brackets and quotes around them are dropped.
fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim_matches([' ', '[', ']', '"']);
    if origin != "*" && !origin.contains("://") {
        return Err("an origin has a scheme, as in http://localhost:3000");
    }
    Ok(origin.to_owned())
}
