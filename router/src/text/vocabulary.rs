//! The bytes that each token stands for. With these, making text takes constant time a token and never looks back.

use std::collections::{BTreeMap, HashSet};

use baton_pages::Token;
use tokenizers::{DecoderWrapper, Tokenizer};

/// Empty for a checkpoint without a tokenizer.
#[derive(Default)]
pub(crate) struct Vocabulary {
    pieces: Vec<Option<Box<[u8]>>>,
    special: HashSet<Token>,
    added: BTreeMap<Token, String>,
    longest: usize,
}

impl Vocabulary {
    pub(super) fn new(tokenizer: &Tokenizer, size: usize) -> Self {
        let decoder = tokenizer.get_decoder();
        let byte_level = decoder.is_some_and(|d| uses(d, |step| matches!(step, DecoderWrapper::ByteLevel(_))));
        let byte_fallback = decoder.is_some_and(|d| uses(d, |step| matches!(step, DecoderWrapper::ByteFallback(_))));
        let piece = |token| {
            let name = tokenizer.id_to_token(token)?;
            let bytes = if byte_level {
                name.chars().map(byte_of).collect::<Option<_>>()
            } else if let Some(byte) = fallback_byte(&name).filter(|_| byte_fallback) {
                Some(vec![byte])
            } else {
                text_in_context(tokenizer, token).map(String::into_bytes)
            };
            Some(bytes.unwrap_or_else(|| name.into_bytes()).into_boxed_slice())
        };
        let pieces: Vec<_> = (0..size as Token).map(piece).collect();
        let added = tokenizer.get_added_tokens_decoder();
        Self {
            longest: pieces.iter().flatten().map(|piece| piece.len()).max().unwrap_or(0),
            special: added.iter().filter_map(|(&token, added)| added.special.then_some(token)).collect(),
            added: added
                .into_iter()
                .filter(|&(token, _)| (token as usize) < size)
                .map(|(t, added)| (t, added.content))
                .collect(),
            pieces,
        }
    }

    /// `None` for an id that the model has and the tokenizer lacks.
    pub(crate) fn bytes(&self, token: Token) -> Option<&[u8]> {
        self.pieces.get(token as usize)?.as_deref()
    }

    /// The tokens that were added to the trained ones, special or not, with their text.
    pub(crate) fn added(&self) -> impl Iterator<Item = (&str, Token)> {
        self.added.iter().map(|(token, text)| (text.as_str(), *token))
    }

    pub(crate) fn added_text(&self, token: Token) -> Option<&str> {
        self.added.get(&token).map(String::as_str)
    }

    pub(super) fn is_special(&self, token: Token) -> bool {
        self.special.contains(&token)
    }

    /// A bound on the tokens in `text` that costs nothing to work out.
    pub(crate) fn fewest_tokens(&self, text: &str) -> usize {
        text.len().checked_div(self.longest).unwrap_or(0)
    }
}

fn uses(decoder: &DecoderWrapper, is_step: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(|step| uses(step, is_step)),
        step => is_step(step),
    }
}

/// Byte-level vocabularies write a printable byte as itself, and number the other 68 from U+0100 up.
pub(super) fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

/// SentencePiece writes a raw byte as `<0xE4>`.
fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Decoders drop the space before a text's first word, so this decodes the token after itself.
fn text_in_context(tokenizer: &Tokenizer, token: Token) -> Option<String> {
    let once = tokenizer.decode(&[token], false).ok()?;
    let twice = tokenizer.decode(&[token, token], false).ok()?;
    twice.strip_prefix(&once).map(str::to_owned)
}
