//! Turns a request's parameters into each step's [`Sampling`].
//!
//! All of it follows from the tokens, so a sequence that starts again on another worker draws the same.

use std::collections::BTreeMap;

use baton_kernels::{Adjustment, Sampling};
use baton_mesh::{Generate, Params};
use baton_pages::Token;

pub(crate) struct Sampler {
    /// How often each token is in the output; 0 if only in the prompt. Kept only when a penalty needs it.
    counts: Option<BTreeMap<Token, u32>>,
}

impl Sampler {
    pub(crate) fn new(Generate { tokens, prompt_len, params, .. }: &Generate) -> Self {
        let repetition = params.repetition_penalty != 1.0;
        let penalised = repetition || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0;
        let (prompt, output) = tokens.split_at(*prompt_len);
        let in_prompt = prompt.iter().filter(|_| repetition).map(|&token| (token, 0));
        let mut sampler = Self { counts: penalised.then(|| in_prompt.collect()) };
        output.iter().for_each(|&token| sampler.count(token));
        sampler
    }

    pub(crate) fn count(&mut self, token: Token) {
        if let Some(counts) = &mut self.counts {
            *counts.entry(token).or_default() += 1;
        }
    }

    /// How to sample the token that follows `request.tokens`.
    pub(crate) fn next(&self, request: &Generate, vocab: usize) -> Sampling {
        let Params { temperature, top_k, top_p, min_p, seed, choice, top_logprobs, .. } = request.params;
        let key = Sampling::key(seed, choice, request.tokens.len());
        Sampling { temperature, top_k, top_p, min_p, key, adjustments: self.adjustments(request, vocab), top_logprobs }
    }

    fn adjustments(&self, Generate { tokens, prompt_len, params, .. }: &Generate, vocab: usize) -> Vec<Adjustment> {
        let penalise = |(&token, &count): (&Token, &u32)| {
            let bias = -params.frequency_penalty * count as f32 - params.presence_penalty * count.min(1) as f32;
            (token, Adjustment { token, penalty: params.repetition_penalty, bias })
        };
        let mut adjustments: BTreeMap<Token, Adjustment> = self.counts.iter().flatten().map(penalise).collect();
        let too_soon = tokens.len() - prompt_len < params.min_tokens;
        let banned = params.stop_tokens.iter().filter(|&&token| too_soon && (token as usize) < vocab);
        for (token, bias) in params.logit_bias.iter().copied().chain(banned.map(|&token| (token, f32::NEG_INFINITY))) {
            adjustments.entry(token).or_insert(Adjustment { token, penalty: 1.0, bias: 0.0 }).bias += bias;
        }
        adjustments.into_values().collect()
    }
}

/// Picks `token` whatever the model says. Logprobs are reported before adjustments, so this reads off the token's own.
pub(crate) fn forced(token: Token, top_logprobs: usize) -> Sampling {
    Sampling { adjustments: vec![Adjustment { token, penalty: 1.0, bias: 1e30 }], top_logprobs, ..Sampling::GREEDY }
}
