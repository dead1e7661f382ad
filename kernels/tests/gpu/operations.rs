//! Operations on tensors. Inputs are embedded from random tables, and an output is seen by projecting it at random and
//! caching that in a spare layer, where an error anywhere in a row shows.

use std::sync::Arc;

use baton_kernels::{AttentionKind, Device, GqaOptions, Limits, Mlp, MoeExtras, MoeWeights, Result, cuda::Cuda};
use baton_pages::{CacheDtype, PAGE_TOKENS, Pool, Span, mix};
use baton_protocol::{Scheduled, Step};
use baton_weights::{Dtype, Values, Weight, e4m3};
use half::{bf16, f16};

use crate::{
    LIMITS, cpu, gpu, portable_gpu, projection, random,
    shapes::{self, DENSE_WIDTH, Shape},
    steps::{self, PAGES, TOKENS},
};

const ATTENDED_LAYER: usize = 0;
const SPARE_LAYER: usize = 1;
/// The length of a row's error over the length of the row: a few roundings to bf16.
pub(crate) const TOLERANCE: f32 = 0.02;
/// A rounding before the one to e4m3 moves a few values by a whole step of that.
const FP8_TOLERANCE: f32 = 0.04;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operation {
    Store,
    /// With a bias, and norms of the query and key heads.
    GqaWithOptions,
    Linear,
    Mlp,
    Experts,
    /// With an addition to the residual and its norm on either side, in one call or in three.
    ExpertsAndNorms {
        apart: bool,
    },
    Attention,
}

/// An operation, its weights, and how far a row of its results may be from the CPU's.
pub(crate) struct Case {
    pub operation: Operation,
    /// The inputs of a linear product or of experts.
    pub table: Weight,
    /// The parts of a linear product's matrix, the MLP's two, or the latent's up projection.
    pub matrices: Vec<Vec<Weight>>,
    pub moe_weights: Option<MoeWeights>,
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
    moe_weights: Option<D::Experts>,
    norm: D::Vector,
    second_norm: D::Vector,
    latent_norm: Option<D::Vector>,
    /// The bias, and the two norms.
    gqa_options: [D::Vector; 3],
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

pub(crate) fn moe_weights(shape: &Shape) -> Option<MoeWeights> {
    let (moe, hidden) = (shape.moe.as_ref()?, shape.hidden);
    let mlp = |seed, width| Mlp {
        gate: projection(seed, width, hidden),
        up: projection(seed + 1, width, hidden),
        down: projection(seed + 2, hidden, width),
    };
    let shared = (moe.shared > 0).then(|| mlp(50, moe.shared * moe.width));
    Some(MoeWeights {
        spec: *moe,
        extras: MoeExtras { shared_gate: moe.shared_gate.then(|| projection(42, 1, hidden)), ..MoeExtras::default() },
        router: projection(40, moe.experts, hidden),
        bias: moe.normalise.then(|| stored(random(41, 1, moe.experts, 0.1), Dtype::F32)),
        first_routed: 0,
        routed: (0..moe.experts as u64).map(|expert| mlp(100 + 3 * expert, moe.width)).collect(),
        shared: shared.map(|mlp| Mlp { up: stored(mlp.up, Dtype::Bf16), down: stored(mlp.down, Dtype::Bf16), ..mlp }),
    })
}

impl Case {
    pub(crate) fn new(shape: &Shape, operation: Operation) -> Self {
        let (hidden, heads) = (shape.hidden, shape.attention.heads);
        let matrices = match (operation, shape.attention.kind) {
            (Operation::Mlp, _) => {
                let [gate, up] = [(3, Dtype::F16), (4, Dtype::F32)]
                    .map(|(seed, dtype)| stored(projection(seed, DENSE_WIDTH, hidden), dtype));
                vec![vec![gate, up], vec![stored(projection(5, hidden, DENSE_WIDTH), Dtype::Bf16)]]
            }
            (Operation::Attention, AttentionKind::Mla(mla)) => {
                vec![vec![projection(6, heads * (mla.nope + mla.value), mla.latent)]]
            }
            _ => Vec::new(),
        };
        let moe_weights =
            moe_weights(shape).filter(|_| matches!(operation, Operation::Experts | Operation::ExpertsAndNorms { .. }));
        Self { operation, table: random(2, TOKENS, hidden, 1.0), matrices, moe_weights, tolerance: TOLERANCE }
    }
}

impl<D: Device> Rig<D> {
    fn new(mut device: D, shape: &Shape, case: &Case) -> Result<Self> {
        let (hidden, heads, operation) = (shape.hidden, shape.attention.heads, case.operation);
        let (queries, cached, attended, mla) = match shape.attention.kind {
            AttentionKind::Gqa(gqa) => {
                (heads * gqa.head_size, 2 * gqa.kv_heads * gqa.head_size, heads * gqa.head_size, None)
            }
            AttentionKind::Mla(mla) => {
                (heads * (mla.nope + mla.rope), mla.latent + mla.rope, heads * mla.value, Some(mla))
            }
        };
        let projected = queries + cached;
        let (input, output) = match operation {
            Operation::Store | Operation::Attention | Operation::GqaWithOptions => (projected, attended),
            Operation::Linear => (hidden, case.matrices[0].iter().map(|part| part.rows).sum()),
            Operation::Mlp | Operation::Experts | Operation::ExpertsAndNorms { .. } => (hidden, hidden),
        };
        let matrices = case.matrices.iter().map(|parts| match operation {
            Operation::Attention => device.load_floats(&parts[0]),
            _ => device.load_matrix(parts),
        });
        let matrices = matrices.collect::<Result<_>>()?;
        let gain = |columns| Weight { rows: 1, columns, values: Values::Random { seed: 7, mean: 1.0, deviation: 0.2 } };
        // GQA caches what follows the queries, and MLA the last columns of any row.
        let probed = if mla.is_some() { cached } else { projected };
        let width = projected.max(output).max(hidden).max(2 * DENSE_WIDTH);
        let parts = Parts {
            operation,
            tables: [
                device.load_matrix(&[random(1, TOKENS, input, 1.5)])?,
                device.load_matrix(std::slice::from_ref(&case.table))?,
            ],
            matrices,
            moe_weights: case.moe_weights.as_ref().map(|moe_weights| device.load_experts(moe_weights)).transpose()?,
            norm: device.load_vector(&gain(hidden))?,
            second_norm: device.load_vector(&random(12, 1, hidden, 1.0))?,
            latent_norm: mla.map(|mla| device.load_vector(&gain(mla.latent))).transpose()?,
            gqa_options: [(9, projected), (10, queries / heads), (11, queries / heads)]
                .map(|(seed, len)| device.load_vector(&random(seed, 1, len, 0.7)).unwrap()),
            probe: device.load_matrix(&[projection(8, probed, output)])?,
            tensors: [device.tensor(width)?, device.tensor(width)?, device.tensor(width)?, device.tensor(width)?],
        };
        Ok(Self { pool: device.allocate_pool(PAGES, 0)?, device, parts })
    }

    /// Runs a step on a pool that holds `pages` in each layer, and returns the spare layer.
    fn run(&mut self, step: &Step, pages: &[u8]) -> Vec<u8> {
        let span = |layer: usize| Span { address: self.pool.buffers()[layer].base, len: pages.len() };
        for layer in [ATTENDED_LAYER, SPARE_LAYER] {
            self.pool.write(&[span(layer)], pages).unwrap();
        }
        let output = self.device.step(step, |device, batch| self.parts.forward(device, batch)).unwrap();
        assert_eq!(output.non_finite_rows, [0usize; 0]);
        let mut after = vec![0; pages.len()];
        self.pool.read(&[span(SPARE_LAYER)], &mut after).unwrap();
        after
    }
}

impl<D: Device> Parts<D> {
    fn forward(&mut self, device: &mut D, batch: &D::Batch) -> Result<()> {
        let [x, out, a, b] = &mut self.tensors;
        let store = |device: &mut D, layer, rows: &mut D::Tensor| match &self.latent_norm {
            Some(norm) => device.store_latent(batch, layer, rows, norm),
            None => device.store_gqa(batch, layer, rows, GqaOptions::default()),
        };
        // Only a GPU rounds a scaled embedding, and whatever goes on to FP8 must start from equal inputs.
        let scale = if self.operation == Operation::Mlp { 0.75 } else { 1.0 };
        device.embed(batch, &self.tables[0], scale, x)?;
        match self.operation {
            Operation::Store => return store(device, SPARE_LAYER, x),
            Operation::Linear => {
                device.embed(batch, &self.tables[1], 1.0, a)?;
                device.linear(batch, a, &self.matrices[0], out)?;
            }
            Operation::Mlp => {
                device.norm(batch, x, &self.norm, 0.1, a)?;
                device.linear(batch, a, &self.matrices[0], b)?;
                device.swiglu(batch, b, f32::INFINITY, a)?;
                device.linear(batch, a, &self.matrices[1], out)?;
                device.add_norm(batch, x, out, 0.4, &self.norm, 1e-6)?;
                // The second shows what the first left in the residual.
                device.add_norm(batch, x, out, 1.0, &self.norm, 0.2)?;
            }
            Operation::Experts => {
                device.embed(batch, &self.tables[1], 1.0, out)?;
                device.mix_experts(batch, self.moe_weights.as_ref().unwrap(), out)?;
            }
            Operation::ExpertsAndNorms { apart } => {
                let (experts, norms) = (self.moe_weights.as_ref().unwrap(), [&self.norm, &self.second_norm]);
                device.embed(batch, &self.tables[1], 1.0, out)?;
                if apart {
                    device.add_norm(batch, x, out, 3.0, norms[0], 0.1)?;
                    device.mix_experts(batch, experts, out)?;
                    device.add_norm(batch, x, out, 3.0, norms[1], 0.1)?;
                } else {
                    device.mix_between_norms(batch, experts, [x, out], 3.0, norms, 0.1)?;
                }
                device.add_norm(batch, x, out, 1.0, &self.norm, 0.2)?;
            }
            Operation::GqaWithOptions => {
                let [bias, query_norm, key_norm] = &self.gqa_options;
                let options = GqaOptions { bias: Some(bias), head_norms: Some([query_norm, key_norm]) };
                device.store_gqa(batch, ATTENDED_LAYER, x, options)?;
                device.attend_gqa(batch, ATTENDED_LAYER, x, None, out)?;
            }
            Operation::Attention => {
                if let (Some(up), Some(norm)) = (self.matrices.first(), &self.latent_norm) {
                    device.store_and_attend_mla(batch, ATTENDED_LAYER, (x, norm), None, up, out)?;
                } else {
                    store(device, ATTENDED_LAYER, x)?;
                    device.attend_gqa(batch, ATTENDED_LAYER, x, None, out)?;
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

/// How a cached row is written.
#[derive(Clone, Copy)]
enum RowForm {
    Bf16,
    Fp8Latent,
    /// With heads of this size.
    Fp8Heads(usize),
}

impl RowForm {
    fn new(shape: &Shape, dtype: CacheDtype) -> Self {
        match (dtype, shape.attention.kind) {
            (CacheDtype::Fp8, AttentionKind::Mla(_)) => Self::Fp8Latent,
            (CacheDtype::Fp8, AttentionKind::Gqa(gqa)) => Self::Fp8Heads(gqa.head_size),
            _ => Self::Bf16,
        }
    }
}

/// A layer in which the step's sequences have random pasts, and every other value is NaN.
fn pasts(step: &Step, row_bytes: usize, form: RowForm) -> Vec<u8> {
    let value = |seed: usize, at: usize| Values::random(seed as u64, 0.0, 1.0, at as u64);
    let row = |seed: usize| -> Vec<u8> {
        let values = |count| (0..count).flat_map(move |at| bf16::from_f32(value(seed, at)).to_le_bytes());
        // Codes, and then four scales.
        let quantised = |seed: usize, count: usize| {
            let codes = (0..count as u64).map(move |at| mix(seed as u64, at) as u8);
            let scales = (0..4).flat_map(move |at| (0.008 + 0.002 * value(seed, 100 + at)).to_le_bytes());
            codes.map(|code| if code & 0x7f == 0x7f { 0 } else { code }).chain(scales)
        };
        match form {
            RowForm::Bf16 => values(row_bytes / 2).collect(),
            RowForm::Fp8Latent => quantised(seed, 512).chain(values(64)).collect(),
            RowForm::Fp8Heads(size) => {
                (0..).flat_map(|head| quantised(seed + TOKENS * head, 2 * size)).take(row_bytes).collect()
            }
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

fn values(row: &[u8], form: RowForm) -> Vec<f32> {
    let plain =
        |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()));
    // Codes in runs of `run`, and then a scale for each.
    let quantised = |bytes: &[u8], count: usize, run: usize| {
        let value = |at: usize| e4m3(bytes[at]) * f32::from_le_bytes(bytes[count..].as_chunks().0[at / run]);
        Vec::from_iter((0..count).map(value))
    };
    match form {
        RowForm::Bf16 => plain(row),
        RowForm::Fp8Latent => [quantised(row, 512, 128), plain(&row[528..])].concat(),
        RowForm::Fp8Heads(size) => row.chunks(2 * size + 16).flat_map(|head| quantised(head, 2 * size, size)).collect(),
    }
}

pub(crate) fn relative_error(got: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = got.iter().zip(expected).map(|(got, expected)| (got - expected).powi(2)).sum();
    // A row that should be zero must be so exactly.
    if error == 0.0 { 0.0 } else { (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt() }
}

fn compare_shape(name: &str, operation: Operation) {
    let (shape, dtype) = shapes::named(name);
    let tolerance = if dtype == CacheDtype::Fp8 && operation != Operation::Store { FP8_TOLERANCE } else { TOLERANCE };
    compare(&shape, dtype, &Case { tolerance, ..Case::new(&shape, operation) });
}

pub(crate) fn compare(shape: &Shape, dtype: CacheDtype, case: &Case) {
    let twin = Rig::new(cpu(shape, dtype), shape, case).unwrap();
    let mut rigs = [("best", gpu(shape, dtype)), ("portable", portable_gpu(shape, dtype))]
        .map(|(kernels, device)| (kernels, Rig::new(device, shape, case).unwrap()));
    compare_rigs(twin, &mut rigs, RowForm::new(shape, dtype), case.tolerance);
}

fn compare_rigs<D: Device>(mut twin: Rig<D>, rigs: &mut [(&str, Rig<Cuda>)], form: RowForm, tolerance: f32) {
    let (row_bytes, mut faults) = (twin.pool.buffers()[0].row_bytes, Vec::new());
    for (index, step) in steps::all().iter().enumerate() {
        let before = pasts(step, row_bytes, form);
        let expected = twin.run(step, &before);
        for (kernels, rig) in &mut *rigs {
            let (mut got, mut wrong) = (rig.run(step, &before), Vec::new());
            for (row, slot) in
                steps::sequences(step).flat_map(|(start, end, pages)| slots(pages, start..end)).enumerate()
            {
                let bytes = slot * row_bytes..(slot + 1) * row_bytes;
                let error = relative_error(&values(&got[bytes.clone()], form), &values(&expected[bytes.clone()], form));
                wrong.extend((error > tolerance || error.is_nan()).then_some((row, error)));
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

twins!(cached_rows_match_the_cpu, Store: v2_lite, v3, tiny_mla, converted, tiny_gqa, llama, glm4_fp8, odd_heads_fp8);
twins!(gqa_options_match_the_cpu, GqaWithOptions: tiny_gqa, llama, glm4_fp8, odd_heads_fp8);
twins!(norms_and_dense_products_match_the_cpu, Mlp: v2_lite, tiny_mla, tiny_gqa);
twins!(experts_match_the_cpu, Experts: v2_lite, v3, glm, tiny_mla, thin_experts, shared_gate);
twins!(attention_matches_the_cpu, Attention:
    v2_lite, v3, glm, few_heads, few_heads_fp8, tiny_mla, converted, tiny_gqa, smollm, llama, llama_8b, wide_heads,
    glm4_fp8, odd_heads_fp8);

/// Batch invariance gives every step to the kernels for busy experts, whose blocks take tiles in couples. With four of
/// eight experts to a row, some have an odd number of runs, and of tiles in a run.
#[test]
fn experts_match_the_cpu_with_batch_invariance() {
    let mut odd = shapes::named("v2_lite").0;
    odd.moe.as_mut().unwrap().active = 4;
    for shape in [odd, shapes::named("thin_experts").0] {
        let (case, limits) = (Case::new(&shape, Operation::Experts), Limits { batch_invariant: true, ..LIMITS });
        let twin = Rig::new(cpu(&shape, CacheDtype::Bf16), &shape, &case).unwrap();
        let device = Cuda::new(0, &shape.spec(), CacheDtype::Bf16, limits, true).unwrap();
        compare_rigs(twin, &mut [("best", Rig::new(device, &shape, &case).unwrap())], RowForm::Bf16, TOLERANCE);
    }
}

/// The twin is a GPU, whose three operations each match the CPU. The CPU does not round a norm, and so breaks near ties
/// between experts otherwise.
#[test]
fn experts_between_norms_match_the_three_operations() {
    let compare = |name, open: fn(&Shape, CacheDtype) -> Cuda| {
        let shape = shapes::named(name).0;
        let [twin, rig] = [true, false].map(|apart| {
            let case = Case::new(&shape, Operation::ExpertsAndNorms { apart });
            Rig::new(open(&shape, CacheDtype::Bf16), &shape, &case).unwrap()
        });
        compare_rigs(twin, &mut [(name, rig)], RowForm::Bf16, TOLERANCE);
    };
    for name in ["v2_lite", "v3", "glm", "tiny_mla", "thin_experts", "large_router", "shared_gate"] {
        compare(name, gpu);
    }
    compare("tiny_mla", portable_gpu);
}

/// Each size takes other kernels, and its inputs end in the middle of a run.
#[test]
fn large_products_match_the_cpu() {
    for (hidden, outputs) in [(2056, 9736), (4360, 4600)] {
        let shape = Shape { hidden, ..shapes::gqa(6, 3, 16) };
        let matrices = vec![vec![projection(3, outputs, hidden)]];
        compare(&shape, CacheDtype::Bf16, &Case { matrices, ..Case::new(&shape, Operation::Linear) });
    }
}

#[test]
fn only_the_rows_that_cache_a_nan_are_marked_in_graphs_and_out_of_them() {
    for name in ["llama", "glm4_fp8", "v2_lite", "few_heads_fp8"] {
        let (shape, dtype) = shapes::named(name);
        let mut rig = Rig::new(gpu(&shape, dtype), &shape, &Case::new(&shape, Operation::Store)).unwrap();
        let width = match shape.attention.kind {
            AttentionKind::Gqa(gqa) => (shape.attention.heads + 2 * gqa.kv_heads) * gqa.head_size,
            AttentionKind::Mla(mla) => mla.latent + mla.rope,
        };
        // Tokens 1 and 2 each have one NaN: near the start of the cached values, and at their end.
        let mut table = vec![bf16::ONE; 3 * width];
        (table[2 * width - 500], table[3 * width - 1]) = (bf16::NAN, bf16::NAN);
        let values =
            Values::Stored { dtype: Dtype::Bf16, bytes: table.iter().flat_map(|value| value.to_le_bytes()).collect() };
        rig.parts.tables[0] = rig.device.load_matrix(&[Weight { rows: 3, columns: width, values }]).unwrap();

        let decodes = |tokens: [u32; 3]| {
            Step::from(Vec::from_iter((0..3).map(|row| Scheduled::decode(tokens[row], row, vec![0]))))
        };
        let chunk = Step::from(vec![Scheduled::prefill(&[0, 0, 2, 1], 0, 0, vec![0])]);
        for (step, marked) in
            [(decodes([0, 1, 0]), &[1][..]), (decodes([2, 0, 0]), &[0]), (decodes([0; 3]), &[]), (chunk, &[2, 3])]
        {
            let output = rig.device.step(&step, |device, batch| rig.parts.forward(device, batch)).unwrap();
            assert_eq!(output.non_finite_rows, marked, "{name}");
        }
    }
}

#[test]
fn a_layer_without_all_of_its_ranks_experts_is_refused() {
    let shape = shapes::named("tiny_mla").0;
    let mut layer = moe_weights(&shape).unwrap();
    layer.routed.pop();
    let refusal = gpu(&shape, CacheDtype::Bf16).load_experts(&layer).err().unwrap();
    assert!(refusal.to_string().contains("not their spec's sizes"), "{refusal}");
}
