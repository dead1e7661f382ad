//! Makes a tokenizer of a `tiktoken.model`, as Kimi and Moonlight have.
//!
//! The file holds only the tokens. The rest is fixed by the Python that ships beside it.

use serde_json::{Map, Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{AddedToken, Tokenizer};

use super::token_name;
use super::vocabulary::byte_of;

/// Ids after the file's own. The tokenizer's settings name some of them.
const SPECIAL_TOKENS: usize = 256;

pub(super) fn tokenizer(tokens: &[Vec<u8>], settings: &Map<String, Value>) -> tokenizers::Result<Tokenizer> {
    let mut letters = ['\0'; 256];
    for letter in '\0'..='\u{143}' {
        byte_of(letter).into_iter().for_each(|byte| letters[usize::from(byte)] = letter);
    }
    let spell = |bytes: &Vec<u8>| bytes.iter().map(|&byte| letters[usize::from(byte)]).collect();
    let names: Vec<String> = tokens.iter().map(spell).collect();
    let mut vocab: Vocab = names.iter().cloned().zip(0..).collect();

    // tiktoken joins any two neighbours that make a token, lowest id first.
    let halves = names.iter().flat_map(|name| name.char_indices().skip(1).map(|(at, _)| name.split_at(at)));
    let joinable = halves.filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right));
    let merges = joinable.map(|(left, right)| (left.to_owned(), right.to_owned())).collect();

    let mut added = Vec::new();
    for id in tokens.len()..tokens.len() + SPECIAL_TOKENS {
        let named = settings.get("added_tokens_decoder").and_then(|named| named.get(id.to_string()));
        let content = named.and_then(token_name).map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
        vocab.insert(content.clone(), id as u32);
        added.push(AddedToken::from(content, named.is_none_or(|named| named["special"] != false)).normalized(false));
    }
    let split = json!({"type": "Split", "pattern": {"Regex": words()}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let outline = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
        "decoder": bytes,
    });
    let mut tokenizer = Tokenizer::from_bytes(outline.to_string())?;
    tokenizer.with_model(BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build()?);
    tokenizer.add_tokens(added)?;
    Ok(tokenizer)
}

/// The pieces that no token crosses. Runs of Han characters stand alone.
fn words() -> String {
    let letter = |cases: &str| format!(r"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]");
    let (upper, lower) = (letter(r"\p{Lu}\p{Lt}"), letter(r"\p{Ll}"));
    let word = |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let (ends_lower, starts_upper) = (word(format!("{upper}*{lower}+")), word(format!("{upper}+{lower}*")));
    let (digits, signs, spaces) = (r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+");
    [r"\p{Han}+", &ends_lower, &starts_upper, digits, signs, spaces].join("|")
}
