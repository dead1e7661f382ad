//! State beside pages: going on from a snapshot, and from drafts that were accepted or rejected.

use std::ops::Range;

use baton_engine::{Engine, Settings};
use baton_pages::{CacheDtype, PageId, Token};
use baton_protocol::{Input, Sample, Scheduled, StateSlots, Work};

use crate::group::{on_replicas, sized};
use crate::harness::{Drafts, Fixture, Record, device, forcing, greedy_drafts, run};

/// Every offset in a page, a window and a group of 128.
const CUTS: Range<usize> = 126..258;
/// The tokens that follow each cut. They complete a group of 4, and after some cuts one of 128.
const BRANCH: usize = 9;
const PAGES: PageId = 5;
const TRUNK: PageId = 0;
const SNAPSHOT: PageId = 1;
const OTHER: PageId = 2;

fn score(engine: &mut Engine, tokens: &[Token], positions: Range<usize>, state: StateSlots) -> Vec<Sample> {
    let chunk = Scheduled::prefill(&tokens[positions.clone()], 0, positions.start, (0..PAGES).collect());
    let work = Work::Score { next: tokens[positions.end], top_logprobs: 0 };
    let step = vec![Scheduled { work, ..chunk.with_state(Some(state)) }].into();
    engine.step(&step, &[]).unwrap().sequences.remove(0).samples
}

/// A trunk decodes through the cuts, with drafts that are all rejected, and leaves a snapshot at each. A branch goes on
/// from that in a slot which another branch has used. Their errors are against a run that was never cut.
fn errors_after_each_cut(fixture: &Fixture, engine: &mut Engine) -> [Record; 2] {
    let count = engine.capacity().num_speculative_tokens;
    let tokens = &fixture.cases.last().unwrap().prompt;
    let wrong = Vec::from_iter(tokens.iter().rev().copied());
    let cold = score(engine, tokens, 0..CUTS.end + BRANCH, StateSlots::at(TRUNK, 0));
    score(engine, &wrong, 0..CUTS.end + BRANCH, StateSlots::at(OTHER, 0));
    score(engine, tokens, 0..CUTS.start, StateSlots::at(TRUNK, 0));

    let [mut trunk, mut branches] = [Record::default(), Record::default()];
    for cut in CUTS {
        let fed = [tokens[cut]].into_iter().chain(wrong[cut..][..count].iter().copied()).map(Input::Known).collect();
        let state = Some(StateSlots { save: Some(SNAPSHOT), ..StateSlots::at(TRUNK, cut) });
        let decode = Scheduled {
            tokens: fed,
            start: cut,
            pages: (0..PAGES).collect(),
            state,
            media: Default::default(),
            work: greedy_drafts(count),
        };
        let samplings = vec![forcing(tokens[cut + 1]); 1 + count];
        let outcome = engine.step(&vec![decode].into(), &samplings).unwrap();
        trunk.errors.push((outcome.sequences[0].samples[0].logprob - cold[cut].logprob).abs());

        let restored = StateSlots { restore: Some(SNAPSHOT), ..StateSlots::at(OTHER, cut) };
        score(engine, &wrong, cut..cut + BRANCH, restored);
        let scores = score(engine, tokens, cut..cut + BRANCH, restored);
        branches.errors.extend(scores.iter().zip(&cold[cut..]).map(|(warm, cold)| (warm.logprob - cold.logprob).abs()));
    }
    [trunk, branches]
}

fn settings(fixture: &Fixture) -> Settings {
    fixture.settings(50, if fixture.has_draft_layer() { 3 } else { 0 })
}

#[test]
fn float32_goes_on_exactly_from_every_offset() {
    for name in ["mistral_window", "gpt_oss", "qwen3_next", "qwen3_5", "qwen3_5_moe", "deepseek_v4"] {
        let fixture = Fixture::small(name);
        fixture.assert_exact(&errors_after_each_cut(&fixture, &mut fixture.load(&settings(&fixture))));
    }
}

#[test]
fn ranks_go_on_exactly_from_every_offset() {
    for (name, sizes) in [("qwen3_next", [2, 2, 1]), ("gpt_oss", [2, 1, 2])] {
        let fixture = Fixture::small(name);
        let settings = sized(settings(&fixture), sizes);
        let errors = on_replicas(&fixture.checkpoint, &settings, |_, engine| errors_after_each_cut(&fixture, engine));
        fixture.assert_exact(&errors[0]);
    }
}

#[test]
fn bf16_goes_on_from_every_offset_and_matches_in_the_median() {
    for name in ["gpt_oss", "qwen3_5", "deepseek_v4_all_rows"] {
        let fixture = Fixture::small(name);
        let settings = Settings { device: device(), kv_cache_dtype: CacheDtype::Bf16, ..settings(&fixture) };
        assert!(fixture.medians_match(&errors_after_each_cut(&fixture, &mut fixture.load(&settings))));
    }
}

#[test]
fn accepted_drafts_stay_in_the_state_in_float32_and_in_the_median() {
    for name in ["qwen3_next", "deepseek_v4_all_rows"] {
        let fixture = Fixture::small(name);
        let records = |settings| run(&mut fixture.load(&settings), &fixture.cases, 50, Drafts::Foreseen);
        let exact = records(settings(&fixture));
        fixture.assert_exact(&exact);
        assert!(exact.iter().all(|record| record.counts.accepted == 17));
        let rounded = Settings { device: device(), kv_cache_dtype: CacheDtype::Bf16, ..settings(&fixture) };
        assert!(fixture.medians_match(&records(rounded)));
    }
}
