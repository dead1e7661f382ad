//! Tokenizes a long text part by part, since the tokenizer takes up to 400 bytes of memory for each byte that it is given.

use std::sync::{Mutex, PoisonError};

use baton_pages::Token;
use tokenizers::{Encoding, Tokenizer};

use super::TextError;

/// A part ends at the first place after this many bytes where the text can be cut.
const PART_BYTES: usize = 32 << 10;
/// A cut is tried on this much text to either side, which is more than any token spans.
const WINDOW_BYTES: usize = 512;
/// The ends of words that are tried before the part is left to grow.
const TRIES: usize = 8;
/// A request's charge covers a part up to this size. Longer ones are tokenized one at a time, up to the second.
const CHARGED_BYTES: usize = 128 << 10;
const PART_BYTES_MAX: usize = 1 << 20;

static LONG_PART: Mutex<()> = Mutex::new(());

/// The memory that tokenizing a text takes: for its longest part, and for the copies and the ids of the whole.
pub(crate) fn tokenizing_bytes(text_bytes: usize) -> usize {
    400 * text_bytes.min(CHARGED_BYTES) + 8 * text_bytes
}

/// The tokens of `text`, and how many of them lie within its first `leading_bytes`. `encode` adds no special tokens.
pub(super) fn encode_in_parts(
    text: &str,
    leading_bytes: usize,
    encode: impl Fn(&str) -> tokenizers::Result<Encoding>,
) -> Result<(Vec<Token>, usize), TextError> {
    let (mut tokens, mut leading, mut start) = (Vec::new(), 0, 0);
    while start < text.len() {
        let mut targets = (start + PART_BYTES..text.len()).step_by(PART_BYTES);
        let end = targets.find_map(|target| cut_after(text, target, &encode)).unwrap_or(text.len());
        let bytes = end - start;
        if bytes > PART_BYTES_MAX {
            let cause = format!("it has {bytes} bytes in a row that cannot be cut between words; the limit is 1 MiB");
            return Err(TextError::Tokenizer(cause));
        }
        let _alone = (bytes > CHARGED_BYTES).then(|| LONG_PART.lock().unwrap_or_else(PoisonError::into_inner));
        let encoding = encode(&text[start..end]).map_err(|error| TextError::Tokenizer(error.to_string()))?;
        if leading == tokens.len() {
            leading += encoding.get_offsets().iter().take_while(|(_, end)| start + end <= leading_bytes).count();
        }
        tokens.extend(encoding.get_ids());
        start = end;
    }
    Ok((tokens, leading))
}

/// The end of a word, soon after `target`, where the two sides tokenize apart just as they do together.
fn cut_after(text: &str, target: usize, encode: impl Fn(&str) -> tokenizers::Result<Encoding>) -> Option<usize> {
    let around = |from: usize, to: usize| &text[text.floor_char_boundary(from)..text.floor_char_boundary(to)];
    let is_clean = |&cut: &usize| {
        let (from, to) = (cut - WINDOW_BYTES, cut + WINDOW_BYTES);
        match [around(from, cut), around(cut, to), around(from, to)].map(&encode) {
            [Ok(left), Ok(right), Ok(both)] => [left.get_ids(), right.get_ids()].concat() == both.get_ids(),
            _ => false,
        }
    };
    let (start, ahead) = (text.floor_char_boundary(target), around(target, target + PART_BYTES));
    let neighbours = ahead.chars().zip(ahead.char_indices().skip(1));
    let ends = neighbours.filter(|&(before, (_, after))| before.is_alphanumeric() && !after.is_alphanumeric());
    ends.map(|(_, (at, _))| start + at).take(TRIES).find(is_clean)
}

/// Adds what the tokenizer puts around a text, such as a BOS token.
pub(super) fn add_special_tokens(tokenizer: &Tokenizer, tokens: &mut Vec<Token>) -> Result<(), TextError> {
    let stand_in = Encoding::from_tokens(vec![tokenizers::Token::new(Token::MAX, "x".into(), (0, 1))], 0);
    let framed =
        tokenizer.post_process(stand_in, None, true).map_err(|error| TextError::Tokenizer(error.to_string()))?;
    let mut sides = framed.get_ids().splitn(2, |&token| token == Token::MAX);
    tokens.splice(..0, sides.next().unwrap_or_default().iter().copied());
    tokens.extend(sides.next().unwrap_or_default());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::text::tests::references;

    fn tokenizer() -> Tokenizer {
        Tokenizer::from_file(references().join("llama/tokenizer.json")).unwrap()
    }

    #[test]
    fn a_long_text_gets_the_same_tokens_from_short_parts() {
        let (tokenizer, longest) = (tokenizer(), Cell::new(0));
        let text = "It's 2026:\n\n    the  café, 你好，世界。<|end|>the end\t".repeat(2000);
        let leading_bytes = PART_BYTES + 5000;
        let encode = |part: &str| {
            longest.set(longest.get().max(part.len()));
            tokenizer.encode(part, false)
        };
        let (mut tokens, leading) = encode_in_parts(&text, leading_bytes, encode).unwrap();
        assert!(text.len() > 2 * PART_BYTES && longest.get() < PART_BYTES + WINDOW_BYTES);

        let whole = tokenizer.encode(&*text, true).unwrap();
        let specials = whole.get_special_tokens_mask().iter().sum::<u32>() as usize;
        assert_eq!(leading, whole.get_offsets().iter().filter(|(_, end)| *end <= leading_bytes).count() - specials);
        add_special_tokens(&tokenizer, &mut tokens).unwrap();
        assert!(tokens == whole.get_ids());
    }

    #[test]
    fn a_word_of_megabytes_is_refused_before_it_is_tokenized() {
        let refusal = encode_in_parts(&"a".repeat(PART_BYTES_MAX + 1), 0, |_| panic!("tokenized")).unwrap_err();
        assert!(refusal.to_string().contains("the limit is 1 MiB"), "{refusal}");
    }
}
