//! The residual keeps more bits than other activations.

use baton_kernels::{Device, Pass};
use baton_pages::CacheDtype;
use baton_protocol::{Sample, Sampling};

use crate::shapes::{self, Shape};
use crate::steps::{self, PAGES, TOKENS};
use crate::{cpu, gpu, projection, random};

const ROWS: usize = 8;

/// The samples of two steps, after many additions to the residual that are each under half a step of bf16.
fn samples<D: Device>(mut device: D, hidden: usize) -> Vec<Sample> {
    let [first, added] = [1, 2].map(|seed| device.load_matrix(&[random(seed, TOKENS, hidden, 1.0)]).unwrap());
    let head = device.load_matrix(&[projection(3, TOKENS, hidden)]).unwrap();
    let norm = device.load_vector(&random(4, 1, hidden, 1.0)).unwrap();
    let [mut residual, mut x] = [(); 2].map(|()| device.tensor(hidden).unwrap());
    let _pool = device.allocate_pool(PAGES, 0).unwrap();
    let run = |seed| {
        let forward = |device: &mut D, batch: &D::Batch| {
            device.embed(batch, &first, 1.0, &mut residual)?;
            for _ in 0..512 {
                device.embed(batch, &added, 1.0, &mut x)?;
                device.add_norm(batch, &mut residual, &mut x, 1.0 / 1024.0, &norm, 1e-6)?;
            }
            device.logits(batch, &x, &head)
        };
        device.forward(&steps::step(seed, &[0; ROWS], &[]), Pass::default(), forward).unwrap();
        device.sample(&vec![Sampling::GREEDY; ROWS]).unwrap();
        device.finish().unwrap().samples
    };
    [1, 2].into_iter().flat_map(run).collect()
}

#[test]
fn additions_that_bf16_would_drop_still_add_up() {
    let shape = Shape { vocab: TOKENS, ..shapes::gqa(6, 3, 16) };
    let expected = samples(cpu(&shape, CacheDtype::Bf16), shape.hidden);
    for (got, expected) in samples(gpu(&shape, CacheDtype::Bf16), shape.hidden).iter().zip(&expected) {
        assert!((got.logprob - expected.logprob).abs() < 0.03, "{got:?}, not {expected:?}");
    }
}
