//! A whole mesh in one thread, with faults drawn from a seed.
//!
//! The code under test is the real [`Placement`](baton_router::placement::Placement), [`Sequence`](baton_router::sequence::Sequence),
//! `Decode` and `Prefill` policies, pools, tiers and manifests. The modules here stand in for their async shells,
//! the network and the device. Some workers overlap their steps and some do not. A run panics unless:
//!
//! - every request ends exactly once, with its reference tokens, or with an error that a recent fault explains;
//! - every step reads only the rows of its own sequence's tokens, and its pages stay claimed until it ends;
//! - in the runs whose model has state, every step finds its slot standing for just the tokens before it;
//! - once the faults are over, a new request succeeds and every page comes back.
//!
//! `crowd` has two more kinds of run, without faults, which check fairness and that nothing starves. `update` changes the
//! weights under load.
//!
//! `SEEDS=100000` runs more seeds. `SEED=17` runs that one and prints its story, or with `SEEDS` starts there.
#![cfg(test)]

mod client;
mod crowd;
mod device;
mod env;
mod faults;
mod fill;
mod network;
mod replica;
mod router;
mod state;
mod tiers;
mod update;
mod worker;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;

use self::env::{Bug, Env};
use self::world::World;

const DEFAULT_SEEDS: u64 = 1000;
const CROWD_SEEDS: u64 = 50;
const UPDATE_SEEDS: u64 = 100;

type Scenario = fn(Env) -> Env;

fn storm(env: Env) -> Env {
    World::new(env).run()
}

/// What must happen somewhere in the default seeds, or they would pass by testing nothing.
const EXPECTED: &[&str] = &[
    "kill",
    "kill of a rank",
    "fill into a replica",
    "pages of a lost rank",
    "chunks in three stages",
    "freeze",
    "partition",
    "drain",
    "drained worker exits",
    "router crash",
    "directory outage",
    "hang-up",
    "reader falls behind",
    "request kills its worker",
    "preemption",
    "withdrawal",
    "fill committed",
    "corrupt fill refused",
    "short fill refused",
    "move with pages",
    "move across fingerprints",
    "resume",
    "hit in the host tier",
    "cache events lost",
    "holder named",
    "hit at a peer",
    "miss at a peer",
    "another part from a peer",
    "lent from the host tier",
    "hit in the store",
    "store fault taken for a miss",
    "snapshot taken",
    "snapshot restored",
    "snapshot from the host tier",
    "snapshot from a peer",
    "snapshot from the store",
    "step on an idle device",
    "step queued",
    "token carried",
    "sample dropped",
    "pause with a step in flight",
    "draft accepted",
    "draft rejected",
    "prompt scored by a source",
    "source cannot score",
    "request finished",
    "request failed",
];

/// Those that `SEED` and `SEEDS` name, or else the first `default`.
fn seeds(default: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("bad {name}")));
    let first: Option<u64> = number("SEED");
    let count = number("SEEDS").unwrap_or(if first.is_some() { 1 } else { default });
    first.unwrap_or(0)..first.unwrap_or(0) + count
}

/// The run's surroundings as they ended, or the claim that it broke.
fn run(scenario: Scenario, seed: u64, planted: Option<Bug>, narrate: bool) -> Result<Env, String> {
    catch_unwind(|| scenario(Env::new(seed, planted, narrate))).map_err(|panic| match panic.downcast() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or("a panic").into(),
    })
}

#[test]
fn whatever_fails_every_request_ends_once_with_its_own_tokens_and_every_page_comes_back() {
    let count = seeds(DEFAULT_SEEDS).count() as u64;
    let mut seen = BTreeMap::<&str, u64>::new();
    for seed in seeds(DEFAULT_SEEDS) {
        let env = run(storm, seed, None, count == 1).unwrap_or_else(|claim| panic!("SEED={seed} fails: {claim}"));
        env.seen.into_iter().for_each(|(what, times)| *seen.entry(what).or_default() += times);
    }
    println!("{count} seeds: {seen:#?}");
    for what in EXPECTED.iter().filter(|_| count >= DEFAULT_SEEDS) {
        assert!(seen.contains_key(what), "no seed had this: {what}");
    }
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| run(storm, seed, None, false).map(|env| (env.tick, env.dice, env.seen)));
        assert_eq!(first, second, "SEED={seed}");
    }
}

#[test]
fn an_early_free_is_caught() {
    assert_caught(storm, Bug::EarlyFree, "rows that are not its own");
}

#[test]
fn a_short_commit_is_caught() {
    assert_caught(storm, Bug::ShortCommit, "rows that are not its own");
}

#[test]
fn a_step_that_does_not_keep_its_pages_is_caught() {
    assert_caught(storm, Bug::NoLease, "while a step had it");
}

#[test]
fn a_stale_window_is_caught() {
    assert_caught(storm, Bug::StaleWindow, "a stale window");
}

#[test]
fn a_token_that_is_applied_twice_is_caught() {
    assert_caught(storm, Bug::AppliedTwice, "stands for other tokens");
}

#[test]
fn a_greedy_client_keeps_no_bystander_waiting() {
    assert_holds(crowd::bystander_is_served);
    assert_caught(crowd::bystander_is_served, Bug::NoTurns, "a bystander waited");
}

#[test]
fn short_requests_never_starve_a_long_one() {
    assert_holds(crowd::long_request_finishes);
    assert_caught(crowd::long_request_finishes, Bug::NewestFirst, "starved");
}

#[test]
fn an_update_fails_no_request_and_with_kills_too_every_answer_is_of_one_version() {
    let (count, mut seen) = (seeds(UPDATE_SEEDS).count() as u64, BTreeMap::<&str, u64>::new());
    for seed in seeds(UPDATE_SEEDS) {
        let env = run(update::update_under_load, seed, None, count == 1);
        let env = env.unwrap_or_else(|claim| panic!("SEED={seed} fails: {claim}"));
        env.seen.into_iter().for_each(|(what, times)| *seen.entry(what).or_default() += times);
    }
    println!("{count} seeds: {seen:#?}");
    for what in ["retirement", "busy worker updated", "move with pages", "kill in a worker's turn", "hit in the store"]
    {
        assert!(seen.contains_key(what) || count < UPDATE_SEEDS, "no seed had this: {what}");
    }
    assert_caught(update::update_under_load, Bug::NoRetirement, "failed for no good reason");
}

fn assert_holds(scenario: Scenario) {
    for seed in seeds(CROWD_SEEDS) {
        let narrate = seeds(CROWD_SEEDS).count() == 1;
        run(scenario, seed, None, narrate).unwrap_or_else(|claim| panic!("SEED={seed} fails: {claim}"));
    }
}

fn assert_caught(scenario: Scenario, bug: Bug, symptom: &str) {
    let failure = (0..DEFAULT_SEEDS).find_map(|seed| Some((seed, run(scenario, seed, Some(bug), false).err()?)));
    let (seed, claim) = failure.expect("no seed noticed");
    println!("SEED={seed} catches it: {claim}");
    assert!(claim.contains(symptom), "SEED={seed} fails for another reason: {claim}");
    assert!(run(scenario, seed, None, false).is_ok(), "SEED={seed} fails without the bug too");
}
