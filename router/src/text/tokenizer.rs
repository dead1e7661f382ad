//! Loads a tokenizer with the settings that lie outside its own file, and tokenizes a rendered chat.

use baton_checkpoint::VocabularyFile;
use serde_json::{Map, Value};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{
    AddedToken, Encoding, Model, ModelWrapper, NormalizedString, Normalizer, NormalizerWrapper, OffsetType,
    PreTokenizer, Tokenizer,
};

use super::escape::{self, ControlTokens};
use super::{tiktoken, token_name, unusable};
use crate::StartError;

/// tokenizer_config.json, over special_tokens_map.json.
pub(super) type Settings = Map<String, Value>;

pub(super) fn load(file: &VocabularyFile, settings: &Settings, model_type: &str) -> Result<Tokenizer, StartError> {
    let tokenizer = match file.read() {
        Ok(baton_checkpoint::Vocabulary::Tokenizers(json)) => from_json(&json, settings, model_type),
        Ok(baton_checkpoint::Vocabulary::Tiktoken(tokens)) => tiktoken::tokenizer(&tokens, settings),
        Err(baton_checkpoint::Error::Invalid { problem, .. }) => Err(problem.into()),
        Err(error) => Err(error.into()),
    };
    tokenizer.map_err(|error| unusable(file.path(), error))
}

fn from_json(json: &[u8], settings: &Settings, model_type: &str) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_bytes(json)?;
    // These are left over from training, and would silently change prompts.
    tokenizer.with_padding(None).with_truncation(None)?;
    let class = settings.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    if class.starts_with("LlamaTokenizer") {
        let is_sentencepiece = matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
        // transformers reads Mistral's tokenizer.json as it is, whatever class the settings name.
        if is_sentencepiece && !["mistral", "mixtral"].contains(&model_type) {
            place_leading_spaces(&mut tokenizer, settings)?;
        }
        place_end_tokens(&mut tokenizer, settings)?;
    }
    add_listed_tokens(&mut tokenizer, settings)?;
    Ok(tokenizer)
}

/// With `legacy`, the text after each special token begins with a space. Without, only the very first does.
fn place_leading_spaces(tokenizer: &mut Tokenizer, settings: &Settings) -> tokenizers::Result<()> {
    let scheme = match (flag(settings, "add_prefix_space"), flag(settings, "legacy")) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    Ok(())
}

/// `add_bos_token` and `add_eos_token` say what surrounds a raw prompt. DeepSeek's checkpoints say it nowhere else.
fn place_end_tokens(tokenizer: &mut Tokenizer, settings: &Settings) -> tokenizers::Result<()> {
    let Some(adds_bos) = flag(settings, "add_bos_token") else { return Ok(()) };
    let adds_eos = flag(settings, "add_eos_token") == Some(true);
    let (mut pieces, mut tokens) = (Vec::new(), Vec::new());
    for (piece, is_added) in [("bos_token", adds_bos), ("$A", true), ("eos_token", adds_eos)] {
        let name = settings.get(piece).and_then(token_name).filter(|_| is_added);
        if let Some((name, id)) = name.and_then(|name| Some((name, tokenizer.token_to_id(name)?))) {
            tokens.push(SpecialToken::new(piece.into(), vec![id], vec![name.into()])?);
            pieces.push(piece);
        } else if piece == "$A" {
            pieces.push(piece);
        }
    }
    let processor = TemplateProcessing::builder().try_single(pieces)?.special_tokens(tokens).build()?;
    tokenizer.with_post_processor(Some(processor));
    Ok(())
}

/// Adds the tokens that only the settings list, where that gives them the ids that are stated there.
fn add_listed_tokens(tokenizer: &mut Tokenizer, settings: &Settings) -> tokenizers::Result<()> {
    let listed = settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let mut listed: Vec<(u32, _)> = listed.filter_map(|(id, token)| Some((id.parse().ok()?, token))).collect();
    listed.sort_by_key(|&(id, _)| id);
    let known = tokenizer.get_added_tokens_decoder();
    let mut next_id = known.keys().map(|id| id + 1).fold(tokenizer.get_vocab_size(false) as u32, u32::max);
    let mut added = Vec::new();
    for (id, token) in listed.into_iter().filter(|(id, _)| !known.contains_key(id)) {
        let Some(name) = token_name(token) else { continue };
        if tokenizer.token_to_id(name).unwrap_or(next_id) == id {
            next_id = next_id.max(id + 1);
            let plain = AddedToken::from(name, token["special"] == true).normalized(token["normalized"] == true);
            added.push(plain.lstrip(token["lstrip"] == true).rstrip(token["rstrip"] == true));
        }
    }
    tokenizer.add_tokens(added).map(drop)
}

fn flag(settings: &Settings, name: &str) -> Option<bool> {
    settings.get(name)?.as_bool()
}

/// Has control tokens found before the text is normalised, so that look-alikes such as `＜` never become one.
pub(super) fn match_exactly(tokenizer: &mut Tokenizer, control: &ControlTokens) -> tokenizers::Result<()> {
    let Some(normalizer) = tokenizer.get_normalizer() else { return Ok(()) };
    let mut exact = Vec::new();
    for token in tokenizer.get_added_tokens_decoder().into_values() {
        let mut normalized = NormalizedString::from(token.content.as_str());
        normalizer.normalize(&mut normalized)?;
        if token.normalized && control.contains(&token.content) && normalized.get() == token.content {
            exact.push(token.normalized(false));
        }
    }
    tokenizer.add_tokens(exact).map(drop)
}

/// The tokens of an escaped text, with their offsets in bytes.
pub(super) fn encode_escaped(
    tokenizer: &Tokenizer,
    control: &ControlTokens,
    text: &str,
) -> tokenizers::Result<Encoding> {
    let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
    pieces.normalize(escape::unescape_piece)?;
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut pieces)?;
    }
    pieces.tokenize(|piece| tokenize_word(tokenizer.get_model(), control, piece.get()))?;
    pieces.into_encoding(None, 0, OffsetType::Byte)
}

/// Some vocabularies can also reach a control token by their own merges. It is then spelled letter by letter.
fn tokenize_word(
    model: &ModelWrapper,
    control: &ControlTokens,
    word: &str,
) -> tokenizers::Result<Vec<tokenizers::Token>> {
    let mut tokens = Vec::new();
    for token in model.tokenize(word)? {
        if !control.contains(&token.value) || word.get(token.offsets.0..token.offsets.1) != Some(&token.value) {
            tokens.push(token);
            continue;
        }
        for letter in token.value.chars() {
            let spelled = model.tokenize(letter.encode_utf8(&mut [0; 4]))?;
            tokens.extend(spelled.into_iter().map(|part| tokenizers::Token { offsets: token.offsets, ..part }));
        }
    }
    Ok(tokens)
}
