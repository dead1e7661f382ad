//! The server under test, and the HTTP that reaches it.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response, Url};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::answer::{Failure, Reader};
use super::workload::Request;

/// Of an error, or of the list of models.
const REPLY_BYTES_MAX: usize = 4 << 20;
/// For connecting, and for the list of models.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
/// Common servers close a connection that has been idle for 5 s, and a request that crossed that would fail.
const IDLE_MAX: Duration = Duration::from_secs(2);
/// With a space before it, each is one token in the common vocabularies.
const WORDS: [&str; 32] = [
    "time", "year", "day", "way", "man", "world", "life", "hand", "part", "child", "eye", "place", "work", "week",
    "case", "point", "home", "water", "room", "area", "money", "story", "fact", "month", "book", "word", "side",
    "kind", "head", "house", "game", "line",
];

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub(super) struct TargetFlags {
    /// The server, with http or https [default: from --host and --port]
    #[arg(long, visible_alias = "base-url")]
    url: Option<String>,
    /// The server's host, for plain HTTP
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Its port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Completions, or chat completions [default: openai, unless --endpoint is a chat's]
    #[arg(long, value_name = "API")]
    backend: Option<Backend>,
    /// Its path [default: /v1/completions or /v1/chat/completions]
    #[arg(long, value_name = "PATH")]
    endpoint: Option<String>,
    /// The server's API key, if it has one
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The same, and it wins if both are given
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Send a completion's prompt as words, about one for each token, in place of ids. A chat's always is
    #[arg(long)]
    text_prompts: bool,
    /// 0 always takes the likeliest token [default: the server's]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// vLLM needs this. Here it is always sent, unless --extra-body removes it
    #[arg(long, hide = true)]
    ignore_eos: bool,
    /// Fields to add to each request. A null removes one
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    extra_body: Option<Map<String, Value>>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Backend {
    #[value(alias = "vllm")]
    Openai,
    OpenaiChat,
}

pub(super) struct Target {
    pub(super) model: String,
    client: Client,
    url: Url,
    is_chat: bool,
    flags: TargetFlags,
    /// For each token.
    token_timeout: Duration,
}

impl Target {
    /// Asks the server for its model, if the flags name none.
    pub(super) async fn new(flags: TargetFlags, token_timeout: Duration) -> Result<Self> {
        let names_chat = flags.endpoint.as_ref().is_some_and(|path| path.contains("chat/completions"));
        let is_chat = flags.backend.map_or(names_chat, |backend| backend == Backend::OpenaiChat);
        let path =
            flags.endpoint.as_deref().unwrap_or(if is_chat { "/v1/chat/completions" } else { "/v1/completions" });
        let (url, models) = (flags.url(path)?, flags.url("/v1/models")?);

        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        if let Some(key) = &flags.api_key {
            let bearer = format!("Bearer {key}").parse().context("--api-key has a character that no header may")?;
            headers.insert(AUTHORIZATION, bearer);
        }
        let client = baton_http::builder(url.as_str()).default_headers(headers).no_proxy().redirect(Policy::none());
        let client = client.connect_timeout(SETUP_TIMEOUT).pool_idle_timeout(IDLE_MAX).build();
        let client = client.context("cannot load this system's root certificates")?;
        let mut target = Self { model: String::new(), client, url, is_chat, flags, token_timeout };
        target.model = match target.flags.served_model_name.as_ref().or(target.flags.model.as_ref()) {
            Some(name) => name.clone(),
            None => target.first_model(&models).await.map_err(|Failure { cause, message }| {
                anyhow!(
                    "no model is listed at {models} ({cause}: {message}); check --url and --api-key, or set --model"
                )
            })?,
        };
        Ok(target)
    }

    async fn first_model(&self, models: &Url) -> Result<String, Failure> {
        let list = async { whole(call(self.client.get(models.clone())).await?).await };
        let list = timeout(SETUP_TIMEOUT, list).await.map_err(|_| silence(SETUP_TIMEOUT))??;
        let json: Value = serde_json::from_slice(&list).unwrap_or_default();
        json["data"][0]["id"].as_str().map(Into::into).ok_or_else(|| Failure::told("it answered", &list))
    }

    pub(super) fn body(&self, Request { prompt, max_tokens }: &Request) -> String {
        let text = || prompt.iter().map(|&token| WORDS[token as usize % WORDS.len()]).collect::<Vec<_>>().join(" ");
        let mut body = json!({
            "model": self.model, "max_tokens": max_tokens, "temperature": self.flags.temperature, "ignore_eos": true,
            "stream": true, "stream_options": {"include_usage": true},
        });
        match (self.is_chat, self.flags.text_prompts) {
            (true, _) => body["messages"] = json!([{"role": "user", "content": text()}]),
            (false, true) => body["prompt"] = text().into(),
            (false, false) => body["prompt"] = prompt[..].into(),
        }
        if let Some(fields) = body.as_object_mut() {
            fields.extend(self.flags.extra_body.clone().unwrap_or_default());
            fields.retain(|_, value| !value.is_null());
        }
        body.to_string()
    }

    /// Sends a request and gives its response to `reader`, with times since `epoch`. Tells `on_tokens` as they come.
    pub(super) async fn stream(
        &self,
        body: String,
        reader: &mut Reader,
        epoch: Instant,
        mut on_tokens: impl FnMut(usize),
    ) -> Result<(), Failure> {
        let limit = self.token_timeout;
        let mut deadline = Instant::now() + limit;
        let response = timeout_at(deadline, call(self.client.post(self.url.clone()).body(body)));
        let mut response = response.await.map_err(|_| silence(limit))??;
        loop {
            let chunk = timeout_at(deadline, response.chunk()).await.map_err(|_| silence(limit))?;
            let Some(bytes) = chunk.map_err(|error| failure("cut off", &error))? else { return Ok(()) };
            let now = Instant::now();
            if let chunks @ 1.. = reader.read((now - epoch).as_secs_f64(), &bytes)? {
                on_tokens(chunks);
                deadline = now + limit;
            }
        }
    }
}

impl TargetFlags {
    /// Takes the URL as OpenAI's clients do too, with `/v1`, and without a scheme.
    fn url(&self, path: &str) -> Result<Url> {
        let host = self.host.trim_matches(['[', ']']);
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let url = self.url.clone().unwrap_or(format!("{host}:{}", self.port));
        let scheme = if url.contains("://") { "" } else { "http://" };
        let (base, path) = (url.trim_end_matches('/'), path.trim_start_matches('/'));
        let base = base.strip_suffix("/v1").filter(|_| path.starts_with("v1/")).unwrap_or(base);
        let text = format!("{scheme}{base}/{path}");
        let url: Url = text.parse().with_context(|| format!("{text:?} is not a URL"))?;
        ensure!(matches!(url.scheme(), "http" | "https"), "--url must begin with http:// or https://");
        Ok(url)
    }
}

async fn call(request: RequestBuilder) -> Result<Response, Failure> {
    let response = request.send().await;
    let response =
        response.map_err(|error| failure(if error.is_connect() { "no connection" } else { "cut off" }, &error))?;
    let status = response.status();
    if !status.is_success() {
        return Err(Failure::told(format!("HTTP {}", status.as_u16()), &whole(response).await.unwrap_or_default()));
    }
    Ok(response)
}

async fn whole(mut response: Response) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| failure("cut off", &error))? {
        bytes.extend(chunk);
        if bytes.len() > REPLY_BYTES_MAX {
            return Err(Failure::new("cut off", "the reply is too long"));
        }
    }
    Ok(bytes)
}

/// The innermost error is the one that says what happened.
fn failure(cause: &str, error: &dyn Error) -> Failure {
    error.source().map_or_else(|| Failure::new(cause, &error.to_string()), |source| failure(cause, source))
}

fn silence(limit: Duration) -> Failure {
    Failure::new("timeout", &format!("nothing came for {limit:?}"))
}
