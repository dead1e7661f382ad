//! From text to tokens and back.

mod chat;
#[cfg(test)]
mod chat_tests;
mod deepseek;
mod detokenize;
mod escape;
mod history;
mod kimi;
mod literal;
mod long;
mod probe;
mod python;
mod repair;
mod repr;
mod stop;
mod template;
#[cfg(test)]
mod tests;
mod tiktoken;
mod tokenizer;
mod vocabulary;

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use baton_checkpoint::SamplingDefaults;
use baton_grammar::Grammars;
use baton_models::{Pretrained, VisionConfig};
use baton_pages::Token;
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

pub(crate) use self::chat::Rendered;
pub(crate) use self::detokenize::Detokenizer;
use self::escape::ControlTokens;
pub(crate) use self::long::tokenizing_bytes;
pub(crate) use self::repr::spaced_json;
pub(crate) use self::stop::StopFilter;
pub(crate) use self::template::Template;
use self::template::Templates;
pub(crate) use self::vocabulary::Vocabulary;
use crate::parsers::{HARMONY_END_TOKENS, Parsers};
use crate::{Config, StartError};

/// Tokenizing takes time, so a text may have only this many bytes for each token of the model's context.
/// Prose and code have about four.
const TEXT_BYTES_PER_TOKEN: usize = 8;
/// What is allowed however short the context is.
const TEXT_BYTES_ALWAYS: usize = 512 << 10;
/// Meant to stop only contrived grammars, even on a busy host.
const COMPILE_TIME_MAX: Duration = Duration::from_secs(10);

/// All that the router knows of the checkpoint.
pub(crate) struct Model {
    /// The model's, which may be more than the tokenizer's.
    pub(crate) vocab_size: usize,
    pub(crate) max_model_len: usize,
    /// The values in an embedding, and whether the model needs tokens' ids beside those.
    pub(crate) hidden: usize,
    pub(crate) routes_by_token: bool,
    pub(crate) vision: Option<VisionConfig>,
    pub(crate) eos_tokens: Vec<Token>,
    pub(crate) defaults: SamplingDefaults,
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(crate) parsers: Parsers,
    pub(crate) grammars: Grammars,
    /// Those of `tokenizer_config.json`.
    pub(crate) settings: Map<String, Value>,
    tokenizer: Option<Tokenizer>,
    templates: Templates,
    control: Arc<ControlTokens>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TextError {
    #[error("the checkpoint has no tokenizer.json or tiktoken.model, so it takes only token ids, at /v1/completions")]
    NoTokenizer,
    #[error("the checkpoint has no chat template; use /v1/completions, or start Baton with --chat-template")]
    NoTemplate,
    #[error("the text has {bytes} bytes, and the tokenizer's limit is {limit}; split it")]
    TooLong { bytes: usize, limit: usize },
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error("the chat template refused the messages: {0}")]
    Template(String),
    #[error("the chat template leaves out the end of the last message, so the answer cannot continue it")]
    CannotContinue,
}

impl Model {
    pub(crate) fn load(checkpoint: &Pretrained, config: &Config) -> Result<Self, StartError> {
        let folder = checkpoint.folder();
        let vocab_size = checkpoint.config().vocab;
        let mut settings = read_object(&folder.join("special_tokens_map.json"))?;
        settings.extend(read_object(&folder.join("tokenizer_config.json"))?.into_iter().filter(|(_, v)| !v.is_null()));
        let model_type = checkpoint.model_type();
        let file = checkpoint.vocabulary_file();
        let mut tokenizer = file.map(|file| tokenizer::load(&file, &settings, model_type)).transpose()?;
        let vocabulary = tokenizer.as_ref().map(|tokenizer| Vocabulary::new(tokenizer, vocab_size)).unwrap_or_default();
        let mut templates = Templates::load(config.chat_template.as_deref(), folder, &settings, model_type)?;
        let with_tools = templates.tool_use.as_ref().or(templates.default.as_ref());
        let parsers = Parsers::new(with_tools, &vocabulary, config.tool_call_parser, config.reasoning_parser);
        let control = Arc::new(ControlTokens::new(&vocabulary, &templates.all(), &parsers));
        templates.escape_with(&control);
        if let Some(tokenizer) = &mut tokenizer {
            tokenizer::match_exactly(tokenizer, &control).map_err(|error| unusable(folder, error))?;
        }

        let mut eos_tokens = checkpoint.eos_tokens().to_vec();
        eos_tokens.extend(named_eos(&settings, tokenizer.as_ref()).filter(|&token| (token as usize) < vocab_size));
        // Kimi's and gpt-oss's checkpoints differ in which of their two end tokens they name.
        let mut unnamed = Vec::new();
        if vocabulary.added().any(|(text, _)| text == "<|im_middle|>") {
            unnamed.extend(["[EOS]", "<|im_end|>"]);
        }
        if parsers.syntax.is_harmony() {
            unnamed.extend(HARMONY_END_TOKENS);
        }
        eos_tokens.extend(vocabulary.added().filter(|(text, _)| unnamed.contains(text)).map(|(_, token)| token));
        eos_tokens.sort_unstable();
        eos_tokens.dedup();

        Ok(Self {
            vocab_size,
            max_model_len: checkpoint.max_model_len(),
            hidden: checkpoint.config().hidden,
            routes_by_token: checkpoint.config().routes_by_token(),
            vision: checkpoint.config().vision.clone(),
            eos_tokens,
            defaults: checkpoint.sampling_defaults(),
            parsers,
            control,
            grammars: Grammars::new(checkpoint, vocab_size).compiling_within(COMPILE_TIME_MAX),
            vocabulary: Arc::new(vocabulary),
            templates,
            settings,
            tokenizer,
        })
    }

    pub(crate) fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>, TextError> {
        self.check_length(text.len())?;
        let tokenizer = self.tokenizer()?;
        let (mut tokens, _) = long::encode_in_parts(text, 0, |part| tokenizer.encode_fast(part, false))?;
        if add_special_tokens {
            long::add_special_tokens(tokenizer, &mut tokens)?;
        }
        Ok(tokens)
    }

    pub(crate) fn decode(&self, tokens: &[Token]) -> Result<String, TextError> {
        self.check_length(tokens.iter().map(|&token| self.vocabulary.bytes(token).map_or(1, <[u8]>::len)).sum())?;
        self.tokenizer()?.decode(tokens, false).map_err(|error| TextError::Tokenizer(error.to_string()))
    }

    /// The token as the tokenizer's own files spell it.
    pub(crate) fn token_name(&self, token: Token) -> Option<String> {
        self.tokenizer.as_ref()?.id_to_token(token)
    }

    pub(crate) fn template(&self, with_tools: bool) -> Result<&Template, TextError> {
        self.tokenizer()?;
        let special = self.templates.tool_use.as_ref().filter(|_| with_tools);
        special.or(self.templates.default.as_ref()).ok_or(TextError::NoTemplate)
    }

    pub(crate) fn text_bytes_max(&self) -> usize {
        self.max_model_len.saturating_mul(TEXT_BYTES_PER_TOKEN).max(TEXT_BYTES_ALWAYS)
    }

    fn check_length(&self, bytes: usize) -> Result<(), TextError> {
        let limit = self.text_bytes_max();
        if bytes > limit { Err(TextError::TooLong { bytes, limit }) } else { Ok(()) }
    }

    fn tokenizer(&self) -> Result<&Tokenizer, TextError> {
        self.tokenizer.as_ref().ok_or(TextError::NoTokenizer)
    }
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
    match baton_checkpoint::read_object(path) {
        Ok(object) => Ok(object.unwrap_or_default()),
        Err(baton_checkpoint::Error::Invalid { problem, .. }) => Err(unusable(path, problem)),
        Err(error) => Err(unusable(path, error)),
    }
}

fn unusable(path: &Path, cause: impl Display) -> StartError {
    StartError { path: path.to_owned(), cause: cause.to_string() }
}
