//! What one rank knows of its group, and how each note from another changes that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use baton_protocol::BootId;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

use crate::{Channel, Config, Error, Order};

/// Notes that may wait for one link. A rank is never more than its steps in flight ahead of another.
const OUTBOX_LEN: usize = 256;

/// What ranks say to each other once they have met.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// That many raw bytes follow.
    Message(Channel, usize),
    /// An order, and the term of service that it ends.
    Order(u64, Order),
    /// The sender has reached its next barrier.
    Arrived,
    /// The sender exits as agreed. Nothing follows.
    Left,
    /// Nothing follows.
    Failed(Error),
}

pub(crate) type Letter = (Note, Vec<u8>);
pub(crate) type Hook = Box<dyn FnOnce() + Send>;

pub(crate) struct Shared {
    pub rank: usize,
    pub size: usize,
    pub patience: Duration,
    pub id: OnceLock<BootId>,
    pub progress: watch::Sender<Progress>,
    /// Signalled when a thread that waits may be able to go on.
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
    /// By channel and sender, oldest first.
    messages: BTreeMap<(Channel, usize), VecDeque<Vec<u8>>>,
    /// How many of those ask this rank to step.
    pub calls: usize,
    /// Since when the device has been in collectives of its own.
    pub watched: Option<Instant>,
    /// Ranks that have exited as agreed.
    pub left: Vec<usize>,
    pub failure: Option<Error>,
    pub wake: Option<Arc<dyn Fn() + Send + Sync>>,
    aborts: Vec<Hook>,
}

impl Inbox {
    pub(crate) fn is_ready(&self, channel: Channel, from: usize) -> bool {
        let has_message = self.messages.get(&(channel, from)).is_some_and(|queue| !queue.is_empty());
        has_message || self.failure.is_some() || self.left.contains(&from)
    }

    pub(crate) fn pop(&mut self, channel: Channel, from: usize) -> Option<Vec<u8>> {
        let bytes = self.messages.get_mut(&(channel, from))?.pop_front()?;
        self.calls -= usize::from(channel.is_call());
        Some(bytes)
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
        let (outboxes, letters) = others.map(channel).unzip();
        let progress = watch::Sender::new(Progress { arrivals: vec![0; size], ..Progress::default() });
        let (id, changed, inbox) = Default::default();
        (Self { rank, size, patience, id, progress, changed, inbox, outboxes }, letters)
    }

    pub(crate) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It never waits. A link that has ended has said why already.
    pub(crate) fn send_to(&self, rank: usize, letter: Letter) {
        if let Err(mpsc::error::TrySendError::Full(_)) = self.outboxes[&rank].try_send(letter) {
            self.fail(Error::Lost { rank, cause: "it reads nothing".into() });
        }
    }

    /// Tells every other rank.
    pub(crate) fn send(&self, note: &Note) {
        self.outboxes.keys().for_each(|&rank| self.send_to(rank, (note.clone(), Vec::new())));
    }

    /// Tells every rank, this one included.
    pub(crate) fn announce(&self, note: Note) {
        self.send(&note);
        self.receive(self.rank, (note, Vec::new()));
    }

    pub(crate) fn receive(&self, from: usize, (note, bytes): Letter) {
        match note {
            Note::Message(channel, _) => self.deliver(channel.is_call(), |inbox| {
                inbox.calls += usize::from(channel.is_call());
                inbox.messages.entry((channel, from)).or_default().push_back(bytes);
            }),
            Note::Order(term, order) => self.progress.send_modify(|progress| {
                let standing = progress.orders.entry(term).or_insert(order);
                *standing = order.max(*standing);
            }),
            Note::Arrived => self.progress.send_modify(|progress| progress.arrivals[from] += 1),
            Note::Left => self.deliver(false, |inbox| inbox.left.push(from)),
            Note::Failed(error) => self.fail(error),
        }
    }

    /// Changes the inbox, and rouses whoever waits. A call rouses an idle engine too.
    fn deliver(&self, is_call: bool, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox();
        change(&mut inbox);
        let wake = inbox.wake.clone().filter(|_| is_call);
        drop(inbox);
        self.changed.notify_all();
        wake.inspect(|wake| wake());
    }

    /// Only the first failure counts.
    pub(crate) fn fail(&self, error: Error) {
        let first =
            |progress: &mut Progress| progress.failure.is_none() && progress.failure.replace(error.clone()).is_none();
        if self.progress.send_if_modified(first) {
            self.deliver(true, |inbox| inbox.failure = Some(error));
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
