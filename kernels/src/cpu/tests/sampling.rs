use std::collections::BTreeSet;

use baton_protocol::{Adjustment, Sample, Sampling, Work};

use super::reference::{ranking, softmax};
use super::*;
use crate::Pass;
use crate::cpu::memory::Scratch;
use crate::cpu::sample::{NOISE_BOUND, sample};

const PLAIN: Sampling = Sampling {
    temperature: 1.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    key: 0,
    adjustments: Vec::new(),
    allowed: None,
    top_logprobs: 0,
};

fn draw(logits: &[f32], sampling: &Sampling) -> Sample {
    sample(Isa::best(), &mut logits.to_vec(), sampling, &mut Scratch::default())
}

fn draws(logits: &[f32], sampling: Sampling, count: u64) -> impl Iterator<Item = u32> {
    (0..count).map(move |key| draw(logits, &Sampling { key: baton_pages::mix(key, 0), ..sampling.clone() }).token)
}

/// The tokens that can be drawn from these probabilities.
fn field(probabilities: &[f32], sampling: Sampling) -> Vec<u32> {
    let logits: Vec<f32> = probabilities.iter().map(|probability| probability.ln()).collect();
    draws(&logits, sampling, 1000).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The rule as `Sampling` states it, with a sort.
fn by_sorting(logits: &[f32], sampling: &Sampling) -> u32 {
    let scaled: Vec<f64> = logits.iter().map(|&logit| f64::from(logit) / f64::from(sampling.temperature)).collect();
    let mut kept = ranking(&scaled);
    let keep_down_to = |kept: &mut Vec<usize>, last: usize| kept.retain(|&token| scaled[token] >= scaled[last]);
    if let Some(&last) = sampling.top_k.checked_sub(1).and_then(|rank| kept.get(rank)) {
        keep_down_to(&mut kept, last);
    }
    let (shares, mut held) = (softmax(&kept.iter().map(|&token| scaled[token]).collect::<Vec<_>>()), 0.0);
    let enough = shares.iter().position(|share| {
        held += share;
        held >= f64::from(sampling.top_p)
    });
    let (likeliest, last) = (scaled[kept[0]], kept[enough.unwrap_or(kept.len() - 1)]);
    keep_down_to(&mut kept, last);
    kept.retain(|&token| (scaled[token] - likeliest).exp() >= f64::from(sampling.min_p));
    let noisy: Vec<f64> = kept.iter().map(|&token| scaled[token] + f64::from(sampling.noise(token as u32))).collect();
    kept[ranking(&noisy)[0]] as u32
}

#[test]
fn draws_follow_the_softmax_at_the_temperature() {
    let (logits, mut counts) = ([1.0, -0.5, 0.0, 2.0, -3.0], [0.0; 5]);
    draws(&logits, Sampling { temperature: 1.5, ..PLAIN }, 40_000).for_each(|token| counts[token as usize] += 1.0);
    let expected = softmax(&logits.map(|logit| f64::from(logit) / 1.5)).into_iter().map(|share| share * 40_000.0);
    let chi_squared: f64 =
        counts.iter().zip(expected).map(|(count, mean)| (count - mean) * (count - mean) / mean).sum();
    assert!(chi_squared < 18.5, "{counts:?} is further off than one fair run in a thousand");
}

#[test]
fn every_mix_of_filters_picks_what_sorting_would() {
    for key in 0..720 {
        let pick = |period: usize, count: usize| key / period % count;
        // Half of the cases are full of ties.
        let grain = [1e-6, 0.5][pick(360, 2)];
        let logits: Vec<f32> =
            random(key as u64, 2.0, 517).iter().map(|logit| (logit / grain).round() * grain).collect();
        let sampling = Sampling {
            temperature: [0.3, 1.0, 4.0][pick(1, 3)],
            top_k: [0, 1, 7, 200, 9000][pick(3, 5)],
            top_p: [1.0, 0.953, 0.317, 0.0][pick(15, 4)],
            min_p: [0.0, 0.1, 1.0][pick(60, 3)],
            key: key as u64,
            ..PLAIN
        };
        for isa in isas() {
            let found = sample(isa, &mut logits.clone(), &sampling, &mut Scratch::default());
            assert_eq!(found.token, by_sorting(&logits, &sampling), "{sampling:?}");
        }
    }
}

#[test]
fn each_filter_keeps_its_ties_and_they_apply_in_order() {
    let shares = [0.1, 0.4, 0.2, 0.05, 0.2, 0.05];
    assert_eq!(field(&shares, PLAIN), [0, 1, 2, 3, 4, 5]);
    assert_eq!(field(&shares, Sampling { top_k: 2, ..PLAIN }), [1, 2, 4]);
    assert_eq!(field(&shares, Sampling { top_p: 0.39, ..PLAIN }), [1]);
    assert_eq!(field(&shares, Sampling { top_p: 0.45, ..PLAIN }), [1, 2, 4]);
    assert_eq!(field(&shares, Sampling { top_p: 0.85, ..PLAIN }), [0, 1, 2, 4]);
    assert_eq!(field(&shares, Sampling { min_p: 0.2, ..PLAIN }), [0, 1, 2, 4]);
    // The likeliest has half of what top-k leaves.
    assert_eq!(field(&shares, Sampling { top_k: 3, top_p: 0.45, ..PLAIN }), [1]);
}

#[test]
fn greedy_takes_the_lowest_id_of_a_tie() {
    assert_eq!(draw(&[-1.0, 3.0, 0.0, 3.0], &Sampling::GREEDY).token, 1);
    assert_eq!(draw(&[-1.0, -0.0, 0.0], &Sampling::GREEDY).token, 1);
}

#[test]
fn adjustments_change_the_choice_but_not_the_logprobs() {
    let adjusted = |logits: &[f32], token, penalty, bias| {
        let adjustments = vec![Adjustment { token, penalty, bias }];
        draw(logits, &Sampling { adjustments, top_logprobs: 1, ..Sampling::GREEDY })
    };
    assert_eq!(adjusted(&[3.0, 2.0], 0, 2.0, 0.0).token, 1);
    assert_eq!(adjusted(&[-2.0, -3.0], 0, 2.0, 0.0).token, 1);
    assert_eq!(adjusted(&[3.0, 2.0], 0, 2.0, 0.6).token, 0);
    assert_eq!(adjusted(&[3.0, 2.0], 7, 1.0, 100.0).token, 0);
    let banned = adjusted(&[3.0, 2.0], 0, 1.0, f32::NEG_INFINITY);
    assert_eq!((banned.token, banned.top[0].0), (1, 0));
    assert_close(&[banned.top[0].1, banned.logprob], &[-0.313_261_7, -1.313_261_7], 1e-6);
}

#[test]
fn one_logit_that_is_not_finite_shows_in_the_logprob() {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    for logits in [[nan, 1.0, 2.0], [0.0, 1.0, inf], [-inf; 3]] {
        for (temperature, top_k, top_p) in [(0.0, 0, 1.0), (1.0, 0, 1.0), (1e-42, 0, 0.5), (2.0, 2, 0.5)] {
            let found = draw(&logits, &Sampling { temperature, top_k, top_p, top_logprobs: 20, ..PLAIN });
            assert!(found.token < 3 && found.logprob.is_nan(), "{logits:?}: {found:?}");
        }
    }
    let adjustments = (0..2).map(|token| Adjustment { token, penalty: 1.0, bias: -inf }).collect();
    assert_eq!(draw(&[1.0, 2.0], &Sampling { adjustments, ..PLAIN }).token, 0);
}

#[test]
fn the_noise_stays_under_the_bound_that_skips_draws() {
    let luckiest = (0..u32::MAX).find(|&token| baton_pages::mix(0, token.into()) >> 41 == (1 << 23) - 1).unwrap();
    assert!((16.0..NOISE_BOUND).contains(&PLAIN.noise(luckiest)));
}

#[test]
fn each_decode_gets_its_own_sample_and_each_scored_row_the_logprob_of_its_next_token() {
    let (x, (head, exact)) = (random_rows(1, 163, 37), weight(2, Dtype::Bf16, 101, 37));
    let samplings = Vec::from_iter((0..60).map(|row| Sampling {
        temperature: 0.5,
        key: row as u64,
        top_logprobs: row % 21,
        ..PLAIN
    }));
    let mut step = Step::from(vec![Scheduled::decode(0, 0, vec![0]); 60]);
    let work = Work::Score { next: 100, top_logprobs: 2 };
    let scored = Scheduled { work, ..Scheduled::prefill(&Vec::from_iter(0..100), 0, 0, vec![2, 3]) };
    step.sequences.extend([Scheduled::prefill(&[0; 3], 0, 0, vec![1]), scored]);
    let assert_read_off = |found: &Sample, row: usize, alternatives: usize| {
        let logprobs: Vec<f64> = softmax(&times(&exact, &wide(&x[row]))).iter().map(|share| share.ln()).collect();
        assert!(found.top.iter().map(|top| top.0 as usize).eq(ranking(&logprobs).into_iter().take(alternatives)));
        for &(token, logprob) in found.top.iter().chain(&[(found.token, found.logprob)]) {
            assert_close(&[logprob], &[logprobs[token as usize]], 1e-6);
        }
        Vec::from_iter(logprobs.iter().map(|&logprob| logprob as f32))
    };
    for isa in isas() {
        let mut cpu = cpu(isa, 2, &small_spec());
        let (head, rows) = (cpu.load_matrix(std::slice::from_ref(&head)).unwrap(), tensor(&mut cpu, &x));
        cpu.forward(&step, Pass::default(), |cpu, batch| cpu.logits(batch, &rows, &head)).unwrap();
        cpu.sample(&samplings).unwrap();
        let output = cpu.finish().unwrap();
        assert_eq!(output.samples.len(), 60);
        for (row, found) in output.samples.iter().enumerate() {
            assert_eq!(found.token, by_sorting(&assert_read_off(found, row, row % 21), &samplings[row]));
        }
        assert!(output.scores.iter().map(|score| score.token).eq(1..=100));
        for (row, found) in (63..).zip(&output.scores) {
            assert_read_off(found, row, 2);
        }
    }
}

#[test]
fn a_mask_narrows_the_field_before_top_k_and_leaves_logprobs_alone() {
    let logits: Vec<f32> = (0..40).map(|token| -0.01 * token as f32).collect();
    let masked = Sampling { top_k: 2, allowed: Some(vec![1 << 5, 1 << 1 | 1 << 7]), ..PLAIN };
    assert_eq!(BTreeSet::from_iter(draws(&logits, masked.clone(), 100)), BTreeSet::from([5, 33]));
    let sample = draw(&logits, &Sampling { temperature: 0.0, top_logprobs: 6, ..masked });
    assert_eq!((sample.top[0].0, sample.top[5]), (0, (sample.token, sample.logprob)));
}
