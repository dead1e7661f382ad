//! Fair turns: between tenants first, and then between one tenant's requests. Routers and workers use the same queue.
//!
//! An entry is a sequence or a fill. It waits, and then holds a *seat* until it is removed. The next seat goes to:
//!
//! 1. the tenant with the fewest seats;
//! 2. of its requests, one that has no seat yet, then the lowest `priority`, then the fewest seats;
//! 3. of that request's entries, the lowest id.
//!
//! A tie goes to whoever has waited longest, counted from its arrival or from when it last gave up a seat.

mod preemption;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use baton_pages::Digest;
use baton_protocol::Namespace;

pub use self::preemption::Claim;

/// The request that an entry belongs to. Its choices share one arrival time, which is what names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    /// A hash of the tenant's name.
    pub tenant: u64,
    pub priority: i64,
    pub arrival_us: u64,
}

impl Owner {
    pub fn new(namespace: &Namespace, priority: i64, arrival_us: u64) -> Self {
        let digest = Digest::of([&namespace.tenant]);
        Self { tenant: u64::from_le_bytes(digest.as_bytes().as_chunks().0[0]), priority, arrival_us }
    }

    fn request(&self) -> (i64, u64) {
        (self.priority, self.arrival_us)
    }
}

pub struct FairQueue<Id> {
    owners: BTreeMap<Id, Owner>,
    tenants: BTreeMap<u64, Tenant<Id>>,
    /// The tenants that have an entry waiting.
    line: BTreeSet<TenantRank>,
    /// How many requests all tenants have.
    requests: usize,
    /// Counts changes, to tell which tenant has waited longer.
    clock: u64,
    /// No request has waited since later than this. It stands in for the time.
    latest_us: u64,
}

struct Tenant<Id> {
    rank: TenantRank,
    requests: BTreeMap<(i64, u64), Request<Id>>,
    /// The requests that have an entry waiting.
    line: BTreeSet<RequestRank>,
    seated_requests: usize,
    waiting: usize,
}

struct Request<Id> {
    waiting: BTreeSet<Id>,
    seated: BTreeSet<Id>,
    since_us: u64,
}

/// Both ranks sort by their fields in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TenantRank {
    seats: usize,
    since: u64,
    tenant: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RequestRank {
    has_seat: bool,
    priority: i64,
    seats: usize,
    since_us: u64,
    arrival_us: u64,
}

/// A place in a walk through the waiting entries. It stays valid while entries are seated or removed.
#[derive(Clone, Copy)]
pub struct Cursor<Id> {
    pub id: Id,
    tenant: TenantRank,
    request: RequestRank,
    skips_request: bool,
}

impl<Id> Cursor<Id> {
    /// Makes the walk go on with the next request.
    pub fn skip_request(&mut self) {
        self.skips_request = true;
    }
}

impl<Id> Default for FairQueue<Id> {
    fn default() -> Self {
        let (owners, tenants, line) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
        Self { owners, tenants, line, requests: 0, clock: 0, latest_us: 0 }
    }
}

impl<Id: Copy + Ord> FairQueue<Id> {
    /// Adds an entry that waits. `id` must not be here already.
    pub fn push(&mut self, id: Id, owner: Owner) {
        self.latest_us = self.latest_us.max(owner.arrival_us);
        self.owners.insert(id, owner);
        self.change(owner, |request| {
            request.waiting.insert(id);
        });
    }

    pub fn seat(&mut self, id: Id) {
        let Some(&owner) = self.owners.get(&id) else { return };
        self.change(owner, |request| {
            request.waiting.remove(&id);
            request.seated.insert(id);
        });
    }

    pub fn remove(&mut self, id: Id) {
        let Some(owner) = self.owners.remove(&id) else { return };
        self.change(owner, |request| {
            request.waiting.remove(&id);
            request.seated.remove(&id);
        });
    }

    pub fn is_empty(&self) -> bool {
        self.owners.is_empty()
    }

    pub fn owner(&self, id: Id) -> Option<Owner> {
        self.owners.get(&id).copied()
    }

    /// How many of a tenant's entries wait.
    pub fn waiting_of(&self, tenant: u64) -> usize {
        self.tenants.get(&tenant).map_or(0, |tenant| tenant.waiting)
    }

    /// The waiting entry whose turn comes after `after`, or first of all.
    pub fn next(&self, after: Option<Cursor<Id>>) -> Option<Cursor<Id>> {
        let from = after.map_or(Unbounded, |cursor| Included(cursor.tenant));
        for &tenant_rank in self.line.range((from, Unbounded)) {
            let tenant = &self.tenants[&tenant_rank.tenant];
            let after = after.filter(|cursor| cursor.tenant == tenant_rank);
            let from = after.map_or(Unbounded, |cursor| Included(cursor.request));
            for &rank in tenant.line.range((from, Unbounded)) {
                let waiting = &tenant.requests[&(rank.priority, rank.arrival_us)].waiting;
                let id = match after.filter(|cursor| cursor.request == rank) {
                    None => waiting.first(),
                    Some(cursor) if cursor.skips_request => None,
                    Some(cursor) => waiting.range((Excluded(cursor.id), Unbounded)).next(),
                };
                if let Some(&id) = id {
                    return Some(Cursor { id, tenant: tenant_rank, request: rank, skips_request: false });
                }
            }
        }
        None
    }

    /// Takes a request and its tenant out of their lines, changes the request, and puts both where they now belong.
    fn change(&mut self, owner: Owner, change: impl FnOnce(&mut Request<Id>)) {
        self.clock += 1;
        let tenant = self.tenants.entry(owner.tenant).or_insert_with(|| Tenant {
            rank: TenantRank { seats: 0, since: self.clock, tenant: owner.tenant },
            requests: BTreeMap::new(),
            line: BTreeSet::new(),
            seated_requests: 0,
            waiting: 0,
        });
        let request = tenant.requests.entry(owner.request()).or_insert_with(|| {
            self.requests += 1;
            Request { waiting: BTreeSet::new(), seated: BTreeSet::new(), since_us: owner.arrival_us }
        });
        self.line.remove(&tenant.rank);
        tenant.line.remove(&request.rank(owner));

        let (seats_before, waiting_before) = (request.seated.len(), request.waiting.len());
        change(request);
        let seats = request.seated.len();
        if seats < seats_before {
            self.latest_us = self.latest_us.saturating_add(1);
            request.since_us = self.latest_us;
            tenant.rank.since = self.clock;
        }
        tenant.rank.seats = tenant.rank.seats + seats - seats_before;
        tenant.seated_requests = tenant.seated_requests + seats.min(1) - seats_before.min(1);
        tenant.waiting = tenant.waiting + request.waiting.len() - waiting_before;

        if !request.waiting.is_empty() {
            tenant.line.insert(request.rank(owner));
        } else if seats == 0 {
            tenant.requests.remove(&owner.request());
            self.requests -= 1;
        }
        if !tenant.line.is_empty() {
            self.line.insert(tenant.rank);
        } else if tenant.requests.is_empty() {
            self.tenants.remove(&owner.tenant);
        }
    }
}

impl<Id> Request<Id> {
    fn rank(&self, Owner { priority, arrival_us, .. }: Owner) -> RequestRank {
        let seats = self.seated.len();
        RequestRank { has_seat: seats > 0, priority, seats, since_us: self.since_us, arrival_us }
    }
}
