use baton_pages::{PoolError, Span, checksum};

use super::*;
use crate::{Indexer, Mla};

#[track_caller]
fn assert_refused<T>(outcome: crate::Result<T>, cause: &str) {
    let message = outcome.err().expect("a refusal").to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_step_outside_the_limits_the_pool_or_the_vocabulary_never_runs() {
    let mut cpu = cpu(Isa::best(), 1, &small_spec());
    let mut step = |tokens: Vec<u32>, start, pages| {
        let step = Step::from(vec![Scheduled::prefill(&tokens, 0, start, pages)]);
        cpu.step(&step, |_, _| panic!("the step ran"))
    };
    assert_refused(step(vec![0; 257], 0, vec![0; 5]), "257 rows");
    assert_refused(step(vec![0], 1024, vec![0; 17]), "context of 1024");
    assert_refused(step(vec![0], 64, vec![0]), "1 pages do not hold 65 positions");
    assert_refused(step(vec![0], 0, vec![4]), "page 4 is outside");
    assert_refused(step(vec![101], 0, vec![0]), "token 101 is outside");
}

#[test]
fn weights_that_are_misshapen_or_too_large_are_refused() {
    let mut cpu = cpu(Isa::best(), 1, &small_spec());
    let part = |columns| weight(0, Dtype::Bf16, 2, columns).0;
    assert_refused(cpu.load_matrix(&[part(4), part(5)]), "not 2 rows of 4 values");
    assert_refused(cpu.load_matrix(&[Weight { rows: 3, ..part(4) }]), "not 3 rows of 4 values");
    let values = Values::Random { seed: 0, mean: 0.0, deviation: 1.0 };
    assert_refused(cpu.load_matrix(&[Weight { rows: 1 << 30, columns: 1 << 30, values }]), "out of memory");
    assert_refused(cpu.allocate_pool(1 << 45, 0), "out of memory");
    assert_refused(cpu.allocate_pool(usize::MAX, 0), "out of memory");
}

#[test]
fn a_model_that_the_operations_cannot_run_is_refused_with_the_reason() {
    let new = |attention: &AttentionSpec, dtype| Cpu::new(1, &spec_with(attention), dtype, LIMITS);
    let uneven = attention(5, AttentionKind::Gqa(Gqa::plain(2, 16)), 16, false);
    assert_refused(new(&uneven, CacheDtype::Bf16), "5 heads cannot share 2");
    let indexer =
        Some(Indexer { heads: 2, head_size: 24, top_k: 4, rope_interleaved: false, power_of_two_scales: false });
    let sparse = attention(2, AttentionKind::Mla(Mla { latent: 16, nope: 16, rope: 8, value: 16, indexer }), 8, true);
    assert_refused(new(&sparse, CacheDtype::Fp8), "needs a latent of 512");
    assert_refused(new(&sparse, CacheDtype::Bf16), "--kv-cache-dtype float32");
    assert!(new(&sparse, CacheDtype::Float32).is_ok());
}

#[test]
fn the_pool_copies_spans_and_a_bad_copy_changes_nothing() {
    let pool = cpu(Isa::best(), 1, &small_spec()).allocate_pool(3, 0).unwrap();
    let [first, last] = pool.buffers() else { panic!("a buffer a layer") };
    let spans = [last.span(2, 64), first.span(0, 1)];
    let bytes: Vec<u8> = (0..spans[0].len + spans[1].len).map(|index| (index % 251) as u8).collect();
    pool.write(&spans, &bytes).unwrap();

    let end = pool.extent().map(|whole| whole.address + whole.len as u64).unwrap();
    let outside = [(first.base - 1, 8), (end - 7, 8), (u64::MAX, 8), (first.base, usize::MAX)];
    for span in outside.map(|(address, len)| Span { address, len }) {
        let mut zeros = vec![0; spans[1].len + 8];
        assert!(matches!(pool.write(&[spans[1], span], &zeros), Err(PoolError::BadSpan)));
        assert!(matches!(pool.read(&[spans[1], span], &mut zeros), Err(PoolError::BadSpan)));
        assert!(matches!(pool.checksums(&[span]), Err(PoolError::BadSpan)));
    }
    for len in [bytes.len() - 1, bytes.len() + 1] {
        assert!(matches!(pool.write(&spans, &vec![0; len]), Err(PoolError::BadSpan)));
    }

    let mut copy = vec![0; bytes.len()];
    pool.read(&spans, &mut copy).unwrap();
    assert_eq!(copy, bytes);
    let (a, b) = bytes.split_at(spans[0].len);
    assert_eq!(pool.checksums(&spans).unwrap(), [checksum(a), checksum(b)]);
}
