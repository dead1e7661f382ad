//! Groups of ranks, each on a thread of its own.
//!
//! `REFERENCE_RANKS=cuda` runs those with bf16 pages on two GPUs. NCCL does not let one process's ranks share a card.

use std::sync::{Arc, OnceLock, mpsc};
use std::{env, thread};

use baton_engine::{DeviceChoice, Engine, Error, Progress, Settings};
use baton_group::Group;
use baton_pages::CacheDtype;
use baton_protocol::{Scheduled, Step};

use crate::harness::{Case, Drafts, Fixture, Record, run};

const CHUNK: usize = 50;

fn rounded(fixture: &Fixture, depth: usize) -> Settings {
    let device = env::var("REFERENCE_RANKS").map_or(DeviceChoice::Cpu, |name| name.parse().unwrap());
    Settings { device, kv_cache_dtype: CacheDtype::Bf16, ..fixture.settings(CHUNK, depth) }
}

/// Calls `rank` with each rank's settings. No rank leaves the group before all have returned.
fn on_ranks<T: Send>(settings: &Settings, size: usize, rank: impl Fn(usize, Settings) -> T + Sync) -> Vec<T> {
    let (groups, rank) = (Group::on_loopback(size).unwrap(), &rank);
    thread::scope(|scope| {
        let start = |group: &Group| {
            let (index, group) = (group.rank(), group.clone());
            let device = if settings.device == DeviceChoice::Cpu { settings.device } else { DeviceChoice::Cuda(index) };
            let own = Settings {
                device,
                expert_parallel_size: size,
                group: Some(group),
                threads: Some(1),
                ..settings.clone()
            };
            scope.spawn(move || rank(index, own))
        };
        Vec::from_iter(groups.iter().map(start)).into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Deals the cases out by `owners`, so that ranks differ in their rows, prefill while others decode, and fall idle.
/// Those of no rank are left out.
fn run_group(fixture: &Fixture, settings: &Settings, size: usize, owners: &[usize]) -> Vec<Record> {
    let records = on_ranks(settings, size, |rank, settings| {
        let own = fixture.cases.iter().zip(owners).filter(|(_, owner)| **owner == rank).map(|(case, _)| case.clone());
        run(&mut fixture.load(&settings), &own.collect::<Vec<Case>>(), CHUNK, Drafts::Verified)
    });
    records.into_iter().flatten().collect()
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
        fixture.assert_exact(&run_group(&fixture, &fixture.settings(CHUNK, depth), size, &owners));
    }
}

#[test]
fn four_full_steps_go_through_the_scratch_of_one() {
    let fixture = Fixture::small("deepseek_v2_lite");
    let settings = Settings { max_num_batched_tokens: Some(CHUNK), ..fixture.settings(CHUNK, 0) };
    fixture.assert_exact(&run_group(&fixture, &settings, 4, &[4, 4, 4, 0, 1, 2, 3]));
}

#[test]
fn two_ranks_match_in_the_median_and_accept_as_many_drafts_as_the_reference() {
    let fixture = Fixture::small("deepseek_v3_mtp");
    let records = run_group(&fixture, &rounded(&fixture, 1), 2, &[0, 0, 0, 0, 0, 1, 1]);
    assert!(fixture.medians_match(&records));
    assert!(records.iter().zip(&fixture.cases).all(|(record, case)| Some(record.counts) == case.mtp_counts));
}

#[test]
fn sparse_drafts_match_in_the_median_beside_a_rank_that_never_has_a_row() {
    // Only the cases that are too short for rounding to change what this indexer selects.
    let fixture = Fixture::small("deepseek_v32");
    assert!(fixture.medians_match(&run_group(&fixture, &rounded(&fixture, 2), 2, &[1, 1])));
}

fn fill() -> Step {
    vec![Scheduled::prefill(&[5, 6, 7], 8, 0, vec![0])].into()
}

#[test]
fn an_idle_rank_is_called_for_one_step_and_may_then_sleep() {
    let fixture = Fixture::small("deepseek_v3");
    on_ranks(&fixture.settings(CHUNK, 2), 2, |rank, settings| {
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
    let errors = on_ranks(&rounded(&fixture, 0), 2, |rank, settings| {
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
        for refusal in on_ranks(&fixtures[0].settings(CHUNK, 0), 2, |rank, settings| load(rank, settings).err()) {
            assert!(refusal.as_ref().unwrap().to_string().contains(&format!("differ in {name}")), "{refusal:?}");
        }
    };
    assert_refused("weights", &|rank, settings| Engine::load(&fixtures[rank].checkpoint, &settings));
    assert_refused("--num-speculative-tokens", &|rank, settings| {
        Engine::load(&fixtures[0].checkpoint, &Settings { num_speculative_tokens: rank, ..settings })
    });
}

#[test]
fn a_model_without_experts_or_with_fewer_than_ranks_is_refused() {
    let refusal = |name, expert_parallel_size| {
        let settings = Settings { expert_parallel_size, ..Settings::default() };
        Engine::load(&Fixture::small(name).checkpoint, &settings).err().unwrap().to_string()
    };
    assert!(refusal("llama", 2).contains("needs a model with experts"));
    assert!(refusal("deepseek_v3", 17).contains("16 routed experts"));
    assert!(refusal("deepseek_v3", 16).contains("the group has 1"));
}
