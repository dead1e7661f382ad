//! Fairness and starvation, in a mesh with no faults and far more work than seats.

use super::env::{Env, Tick};
use super::world::World;

/// By now the links are up.
const SETTLED: Tick = 30;
/// Enough for a greedy client to take every seat.
const HEAD_START: Tick = 40;
/// More than any mesh here has seats.
const CROWD: usize = 40;
/// A few round trips on the slowest network. None of the greedy client's answers ends this soon.
const BYSTANDER_WAIT_MAX: Tick = 90;
/// Short requests that are open at any time. The pools hold fewer.
const FLOOD: usize = 16;
/// How many of them may finish before a long one. Each of its choices waits for a round or two of them.
const PASSERS_MAX: u64 = 20 * FLOOD as u64;

/// One request's choices, or one tenant's requests, take every seat for a long time. Another request comes.
pub(super) fn bystander_is_served(env: Env) -> Env {
    let mut world = World::calm(env, false);
    world.run_until("the links", |world| world.env.tick >= SETTLED);
    let by_tenant = world.env.dice.one_in(2);
    let (requests, choices) = if by_tenant { (CROWD, 1) } else { (1, CROWD) };
    for _ in 0..requests {
        let greedy = world.add_plain_client(2, 250);
        (greedy.choices, greedy.priority) = (choices, -1);
    }
    world.run_until("the seats to fill", |world| world.env.tick >= SETTLED + HEAD_START);

    let bystander = world.add_plain_client(5, 1);
    bystander.is_watched = true;
    bystander.namespace.tenant = if by_tenant { "other" } else { "" }.into();
    world.run_until("the bystander", |world| {
        let waited = world.env.tick - (SETTLED + HEAD_START);
        assert!(waited <= BYSTANDER_WAIT_MAX, "a bystander waited behind a greedy client");
        !world.has_watched_request()
    });
    world.env
}

/// Short requests of two tenants never stop coming. A long prompt with several choices comes among them.
pub(super) fn long_request_finishes(env: Env) -> Env {
    let mut world = World::calm(env, false);
    world.run_until("the links", |world| world.env.tick >= SETTLED);
    let arrives = SETTLED + HEAD_START;
    while world.env.tick <= arrives || world.has_watched_request() {
        let finished = world.env.seen.get("request finished").copied().unwrap_or(0);
        assert!(finished <= PASSERS_MAX, "a long request starved");
        if world.env.tick == arrives {
            let long = world.add_plain_client(191, 8);
            (long.is_watched, long.choices) = (true, 3);
        }
        for _ in world.open_sequences()..FLOOD {
            let tenant = world.env.dice.pick(&["", "other"]);
            world.add_plain_client(20, 4).namespace.tenant = tenant.into();
        }
        let now = world.env.tick;
        world.run_until("the next tick", |world| world.env.tick > now);
    }
    world.env
}
