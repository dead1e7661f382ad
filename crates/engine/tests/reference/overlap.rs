//! Steps that are queued behind one another, with the tokens carried on the device.

use std::sync::{Arc, mpsc};

use baton_engine::{Engine, Progress, Settings};
use baton_pages::{CacheDtype, PageId, pages_for};
use baton_protocol::{Input, Sampling, Scheduled, StateSlots, Step};

use crate::group::{on_replicas, sized};
use crate::harness::{Case, Fixture, Record, device, forcing};

const CHUNK: usize = 50;

fn overlapping(fixture: &Fixture) -> Settings {
    Settings { overlap_steps: Some(true), ..fixture.settings(CHUNK, 0) }
}

/// A step, how to sample it, and the cases that its decodes are of.
type Planned = (Step, Vec<Sampling>, Vec<usize>);

/// Every step of the cases. No new token is named in any: it is forced, and then carried. The order of the cases turns
/// with each step, so that no row carries its own.
fn steps(cases: &[Case], has_state: bool) -> Vec<Planned> {
    let (mut steps, mut cached) = (Vec::<Planned>::new(), vec![0; cases.len()]);
    loop {
        let (mut decodes, mut chunks, mut samplings, mut owners) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for index in (0..cases.len()).map(|place| (place + steps.len()) % cases.len()) {
            let (Case { prompt, tokens, .. }, start) = (&cases[index], cached[index]);
            let pages = |end| (0..pages_for(end)).map(|page| (page * cases.len() + index) as PageId).collect();
            let state = has_state.then(|| StateSlots::at(index as PageId, start));
            if start + 1 < prompt.len() {
                let end = (start + CHUNK).min(prompt.len() - 1);
                chunks.push(Scheduled::prefill(&prompt[start..end], prompt[end], start, pages(end)).with_state(state));
                cached[index] = end;
            } else if let Some(&next) = tokens.get(start + 1 - prompt.len()) {
                let before = steps.last().and_then(|(.., owners)| owners.iter().position(|&owner| owner == index));
                let token = before.map_or_else(|| Input::Known(prompt[start]), Input::Carried);
                decodes.push(Scheduled::decode(token, start, pages(start + 1)).with_state(state));
                samplings.push(forcing(next));
                owners.push(index);
                cached[index] += 1;
            }
        }
        if decodes.is_empty() && chunks.is_empty() {
            return steps;
        }
        steps.push(([decodes, chunks].concat().into(), samplings, owners));
    }
}

/// As a worker does, it queues each forward pass, finishes the step before, and only then samples.
fn run(engine: &mut Engine, cases: &[Case]) -> Vec<Record> {
    let mut records = Vec::from_iter(cases.iter().map(|_| Record::default()));
    let mut finish = |engine: &mut Engine, owners: Vec<usize>| {
        for (index, computed) in owners.into_iter().zip(engine.finish().unwrap().sequences) {
            let errors = &mut records[index].errors;
            errors.push(cases[index].steps[errors.len()].error(&computed.samples[0]));
        }
    };
    let mut in_flight = None;
    for (step, samplings, owners) in steps(cases, engine.capacity().state_slots > 0) {
        engine.forward(&step, None).unwrap();
        if let Some(before) = in_flight.replace(owners) {
            finish(engine, before);
        }
        engine.sample(&samplings).unwrap();
    }
    finish(engine, in_flight.unwrap());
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
fn carried_tokens_reach_every_tensor_rank_and_the_first_stage() {
    for (name, sizes) in [("llama", [2, 1, 1]), ("qwen3_5", [1, 3, 1]), ("deepseek_v3", [2, 2, 2])] {
        let fixture = Fixture::small(name);
        let settings = sized(overlapping(&fixture), sizes);
        fixture.assert_exact(&on_replicas(&fixture.checkpoint, &settings, |_, it| run(it, &fixture.cases)).remove(0));
    }
}

#[test]
fn carried_tokens_of_every_checkpoint_match_in_the_median() {
    for fixture in Fixture::rounded(|_| true) {
        let settings = Settings { device: device(), kv_cache_dtype: CacheDtype::Bf16, ..overlapping(&fixture) };
        assert!(fixture.medians_match(&run(&mut fixture.load(&settings), &fixture.cases)), "{}", fixture.name);
    }
}

fn decode(token: Input) -> Step {
    vec![Scheduled::decode(token, 0, vec![0])].into()
}

#[test]
fn each_queued_step_reports_its_own_layers() {
    let fixture = Fixture::small("deepseek_v32");
    let (mut engine, (report, reports)) = (fixture.load(&overlapping(&fixture)), mpsc::channel());
    for page in 0..2 {
        let (chunk, report) = (Scheduled::prefill(&[5, 6], 7, 0, vec![page]), report.clone());
        let progress: Progress = Arc::new(move |layers| report.send((page, layers)).unwrap());
        engine.forward(&vec![chunk].into(), Some(&progress)).unwrap();
        engine.sample(&[]).unwrap();
    }
    (0..2).for_each(|_| drop(engine.finish().unwrap()));
    assert_eq!(Vec::from_iter(reports.try_iter()), [(0, 1), (0, 2), (1, 1), (1, 2)]);
}

#[test]
fn a_third_step_a_token_that_nobody_samples_and_a_finish_too_many_are_refused() {
    let fixture = Fixture::small("llama");
    let mut engine = fixture.load(&overlapping(&fixture));
    let mut start = |token| {
        engine
            .forward(&decode(token), None)
            .and_then(|()| engine.sample(&[Sampling::GREEDY]))
            .map_err(|error| error.to_string())
    };
    assert!(start(Input::Carried(0)).unwrap_err().contains("does not sample"));
    start(Input::Known(5)).unwrap();
    assert!(start(Input::Carried(1)).unwrap_err().contains("does not sample"));
    start(Input::Carried(0)).unwrap();
    assert!(start(Input::Known(5)).unwrap_err().contains("must finish first"));
    engine.finish().unwrap();
    assert!(
        engine
            .step(&decode(Input::Known(5)), &[Sampling::GREEDY])
            .unwrap_err()
            .to_string()
            .contains("must finish first")
    );
    assert_eq!(engine.finish().unwrap().sequences.len(), 1);
    assert!(engine.finish().unwrap_err().to_string().contains("never started"));
}

#[test]
fn steps_overlap_on_a_cpu_only_if_asked_to() {
    let fixture = Fixture::small("deepseek_v3");
    let mut engine = fixture.load(&fixture.settings(CHUNK, 0));
    engine.step(&decode(Input::Known(5)), &[Sampling::GREEDY]).unwrap();
    assert!(engine.forward(&decode(Input::Carried(0)), None).unwrap_err().to_string().contains("do not overlap"));
}
