//! A prefill worker whose cache is real and whose computing is not.
//!
//! It finds a prompt's prefix with a worker's own code: in its pool, its host tier, and then at the peer that the router
//! named. A page has one byte a token. Each way of getting a token takes a fixed time, and none overlaps another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_cache::{Eviction, PagePool, PageTable, Tiers, WritePolicy};
use baton_pages::{Chain, HostPool, Layout, PAGE_TOKENS, Region, Reserved, Token};
use baton_protocol::{Capacity, Holder, Load, Member, Namespace, Refusal};
use baton_scheduler::{Context, Failed, PrefixLoad, Pull, Received, Supply, Wanted};

/// In tokens a second.
#[derive(Clone, Copy)]
pub(super) struct Rates {
    pub(super) prefill: usize,
    pub(super) host: usize,
    pub(super) peer: usize,
}

#[derive(Clone)]
pub(super) struct Fill {
    pub(super) request: u64,
    pub(super) arrival: Duration,
    pub(super) tokens: Arc<[Token]>,
    pub(super) chain: Chain,
    pub(super) holder: Option<Holder>,
}

/// Where a worker's tokens came from, and how long its fills took from their arrival.
#[derive(Default)]
pub(super) struct Totals {
    pub(super) fills: usize,
    pub(super) from_device: usize,
    pub(super) from_host: usize,
    pub(super) from_peers: usize,
    pub(super) computed: usize,
    pub(super) waited_s: f64,
}

pub(super) struct Worker {
    pub(super) context: Context,
    pub(super) totals: Totals,
    rates: Rates,
    /// The first is being computed into `table`, until `busy_until`.
    queue: VecDeque<Fill>,
    table: Option<PageTable>,
    busy_until: Duration,
}

impl Worker {
    pub(super) fn new(member: &Member, pages: usize, host_pages: usize, rates: Rates) -> Result<Self> {
        let memory = HostPool::new(&Layout::without_state(vec![Region::of_tokens(0, vec![1])]), pages)?;
        let pool = PagePool::new(pages, Some(Eviction::Lru));
        let mut tiers = Tiers::new(pool.clone(), Arc::new(memory), None);
        if host_pages > 0 {
            tiers = tiers.with_host(host_pages, Eviction::Lru)?;
            pool.save_by(WritePolicy::Through, || {});
        }
        let capacity = Capacity {
            pages,
            state_slots: 0,
            snapshot_interval: 1024,
            unsaved_snapshots: 0,
            vocab: Token::MAX as usize,
            max_model_len: pages * PAGE_TOKENS,
            max_num_seqs: member.limits.max_num_seqs,
            max_num_batched_tokens: pages * PAGE_TOKENS,
            num_speculative_tokens: 0,
            max_in_flight: 1,
            chunk_alignment: 1,
        };
        let (tiers, fingerprint, here) = (Arc::new(tiers), member.fingerprint, member.peer);
        let (totals, queue, table, busy_until) = Default::default();
        let context = Context { pages: pool, tiers, capacity, fingerprint, here };
        Ok(Self { context, totals, rates, queue, table, busy_until })
    }

    /// `peers` are all the workers, by their boot ids.
    pub(super) fn accept(&mut self, fill: Fill, now: Duration, peers: &[Context]) {
        if fill.tokens.len() <= self.context.capacity.max_model_len {
            self.queue.push_back(fill);
        }
        if self.table.is_none() {
            self.busy_until = self.busy_until.max(now);
            self.start_next(peers);
        }
    }

    fn start_next(&mut self, peers: &[Context]) {
        let Some(fill) = self.queue.front() else { return };
        let mut table = PageTable::new(&self.context.pages, fill.chain.clone());
        let (tokens, on_device) = (fill.tokens.len(), table.valid());
        let blank = self.context.pages.reserve(table.missing(tokens)).expect("one fill at a time has the whole pool");
        let wanted = Wanted {
            tokens: &fill.tokens,
            namespace: &Namespace::default(),
            media: &Default::default(),
            holder: fill.holder,
        };
        let (mut on_worker, mut from_peers_hosts) = (on_device, 0);
        let blank = match PrefixLoad::new(&self.context, &table, wanted, blank) {
            Ok(mut prefix) => {
                self.context.tiers.load_from_host(&mut prefix.pending);
                on_worker = prefix.pending.have() * PAGE_TOKENS;
                while let Some(pull) = prefix.ask_holder(|| self.rates.peer > self.rates.prefill) {
                    let peer = &peers[pull.source.boot.0 as usize];
                    let in_its_pool = peer.pages.pin(&prefix.pending.lacking()[..pull.pages.len()]).len();
                    let pages = prefix.holder_answered(transfer(peer, pull));
                    from_peers_hosts += pages.saturating_sub(in_its_pool) * PAGE_TOKENS;
                }
                prefix.pending.finish(&mut table)
            }
            Err(blank) => blank,
        };
        table.push_blank(blank);

        let (from_host, from_peers, computed) =
            (on_worker - on_device, table.valid() - on_worker, tokens - table.valid());
        let Rates { prefill, host, peer } = self.rates;
        for (tokens, rate) in [(from_host + from_peers_hosts, host), (from_peers, peer), (computed, prefill)] {
            self.busy_until += Duration::from_secs_f64(tokens as f64 / rate as f64);
        }
        self.totals.fills += 1;
        self.totals.from_device += on_device;
        self.totals.from_host += from_host;
        self.totals.from_peers += from_peers;
        self.totals.computed += computed;
        self.totals.waited_s += (self.busy_until - fill.arrival).as_secs_f64();
        self.table = Some(table);
    }

    /// When the running fill ends.
    pub(super) fn due(&self) -> Option<Duration> {
        self.table.as_ref().map(|_| self.busy_until)
    }

    /// Ends the running fill, saves its pages, and returns its request.
    pub(super) fn finish_one(&mut self, peers: &[Context]) -> Option<u64> {
        let fill = self.queue.pop_front()?;
        self.table.take()?.advance(fill.tokens.len());
        while let Some(chain) = self.context.pages.next_due(false) {
            self.context.tiers.save_to_host(&chain);
        }
        self.start_next(peers);
        Some(fill.request)
    }

    pub(super) fn load(&self) -> Load {
        let running = usize::from(self.table.is_some());
        let cached = self.table.as_ref().map_or(0, PageTable::valid);
        Load {
            running,
            waiting: self.queue.len() - running,
            pages_in_use: self.context.pages.usage().in_use,
            backlog_tokens: self.queue.iter().map(|fill| fill.tokens.len()).sum::<usize>() - cached,
            prefill_tokens_per_s: self.rates.prefill as u32,
            ..Load::default()
        }
    }
}

/// The peer lends or refuses as it would. No bytes move, since every page holds the same.
fn transfer(peer: &Context, Pull { fill, pages, .. }: Pull) -> Result<Received, Failed> {
    match peer.lend(&fill).pop() {
        Some(Supply::Done { cached_tokens }) => {
            Ok(Received { pages: pages.into_iter().map(Reserved::commit).collect(), cached_tokens, scores: Vec::new() })
        }
        _ => Err(Failed { pages, refusal: Refusal::Mismatch("the pages have gone".into()) }),
    }
}
