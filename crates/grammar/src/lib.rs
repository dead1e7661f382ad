//! Which tokens a JSON schema, a regular expression or a Lark grammar allows next.
//!
//! A [`Matcher`] depends only on its grammar and the output so far, so any worker can rebuild it. Added tokens, such
//! as `</think>`, never count as text: a Lark grammar asks for one by its id, as in `<[128799]>`.

mod compiled;
mod compiler;
mod limits;
mod masks;
mod matcher;
mod memory;
mod pattern;
mod schema;
#[cfg(test)]
mod tests;
mod trie;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use baton_checkpoint::{Checkpoint, VocabularyFile};
use baton_pages::Token;
use baton_protocol::Grammar;
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;

use crate::compiled::Compiled;
use crate::compiler::Compiler;
pub use crate::limits::check_size;
pub use crate::masks::{Masks, Next};
pub use crate::matcher::Matcher;
use crate::memory::{MEMORY_MAX, Memory};
pub use crate::schema::{SchemaError, prepare_schema, with_json_options};

/// Far longer than a router allows, so that a busy worker does not refuse a grammar that has been accepted.
const DEFAULT_COMPILE_TIME_MAX: Duration = Duration::from_secs(60);
/// The compiler's messages can quote all of a grammar.
const REASON_CHARS_MAX: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("structured output needs the model's vocabulary: {0}")]
    Vocabulary(String),
    #[error("the grammar cannot be used: {0}")]
    Invalid(String),
    #[error("the grammar takes more than {0:?} to compile; make it smaller or simpler")]
    TooSlow(Duration),
    /// No fault of this grammar's.
    #[error("other grammars are taking too much time or memory; try again shortly")]
    Busy,
    #[error("the grammar cannot go on: {0}")]
    Stuck(String),
}

/// Compiles grammars for one model.
pub struct Grammars {
    file: Option<VocabularyFile>,
    vocab_size: usize,
    factory: OnceLock<Result<Arc<ParserFactory>, Error>>,
    compiler: Compiler,
    memory: Memory,
    compile_time_max: Duration,
}

impl Grammars {
    /// Cheap: the vocabulary is read on first use.
    pub fn new(checkpoint: &Checkpoint, vocab_size: usize) -> Self {
        Self {
            file: checkpoint.vocabulary_file(),
            vocab_size,
            factory: OnceLock::new(),
            compiler: Compiler::default(),
            memory: Memory::new(MEMORY_MAX),
            compile_time_max: DEFAULT_COMPILE_TIME_MAX,
        }
    }

    pub fn compiling_within(self, compile_time_max: Duration) -> Self {
        Self { compile_time_max, ..self }
    }

    /// Compiles `grammar`, unless it was used lately, and replays `output`, so that a sequence can resume anywhere.
    /// `stop_tokens` are allowed exactly where the grammar may end. Blocks, with bounded time and memory.
    pub fn start(&self, grammar: &Grammar, stop_tokens: &[Token], output: &[Token]) -> Result<Matcher, Error> {
        let (Grammar::JsonSchema(text) | Grammar::Regex(text) | Grammar::Lark(text)) = grammar;
        check_size(text.len())?;
        // Reading the vocabulary is no grammar's fault, so it comes before the clock starts.
        let (factory, memory) = (self.factory()?, self.memory.clone());
        let compiled =
            self.compiler.get(grammar, self.compile_time_max, move |grammar| compile(&factory, grammar, &memory))?;
        let mut matcher = Matcher::new(compiled, self.vocab_size, stop_tokens)?;
        output.iter().try_for_each(|&token| matcher.accept(token))?;
        Ok(matcher)
    }

    fn factory(&self) -> Result<Arc<ParserFactory>, Error> {
        self.factory.get_or_init(|| trie::factory(self.file.as_ref(), self.vocab_size).map(Arc::new)).clone()
    }
}

fn compile(factory: &ParserFactory, grammar: &Grammar, memory: &Memory) -> Result<Compiled, Error> {
    let rule_bytes = limits::check(grammar).map_err(Error::Invalid)?;
    let grammar = match grammar {
        Grammar::JsonSchema(schema) => {
            TopLevelGrammar::from_json_schema(serde_json::from_str(schema).map_err(invalid)?)
        }
        Grammar::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
        Grammar::Lark(rules) => TopLevelGrammar::from_lark(rules.to_string()),
    };
    Ok(Compiled::new(factory.create_parser(grammar).map_err(invalid)?, rule_bytes, memory))
}

/// No state behind a lock here is left half changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for Grammars {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Grammars").field("file", &self.file).finish_non_exhaustive()
    }
}

/// A regular expression as a Lark grammar writes it.
pub fn regex_in_lark(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(pattern, ""))
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::Invalid(reason(cause))
}

/// The start of one of llguidance's messages, on one line and without the dump of its state.
fn reason(cause: impl fmt::Display) -> String {
    let message = format!("{cause:#}");
    // Some of its limits are assertions, which it catches itself.
    if message.starts_with("panic") {
        return "it is too complex".into();
    }
    let lines = message.lines().take_while(|line| !line.starts_with('<'));
    let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
    words.join(" ").chars().take(REASON_CHARS_MAX).collect()
}
