//! Copies and checksums, and the guards around a step.

use std::{sync::mpsc, thread};

use baton_kernels::{Device, Error, PassOutput, cuda};
use baton_pages::{CacheDtype, Layout, Pool, Region, Run, Span, checksum, mix};

use crate::{
    LIMITS, gpu, projection, shapes,
    steps::{self, PAGES, TOKENS},
};

/// Writes spans of many lengths and alignments into `room` bytes from `base` on, reads them back and sums them.
fn round_trip(pool: &dyn Pool, base: u64, room: usize, seed: u64) {
    let (mut spans, mut at) = (Vec::new(), 0);
    for len in [0, 4, 12, 73_728, room / 2].into_iter().chain((0..5000).map(|index| 4 * (index % 50))) {
        spans.push(Span { address: base + at as u64, len });
        at += len + 4 * (spans.len() % 3);
    }
    assert!(at <= room);
    spans.reverse();
    let total = spans.iter().map(|span| span.len).sum();
    let bytes: Vec<u8> = (0..).flat_map(|index| mix(seed, index).to_le_bytes()).take(total).collect();
    pool.write(&spans, &bytes).unwrap();

    let (mut again, mut whole, mut rest) = (vec![0; total], vec![0; at], &bytes[..]);
    pool.read(&spans, &mut again).unwrap();
    pool.read(&[Span { address: base, len: at }], &mut whole).unwrap();
    assert!(again == bytes);
    for (span, sum) in spans.iter().zip(pool.checksums(&spans).unwrap()) {
        let own = rest.split_off(..span.len).unwrap();
        assert!(whole[(span.address - base) as usize..][..span.len] == *own && sum == checksum(own), "{span:?}");
    }
}

#[test]
fn spans_survive_a_round_trip_from_many_threads_while_another_records_graphs() {
    let shape = shapes::gqa(16, 8, 128);
    let mut device = gpu(&shape, CacheDtype::Bf16);
    let table = device.load_matrix(&[projection(1, TOKENS, 2048)]).unwrap();
    let matrix = device.load_matrix(&[projection(2, 2048, 2048)]).unwrap();
    let (mut x, mut out) = (device.tensor(2048).unwrap(), device.tensor(2048).unwrap());
    let pool = device.allocate_pool(PAGES, 0).unwrap();
    let (pool, base, room) = (&*pool, pool.buffers()[0].base, 12 << 20);
    thread::scope(|scope| {
        for seed in 0..6 {
            scope.spawn(move || round_trip(pool, base + seed * room as u64, room, seed));
        }
        scope.spawn(|| {
            for decodes in 1..=LIMITS.sequences {
                let stepped = device.step(&steps::step(0, &vec![0; decodes], &[]), |device, batch| {
                    // A copy in the very middle of a recording.
                    pool.checksums(&[Span { address: base, len: 64 }])?;
                    device.embed(batch, &table, 1.0, &mut x)?;
                    device.linear(batch, &x, &matrix, &mut out)
                });
                assert_eq!(stepped.unwrap(), PassOutput::default());
            }
        });
    });
}

#[test]
fn progress_is_reported_in_order_and_only_by_steps_with_chunks() {
    let mut device = gpu(&shapes::gqa(6, 3, 16), CacheDtype::Bf16);
    let (_pool, (sender, reports)) = (device.allocate_pool(PAGES, 0).unwrap(), mpsc::channel());
    for (step, expected) in [(steps::step(1, &[5], &[(0, 9)]), &[0, 1, 2][..]), (steps::step(1, &[5], &[]), &[])] {
        let forward = |device: &mut cuda::Cuda, batch: &cuda::Batch| {
            (0..3).try_for_each(|layer| {
                let sender = sender.clone();
                device.when_done(batch, Box::new(move || sender.send(layer).unwrap()))
            })
        };
        device.step(&step, forward).unwrap();
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), expected);
    }
}

#[test]
fn spans_and_pages_outside_the_pool_are_refused() {
    let mut device = gpu(&shapes::gqa(6, 3, 16), CacheDtype::Bf16);
    let pool = device.allocate_pool(2, 0).unwrap();
    let (first, whole) = (pool.buffers()[0], pool.extent().unwrap());
    for (address, len) in
        [(first.base - 4, 8), (whole.address + whole.len as u64 - 4, 8), (u64::MAX - 3, 8), (first.base, 4)]
    {
        assert!(matches!(pool.read(&[Span { address, len }], &mut [0; 8]), Err(baton_pages::PoolError::BadSpan)));
        assert!(matches!(pool.write(&[Span { address, len }], &[0; 8]), Err(baton_pages::PoolError::BadSpan)));
    }
    let refusal = device.step(&steps::step(1, &[64], &[]), |_, _| Ok(())).unwrap_err();
    assert!(refusal.to_string().contains("outside the pool"));
}

#[test]
fn runs_are_gathered_from_an_exported_pool_that_outlives_its_owner() {
    let layout = Layout::without_state(vec![Region::of_tokens(0, vec![1024])]);
    let [theirs, ours] = [0, 1].map(|_| cuda::bare_pool(0, &layout, 64).unwrap());
    let (extent, base, len) = (theirs.extent().unwrap(), ours.buffers()[0].base, layout.pool_bytes(64));
    let mut pinned = ours.staging(len).unwrap();
    let (pinned, bytes) =
        ((*pinned).as_mut(), Vec::from_iter((0..len as u64 / 8).flat_map(|index| mix(1, index).to_le_bytes())));
    pinned.copy_from_slice(&bytes);
    let halves = [0, 1].map(|half| Span { address: extent.address + half * len as u64 / 2, len: len / 2 });
    theirs.write(&halves, pinned).unwrap();
    let mapping = ours.import(theirs.export().unwrap(), extent.len).unwrap();
    drop(theirs);

    // More than one launch takes, of every alignment.
    let (mut runs, mut expected) = (Vec::new(), Vec::new());
    for (index, len) in [1 << 20, 73_728].into_iter().chain((0..5000).map(|index| 4 + 4 * (index % 50))).enumerate() {
        runs.push(Run { offset: 52 * index as u64, into: Span { address: base + expected.len() as u64, len } });
        expected.extend(&bytes[52 * index..][..len]);
    }
    mapping.copy(&runs).unwrap();
    let copied = &mut pinned[..expected.len()];
    ours.read(&[Span { address: base, len: 8 }, Span { address: base + 8, len: copied.len() - 8 }], copied).unwrap();
    assert!(*copied == *expected);
    assert!(matches!(
        mapping.copy(&[Run { offset: extent.len as u64 - 4, ..runs[1] }]),
        Err(baton_pages::PoolError::BadSpan)
    ));
}

#[test]
fn a_pool_larger_than_the_card_is_out_of_memory() {
    let total = cuda::survey(0).unwrap().total_bytes;
    let shape = shapes::gqa(16, 8, 128);
    let pages = 2 * total / shape.spec().layout(CacheDtype::Bf16).unwrap().pool_bytes(1);
    assert!(matches!(gpu(&shape, CacheDtype::Bf16).allocate_pool(pages, 0), Err(Error::OutOfMemory { .. })));
}
