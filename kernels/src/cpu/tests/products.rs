use std::{mem, slice};

use super::*;
use crate::cpu::context::Context;
use crate::cpu::grid::{Grid, GridMut};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::to_bf16;

const DTYPES: [Dtype; 3] = [Dtype::Bf16, Dtype::F16, Dtype::F32];

fn linear(cpu: &mut Cpu, x: &[Vec<f32>], w: &Matrix) -> Rows {
    run(cpu, x, |cpu, batch, x| {
        let input = mem::replace(x, cpu.tensor(w.rows)?);
        cpu.linear(batch, &input, w, x)
    })
}

#[test]
fn a_stacked_product_is_right_for_every_type_and_awkward_size() {
    for (isa, columns) in isas().into_iter().flat_map(|isa| [1, 7, 16, 61, 769, 1613].map(|columns| (isa, columns))) {
        let (parts, exact): (Vec<_>, Vec<_>) =
            (0..3).map(|at| weight(at as u64, DTYPES[at], [17, 6, 3][at], columns)).unzip();
        let (mut cpu, exact) = (cpu(isa, 2, &small_spec()), exact.concat());
        let w = cpu.load_matrix(&parts).unwrap();
        for rows in [1, 2, 3, 5, 14, 16] {
            // Inputs may be wider than the weights.
            let x = random_rows(9, rows, columns + 3);
            for (found, x) in linear(&mut cpu, &x, &w).iter().zip(&x) {
                assert_close(found, &times(&exact, &wide(&x[..columns])), 1e-5);
            }
        }
    }
}

#[test]
fn a_row_of_a_product_is_the_same_in_any_batch_on_any_threads() {
    for (isa, dtype) in isas().into_iter().flat_map(|isa| DTYPES.map(|dtype| (isa, dtype))) {
        let (x, mut alone) = (random_rows(1, 200, 1613), cpu(isa, 1, &small_spec()));
        let w = alone.load_matrix(&[weight(2, dtype, 87, 1613).0]).unwrap();
        let expected: Rows = x.chunks(1).flat_map(|x| linear(&mut alone, x, &w)).collect();
        for (threads, rows) in [(1, 200), (3, 200), (2, 1), (3, 5), (2, 64)] {
            let mut cpu = cpu(isa, threads, &small_spec());
            let found: Rows = x.chunks(rows).flat_map(|x| linear(&mut cpu, x, &w)).collect();
            assert!(found == expected, "{isa:?}, {dtype:?}, {rows} rows on {threads} threads");
        }
    }
}

/// Some processors then multiply bf16 weights in fixed point.
fn beside_a_bf16_cache(threads: usize) -> Cpu {
    let mut cpu = cpu(Isa::best(), threads, &small_spec());
    cpu.context = Context::new(Isa::best(), threads, CacheDtype::Bf16).unwrap();
    cpu
}

/// Each row of `w`'s error over what rounding `x` to bf16 brings, once batches and threads are seen to change nothing.
fn errors_over_bf16s(x: &Rows, w: &Rows) -> Vec<f64> {
    let bytes = Vec::from_iter(w.iter().flatten().flat_map(|&value| to_bf16(value))).into();
    let stored = Weight { rows: w.len(), columns: w[0].len(), values: Values::Stored { dtype: Dtype::Bf16, bytes } };
    let [alone, batched @ ..] = [(1, 1), (1, x.len()), (3, x.len()), (3, 5), (2, 8)].map(|(threads, rows)| {
        let mut cpu = beside_a_bf16_cache(threads);
        let w = cpu.load_matrix(slice::from_ref(&stored)).unwrap();
        Rows::from_iter(x.chunks(rows).flat_map(|x| linear(&mut cpu, x, &w)))
    });
    assert!(batched.iter().all(|found| *found == alone));

    let rounded = |values: &Vec<f32>| Vec::from_iter(values.iter().map(|&value| bf16::from_f32(value).to_f64()));
    let (w, mut squares) = (Vec::from_iter(w.iter().map(rounded)), vec![(0.0, 0.0); w.len()]);
    for (x, found) in x.iter().zip(alone) {
        let (truth, with_bf16) = (times(&w, &wide(x)), times(&w, &rounded(x)));
        for (row, (square, bf16_square)) in squares.iter_mut().enumerate() {
            *square += (f64::from(found[row]) - truth[row]).powi(2);
            *bf16_square += (with_bf16[row] - truth[row]).powi(2);
        }
    }
    squares.into_iter().map(|(square, bf16_square)| f64::sqrt(square / bf16_square)).collect()
}

#[test]
fn fixed_point_is_ten_times_as_exact_as_bf16_and_the_same_in_any_batch_on_any_threads() {
    for columns in [32, 576, 1632] {
        let errors = errors_over_bf16s(&random_rows(1, 110, columns), &random_rows(2, 87, columns));
        assert!(errors.iter().all(|&error| error < 0.1), "{columns} columns: {errors:?}");
    }
}

#[test]
fn fixed_point_is_no_worse_than_bf16_with_outliers() {
    // One outlier, a few, many scattered ones, and a whole head's, in deviations.
    let places = [(700..701, 1), (3..768, 200), (0..768, 26), (64..128, 1)];
    for (columns, size) in
        [768, 1632].into_iter().flat_map(|it| [6.0, 10.0, 16.0, 100.0, 1e3, 1e4].map(|size| (it, size)))
    {
        for (range, step) in places.clone() {
            let (mut x, mut w) = (random_rows(1, 50, columns), random_rows(2, 40, columns));
            for column in range.clone().step_by(step) {
                x.iter_mut().for_each(|x| x[column] = size * (x[column].signum() + x[column] / 64.0));
                // The outliers meet zeros, weights that are too small for the row's unit, and ordinary weights.
                w[..10].iter_mut().for_each(|w| w[column] = 0.0);
                w[10..20].iter_mut().for_each(|w| w[column] *= 1e-3);
            }
            // Outlying weights meet zeros, so that they add nothing to bf16's error.
            x.iter_mut().for_each(|x| x[1] = 0.0);
            for (row, weight) in [(0, 100.0), (10, 15.0), (11, 30.0), (12, 100.0), (20, 15.0), (39, 1e4)] {
                w[row][1] = weight;
            }
            let errors = errors_over_bf16s(&x, &w);
            assert!(errors.iter().all(|&error| error < 1.0), "{columns} columns, {size} at {range:?}: {errors:?}");
        }
    }
}

#[test]
fn fixed_point_holds_the_fullest_sums_at_any_scale_and_passes_on_what_is_not_finite() {
    const COLUMNS: usize = 1536;
    // These weights are as many units as any can be.
    let [weights, inputs] = [[255.0 / 256.0, -255.0 / 1024.0, 0.0, f32::NAN], [1e-30, -1e30, 0.0, f32::INFINITY]];
    let bytes = Vec::from_iter(weights.iter().flat_map(|&value| to_bf16(value).repeat(COLUMNS))).into();
    let w = Weight { rows: weights.len(), columns: COLUMNS, values: Values::Stored { dtype: Dtype::Bf16, bytes } };
    let mut cpu = beside_a_bf16_cache(1);
    let w = cpu.load_matrix(&[w]).unwrap();
    for (found, input) in linear(&mut cpu, &inputs.map(|value| vec![value; COLUMNS]), &w).into_iter().zip(inputs) {
        for (found, weight) in found.into_iter().zip(weights) {
            let expected = input * weight * COLUMNS as f32;
            assert_eq!(found.is_finite(), expected.is_finite());
            assert!(!found.is_finite() || (found - expected).abs() <= 1e-4 * expected.abs(), "{found}, not {expected}");
        }
    }
}

#[test]
fn weighted_sums_of_rows_are_added_to_what_was_there() {
    for (isa, dtype) in isas().into_iter().flat_map(|isa| DTYPES.map(|dtype| (isa, dtype))) {
        for (rows, inner, columns) in [(1, 1, 3), (2, 19, 45), (7, 70, 83)] {
            let (w, exact) = weight(1, dtype, inner, columns);
            let w = cpu(isa, 1, &small_spec()).load_matrix(&[w]).unwrap();
            let (x, mut out) = (random(2, 1.0, rows * inner), vec![0.5; rows * columns]);
            let out_grid = GridMut::new(&mut out, rows, columns, columns);
            w.whole(inner, columns).unwrap().combine(isa, Grid::new(&x, rows, inner, inner), out_grid);
            let transposed: Rows<f64> =
                (0..columns).map(|column| exact.iter().map(|row| row[column]).collect()).collect();
            let sums = x.chunks(inner).flat_map(|x| times(&transposed, &wide(x)));
            assert_close(&out, &sums.map(|sum| sum + 0.5).collect::<Vec<_>>(), 1e-5);
        }
    }
}

#[test]
fn dummy_weights_are_the_shared_generator_rounded_to_bf16() {
    let (mut cpu, columns) = (cpu(Isa::best(), 2, &small_spec()), 1001);
    let part = |seed, rows| Weight { rows, columns, values: Values::Random { seed, mean: 0.5, deviation: 0.1 } };
    let table = cpu.load_matrix(&[part(7, 80), part(8, 21)]).unwrap();
    let found = run(&mut cpu, &vec![vec![0.0; columns]; 101], |cpu, batch, x| cpu.embed(batch, &table, 1.0, x));
    let indices = (0..80 * 1001).map(|index| (7, index)).chain((0..21 * 1001).map(|index| (8, index)));
    let expected = indices.map(|(seed, index)| bf16::from_f32(Values::random(seed, 0.5, 0.1, index)).to_f32());
    assert!(found.into_iter().flatten().eq(expected));
}

#[test]
fn rounding_to_bf16_agrees_with_half_at_every_boundary() {
    for bits in (0..=0xffff).flat_map(|high: u32| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| high << 16 | low)) {
        let value = f32::from_bits(bits);
        assert_eq!(to_bf16(value), bf16::from_f32(value).to_le_bytes(), "{bits:#x}");
    }
}

#[test]
fn add_norm_keeps_the_sum_and_normalises_it() {
    let mut cpu = cpu(Isa::best(), 2, &small_spec());
    let (x, before, (scales, exact)) =
        (random_rows(1, 100, 333), random_rows(2, 100, 333), weight(3, Dtype::F16, 1, 333));
    let (scales, mut residual) = (cpu.load_vector(&scales).unwrap(), tensor(&mut cpu, &before));
    let found = run(&mut cpu, &x, |cpu, batch, x| cpu.add_norm(batch, &mut residual, x, 1.0, &scales, 1e-3));
    for (row, after) in rows_of(&residual, 100).iter().enumerate() {
        let sum: Vec<f64> = x[row].iter().zip(&before[row]).map(|(&a, &b)| f64::from(a) + f64::from(b)).collect();
        assert_close(after, &sum, 1e-7);
        assert_close(&found[row], &reference::rms_norm(&sum, &exact[0], 1e-3), 1e-6);
    }
}

#[test]
fn swiglu_is_right_from_tiny_gates_to_huge_ones() {
    let gates: Vec<f32> = (-500..=500).map(|step| step as f32 / 5.0).chain([-1e30, 1e30, 1e-30, -0.0]).collect();
    let ups = random(1, 1.0, gates.len());
    let expected: Vec<f64> =
        gates.iter().zip(&ups).map(|(&g, &up)| reference::silu(g.into()) * f64::from(up)).collect();
    for isa in isas() {
        let found = run(&mut cpu(isa, 1, &small_spec()), &[[&gates[..], &ups].concat()], |cpu, batch, x| {
            let gate_up = mem::replace(x, cpu.tensor(gates.len())?);
            cpu.swiglu(batch, &gate_up, f32::INFINITY, x)
        });
        assert_close(&found[0], &expected, 5e-7);
    }
}

#[test]
fn the_exponential_is_good_to_float32_and_ends_at_zero() {
    for isa in isas() {
        let inputs: Vec<f32> = (0..87_001).map(|step| step as f32 / -1000.0).collect();
        let mut values = inputs.clone();
        isa.exponentiate(&mut values, 0.0, 1.0);
        for (&found, &x) in values.iter().zip(&inputs) {
            assert!((f64::from(found) / f64::from(x).exp() - 1.0).abs() < 2.5e-7, "exp({x}) is not {found}");
        }
        let mut edges = [3.0, -100.0, f32::NEG_INFINITY, f32::NAN];
        assert_eq!(isa.peak(&edges.repeat(5)), 3.0);
        assert!(isa.exponentiate(&mut edges, 3.0, 1.0).is_nan());
        assert_eq!(edges[..3], [1.0, 0.0, 0.0]);
    }
}
