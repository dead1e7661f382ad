//! What a checkpoint says about generating: where to stop, and how to sample.

use baton_pages::Token;

use crate::Error;
use crate::fields::{self, Fields};

/// The sampling settings of generation_config.json, for requests that give none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// Never 0: a file that turns the limit off gives `None`.
    pub top_k: Option<usize>,
}

impl SamplingDefaults {
    pub(crate) fn parse(generation: Fields) -> Result<Self, Error> {
        let at_most_one = |p: &f64| (0.0..=1.0).contains(p);
        let top_p = generation.parse("top_p", "above 0 and at most 1", |p| fields::positive(p).filter(at_most_one))?;
        let min_p = generation.parse("min_p", "from 0 to 1", |p| p.as_f64().filter(at_most_one))?;
        let top_k = generation.parse("top_k", "a whole number", fields::whole)?;
        Ok(Self {
            temperature: generation.magnitude("temperature")?.map(|value| value as f32),
            top_p: top_p.map(|value| value as f32),
            min_p: min_p.map(|value| value as f32),
            repetition_penalty: generation.positive("repetition_penalty")?.map(|value| value as f32),
            top_k: top_k.filter(|&k| k > 0).map(|k| k as usize),
        })
    }
}

/// The end tokens of all these, in order of id.
pub(crate) fn eos_tokens(files: [Fields; 3]) -> Result<Vec<Token>, Error> {
    let mut tokens = Vec::new();
    for file in files {
        let ids: Option<Vec<i64>> = file.parse("eos_token_id", "a token id or a list of them", |value| {
            value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(fields::whole).collect()
        })?;
        tokens.extend(ids.into_iter().flatten().filter_map(|id| Token::try_from(id).ok()));
    }
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}
