use std::mem;

use baton_weights::{Codes, Quantised, Scheme, StaticScale};

use super::*;
use crate::cpu::grid::{Grid, GridMut};

const FP8: Scheme = Scheme::Fp8 { power_of_two_scales: false };
const INT4: Scheme = Scheme::Int4 { group: 32, zero_points: false };
/// Groups that are shorter than a run, that straddle segments, and that are longer than any row.
const FOUR_BITS: [Scheme; 7] = [
    INT4,
    Scheme::Int4 { group: 16, zero_points: true },
    Scheme::Int4 { group: 128, zero_points: false },
    Scheme::Int4 { group: 128, zero_points: true },
    Scheme::Int4 { group: 2048, zero_points: true },
    Scheme::Nvfp4,
    Scheme::Mxfp4,
];
const STATIC: StaticScale = StaticScale { scale: 0.01, zero_point: -20 };

/// A weight at an odd address, with every code but FP8's NaN, and uneven scales.
fn quantised(seed: u64, scheme: Scheme, rows: usize, columns: usize, input: Option<StaticScale>) -> Weight {
    let byte = |index| Some(baton_pages::mix(seed, index) as u8).filter(|byte| !scheme.is_fp8() || byte & 0x7f != 0x7f);
    let bytes: bytes::Bytes = (0..).filter_map(byte).take(1 + scheme.code_bytes(rows * columns)).collect();
    let (down, across) = scheme.blocks(rows, columns);
    let size = if matches!(scheme, Scheme::Int4 { .. }) { 0.1 } else { 0.01 } / (columns as f32).sqrt();
    let values = random(seed, size, down * across).into_iter().flat_map(f32::to_le_bytes).collect();
    let scales = Weight { rows: down, columns: across, values: Values::Stored { dtype: Dtype::F32, bytes: values } };
    let (least, count) = match scheme {
        Scheme::Nvfp4 => (0, 0x50),
        Scheme::Mxfp4 => (122, 10),
        _ => (0, 16),
    };
    let group_byte = |index| least + (baton_pages::mix(!seed, index as u64) % count) as u8;
    let group_bytes = (0..rows * scheme.row_group_bytes(columns)).map(group_byte).collect();
    let group_bytes = scheme.byte_group().map(|_| Codes::Stored(group_bytes));
    let codes = Codes::Stored(bytes.slice(1..));
    let values = Values::Quantised(Box::new(Quantised { scheme, codes, scales, group_bytes, input }));
    Weight { rows, columns, values }
}

fn exact(weight: &Weight) -> Rows<f64> {
    let row =
        |row: usize| (0..weight.columns).map(|column| weight.value(row * weight.columns + column).into()).collect();
    (0..weight.rows).map(row).collect()
}

/// What an int8 weight makes of its input.
fn rounded(x: &[f32], input: Option<StaticScale>) -> Vec<f64> {
    let peak = x.iter().fold(f32::MIN_POSITIVE, |peak, value| peak.max(value.abs()));
    let StaticScale { scale, zero_point } = input.unwrap_or(StaticScale { scale: peak / 127.0, zero_point: 0 });
    let code = |value: f32| ((value / scale).round_ties_even() + f32::from(zero_point)).clamp(-128.0, 127.0);
    x.iter().map(|&value| f64::from(code(value) - f32::from(zero_point)) * f64::from(scale)).collect()
}

/// Every scheme and way of rounding in one stack, beside two plain weights. The first has two rows of blocks.
fn stack(columns: usize) -> Vec<Weight> {
    let int8 = [None, None, Some(STATIC), Some(StaticScale { scale: 0.02, zero_point: 0 })];
    let mut parts = vec![quantised(1, FP8, 131, columns, None)];
    parts.extend([Dtype::Bf16, Dtype::F16].map(|dtype| weight(2, dtype, 5, columns).0));
    parts.extend(int8.into_iter().zip(3..).map(|(input, seed)| quantised(seed, Scheme::Int8, 7, columns, input)));
    let others =
        FOUR_BITS.into_iter().chain([Scheme::Fp8Rows]).filter(|it| columns.is_multiple_of(it.column_multiple()));
    parts.extend(others.zip(9..).map(|(scheme, seed)| quantised(seed, scheme, 18, columns, None)));
    parts
}

fn linear(isa: Isa, threads: usize, dtype: CacheDtype, parts: &[Weight], x: &[Vec<f32>], batch_rows: usize) -> Rows {
    let mut cpu = Cpu::with_isa(isa, threads, &small_spec(), dtype, LIMITS).unwrap();
    cpu.allocate_pool(4, 0).unwrap();
    let w = cpu.load_matrix(parts).unwrap();
    let product = |cpu: &mut Cpu, batch: &Batch, x: &mut Tensor| {
        let input = mem::replace(x, cpu.tensor(w.rows)?);
        cpu.linear(batch, &input, &w, x)
    };
    x.chunks(batch_rows).flat_map(|x| run(&mut cpu, x, product)).collect()
}

#[test]
fn a_mixed_stack_is_right_and_rounds_int8_inputs_unless_the_cache_is_float32() {
    for (columns, dtype) in [1, 32, 45, 48, 192, 1613, 1632]
        .into_iter()
        .flat_map(|columns| [CacheDtype::Float32, CacheDtype::Bf16].map(|dtype| (columns, dtype)))
    {
        let (parts, mut x) = (stack(columns), random_rows(7, 19, columns));
        x[3].fill(0.0);
        let mut expected = vec![Vec::new(); x.len()];
        for part in &parts {
            let int8 = part.quantised().filter(|it| it.scheme == Scheme::Int8 && dtype != CacheDtype::Float32);
            let w = exact(part);
            for (expected, x) in expected.iter_mut().zip(&x) {
                expected.extend(times(&w, &int8.map_or_else(|| wide(x), |int8| rounded(x, int8.input))));
            }
        }
        for isa in isas() {
            let mut expected = expected.clone();
            if dtype == CacheDtype::Bf16 {
                // The bf16 part may be in fixed point, whose error has its own tests. It must give what it gives alone.
                for (expected, alone) in expected.iter_mut().zip(linear(isa, 1, dtype, &parts[1..2], &x, 1)) {
                    expected[parts[0].rows..][..alone.len()].copy_from_slice(&wide(&alone));
                }
            }
            assert_close(&linear(isa, 2, dtype, &parts, &x, 19).concat(), &expected.concat(), 1e-5);
        }
    }
}

#[test]
fn a_row_of_a_quantised_product_is_the_same_in_any_batch_even_beside_nan() {
    let (parts, mut x) = (stack(1632), random_rows(7, 101, 1632));
    x[0].fill(f32::NAN);
    for isa in isas() {
        let expected = linear(isa, 1, CacheDtype::Bf16, &parts, &x, 1);
        for (threads, rows) in [(1, 101), (3, 101), (2, 5), (3, 16)] {
            let found = linear(isa, threads, CacheDtype::Bf16, &parts, &x, rows);
            assert!(found[0].iter().all(|value| value.is_nan()), "{isa:?}");
            assert!(found[1..] == expected[1..], "{isa:?}, {rows} rows on {threads} threads");
        }
    }
}

#[test]
fn a_head_of_the_up_projection_keeps_its_scales_across_a_block_edge() {
    let (head, columns) = (101..150, 800);
    let schemes = || FOUR_BITS.into_iter().chain([FP8, Scheme::Fp8Rows, Scheme::Int8]);
    for (isa, scheme) in isas().into_iter().flat_map(|isa| schemes().map(move |it| (isa, it))) {
        let w = [quantised(1, scheme, 160, columns, None)];
        let (exact, w) = (exact(&w[0]), cpu(isa, 1, &small_spec()).load_matrix(&w).unwrap());
        let (x, mut out) = (random(2, 1.0, head.len()), vec![0.5; columns]);
        let view = w.whole(160, columns).unwrap().slice_rows(head.clone());
        view.combine(isa, Grid::new(&x, 1, x.len(), x.len()), GridMut::new(&mut out, 1, columns, columns));
        let column = |column: usize| exact[head.clone()].iter().map(|row| row[column]).collect::<Vec<_>>();
        assert_close(&out, &Vec::from_iter((0..columns).map(|at| 0.5 + dot(&column(at), &wide(&x)))), 1e-5);
    }
}

#[test]
fn dummy_codes_are_those_of_the_shared_generator() {
    for (scheme, columns) in FOUR_BITS.map(|it| (it, 1056)).into_iter().chain([(FP8, 1001), (Scheme::Int8, 1001)]) {
        let (down, across) = scheme.blocks(101, columns);
        let scales =
            Weight { rows: down, columns: across, values: Values::Random { seed: 1, mean: 1.0, deviation: 0.1 } };
        let group_bytes = scheme.byte_group().map(|_| Codes::Random { seed: 3 });
        let quantised = Quantised { scheme, codes: Codes::Random { seed: 2 }, scales, group_bytes, input: None };
        let w = [Weight { rows: 101, columns, values: Values::Quantised(quantised.into()) }];
        let mut cpu = cpu(Isa::best(), 2, &small_spec());
        let table = cpu.load_matrix(&w).unwrap();
        let found = run(&mut cpu, &vec![vec![0.0; columns]; 101], |cpu, batch, x| cpu.embed(batch, &table, 1.0, x));
        assert!(wide(&found.concat()) == exact(&w[0]).concat(), "{scheme:?}");
    }
}

#[test]
fn codes_or_scales_that_do_not_fit_the_shape_are_refused() {
    let mut cpu = cpu(Isa::best(), 1, &small_spec());
    let mut refusal = |weight| cpu.load_matrix(&[weight]).err().expect("a refusal").to_string();
    assert!(refusal(Weight { rows: 3, ..quantised(1, FP8, 2, 64, None) }).contains("not 3 rows of 64"));
    assert!(refusal(Weight { rows: 4, columns: 32, ..quantised(1, Scheme::Int8, 2, 64, None) }).contains("not 4 rows"));
    assert!(refusal(quantised(1, INT4, 2, 48, None)).contains("not 2 rows of 48"));
    assert!(refusal(quantised(1, Scheme::Int8, 1, 70_000, None)).contains("at most 65536"));
}
