//! Refuses at once what can never be served here. Routers check the same, but workers have the last word.

use baton_pages::{Fingerprint, PAGE_TOKENS, Token, pages_for};
use baton_protocol::{Fill, Generate, MAX_TOP_LOGPROBS, Prefetch, Refusal};
use baton_scheduler::Context;

pub(crate) fn generate(context: &Context, request: &Generate) -> Result<(), Refusal> {
    let Generate { model, tokens, prompt_len, params, drafts, .. } = request;
    if *model != context.fingerprint.model {
        return Err(Refusal::Mismatch("this worker serves another model".into()));
    }
    let end = prompt_len.saturating_add(params.max_tokens);
    fits(context, end)?;
    require(*prompt_len > 0 && (*prompt_len..end).contains(&tokens.len()), "there is no prompt, or nothing to add")?;
    let biased = params.logit_bias.iter().map(|(token, _)| token);
    in_vocabulary(context, tokens.iter().chain(drafts).chain(biased))?;
    require(params.top_logprobs.max(params.prompt_logprobs.unwrap_or(0)) <= MAX_TOP_LOGPROBS, "too many top logprobs")?;

    let shares = [params.top_p, params.min_p].iter().all(|share| (0.0..=1.0).contains(share));
    let numbers = [params.temperature, params.presence_penalty, params.frequency_penalty, params.repetition_penalty];
    let finite = numbers.iter().chain(params.logit_bias.iter().map(|(_, bias)| bias)).all(|number| number.is_finite());
    require(
        shares && finite && params.temperature >= 0.0 && params.repetition_penalty > 0.0,
        "a sampling parameter is out of range",
    )
}

pub(crate) fn fill(context: &Context, request: &Fill) -> Result<(), Refusal> {
    let (len, snapshots) = (request.tokens.len(), usize::from(request.snapshot));
    require(len > 0 && request.skip_pages < pages_for(len) + snapshots, "the fill has no pages")?;
    let has_snapshot = context.capacity.state_slots > 0 && len.is_multiple_of(PAGE_TOKENS);
    require(has_snapshot || !request.snapshot, "there is no snapshot at the fill's end")?;
    require(request.prompt_logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS, "too many top logprobs")?;
    in_vocabulary(context, [&request.next])?;
    pages_of(context, &request.fingerprint, &request.tokens)
}

pub(crate) fn prefetch(context: &Context, request: &Prefetch) -> Result<(), Refusal> {
    pages_of(context, &request.fingerprint, &request.tokens)
}

fn pages_of(context: &Context, fingerprint: &Fingerprint, tokens: &[Token]) -> Result<(), Refusal> {
    if let fields @ [_, ..] = &context.fingerprint.differences(fingerprint)[..] {
        return Err(Refusal::Mismatch(format!("the fingerprints differ in {}", fields.join(", "))));
    }
    fits(context, tokens.len())?;
    in_vocabulary(context, tokens)
}

fn fits(context: &Context, len: usize) -> Result<(), Refusal> {
    match context.capacity.max_model_len {
        limit if len > limit => Err(Refusal::Mismatch(format!("{len} tokens exceed this worker's limit of {limit}"))),
        _ => Ok(()),
    }
}

fn in_vocabulary<'a>(context: &Context, tokens: impl IntoIterator<Item = &'a Token>) -> Result<(), Refusal> {
    let known = tokens.into_iter().all(|&token| (token as usize) < context.capacity.vocab);
    require(known, "a token id is outside the vocabulary")
}

fn require(holds: bool, otherwise: &str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Invalid(otherwise.into())) }
}
