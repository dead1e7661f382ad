//! What a rank's threads send to other ranks, and wait for. Messages of one channel and sender keep their order.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::shared::{Inbox, Note, Shared};
use crate::{Error, Group};

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Channel {
    /// [`Group::exchange`].
    Everybody,
    /// A device's own: a CPU's collectives, and what sets a GPU's up.
    Device,
    /// From a replica's leader to its followers, and back.
    Calls,
    Reports,
    /// Between leaders: the size of a pass before it, and their word for it afterwards.
    Sizes,
    Confirmations,
    /// From a leader to its followers' pools, and back.
    PoolRequests,
    PoolAnswers,
}

impl Channel {
    /// Whether a message on it asks an idle rank to step.
    pub(crate) fn is_call(self) -> bool {
        matches!(self, Self::Calls | Self::Sizes)
    }
}

/// While it lives, the device is in collectives of its own.
pub struct Watch(Arc<Shared>);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.inbox().watched = None;
    }
}

impl Group {
    /// It never waits. A link that has failed fails the group, which the next wait finds.
    pub fn send_bytes(&self, channel: Channel, to: usize, bytes: Vec<u8>) {
        self.shared.send_to(to, (Note::Message(channel, bytes.len()), bytes));
    }

    pub fn send<T: Serialize>(&self, channel: Channel, to: &[usize], value: &T) {
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes).expect("a list takes any bytes");
        to.iter().for_each(|&rank| self.send_bytes(channel, rank, bytes.clone()));
    }

    /// Fails the group if nothing comes within its patience.
    pub fn receive_bytes(&self, channel: Channel, from: usize) -> Result<Vec<u8>, Error> {
        self.take(channel, from, self.shared.patience)
    }

    pub fn receive<T: DeserializeOwned>(&self, channel: Channel, from: usize) -> Result<T, Error> {
        self.decode(from, &self.receive_bytes(channel, from)?)
    }

    /// As [`receive`](Self::receive), but waits for as long as the others live.
    pub fn receive_patiently<T: DeserializeOwned>(&self, channel: Channel, from: usize) -> Result<T, Error> {
        self.decode(from, &self.take(channel, from, Duration::MAX)?)
    }

    /// Waits up to `limit`, and says whether a receive would now return at once.
    pub fn is_ready(&self, channel: Channel, from: usize, limit: Duration) -> bool {
        self.wait(channel, from, limit).is_ready(channel, from)
    }

    /// Every rank's value, in rank order. Every rank makes the same calls of this in the same order.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>, Error> {
        let others = Vec::from_iter((0..self.size()).filter(|&rank| rank != self.rank()));
        self.send(Channel::Everybody, &others, &value);
        // They may be loading weights.
        let theirs = others.iter().map(|&rank| self.receive_patiently(Channel::Everybody, rank));
        let mut all = theirs.collect::<Result<Vec<T>, _>>()?;
        all.insert(self.rank(), value);
        Ok(all)
    }

    /// Whether another rank waits for this one to step, or the group has failed. Ask before going idle.
    pub fn is_called(&self) -> bool {
        let inbox = self.shared.inbox();
        inbox.failure.is_some() || inbox.calls > 0
    }

    /// Runs `wake` whenever [`is_called`](Self::is_called) may have turned true. It must not block.
    pub fn on_call(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.shared.inbox().wake = Some(Arc::new(wake));
    }

    /// Fails the group if the guard outlasts its patience, as it does when a device's collective stalls.
    pub fn watch(&self) -> Watch {
        self.shared.inbox().watched = Some(Instant::now());
        Watch(Arc::clone(&self.shared))
    }

    fn wait(&self, channel: Channel, from: usize, limit: Duration) -> std::sync::MutexGuard<'_, Inbox> {
        let pending = |inbox: &mut Inbox| !inbox.is_ready(channel, from);
        let waited = self.shared.changed.wait_timeout_while(self.shared.inbox(), limit, pending);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn take(&self, channel: Channel, from: usize, patience: Duration) -> Result<Vec<u8>, Error> {
        let mut inbox = self.wait(channel, from, patience);
        let error = match (inbox.failure.clone(), inbox.pop(channel, from)) {
            (Some(failure), _) => failure,
            (None, Some(bytes)) => return Ok(bytes),
            (None, None) if inbox.left.contains(&from) => Error::Left(from),
            (None, None) => Error::Stalled { rank: self.rank(), patience },
        };
        drop(inbox);
        self.shared.fail(error.clone());
        Err(error)
    }

    fn decode<T: DeserializeOwned>(&self, from: usize, bytes: &[u8]) -> Result<T, Error> {
        ciborium::from_reader(bytes)
            .map_err(|_| Error::OutOfStep(from))
            .inspect_err(|error| self.shared.fail(error.clone()))
    }
}
