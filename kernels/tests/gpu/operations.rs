//! Operations on tensors. Inputs are embedded from random tables, and an output is seen by projecting it at random and
//! caching that in a spare layer, where an error anywhere in a row shows.

use std::sync::Arc;

use baton_geometry::{Attention, Dtype, Geometry, Values, Weight};
use baton_kernels::{Device, Mixture, Mlp, Result};
use baton_pages::{CacheDtype, PAGE_TOKENS, Pool, Span, mix};
use baton_protocol::Step;
use half::{bf16, f16};

use crate::{
    cpu, gpu, portable_gpu, projection, random, shapes,
    steps::{self, PAGES, TOKENS},
};

const ATTENDED_LAYER: usize = 0;
const SPARE_LAYER: usize = 1;
/// The length of a row's error over the length of the row: a few roundings to bf16.
const TOLERANCE: f32 = 0.02;
/// A rounding before the one to e4m3 moves a few values by a whole step of that.
const FP8_TOLERANCE: f32 = 0.04;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operation {
    Store,
    Linear,
    Mlp,
    Experts,
    Attention,
}

/// An operation, its weights, and how far a row of its results may be from the CPU's.
pub(crate) struct Case {
    pub operation: Operation,
    /// The inputs of a linear product or of experts.
    pub table: Weight,
    /// The parts of a linear product's matrix, the MLP's two, or the latent's up projection.
    pub matrices: Vec<Vec<Weight>>,
    pub mixture: Option<Mixture>,
    pub tolerance: f32,
}

struct Rig<D: Device> {
    device: D,
    pool: Arc<dyn Pool>,
    parts: Parts<D>,
}

struct Parts<D: Device> {
    operation: Operation,
    tables: [D::Matrix; 2],
    matrices: Vec<D::Matrix>,
    mixture: Option<D::Mixture>,
    norm: D::Vector,
    latent_norm: Option<D::Vector>,
    probe: D::Matrix,
    tensors: [D::Tensor; 4],
}

/// The same values in a checkpoint's type.
pub(crate) fn stored(weight: Weight, dtype: Dtype) -> Weight {
    let Values::Random { seed, mean, deviation } = weight.values else { return weight };
    let values =
        (0..weight.rows * weight.columns).map(|at| bf16::from_f32(Values::random(seed, mean, deviation, at as u64)));
    let bytes: Vec<u8> = match dtype {
        Dtype::Bf16 => values.flat_map(bf16::to_le_bytes).collect(),
        Dtype::F16 => values.flat_map(|value| f16::from_f32(value.to_f32()).to_le_bytes()).collect(),
        Dtype::F32 => values.flat_map(|value| value.to_f32().to_le_bytes()).collect(),
    };
    Weight { values: Values::Stored { dtype, bytes: bytes.into() }, ..weight }
}

fn mixture(geometry: &Geometry) -> Option<Mixture> {
    let (moe, hidden) = (geometry.moe.as_ref()?, geometry.hidden);
    let mlp = |seed, width| Mlp {
        gate: projection(seed, width, hidden),
        up: projection(seed + 1, width, hidden),
        down: projection(seed + 2, hidden, width),
    };
    let shared = (moe.shared > 0).then(|| mlp(50, moe.shared * moe.width));
    Some(Mixture {
        router: projection(40, moe.experts, hidden),
        bias: moe.normalise.then(|| stored(random(41, 1, moe.experts, 0.1), Dtype::F32)),
        first_routed: 0,
        routed: (0..moe.experts as u64).map(|expert| mlp(100 + 3 * expert, moe.width)).collect(),
        shared: shared.map(|mlp| Mlp { up: stored(mlp.up, Dtype::Bf16), down: stored(mlp.down, Dtype::Bf16), ..mlp }),
    })
}

impl Case {
    pub(crate) fn new(geometry: &Geometry, operation: Operation) -> Self {
        let &Geometry { hidden, heads, dense_width, .. } = geometry;
        let matrices = match (operation, geometry.attention) {
            (Operation::Mlp, _) => {
                let [gate, up] = [(3, Dtype::F16), (4, Dtype::F32)]
                    .map(|(seed, dtype)| stored(projection(seed, dense_width, hidden), dtype));
                vec![vec![gate, up], vec![stored(projection(5, hidden, dense_width), Dtype::Bf16)]]
            }
            (Operation::Attention, Attention::Mla(mla)) => {
                vec![vec![projection(6, heads * (mla.nope + mla.value), mla.latent)]]
            }
            _ => Vec::new(),
        };
        let mixture = mixture(geometry).filter(|_| operation == Operation::Experts);
        Self { operation, table: random(2, TOKENS, hidden, 1.0), matrices, mixture, tolerance: TOLERANCE }
    }
}

impl<D: Device> Rig<D> {
    fn new(mut device: D, geometry: &Geometry, case: &Case) -> Result<Self> {
        let (&Geometry { hidden, heads, dense_width, .. }, operation) = (geometry, case.operation);
        let (queries, cached, attended, mla) = match geometry.attention {
            Attention::Gqa(gqa) => {
                (heads * gqa.head_size, 2 * gqa.kv_heads * gqa.head_size, heads * gqa.head_size, None)
            }
            Attention::Mla(mla) => (heads * (mla.nope + mla.rope), mla.latent + mla.rope, heads * mla.value, Some(mla)),
        };
        let projected = queries + cached;
        let (input, output) = match operation {
            Operation::Store | Operation::Attention => (projected, attended),
            Operation::Linear => (hidden, case.matrices[0].iter().map(|part| part.rows).sum()),
            Operation::Mlp | Operation::Experts => (hidden, hidden),
        };
        let matrices = case.matrices.iter().map(|parts| match operation {
            Operation::Attention => device.load_up(&parts[0]),
            _ => device.load_matrix(parts),
        });
        let matrices = matrices.collect::<Result<_>>()?;
        let gain = |columns| Weight { rows: 1, columns, values: Values::Random { seed: 7, mean: 1.0, deviation: 0.2 } };
        // GQA caches what follows the queries, and MLA the last columns of any row.
        let probed = if mla.is_some() { cached } else { projected };
        let width = projected.max(output).max(hidden).max(2 * dense_width);
        let parts = Parts {
            operation,
            tables: [
                device.load_matrix(&[random(1, TOKENS, input, 1.5)])?,
                device.load_matrix(std::slice::from_ref(&case.table))?,
            ],
            matrices,
            mixture: case.mixture.as_ref().map(|mixture| device.load_mixture(mixture)).transpose()?,
            norm: device.load_vector(&gain(hidden))?,
            latent_norm: mla.map(|mla| device.load_vector(&gain(mla.latent))).transpose()?,
            probe: device.load_matrix(&[projection(8, probed, output)])?,
            tensors: [device.tensor(width)?, device.tensor(width)?, device.tensor(width)?, device.tensor(width)?],
        };
        Ok(Self { pool: device.allocate_pool(PAGES)?, device, parts })
    }

    /// Runs a step on a pool that holds `pages` in each layer, and returns the spare layer.
    fn run(&mut self, step: &Step, pages: &[u8]) -> Vec<u8> {
        let span = |layer: usize| Span { address: self.pool.buffers()[layer].base, len: pages.len() };
        for layer in [ATTENDED_LAYER, SPARE_LAYER] {
            self.pool.write(&[span(layer)], pages).unwrap();
        }
        self.device.step(step, |device, batch| self.parts.forward(device, batch)).unwrap();
        let mut after = vec![0; pages.len()];
        self.pool.read(&[span(SPARE_LAYER)], &mut after).unwrap();
        after
    }
}

impl<D: Device> Parts<D> {
    fn forward(&mut self, device: &mut D, batch: &D::Batch) -> Result<()> {
        let [x, out, a, b] = &mut self.tensors;
        let store = |device: &mut D, layer, rows: &D::Tensor| match &self.latent_norm {
            Some(norm) => device.store_latent(batch, layer, rows, norm),
            None => device.store_gqa(batch, layer, rows),
        };
        device.embed(batch, &self.tables[0], x)?;
        match self.operation {
            Operation::Store => return store(device, SPARE_LAYER, x),
            Operation::Linear => {
                device.embed(batch, &self.tables[1], a)?;
                device.linear(batch, a, &self.matrices[0], out)?;
            }
            Operation::Mlp => {
                device.norm(batch, x, &self.norm, a)?;
                device.linear(batch, a, &self.matrices[0], b)?;
                device.swiglu(batch, b, a)?;
                device.linear(batch, a, &self.matrices[1], out)?;
                device.add_norm(batch, x, out, &self.norm)?;
                // The second shows what the first left in the residual.
                device.add_norm(batch, x, out, &self.norm)?;
            }
            Operation::Experts => {
                device.embed(batch, &self.tables[1], out)?;
                device.mix_experts(batch, self.mixture.as_ref().unwrap(), out)?;
            }
            Operation::Attention => {
                store(device, ATTENDED_LAYER, x)?;
                match self.matrices.first() {
                    Some(up) => device.attend_mla(batch, ATTENDED_LAYER, x, up, out)?,
                    None => device.attend_gqa(batch, ATTENDED_LAYER, x, out)?,
                }
            }
        }
        device.linear(batch, out, &self.probe, a)?;
        store(device, SPARE_LAYER, a)
    }
}

/// The pool's rows that hold `positions` of a sequence.
fn slots(pages: &[u32], positions: std::ops::Range<usize>) -> impl Iterator<Item = usize> {
    positions.map(|position| pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS)
}

/// A layer in which the step's sequences have random pasts, and every other value is NaN.
fn pasts(step: &Step, row_bytes: usize, dtype: CacheDtype) -> Vec<u8> {
    let value = |seed: usize, at: usize| Values::random(seed as u64, 0.0, 1.0, at as u64);
    let row = |seed: usize| -> Vec<u8> {
        let values = |count| (0..count).flat_map(move |at| bf16::from_f32(value(seed, at)).to_le_bytes());
        let codes =
            (0..512).map(|at| mix(seed as u64, at) as u8).map(|code| if code & 0x7f == 0x7f { 0 } else { code });
        let scales = (0..4).flat_map(|at| (0.008 + 0.002 * value(seed, 100 + at)).to_le_bytes());
        if dtype == CacheDtype::Fp8 {
            codes.chain(scales).chain(values(64)).collect()
        } else {
            values(row_bytes / 2).collect()
        }
    };
    let (rows, mut layer) = (Vec::from_iter((0..TOKENS).map(row)), vec![0xff; PAGES * PAGE_TOKENS * row_bytes]);
    for slot in steps::sequences(step).flat_map(|(start, _, pages)| slots(pages, 0..start)) {
        layer[slot * row_bytes..][..row_bytes].copy_from_slice(&rows[mix(0, slot as u64) as usize % TOKENS]);
    }
    // One row's past may be another's work.
    for slot in steps::sequences(step).flat_map(|(start, end, pages)| slots(pages, start..end)) {
        layer[slot * row_bytes..][..row_bytes].fill(0xff);
    }
    layer
}

fn values(row: &[u8], dtype: CacheDtype) -> Vec<f32> {
    let (latent, rest) = row.split_at(if dtype == CacheDtype::Fp8 { 528 } else { 0 });
    let dequantise = |(at, &code): (usize, &u8)| {
        let bits = u32::from(code & 0x80) << 24 | u32::from(code & 0x7f) << 20;
        f32::from_bits(bits) * 2f32.powi(120) * f32::from_le_bytes(latent[512..].as_chunks().0[at / 128])
    };
    let rest = rest.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
    latent.iter().take(512).enumerate().map(dequantise).chain(rest).collect()
}

fn relative_error(got: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = got.iter().zip(expected).map(|(got, expected)| (got - expected).powi(2)).sum();
    // A row that should be zero must be so exactly.
    if error == 0.0 { 0.0 } else { (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt() }
}

fn compare_shape(shape: &str, operation: Operation) {
    let (geometry, dtype) = shapes::named(shape);
    let tolerance = if dtype == CacheDtype::Fp8 && operation != Operation::Store { FP8_TOLERANCE } else { TOLERANCE };
    compare(&geometry, dtype, &Case { tolerance, ..Case::new(&geometry, operation) });
}

pub(crate) fn compare(geometry: &Geometry, dtype: CacheDtype, case: &Case) {
    let mut twin = Rig::new(cpu(geometry, dtype), geometry, case).unwrap();
    let mut rigs = [("best", gpu(geometry, dtype)), ("portable", portable_gpu(geometry, dtype))]
        .map(|(kernels, device)| (kernels, Rig::new(device, geometry, case).unwrap()));
    let (row_bytes, mut faults) = (twin.pool.buffers()[0].row_bytes, Vec::new());
    for (index, step) in steps::all().iter().enumerate() {
        let before = pasts(step, row_bytes, dtype);
        let expected = twin.run(step, &before);
        for (kernels, rig) in &mut rigs {
            let (mut got, mut wrong) = (rig.run(step, &before), Vec::new());
            for (row, slot) in
                steps::sequences(step).flat_map(|(start, end, pages)| slots(pages, start..end)).enumerate()
            {
                let bytes = slot * row_bytes..(slot + 1) * row_bytes;
                let error =
                    relative_error(&values(&got[bytes.clone()], dtype), &values(&expected[bytes.clone()], dtype));
                wrong.extend((error > case.tolerance || error.is_nan()).then_some((row, error)));
                got[bytes.clone()].copy_from_slice(&before[bytes]);
            }
            if !wrong.is_empty() {
                faults.push(format!(
                    "{kernels}, step {index}: {} rows differ: {:?}",
                    wrong.len(),
                    &wrong[..wrong.len().min(4)]
                ));
            }
            if got != before {
                faults.push(format!("{kernels}, step {index}: a row outside the step was written"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

macro_rules! twins {
    ($claim:ident, $operation:ident: $($shape:ident),*) => {
        mod $claim {
            $(#[test]
            fn $shape() {
                super::compare_shape(stringify!($shape), super::Operation::$operation);
            })*
        }
    };
}

twins!(cached_rows_match_the_cpu, Store: v2_lite, v3, tiny_mla, converted, tiny_gqa, llama);
twins!(norms_and_dense_products_match_the_cpu, Mlp: v2_lite, tiny_mla, tiny_gqa);
twins!(experts_match_the_cpu, Experts: v2_lite, v3, glm, tiny_mla, thin_experts);
twins!(attention_matches_the_cpu, Attention:
    v2_lite, v3, glm, few_heads, few_heads_fp8, tiny_mla, converted, tiny_gqa, smollm, llama);

/// The first's shared experts are a second bank. The others have one, and in some steps no row chooses from it.
#[test]
fn experts_that_another_device_holds_add_nothing() {
    for (shape, held) in [("tiny_mla", 6..12), ("glm", 16..32), ("glm", 63..64)] {
        let (geometry, dtype) = shapes::named(shape);
        let mut case = Case::new(&geometry, Operation::Experts);
        let mixture = case.mixture.as_mut().unwrap();
        (mixture.first_routed, mixture.routed) = (held.start, mixture.routed[held].to_vec());
        compare(&geometry, dtype, &case);
    }
}
