//! Picking a token from logits, in time linear in the vocabulary.

use baton_pages::Token;

use super::best::Best;
use super::memory::Scratch;
use super::simd::Isa;
use crate::{Adjustment, MAX_TOP_LOGPROBS, Sample, Sampling};

/// Logits are clamped to this, with NaN at the low end, so that every logprob is a number.
const LARGEST_LOGIT: f32 = 1e30;

/// No [`Sampling::noise`] reaches this, so a token this far behind cannot win and needs no draw.
pub(super) const NOISE_BOUND: f32 = 17.0;

pub(super) fn sample(isa: Isa, logits: &mut [f32], sampling: &Sampling, scratch: &mut Scratch) -> Sample {
    let [mut adjusted, mut weights, mut spare] = scratch.grids([(1, logits.len()); 3]);
    let (adjusted, weights, spare) = (adjusted.row(0), weights.row(0), spare.row(0));

    for logit in &mut *logits {
        *logit = if logit.is_nan() { -LARGEST_LOGIT } else { logit.clamp(-LARGEST_LOGIT, LARGEST_LOGIT) };
    }
    let peak = isa.peak(logits);
    weights.copy_from_slice(logits);
    let log_total = exponentiate(isa, weights, peak, 1.0).ln() as f32;
    let logprob = |logit: f32| logit - peak - log_total;

    adjusted.copy_from_slice(logits);
    for &Adjustment { token, penalty, bias } in &sampling.adjustments {
        if let Some(logit) = adjusted.get_mut(token as usize) {
            let changed = if *logit > 0.0 { *logit / penalty } else { *logit * penalty } + bias;
            *logit = if changed.is_nan() { f32::NEG_INFINITY } else { changed.min(LARGEST_LOGIT) };
        }
    }
    let token = pick(isa, adjusted, sampling, weights, spare);
    let top = Best::of(sampling.top_logprobs.min(MAX_TOP_LOGPROBS), logits);
    Sample {
        token: token as Token,
        logprob: logprob(logits[token]),
        top: top.into_iter().map(|(token, logit)| (token, logprob(logit))).collect(),
    }
}

/// As [`Isa::exponentiate`], in runs short enough that float32 does not lose the small terms of the sum.
fn exponentiate(isa: Isa, values: &mut [f32], peak: f32, scale: f32) -> f64 {
    values.chunks_mut(256).map(|run| f64::from(isa.exponentiate(run, peak, scale))).sum()
}

fn pick(isa: Isa, logits: &mut [f32], sampling: &Sampling, weights: &mut [f32], spare: &mut [f32]) -> usize {
    let peak = isa.peak(logits);
    let likeliest = logits.iter().position(|&logit| logit == peak).unwrap_or(0);
    if sampling.temperature <= 0.0 || peak == f32::NEG_INFINITY {
        return likeliest;
    }
    if (1..logits.len()).contains(&sampling.top_k) {
        let floor = Best::of(sampling.top_k, logits)[sampling.top_k - 1].1;
        logits.iter_mut().for_each(|logit| *logit = if *logit < floor { f32::NEG_INFINITY } else { *logit });
    }
    // With the peak at zero, no temperature is small enough to overflow.
    logits.iter_mut().for_each(|logit| *logit = (*logit - peak) / sampling.temperature);
    weights.copy_from_slice(logits);
    let total = exponentiate(isa, weights, 0.0, 1.0);
    let mut floor = sampling.min_p;
    if sampling.top_p < 1.0 {
        floor = floor.max(nucleus_floor(weights, total, sampling.top_p, spare));
    }

    let (mut winner, mut highest) = (likeliest, sampling.noise(likeliest as Token));
    for (token, (&logit, &weight)) in logits.iter().zip(&*weights).enumerate() {
        if weight >= floor && logit + NOISE_BOUND > highest {
            let score = logit + sampling.noise(token as Token);
            if score > highest {
                (winner, highest) = (token, score);
            }
        }
    }
    winner
}

/// The smallest of the fewest largest `weights` that hold `share` of their `total`.
fn nucleus_floor(weights: &[f32], total: f64, share: f32, spare: &mut [f32]) -> f32 {
    // Weights below this hold less than the rest of the total even if every token has one.
    let negligible = (0.5 * total * f64::from(1.0 - share) / weights.len() as f64).min(1.0) as f32;
    let kept = spare.iter_mut().zip(weights.iter().filter(|&&weight| weight >= negligible));
    let count = kept.map(|(slot, &weight)| *slot = weight).count();

    let (mut field, mut needed) = (&mut spare[..count], total * f64::from(share));
    while field.len() > 1 {
        let half = field.len() / 2;
        field.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (larger, smaller) = field.split_at_mut(half);
        let held: f64 = larger.iter().copied().map(f64::from).sum();
        (field, needed) = if held >= needed { (larger, needed) } else { (smaller, needed - held) };
    }
    field.first().copied().unwrap_or(0.0)
}
