//! Products with quantised weights, against the CPU's.

use baton_kernels::{Device, Mlp, MoeSpec};
use baton_pages::{CacheDtype, mix};
use baton_weights::{Codes, Dtype, FP8_BLOCK, Quantised, Scheme, StaticScale, Values, Weight};
use half::bf16;

use crate::{
    gpu,
    operations::{Case, Operation, compare, stored},
    projection,
    shapes::{self, Shape},
    steps::TOKENS,
};

const FP8: Scheme = Scheme::Fp8 { power_of_two_scales: false };
const UE8M0: Scheme = Scheme::Fp8 { power_of_two_scales: true };
const INT4: Scheme = int4_in(32, false);
/// The GPU rounds an expert's inner values to e4m3, which moves them by 2.7% on average, and the CPU does not.
const FP8_EXPERTS_TOLERANCE: f32 = 0.06;

const fn int4_in(group: usize, zero_points: bool) -> Scheme {
    Scheme::Int4 { group, zero_points }
}

/// Inputs that FP8 holds exactly: whole numbers up to `most`, times a power of two that changes with the row and the
/// block. Up to 7 they are exact under either kind of scale, and up to 5 only under one that is a power of two.
fn exact_table(hidden: usize, most: u64) -> Weight {
    let value = |at: usize| {
        let (block, column) = (at - at % hidden % FP8_BLOCK, at % hidden % FP8_BLOCK);
        let number = if column == 0 { most as f32 } else { (mix(1, at as u64) % (2 * most + 1)) as f32 - most as f32 };
        bf16::from_f32(number / (4 << (mix(2, block as u64) % 3)) as f32).to_le_bytes()
    };
    let values = Values::Stored { dtype: Dtype::Bf16, bytes: (0..TOKENS * hidden).flat_map(value).collect() };
    Weight { rows: TOKENS, columns: hidden, values }
}

/// A projection whose scales differ widely. The seed says whether it is dummy or stored, and its scales' type.
fn quantised(scheme: Scheme, is_static: bool, seed: u64, rows: usize, columns: usize) -> Weight {
    let (down, across) = scheme.blocks(rows, columns);
    let size = (columns as f32).sqrt().recip() / scheme.random_magnitude();
    // Dummy int4 codes average -0.5, which scales of one sign would add up.
    let (mean, deviation) = if matches!(scheme, Scheme::Int4 { .. }) { (0.0, size) } else { (size, size / 3.0) };
    let scales = Weight { rows: down, columns: across, values: Values::Random { seed, mean, deviation } };
    let words = (0..scheme.code_bytes(rows * columns) as u64 / 8).map(|index| scheme.random_word(seed, index));
    let (codes, scales) = match [None, Some(Dtype::Bf16), Some(Dtype::F32), Some(Dtype::F16)][seed as usize % 4] {
        None => (Codes::Random { seed }, scales),
        Some(dtype) => (Codes::Stored(words.flat_map(u64::to_le_bytes).collect()), stored(scales, dtype)),
    };
    // Stored ones take every zero point, and FP4's scales from zero, through subnormals, to about 2.
    let (least, count) = match scheme {
        Scheme::Nvfp4 => (0, 0x44),
        Scheme::Mxfp4 => (121, 8),
        _ => (0, 16),
    };
    let group_bytes = scheme.byte_group().map(|_| match codes {
        Codes::Random { .. } => Codes::Random { seed: !seed },
        Codes::Stored(_) => {
            let bytes = 0..(rows * scheme.row_group_bytes(columns)) as u64;
            Codes::Stored(bytes.map(|at| least + (mix(!seed, at) % count) as u8).collect())
        }
    });
    // A gate and its up, whose seeds differ only in the last digit, have one input.
    let input =
        StaticScale { scale: 0.012 + (seed / 10 % 3) as f32 * 0.003, zero_point: (seed / 10 % 5) as i8 * 9 - 20 };
    let input = is_static.then_some(input);
    Weight {
        rows,
        columns,
        values: Values::Quantised(Box::new(Quantised { scheme, codes, scales, group_bytes, input })),
    }
}

fn case(shape: &Shape, scheme: Scheme, operation: Operation) -> Case {
    let case = Case::new(shape, operation);
    let tolerance = if operation == Operation::Experts { FP8_EXPERTS_TOLERANCE } else { case.tolerance };
    match scheme {
        Scheme::Fp8 { power_of_two_scales } => {
            Case { table: exact_table(shape.hidden, if power_of_two_scales { 5 } else { 7 }), tolerance, ..case }
        }
        Scheme::Fp8Rows => Case { table: exact_table(shape.hidden, 7), tolerance, ..case },
        Scheme::Int4 { .. } | Scheme::Nvfp4 | Scheme::Mxfp4 | Scheme::Int8 => case,
    }
}

/// The second and third parts share a product, and the others cannot.
fn compare_linear(scheme: Scheme, is_static: bool) {
    for shape in shapes::quantised() {
        let part = |seed, rows| quantised(scheme, is_static, seed, rows, shape.hidden);
        let parts = vec![part(1, 40), part(10, 144), part(12, 376), projection(3, 24, shape.hidden), part(23, 24)];
        let case = Case { matrices: vec![parts], ..case(&shape, scheme, Operation::Linear) };
        compare(&shape, CacheDtype::Bf16, &case);
    }
}

/// As in Kimi, int4 is only for routed experts. One of those stays in bf16, so that expert groups follow one another.
fn compare_experts(scheme: Scheme, is_static: bool) {
    for shape in shapes::quantised() {
        let mut case = case(&shape, scheme, Operation::Experts);
        let moe_weights = case.moe_weights.as_mut().unwrap();
        let shared = moe_weights.shared.iter_mut().filter(|_| scheme != INT4);
        for (expert, Mlp { gate, up, down }) in (0..).zip(moe_weights.routed.iter_mut().chain(shared)) {
            if expert == 2 {
                continue;
            }
            for (seed, weight) in [(10 * expert, gate), (10 * expert + 1, up), (10 * expert + 12, down)] {
                *weight = quantised(scheme, is_static, seed, weight.rows, weight.columns);
            }
        }
        compare(&shape, CacheDtype::Bf16, &case);
    }
}

macro_rules! each_scheme {
    ($claim:ident, $compare:ident) => {
        each_scheme!($claim, $compare: fp8(FP8, false), ue8m0(UE8M0, false), int4(INT4, false),
            fp8_rows(Scheme::Fp8Rows, false), nvfp4(Scheme::Nvfp4, false), mxfp4(Scheme::Mxfp4, false),
            int4_in_64(int4_in(64, false), false), int4_in_rows(int4_in(3200, false), false),
            zero_points_in_16(int4_in(16, true), false), zero_points_in_128(int4_in(128, true), false),
            dynamic_int8(Scheme::Int8, false), static_int8(Scheme::Int8, true));
    };
    ($claim:ident, $compare:ident: $($name:ident $arguments:tt),*) => {
        mod $claim {
            use super::*;
            $(#[test]
            fn $name() {
                $compare $arguments;
            })*
        }
    };
}

each_scheme!(stacked_products_match_the_cpu, compare_linear);
each_scheme!(experts_match_the_cpu, compare_experts);

/// So many outputs fill a card with tasks of two tiles, and the last task has only one.
#[test]
fn large_fp8_products_match_the_cpu() {
    let [_, shape] = shapes::quantised();
    for scheme in [FP8, UE8M0, Scheme::Fp8Rows] {
        let parts =
            Vec::from([(10, 144), (12, 5848)].map(|(seed, rows)| quantised(scheme, false, seed, rows, shape.hidden)));
        compare(&shape, CacheDtype::Bf16, &Case { matrices: vec![parts], ..case(&shape, scheme, Operation::Linear) });
    }
}

/// Only then do a few rows take the thin products.
#[test]
fn experts_that_are_all_in_fp8_match_the_cpu() {
    let [with_shared, mut odd] = shapes::quantised();
    odd.moe = odd.moe.map(|moe| MoeSpec { experts: 9, shared: 0, width: 296, ..moe });
    for (shape, scheme) in [(&with_shared, UE8M0), (&odd, FP8)] {
        let mut case = case(shape, scheme, Operation::Experts);
        let weights = case.moe_weights.as_mut().unwrap();
        let parts =
            weights.routed.iter_mut().chain(&mut weights.shared).flat_map(|Mlp { gate, up, down }| [gate, up, down]);
        for (seed, weight) in (0..).zip(parts) {
            *weight = quantised(scheme, false, seed, weight.rows, weight.columns);
        }
        compare(shape, CacheDtype::Bf16, &case);
    }
}

#[test]
fn attention_with_a_quantised_up_projection_matches_the_cpu() {
    let (shape, dtype) = shapes::named("tiny_mla");
    let with_group_bytes = [(int4_in(64, true), 3), (Scheme::Nvfp4, 1), (Scheme::Mxfp4, 2), (Scheme::Nvfp4, 0)];
    for (scheme, seed) in
        [(FP8, 2), (Scheme::Fp8Rows, 1), (INT4, 1), (Scheme::Int8, 0)].into_iter().chain(with_group_bytes)
    {
        let mut case = Case::new(&shape, Operation::Attention);
        let up = &mut case.matrices[0][0];
        *up = quantised(scheme, false, seed, up.rows, up.columns);
        compare(&shape, dtype, &case);
    }
}

#[test]
fn weights_that_cannot_be_packed_are_refused_with_their_cause() {
    let [_, shape] = shapes::quantised();
    let mut device = gpu(&shape, CacheDtype::Bf16);
    let mut refusal = |parts: &[Weight]| device.load_matrix(parts).err().unwrap().to_string();
    let part = quantised(FP8, false, 1, 20, 160);
    assert!(refusal(&[part.clone(), projection(1, 8, 160)]).contains("starts at 20"));
    assert!(refusal(&[Weight { rows: 21, ..part }]).contains("does not have the bytes"));
}
