//! Replays a trace at its own timestamps, through a router's placement and workers' page pools.
//!
//! Only the computing is simulated: a prefill worker takes its fills one at a time, at a fixed rate. A hit is a page in
//! that worker's own pool. Decode workers, peers and other tiers supply nothing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_cache::{Eviction, Feed, PagePool, PageTable};
use baton_pages::{Chain, PAGE_TOKENS, Token, pages_for};
use baton_protocol::{Load, Member, Role, Tier};
use baton_router::ReplayRouter;
use serde::Serialize;

use super::{fingerprint, member};
use crate::bench::trace::Record;

/// Fills that the router sends a worker at once.
const FILLS_MAX: usize = 256;
/// The one decode worker has this many pages and seats, so it holds nothing up.
const PLENTY: usize = 1 << 40;

#[derive(Serialize)]
pub(super) struct Outcome {
    /// The share of all prompt tokens that needed no computing.
    pub(super) hit_rate: f64,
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
    /// One worker with the pages and the speed of all: the most that placement alone can give.
    pub(super) pooled: Outcome,
}

pub(super) fn run(records: &[Record], workers: usize, pages: usize, rate: usize) -> Result<Outcomes> {
    // A pool that holds the whole trace never evicts, so a larger one would only take memory.
    let enough: usize = records.iter().map(|record| pages_for(record.input_length)).sum();
    let worker = |times: usize| Worker::new(enough.min(times * pages), times * rate);
    let mut placed = Placed::new((0..workers).map(|_| worker(1)).collect(), pages);
    let (mut in_turn, mut pooled): (Vec<_>, _) = ((0..workers).map(|_| worker(1)).collect(), [worker(workers)]);
    for (request, record) in records.iter().enumerate() {
        let tokens = record.prompt(0..Token::MAX);
        let chain = Chain::new(&fingerprint(), "", &tokens);
        let fill = Fill { request: request as u64, arrival: record.arrival, tokens: tokens.len(), chain };
        for worker in [&mut in_turn[request % workers], &mut pooled[0]] {
            worker.accept(fill.clone(), fill.arrival);
            // No router is watching, so they need not wait for the clock.
            worker.finish_all();
        }
        placed.submit(fill, &tokens)?;
    }
    placed.workers.iter_mut().for_each(Worker::finish_all);
    let [placed, round_robin, pooled] = [&placed.workers[..], &in_turn, &pooled].map(|all| outcome(records, all));
    Ok(Outcomes { placed, round_robin, pooled })
}

fn outcome(records: &[Record], workers: &[Worker]) -> Outcome {
    let sum = |of: fn(&Worker) -> usize| workers.iter().map(of).sum::<usize>();
    let (fills, computed) = (sum(|worker| worker.fills), sum(|worker| worker.computed));
    let busiest = workers.iter().map(|worker| worker.computed).max().unwrap_or(0);
    let prompt_tokens: usize = records.iter().map(|record| record.input_length).sum();
    Outcome {
        hit_rate: sum(|worker| worker.hits) as f64 / prompt_tokens as f64,
        busiest_over_mean: if computed == 0 { 1.0 } else { (busiest * workers.len()) as f64 / computed as f64 },
        mean_fill_s: workers.iter().map(|worker| worker.waited_s).sum::<f64>() / fills.max(1) as f64,
        too_long: records.len() - fills,
    }
}

/// Workers under a router, which knows their pools only from their events.
struct Placed {
    router: ReplayRouter,
    members: Vec<Member>,
    workers: Vec<Worker>,
    feeds: Vec<Feed>,
    epoch: Instant,
    now: Duration,
}

impl Placed {
    fn new(workers: Vec<Worker>, pages: usize) -> Self {
        let prefill = (0..workers.len()).map(|index| member(Role::Prefill, index, pages, FILLS_MAX));
        let members: Vec<Member> = prefill.chain([member(Role::Decode, workers.len(), PLENTY, PLENTY)]).collect();
        let feeds = workers.iter().map(|worker| Feed::new(&worker.pool, Tier::Device, || {})).collect();
        let router = ReplayRouter::new(fingerprint().model, &members);
        Self { router, members, workers, feeds, epoch: Instant::now(), now: Duration::ZERO }
    }

    /// Runs the clock until the request has arrived and a worker has room for it. No later one could overtake it.
    fn submit(&mut self, fill: Fill, tokens: &[Token]) -> Result<()> {
        if fill.request == 0 {
            (0..self.workers.len()).try_for_each(|index| self.report(index))?;
        }
        self.run_until(fill.arrival)?;
        self.router.submit(fill.request, tokens);
        let source = loop {
            if let Some((_, source)) = self.router.assign(self.epoch + self.now).pop() {
                break source;
            }
            let next = self.workers.iter().filter_map(Worker::due).min();
            self.run_until(next.context("placement holds a request back from idle workers")?)?;
        };
        let Some(index) = source.map(|peer| peer.boot.0 as usize) else {
            self.router.finish(fill.request);
            return Ok(());
        };
        self.workers[index].accept(fill, self.now);
        self.report(index)
    }

    fn run_until(&mut self, time: Duration) -> Result<()> {
        self.now = self.now.max(time);
        for index in 0..self.workers.len() {
            while let Some(request) = self.workers[index].finish_one(self.now) {
                self.router.finish(request);
                self.report(index)?;
            }
        }
        Ok(())
    }

    fn report(&mut self, index: usize) -> Result<()> {
        let peer = self.members[index].peer;
        self.router.report_load(peer, self.workers[index].load());
        while let Some(events) = self.feeds[index].poll() {
            ensure!(self.router.report_cache(peer, &events), "a pool's events have a gap");
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Fill {
    request: u64,
    arrival: Duration,
    tokens: usize,
    chain: Chain,
}

struct Worker {
    pool: PagePool,
    rate: usize,
    /// The first is being computed into `table`, until `busy_until`.
    queue: VecDeque<Fill>,
    table: Option<PageTable>,
    busy_until: Duration,
    fills: usize,
    hits: usize,
    computed: usize,
    waited_s: f64,
}

impl Worker {
    fn new(pages: usize, rate: usize) -> Self {
        let (queue, table, busy_until, fills, hits, computed, waited_s) = Default::default();
        let pool = PagePool::new(pages, Some(Eviction::Lru));
        Self { pool, rate, queue, table, busy_until, fills, hits, computed, waited_s }
    }

    fn accept(&mut self, fill: Fill, now: Duration) {
        if fill.tokens <= self.pool.usage().total * PAGE_TOKENS {
            self.queue.push_back(fill);
        }
        if self.table.is_none() {
            self.busy_until = self.busy_until.max(now);
            self.start_next();
        }
    }

    fn start_next(&mut self) {
        let Some(fill) = self.queue.front() else {
            return;
        };
        let table = self.table.insert(PageTable::new(&self.pool, fill.chain.clone()));
        let uncached = fill.tokens - table.valid();
        (self.fills, self.hits, self.computed) = (self.fills + 1, self.hits + table.valid(), self.computed + uncached);
        assert!(table.grow(fill.tokens), "one fill at a time has the whole pool");
        self.busy_until += Duration::from_secs_f64(uncached as f64 / self.rate as f64);
        self.waited_s += (self.busy_until - fill.arrival).as_secs_f64();
    }

    fn due(&self) -> Option<Duration> {
        self.table.as_ref().map(|_| self.busy_until)
    }

    /// Ends the running fill if it is due by `now`, and returns its request.
    fn finish_one(&mut self, now: Duration) -> Option<u64> {
        let fill = self.queue.pop_front_if(|_| self.busy_until <= now)?;
        self.table.take()?.advance(fill.tokens);
        self.start_next();
        Some(fill.request)
    }

    fn finish_all(&mut self) {
        while self.finish_one(Duration::MAX).is_some() {}
    }

    fn load(&self) -> Load {
        let running = usize::from(self.table.is_some());
        let cached = self.table.as_ref().map_or(0, PageTable::valid);
        Load {
            running,
            waiting: self.queue.len() - running,
            pages_in_use: self.pool.usage().in_use,
            backlog_tokens: self.queue.iter().map(|fill| fill.tokens).sum::<usize>() - cached,
            prefill_tokens_per_s: self.rate as u32,
            ..Load::default()
        }
    }
}
