//! The flags of the router's HTTP API.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_mesh::http::Tls;
use baton_router::{Config, EdgeConfig, Keys, ReasoningParser, Targets, ToolCallParser, WithoutPrefill};
use clap::Args;

use super::{ModelFlags, values};

/// Large bodies have a quarter of it, which must hold more than the largest.
const REQUEST_MEMORY_MIN: usize = 64 << 20;

#[derive(Args)]
#[command(next_help_heading = "API")]
pub(crate) struct ApiFlags {
    /// The address to serve on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to serve on
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The model's name in the API, and any others that it answers to [default: --model as typed]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub served_model_name: Vec<String>,
    /// Require this key on every route but /health, /ready and the status page. Repeat it for more tenants
    #[arg(long, value_name = "KEY", num_args = 1..)]
    pub api_key: Vec<String>,
    /// A file of lines `TENANT KEY`, which is read again when it changes. Unlike --api-key, it does not show in `ps`
    #[arg(long, value_name = "PATH")]
    pub api_key_file: Option<PathBuf>,
    /// Serve HTTPS with this certificate chain, in PEM. It is read again when it is renewed
    #[arg(long, value_name = "PATH")]
    pub ssl_certfile: Option<PathBuf>,
    /// Its private key, in PEM [default: in the same file]
    #[arg(long, value_name = "PATH", requires = "ssl_certfile")]
    ssl_keyfile: Option<PathBuf>,
    /// Log a line for every request, and not only for those that fail. No line holds a prompt or an answer
    #[arg(long, alias = "log-requests")]
    enable_log_requests: bool,
    /// The memory that all requests together may hold in the router: bodies, parsed values, grammars and answers
    /// [default: 512MiB, or half of the free memory if that is less]
    #[arg(long, value_name = "SIZE", value_parser = request_memory)]
    max_request_memory: Option<usize>,
    /// Let pages from these origins call the API, or from any with '*'
    #[arg(long, value_name = "ORIGIN[,ORIGIN]", value_delimiter = ',', value_parser = origin)]
    pub allowed_origins: Vec<String>,
    /// Fetch images by URL from these hosts, each with or without a port. Without any, images must come as data
    #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',', value_parser = host)]
    allowed_media_domains: Vec<String>,
    /// A Jinja file, or a template itself, in place of the checkpoint's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<String>,
    /// The format of calls, by its name in vLLM or SGLang, such as hermes, kimi_k2 or deepseek_v32 [default: from the checkpoint]
    #[arg(long, value_name = "NAME")]
    pub tool_call_parser: Option<ToolCallParser>,
    /// The format of reasoning, likewise, such as deepseek_r1, qwen3 or mistral, or none [default: from the checkpoint]
    #[arg(long, value_name = "NAME")]
    pub reasoning_parser: Option<ReasoningParser>,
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
    pub(crate) fn keys(&self) -> Result<Keys> {
        Ok(Keys::new(&lines(&self.api_key), self.api_key_file.as_deref())?)
    }

    pub(crate) fn tls(&self) -> Result<Option<Tls>> {
        let Some(cert_file) = &self.ssl_certfile else { return Ok(None) };
        Ok(Some(Tls::read(cert_file, self.ssl_keyfile.as_ref().unwrap_or(cert_file))?))
    }

    pub(crate) fn edge(&self, is_on_loopback: bool) -> Result<EdgeConfig> {
        Ok(EdgeConfig {
            keys: self.keys()?,
            allowed_origins: self.allowed_origins.clone(),
            is_on_loopback,
            max_request_memory: self.max_request_memory.unwrap_or_else(default_request_memory),
            log_requests: self.enable_log_requests,
        })
    }

    /// The names of each model in the API. The first is the one that answers carry.
    pub(crate) fn names(&self, models: &[ModelFlags]) -> Result<Vec<Vec<String>>> {
        let given = lines(&self.served_model_name);
        if given.is_empty() {
            return Ok(models.iter().map(|model| vec![model.model.clone()]).collect());
        }
        if models.len() == 1 {
            return Ok(vec![given]);
        }
        let distinct: HashSet<_> = given.iter().collect();
        ensure!(
            given.len() == models.len() && distinct.len() == models.len(),
            "give each --model a --served-model-name of its own, in the same order, or give none"
        );
        Ok(given.into_iter().map(|name| vec![name]).collect())
    }

    pub(crate) fn config(&self, edge: EdgeConfig, mut names: Vec<String>) -> Config {
        Config {
            served_model_name: names.remove(0),
            model_aliases: names,
            edge,
            chat_template: self.chat_template.clone(),
            tool_call_parser: self.tool_call_parser,
            reasoning_parser: self.reasoning_parser,
            allowed_media_domains: self.allowed_media_domains.clone(),
            without_prefill: self.without_prefill,
            targets: Targets { ttft: self.ttft_target, itl: self.itl_target, scale_down_delay: self.scale_down_delay },
            disable_status_page: self.disable_status_page,
            ..Config::default()
        }
    }
}

/// A variable holds several values as lines. A value that is all blank stays, as an empty one.
fn lines(values: &[String]) -> Vec<String> {
    values.iter().flat_map(|value| value.trim().split('\n')).map(String::from).collect()
}

fn default_request_memory() -> usize {
    let free = baton_engine::host_bytes_available().unwrap_or(usize::MAX);
    (free / 2).clamp(REQUEST_MEMORY_MIN, EdgeConfig::default().max_request_memory)
}

fn request_memory(text: &str) -> Result<usize, String> {
    let bytes = values::size(text)? as usize;
    if bytes < REQUEST_MEMORY_MIN {
        return Err("it must be at least 64MiB".into());
    }
    Ok(bytes)
}

fn host(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() || text.contains(['/', '*', '@']) {
        return Err("give a host's whole name and nothing else, as in images.example.com");
    }
    Ok(text.trim().to_owned())
}

/// vLLM takes its origins as a JSON list, so brackets and quotes around them are dropped.
fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim_matches([' ', '[', ']', '"']);
    if origin != "*" && !origin.contains("://") {
        return Err("an origin has a scheme, as in http://localhost:3000");
    }
    Ok(origin.to_owned())
}
