//! One sequence's place in its grammar.

use std::fmt;

use baton_pages::Token;

use crate::{Error, reason};

const DEAD_END: &str = "no token may come next";

#[derive(Clone)]
pub struct Matcher {
    parser: llguidance::Matcher,
    vocab_size: usize,
    stop_tokens: Vec<Token>,
    /// A stop token has been accepted.
    stopped: bool,
}

impl Matcher {
    pub(crate) fn new(mut parser: llguidance::Matcher, vocab_size: usize, stops: &[Token]) -> Result<Self, Error> {
        // This is where it notices a grammar that is complete from the start.
        parser.consume_tokens(&[]).map_err(stuck)?;
        let stop_tokens = stops.iter().copied().filter(|&token| (token as usize) < vocab_size).collect();
        Ok(Self { parser, vocab_size, stop_tokens, stopped: false })
    }

    /// The tokens that may come next: bit `t % 32` of word `t / 32`, over the model's vocabulary. Never empty.
    pub fn allowed(&mut self) -> Result<Vec<u32>, Error> {
        let mask = self.parser.compute_mask_or_eos().map_err(stuck)?;
        let end = self.vocab_size as Token;
        let mut words = mask.as_slice().to_vec();
        set(&mut words, end, false);
        for &token in &self.stop_tokens {
            set(&mut words, token, mask.is_allowed(end));
        }
        words.truncate(self.vocab_size.div_ceil(32));
        if words.iter().all(|&word| word == 0) {
            return Err(Error::Stuck(DEAD_END.into()));
        }
        Ok(words)
    }

    pub fn accept(&mut self, token: Token) -> Result<(), Error> {
        if self.stopped || token as usize >= self.vocab_size {
            return Err(refused());
        }
        if self.stop_tokens.contains(&token) {
            self.stopped = self.parser.is_accepting().map_err(stuck)?;
            return if self.stopped { Ok(()) } else { Err(refused()) };
        }
        // Not `consume_token`, whose error quotes the output.
        match self.parser.try_consume_tokens(&[token]).map_err(stuck)? {
            0 => Err(refused()),
            _ => Ok(()),
        }
    }

    /// The output is complete, and nothing more can follow.
    pub fn is_finished(&self) -> bool {
        self.stopped || (self.parser.is_stopped() && !self.parser.is_error())
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Matcher").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}

fn set(words: &mut [u32], token: Token, allowed: bool) {
    let (word, bit) = (&mut words[token as usize / 32], token % 32);
    *word = *word & !(1 << bit) | u32::from(allowed) << bit;
}

fn refused() -> Error {
    Error::Stuck("the output has a token that it does not allow".into())
}

fn stuck(cause: impl fmt::Display) -> Error {
    Error::Stuck(reason(cause).replace("NoExtensionBias", DEAD_END))
}
