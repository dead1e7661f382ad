//! The residual keeps more bits than other activations.

use baton_kernels::{Device, MoeWeights, Pass};
use baton_pages::CacheDtype;
use baton_protocol::{Sample, Sampling};

use crate::operations::moe_weights;
use crate::shapes::{self, Shape};
use crate::steps::{self, PAGES, TOKENS};
use crate::{cpu, gpu, projection, random};

const ROWS: usize = 8;
const SCALE: f32 = 1.0 / 1024.0;

/// The samples of two steps, after many additions to the residual that are each under half a step of bf16. With
/// `experts`, each is the addition before those.
fn samples<D: Device>(mut device: D, hidden: usize, experts: Option<&MoeWeights>) -> Vec<Sample> {
    let experts = experts.map(|experts| device.load_experts(experts).unwrap());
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
                match &experts {
                    Some(experts) => {
                        device.mix_between_norms(batch, experts, [&mut residual, &mut x], SCALE, [&norm; 2], 1e-6)?
                    }
                    None => device.add_norm(batch, &mut residual, &mut x, SCALE, &norm, 1e-6)?,
                }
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
    let shape = Shape { vocab: TOKENS, moe: shapes::named("tiny_mla").0.moe, ..shapes::gqa(6, 3, 16) };
    let mut silent = moe_weights(&shape).unwrap();
    for mlp in silent.routed.iter_mut().chain(&mut silent.shared) {
        mlp.down = random(0, mlp.down.rows, mlp.down.columns, 0.0);
    }
    let expected = samples(cpu(&shape, CacheDtype::Bf16), shape.hidden, None);
    for experts in [None, Some(&silent)] {
        for (got, expected) in samples(gpu(&shape, CacheDtype::Bf16), shape.hidden, experts).iter().zip(&expected) {
            assert!((got.logprob - expected.logprob).abs() < 0.03, "{got:?}, not {expected:?}");
        }
    }
}
