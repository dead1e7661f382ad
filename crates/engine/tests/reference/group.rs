//! Groups of ranks, each on a thread of its own.
//!
//! `REFERENCE_RANKS=cuda` gives those with bf16 pages a GPU each. NCCL does not let one process's ranks share a card.

use std::{env, thread};

use baton_engine::{DeviceChoice, Engine, Parallelism, Settings};
use baton_group::Group;
use baton_models::Pretrained;
use baton_pages::CacheDtype;

use crate::harness::{Case, Drafts, Fixture, Record, run};

pub(crate) const CHUNK: usize = 50;

/// The sizes are tensor, pipeline and expert.
pub(crate) fn sized(settings: Settings, [tensor, pipeline, experts]: [usize; 3]) -> Settings {
    Settings { parallelism: Parallelism { tensor, pipeline, experts }, ..settings }
}

pub(crate) fn rounded(fixture: &Fixture, depth: usize) -> Settings {
    let device = env::var("REFERENCE_RANKS").map_or(DeviceChoice::Cpu, |name| name.parse().unwrap());
    Settings { device, kv_cache_dtype: CacheDtype::Bf16, ..fixture.settings(CHUNK, depth) }
}

/// Calls `rank` with each rank's settings. No rank leaves the group before all have returned.
pub(crate) fn on_ranks<T: Send>(settings: &Settings, rank: impl Fn(usize, Settings) -> T + Sync) -> Vec<T> {
    let (groups, rank) = (Group::on_loopback(settings.parallelism.ranks()).unwrap(), &rank);
    thread::scope(|scope| {
        let start = |group: &Group| {
            let (index, group) = (group.rank(), group.clone());
            let device = if settings.device == DeviceChoice::Cpu { settings.device } else { DeviceChoice::Cuda(index) };
            let own = Settings { device, group: Some(group), threads: Some(1), ..settings.clone() };
            scope.spawn(move || rank(index, own))
        };
        Vec::from_iter(groups.iter().map(start)).into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Calls `lead` with each replica's number and its leader's engine. A follower follows until its engine is dropped.
pub(crate) fn on_replicas<T: Send>(
    checkpoint: &Pretrained,
    settings: &Settings,
    lead: impl Fn(usize, &mut Engine) -> T + Sync,
) -> Vec<T> {
    let results = on_ranks(settings, |index, settings| {
        let mut engine = Engine::load(checkpoint, &settings).unwrap();
        engine.rank().is_leader().then(|| lead(index / settings.parallelism.tensor, &mut engine))
    });
    results.into_iter().flatten().collect()
}

/// Deals the cases out by `owners`, so that replicas differ in their rows, prefill while others decode, and fall idle.
/// Those of no replica are left out.
pub(crate) fn run_group(fixture: &Fixture, settings: &Settings, owners: &[usize]) -> Vec<Record> {
    let chunk = settings.max_num_batched_tokens.map_or(CHUNK, |rows| CHUNK.max(rows / fixture.cases.len()));
    let records = on_replicas(&fixture.checkpoint, settings, |replica, engine| {
        let own =
            fixture.cases.iter().zip(owners).filter(|(_, owner)| **owner == replica).map(|(case, _)| case.clone());
        run(engine, &own.collect::<Vec<Case>>(), chunk, Drafts::Verified)
    });
    records.into_iter().flatten().collect()
}
