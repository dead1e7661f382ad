//! Picking a token from logits, in time linear in the vocabulary.

use baton_pages::Token;
use baton_protocol::{Adjustment, Sample, Sampling};

use super::best::Best;
use super::memory::Scratch;
use super::norm::all_finite;
use super::simd::Isa;

type Top = Vec<(Token, f32)>;

const NOT_FINITE: Sample = Sample { token: 0, logprob: f32::NAN, top: Vec::new() };

/// No adjustment takes a logit past this, so differences between them stay finite.
const LARGEST_LOGIT: f32 = 1e30;

/// No [`Sampling::noise`] reaches this, so a token this far behind cannot win and needs no draw.
pub(super) const NOISE_BOUND: f32 = 17.0;

/// The logprob of `token`, and the likeliest tokens.
pub(super) fn score(isa: Isa, logits: &[f32], token: Token, top_logprobs: usize, scratch: &mut Scratch) -> Sample {
    let [mut spare] = scratch.grids([(1, logits.len())]);
    match log_softmax(isa, logits, top_logprobs, spare.row(0)) {
        Some((logprob, top)) => Sample { token, logprob: logprob(logits[token as usize]), top },
        None => NOT_FINITE,
    }
}

/// What turns a logit into its logprob, and the likeliest tokens, unless some logit is not finite.
fn log_softmax(
    isa: Isa,
    logits: &[f32],
    top_logprobs: usize,
    spare: &mut [f32],
) -> Option<(impl Fn(f32) -> f32 + use<>, Top)> {
    if !all_finite(logits) {
        return None;
    }
    let peak = isa.peak(logits);
    let log_total = weigh(isa, logits, peak, 1.0, spare).ln() as f32;
    let logprob = move |logit: f32| logit - peak - log_total;
    let mut top = Best::of(top_logprobs, logits);
    top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
    Some((logprob, top))
}

/// Leaves `logits` changed.
pub(super) fn sample(isa: Isa, logits: &mut [f32], sampling: &Sampling, scratch: &mut Scratch) -> Sample {
    let [mut spare] = scratch.grids([(1, logits.len())]);
    let spare = spare.row(0);
    let Some((logprob, top)) = log_softmax(isa, logits, sampling.top_logprobs, spare) else { return NOT_FINITE };

    let mut originals = Vec::with_capacity(sampling.adjustments.len());
    for &Adjustment { token, penalty, bias } in &sampling.adjustments {
        if let Some(logit) = logits.get_mut(token as usize) {
            originals.push((token as usize, *logit));
            let changed = if *logit > 0.0 { *logit / penalty } else { *logit * penalty } + bias;
            *logit = if changed.is_nan() { f32::NEG_INFINITY } else { changed.min(LARGEST_LOGIT) };
        }
    }
    for (logits, word) in logits.chunks_mut(32).zip(sampling.allowed.iter().flatten()) {
        let banned = logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0);
        banned.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
    }
    let token = pick(isa, logits, sampling, spare);
    let logit = originals.iter().find(|original| original.0 == token).map_or(logits[token], |original| original.1);
    Sample { token: token as Token, logprob: logprob(logit), top }
}

/// Writes how likely each token is beside the likeliest, and returns the sum.
fn weigh(isa: Isa, logits: &[f32], peak: f32, temperature: f32, weights: &mut [f32]) -> f64 {
    // With the peak at zero, no temperature is small enough to overflow.
    weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = (logit - peak) / temperature);
    // In short runs, float32 does not lose the small terms of the sum.
    weights.chunks_mut(256).map(|run| f64::from(isa.exponentiate(run, 0.0, 1.0))).sum()
}

/// Changes only the logits of tokens that cannot win.
fn pick(isa: Isa, logits: &mut [f32], sampling: &Sampling, spare: &mut [f32]) -> usize {
    let &Sampling { temperature, top_k, top_p, min_p, .. } = sampling;
    let peak = isa.peak(logits);
    let likeliest = logits.iter().position(|&logit| logit == peak).unwrap_or(0);
    if temperature <= 0.0 || peak == f32::NEG_INFINITY {
        return likeliest;
    }
    if (1..logits.len()).contains(&top_k) {
        spare.copy_from_slice(logits);
        let floor = *spare.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1;
        logits.iter_mut().for_each(|logit| *logit = if *logit < floor { f32::NEG_INFINITY } else { *logit });
    }
    let mut floor = min_p;
    if top_p < 1.0 {
        let total = weigh(isa, logits, peak, temperature, spare);
        floor = floor.max(nucleus_floor(spare, total, top_p));
    }
    weigh(isa, logits, peak, temperature, spare);

    let (mut winner, mut highest) = (likeliest, sampling.noise(likeliest as Token));
    for (token, (logit, &weight)) in logits.iter().zip(&*spare).enumerate() {
        let scaled = (logit - peak) / temperature;
        if weight >= floor && scaled + NOISE_BOUND > highest {
            let score = scaled + sampling.noise(token as Token);
            if score > highest {
                (winner, highest) = (token, score);
            }
        }
    }
    winner
}

/// The smallest of the fewest largest `weights` that hold `share` of their `total`. It scrambles them.
fn nucleus_floor(weights: &mut [f32], total: f64, share: f32) -> f32 {
    // Weights below this hold less than the rest of the total even if every token has one.
    let negligible = (0.5 * total * f64::from(1.0 - share) / weights.len() as f64).min(1.0) as f32;
    let mut count = 0;
    for index in 0..weights.len() {
        weights[count] = weights[index];
        count += usize::from(weights[count] >= negligible);
    }
    let (mut field, mut needed) = (&mut weights[..count], total * f64::from(share));
    while field.len() > 1 {
        let half = field.len() / 2;
        field.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (larger, smaller) = field.split_at_mut(half);
        let held: f64 = larger.iter().copied().map(f64::from).sum();
        (field, needed) = if held >= needed { (larger, needed) } else { (smaller, needed - held) };
    }
    field.first().copied().unwrap_or(0.0)
}
