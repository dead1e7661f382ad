//! Turns a request's parameters into each step's [`Sampling`].
//!
//! All of it follows from the tokens, so a sequence that starts again on another worker draws the same.
//!
//! A grammar's masks are made on another thread. A sequence whose masks have been prompt is given its rows beforehand,
//! so that its mask is made while the forward pass runs. If one is late, those rows go to waste, and the sequence sits
//! steps out until each mask is there.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_grammar::{Masks, Next};
use baton_pages::Token;
use baton_protocol::{Adjustment, Finish, Generate, Params, Progress, Refusal, Sampling};

/// A bias that no logit outweighs. It is finite, so that a token still wins if a grammar allows no other.
const OVERWHELMING: f32 = 1e30;

/// How often each token is in the output; 0 if only in the prompt.
type Counts = BTreeMap<Token, u32>;

pub(crate) struct Sampler {
    /// Kept only when a penalty needs it.
    counts: Option<Counts>,
    masks: Option<Box<Masks>>,
    /// When its next masks were asked for.
    asked: Instant,
    /// Its last mask came in time.
    is_prompt: bool,
}

impl Sampler {
    pub(crate) fn new(Generate { tokens, prompt_len, params, .. }: &Generate, masks: Option<Box<Masks>>) -> Self {
        let repetition = params.repetition_penalty != 1.0;
        let penalised = repetition || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0;
        let (prompt, output) = tokens.split_at(*prompt_len);
        let is_text = |&(position, _): &(usize, &Token)| repetition && !params.media.covers(position);
        let in_prompt = prompt.iter().enumerate().filter(is_text).map(|(_, &token)| (token, 0));
        let mut counts = penalised.then(|| in_prompt.collect());
        output.iter().for_each(|&token| count(&mut counts, token));
        Self { counts, masks, asked: Instant::now(), is_prompt: false }
    }

    pub(crate) fn accept(&mut self, token: Token) {
        count(&mut self.counts, token);
        if let Some(masks) = &mut self.masks {
            masks.accept(token);
        }
    }

    /// Starts on the masks for the next step, once the last one's tokens are accepted.
    pub(crate) fn prepare(&mut self, drafts: &[Token]) {
        if let Some(masks) = &mut self.masks {
            masks.request(drafts);
            self.asked = Instant::now();
        }
    }

    /// Whether a row would be likely to get its sampling. `carried` says that its token is still being sampled.
    pub(crate) fn is_ready(&self, carried: bool) -> bool {
        let Some(masks) = &self.masks else { return true };
        match masks.read(Duration::ZERO, |next, _| matches!(next, Next::Masks(_))) {
            Some(goes_on) => goes_on && (self.is_prompt || !carried),
            None => self.is_prompt,
        }
    }

    /// How the grammar ends the sequence, if that is known yet.
    pub(crate) fn ending(&self) -> Option<Progress> {
        self.masks.as_ref()?.read(Duration::ZERO, |next, _| match next {
            Next::Masks(_) => None,
            Next::Finished => Some(Progress::Finished(Finish::Stop)),
            Next::Failed(error) => Some(Progress::Refused(Refusal::Invalid(error.to_string()))),
        })?
    }

    /// How to sample the next token, and then the one after each draft that the grammar allows. There are none if the
    /// grammar has ended, or takes more than `mask_time` to answer.
    pub(crate) fn samplings(&mut self, request: &Generate, vocab: usize, mask_time: Duration) -> Vec<Sampling> {
        let mut allowed = vec![None; 1 + request.drafts.len()];
        if let Some(masks) = &self.masks {
            let answer = masks.read(mask_time.saturating_sub(self.asked.elapsed()), |next, took| match next {
                Next::Masks(masks) => {
                    (masks.iter().take(allowed.len()).cloned().map(Some).collect(), took <= mask_time)
                }
                Next::Finished | Next::Failed(_) => (Vec::new(), false),
            });
            (allowed, self.is_prompt) = answer.unwrap_or_default();
        }
        let Params { temperature, top_k, top_p, min_p, seed, choice, top_logprobs, .. } = request.params;
        let mut with_drafts = if allowed.len() > 1 { self.counts.clone() } else { None };
        let mut samplings = Vec::new();
        for (row, allowed) in allowed.into_iter().enumerate() {
            if row > 0 {
                count(&mut with_drafts, request.drafts[row - 1]);
            }
            let (position, counts) = (request.tokens.len() + row, with_drafts.as_ref().or(self.counts.as_ref()));
            let (key, adjustments) =
                (Sampling::key(seed, choice, position), adjustments(request, counts, position, vocab));
            samplings.push(Sampling { temperature, top_k, top_p, min_p, key, adjustments, allowed, top_logprobs });
        }
        samplings
    }
}

fn count(counts: &mut Option<Counts>, token: Token) {
    if let Some(counts) = counts {
        *counts.entry(token).or_default() += 1;
    }
}

fn adjustments(request: &Generate, counts: Option<&Counts>, position: usize, vocab: usize) -> Vec<Adjustment> {
    let Generate { prompt_len, params, .. } = request;
    let penalise = |(&token, &count): (&Token, &u32)| {
        let bias = -params.frequency_penalty * count as f32 - params.presence_penalty * count.min(1) as f32;
        Adjustment { token, penalty: params.repetition_penalty, bias }
    };
    let mut adjustments = Vec::from_iter(counts.into_iter().flatten().map(penalise));
    let too_soon = position - prompt_len < params.min_tokens;
    let banned = params.stop_tokens.iter().filter(|&&token| too_soon && (token as usize) < vocab);
    let biases = params.logit_bias.iter().copied().chain(banned.map(|&token| (token, -OVERWHELMING)));
    adjustments.extend(biases.map(|(token, bias)| Adjustment { token, penalty: 1.0, bias }));
    // The sort is stable, so a token's first entry is the one with its penalty.
    adjustments.sort_by_key(|adjustment| adjustment.token);
    adjustments.dedup_by(|later, first| {
        if later.token == first.token {
            first.bias += later.bias;
        }
        later.token == first.token
    });
    adjustments
}
