//! Copies the pages that are due to the host tier and the store. Each has its own task, so a slow store delays nothing.

use std::sync::Arc;
use std::time::Duration;

use baton_cache::{Tiers, WritePolicy};
use baton_pages::PageKey;
use baton_protocol::Tier;
use baton_scheduler::Context;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::step_loop::Waker;

/// Chains that may wait for the store. Later ones are not stored, and count as errors.
const STORE_QUEUE_LEN: usize = 1024;
/// The pool is looked at no more often than this.
const PAUSE: Duration = Duration::from_millis(10);

/// A handle on those tasks, which outlives the worker so that they can finish however it is stopped.
#[derive(Clone, Default)]
pub struct Saver {
    /// Changes when there may be more to save, and is true once the worker is leaving.
    leaving: watch::Sender<bool>,
    /// The store's task holds a receiver.
    storing: watch::Sender<()>,
}

impl Saver {
    /// A page is claimed while it is copied, and the step loop may be waiting for that very page.
    pub(crate) fn start(&self, context: &Context, policy: WritePolicy, step_loop: Waker) {
        self.leaving.send_replace(false);
        for tiers in [&context.tiers].into_iter().chain(context.tiers.snapshots()) {
            if tiers.host().is_some() || tiers.store().is_some() {
                self.save(tiers, policy, step_loop.clone());
            }
        }
    }

    fn save(&self, tiers: &Arc<Tiers>, policy: WritePolicy, step_loop: Waker) {
        let (wake, (to_store, unstored)) = (self.leaving.clone(), mpsc::channel(STORE_QUEUE_LEN));
        tiers.pool().save_by(policy, move || wake.send_modify(|_| {}));
        tokio::spawn(save_to_host(Arc::clone(tiers), self.leaving.subscribe(), to_store, step_loop.clone()));
        tokio::spawn(save_to_store(Arc::clone(tiers), unstored, step_loop, self.storing.subscribe()));
    }

    /// Stores what is still due, and nothing after that.
    pub async fn finish(&self, time_max: Duration) {
        if !self.leaving.send_replace(true) && timeout(time_max, self.storing.closed()).await.is_err() {
            tracing::warn!("some pages were not stored before the exit");
        }
    }
}

async fn save_to_host(
    tiers: Arc<Tiers>,
    mut due: watch::Receiver<bool>,
    to_store: mpsc::Sender<Vec<PageKey>>,
    step_loop: Waker,
) {
    let mut leaving = false;
    while !leaving && due.changed().await.is_ok() {
        leaving = *due.borrow_and_update();
        let (tiers, to_store, step_loop) = (Arc::clone(&tiers), to_store.clone(), step_loop.clone());
        let save = move || {
            while let Some(chain) = tiers.pool().next_due(leaving) {
                if leaving {
                    drop(to_store.blocking_send(chain));
                    continue;
                }
                tiers.save_to_host(&chain);
                step_loop.wake();
                if tiers.store().is_some() && to_store.try_send(chain).is_err() {
                    tiers.count(Tier::Storage, |counts| counts.errors += 1);
                }
            }
        };
        drop(spawn_blocking(save).await);
        sleep(PAUSE).await;
    }
}

async fn save_to_store(
    tiers: Arc<Tiers>,
    mut unstored: mpsc::Receiver<Vec<PageKey>>,
    step_loop: Waker,
    _storing: watch::Receiver<()>,
) {
    while let Some(chain) = unstored.recv().await {
        let (tiers, step_loop) = (Arc::clone(&tiers), step_loop.clone());
        drop(spawn_blocking(move || tiers.save_to_store(&chain, || step_loop.wake())).await);
    }
}
