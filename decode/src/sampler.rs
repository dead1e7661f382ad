//! Turns a request's parameters into each step's [`Sampling`].
//!
//! All of it follows from the tokens, so a sequence that starts again on another worker draws the same.

use std::collections::BTreeMap;

use baton_grammar::Matcher;
use baton_pages::Token;
use baton_protocol::{Adjustment, Finish, Generate, Params, Progress, Refusal, Sampling};

/// A bias that no logit outweighs. It is finite, so that a token still wins if a grammar allows no other.
const OVERWHELMING: f32 = 1e30;

#[derive(Clone)]
pub(crate) struct Sampler {
    /// How often each token is in the output; 0 if only in the prompt. Kept only when a penalty needs it.
    counts: Option<BTreeMap<Token, u32>>,
    /// Has seen all of the output, unless it has failed.
    grammar: Option<Result<Box<Matcher>, baton_grammar::Error>>,
}

impl Sampler {
    pub(crate) fn new(Generate { tokens, prompt_len, params, .. }: &Generate, matcher: Option<Box<Matcher>>) -> Self {
        let repetition = params.repetition_penalty != 1.0;
        let penalised = repetition || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0;
        let (prompt, output) = tokens.split_at(*prompt_len);
        let in_prompt = prompt.iter().filter(|_| repetition).map(|&token| (token, 0));
        let mut sampler = Self { counts: penalised.then(|| in_prompt.collect()), grammar: matcher.map(Ok) };
        output.iter().for_each(|&token| sampler.count(token));
        sampler
    }

    pub(crate) fn accept(&mut self, token: Token) {
        self.count(token);
        self.grammar = self.grammar.take().map(|matcher| matcher.and_then(|mut m| m.accept(token).map(|()| m)));
    }

    /// How the grammar ends the sequence, if it does.
    pub(crate) fn ending(&self) -> Option<Progress> {
        match self.grammar.as_ref()? {
            Ok(matcher) => matcher.is_finished().then_some(Progress::Finished(Finish::Stop)),
            Err(error) => Some(Progress::Refused(Refusal::Invalid(error.to_string()))),
        }
    }

    fn count(&mut self, token: Token) {
        if let Some(counts) = &mut self.counts {
            *counts.entry(token).or_default() += 1;
        }
    }

    /// How to sample the token at `position`, the next that it is to accept, unless there is an [`Sampler::ending`] instead.
    pub(crate) fn next(&mut self, request: &Generate, position: usize, vocab: usize) -> Option<Sampling> {
        let allowed = match &mut self.grammar {
            None => None,
            Some(Ok(matcher)) if !matcher.is_finished() => {
                Some(matcher.allowed().map_err(|error| self.grammar = Some(Err(error))).ok()?)
            }
            Some(_) => return None,
        };
        let Params { temperature, top_k, top_p, min_p, seed, choice, top_logprobs, .. } = request.params;
        let (key, adjustments) = (Sampling::key(seed, choice, position), self.adjustments(request, position, vocab));
        Some(Sampling { temperature, top_k, top_p, min_p, key, adjustments, allowed, top_logprobs })
    }

    fn adjustments(
        &self,
        Generate { prompt_len, params, .. }: &Generate,
        position: usize,
        vocab: usize,
    ) -> Vec<Adjustment> {
        let penalise = |(&token, &count): (&Token, &u32)| {
            let bias = -params.frequency_penalty * count as f32 - params.presence_penalty * count.min(1) as f32;
            (token, Adjustment { token, penalty: params.repetition_penalty, bias })
        };
        let mut adjustments: BTreeMap<Token, Adjustment> = self.counts.iter().flatten().map(penalise).collect();
        let too_soon = position - prompt_len < params.min_tokens;
        let banned = params.stop_tokens.iter().filter(|&&token| too_soon && (token as usize) < vocab);
        for (token, bias) in params.logit_bias.iter().copied().chain(banned.map(|&token| (token, -OVERWHELMING))) {
            adjustments.entry(token).or_insert(Adjustment { token, penalty: 1.0, bias: 0.0 }).bias += bias;
        }
        adjustments.into_values().collect()
    }
}
