//! The router's one limit on the memory that requests hold: bodies, parsed values, grammars and answers.
//!
//! Each request has an [`Account`]. Whatever it holds is paid for by a [`Charge`], which is given back when dropped.
//!
//! ```text
//! 0                    5/8         6/8         7/8        limit
//! |---------------------|-----------|-----------|-----------|
//!   any request           tenants     small       small requests of
//!                         that hold   requests    tenants that hold
//!                         little                  little
//! ```
//!
//! Waiting cannot deadlock. Requests that wait hold an eighth of the limit at most, and no request may have more than
//! half. So once the requests that run have ended, any one that waits fits.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Tenant;

/// A request that holds no more than this is small.
const SMALL_REQUEST_BYTES: usize = 1 << 20;
const WAIT_MAX: Duration = Duration::from_secs(10);
/// When one more comes, the one that wants the most is refused.
const WAITERS_MAX: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OverBudget {
    #[error(
        "the request needs more than the {} MiB of the router's memory that one may have; send or ask for less, or \
         raise --max-request-memory", .0 >> 20
    )]
    TooLarge(usize),
    #[error("this API key's requests hold their whole share of the router's memory; try again shortly")]
    TenantFull,
    #[error("the router's memory for requests is in use; try again shortly")]
    Full,
}

pub struct Budget {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    used: usize,
    /// The part of `used` that is for bodies.
    bodies: usize,
    by_tenant: HashMap<Arc<str>, usize>,
    /// By the bytes wanted and then by arrival, so that a small request passes a crowd of large ones.
    waiters: BTreeMap<(usize, u64), Waiter>,
    held_by_waiters: usize,
    arrivals: u64,
}

struct Waiter {
    account: Account,
    kind: Kind,
    held: usize,
    granted: oneshot::Sender<Charge>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Body,
    Other,
}

/// One request's use of the budget. Clones are the same account.
#[derive(Clone)]
pub struct Account(Arc<AccountState>);

struct AccountState {
    budget: Arc<Budget>,
    tenant: Arc<str>,
    /// Changed only under the budget's lock.
    held: AtomicUsize,
}

/// Bytes of the budget, held until this is dropped. Keep it beside the memory that it stands for.
#[must_use]
pub struct Charge {
    account: Account,
    kind: Kind,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default() })
    }

    pub fn open(self: &Arc<Self>, tenant: &Tenant) -> Account {
        Account(Arc::new(AccountState { budget: self.clone(), tenant: tenant.id().into(), held: AtomicUsize::new(0) }))
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.lock().used
    }

    pub fn waiting(&self) -> usize {
        self.lock().waiters.len()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn take(&mut self, account: &Account, kind: Kind, bytes: usize) -> Result<Charge, OverBudget> {
        let eighth = account.0.budget.limit / 8;
        let held = account.0.held.load(Relaxed).saturating_add(bytes);
        if held > account.bytes_max() {
            return Err(OverBudget::TooLarge(account.bytes_max()));
        }
        // Bodies have a lower ceiling, which leaves room to parse those that have arrived.
        let (ceiling, bodies_ceiling) =
            if held <= SMALL_REQUEST_BYTES { (8 * eighth, 3 * eighth) } else { (6 * eighth, 2 * eighth) };
        let of_tenant = self.by_tenant.get(&account.0.tenant).copied().unwrap_or(0);
        let crowds_bodies = kind == Kind::Body && self.bodies + bytes > bodies_ceiling - eighth / 2;
        if of_tenant > eighth && (self.used + bytes > ceiling - eighth || crowds_bodies) {
            return Err(OverBudget::TenantFull);
        }
        if self.used + bytes > ceiling || (kind == Kind::Body && self.bodies + bytes > bodies_ceiling) {
            return Err(OverBudget::Full);
        }
        self.used += bytes;
        if kind == Kind::Body {
            self.bodies += bytes;
        }
        self.by_tenant.insert(account.0.tenant.clone(), of_tenant + bytes);
        account.0.held.store(held, Relaxed);
        Ok(Charge { account: account.clone(), kind, bytes })
    }

    fn give_back(&mut self, account: &Account, kind: Kind, bytes: usize) {
        self.used -= bytes;
        if kind == Kind::Body {
            self.bodies -= bytes;
        }
        account.0.held.fetch_sub(bytes, Relaxed);
        if let Some(of_tenant) = self.by_tenant.get_mut(&account.0.tenant) {
            *of_tenant -= bytes;
            if *of_tenant == 0 {
                self.by_tenant.remove(&account.0.tenant);
            }
        }
    }

    /// The caller sends the charges after unlocking, since one whose waiter has gone is dropped, which locks again.
    fn grant(&mut self) -> Vec<(oneshot::Sender<Charge>, Charge)> {
        let (mut waiters, mut fitting) = (std::mem::take(&mut self.waiters), Vec::new());
        for (&key, waiter) in &waiters {
            if let Ok(charge) = self.take(&waiter.account, waiter.kind, key.0) {
                fitting.push((key, charge));
            }
        }
        let mut granted = Vec::new();
        for (key, charge) in fitting {
            let waiter = waiters.remove(&key).expect("its key was just seen");
            self.held_by_waiters -= waiter.held;
            granted.push((waiter.granted, charge));
        }
        self.waiters = waiters;
        granted
    }

    fn remove_waiter(&mut self, key: (usize, u64)) {
        if let Some(waiter) = self.waiters.remove(&key) {
            self.held_by_waiters -= waiter.held;
        }
    }
}

impl Account {
    /// The most that one request may hold.
    pub fn bytes_max(&self) -> usize {
        self.0.budget.limit / 2
    }

    /// A charge of no bytes, to grow.
    pub fn empty(&self) -> Charge {
        Charge { account: self.clone(), kind: Kind::Other, bytes: 0 }
    }

    pub(crate) fn empty_body(&self) -> Charge {
        Charge { account: self.clone(), kind: Kind::Body, bytes: 0 }
    }

    /// Waits for room, for a limited time.
    pub async fn charge(&self, bytes: usize) -> Result<Charge, OverBudget> {
        let mut charge = self.empty();
        charge.grow(bytes).await?;
        Ok(charge)
    }

    /// Never waits, so it may be called on any thread.
    pub fn try_charge(&self, bytes: usize) -> Result<Charge, OverBudget> {
        self.0.budget.lock().take(self, Kind::Other, bytes)
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Never waits, so it may be called on any thread.
    pub fn try_grow(&mut self, bytes: usize) -> Result<(), OverBudget> {
        let more = self.account.0.budget.lock().take(&self.account, self.kind, bytes)?;
        self.absorb(more);
        Ok(())
    }

    /// Waits for room, for a limited time. It may be cancelled.
    pub async fn grow(&mut self, bytes: usize) -> Result<(), OverBudget> {
        let (budget, (granted, grant)) = (self.account.0.budget.clone(), oneshot::channel());
        let (key, refusal) = {
            let mut state = budget.lock();
            let refusal = match state.take(&self.account, self.kind, bytes) {
                Ok(more) => {
                    self.absorb(more);
                    return Ok(());
                }
                Err(refusal) => refusal,
            };
            let held = self.account.0.held.load(Relaxed);
            if matches!(refusal, OverBudget::TooLarge(_)) || state.held_by_waiters + held > budget.limit / 8 {
                return Err(refusal);
            }
            state.arrivals += 1;
            state.held_by_waiters += held;
            let key = (bytes, state.arrivals);
            state.waiters.insert(key, Waiter { account: self.account.clone(), kind: self.kind, held, granted });
            if state.waiters.len() > WAITERS_MAX
                && let Some(&largest) = state.waiters.keys().next_back()
            {
                state.remove_waiter(largest);
            }
            (key, refusal)
        };
        let _place = PlaceInLine { budget: &budget, key };
        let Ok(Ok(more)) = timeout(WAIT_MAX, grant).await else { return Err(refusal) };
        self.absorb(more);
        Ok(())
    }

    /// Gives back whatever it holds beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        if bytes >= self.bytes {
            return;
        }
        let mut state = self.account.0.budget.lock();
        state.give_back(&self.account, self.kind, self.bytes - bytes);
        self.bytes = bytes;
        let granted = state.grant();
        drop(state);
        for (waiter, charge) in granted {
            drop(waiter.send(charge));
        }
    }

    /// Bytes that keep this charge until the last of them is dropped. For an answer, that is when it has been written.
    pub fn attach(self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(Charged { bytes, _charge: self })
    }

    fn absorb(&mut self, mut more: Charge) {
        self.bytes += std::mem::take(&mut more.bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

struct PlaceInLine<'a> {
    budget: &'a Budget,
    key: (usize, u64),
}

impl Drop for PlaceInLine<'_> {
    fn drop(&mut self) {
        self.budget.lock().remove_waiter(self.key);
    }
}

struct Charged {
    bytes: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
