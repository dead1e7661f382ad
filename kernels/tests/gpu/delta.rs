//! Delta layers through many steps, against the CPU's. Results are seen as in `operations.rs`.

use baton_kernels::{
    DeltaSpec, DeltaWeights, Device, DeviceSpec, GqaOptions,
    cpu::Cpu,
    cuda::{Cuda, Target},
};
use baton_pages::{CacheDtype, PAGE_TOKENS, PageId, Span, mix};
use baton_protocol::{Scheduled, StateSlots, Step};
use baton_weights::{Values, Weight};
use half::bf16;

use crate::{
    LIMITS,
    operations::{TOLERANCE, relative_error},
    projection, random, shapes,
    steps::TOKENS,
};

const SEQUENCES: usize = 11;
const STEPS: usize = 40;
/// Those of a sequence.
const PAGES: usize = 8;
/// One sequence starts with more tiles than the scan has stages.
const LONG_CHUNK: usize = 300;
/// The layer that caches the results, the values that it takes, and the last of them, which it keeps.
const SPARE_LAYER: usize = 0;
const PROBED: usize = 192;
const CACHED: usize = 96;

/// A step, and the slots whose bytes go through the host to another slot before it.
struct Turn {
    moves: Vec<[PageId; 2]>,
    step: Step,
}

/// Sequences start with a chunk, and mostly decode. Some rows are taken back, and a sequence goes back and forth
/// between two slots: by a restore anywhere, and through the host at the end of a page.
fn turns(drafts: usize) -> Vec<Turn> {
    let (mut starts, mut slots) = ([0; SEQUENCES], Vec::from_iter((0..SEQUENCES as PageId).map(|index| 2 * index)));
    let mut turns = Vec::new();
    for turn in 0..STEPS {
        let (mut moves, mut sequences) = (Vec::new(), Vec::new());
        for (index, (start, slot)) in starts.iter_mut().zip(&mut slots).enumerate() {
            let draw = |what: u64, count: usize| mix(what, (turn * SEQUENCES + index) as u64) as usize % count;
            let (is_chunk, mut restore) = (turn == 0 || draw(1, 29) == 0, None);
            if *start == PAGE_TOKENS {
                moves.push([*slot, *slot ^ 1]);
                *slot ^= 1;
            } else if turn > 0 && draw(2, 13) == 0 {
                (restore, *slot) = (Some(*slot), *slot ^ 1);
            }
            let rows = match (turn, index) {
                (0, 2) => LONG_CHUNK,
                (0, _) => 1 + 7 * index,
                _ => 1 + draw(3, 1 + drafts),
            };
            let tokens = Vec::from_iter((0..rows as u64).map(|row| draw(10 + row, TOKENS) as u32));
            let pages = Vec::from_iter((index * PAGES..(index + 1) * PAGES).map(|page| page as PageId));
            let mut sequence = Scheduled::prefill(&tokens, 0, *start, pages);
            if !is_chunk {
                sequence.work = Scheduled::decode(0, 0, Vec::new()).work;
            }
            sequences.push(sequence.with_state(Some(StateSlots { restore, ..StateSlots::at(*slot, *start) })));
            *start += match (is_chunk, draw(4, 8)) {
                (true, _) => rows,
                (false, 0) => 0,
                (false, _) => (1 + draw(5, rows)).min(PAGE_TOKENS - *start % PAGE_TOKENS),
            };
        }
        sequences.sort_by_key(|sequence| !sequence.is_decode());
        turns.push(Turn { moves, step: sequences.into() });
    }
    turns
}

/// What every row of every step gives. A snapshot that goes through the host is replaced by what `carry` makes of it.
fn results<D: Device>(
    mut device: D,
    delta: DeltaSpec,
    layer: usize,
    turns: &[Turn],
    mut carry: impl FnMut(Vec<u8>) -> Vec<u8>,
) -> Vec<Vec<f32>> {
    let mut load = |weight| device.load_matrix(&[weight]).unwrap();
    let (table, probe) =
        (load(random(1, TOKENS, delta.input_width(), 1.0)), load(projection(2, PROBED, delta.values())));
    // A slow decay, so that a lost update shows for long.
    let [convolution, decay, norm] =
        [(delta.channels() * delta.taps, 0.0, 0.5), (2 * delta.heads, -1.5, 0.5), (delta.value_size, 1.0, 0.2)]
            .map(|(columns, mean, deviation)| Weight {
                rows: 1,
                columns,
                values: Values::Random { seed: 3, mean, deviation },
            })
            .map(|weight| device.load_vector(&weight).unwrap());
    let [mut inputs, mut out, mut probed] =
        [delta.input_width(), delta.values(), PROBED].map(|width| device.tensor(width).unwrap());
    let pool = device.allocate_pool(SEQUENCES * PAGES, 2 * SEQUENCES).unwrap();
    let read = |span: Span| {
        let mut bytes = vec![0; span.len];
        pool.read(&[span], &mut bytes).unwrap();
        bytes
    };
    let slot_span = |slot| Span { len: pool.state_buffers()[0].page_stride, ..pool.state_buffers()[0].span(slot, 1) };

    let mut results = Vec::new();
    for Turn { moves, step } in turns {
        for &[from, to] in moves {
            pool.write(&[slot_span(to)], &carry(read(slot_span(from)))).unwrap();
        }
        let forward = |device: &mut D, batch: &D::Batch| {
            device.embed(batch, &table, 1.0, &mut inputs)?;
            let weights = DeltaWeights { convolution: &convolution, decay: &decay, norm: &norm };
            device.delta(batch, layer, &inputs, weights, &mut out)?;
            device.linear(batch, &out, &probe, &mut probed)?;
            device.store_gqa(batch, SPARE_LAYER, &mut probed, GqaOptions::default())
        };
        assert!(device.step(step, forward).unwrap().non_finite_rows.is_empty());
        let cached = read(Span { address: pool.buffers()[0].base, len: SEQUENCES * PAGES * PAGE_TOKENS * 2 * CACHED });
        for sequence in &step.sequences {
            for position in sequence.positions() {
                let row = &cached[(sequence.pages[0] as usize * PAGE_TOKENS + position) * 2 * CACHED..][..2 * CACHED];
                results.push(row.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect());
            }
        }
    }
    results
}

fn compare(delta: DeltaSpec, drafts: usize) {
    let mut spec = DeviceSpec { drafts, widest_input: delta.values(), ..shapes::gqa(6, 3, 16).spec() };
    // The second's state and backlog do not start their slot's.
    let [_, layer] = [(); 2].map(|()| spec.add_delta_layer(&delta));
    let turns = turns(drafts);
    assert!(turns.iter().any(|turn| !turn.moves.is_empty()));
    let cpu = || Cpu::new(4, &spec, CacheDtype::Bf16, LIMITS).unwrap();
    let mut of_cpu = Vec::new();
    let keep = |snapshot: Vec<u8>| {
        of_cpu.push(snapshot.clone());
        snapshot
    };
    let expected = results(cpu(), delta, layer, &turns, keep);
    let check = |what: &str, rows: Vec<Vec<f32>>| {
        for (row, (got, expected)) in rows.iter().zip(&expected).enumerate() {
            let error = relative_error(got, expected);
            assert!(error <= TOLERANCE, "{what}: row {row} is off by {error}");
        }
    };
    for (kernels, target) in [("best", Target::best as fn(u32) -> Target), ("portable", Target::portable)] {
        let gpu = || Cuda::with_target(0, &spec, CacheDtype::Bf16, LIMITS, true, target).unwrap();
        check(kernels, results(gpu(), delta, layer, &turns, |snapshot| snapshot));

        // Each device resumes from the other's snapshots.
        let (mut given, mut of_gpu) = (of_cpu.iter(), Vec::new());
        let trade = |snapshot| {
            of_gpu.push(snapshot);
            given.next().unwrap().clone()
        };
        check(&format!("{kernels}, from the CPU's snapshots"), results(gpu(), delta, layer, &turns, trade));
        let take = |_| of_gpu.remove(0);
        check(&format!("the CPU, from the snapshots of {kernels}"), results(cpu(), delta, layer, &turns, take));
    }
}

/// Qwen3.5's. With so many heads a block takes several sequences.
const LARGE: DeltaSpec =
    DeltaSpec { heads: 32, key_heads: 16, key_size: 128, value_size: 128, taps: 4, by_key_head: false, norm_eps: 1e-6 };

#[test]
fn matrices_that_lag_match_the_cpu() {
    compare(LARGE, 0);
}

#[test]
fn drafts_and_small_heads_match_the_cpu() {
    compare(DeltaSpec { heads: 24, key_heads: 8, key_size: 16, value_size: 32, by_key_head: true, ..LARGE }, 3);
}
