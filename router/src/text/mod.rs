//! From text to tokens and back.

mod detokenize;
mod python;
mod stop;
mod template;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use baton_checkpoint::{Checkpoint, SamplingDefaults};
use baton_pages::Token;
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

pub(crate) use self::detokenize::Detokenizer;
pub(crate) use self::stop::StopFilter;
pub(crate) use self::template::Template;
pub(crate) use self::vocabulary::Vocabulary;
use crate::StartError;

/// All that the router knows of the checkpoint.
pub(crate) struct Model {
    /// The model's, which may be more than the tokenizer's.
    pub(crate) vocab_size: usize,
    pub(crate) max_model_len: usize,
    pub(crate) eos_tokens: Vec<Token>,
    pub(crate) defaults: SamplingDefaults,
    pub(crate) vocabulary: Arc<Vocabulary>,
    tokenizer: Option<Tokenizer>,
    template: Option<Template>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TextError {
    #[error("the checkpoint has no tokenizer.json, so it takes only token ids, at /v1/completions")]
    NoTokenizer,
    #[error("the checkpoint has no chat template; use /v1/completions, or add a chat_template.jinja to it")]
    NoTemplate,
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("the chat template refused the messages: {0}")]
    Template(String),
}

impl Model {
    pub(crate) fn load(checkpoint: &Checkpoint) -> Result<Self, StartError> {
        let folder = checkpoint.folder();
        let vocab_size = checkpoint.geometry().vocab;
        let tokenizer = load_tokenizer(&folder.join("tokenizer.json"))?;
        let mut settings = read_object(&folder.join("special_tokens_map.json"))?;
        settings.extend(read_object(&folder.join("tokenizer_config.json"))?.into_iter().filter(|(_, v)| !v.is_null()));

        let mut eos_tokens = checkpoint.eos_tokens().to_vec();
        let named = named_eos(&settings, tokenizer.as_ref());
        eos_tokens.extend(named.filter(|&token| (token as usize) < vocab_size && !eos_tokens.contains(&token)));

        Ok(Self {
            vocab_size,
            max_model_len: checkpoint.max_model_len(),
            eos_tokens,
            defaults: checkpoint.sampling_defaults(),
            vocabulary: Arc::new(tokenizer.as_ref().map(|t| Vocabulary::new(t, vocab_size)).unwrap_or_default()),
            template: Template::load(folder, &settings, checkpoint.model_type())?,
            tokenizer,
        })
    }

    pub(crate) fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>, TextError> {
        let encoding = self.tokenizer()?.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(|error| TextError::Tokenizer(error.to_string()))?.get_ids().to_vec())
    }

    pub(crate) fn decode(&self, tokens: &[Token]) -> Result<String, TextError> {
        self.tokenizer()?.decode(tokens, false).map_err(|error| TextError::Tokenizer(error.to_string()))
    }

    /// The token as the tokenizer's own files spell it.
    pub(crate) fn token_name(&self, token: Token) -> Option<String> {
        self.tokenizer.as_ref()?.id_to_token(token)
    }

    pub(crate) fn template(&self) -> Result<&Template, TextError> {
        self.tokenizer()?;
        self.template.as_ref().ok_or(TextError::NoTemplate)
    }

    fn tokenizer(&self) -> Result<&Tokenizer, TextError> {
        self.tokenizer.as_ref().ok_or(TextError::NoTokenizer)
    }
}

fn load_tokenizer(path: &Path) -> Result<Option<Tokenizer>, StartError> {
    let Some(json) = read(path)? else { return Ok(None) };
    let mut tokenizer = Tokenizer::from_bytes(json).map_err(|error| unusable(path, error))?;
    // These are left over from training, and would silently change prompts.
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| unusable(path, error))?;
    Ok(Some(tokenizer))
}

fn named_eos(settings: &Map<String, Value>, tokenizer: Option<&Tokenizer>) -> Option<Token> {
    let name = token_name(settings.get("eos_token")?)?;
    if let Some(tokenizer) = tokenizer {
        return tokenizer.token_to_id(name);
    }
    let added = settings.get("added_tokens_decoder")?.as_object()?;
    added.iter().find(|(_, token)| token_name(token) == Some(name))?.0.parse().ok()
}

/// The tokenizer's settings give a special token as its text, or as an object that holds it.
fn token_name(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// A file's text without its byte-order mark, or `None` if there is no such file.
fn read(path: &Path) -> Result<Option<String>, StartError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(path, error)),
    }
}

fn read_object(path: &Path) -> Result<Map<String, Value>, StartError> {
    read(path)?.map_or(Ok(Map::new()), |json| serde_json::from_str(&json).map_err(|error| unusable(path, error)))
}

fn unusable(path: &Path, cause: impl Display) -> StartError {
    StartError { path: path.to_owned(), cause: cause.to_string() }
}
