//! The sampler draws the very tokens that the CPU draws.

use baton_kernels::{Device, Pass};
use baton_pages::{CacheDtype, mix};
use baton_protocol::{Adjustment, MAX_TOP_LOGPROBS, Sample, Sampling, Step, Work};

use crate::shapes::Shape;
use crate::{
    LIMITS, cpu, gpu, random, shapes,
    steps::{self, PAGES, TOKENS},
};

fn samples<D: Device>(mut device: D, shape: &Shape, deviation: f32, steps: &[(Step, Vec<Sampling>)]) -> Vec<Sample> {
    let table = device.load_matrix(&[random(1, TOKENS, shape.hidden, 1.0)]).unwrap();
    let head = device.load_matrix(&[random(2, shape.vocab, shape.hidden, deviation)]).unwrap();
    let (mut x, _pool) = (device.tensor(shape.hidden).unwrap(), device.allocate_pool(PAGES, 0).unwrap());
    let run = |(step, samplings): &(Step, Vec<Sampling>)| {
        let forward = |device: &mut D, batch: &D::Batch| {
            device.embed(batch, &table, 1.0, &mut x)?;
            device.logits(batch, &x, &head)
        };
        device.forward(step, Pass::default(), forward).unwrap();
        device.sample(samplings).unwrap();
        let output = device.finish().unwrap();
        [output.samples, output.scores].concat()
    };
    steps.iter().flat_map(run).collect()
}

/// Decodes whose settings are drawn from `seed`. Up to `adjusted` of the tokens have adjustments.
pub(crate) fn varied_step(vocab: usize, seed: u64, decodes: usize, adjusted: u32) -> (Step, Vec<Sampling>) {
    let mut samplings = Vec::new();
    for row in 0..decodes {
        let key = mix(seed, row as u64);
        let pick = |what: u64, choices: u64| (mix(key, what) % choices) as usize;
        let adjust =
            |token| Adjustment { token, penalty: 1.3, bias: [0.0, 2.0, f32::NEG_INFINITY][token as usize % 3] };
        samplings.push(Sampling {
            temperature: [0.0, 0.6, 1.0, 2.5][pick(0, 4)],
            top_k: [0, 0, 1, 3, 40, 1 << 40][pick(1, 6)],
            top_p: [1.0, 0.9, 0.3, 1e-6][pick(2, 4)],
            min_p: [0.0, 0.0, 0.2][pick(3, 3)],
            key,
            adjustments: (0..adjusted).filter(|_| pick(4, 4) > 0).map(adjust).collect(),
            allowed: (pick(6, 3) == 0)
                .then(|| (0..vocab.div_ceil(32)).map(|word| mix(key, word as u64) as u32).collect()),
            top_logprobs: [0, 1, MAX_TOP_LOGPROBS][pick(5, 3)],
        });
    }
    (steps::step(seed, &vec![0; decodes], &[]), samplings)
}

fn assert_same_samples(vocab: usize, deviation: f32) {
    let shape = Shape { vocab, ..shapes::gqa(6, 3, 16) };
    let sizes = [(1, 0), (3, 10), (13, 0), (13, 200), (LIMITS.sequences, 0), (LIMITS.sequences, vocab as u32), (40, 1)];
    let mut steps: Vec<_> =
        (1..).zip(sizes).map(|(seed, (decodes, adjusted))| varied_step(vocab, seed, decodes, adjusted)).collect();
    // A field that is not narrowed is drawn from in another way. These adjustments reach every part, out of order.
    let (step, mut whole) = varied_step(vocab, 8, LIMITS.sequences, vocab as u32);
    for sampling in &mut whole {
        (sampling.top_k, sampling.top_p, sampling.min_p) = (0, 1.0, 0.0);
        sampling.adjustments = sampling.adjustments.iter().rev().step_by(7).copied().collect();
    }
    steps.push((step, whole));
    // Scored rows fill the room for logits several times over, between decodes and a chunk that wants none.
    let chunks = &mut steps[2].0.sequences;
    chunks.extend(steps::step(9, &[], &[(0, 5), (3, 150), (0, 1)]).sequences);
    chunks.iter_mut().rev().take(2).for_each(|chunk| chunk.work = Work::Score { next: 7, top_logprobs: 3 });
    // Beside a float32 cache no CPU rounds its products, which could reorder close logits.
    let expected = samples(cpu(&shape, CacheDtype::Float32), &shape, deviation, &steps);
    let got = samples(gpu(&shape, CacheDtype::Bf16), &shape, deviation, &steps);
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(&expected).enumerate() {
        let choices = |sample: &Sample| [&[(sample.token, sample.logprob)], &sample.top[..]].concat();
        let close = |(a, b): ((u32, f32), (u32, f32))| a.0 == b.0 && (a.1 - b.1).abs() < 1e-3;
        let same = got.top.len() == expected.top.len() && choices(got).into_iter().zip(choices(expected)).all(close);
        assert!(same, "sample {index}: {got:?}, not {expected:?}");
    }
}

#[test]
fn samples_match_the_cpu_in_small_odd_and_large_vocabularies() {
    for vocab in [TOKENS, 5003, 102_400] {
        assert_same_samples(vocab, 0.25);
    }
}

#[test]
fn ties_are_kept_and_broken_as_on_the_cpu() {
    assert_same_samples(5003, 0.0);
}

#[test]
fn logits_that_are_not_numbers_give_tokens_of_the_vocabulary_and_logprobs_that_say_so() {
    let shape = shapes::gqa(6, 3, 16);
    for sample in samples(gpu(&shape, CacheDtype::Bf16), &shape, f32::NAN, &[varied_step(shape.vocab, 1, 40, 10)]) {
        assert!(sample.logprob.is_nan());
        assert!(sample.top.iter().map(|top| top.0).chain([sample.token]).all(|token| (token as usize) < shape.vocab));
    }
}
