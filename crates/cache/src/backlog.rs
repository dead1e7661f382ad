//! Which pages are due to be saved to the tiers behind a pool.

use std::collections::VecDeque;
use std::sync::Mutex;

use baton_pages::PageKey;

use crate::{PagePool, lock};

/// Chains that may wait to be saved. Beyond this the oldest is given up: its pages are the likeliest to be gone.
const CHAINS_MAX: usize = 1024;

/// When a page is copied to the host tier and the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WritePolicy {
    /// As soon as the request that computed it is done with it.
    Through,
    /// When it is among the next half of the pool to be given out. A step never waits for a copy, so eviction itself
    /// would be too late.
    Back,
    /// Once a second request has used it.
    SecondHit,
}

pub(crate) struct Backlog {
    policy: WritePolicy,
    chains: Mutex<VecDeque<Vec<PageKey>>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Backlog {
    pub(crate) fn pages_taken(&self) {
        if self.policy == WritePolicy::Back {
            (self.wake)();
        }
    }

    /// Other requests have used the first `reused` pages of `chain` before.
    pub(crate) fn retired(&self, chain: &[PageKey], reused: usize) {
        let due = match self.policy {
            WritePolicy::Through => chain,
            WritePolicy::Back => &[],
            WritePolicy::SecondHit => &chain[..reused],
        };
        if !due.is_empty() {
            let mut chains = lock(&self.chains);
            if chains.len() == CHAINS_MAX {
                chains.pop_front();
            }
            chains.push_back(due.to_vec());
        }
        (self.wake)();
    }
}

impl PagePool {
    /// Starts to note what is due to be saved. `wake` is called, on any thread, when there may be more.
    pub fn save_by(&self, policy: WritePolicy, wake: impl Fn() + Send + Sync + 'static) {
        self.backlog().get_or_init(|| Backlog { policy, chains: Mutex::default(), wake: Box::new(wake) });
    }

    /// The next chain to save. A worker that is `leaving` is about to lose every page.
    pub fn next_due(&self, leaving: bool) -> Option<Vec<PageKey>> {
        let backlog = self.backlog().get()?;
        if backlog.policy != WritePolicy::Back {
            return lock(&backlog.chains).pop_front();
        }
        let mut allocator = self.allocator();
        let total = allocator.usage().total;
        allocator.about_to_go(if leaving { total } else { total.div_ceil(2) })
    }
}
