//! The async shell around [`Placement`]: it feeds in members, their reports and the time, and wakes those that wait.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_mesh::{Endpoint, LinkError, Members, Sender, Stream};
use baton_pages::ModelId;
use baton_protocol::{Load, LoadReport, Media, Member, Pause, Peer, Request};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::placement::{IndexStatus, Need, Order, Placement, Prompt, QUEUE_MAX, Ticket, Verdict};

/// How often placement is told the time when nothing else happens.
const TICK: Duration = Duration::from_millis(50);
/// The same while there are no sequences, when only the index's guesses can lapse.
const IDLE_TICK: Duration = Duration::from_secs(2);
/// The pause before a worker's link is tried again doubles between these. No listed worker is ever given up on.
const RECONNECT_MIN: Duration = Duration::from_millis(50);
const RECONNECT_MAX: Duration = Duration::from_secs(1);
/// The same for its cache events, of which a worker without a cache sends none.
const CACHE_RECONNECT_MAX: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the queue is full at {QUEUE_MAX} sequences; try again shortly")]
pub(crate) struct QueueFull;

pub(crate) struct Dispatcher {
    state: Mutex<State>,
    /// Tells an idle clock that there are sequences again.
    queued_one: Notify,
}

struct State {
    placement: Placement,
    /// By serial. A sequence has two tickets at most, and a ticket gets few verdicts. Boxes keep idle channels small.
    handles: HashMap<u64, mpsc::UnboundedSender<Box<(Ticket, Verdict)>>>,
    serial: u64,
    /// The workers that have a task to follow their load.
    watched: HashSet<Peer>,
}

impl State {
    fn tell(&self, ticket: Ticket, verdict: Verdict) {
        self.handles.get(&ticket.serial).and_then(|handle| handle.send(Box::new((ticket, verdict))).ok());
    }
}

impl Dispatcher {
    pub(crate) fn new(placement: Placement) -> Self {
        Self {
            state: Mutex::new(State { placement, handles: HashMap::new(), serial: 0, watched: HashSet::new() }),
            queued_one: Notify::new(),
        }
    }

    /// Hashes prompts on the caller's thread. Placement would otherwise do it while all others wait for the lock.
    pub(crate) fn hash<'a>(&self, prompts: impl Iterator<Item = &'a Arc<Prompt>>) {
        let mut fingerprints = None;
        for prompt in prompts {
            prompt.prepare(fingerprints.get_or_insert_with(|| self.lock().placement.fingerprints()));
        }
    }

    /// Admits all of a request's sequences, or none. They can then be queued at any time, and none is refused.
    pub(crate) fn admit(self: &Arc<Self>, tenant: u64, sequences: usize) -> Result<Reservation, QueueFull> {
        if !self.lock().placement.promise(tenant, sequences) {
            return Err(QueueFull);
        }
        Ok(Reservation { dispatcher: self.clone(), tenant, unqueued: sequences.into() })
    }

    pub(crate) fn readiness(&self) -> Result<(), String> {
        self.lock().placement.readiness()
    }

    pub(crate) fn is_cut_off(&self) -> bool {
        self.lock().placement.is_cut_off()
    }

    /// Why placement sends a worker no new request, which it may learn a moment after the worker knows.
    pub(crate) fn pause_of(&self, peer: Peer) -> Option<Pause> {
        self.lock().placement.pause_of(peer)
    }

    pub(crate) fn longest_sequence(&self) -> Option<usize> {
        self.lock().placement.longest_sequence()
    }

    /// How many sequences there have been, if all of them have ended.
    pub(crate) fn idle_after(&self) -> Option<u64> {
        let state = self.lock();
        state.handles.is_empty().then_some(state.serial)
    }

    /// How many sequences wait for workers, and their tokens.
    pub(crate) fn queued(&self) -> (usize, usize) {
        self.lock().placement.queued()
    }

    pub(crate) fn cache_status(&self) -> (IndexStatus, u64) {
        self.lock().placement.cache_status()
    }

    /// The workers that the directory lists, and those that it has dropped but whose links are up, by id.
    pub(crate) fn members(&self) -> Vec<Member> {
        let mut members: Vec<Member> = self.lock().placement.members().cloned().collect();
        members.sort_by(|a, b| a.id.cmp(&b.id));
        members
    }

    /// The same workers, each with the parts of its model that keep it from getting work.
    pub(crate) fn members_and_differences(&self) -> Vec<(Member, Vec<&'static str>)> {
        let (members, state) = (self.members(), self.lock());
        let differences: Vec<_> = members.iter().map(|member| state.placement.differences(member)).collect();
        members.into_iter().zip(differences).collect()
    }

    /// Follows the directory, and the load of each worker in it, for ever.
    pub(crate) async fn follow(self: Arc<Self>, endpoint: Endpoint, mut members: Members) {
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().keep_time());
        loop {
            let listed = members.borrow_and_update().clone();
            let unwatched: Vec<&Member> = self.update(|state| {
                state.placement.set_members(&listed);
                listed.iter().filter(|member| state.watched.insert(member.peer)).collect()
            });
            while tasks.try_join_next().is_some() {}
            for member in unwatched {
                tasks.spawn(self.clone().watch(endpoint.clone(), member.peer, member.id.clone()));
            }
            if members.changed().await.is_err() {
                // Serving goes on with the last list.
                std::future::pending::<()>().await;
            }
        }
    }

    async fn keep_time(self: Arc<Self>) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            if self.idle_after().is_some() {
                drop(timeout(IDLE_TICK, self.queued_one.notified()).await);
            }
            self.update(|state| {
                for (ticket, reason) in state.placement.expire(Instant::now()) {
                    state.tell(ticket, Verdict::Unplaced(reason));
                }
            });
        }
    }

    /// Follows a worker's load and cache until placement has forgotten the worker.
    async fn watch(self: Arc<Self>, endpoint: Endpoint, peer: Peer, id: String) {
        let (mut pause, mut has_left) = (RECONNECT_MIN, false);
        loop {
            let mut last: Option<Load> = None;
            let reports = async {
                let Stream { sender, mut receiver } = endpoint.open(peer, &Request::WatchLoad).await?;
                let retiring = watch::Sender::new(false);
                let loads = async {
                    loop {
                        let report: LoadReport = receiver.recv().await?;
                        last = Some(report.load);
                        retiring.send_replace(report.load.pause.is_some() && !report.load.draining);
                        if !self.report(peer, Some(report)) {
                            return Ok::<_, LinkError>(());
                        }
                    }
                };
                tokio::select! {
                    ended = loads => ended,
                    never = self.watch_cache(&endpoint, peer) => match never {},
                    never = self.hold_back(peer, sender, retiring.subscribe()) => match never {},
                }
            };
            let Err(error) = reports.await else { return };
            // A worker that was stopped can stay listed until its lease runs out.
            let was_leaving = last.map_or(has_left, |load| load.draining);
            has_left = error.is_shutdown() || was_leaving && !matches!(error, LinkError::Failed(_));
            if last.is_some() && !has_left {
                tracing::warn!("lost the link to {id}: {error}");
            }
            if !self.report(peer, None) {
                return;
            } else if last.is_some() {
                pause = RECONNECT_MIN;
            } else if !has_left && pause < RECONNECT_MAX && pause * 2 >= RECONNECT_MAX {
                tracing::warn!("cannot reach {id} at {}, and will keep trying: {error}", peer.address);
            }
            sleep(pause).await;
            pause = RECONNECT_MAX.min(pause * 2);
        }
    }

    /// Tells a worker that is about to give up its weights whether any sequence here still needs them.
    async fn hold_back(&self, peer: Peer, mut sender: Sender, mut retiring: watch::Receiver<bool>) -> Infallible {
        let mut said = false;
        loop {
            drop(retiring.wait_for(|&is_retiring| is_retiring || said).await);
            let is_retiring = *retiring.borrow();
            let is_needed = is_retiring && self.lock().placement.needs_weights_of(peer);
            if std::mem::replace(&mut said, is_needed) != is_needed {
                // The stream's other half reports a link that has failed.
                drop(sender.send(&is_needed).await);
            }
            sleep(TICK).await;
        }
    }

    /// Each stream begins with a snapshot, so a new one mends a gap. The events make no room, so nobody is woken.
    async fn watch_cache(&self, endpoint: &Endpoint, peer: Peer) -> Infallible {
        let mut pause = RECONNECT_MIN;
        loop {
            let opened = Instant::now();
            if let Ok(mut stream) = endpoint.open(peer, &Request::WatchCache).await {
                while let Ok(events) = stream.receiver.recv().await
                    && self.lock().placement.set_cache(peer, Some(&events))
                {}
            }
            self.lock().placement.set_cache(peer, None);
            pause = if opened.elapsed() > RECONNECT_MAX { RECONNECT_MIN } else { CACHE_RECONNECT_MAX.min(pause * 2) };
            sleep(pause).await;
        }
    }

    /// Passes on a worker's load, or the loss of its link, and says whether to go on watching it.
    fn report(&self, peer: Peer, report: Option<LoadReport>) -> bool {
        let weights = report.as_ref().and_then(|report| report.weights);
        let (load, unreachable) = report.map(|report| (report.load, report.unreachable)).unzip();
        self.update(|state| {
            state.placement.set_unreachable(peer, unreachable.unwrap_or_default());
            state.placement.set_weights(peer, weights);
            for ticket in state.placement.set_load(peer, load) {
                state.tell(ticket, Verdict::Withdrawn(peer));
            }
            let known = state.placement.knows(peer);
            if !known {
                state.watched.remove(&peer);
            }
            known
        })
    }

    /// Makes a change, then wakes the sequences for which it made room.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        for (ticket, assignment) in state.placement.assign(Instant::now()) {
            state.tell(ticket, Verdict::Assigned(assignment.into()));
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A request's places in the queue. Dropping it gives back those that were never used.
pub(crate) struct Reservation {
    dispatcher: Arc<Dispatcher>,
    tenant: u64,
    unqueued: AtomicUsize,
}

impl Reservation {
    pub(crate) fn queue(&self, arrival_us: u64, needs: Vec<Need>) -> Vec<PlacementHandle> {
        self.unqueued.fetch_sub(needs.len(), Relaxed);
        self.dispatcher.update(|state| {
            state.placement.settle(self.tenant, needs.len());
            let mut handles = Vec::new();
            for need in needs {
                state.serial += 1;
                let ticket = Ticket { arrival_us, serial: state.serial, attempt: 0 };
                let (sender, verdicts) = mpsc::unbounded_channel();
                state.handles.insert(ticket.serial, sender);
                state.placement.enqueue(ticket, need);
                handles.push(PlacementHandle { dispatcher: self.dispatcher.clone(), ticket, verdicts });
            }
            self.dispatcher.queued_one.notify_one();
            handles
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.dispatcher.lock().placement.settle(self.tenant, *self.unqueued.get_mut());
    }
}

/// A sequence's line to placement. Dropping it gives up the sequence's place in the queue, and its workers.
pub(crate) struct PlacementHandle {
    dispatcher: Arc<Dispatcher>,
    ticket: Ticket,
    verdicts: mpsc::UnboundedReceiver<Box<(Ticket, Verdict)>>,
}

impl PlacementHandle {
    pub(crate) fn first_ticket(&self) -> Ticket {
        self.ticket
    }

    pub(crate) async fn verdict(&mut self) -> (Ticket, Verdict) {
        *self.verdicts.recv().await.expect("a handle's sender lives until the handle is dropped")
    }

    /// Workers choose among them for each image, and only if its pages turn out not to be cached.
    pub(crate) fn name_encoders(&self, media: &mut Media, model: ModelId) {
        if !media.is_empty() {
            media.encoders = self.dispatcher.lock().placement.encoders(model);
        }
    }

    /// Carries out all of the orders before anything is assigned.
    pub(crate) fn place(&self, orders: Vec<Order>) {
        if !orders.is_empty() {
            self.dispatcher.hash(orders.iter().filter_map(|order| match order {
                Order::Queue(_, need) => need.prompt.as_ref(),
                _ => None,
            }));
            let now = Instant::now();
            self.dispatcher.update(|state| orders.into_iter().for_each(|order| state.placement.obey(now, order)));
        }
    }
}

impl Drop for PlacementHandle {
    fn drop(&mut self) {
        self.dispatcher.update(|state| {
            state.handles.remove(&self.ticket.serial);
            state.placement.cancel(self.ticket);
        });
    }
}
