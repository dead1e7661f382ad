//! Makes a tokenizer of a `tiktoken.model`, as Kimi and Moonlight have.
//!
//! The file holds only the tokens. The rest is fixed by the Python that ships beside it.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use super::token_name;
use super::vocabulary::byte_of;

/// Ids after the file's own. The tokenizer's settings name some of them.
const SPECIAL_TOKENS: usize = 256;

pub(super) fn tokenizer(tokens: &[Vec<u8>], settings: &Map<String, Value>) -> tokenizers::Result<Tokenizer> {
    let letters: HashMap<u8, char> = ('\0'..='\u{143}').filter_map(|letter| Some((byte_of(letter)?, letter))).collect();
    let spell = |bytes: &[u8]| bytes.iter().map(|byte| letters[byte]).collect::<String>();
    let mut vocab: Map<_, _> = tokens.iter().zip(0u32..).map(|(bytes, id)| (spell(bytes), id.into())).collect();

    // tiktoken joins any two neighbours that make a token, lowest id first.
    let halves = tokens.iter().flat_map(|bytes| (1..bytes.len()).map(|at| [spell(&bytes[..at]), spell(&bytes[at..])]));
    let merges: Vec<_> = halves.filter(|pair| pair.iter().all(|half| vocab.contains_key(half))).collect();

    let mut added = Vec::new();
    for id in tokens.len()..tokens.len() + SPECIAL_TOKENS {
        let named = settings.get("added_tokens_decoder").and_then(|named| named.get(id.to_string()));
        let content = named.and_then(token_name).map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
        vocab.insert(content.clone(), id.into());
        added.push(json!({
            "id": id, "content": content, "special": named.is_none_or(|named| named["special"] != false),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }));
    }
    let split = json!({"type": "Split", "pattern": {"Regex": words()}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let tokenizer = json!({
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": true},
        "decoder": bytes,
    });
    Tokenizer::from_bytes(tokenizer.to_string())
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
