//! `baton chat`.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Args;
use serde_json::{Value, json};

use super::{Client, ClientFlags, printable};

#[derive(Args)]
pub(crate) struct ChatFlags {
    /// What to say. Without it, each line of input is a turn of one conversation
    text: Vec<String>,
    /// Which of the router's models to ask [default: its first]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// A picture to go with the first turn. Repeat it for more
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The longest answer [default: whatever fits]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    #[command(flatten)]
    client: ClientFlags,
}

pub(crate) fn chat(flags: ChatFlags) -> Result<()> {
    let ChatFlags { text, image, model_name, system, max_tokens, temperature, client } = flags;
    let mut images = image.iter().map(|path| image_part(path)).collect::<Result<Vec<_>>>()?;
    let client = client.client()?;
    let mut messages = Vec::from_iter(system.map(|system| json!({"role": "system", "content": system})));
    let mut turn = |text: &str| -> Result<()> {
        let parts = [&images[..], &[json!({"type": "text", "text": text})]].concat();
        let content = if images.is_empty() { json!(text) } else { json!(parts) };
        let asked = [&messages[..], &[json!({"role": "user", "content": content})]].concat();
        let request = json!({
            "model": model_name, "messages": asked, "stream": true, "max_tokens": max_tokens, "temperature": temperature,
        });
        let answer = stream(&client, &request)?;
        images.clear();
        messages = [asked, vec![json!({"role": "assistant", "content": answer})]].concat();
        Ok(())
    };
    if !text.is_empty() {
        return turn(&text.join(" "));
    }

    client.get("/health")?;
    let interactive = io::stdin().is_terminal();
    let mut lines = io::stdin().lines();
    loop {
        if interactive {
            write!(io::stderr(), "> ")?;
        }
        let Some(line) = lines.next().transpose()? else { return Ok(()) };
        if !line.trim().is_empty() {
            match turn(&line) {
                // The conversation so far is kept, so the person can try again.
                Err(error) if interactive => writeln!(io::stderr(), "error: {error:#}")?,
                result => result?,
            }
        }
    }
}

/// The router tells the format from the bytes.
fn image_part(path: &Path) -> Result<Value> {
    let file = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(json!({"type": "image_url", "image_url": {"url": format!("data:;base64,{}", STANDARD.encode(file))}}))
}

/// Prints an answer as it comes, and returns it.
fn stream(client: &Client, request: &Value) -> Result<String> {
    let (mut answer, mut out) = (String::new(), io::stdout());
    for line in BufReader::new(client.post("/v1/chat/completions", request)?).lines() {
        let line = line.context("the answer was cut off")?;
        let Some(data) = line.strip_prefix("data:").map(str::trim) else { continue };
        if data == "[DONE]" {
            writeln!(out)?;
            return Ok(answer);
        }
        let event: Value = serde_json::from_str(data).context("the router sent an event that is not JSON")?;
        if let Some(message) = event["error"]["message"].as_str() {
            writeln!(out)?;
            bail!(printable(message));
        }
        let text = event["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
        answer.push_str(text);
        out.write_all(printable(text).as_bytes()).and_then(|()| out.flush())?;
    }
    bail!("the answer was cut off")
}
