//! Replicas of one rank each that share their experts.

use std::sync::{Arc, OnceLock, mpsc};

use baton_engine::{Engine, Error, Progress, Settings};
use baton_protocol::{Scheduled, Step};

use crate::group::{CHUNK, on_ranks, rounded, run_group, sized};
use crate::harness::Fixture;

fn spread(settings: Settings, experts: usize) -> Settings {
    sized(settings, [1, 1, experts])
}

#[test]
fn float32_matches_on_ranks_that_are_busy_uneven_or_idle() {
    // 3 ranks do not divide 16 experts.
    for (name, size, depth, owners) in [
        ("deepseek_v2_grouped", 2, 0, [0, 0, 1, 0, 1, 1, 0]),
        ("kimi_w4a16", 3, 0, [2, 2, 2, 0, 2, 0, 2]),
        ("deepseek_v3_fp8", 2, 1, [1; 7]),
        ("deepseek_v32", 4, 3, [0, 1, 3, 3, 3, 1, 3]),
        // Stacked experts, a dense layer between two with experts, and selections that layers share.
        ("granitemoe", 3, 0, [0, 1, 2, 2, 0, 1, 0]),
        ("qwen3_moe", 2, 0, [1, 0, 1, 0, 1, 0, 1]),
        ("glm_moe_dsa", 2, 2, [0, 0, 1, 0, 1, 1, 0]),
    ] {
        let fixture = Fixture::small(name);
        fixture.assert_exact(&run_group(&fixture, &spread(fixture.settings(CHUNK, depth), size), &owners));
    }
}

#[test]
fn four_full_steps_go_through_the_scratch_of_one() {
    let fixture = Fixture::small("deepseek_v2_lite");
    let settings = Settings { max_num_batched_tokens: Some(CHUNK), ..fixture.settings(CHUNK, 0) };
    fixture.assert_exact(&run_group(&fixture, &spread(settings, 4), &[4, 4, 4, 0, 1, 2, 3]));
}

#[test]
fn two_ranks_match_in_the_median_and_accept_as_many_drafts_as_the_reference() {
    let fixture = Fixture::small("deepseek_v3_mtp");
    let records = run_group(&fixture, &spread(rounded(&fixture, 1), 2), &[0, 0, 0, 0, 0, 1, 1]);
    assert!(fixture.medians_match(&records));
    assert!(records.iter().zip(&fixture.cases).all(|(record, case)| Some(record.counts) == case.mtp_counts));
}

#[test]
fn sparse_drafts_match_in_the_median_beside_a_rank_that_never_has_a_row() {
    // Only the cases that are too short for rounding to change what this indexer selects.
    let fixture = Fixture::small("deepseek_v32");
    assert!(fixture.medians_match(&run_group(&fixture, &spread(rounded(&fixture, 2), 2), &[1, 1])));
}

fn fill() -> Step {
    vec![Scheduled::prefill(&[5, 6, 7], 8, 0, vec![0])].into()
}

#[test]
fn an_idle_rank_is_called_for_one_step_and_may_then_sleep() {
    let fixture = Fixture::small("deepseek_v3");
    on_ranks(&spread(fixture.settings(CHUNK, 2), 2), |rank, settings| {
        let mut engine = fixture.load(&settings);
        if rank == 0 {
            return drop(engine.step(&fill(), &[]).unwrap());
        }
        let (group, (wake, woken)) = (settings.group.unwrap(), mpsc::channel());
        group.on_call(move || wake.send(()).unwrap_or_default());
        while !group.is_called() {
            woken.recv().unwrap();
        }
        assert!(engine.step(&Step::default(), &[]).unwrap().sequences.is_empty());
        assert!(!group.is_called());
    });
}

#[test]
fn a_failure_frees_a_rank_that_waits_in_a_collective() {
    let fixture = Fixture::small("deepseek_v3");
    let freed = Arc::new(OnceLock::new());
    let errors = on_ranks(&spread(rounded(&fixture, 0), 2), |rank, settings| {
        let (mut engine, group, held) = (fixture.load(&settings), settings.group.unwrap(), Arc::clone(&freed));
        // Rank 1 gets no further than its first layer until rank 0's step has ended.
        let stall: Progress = Arc::new(move |_| {
            group.fail("a fault of the test's");
            held.wait();
        });
        let started = engine.forward(&fill(), (rank == 1).then_some(&stall));
        let outcome = started.and_then(|()| engine.sample(&[])).and_then(|()| engine.finish());
        freed.get_or_init(|| ());
        outcome.unwrap_err()
    });
    let names_the_cause = |error: &Error| matches!(error, Error::Group(_)) && error.to_string().contains("the test's");
    assert!(errors.iter().all(names_the_cause), "{errors:?}");
}

#[test]
fn ranks_that_differ_are_refused_by_name() {
    let fixtures = ["deepseek_v3", "deepseek_v3_mtp"].map(Fixture::small);
    let assert_refused = |name: &str, load: &(dyn Fn(usize, Settings) -> Result<Engine, Error> + Sync)| {
        for refusal in on_ranks(&spread(fixtures[0].settings(CHUNK, 0), 2), |rank, settings| load(rank, settings).err())
        {
            assert!(refusal.as_ref().unwrap().to_string().contains(&format!("differ in {name}")), "{refusal:?}");
        }
    };
    assert_refused("weights", &|rank, settings| Engine::load(&fixtures[rank].checkpoint, &settings));
    assert_refused("--num-speculative-tokens", &|rank, settings| {
        Engine::load(&fixtures[0].checkpoint, &Settings { num_speculative_tokens: rank, ..settings })
    });
}
