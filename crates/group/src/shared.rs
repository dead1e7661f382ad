//! What one rank knows of its group, and how each note from another changes that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use baton_protocol::BootId;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

use crate::{Config, Error, Order};

/// Notes that may wait for one link. A rank is never more than a collective and a barrier ahead of another.
const OUTBOX_LEN: usize = 64;

/// What ranks say to each other once they have met.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The sender's part in a collective. That many raw bytes follow.
    Part(Collective, usize),
    /// An order, and the term of service that it ends.
    Order(u64, Order),
    /// The sender has reached its next barrier.
    Arrived,
    /// The sender exits as agreed. Nothing follows.
    Left,
    /// Nothing follows.
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Collective {
    Exchange,
    AllGather,
    ReduceScatter,
}

pub(crate) type Letter = (Note, Vec<u8>);
pub(crate) type Hook = Box<dyn FnOnce() + Send>;

pub(crate) struct Shared {
    pub rank: usize,
    pub size: usize,
    pub patience: Duration,
    pub id: OnceLock<BootId>,
    pub progress: watch::Sender<Progress>,
    /// Signalled when a collective that waits may be able to end.
    pub changed: Condvar,
    inbox: Mutex<Inbox>,
    outboxes: BTreeMap<usize, mpsc::Sender<Letter>>,
}

/// What the lifecycle waits on.
#[derive(Default)]
pub(crate) struct Progress {
    /// How many barriers each rank has reached.
    pub arrivals: Vec<u64>,
    /// Terms of service that this rank has finished. Each ends in a drain.
    pub term: u64,
    /// The weightiest order for each term that is not yet settled.
    pub orders: BTreeMap<u64, Order>,
    /// All ranks have agreed to exit.
    pub exiting: bool,
    pub failure: Option<Error>,
    pub closing: bool,
    pub closed: bool,
}

/// What the engine's thread waits on.
#[derive(Default)]
pub(crate) struct Inbox {
    /// By sender, oldest first.
    pub parts: BTreeMap<usize, VecDeque<(Collective, Vec<u8>)>>,
    /// The engine's thread is in a collective, so it needs no waking.
    pub waiting: bool,
    /// Since when the device has been in collectives of its own.
    pub watched: Option<Instant>,
    /// Ranks that have exited as agreed.
    pub left: Vec<usize>,
    pub failure: Option<Error>,
    pub wake: Option<Arc<dyn Fn() + Send + Sync>>,
    aborts: Vec<Hook>,
}

impl Inbox {
    pub(crate) fn is_called(&self) -> bool {
        self.failure.is_some() || self.parts.values().any(|parts| !parts.is_empty())
    }

    /// Ranks whose part in the next collective has not come.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter(|(_, parts)| parts.is_empty()).map(|(&rank, _)| rank)
    }
}

impl Shared {
    /// Also gives what is to be sent to each other rank.
    pub(crate) fn new(config: &Config) -> (Self, BTreeMap<usize, mpsc::Receiver<Letter>>) {
        let Config { rank, size, patience, .. } = *config;
        let others = (0..size).filter(|&other| other != rank);
        let channel = |other| {
            let (outbox, letters) = mpsc::channel(OUTBOX_LEN);
            ((other, outbox), (other, letters))
        };
        let (outboxes, letters) = others.clone().map(channel).unzip();
        let parts = others.map(|other| (other, VecDeque::new())).collect();
        let inbox = Mutex::new(Inbox { parts, ..Inbox::default() });
        let progress = watch::Sender::new(Progress { arrivals: vec![0; size], ..Progress::default() });
        let (id, changed) = Default::default();
        (Self { rank, size, patience, id, progress, changed, inbox, outboxes }, letters)
    }

    pub(crate) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends each other rank its letter, without waiting. A link that has ended has said why already.
    pub(crate) fn send(&self, letter: impl Fn(usize) -> Letter) {
        for (&rank, outbox) in &self.outboxes {
            if let Err(mpsc::error::TrySendError::Full(_)) = outbox.try_send(letter(rank)) {
                self.fail(Error::Lost { rank, cause: "it reads nothing".into() });
            }
        }
    }

    /// Tells every rank, this one included.
    pub(crate) fn announce(&self, note: Note) {
        self.send(|_| (note.clone(), Vec::new()));
        self.receive(self.rank, (note, Vec::new()));
    }

    pub(crate) fn receive(&self, from: usize, (note, bytes): Letter) {
        match note {
            Note::Part(collective, _) => {
                self.deliver(|inbox| inbox.parts.entry(from).or_default().push_back((collective, bytes)));
            }
            Note::Order(term, order) => self.progress.send_modify(|progress| {
                let standing = progress.orders.entry(term).or_insert(order);
                *standing = order.max(*standing);
            }),
            Note::Arrived => self.progress.send_modify(|progress| progress.arrivals[from] += 1),
            Note::Left => self.deliver(|inbox| inbox.left.push(from)),
            Note::Failed(error) => self.fail(error),
        }
    }

    /// Changes the inbox, and rouses the engine's thread only if it now has something to do.
    fn deliver(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox();
        let was_called = inbox.is_called();
        change(&mut inbox);
        let may_end = inbox.failure.is_some() || !inbox.left.is_empty() || inbox.awaited().next().is_none();
        let wake = inbox.wake.clone().filter(|_| !inbox.waiting && !was_called && inbox.is_called());
        drop(inbox);
        if may_end {
            self.changed.notify_all();
        }
        wake.inspect(|wake| wake());
    }

    /// Only the first failure counts.
    pub(crate) fn fail(&self, error: Error) {
        let first =
            |progress: &mut Progress| progress.failure.is_none() && progress.failure.replace(error.clone()).is_none();
        if self.progress.send_if_modified(first) {
            self.deliver(|inbox| inbox.failure = Some(error));
            self.inbox().aborts.drain(..).for_each(|abort| drop(std::thread::spawn(abort)));
        }
    }

    pub(crate) fn on_failure(&self, abort: Hook) {
        let mut inbox = self.inbox();
        match inbox.failure {
            Some(_) => drop(std::thread::spawn(abort)),
            None => inbox.aborts.push(abort),
        }
    }

    pub(crate) fn close(&self) {
        self.progress.send_modify(|progress| progress.closing = true);
    }

    /// Resolves with the first thing that `find` finds.
    pub(crate) async fn until<T>(&self, find: impl Fn(&Progress) -> Option<T>) -> T {
        let mut progress = self.progress.subscribe();
        loop {
            if let Some(found) = find(&progress.borrow_and_update()) {
                return found;
            }
            progress.changed().await.expect("the sender is borrowed");
        }
    }
}
