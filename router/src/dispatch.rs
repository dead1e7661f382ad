//! The async shell around [`Placement`]: it feeds in members, loads and the time, and wakes the sequences that wait.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_mesh::{Endpoint, LinkError, Load, Members, Peer, Request};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::placement::{Assignment, Need, Placement, QUEUE_MAX, Ticket, Unplaced};

/// How often placement is told the time when nothing else happens.
const TICK: Duration = Duration::from_millis(50);
/// The pause before a worker's link is tried again doubles between these. No worker is ever given up on.
const RECONNECT_MIN: Duration = Duration::from_millis(50);
const RECONNECT_MAX: Duration = Duration::from_secs(1);

type Verdict = Result<Assignment, Unplaced>;

#[derive(Debug, thiserror::Error)]
#[error("the queue is full at {QUEUE_MAX} sequences; try again shortly")]
pub(crate) struct QueueFull;

pub(crate) struct Dispatcher(Mutex<State>);

struct State {
    placement: Placement,
    seats: HashMap<Ticket, mpsc::Sender<Verdict>>,
    serial: u64,
}

impl State {
    fn tell(&self, ticket: Ticket, verdict: Verdict) {
        if let Some(seat) = self.seats.get(&ticket) {
            // There is room: a seat is queued again only after it has read its last verdict.
            seat.try_send(verdict).ok();
        }
    }
}

impl Dispatcher {
    pub(crate) fn new(placement: Placement) -> Self {
        Self(Mutex::new(State { placement, seats: HashMap::new(), serial: 0 }))
    }

    /// Queues all of a request's sequences, or none.
    pub(crate) fn admit(self: &Arc<Self>, arrival_us: u64, needs: Vec<Need>) -> Result<Vec<Seat>, QueueFull> {
        self.update(|state| {
            if !state.placement.can_queue(needs.len()) {
                return Err(QueueFull);
            }
            let seat = |need| {
                state.serial += 1;
                let ticket = Ticket { arrival_us, serial: state.serial };
                let (sender, verdicts) = mpsc::channel(1);
                state.seats.insert(ticket, sender);
                state.placement.enqueue(ticket, need);
                Seat { dispatcher: self.clone(), ticket, verdicts }
            };
            Ok(needs.into_iter().map(seat).collect())
        })
    }

    pub(crate) fn readiness(&self) -> Result<(), String> {
        self.lock().placement.readiness()
    }

    pub(crate) fn longest_sequence(&self) -> Option<usize> {
        self.lock().placement.longest_sequence()
    }

    /// Follows the directory, and the load of each worker in it, for ever.
    pub(crate) async fn follow(self: Arc<Self>, endpoint: Endpoint, mut members: Members) {
        let mut tasks = JoinSet::new();
        let mut links: HashMap<Peer, AbortHandle> = HashMap::new();
        tasks.spawn(self.clone().keep_time());
        loop {
            let current = members.borrow_and_update().clone();
            self.update(|state| state.placement.set_members(&current));
            let departed = links.extract_if(|peer, _| current.iter().all(|member| member.peer != *peer));
            departed.for_each(|(_, link)| link.abort());
            while tasks.try_join_next().is_some() {}
            for member in current.iter() {
                let watch = || tasks.spawn(self.clone().watch(endpoint.clone(), member.peer, member.id.clone()));
                links.entry(member.peer).or_insert_with(watch);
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
            self.update(|state| {
                for (ticket, reason) in state.placement.expire(Instant::now()) {
                    state.tell(ticket, Err(reason));
                }
            });
        }
    }

    async fn watch(self: Arc<Self>, endpoint: Endpoint, peer: Peer, id: String) {
        let mut pause = RECONNECT_MIN;
        loop {
            let mut was_up = false;
            let reports = async {
                let mut stream = endpoint.open(peer, &Request::WatchLoad).await?;
                loop {
                    let load: Load = stream.receiver.recv().await?;
                    was_up = true;
                    self.update(|state| state.placement.set_load(peer, Some(load)));
                }
            };
            let Err(error): Result<std::convert::Infallible, LinkError> = reports.await;
            self.update(|state| state.placement.set_load(peer, None));
            if was_up {
                tracing::warn!("lost the link to {id}: {error}");
                pause = RECONNECT_MIN;
            } else if pause < RECONNECT_MAX && pause * 2 >= RECONNECT_MAX {
                tracing::warn!("cannot reach {id} at {}, and will keep trying: {error}", peer.address);
            }
            sleep(pause).await;
            pause = RECONNECT_MAX.min(pause * 2);
        }
    }

    /// Makes a change, then wakes the sequences for which it made room.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        for (ticket, assignment) in state.placement.assign(Instant::now()) {
            state.tell(ticket, Ok(assignment));
        }
        result
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A sequence's place in the queue, and then its share of its workers. Dropping it gives up either.
pub(crate) struct Seat {
    dispatcher: Arc<Dispatcher>,
    ticket: Ticket,
    verdicts: mpsc::Receiver<Verdict>,
}

impl Seat {
    pub(crate) fn arrival_us(&self) -> u64 {
        self.ticket.arrival_us
    }

    pub(crate) async fn assignment(&mut self) -> Verdict {
        self.verdicts.recv().await.expect("a seat's sender lives until the seat is dropped")
    }

    pub(crate) fn start(&self) {
        self.dispatcher.update(|state| state.placement.start(self.ticket));
    }

    pub(crate) fn report_busy(&self, worker: Peer) {
        self.dispatcher.update(|state| state.placement.set_busy(worker, Instant::now()));
    }

    /// Gives up the workers without queueing yet.
    pub(crate) fn release(&self) {
        self.dispatcher.update(|state| state.placement.release(self.ticket));
    }

    /// Gives up the workers and queues in one step, so that no younger sequence gets in between.
    pub(crate) fn requeue(&self, need: Need) {
        self.dispatcher.update(|state| state.placement.enqueue(self.ticket, need));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.dispatcher.update(|state| {
            state.seats.remove(&self.ticket);
            state.placement.release(self.ticket);
        });
    }
}
