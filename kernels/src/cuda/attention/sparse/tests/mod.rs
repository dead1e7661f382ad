//! The index pages, the selection and the output against the CPU's, with NaN in every unused slot.
//!
//! Each is compared on equal inputs: the CPU selects from the GPU's pages, and attends to the GPU's selection.

mod rig;

use std::collections::{BTreeSet, HashMap};

use baton_pages::{CacheDtype, PageId};
use baton_protocol::Step;
use half::bf16;

use self::rig::{INDEX_SIZE, LAYER, LIMITS, Layer, Pages, Shape, rows, slot, step};
use crate::{
    Device, IndexQueries, Indexer,
    cpu::Cpu,
    cuda::{Cuda, Target, driver::Address},
};

/// A value that lies between two codes may round either way, which moves a key by up to this share of its length.
const KEY_TOLERANCE: f32 = 0.03;
/// At most one code in this many may do that.
const CODES_PER_FLIP: usize = 500;
/// Scores that are closer than this share of their spread may rank either way, since queries' codes flip too.
const NEAR_TIE: f32 = 0.01;
/// That spread is taken over a row's first positions, fewer than any shape here keeps.
const SPREAD_SAMPLES: usize = 32;
/// The length of a head's error over the length of a typical head: a few roundings to bf16.
const OUTPUT_TOLERANCE: f32 = 0.04;

const V32: Shape = Shape {
    heads: 128,
    latent: 512,
    rope: 64,
    indexer: Indexer { heads: 64, head_size: 128, top_k: 2048, rope_interleaved: false, power_of_two_scales: true },
    dtype: CacheDtype::Bf16,
    distinct_keys: u64::MAX,
};

const SMALL: Shape = Shape {
    heads: 4,
    indexer: Indexer { heads: 20, top_k: 40, rope_interleaved: true, power_of_two_scales: false, ..V32.indexer },
    ..V32
};

fn steps(top_k: usize) -> Vec<Step> {
    let many: Vec<_> = (0..37).map(|index| index * 23).collect();
    vec![
        step(1, &[top_k + 70], &[]),
        step(2, &[0, 63, top_k - 1, top_k, 19_999], &[]),
        // The same graph again, with other lengths and less padding.
        step(3, &[16_384, 1, 700, 0, 129, 5, 4097], &[]),
        step(4, &many, &[]),
        step(5, &[], &[(0, 1)]),
        // Two slabs. Groups of rows straddle chunks, pages, and the position at which choosing starts.
        step(6, &[3, 5000], &[(0, 300), (top_k - 9, 31), (9090, 9), (127, 257)]),
        // These take the expanded form, with masks. The last has its keys in two passes if `top_k` is large.
        step(7, &[3, 5000], &[(0, 90), (top_k * 7 / 4, 600.min(2 * top_k))]),
        step(8, &[5, top_k + 1, 9000], &[]),
    ]
}

/// A check's first fault. Later checks still run, so that one failure names every stage that is wrong.
type Verdict = Result<(), String>;

macro_rules! ensure {
    ($holds:expr, $($fault:tt)*) => {
        let true = $holds else { return Err(format!($($fault)*)) };
    };
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

fn download<const N: usize>(gpu: &Cuda, from: Address, count: usize) -> Vec<[u8; N]> {
    let mut values = vec![[0; N]; count];
    gpu.core.stream.download(from, values.as_flattened_mut()).unwrap();
    values
}

/// What the GPU made of a step.
struct Outcome {
    pages: Pages,
    selected: Vec<Vec<u32>>,
    out: Vec<f32>,
    masked: bool,
    widened: bool,
}

fn run_on_gpu(gpu: &mut Cuda, layer: &mut Layer<Cuda>, shape: Shape, step: &Step, before: &Pages) -> Outcome {
    before.write(&*layer.pool);
    let (mut masked, mut widened) = (false, false);
    gpu.step(step, |gpu, batch| {
        layer.store(gpu, batch)?;
        let [queries, index_queries, _, out] = &mut layer.tensors;
        let index = IndexQueries { queries: index_queries, head_weights: &layer.index };
        (masked, widened) = (batch.attention[0].masked, batch.attention[0].widened.is_some());
        gpu.attend_sparse(batch, LAYER, queries, Some(index), &layer.up, out)?;
        // The result that is checked comes from a selection that is reused.
        layer.store(gpu, batch)?;
        let [queries, .., out] = &mut layer.tensors;
        gpu.linear(batch, queries, &layer.eraser, out)?;
        gpu.attend_sparse(batch, LAYER, queries, None, &layer.up, out)
    })
    .unwrap();
    let (top_k, out) = (shape.indexer.top_k, &layer.tensors[3]);
    let slots = download(gpu, gpu.attention[0].sparse().unwrap().selector.selected.address, step.rows() * top_k);
    let positions = |((last, pages), slots): ((usize, &[PageId]), &[[u8; 4]])| {
        let positions: HashMap<_, _> = pages.iter().copied().zip(0..).collect();
        let position = |slot: u32| positions.get(&(slot / 64)).expect("a slot of another sequence") * 64 + slot % 64;
        slots.iter().take(last + 1).map(|&slot| position(u32::from_le_bytes(slot))).collect()
    };
    let out = download(gpu, out.buffer.address, step.rows() * out.width);
    // The slots of widened chunks are those of the copy.
    let (mut as_selected, mut copies) = (step.clone(), 0..);
    for chunk in as_selected.sequences.iter_mut().skip(step.decode_rows()).filter(|_| widened) {
        chunk.pages = copies.by_ref().take(chunk.pages.len()).collect();
    }
    Outcome {
        masked,
        widened,
        pages: before.clone().read(&*layer.pool),
        selected: rows(&as_selected).into_iter().zip(slots.chunks(top_k)).map(positions).collect(),
        out: out.into_iter().map(|bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
    }
}

fn check_keys(step: &Step, got: &Pages, mut expected: Pages) -> Verdict {
    let mut flips = 0;
    for (row, slot) in rows(step).into_iter().map(|(position, pages)| slot(pages, position)).enumerate() {
        let ((codes, scale), (expected_codes, expected_scale)) = (got.key(slot), expected.key(slot));
        let ratio = f32::from_le_bytes(scale) / f32::from_le_bytes(expected_scale);
        ensure!((ratio - 1.0).abs() < 1e-4, "the scale of key {row} is {ratio} times the CPU's");
        let key = expected.key_values(slot);
        let error = distance(&got.key_values(slot), &key) / dot(&key, &key).sqrt();
        ensure!(error <= KEY_TOLERANCE, "key {row} is off by {error}");
        flips += codes.iter().zip(expected_codes).filter(|(a, b)| a != b).count();
        expected.set_key(slot, codes, scale);
    }
    ensure!(flips <= (step.rows() * INDEX_SIZE).div_ceil(CODES_PER_FLIP), "{flips} codes differ");
    ensure!(got.index == expected.index, "a slot outside the step was written");
    Ok(())
}

/// Two selections may differ only by near ties, and not at all in how they break exact ones.
fn check_selection(row: usize, got: &[u32], expected: &[u32], score: impl Fn(u32) -> f32) -> Verdict {
    ensure!(got.is_sorted_by(|a, b| a < b), "row {row} selects a position twice or out of order");
    if got == expected {
        return Ok(());
    }
    ensure!(got.len() > SPREAD_SAMPLES, "row {row} does not select all that it sees");
    let sample = Vec::from_iter((0..SPREAD_SAMPLES as u32).map(&score));
    let mean = sample.iter().sum::<f32>() / SPREAD_SAMPLES as f32;
    let spread = distance(&sample, &[mean; SPREAD_SAMPLES]) / (SPREAD_SAMPLES as f32).sqrt();
    let [got, expected] = [got, expected].map(|positions| BTreeSet::from_iter(positions.iter().copied()));
    let dropped = Vec::from_iter(expected.difference(&got).map(|&position| (position, score(position))));
    for (added, worse) in got.difference(&expected).map(|&position| (position, score(position))) {
        for &(dropped, better) in &dropped {
            // Different keys can both score 0, where a rounding decides whether a head counts.
            let near = (better != worse || better == 0.0) && (better - worse).abs() <= NEAR_TIE * spread;
            ensure!(near, "row {row} keeps {added} ({worse}) instead of {dropped} ({better}); the spread is {spread}");
        }
    }
    Ok(())
}

fn check_output(shape: Shape, got: &[f32], expected: &[Vec<f32>]) -> Verdict {
    let value = shape.mla().value;
    for (row, (got, expected)) in got.chunks(shape.heads * value).zip(expected).enumerate() {
        let typical = dot(expected, expected) / shape.heads as f32;
        for (head, (got, expected)) in got.chunks(value).zip(expected.chunks(value)).enumerate() {
            let error = distance(got, expected) / typical.max(dot(expected, expected)).sqrt();
            ensure!(error <= OUTPUT_TOLERANCE, "head {head} of row {row} is off by {error}");
        }
    }
    Ok(())
}

fn faults(
    cpu: &mut Cpu,
    layer: &mut Layer<Cpu>,
    shape: Shape,
    step: &Step,
    before: &Pages,
    got: &Outcome,
) -> Vec<String> {
    let mut faults = Vec::new();
    before.write(&*layer.pool);
    cpu.step(step, |cpu, batch| {
        layer.store(cpu, batch)?;
        faults.extend(check_keys(step, &got.pages, before.clone().read(&*layer.pool)).err());
        got.pages.write(&*layer.pool);

        let [queries, index_queries, _, out] = &mut layer.tensors;
        let selected = cpu.select(batch, LAYER, index_queries, &layer.index)?;
        let (index_queries, index) = (Cpu::values(batch, index_queries)?, Cpu::values(batch, &layer.index)?);
        let verdict = rows(step).into_iter().enumerate().try_for_each(|(row, (_, pages))| {
            check_selection(row, &got.selected[row], &selected[row], |position| {
                let key = got.pages.key_values(slot(pages, position as usize));
                let heads = index_queries[row].chunks(INDEX_SIZE).zip(&index[row][INDEX_SIZE..]);
                heads.map(|(query, weight)| weight * dot(query, &key).max(0.0)).sum()
            })
        });
        faults.extend(verdict.err());

        cpu.set_selection(&got.selected);
        cpu.attend_sparse(batch, LAYER, queries, None, &layer.up, out)?;
        faults.extend(check_output(shape, &got.out, &Cpu::values(batch, out)?).err());
        Ok(())
    })
    .unwrap();
    faults
}

fn compare(shape: Shape, target: fn(u32) -> Target) {
    let spec = shape.spec();
    let mut cpu = Cpu::new(4, &spec, shape.dtype, LIMITS).unwrap();
    let mut gpu = Cuda::with_target(0, &spec, shape.dtype, LIMITS, true, target).unwrap();
    let (mut on_cpu, mut on_gpu) = (Layer::new(&mut cpu, shape).unwrap(), Layer::new(&mut gpu, shape).unwrap());
    let mut all = Vec::new();
    for (index, step) in steps(shape.indexer.top_k).iter().enumerate() {
        let before = Pages::before(shape, step);
        let [got, again] = [(); 2].map(|()| run_on_gpu(&mut gpu, &mut on_gpu, shape, step, &before));
        let mut faults = faults(&mut cpu, &mut on_cpu, shape, step, &before, &got);
        faults.extend((got.selected != again.selected || got.out != again.out).then(|| "a second run differs".into()));
        if shape.latent == V32.latent && matches!(index, 5 | 6) && got.masked != (index == 6) {
            faults.push("it took the other form".into());
        }
        let widens = shape.dtype == CacheDtype::Fp8 && shape.heads == V32.heads && gpu.core.target.hopper;
        if index == 5 && got.widened != widens {
            faults.push("it read the other kind of pages".into());
        }
        all.extend(faults.iter().map(|fault| format!("step {index}: {fault}")));
    }
    assert!(all.is_empty(), "{}", all.join("\n"));
}

macro_rules! shapes {
    ($($name:ident: $shape:expr,)*) => {
        mod best_kernels_match_the_cpu {
            use super::*;
            $(#[test]
            fn $name() {
                compare($shape, Target::best);
            })*
        }

        mod portable_kernels_match_the_cpu {
            use super::*;
            $(#[test]
            fn $name() {
                compare($shape, Target::portable);
            })*
        }
    };
}

shapes! {
    v32_bf16: V32,
    v32_fp8: Shape { dtype: CacheDtype::Fp8, ..V32 },
    small_bf16: SMALL,
    small_fp8: Shape { dtype: CacheDtype::Fp8, ..SMALL },
    part_of_a_head_tile: Shape { heads: 20, dtype: CacheDtype::Fp8, indexer: Indexer { top_k: 200, ..V32.indexer }, ..V32 },
    odd_sizes: Shape { latent: 112, rope: 48, indexer: Indexer { heads: 3, top_k: 33, ..V32.indexer }, ..SMALL },
    many_ties: Shape { distinct_keys: 7, indexer: Indexer { top_k: 300, ..SMALL.indexer }, ..SMALL },
}
