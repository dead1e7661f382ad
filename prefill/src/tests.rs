use std::iter;
use std::sync::Arc;

use baton_cache::{Eviction, PagePool, Tiers};
use baton_pages::{CacheDtype, Digest, Fingerprint, HostPool, Layout, ModelId, Region, Reserved, Token};
use baton_protocol::{BootId, Capacity, Computed, Fill, Holder, Peer, Sample, Scheduled, Work};
use baton_scheduler::Received;

use super::*;

fn peer(boot: u64) -> Peer {
    Peer { boot: BootId(boot), address: ([127, 0, 0, 1], 1).into() }
}

fn prefill(pages: usize, max_num_batched_tokens: usize) -> Prefill {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    let (pool, max_model_len) = (PagePool::new(pages, Some(Eviction::Lru)), pages * 64);
    let memory = HostPool::new(&Layout::without_state(vec![Region::of_tokens(0, vec![4])]), pages).unwrap();
    Prefill::new(Context {
        tiers: Arc::new(Tiers::new(pool.clone(), Arc::new(memory), None)),
        pages: pool,
        capacity: Capacity {
            pages,
            state_slots: 0,
            snapshot_interval: 1024,
            unsaved_snapshots: 0,
            vocab: 1000,
            max_model_len,
            max_num_seqs: 3,
            max_num_batched_tokens,
            num_speculative_tokens: 0,
            max_in_flight: 1,
            chunk_alignment: 1,
        },
        fingerprint: Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false },
        here: peer(0),
    })
}

/// Asks for `len` copies of `token`. The job's id is also its time of arrival.
fn ask(prefill: &mut Prefill, job: JobId, token: Token, len: usize, skip_pages: usize) {
    let (fingerprint, tokens) = (prefill.context.fingerprint, vec![token; len]);
    let fill = Fill { skip_pages, arrival_us: job, ..Fill::new(fingerprint, tokens) };
    prefill.handle(Event::Fill(job, fill.into()));
}

/// The outcome of any step of these tests.
fn finite() -> Outcome {
    Outcome { sequences: vec![Computed::default(); 3] }
}

fn span(chunk: &Scheduled) -> String {
    format!("{}..{}", chunk.start, chunk.start + chunk.tokens.len())
}

fn describe(action: &Action) -> String {
    match action {
        Action::SupplyPlanned(job, pages) => format!("{job}: {} pages", pages.len()),
        Action::Supply(job, Supply::Pages(pages)) => format!("{job}: {} cached pages", pages.len()),
        Action::Supply(job, last) => format!("{job}: {last:?}"),
        other => panic!("{other:?}"),
    }
}

/// Runs until idle, and lists each chunk and each action. The actions are returned too, with their claims.
fn run(prefill: &mut Prefill) -> (Vec<String>, Vec<Action>) {
    let (mut log, mut held) = (Vec::new(), Vec::new());
    loop {
        let step = prefill.plan();
        if let Some(Batch { step, .. }) = &step {
            log.push(step.sequences.iter().map(span).collect::<Vec<_>>().join(" + "));
            prefill.complete(finite());
        }
        held.extend(iter::from_fn(|| prefill.poll_action()).inspect(|action| log.push(describe(action))));
        if step.is_none() {
            return (log, held);
        }
    }
}

#[test]
fn a_page_is_supplied_with_the_step_that_completes_it() {
    let mut prefill = prefill(8, 100);
    ask(&mut prefill, 1, 7, 210, 0);
    let expected =
        ["0..100", "1: 1 pages", "100..200", "1: 2 pages", "200..210", "1: 1 pages", "1: Done { cached_tokens: 0 }"];
    assert_eq!(run(&mut prefill).0, expected);
    assert_eq!(prefill.load(), Load::default());
}

#[test]
fn the_older_fill_goes_first_and_the_next_takes_up_the_rest_of_the_step() {
    let mut prefill = prefill(8, 50);
    ask(&mut prefill, 2, 7, 45, 0);
    ask(&mut prefill, 1, 8, 40, 0);
    assert_eq!(run(&mut prefill).0[..2], ["0..40 + 0..10", "1: 1 pages"]);
}

#[test]
fn a_cached_prefix_is_not_computed_and_skipped_pages_are_not_supplied() {
    let mut prefill = prefill(8, 512);
    ask(&mut prefill, 1, 7, 200, 0);
    run(&mut prefill);
    ask(&mut prefill, 2, 7, 192, 1);
    assert_eq!(run(&mut prefill).0, ["2: 2 cached pages", "2: Done { cached_tokens: 192 }"]);
}

#[test]
fn fills_that_arrive_together_compute_their_prefix_once_and_hold_up_no_other() {
    let mut prefill = prefill(16, 512);
    [(1, 7, 130), (2, 7, 140), (3, 8, 10)]
        .into_iter()
        .for_each(|(job, token, len)| ask(&mut prefill, job, token, len, 0));
    let chunks: Vec<String> = run(&mut prefill).0.into_iter().filter(|line| line.contains("..")).collect();
    assert_eq!(chunks, ["0..130 + 0..10", "128..140"]);
}

#[test]
fn a_prefix_is_fetched_while_others_compute_and_only_the_rest_is_computed() {
    let mut prefill = prefill(16, 64);
    ask(&mut prefill, 1, 8, 100, 0);
    let holder = Some(Holder { peer: peer(1), pages: 2 });
    let fill = Fill { holder, arrival_us: 2, ..Fill::new(prefill.context.fingerprint, vec![7; 150]) };
    prefill.handle(Event::Fill(2, fill.into()));
    assert_eq!(prefill.plan().unwrap().step.sequences.len(), 1);
    let Some(Action::LoadPrefix(2, mut prefix)) = prefill.poll_action() else { panic!("no prefix was loaded") };
    prefill.complete(finite());
    run(&mut prefill);

    let pull = prefix.ask_holder(|| true).unwrap();
    assert_eq!((pull.fill.tokens.len(), pull.fill.cached_only), (128, true));
    prefix.holder_answered(Ok(Received {
        pages: pull.pages.into_iter().map(Reserved::commit).collect(),
        cached_tokens: 0,
        scores: Vec::new(),
    }));
    prefill.handle(Event::PrefixLoaded(2, prefix.pending));
    assert_eq!(run(&mut prefill).0, ["128..150", "2: 2 cached pages", "2: 1 pages", "2: Done { cached_tokens: 128 }"]);
}

#[test]
fn a_fill_waits_whole_until_a_transfer_lets_go_of_its_pages() {
    let mut prefill = prefill(4, 512);
    ask(&mut prefill, 1, 7, 150, 0);
    ask(&mut prefill, 2, 8, 100, 0);
    let (log, in_transfer) = run(&mut prefill);
    assert_eq!(log, ["0..150", "1: 3 pages", "1: Done { cached_tokens: 0 }"]);
    assert_eq!(
        prefill.load(),
        Load { running: 0, waiting: 1, pages_in_use: 3, backlog_tokens: 100, ..Load::default() }
    );
    drop(in_transfer);
    assert_eq!(run(&mut prefill).0[0], "0..100");
}

#[test]
fn a_draining_worker_finishes_its_fills_and_takes_no_more() {
    let mut prefill = prefill(8, 512);
    ask(&mut prefill, 1, 7, 10, 0);
    prefill.handle(Event::Drain);
    ask(&mut prefill, 2, 7, 10, 0);
    assert_eq!(run(&mut prefill).0, ["0..10", "2: Refused(Busy)", "1: 1 pages", "1: Done { cached_tokens: 0 }"]);
    assert_eq!(prefill.load(), Load { draining: true, ..Load::default() });
}

#[test]
fn a_full_queue_refuses_and_closing_frees_everything() {
    let mut prefill = prefill(8, 64);
    (1..=4).for_each(|job| ask(&mut prefill, job, 7, 200, 0));
    assert_eq!(describe(&prefill.poll_action().unwrap()), "4: Refused(Busy)");
    prefill.plan().unwrap();
    prefill.complete(finite());
    drop(prefill.poll_action());
    (1..=3).for_each(|job| prefill.handle(Event::Closed(job)));
    assert_eq!(prefill.load(), Load::default());
}

/// Plans a step, and lists its chunks and what is supplied with it. The batch stands for the step in flight.
fn queue(prefill: &mut Prefill) -> (Batch, Vec<String>) {
    let batch = prefill.plan().unwrap();
    let log = batch.step.sequences.iter().map(span).chain(actions(prefill)).collect();
    (batch, log)
}

fn finish(prefill: &mut Prefill, batch: Batch) -> Vec<String> {
    drop(batch);
    prefill.complete(finite());
    actions(prefill).collect()
}

fn actions(prefill: &mut Prefill) -> impl Iterator<Item = String> {
    iter::from_fn(|| prefill.poll_action()).map(|action| describe(&action))
}

#[test]
fn the_next_chunk_and_the_next_fill_are_queued_and_each_is_done_only_with_its_own_step() {
    let mut prefill = prefill(8, 100);
    ask(&mut prefill, 1, 7, 150, 0);
    ask(&mut prefill, 2, 8, 80, 0);
    let ((first, log), (second, queued_log)) = (queue(&mut prefill), queue(&mut prefill));
    assert_eq!([log, queued_log].concat(), ["0..100", "1: 1 pages", "100..150", "0..50", "1: 2 pages"]);
    assert_eq!((finish(&mut prefill, first).len(), prefill.load().backlog_tokens), (0, 130));
    let (third, log) = queue(&mut prefill);
    assert_eq!(log, ["50..80", "2: 2 pages"]);
    assert_eq!(finish(&mut prefill, second), ["1: Done { cached_tokens: 0 }"]);
    assert!(prefill.plan().is_none());
    assert_eq!(finish(&mut prefill, third), ["2: Done { cached_tokens: 0 }"]);
    assert_eq!(prefill.load(), Load::default());
}

#[test]
fn a_prefix_in_flight_is_neither_shared_nor_computed_again() {
    let mut prefill = prefill(8, 512);
    (1..=2).for_each(|job| ask(&mut prefill, job, 7, 130, 0));
    let (running, _) = queue(&mut prefill);
    assert!(prefill.plan().is_none() && prefill.poll_action().is_none());
    finish(&mut prefill, running);
    assert_eq!(queue(&mut prefill).1, ["128..130", "2: 2 cached pages", "2: 1 pages"]);
}

#[test]
fn the_pages_of_a_closed_fill_go_to_no_other_until_its_last_step_has_finished() {
    let mut prefill = prefill(4, 100);
    (1..=2).for_each(|job| ask(&mut prefill, job, job as Token, 250, 0));
    let ((running, _), (queued, _)) = (queue(&mut prefill), queue(&mut prefill));
    prefill.handle(Event::Closed(1));
    finish(&mut prefill, running);
    assert!(prefill.plan().is_none());
    finish(&mut prefill, queued);
    assert_eq!(queue(&mut prefill).1, ["0..100", "2: 1 pages"]);
}

#[test]
fn a_chunk_that_is_not_finite_refuses_its_fill_and_caches_nothing() {
    let mut prefill = prefill(8, 100);
    ask(&mut prefill, 1, 7, 210, 0);
    prefill.plan().unwrap();
    prefill.complete(Outcome { sequences: vec![Computed { non_finite: true, ..Computed::default() }] });
    assert_eq!(run(&mut prefill).0, ["1: 1 pages", "1: Refused(NonFinite)"]);
    assert_eq!((prefill.load(), prefill.context.pages.usage().cached), (Load::default(), 0));
}

#[test]
fn a_short_fill_passes_a_long_one_between_its_chunks() {
    let mut prefill = prefill(32, 100);
    (1..=2).for_each(|job| ask(&mut prefill, job, job as Token, 500, 0));
    let (first, _) = queue(&mut prefill);
    finish(&mut prefill, first);
    ask(&mut prefill, 3, 7, 5, 0);
    let (second, log) = queue(&mut prefill);
    assert_eq!(log[..2], ["100..195", "0..5"]);
    assert_eq!(finish(&mut prefill, second), ["3: Done { cached_tokens: 0 }"]);
    assert_eq!((prefill.load().running, prefill.load().waiting), (1, 1));
}

#[test]
fn long_fills_finish_while_short_ones_never_stop_coming() {
    let (mut prefill, mut done) = (prefill(64, 100), Vec::new());
    (1..=2).for_each(|job| ask(&mut prefill, job, job as Token, 500, 0));
    // At half of each step they need 20.
    for job in 3..25 {
        ask(&mut prefill, job, job as Token, 60, 0);
        ask(&mut prefill, 100 + job, 100 + job as Token, 25, 0);
        let (batch, _) = queue(&mut prefill);
        done.extend(finish(&mut prefill, batch));
    }
    assert!(["1", "2"].iter().all(|job| done.contains(&format!("{job}: Done {{ cached_tokens: 0 }}"))), "{done:?}");
}

#[test]
fn a_scored_fill_is_computed_whole_in_chunks_even_when_it_is_cached() {
    let mut prefill = prefill(8, 100);
    ask(&mut prefill, 1, 7, 150, 0);
    run(&mut prefill);
    let fill = Fill { prompt_logprobs: Some(2), ..Fill::new(prefill.context.fingerprint, vec![7; 150]) };
    prefill.handle(Event::Fill(2, fill.into()));
    while let Some(Batch { step, .. }) = prefill.plan() {
        assert!(matches!(step.sequences[0].work, Work::Score { top_logprobs: 2, .. }));
        let samples = vec![Sample { token: 7, logprob: 0.0, top: Vec::new() }; step.rows()];
        prefill.complete(Outcome { sequences: vec![Computed { samples, ..Computed::default() }] });
    }
    let actions = Vec::from_iter(iter::from_fn(|| prefill.poll_action()));
    let [.., Action::Supply(2, Supply::Scores(scores)), Action::Supply(2, Supply::Done { cached_tokens: 0 })] =
        &actions[..]
    else {
        panic!("{actions:?}");
    };
    assert!(scores.iter().map(|score| score.position).eq(1..=150));
}
