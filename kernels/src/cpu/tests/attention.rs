//! Rounding is checked once, where the pool's bytes are decoded. Attention over those is then held to float32's error.

use baton_pages::CacheDtype::{Bf16, Float32, Fp8};

use super::rig::{Input, Rig, biases, scales};
use super::*;
use crate::cpu::fp8;
use crate::{Indexer, Mla};

/// A prompt that ends inside its third page.
const LEN: usize = 150;

fn gqa(heads: usize, kv_heads: usize, head_size: usize) -> AttentionSpec {
    attention(heads, AttentionKind::Gqa(Gqa::plain(kv_heads, head_size)), head_size, false)
}

fn mla(heads: usize, [latent, nope, rope, value]: [usize; 4], indexer: Option<Indexer>) -> AttentionSpec {
    attention(heads, AttentionKind::Mla(Mla { latent, nope, rope, value, indexer }), rope, true)
}

const INDEXER: Indexer =
    Indexer { heads: 7, head_size: 32, top_k: 70, rope_interleaved: false, power_of_two_scales: false };

fn sparse(indexer: Indexer) -> AttentionSpec {
    mla(3, [44, 13, 10, 11], Some(indexer))
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

/// Decodes values that are not FP8, which must be `expected` but for their rounding.
fn plain(bytes: &[u8], dtype: CacheDtype, expected: &[f64]) -> Vec<f64> {
    let (found, tolerance) = match dtype {
        Float32 => (floats(bytes), 2e-6),
        Bf16 | Fp8 => {
            (bytes.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).to_f32()).collect(), 1.0 / 256.0)
        }
    };
    assert_close(&found, expected, tolerance);
    wide(&found)
}

/// The same for FP8 values that share a scale.
fn quantised(codes: &[u8], scale: f32, power_of_two: bool, expected: &[f64]) -> Vec<f64> {
    assert!((f64::from(scale) / reference::fp8_scale(expected, power_of_two) - 1.0).abs() < 1e-5);
    let found: Vec<f32> = codes.iter().map(|&code| fp8::decode(code) * scale).collect();
    assert_close(&found, expected, 1.0 / 16.0);
    wide(&found)
}

/// One position of sequence 0 as it is just before rope.
fn projected(rig: &Rig, position: usize) -> Vec<f64> {
    let mut row = wide(&rig.input(Input::Projected, 0, position));
    if rig.gqa_options {
        let (Gqa { kv_heads, head_size, .. }, heads) = (rig.spec.gqa().unwrap(), rig.spec.heads);
        let bias = wide(&biases(row.len()));
        row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        for (index, head) in row.chunks_mut(head_size).take(heads + kv_heads).enumerate() {
            let weight = if index < heads { biases(head_size) } else { scales(head_size) };
            head.copy_from_slice(&reference::rms_norm(head, &wide(&weight), rig.spec.norm_eps.into()));
        }
    }
    row
}

/// Each head's key and value for one position of sequence 0.
fn keys_and_values(rig: &Rig, dtype: CacheDtype, position: usize) -> Vec<(Vec<f64>, Vec<f64>)> {
    let AttentionSpec { heads, rope, norm_eps, .. } = &rig.spec;
    let (projected, bytes) = (projected(rig, position), rig.cached(0, 0, position));
    let rotate = |x| reference::rotate(rope, rope.interleaved, position, x);
    match rig.spec.kind {
        AttentionKind::Gqa(Gqa { kv_heads, head_size, .. }) => {
            let (keys, values) = projected[heads * head_size..].split_at(kv_heads * head_size);
            let expected: Vec<f64> = keys.chunks(head_size).flat_map(rotate).chain(values.to_vec()).collect();
            let cached = if dtype == Fp8 {
                let part = |(index, expected): (usize, &[f64])| {
                    let (head, half) = (&bytes[index % kv_heads * (2 * head_size + 16)..], index / kv_heads);
                    let scales = floats(&head[2 * head_size..][..16]);
                    assert_eq!(scales[2..], [0.0; 2]);
                    quantised(&head[half * head_size..][..head_size], scales[half], false, expected)
                };
                expected.chunks(head_size).enumerate().flat_map(part).collect()
            } else {
                plain(&bytes, dtype, &expected)
            };
            let part = |index: usize| cached[index * head_size..][..head_size].to_vec();
            (0..*heads).map(|head| head / (heads / kv_heads)).map(|head| (part(head), part(kv_heads + head))).collect()
        }
        AttentionKind::Mla(mla) => {
            let (latent, key) = projected[heads * (mla.nope + mla.rope)..].split_at(mla.latent);
            let (latent, key) =
                (reference::rms_norm(latent, &wide(&scales(mla.latent)), (*norm_eps).into()), rotate(key));
            let cached = if dtype == Fp8 {
                let tiles = bytes[..512].chunks(128).zip(floats(&bytes[512..528])).zip(latent.chunks(128));
                let latent = tiles.flat_map(|((codes, scale), expected)| quantised(codes, scale, false, expected));
                latent.chain(plain(&bytes[528..], dtype, &key)).collect()
            } else {
                plain(&bytes, dtype, &[latent, key].concat())
            };
            let (latent, key) = cached.split_at(mla.latent);
            let expanded = times(&rig.exact_up, latent);
            let split = |head: &[f64]| ([&head[..mla.nope], key].concat(), head[mla.nope..].to_vec());
            expanded.chunks(mla.nope + mla.value).map(split).collect()
        }
    }
}

/// The positions that each position of sequence 0 attends to.
fn selections(rig: &Rig, dtype: CacheDtype, len: usize) -> Rows<usize> {
    let AttentionKind::Mla(Mla { indexer: Some(indexer), .. }) = rig.spec.kind else {
        return (0..len).map(|position| (0..=position).collect()).collect();
    };
    let (size, power_of_two, mut keys) = (indexer.head_size, indexer.power_of_two_scales, Vec::new());
    let select = |position| {
        let rotate = |x: &[f64]| reference::rotate(&rig.spec.rope, indexer.rope_interleaved, position, x);
        let (index, bytes) = (wide(&rig.input(Input::Index, 0, position)), rig.cached(1, 0, position));
        let key = rotate(&reference::layer_norm(&index[..size], &wide(&scales(size)), &wide(&biases(size))));
        let mut queries: Rows<f64> =
            wide(&rig.input(Input::IndexQueries, 0, position)).chunks(size).map(rotate).collect();
        if dtype == Float32 {
            keys.push(plain(&bytes, dtype, &key));
        } else {
            let scale = floats(&rig.cached(2, 0, position))[0];
            keys.push(quantised(&bytes, scale, power_of_two, &reference::hadamard(&key)));
            queries
                .iter_mut()
                .for_each(|query| *query = reference::through_fp8(&reference::hadamard(query), power_of_two));
        }
        let score =
            |key: &Vec<f64>| queries.iter().zip(&index[size..]).map(|(query, w)| w * dot(query, key).max(0.0)).sum();
        reference::ranking(&keys.iter().map(score).collect::<Vec<f64>>()).into_iter().take(indexer.top_k).collect()
    };
    (0..len).map(select).collect()
}

/// What the first `len` tokens of sequence 0, which are cached, should have given.
fn expected(rig: &Rig, dtype: CacheDtype, len: usize) -> Rows<f64> {
    let AttentionSpec { heads, rope, softmax_scale, kind, .. } = &rig.spec;
    let cached: Vec<_> = (0..len).map(|position| keys_and_values(rig, dtype, position)).collect();
    let (size, unrotated) = (cached[0][0].0.len(), if let AttentionKind::Mla(mla) = kind { mla.nope } else { 0 });
    let row = |(position, selected): (usize, Vec<usize>)| {
        let projected = projected(rig, position);
        let head = |head: usize| {
            let (still, turned) = projected[head * size..][..size].split_at(unrotated);
            let query = [still, &reference::rotate(rope, rope.interleaved, position, turned)].concat();
            let seen: Vec<_> = selected.iter().map(|&at| (&cached[at][head].0[..], &cached[at][head].1[..])).collect();
            reference::attend(&query, *softmax_scale, &seen)
        };
        (0..*heads).flat_map(head).collect()
    };
    selections(rig, dtype, len).into_iter().enumerate().map(row).collect()
}

/// Runs two chunks, which meet inside a page, and then decodes.
fn assert_right(spec: &AttentionSpec, dtypes: &[CacheDtype], len: usize) {
    for (isa, &dtype) in isas().into_iter().flat_map(|isa| dtypes.iter().map(move |dtype| (isa, dtype))) {
        let mut rig = Rig::new(isa, 2, spec, dtype);
        assert_rig_right(&mut rig, dtype, len);
    }
}

fn assert_rig_right(rig: &mut Rig, dtype: CacheDtype, len: usize) {
    let mut found = [0..30, 30..len - 3].map(|chunk| rig.step(&[], &[(0, chunk)])).concat();
    found.extend((len - 3..len).flat_map(|position| rig.step(&[(0, position)], &[])));
    found.iter().zip(expected(rig, dtype, len)).for_each(|(found, expected)| assert_close(found, &expected, 5e-5));
}

#[test]
fn gqa_is_right_with_a_bias_head_norms_and_a_rope_over_part_of_the_head() {
    for (interleaved, dtype) in [(false, Float32), (true, Bf16), (false, Fp8)] {
        let spec = attention(6, AttentionKind::Gqa(Gqa::plain(2, 32)), 12, interleaved);
        let mut rig = Rig::new(Isa::best(), 2, &spec, dtype);
        rig.gqa_options = true;
        assert_rig_right(&mut rig, dtype, 70);
    }
}

#[test]
fn a_row_is_marked_if_its_indexer_is_not_finite_although_its_result_is() {
    let mut rig = Rig::new(Isa::best(), 1, &sparse(Indexer { top_k: 9, ..INDEXER }), Bf16);
    rig.step(&[], &[(0, 0..12)]);
    assert!(rig.non_finite_rows.is_empty());
    rig.index_gain = f32::NAN;
    assert!(rig.step(&[], &[(0, 0..12)]).concat().iter().all(|value| value.is_finite()));
    assert_eq!(rig.non_finite_rows, [9, 10, 11]);
}

#[test]
fn gqa_is_right_for_any_grouping_and_head_size() {
    for spec in [gqa(5, 5, 16), gqa(5, 1, 22), gqa(9, 3, 64)] {
        assert_right(&spec, &[Float32, Bf16, Fp8], LEN);
    }
}

#[test]
fn mla_is_right_in_both_forms() {
    assert_right(&mla(5, [96, 16, 16, 24], None), &[Float32, Bf16], LEN);
    assert_right(&mla(3, [44, 13, 10, 11], None), &[Float32, Bf16], LEN);
    assert_right(&mla(2, [192, 832, 192, 64], None), &[Bf16], 66);
}

#[test]
fn fp8_latent_rows_are_written_and_read_as_laid_out() {
    assert_right(&mla(2, [512, 16, 64, 16], None), &[Fp8], 70);
    assert_right(&mla(2, [512, 16, 64, 16], Some(Indexer { head_size: 128, top_k: 20, ..INDEXER })), &[Fp8], 70);
}

#[test]
fn sparse_attention_is_right_for_both_rope_layouts_and_both_kinds_of_scale() {
    assert_right(&sparse(INDEXER), &[Float32, Bf16], LEN);
    assert_right(
        &sparse(Indexer { rope_interleaved: true, power_of_two_scales: true, ..INDEXER }),
        &[Float32, Bf16],
        LEN,
    );
}

#[test]
fn past_top_k_the_selection_and_its_rope_layout_change_the_result() {
    let run = |indexer| Rig::new(Isa::best(), 1, &sparse(indexer), Float32).step(&[], &[(0, 0..LEN)]);
    let chosen = run(INDEXER);
    for other in [Indexer { top_k: LEN, ..INDEXER }, Indexer { rope_interleaved: true, ..INDEXER }] {
        let other = run(other);
        assert_eq!(chosen[..INDEXER.top_k], other[..INDEXER.top_k]);
        let differs = |row: usize| chosen[row].iter().zip(&other[row]).any(|(a, b)| (a - b).abs() > 0.01);
        assert!((LEN - 30..LEN).all(differs));
    }
}

#[test]
fn tied_index_scores_keep_the_lowest_positions() {
    let mut rig = Rig::new(Isa::best(), 1, &sparse(Indexer { top_k: 9, ..INDEXER }), Bf16);
    rig.index_gain = 0.0;
    let found = rig.step(&[], &[(0, 0..LEN)]);
    assert!(selections(&rig, Bf16, LEN)[LEN - 1].iter().copied().eq(0..9));
    found.iter().zip(expected(&rig, Bf16, LEN)).for_each(|(found, expected)| assert_close(found, &expected, 5e-5));
}

#[test]
fn a_token_is_the_same_whatever_its_chunks_batch_mates_and_threads() {
    let models = [
        (gqa(6, 2, 22), Bf16),
        (gqa(8, 1, 32), Float32),
        (mla(17, [44, 13, 10, 11], None), Bf16),
        (sparse(INDEXER), Bf16),
    ];
    for (isa, (spec, dtype)) in isas().into_iter().flat_map(|isa| models.iter().map(move |model| (isa, model))) {
        let mut alone = Rig::new(isa, 1, spec, *dtype);
        let expected = [alone.step(&[], &[(0, 0..LEN)]), alone.step(&[(0, LEN)], &[])].concat();

        let (mut shared, mut found) = (Rig::new(isa, 3, spec, *dtype), Vec::new());
        let cuts = [0, 1, 3, 63, 64, 65, 127, 140, LEN];
        for (round, cut) in cuts.windows(2).enumerate() {
            let others: Vec<_> = (2..30).map(|sequence| (sequence, round)).collect();
            found.extend(shared.step(&others, &[(1, 5 * round..5 * round + 5), (0, cut[0]..cut[1])]).split_off(28 + 5));
        }
        let decodes: Vec<_> = (2..30).map(|sequence| (sequence, cuts.len() - 1)).chain([(0, LEN)]).collect();
        found.push(shared.step(&decodes, &[]).remove(28));
        assert!(found == expected, "{isa:?}, {:?}", spec.kind);
    }
}

#[test]
fn gqa_and_sparse_decodes_give_the_very_same_as_chunks() {
    for spec in [gqa(9, 3, 64), sparse(INDEXER)] {
        let mut rig = Rig::new(Isa::best(), 2, &spec, Bf16);
        let chunked = rig.step(&[], &[(0, 0..LEN)]);
        assert!((0..LEN).flat_map(|position| rig.step(&[(0, position)], &[])).eq(chunked));
    }
}
