//! Steps that are queued behind one another, with the tokens carried on the device.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use baton_engine::{Engine, Lookahead, Progress, Settings};
use baton_pages::{CacheDtype, PageId, pages_for};
use baton_protocol::{Adjustment, Chunk, Decode, Input, MAX_TOP_LOGPROBS, Sampling, Step};

use crate::harness::{Case, Fixture, Record, device};

const CHUNK: usize = 50;

fn overlapping(fixture: &Fixture) -> Settings {
    Settings { overlap_steps: Some(true), ..fixture.settings(CHUNK, 0) }
}

/// Every step of the cases, each with the cases that its decodes are of. No new token is named in any: it is forced,
/// and then carried. The order of the cases turns with each step, so that no row carries its own.
fn steps(cases: &[Case]) -> Vec<(Step, Vec<usize>)> {
    let (mut steps, mut cached) = (Vec::<(Step, Vec<usize>)>::new(), vec![0; cases.len()]);
    loop {
        let (mut step, mut owners) = (Step::default(), Vec::new());
        for index in (0..cases.len()).map(|place| (place + steps.len()) % cases.len()) {
            let (Case { prompt, tokens, .. }, start) = (&cases[index], cached[index]);
            let pages = |end| (0..pages_for(end)).map(|page| (page * cases.len() + index) as PageId).collect();
            if start + 1 < prompt.len() {
                cached[index] = (start + CHUNK).min(prompt.len() - 1);
                let (tokens, pages) = (prompt[start..cached[index]].to_vec(), pages(cached[index]));
                step.chunks.push(Chunk { tokens, start, pages });
            } else if let Some(&next) = tokens.get(start + 1 - prompt.len()) {
                let before = steps.last().and_then(|(_, owners)| owners.iter().position(|&owner| owner == index));
                let token = before.map_or_else(|| Input::Known(prompt[start]), Input::Carried);
                let adjustments = vec![Adjustment { token: next, penalty: 1.0, bias: 1000.0 }];
                let sampling = Sampling { top_logprobs: MAX_TOP_LOGPROBS, adjustments, ..Sampling::GREEDY };
                step.decodes.push(Decode { token, position: start, pages: pages(start + 1), sampling });
                owners.push(index);
                cached[index] += 1;
            }
        }
        if step.rows() == 0 {
            return steps;
        }
        steps.push((step, owners));
    }
}

/// Starts each step before it finishes the one before.
fn run(engine: &mut Engine, cases: &[Case]) -> Vec<Record> {
    let mut records = Vec::from_iter(cases.iter().map(|_| Record::default()));
    let (mut steps, mut in_flight) = (steps(cases).into_iter(), VecDeque::new());
    loop {
        for (step, owners) in steps.by_ref().take(2 - in_flight.len()) {
            engine.start(&step, &Lookahead::default(), None).unwrap();
            in_flight.push_back(owners);
        }
        let Some(owners) = in_flight.pop_front() else { break };
        for (index, sample) in owners.into_iter().zip(engine.finish().unwrap().samples) {
            let errors = &mut records[index].errors;
            errors.push(cases[index].steps[errors.len()].error(&sample));
        }
    }
    assert!(records.iter().zip(cases).all(|(record, case)| record.errors.len() == case.tokens.len()));
    records
}

#[test]
fn float32_matches_at_every_step_with_carried_tokens() {
    for fixture in Fixture::all() {
        fixture.assert_exact(&run(&mut fixture.load(&overlapping(&fixture)), &fixture.cases));
    }
}

#[test]
fn carried_tokens_match_in_the_median() {
    for fixture in Fixture::rounded(|_| true) {
        let settings = Settings { device: device(), kv_cache_dtype: CacheDtype::Bf16, ..overlapping(&fixture) };
        assert!(fixture.medians_match(&run(&mut fixture.load(&settings), &fixture.cases)), "{}", fixture.name);
    }
}

fn decode(token: Input) -> Step {
    Step { decodes: vec![Decode { token, position: 0, pages: vec![0], sampling: Sampling::GREEDY }], chunks: vec![] }
}

#[test]
fn each_queued_step_reports_its_own_layers() {
    let fixture = Fixture::small("deepseek_v32");
    let (mut engine, (report, reports)) = (fixture.load(&overlapping(&fixture)), mpsc::channel());
    for page in 0..2 {
        let (chunk, report) = (Chunk { tokens: vec![5, 6], start: 0, pages: vec![page] }, report.clone());
        let progress: Progress = Arc::new(move |layers| report.send((page, layers)).unwrap());
        engine.start(&Step { decodes: vec![], chunks: vec![chunk] }, &Lookahead::default(), Some(&progress)).unwrap();
    }
    (0..2).for_each(|_| drop(engine.finish().unwrap()));
    assert_eq!(Vec::from_iter(reports.try_iter()), [(0, 1), (0, 2), (1, 1), (1, 2)]);
}

#[test]
fn a_third_step_a_token_that_nobody_samples_and_a_finish_too_many_are_refused() {
    let (fixture, none) = (Fixture::small("llama"), Lookahead::default());
    let mut engine = fixture.load(&overlapping(&fixture));
    let mut start = |token| engine.start(&decode(token), &none, None).map_err(|error| error.to_string());
    assert!(start(Input::Carried(0)).unwrap_err().contains("does not sample"));
    start(Input::Known(5)).unwrap();
    assert!(start(Input::Carried(1)).unwrap_err().contains("does not sample"));
    start(Input::Carried(0)).unwrap();
    assert!(start(Input::Known(5)).unwrap_err().contains("must finish first"));
    engine.finish().unwrap();
    assert!(engine.step(&decode(Input::Known(5))).unwrap_err().to_string().contains("must finish first"));
    assert_eq!(engine.finish().unwrap().samples.len(), 1);
    assert!(engine.finish().unwrap_err().to_string().contains("never started"));
}

#[test]
fn steps_overlap_on_a_cpu_only_if_asked_to_and_never_with_a_draft_layer() {
    let fixture = Fixture::small("deepseek_v3");
    let mut engine = fixture.load(&fixture.settings(CHUNK, 0));
    engine.step(&decode(Input::Known(5))).unwrap();
    assert!(engine.step(&decode(Input::Carried(0))).unwrap_err().to_string().contains("do not overlap"));

    let drafting = Settings { num_speculative_tokens: 1, ..overlapping(&fixture) };
    let refusal = Engine::load(&fixture.checkpoint, &drafting).err().unwrap().to_string();
    assert!(refusal.contains("--overlap-steps") && refusal.contains("--num-speculative-tokens"), "{refusal}");
}
