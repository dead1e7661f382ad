//! One sequence's place in its grammar.
//!
//! Running into one of llguidance's limits is no error here. The sequence starts again on a new lexer, and if that is
//! not enough, it is offered only tokens of one byte, which take little work to check and can spell any text.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use baton_pages::Token;
use llguidance::TokenParser;
use llguidance::toktrie::{SimpleVob, TokTrie};

use crate::compiled::{Compiled, Lexer};
use crate::memory::Charge;
use crate::{Error, reason};

/// The parser keeps its items for as long as the sequence lasts.
const ITEM_BYTES: usize = 8;

/// Its methods may wait for another matcher of the same grammar, so a step loop uses [`crate::Masks`] instead.
#[derive(Clone)]
pub struct Matcher {
    pub(crate) compiled: Arc<Compiled>,
    lexer: Arc<Lexer>,
    parser: TokenParser,
    output: Vec<Token>,
    vocab_size: usize,
    stop_tokens: Vec<Token>,
    /// A stop token has been accepted.
    stopped: bool,
    charge: Charge,
}

impl Matcher {
    pub(crate) fn new(compiled: Arc<Compiled>, vocab_size: usize, stops: &[Token]) -> Result<Self, Error> {
        let stop_tokens = stops.iter().copied().filter(|&token| (token as usize) < vocab_size).collect();
        let (lexer, charge) = (compiled.lexer(), compiled.memory.charge(0));
        let (parser, output) = (lexer.start(), Vec::new());
        let mut matcher = Self { compiled, lexer, parser, output, vocab_size, stop_tokens, stopped: false, charge };
        // This is where it notices a grammar that is complete from the start.
        matcher.retrying(|this| this.parser.check_stop().map_err(stuck))?;
        Ok(matcher)
    }

    /// The tokens that may come next: bit `t % 32` of word `t / 32`, over the model's vocabulary. Never empty.
    pub fn allowed(&mut self) -> Result<Vec<u32>, Error> {
        let mask = match self.retrying(Self::mask) {
            Ok(mask) => mask,
            Err(_) => {
                self.compiled.spells_out.store(true, Ordering::Relaxed);
                self.start_again()?;
                self.retrying(Self::mask)?
            }
        };
        let end = self.vocab_size as Token;
        let mut words = mask.as_slice().to_vec();
        set(&mut words, end, false);
        for &token in &self.stop_tokens {
            set(&mut words, token, mask.is_allowed(end));
        }
        words.truncate(self.vocab_size.div_ceil(32));
        if words.iter().all(|&word| word == 0) {
            return Err(Error::Stuck("no token may come next".into()));
        }
        Ok(words)
    }

    pub fn accept(&mut self, token: Token) -> Result<(), Error> {
        let is_allowed = if self.stopped || token as usize >= self.vocab_size {
            false
        } else if self.stop_tokens.contains(&token) {
            self.stopped = self.retrying(|this| Ok(this.parser.is_accepting()))?;
            self.stopped
        } else {
            let items = self.parser.parser_stats().all_items;
            let is_allowed = self.retrying(|this| advance(&mut this.parser, token))?;
            self.output.extend(is_allowed.then_some(token));
            let items = self.parser.parser_stats().all_items.saturating_sub(items);
            self.charge.grow_to(self.charge.bytes() + items * ITEM_BYTES);
            is_allowed
        };
        if !is_allowed {
            return Err(Error::Stuck("the output has a token that it does not allow".into()));
        }
        Ok(())
    }

    /// The output is complete, and nothing more can follow.
    pub fn is_finished(&self) -> bool {
        self.stopped || (self.parser.stopped() && self.parser.stop_reason().is_ok())
    }

    /// It is empty at a dead end.
    fn mask(&mut self) -> Result<SimpleVob, Error> {
        let trie = self.parser.token_env.tok_trie();
        if self.is_finished() {
            return Ok(trie.eos_token_set());
        }
        let (none, spells_out) = (trie.alloc_token_set(), self.compiled.spells_out.load(Ordering::Relaxed));
        self.lexer.learning(&mut self.parser, &self.compiled.memory, |parser| {
            if spells_out {
                return short_tokens(parser);
            }
            match parser.compute_mask() {
                Err(_) if parser.parser.get_error().is_none() => Ok(none),
                mask => mask.map_err(stuck),
            }
        })
    }

    /// Does `work` on the grammar's shared lexer, and if that fails, on a new one.
    fn retrying<T>(&mut self, work: impl Fn(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let on_shared = self.checked(|this| {
            if this.lexer.is_retired() {
                this.replay(this.compiled.lexer())?;
            }
            work(this)
        });
        if on_shared.is_ok() {
            return on_shared;
        }
        self.start_again()?;
        self.checked(work)
    }

    fn start_again(&mut self) -> Result<(), Error> {
        self.checked(|this| this.replay(this.compiled.new_lexer()))?;
        self.compiled.share(&self.lexer);
        Ok(())
    }

    fn replay(&mut self, lexer: Arc<Lexer>) -> Result<(), Error> {
        (self.parser, self.lexer) = (lexer.start(), lexer);
        for &token in &self.output {
            self.parser.consume_token(token).map_err(stuck)?;
        }
        self.parser.check_stop().map(drop).map_err(stuck)
    }

    /// A lexer that has gone over a limit just matches nothing, and some of the limits are assertions.
    fn checked<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let work = AssertUnwindSafe(|| {
            let outcome = work(self);
            Ok(self.parser.parser.get_error().map_or(outcome, |error| Err(stuck(error.message()))))
        });
        let outcome = llguidance::panic_utils::catch_unwind(work).unwrap_or_else(|panic| Err(stuck(panic)));
        if outcome.is_err() {
            self.lexer.retire();
        }
        outcome
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Matcher").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}

/// Says whether the token is allowed. Checking first keeps the output out of error messages.
fn advance(parser: &mut TokenParser, token: Token) -> Result<bool, Error> {
    if !parser.validate_token(token).map_err(stuck)? {
        return Ok(false);
    }
    parser.consume_token(token).and_then(|_| parser.check_stop()).map_err(stuck)?;
    Ok(true)
}

/// The allowed tokens that are special or have one byte. Longer ones are tried only if there is none.
fn short_tokens(parser: &mut TokenParser) -> Result<SimpleVob, Error> {
    let environment = Arc::clone(&parser.token_env);
    let trie = environment.tok_trie();
    let is_short = |&token: &Token| matches!(trie.token(token), [_] | [TokTrie::SPECIAL_TOKEN_MARKER, ..]);
    let (short, long): (Vec<_>, Vec<_>) = (0..trie.eos_token()).partition(is_short);
    let mut mask = trie.alloc_token_set();
    mask.set(trie.eos_token() as usize, parser.is_accepting());
    for token in short {
        // The marker alone is how the trie spells the start of a special token.
        let is_marker = trie.token(token) == [TokTrie::SPECIAL_TOKEN_MARKER];
        mask.set(token as usize, !is_marker && parser.validate_token(token).map_err(stuck)?);
    }
    if mask.is_zero()
        && let Some(token) = long.into_iter().find(|&token| parser.validate_token(token).unwrap_or(false))
    {
        mask.allow_token(token);
    }
    Ok(mask)
}

fn set(words: &mut [u32], token: Token, allowed: bool) {
    let (word, bit) = (&mut words[token as usize / 32], token % 32);
    *word = *word & !(1 << bit) | u32::from(allowed) << bit;
}

fn stuck(cause: impl fmt::Display) -> Error {
    Error::Stuck(reason(cause))
}
