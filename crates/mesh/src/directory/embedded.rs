//! The directory that a router holds itself, and a worker's end of it. A worker is listed while its stream is open.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use baton_pages::Digest;
use baton_protocol::{Listing, Member, Request};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::retry::Failure;
use super::{DirectoryError, Members, publish};
use crate::{Endpoint, LinkError, Receiver, Stream};

/// The router's answer to [`Request::Join`].
#[derive(Serialize, Deserialize)]
struct Listed {}

#[derive(Clone, Debug, Default)]
pub struct Embedded(Arc<Roll>);

#[derive(Debug, Default)]
struct Roll {
    /// One entry a stream, oldest first: a worker can rejoin before its old link is known to be dead.
    entries: Mutex<BTreeMap<u64, Member>>,
    view: watch::Sender<Arc<Vec<Member>>>,
    /// As in [`Listing`], by model folder.
    updated: Mutex<BTreeMap<Option<Digest>, Member>>,
}

impl Embedded {
    pub fn members(&self) -> Members {
        self.0.view.subscribe()
    }

    /// Answers a `List` request.
    pub async fn list(&self, Stream { mut sender, .. }: Stream) {
        let updated = self.0.updated.lock().unwrap_or_else(PoisonError::into_inner).values().cloned().collect();
        let listing = Listing { live: self.0.view.borrow().to_vec(), updated };
        if sender.send(&listing).await.is_ok() {
            sender.finish();
        }
    }

    /// Lists `member` until the stream of its `Join` request ends, or this future is dropped.
    pub async fn serve(&self, member: Member, mut stream: Stream) {
        self.0.remember(&member);
        let entry = Entry::new(&self.0, member);
        if stream.sender.send(&Listed {}).await.is_ok() {
            until_end(&mut stream.receiver).await;
        }
        // In this order, so that a worker that sees the end knows that it is no longer listed.
        drop(entry);
        stream.sender.finish();
    }
}

impl Roll {
    fn remember(&self, member: &Member) {
        let (mut updated, folder) =
            (self.updated.lock().unwrap_or_else(PoisonError::into_inner), member.provenance.folder);
        if member.provenance.updated_us() > updated.get(&folder).and_then(|known| known.provenance.updated_us()) {
            updated.insert(folder, member.clone());
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<u64, Member>) -> T) -> T {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut entries);
        publish(&self.view, entries.values().rev().cloned());
        result
    }
}

struct Entry<'a> {
    roll: &'a Roll,
    number: u64,
}

impl<'a> Entry<'a> {
    fn new(roll: &'a Roll, member: Member) -> Self {
        roll.change(|entries| {
            let number = entries.last_key_value().map_or(0, |(last, _)| last + 1);
            entries.insert(number, member);
            Self { roll, number }
        })
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.roll.change(|entries| entries.remove(&self.number));
    }
}

/// A worker's place in a router's directory.
pub(super) struct Joined(Stream);

impl Joined {
    pub(super) async fn new(router: SocketAddr, endpoint: &Endpoint, member: &Member) -> Result<Self, Failure> {
        let join = async {
            let mut stream = endpoint.open_at(router, &Request::Join(member.clone())).await?;
            let Listed {} = stream.receiver.recv().await?;
            Ok(Self(stream))
        };
        join.await.map_err(|error| failure(router, error))
    }

    pub(super) async fn lost(&mut self) -> Failure {
        let error = until_end(&mut self.0.receiver).await;
        if error.is_shutdown() { Failure::ShutDown } else { Failure::Passing(error.to_string()) }
    }

    pub(super) async fn leave(self) {
        let Stream { sender, mut receiver } = self.0;
        sender.finish();
        until_end(&mut receiver).await;
    }
}

pub(super) async fn reach(router: SocketAddr, endpoint: &Endpoint) -> Result<(), Failure> {
    endpoint.dial(router).await.map(drop).map_err(|error| failure(router, error))
}

pub(super) async fn list(router: SocketAddr, endpoint: &Endpoint) -> Result<Listing, Failure> {
    let asking = async { endpoint.open_at(router, &Request::List).await?.receiver.recv().await };
    match asking.await {
        // Whoever does not know the question has no update either. If it holds no directory, joining will say so.
        Err(LinkError::Abandoned | LinkError::Ended) => Ok(Listing::default()),
        outcome => outcome.map_err(|error| failure(router, error)),
    }
}

/// Skips whatever a later version may have to say on the stream.
async fn until_end(receiver: &mut Receiver) -> LinkError {
    loop {
        if let Err(error) = receiver.recv::<IgnoredAny>().await {
            return error;
        }
    }
}

fn failure(router: SocketAddr, error: LinkError) -> Failure {
    match error {
        LinkError::Abandoned | LinkError::Ended | LinkError::Malformed(_) => DirectoryError::TurnedAway(router).into(),
        LinkError::WrongSecret(_) | LinkError::WrongProtocol(_) | LinkError::Undialable(_) | LinkError::Closed => {
            DirectoryError::Link(error).into()
        }
        _ => Failure::Passing(error.to_string()),
    }
}
