//! Stores responses on the workers, where every router finds them.
//!
//! A response's id ranks the workers by rendezvous hashing, and the first two that take it hold it. A reader asks those
//! two, and then all the others, since workers may have come or gone. Routers still share no state.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use baton_mesh::LinkError;
use baton_pages::Digest;
use baton_protocol::{Peer, Request, ResponseCommand, ResponseKey, StoredResponse};
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::Service;
use crate::api::error::ApiError;
use crate::api::generate::Incoming;
use crate::budget::Account;

const COPIES: usize = 2;
/// Workers that are offered a response before it is given up.
const OFFERS_MAX: usize = 6;
/// How long a worker has to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an answer's end waits for the second copy, once there is a first.
const COPY_TIMEOUT: Duration = Duration::from_secs(1);

/// One tenant's view of the store.
pub(super) struct Store {
    service: Arc<Service>,
    tenant: String,
    account: Account,
}

/// Both are JSON, and charged to the request that fetched them.
pub(super) struct Stored {
    pub(super) response: Bytes,
    pub(super) input: Bytes,
}

/// A worker that may hold the response did not answer.
struct Unreachable;

impl From<Unreachable> for ApiError {
    fn from(_: Unreachable) -> Self {
        let message = "a worker that may hold the response cannot be reached; try again shortly";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message).code("no_worker")
    }
}

impl Store {
    pub(super) fn new(incoming: &Incoming) -> Self {
        let (service, account) = (incoming.service.clone(), incoming.account.clone());
        Self { service, tenant: incoming.tenant.id().to_owned(), account }
    }

    /// Returns whether any worker holds it.
    pub(super) async fn put(&self, id: &str, response: String, input: String) -> bool {
        let stored = StoredResponse { response, input };
        if stored.bytes() > StoredResponse::BYTES_MAX {
            return false;
        }
        let request = Request::Response(ResponseCommand::Put(self.key(id), stored));
        let mut holders = self.holders(id).into_iter().take(OFFERS_MAX);
        let offer = |peer| self.ask::<bool>(peer, &request);
        let mut offers: FuturesUnordered<_> = holders.by_ref().take(COPIES).map(offer).collect();
        let mut is_held = false;
        loop {
            let limit = if is_held { COPY_TIMEOUT } else { 2 * ANSWER_TIMEOUT };
            match timeout(limit, offers.next()).await {
                Ok(Some(Ok(true))) => is_held = true,
                Ok(Some(_)) => offers.extend(holders.next().map(offer)),
                Ok(None) | Err(_) => break,
            }
        }
        if !is_held {
            tracing::warn!("no worker took a response to store, so it says `store: false`");
        }
        is_held
    }

    /// Without `with_input`, the input comes back empty.
    pub(super) async fn get(&self, id: &str, with_input: bool) -> Result<Option<Stored>, ApiError> {
        let Some((peer, bytes)) = self.find(id, with_input).await? else { return Ok(None) };
        // Paid for before it arrives, as a message and as text.
        let mut charge = self.account.charge(2 * bytes).await?;
        let request = Request::Response(ResponseCommand::Get { key: self.key(id), with_input });
        let Some(StoredResponse { mut response, input }) = self.ask(peer, &request).await? else { return Ok(None) };
        let length = response.len();
        response.push_str(&input);
        charge.shrink_to(response.capacity());
        let mut response = charge.attach(response.into());
        let input = response.split_off(length);
        Ok(Some(Stored { response, input }))
    }

    /// A worker that holds the response, and the bytes that it would send.
    async fn find(&self, id: &str, with_input: bool) -> Result<Option<(Peer, usize)>, Unreachable> {
        let request = &Request::Response(ResponseCommand::Find { key: self.key(id), with_input });
        let holders = self.holders(id);
        let (likely, others) = holders.split_at(COPIES.min(holders.len()));
        // A router that has just started knows no worker yet, and must not tell an agent that its history is gone.
        let mut missing = if holders.is_empty() && with_input { Err(Unreachable) } else { Ok(None) };
        for peers in [likely, others] {
            let mut answers = FuturesUnordered::new();
            for &peer in peers {
                answers.push(async move { (peer, self.ask::<Option<usize>>(peer, request).await) });
            }
            while let Some((peer, answer)) = answers.next().await {
                match answer {
                    Ok(Some(bytes)) => return Ok(Some((peer, bytes))),
                    Ok(None) => {}
                    Err(unreachable) => missing = Err(unreachable),
                }
            }
        }
        missing
    }

    /// Returns whether it was there. It fails unless every worker that is still running has answered.
    pub(super) async fn delete(&self, id: &str) -> Result<bool, ApiError> {
        let request = Request::Response(ResponseCommand::Delete(self.key(id)));
        let mut asked = Vec::new();
        for peer in self.holders(id) {
            asked.push(self.ask::<bool>(peer, &request));
        }
        let mut was_held = false;
        for answer in join_all(asked).await {
            was_held |= answer?;
        }
        Ok(was_held)
    }

    fn key(&self, id: &str) -> ResponseKey {
        ResponseKey { tenant: self.tenant.clone(), id: Digest::of([id]) }
    }

    /// Every worker, likeliest holder first.
    fn holders(&self, id: &str) -> Vec<Peer> {
        let mut peers: Vec<_> = self.service.dispatcher.members().iter().map(|member| member.peer).collect();
        peers.sort_by_cached_key(|peer| Reverse(Digest::of([id.as_bytes(), &peer.boot.0.to_le_bytes()])));
        peers
    }

    /// A worker that has gone, or is too old to know the request, holds nothing: its answer is the default.
    async fn ask<T: DeserializeOwned + Default>(&self, peer: Peer, request: &Request) -> Result<T, Unreachable> {
        let exchange = async { self.service.endpoint.open(peer, request).await?.receiver.recv().await };
        match timeout(ANSWER_TIMEOUT, exchange).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(LinkError::Ended | LinkError::Abandoned)) => Ok(T::default()),
            Ok(Err(LinkError::Restarted(_) | LinkError::ShutDown(_) | LinkError::Failed(_))) => Ok(T::default()),
            Ok(Err(_)) | Err(_) => Err(Unreachable),
        }
    }
}
