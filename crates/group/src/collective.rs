//! What the engine's thread does with the other ranks. Every rank makes the same calls in the same order.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::shared::{Collective, Inbox, Note, Shared};
use crate::{Error, Group};

/// While it lives, the device is in collectives of its own.
pub struct Watch(Arc<Shared>);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.inbox().watched = None;
    }
}

impl Group {
    /// Every rank's value, in rank order.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>, Error> {
        self.exchange_within(value, self.shared.patience)
    }

    /// As [`exchange`](Self::exchange), but waits for as long as the others live: they may be loading weights.
    pub fn exchange_patiently<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>, Error> {
        self.exchange_within(value, Duration::MAX)
    }

    fn exchange_within<T: Serialize + DeserializeOwned>(&self, value: &T, patience: Duration) -> Result<Vec<T>, Error> {
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes).map_err(|_| self.out_of_step(self.rank()))?;
        let parts = self.all_to_all(Collective::Exchange, patience, |_| bytes.clone())?;
        let decode = |(rank, part): (usize, &Vec<u8>)| baton_mesh::decode(part).map_err(|_| self.out_of_step(rank));
        parts.iter().enumerate().map(decode).collect()
    }

    /// Every rank's floats, one after another in rank order. Their numbers may differ.
    pub fn all_gather(&self, own: &[f32]) -> Result<Vec<f32>, Error> {
        let bytes = to_bytes(own);
        let parts = self.all_to_all(Collective::AllGather, self.shared.patience, |_| bytes.clone())?;
        Ok(parts.iter().flat_map(|part| to_floats(part)).collect())
    }

    /// `all` holds a share for each rank in turn, of `counts[rank]` floats. Gives the sum of this rank's shares, added
    /// in rank order so that it does not depend on which came first.
    pub fn reduce_scatter(&self, all: &[f32], counts: &[usize]) -> Result<Vec<f32>, Error> {
        if counts.len() != self.size() || counts.iter().sum::<usize>() != all.len() {
            return Err(self.out_of_step(self.rank()));
        }
        let share = |rank: usize| to_bytes(&all[counts[..rank].iter().sum()..][..counts[rank]]);
        let parts = self.all_to_all(Collective::ReduceScatter, self.shared.patience, share)?;
        let mut sums = vec![0.0; counts[self.rank()]];
        for (rank, part) in parts.iter().enumerate() {
            if part.len() != size_of_val(&*sums) {
                return Err(self.out_of_step(rank));
            }
            sums.iter_mut().zip(to_floats(part)).for_each(|(sum, term)| *sum += term);
        }
        Ok(sums)
    }

    /// Whether another rank waits for this one in a collective, or the group has failed. Ask before going idle.
    pub fn is_called(&self) -> bool {
        self.shared.inbox().is_called()
    }

    /// Runs `wake` whenever [`is_called`](Self::is_called) turns true between collectives. It must not block.
    pub fn on_call(&self, wake: impl Fn() + Send + Sync + 'static) {
        self.shared.inbox().wake = Some(Arc::new(wake));
    }

    /// Fails the group if the guard outlasts its patience, as it does when a device's collective stalls.
    pub fn watch(&self) -> Watch {
        self.shared.inbox().watched = Some(Instant::now());
        Watch(Arc::clone(&self.shared))
    }

    /// Gives each rank its `part`, and returns what each had for this one.
    fn all_to_all(
        &self,
        collective: Collective,
        patience: Duration,
        part: impl Fn(usize) -> Vec<u8>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let shared = &self.shared;
        shared.inbox().waiting = true;
        shared.send(|rank| {
            let bytes = part(rank);
            (Note::Part(collective, bytes.len()), bytes)
        });
        let mut parts = self.collect(patience).inspect_err(|error| shared.fail(error.clone()))?;
        parts.insert(self.rank(), (collective, part(self.rank())));
        match parts.iter().position(|(theirs, _)| *theirs != collective) {
            Some(rank) => Err(self.out_of_step(rank)),
            None => Ok(parts.into_iter().map(|(_, bytes)| bytes).collect()),
        }
    }

    fn collect(&self, patience: Duration) -> Result<Vec<(Collective, Vec<u8>)>, Error> {
        let left = |inbox: &Inbox| inbox.awaited().find(|rank| inbox.left.contains(rank)).map(Error::Left);
        let hopeless = |inbox: &Inbox| inbox.failure.clone().or_else(|| left(inbox));
        let pending = |inbox: &mut Inbox| inbox.awaited().next().is_some() && hopeless(inbox).is_none();
        let waited = self.shared.changed.wait_timeout_while(self.shared.inbox(), patience, pending);
        let (mut inbox, _) = waited.unwrap_or_else(PoisonError::into_inner);
        inbox.waiting = false;
        if let Some(error) = hopeless(&inbox) {
            return Err(error);
        }
        let parts = inbox.parts.values_mut().map(|parts| parts.pop_front());
        parts.collect::<Option<_>>().ok_or(Error::Stalled { rank: self.rank(), patience })
    }

    fn out_of_step(&self, rank: usize) -> Error {
        self.shared.fail(Error::OutOfStep(rank));
        Error::OutOfStep(rank)
    }
}

fn to_bytes(floats: &[f32]) -> Vec<u8> {
    floats.iter().map(|float| float.to_le_bytes()).collect::<Vec<_>>().into_flattened()
}

fn to_floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)
}
