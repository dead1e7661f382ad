//! Times the placing of a long prompt in a large mesh: its hashing, the match, the choice and the guesses.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use baton_pages::{Chain, PageKey, Token};
use baton_protocol::{CacheEvents, Role, Tier};
use baton_router::ReplayRouter;
use serde::Serialize;

use super::{fingerprint, member};

const WORKERS: usize = 1000;
const TOKENS: usize = 32_000;
/// Every prompt begins with these. Every worker has some of their pages, and few have the same number.
const SHARED_TOKENS: usize = 24_000;
/// Pages that each worker has besides.
const OWN_PAGES: usize = 256;
const ROUNDS: usize = 100;

#[derive(Clone, Copy, Serialize)]
pub(super) struct Timing {
    pub(super) tokens: usize,
    pub(super) workers: usize,
    pub(super) median_us: u128,
    pub(super) p99_us: u128,
}

pub(super) fn run() -> Result<Timing> {
    let mut tokens: Vec<Token> = (0..TOKENS as Token).collect();
    let (mut router, mut now) = (mesh(&tokens[..=SHARED_TOKENS])?, Instant::now());
    let mut times = Vec::new();
    for round in 0..ROUNDS as u64 {
        tokens[SHARED_TOKENS] = round as Token;
        // Far enough apart that each round also pays for dropping the guesses of the one before.
        now += Duration::from_secs(60);
        let started = Instant::now();
        router.submit(round, &tokens);
        let assigned = router.assign(now);
        times.push(started.elapsed().as_micros());
        ensure!(matches!(assigned[..], [(_, Some(_), _)]), "an idle mesh did not take a request");
        router.finish(round);
    }
    times.sort_unstable();
    Ok(Timing { tokens: TOKENS, workers: WORKERS, median_us: times[ROUNDS / 2], p99_us: times[ROUNDS * 99 / 100 - 1] })
}

/// Half of the workers have each role, and a third have their part of `shared` in the host tier.
fn mesh(shared: &[Token]) -> Result<ReplayRouter> {
    let roles = [Role::Prefill, Role::Decode].into_iter().cycle();
    let members: Vec<_> = (0..WORKERS).zip(roles).map(|(index, role)| member(role, index, 1 << 15, 256)).collect();
    let mut router = ReplayRouter::new(fingerprint().model, &members);
    let shared: Vec<u64> = Chain::new(&fingerprint(), "", shared).keys().iter().map(PageKey::short).collect();
    for (index, member) in members.iter().enumerate() {
        let own = (index * OWN_PAGES..).take(OWN_PAGES).map(|key| key as u64);
        let added = shared[..=index % shared.len()].iter().copied().chain(own).collect();
        let tier = if index % 3 == 0 { Tier::Host } else { Tier::Device };
        let snapshot = CacheEvents { serial: 0, tier, reset: true, added, removed: Vec::new() };
        ensure!(router.report_cache(member.peer, &snapshot), "the index refused a snapshot");
    }
    Ok(router)
}
