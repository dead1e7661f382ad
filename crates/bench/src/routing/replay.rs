//! Replays a trace at its own timestamps, through a router's placement and prefill workers' caches.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use baton_cache::Feed;
use baton_pages::{Chain, Token, pages_for};
use baton_protocol::{Member, Role};
use baton_router::ReplayRouter;
use baton_scheduler::Context;
use serde::Serialize;

use super::worker::{Fill, Rates, Totals, Worker};
use super::{fingerprint, member};
use crate::trace::Record;

/// Fills that the router sends a worker at once.
const FILLS_MAX: usize = 256;
/// The one decode worker has this many pages and seats, so it holds nothing up. It caches nothing.
const PLENTY: usize = 1 << 40;

/// The prefill workers, which are all alike.
#[derive(Clone, Copy)]
pub(super) struct Mesh {
    pub(super) workers: usize,
    pub(super) pages: usize,
    pub(super) host_pages: usize,
    pub(super) rates: Rates,
}

#[derive(Serialize)]
pub(super) struct Outcome {
    /// The share of all prompt tokens that needed no computing.
    pub(super) hit_rate: f64,
    /// The parts of that which came from the worker's own host tier, and from either tier of a peer.
    pub(super) host_hit_rate: f64,
    pub(super) peer_hit_rate: f64,
    /// In tokens computed.
    pub(super) busiest_over_mean: f64,
    /// From a request's arrival to its last page, in simulated time.
    pub(super) mean_fill_s: f64,
    /// Prompts that no pool can hold. They are misses, and nobody's work.
    pub(super) too_long: usize,
}

pub(super) struct Outcomes {
    pub(super) placed: Outcome,
    pub(super) round_robin: Outcome,
    /// One worker with the memory and the speed of all: what placement and peers together aim at.
    pub(super) pooled: Outcome,
}

pub(super) fn run(records: &[Record], Mesh { workers, pages, host_pages, rates }: Mesh) -> Result<Outcomes> {
    let members = Vec::from_iter((0..workers).map(|index| member(Role::Prefill, index, pages, FILLS_MAX)));
    // A cache that holds the whole trace never evicts, so a larger one would only take memory.
    let enough: usize = records.iter().map(|record| pages_for(record.input_length)).sum();
    let worker = |member: &Member, times: usize| {
        let rates = Rates { prefill: times * rates.prefill, host: times * rates.host, ..rates };
        Worker::new(member, enough.min(times * pages), enough.min(times * host_pages), rates)
    };
    let each = || members.iter().map(|member| worker(member, 1)).collect::<Result<Vec<_>>>();
    let mut placed = Placed::new(each()?, members.clone())?;
    let (mut in_turn, mut pooled) = (each()?, [worker(&members[0], workers)?]);
    for (request, record) in records.iter().enumerate() {
        let tokens = record.prompt(0..Token::MAX);
        let (chain, arrival) = (Chain::new(&fingerprint(), "", &tokens), record.arrival);
        let fill = Fill { request: request as u64, arrival, tokens: tokens.into(), chain, holder: None };
        for worker in [&mut in_turn[request % workers], &mut pooled[0]] {
            // No router is watching, so they have no peers and need not wait for the clock.
            worker.accept(fill.clone(), arrival, &[]);
            worker.finish_one(&[]);
        }
        placed.submit(fill)?;
    }
    placed.run_until(Duration::MAX)?;
    let [placed, round_robin, pooled] = [&placed.workers[..], &in_turn, &pooled].map(|all| outcome(records, all));
    Ok(Outcomes { placed, round_robin, pooled })
}

fn outcome(records: &[Record], workers: &[Worker]) -> Outcome {
    let totals = || workers.iter().map(|worker| &worker.totals);
    let sum = |of: fn(&Totals) -> usize| totals().map(of).sum::<usize>();
    let prompt_tokens: usize = records.iter().map(|record| record.input_length).sum();
    let share = |of: fn(&Totals) -> usize| sum(of) as f64 / prompt_tokens as f64;
    let (fills, computed) = (sum(|totals| totals.fills), sum(|totals| totals.computed));
    let busiest = totals().map(|totals| totals.computed).max().unwrap_or(0);
    Outcome {
        hit_rate: share(|totals| totals.from_device + totals.from_host + totals.from_peers),
        host_hit_rate: share(|totals| totals.from_host),
        peer_hit_rate: share(|totals| totals.from_peers),
        busiest_over_mean: if computed == 0 { 1.0 } else { (busiest * workers.len()) as f64 / computed as f64 },
        mean_fill_s: totals().map(|totals| totals.waited_s).sum::<f64>() / fills.max(1) as f64,
        too_long: records.len() - fills,
    }
}

/// Workers under a router, which knows their caches only from their events.
struct Placed {
    router: ReplayRouter,
    workers: Vec<Worker>,
    peers: Vec<Context>,
    feeds: Vec<Feed>,
    epoch: Instant,
    now: Duration,
}

impl Placed {
    fn new(workers: Vec<Worker>, mut members: Vec<Member>) -> Result<Self> {
        members.push(member(Role::Decode, workers.len(), PLENTY, PLENTY));
        let router = ReplayRouter::new(fingerprint().model, &members);
        let peers: Vec<Context> = workers.iter().map(|worker| worker.context.clone()).collect();
        let feeds = peers.iter().filter_map(|peer| peer.tiers.feed(|| {})).collect();
        let mut placed = Self { router, workers, peers, feeds, epoch: Instant::now(), now: Duration::ZERO };
        (0..placed.workers.len()).try_for_each(|index| placed.report(index))?;
        Ok(placed)
    }

    /// Runs the clock until the request has arrived and a worker has room for it. No later one could overtake it.
    fn submit(&mut self, fill: Fill) -> Result<()> {
        self.run_until(fill.arrival)?;
        self.router.submit(fill.request, &fill.tokens);
        let (source, holder) = loop {
            if let Some((_, source, holder)) = self.router.assign(self.epoch + self.now).pop() {
                break (source, holder);
            }
            let (next, _) = self.next_due().context("placement holds a request back from idle workers")?;
            self.run_until(next)?;
        };
        let Some(index) = source.map(|peer| peer.boot.0 as usize) else {
            self.router.finish(fill.request);
            return Ok(());
        };
        self.workers[index].accept(Fill { holder, ..fill }, self.now, &self.peers);
        self.report(index)?;
        // It may have evicted some pages to lend others.
        holder.map_or(Ok(()), |holder| self.report(holder.peer.boot.0 as usize))
    }

    /// The next fill's end, and its worker.
    fn next_due(&self) -> Option<(Duration, usize)> {
        self.workers.iter().enumerate().filter_map(|(index, worker)| Some((worker.due()?, index))).min()
    }

    /// In order of time, so that no worker finds at a peer what that has yet to compute.
    fn run_until(&mut self, time: Duration) -> Result<()> {
        self.now = self.now.max(time);
        while let Some((due, index)) = self.next_due()
            && due <= self.now
            && let Some(request) = self.workers[index].finish_one(&self.peers)
        {
            self.router.finish(request);
            self.report(index)?;
        }
        Ok(())
    }

    fn report(&mut self, index: usize) -> Result<()> {
        let peer = self.peers[index].here;
        self.router.report_load(peer, self.workers[index].load());
        while let Some(events) = self.feeds[index].poll() {
            ensure!(self.router.report_cache(peer, &events), "a pool's events have a gap");
        }
        Ok(())
    }
}
