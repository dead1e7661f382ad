//! This worker's share of the responses that routers store for `previous_response_id`. They lie only in memory.

use std::collections::{BTreeMap, HashMap};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use baton_mesh::{LinkError, Stream};
use baton_pages::Digest;
use baton_protocol::{ResponseCommand, ResponseKey, StoredResponse};
use serde::Serialize;

use crate::worker::Worker;

/// What one worker holds at most.
const HELD_BYTES_MAX: usize = 128 << 20;
const AGE_MAX: Duration = Duration::from_secs(24 * 3600);
/// What an entry takes besides its text.
const ENTRY_BYTES: usize = 256;

pub(crate) async fn serve(worker: &Worker, command: ResponseCommand, mut stream: Stream) -> Result<(), LinkError> {
    let is_leaving = worker.load.borrow().draining;
    let answer =
        worker.responses.lock().unwrap_or_else(PoisonError::into_inner).handle(Instant::now(), command, is_leaving);
    stream.sender.send(&answer).await?;
    stream.sender.finish();
    Ok(())
}

/// The answer to a [`ResponseCommand`]. On the wire it is only its value.
#[derive(Debug, PartialEq, Serialize)]
#[serde(untagged)]
enum ResponseAnswer {
    Done(bool),
    Found(Option<usize>),
    Got(Option<StoredResponse>),
}

/// When it is full, the tenant that holds the most loses its oldest response.
#[derive(Default)]
pub(crate) struct HeldResponses {
    tenants: HashMap<String, TenantResponses>,
    arrivals: u64,
}

#[derive(Default)]
struct TenantResponses {
    by_arrival: BTreeMap<u64, (Digest, Instant, StoredResponse)>,
    arrival_of: HashMap<Digest, u64>,
    bytes: usize,
}

impl HeldResponses {
    /// A worker that `is_leaving` takes nothing new.
    fn handle(&mut self, now: Instant, command: ResponseCommand, is_leaving: bool) -> ResponseAnswer {
        self.expire(now);
        match command {
            ResponseCommand::Put(..) if is_leaving => ResponseAnswer::Done(false),
            ResponseCommand::Put(key, stored) => ResponseAnswer::Done(self.put(now, key, stored)),
            ResponseCommand::Find { key, with_input } => {
                let bytes = |stored: &StoredResponse| if with_input { stored.bytes() } else { stored.response.len() };
                ResponseAnswer::Found(self.get(&key).map(bytes))
            }
            ResponseCommand::Get { key, with_input } => ResponseAnswer::Got(self.get(&key).map(|stored| {
                let input = if with_input { stored.input.clone() } else { String::new() };
                StoredResponse { response: stored.response.clone(), input }
            })),
            ResponseCommand::Delete(key) => {
                ResponseAnswer::Done(self.tenants.get_mut(&key.tenant).is_some_and(|tenant| tenant.remove(key.id)))
            }
        }
    }

    fn get(&self, key: &ResponseKey) -> Option<&StoredResponse> {
        let tenant = self.tenants.get(&key.tenant)?;
        Some(&tenant.by_arrival.get(tenant.arrival_of.get(&key.id)?)?.2)
    }

    fn put(&mut self, now: Instant, key: ResponseKey, mut stored: StoredResponse) -> bool {
        stored.response.shrink_to_fit();
        stored.input.shrink_to_fit();
        self.arrivals += 1;
        let tenant = self.tenants.entry(key.tenant.clone()).or_default();
        tenant.remove(key.id);
        tenant.bytes += stored.bytes() + ENTRY_BYTES;
        tenant.arrival_of.insert(key.id, self.arrivals);
        tenant.by_arrival.insert(self.arrivals, (key.id, now, stored));
        while self.tenants.values().map(|tenant| tenant.bytes).sum::<usize>() > HELD_BYTES_MAX
            && let Some(largest) = self.tenants.values_mut().max_by_key(|tenant| tenant.bytes)
            && let Some((id, _)) = largest.oldest()
        {
            largest.remove(id);
        }
        self.get(&key).is_some()
    }

    fn expire(&mut self, now: Instant) {
        self.tenants.retain(|_, tenant| {
            while let Some((id, stored_at)) = tenant.oldest()
                && now.duration_since(stored_at) >= AGE_MAX
            {
                tenant.remove(id);
            }
            tenant.bytes > 0
        });
    }
}

impl TenantResponses {
    fn oldest(&self) -> Option<(Digest, Instant)> {
        self.by_arrival.values().next().map(|&(id, stored_at, _)| (id, stored_at))
    }

    fn remove(&mut self, id: Digest) -> bool {
        let Some(arrival) = self.arrival_of.remove(&id) else { return false };
        if let Some((_, _, stored)) = self.by_arrival.remove(&arrival) {
            self.bytes -= stored.bytes() + ENTRY_BYTES;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(tenant: &str, id: usize) -> ResponseKey {
        ResponseKey { tenant: tenant.into(), id: Digest::of([id.to_le_bytes()]) }
    }

    fn put(key: ResponseKey, bytes: usize) -> ResponseCommand {
        ResponseCommand::Put(key, StoredResponse { response: "r".into(), input: "i".repeat(bytes) })
    }

    #[test]
    fn a_flood_displaces_only_its_own_tenants_oldest_responses() {
        let (mut held, now) = (HeldResponses::default(), Instant::now());
        held.handle(now, put(key("quiet", 0), 100), false);
        for id in 0..12 {
            assert_eq!(held.handle(now, put(key("loud", id), 12 << 20), false), ResponseAnswer::Done(true));
        }
        let kept: Vec<_> = (0..12).filter(|&id| held.get(&key("loud", id)).is_some()).collect();
        assert_eq!(kept, (2..12).collect::<Vec<_>>());
        assert!(held.get(&key("quiet", 0)).is_some() && held.get(&key("quiet", 2)).is_none());
    }

    #[test]
    fn a_response_is_gone_after_a_day_and_a_leaving_worker_takes_none() {
        let (mut held, now) = (HeldResponses::default(), Instant::now());
        assert_eq!(held.handle(now, put(key("a", 0), 4), true), ResponseAnswer::Done(false));
        held.handle(now, put(key("a", 0), 4), false);
        let find = || ResponseCommand::Find { key: key("a", 0), with_input: true };
        assert_eq!(held.handle(now + AGE_MAX - Duration::from_secs(1), find(), true), ResponseAnswer::Found(Some(5)));
        assert_eq!(held.handle(now + AGE_MAX, find(), false), ResponseAnswer::Found(None));
        assert!(held.tenants.is_empty());
    }
}
