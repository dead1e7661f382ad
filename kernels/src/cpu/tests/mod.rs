//! Each operation against plain float64 loops, in every instruction set that this processor has.

mod attention;
mod experts;
mod products;
mod quantised;
mod reference;
mod refusals;
mod rig;
mod sampling;

use baton_pages::CacheDtype;
use baton_protocol::{Scheduled, Step};
use baton_weights::{Dtype, Values, Weight};
use half::{bf16, f16};

use super::Cpu;
use super::batch::Batch;
use super::memory::Tensor;
use super::simd::Isa;
use crate::{AttentionKind, AttentionSpec, Device, DeviceSpec, Gqa, Limits, Rope};

const LIMITS: Limits = Limits { rows: 256, sequences: 64, context: 1024, batch_invariant: false };

type Rows<T = f32> = Vec<Vec<T>>;

fn isas() -> Vec<Isa> {
    Isa::available().collect()
}

/// Values of mean 0 and the given deviation.
fn random(seed: u64, deviation: f32, len: usize) -> Vec<f32> {
    (0..len as u64).map(|index| Values::random(baton_pages::mix(seed, 0), 0.0, deviation, index)).collect()
}

fn random_rows(seed: u64, rows: usize, columns: usize) -> Rows {
    random(seed, 1.0, rows * columns).chunks(columns).map(<[f32]>::to_vec).collect()
}

/// A random weight at an odd address, and the values that it stands for.
fn weight(seed: u64, dtype: Dtype, rows: usize, columns: usize) -> (Weight, Rows<f64>) {
    let (mut bytes, mut exact) = (vec![0], Vec::new());
    for value in random(seed, (columns as f32).sqrt().recip(), rows * columns) {
        let (stored, value) = match dtype {
            Dtype::Bf16 => (bf16::from_f32(value).to_le_bytes().to_vec(), bf16::from_f32(value).to_f64()),
            Dtype::F16 => (f16::from_f32(value).to_le_bytes().to_vec(), f16::from_f32(value).to_f64()),
            Dtype::F32 => (value.to_le_bytes().to_vec(), value.into()),
        };
        bytes.extend(stored);
        exact.push(value);
    }
    let values = Values::Stored { dtype, bytes: bytes::Bytes::from(bytes).slice(1..) };
    (Weight { rows, columns, values }, exact.chunks(columns).map(<[f64]>::to_vec).collect())
}

fn wide(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    (0..a.len()).map(|index| a[index] * b[index]).sum()
}

fn times(matrix: &[Vec<f64>], x: &[f64]) -> Vec<f64> {
    matrix.iter().map(|row| dot(row, x)).collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
        let error = (f64::from(found) - expected).abs();
        assert!(error <= tolerance * expected.abs().max(1.0), "value {index} is {found}, not {expected}");
    }
}

fn attention(heads: usize, kind: AttentionKind, rotated: usize, interleaved: bool) -> AttentionSpec {
    let frequencies = (0..rotated / 2).map(|pair| 1000f32.powf(-2.0 * pair as f32 / rotated as f32)).collect();
    let rope = Rope { frequencies, amplitude: 1.1, interleaved };
    AttentionSpec { heads, kind, softmax_scale: 0.3, rope, norm_eps: 1e-3 }
}

fn small_attention() -> AttentionSpec {
    attention(2, AttentionKind::Gqa(Gqa::plain(1, 16)), 16, false)
}

/// Layer 1 has this attention. Layer 0 has another, so that neither's sizes or rope can stand in for the other's.
fn spec_with(attention: &AttentionSpec) -> DeviceSpec {
    let mut spec = DeviceSpec { vocab: 101, ..DeviceSpec::default() };
    spec.add_layer(&small_attention(), false);
    spec.add_layer(attention, attention.indexer().is_ok());
    spec
}

fn small_spec() -> DeviceSpec {
    spec_with(&small_attention())
}

/// A device for operations that leave the pool alone.
fn cpu(isa: Isa, threads: usize, spec: &DeviceSpec) -> Cpu {
    let mut cpu = Cpu::with_isa(isa, threads, spec, CacheDtype::Float32, LIMITS).unwrap();
    cpu.allocate_pool(4, 0).unwrap();
    cpu
}

fn tensor(cpu: &mut Cpu, rows: &[Vec<f32>]) -> Tensor {
    let mut tensor = cpu.tensor(rows[0].len()).unwrap();
    let grid = tensor.write(rows.len(), rows[0].len()).unwrap();
    grid.into_rows().zip(rows).for_each(|(row, values)| row.copy_from_slice(values));
    tensor
}

fn rows_of(tensor: &Tensor, rows: usize) -> Rows {
    let grid = tensor.read(rows, tensor.width()).unwrap();
    (0..rows).map(|row| grid.row(row).to_vec()).collect()
}

/// Runs `operation` on `x` in a step of one chunk, whose tokens count up, and returns what it left in `x`.
fn run(
    cpu: &mut Cpu,
    x: &[Vec<f32>],
    operation: impl FnOnce(&mut Cpu, &Batch, &mut Tensor) -> crate::Result<()>,
) -> Rows {
    let chunk = Scheduled::prefill(&Vec::from_iter((0..x.len() as u32).map(|row| row % 101)), 0, 0, vec![0, 1, 2, 3]);
    let mut values = tensor(cpu, x);
    let step = Step::from(vec![chunk]);
    cpu.step(&step, |cpu, batch| operation(cpu, batch, &mut values)).unwrap();
    rows_of(&values, x.len())
}
