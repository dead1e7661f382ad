//! Steps that reach the edges of tiles, pages, splits and passes, and steps that are queued behind one another.

use std::sync::mpsc;

use baton_kernels::{Device, Error, MAX_PASSES, Pass};
use baton_pages::{CacheDtype, PageId, mix, pages_for};
use baton_protocol::{Input, Sample, Scheduled, Step};

use crate::shapes::Shape;
use crate::{gpu, portable_gpu, projection, random, sampling::varied_step, shapes};

/// A prime, so that stepping through the pool by any stride shuffles it.
pub(crate) const PAGES: usize = 401;
/// Tokens are drawn from this many.
pub(crate) const TOKENS: usize = 509;

/// Sequences decode at the given positions, and chunks are `(start, length)`. No two share a page.
pub(crate) fn step(seed: u64, decodes: &[usize], chunks: &[(usize, usize)]) -> Step {
    let mut pool = (0..PAGES).map(|page| (page * (37 + seed as usize) % PAGES) as PageId);
    let mut pages = |end| (0..pages_for(end)).map(|_| pool.next().unwrap()).collect();
    let mut tokens = (0..).map(|index| (mix(seed, index) % TOKENS as u64) as u32);
    let mut step = Step::default();
    for &position in decodes {
        step.sequences.push(Scheduled::decode(tokens.next().unwrap(), position, pages(position + 1)));
    }
    for &(start, len) in chunks {
        let tokens = Vec::from_iter(tokens.by_ref().take(len));
        step.sequences.push(Scheduled::prefill(&tokens, 0, start, pages(start + len)));
    }
    step
}

pub(crate) fn all() -> Vec<Step> {
    let many: Vec<_> = (0..37).map(|index| index * 11).collect();
    vec![
        step(1, &[70], &[]),
        step(2, &[0, 31, 32, 63, 64], &[]),
        // The same graph again, with other lengths and less padding.
        step(3, &[8999, 1, 700, 0, 129, 5, 2000], &[]),
        step(4, &many, &[]),
        step(5, &[], &[(0, 1)]),
        step(6, &[3, 500], &[(0, 300), (61, 131), (200, 7), (127, 257)]),
        // One chunk straddles two passes, and one needs three.
        step(7, &[90], &[(4080, 40), (0, 65), (8300, 3)]),
        // So many keys that a block takes many pages, and several rows.
        drafting(8, 8, &[8963, 7, 70, 200, 8]),
        // Decodes read pages before their last that their own step writes.
        drafting(9, 3, &[65, 64, 129, 2999, 65, 128, 64, 65, 129, 64, 65, 128, 64, 65, 193, 64]),
        prompt_end(),
        // As many rows as the thin products take, one of which is padding.
        step(11, &[3000, 0, 65], &[]),
        step(12, &[64, 9], &[]),
    ]
}

/// Sequences that end at `ends`, each with `rows` decodes at adjacent positions.
fn drafting(seed: u64, rows: usize, ends: &[usize]) -> Step {
    let mut step = step(seed, ends, &[]);
    for sequence in &mut step.sequences {
        sequence.tokens = (0..rows as u64).map(|row| Input::Known((mix(seed, row) % TOKENS as u64) as u32)).collect();
        sequence.start -= rows - 1;
    }
    step
}

/// The last token of a prompt, in the step that caches the 200 before it.
fn prompt_end() -> Step {
    let mut step = step(10, &[8999, 300], &[(100, 200)]);
    step.sequences[1].pages = step.sequences[2].pages.clone();
    step
}

/// Each sequence's first new position, the position after its last, and its pages.
pub(crate) fn sequences(step: &Step) -> impl Iterator<Item = (usize, usize, &[PageId])> {
    step.attention_runs().map(|(positions, pages)| (positions.start, positions.end, pages))
}

/// Every sample of a chain of steps, each of which takes most of its tokens from other rows of the one before: on the
/// device while that one runs if they `overlap`, or else from the host.
fn chain<D: Device>(mut device: D, overlap: bool) -> Vec<Vec<Sample>> {
    const WIDTH: usize = 2048;
    let mut load = |weight| device.load_matrix(&[weight]).unwrap();
    let (table, head) = (load(random(1, TOKENS, WIDTH, 1.0)), load(projection(2, TOKENS, WIDTH)));
    let ballast = load(projection(3, 8 * WIDTH, WIDTH));
    let (mut x, mut unused) = (device.tensor(WIDTH).unwrap(), device.tensor(8 * WIDTH).unwrap());
    let _pool = device.allocate_pool(PAGES, 0).unwrap();

    // One graph behind itself, graphs that are recorded while another runs, and steps with chunks in between.
    let sizes = [1, 1, 1, 13, 16, 14, 15, 40, 3, 33, 40, 34, 35, 1, 13, 13];
    let mut samples: Vec<Vec<Sample>> = Vec::new();
    for (index, decodes) in sizes.into_iter().enumerate() {
        let (mut step, samplings) = varied_step(TOKENS, index as u64, decodes, 20);
        for (row, decode) in step.sequences.iter_mut().enumerate().filter(|(row, _)| index > 0 && row % 4 != 3) {
            let source = (7 * row + index) % sizes[index - 1];
            decode.tokens[0] = if overlap { Input::Carried(source) } else { samples[index - 1][source].token.into() };
        }
        step.sequences.extend((index % 5 == 4).then(|| Scheduled::prefill(&[7; 9], 0, 0, vec![0])));
        let forward = |device: &mut D, batch: &D::Batch| {
            device.embed(batch, &table, 1.0, &mut x)?;
            // So that the host has written the next step long before this one samples.
            (0..20).try_for_each(|_| device.linear(batch, &x, &ballast, &mut unused))?;
            device.logits(batch, &x, &head)
        };
        device.forward(&step, Pass::default(), forward).unwrap();
        device.sample(&samplings).unwrap();
        samples.extend((index > 0 || !overlap).then(|| device.finish().unwrap().samples));
    }
    samples.extend(overlap.then(|| device.finish().unwrap().samples));
    assert!(samples.iter().map(Vec::len).eq(sizes));
    samples
}

#[test]
fn queued_steps_with_carried_tokens_sample_just_what_steps_in_turn_do() {
    let shape = Shape { vocab: TOKENS, ..shapes::gqa(6, 3, 16) };
    for open in [gpu, portable_gpu] {
        let [queued, in_turn] = [true, false].map(|overlap| chain(open(&shape, CacheDtype::Bf16), overlap));
        assert_eq!(queued, in_turn);
    }
}

#[test]
fn a_pass_is_refused_while_every_lane_is_taken() {
    let mut device = gpu(&shapes::gqa(6, 3, 16), CacheDtype::Bf16);
    let _pool = device.allocate_pool(PAGES, 0).unwrap();
    let mut start = || {
        device.forward(&step(1, &[], &[(0, 9)]), Pass::default(), |_, _| Ok(()))?;
        device.sample(&[])
    };
    (0..MAX_PASSES).for_each(|_| start().unwrap());
    assert!(start().unwrap_err().to_string().contains("must finish first"));
    (0..MAX_PASSES).for_each(|_| drop(device.finish().unwrap()));
}

#[test]
fn a_queued_step_has_made_its_calls_when_it_has_ended_and_one_that_failed_makes_no_more() {
    let mut device = gpu(&shapes::gqa(6, 3, 16), CacheDtype::Bf16);
    let (_pool, (sender, calls)) = (device.allocate_pool(PAGES, 0).unwrap(), mpsc::channel());
    let mut start = |name: char, outcome: Result<(), Error>| {
        device.forward(&step(1, &[], &[(0, 9)]), Pass::default(), |device, batch| {
            for sender in [sender.clone(), sender.clone()] {
                device.when_done(batch, Box::new(move || sender.send(name).unwrap()))?;
            }
            outcome
        })?;
        device.sample(&[])
    };
    start('a', Ok(())).unwrap();
    start('x', Err(Error::BadSpan)).unwrap_err();
    // It may have made calls before it failed.
    let mut made = String::from_iter(calls.try_iter().filter(|&name| name != 'x'));
    start('b', Ok(())).unwrap();
    while device.is_running().unwrap() {}
    made.extend(calls.try_iter());
    assert!(made.starts_with("aa"), "{made}");
    assert!(device.finish().is_ok() && device.finish().is_ok());
    made.extend(calls.try_iter());
    assert_eq!(made, "aabb");
    assert!(device.finish().is_err() && !device.is_running().unwrap());
}
