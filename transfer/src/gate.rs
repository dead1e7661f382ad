//! Keeps pages from being released under a copy.
//!
//! Copies run on other threads, and may outlive the future that wanted them. So each passes through its fill's
//! [`Gate`], and the fill's claims are [`Held`] until that is shut and empty.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::{mem, panic};

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::{JoinError, block_in_place, spawn_blocking};

use crate::Error;

#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<State>);

#[derive(Default)]
struct State {
    shut: AtomicBool,
    /// Read-locked by every copy in flight.
    inside: RwLock<()>,
}

impl Gate {
    /// Runs `copy`, which has finished with the pages when it returns, unless they have been let go.
    pub(crate) fn pass<T>(&self, copy: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let _inside = self.0.inside.read().unwrap_or_else(PoisonError::into_inner);
        if self.0.shut.load(Ordering::SeqCst) { Err(Error::Cancelled) } else { copy() }
    }

    /// As [`Gate::pass`], on a thread that may block.
    pub(crate) async fn pass_blocking<T: Send + 'static>(
        &self,
        copy: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let gate = self.clone();
        blocking(move || gate.pass(copy)).await
    }

    fn shut(&self) {
        self.0.shut.store(true, Ordering::SeqCst);
        if self.0.inside.try_write().is_ok() {
            return;
        }
        let wait = || drop(self.0.inside.write());
        match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(RuntimeFlavor::MultiThread) => block_in_place(wait),
            _ => wait(),
        }
    }
}

/// A fill's claims on its pages.
pub(crate) struct Held<Claim> {
    pub(crate) gate: Gate,
    claims: Vec<Claim>,
}

impl<Claim> Held<Claim> {
    pub(crate) fn new(claims: Vec<Claim>) -> Self {
        Self { gate: Gate::default(), claims }
    }

    pub(crate) fn add(&mut self, claims: Vec<Claim>) {
        self.claims.extend(claims);
    }

    pub(crate) fn into_claims(mut self) -> Vec<Claim> {
        self.gate.shut();
        mem::take(&mut self.claims)
    }
}

impl<Claim> Drop for Held<Claim> {
    fn drop(&mut self) {
        self.gate.shut();
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    joined(spawn_blocking(work).await)
}

/// A task's result. Only a runtime that is shutting down cancels one that is still wanted.
pub(crate) fn joined<T>(outcome: Result<Result<T, Error>, JoinError>) -> Result<T, Error> {
    outcome.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(payload) => panic::resume_unwind(payload),
        Err(_) => Err(Error::Cancelled),
    })
}
