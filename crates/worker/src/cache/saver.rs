//! Copies the pages that are due to the host tier and the store. Each has its own task, so a slow store delays nothing.

use std::sync::Arc;
use std::time::Duration;

use baton_cache::WritePolicy;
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
        if context.tiers.host().is_none() && context.tiers.store().is_none() {
            return;
        }
        let (wake, (to_store, unstored)) = (self.leaving.clone(), mpsc::channel(STORE_QUEUE_LEN));
        context.pages.save_by(policy, move || wake.send_modify(|_| {}));
        tokio::spawn(save_to_host(context.clone(), self.leaving.subscribe(), to_store, step_loop.clone()));
        tokio::spawn(save_to_store(context.clone(), unstored, step_loop, self.storing.subscribe()));
    }

    /// Stores what is still due, and nothing after that.
    pub async fn finish(&self, time_max: Duration) {
        if !self.leaving.send_replace(true) && timeout(time_max, self.storing.closed()).await.is_err() {
            tracing::warn!("some pages were not stored before the exit");
        }
    }
}

async fn save_to_host(
    context: Context,
    mut due: watch::Receiver<bool>,
    to_store: mpsc::Sender<Vec<PageKey>>,
    step_loop: Waker,
) {
    let mut leaving = false;
    while !leaving && due.changed().await.is_ok() {
        leaving = *due.borrow_and_update();
        let (context, to_store, step_loop) = (context.clone(), to_store.clone(), step_loop.clone());
        let save = move || {
            while let Some(chain) = context.pages.next_due(leaving) {
                if leaving {
                    drop(to_store.blocking_send(chain));
                    continue;
                }
                context.tiers.save_to_host(&chain);
                step_loop.wake();
                if context.tiers.store().is_some() && to_store.try_send(chain).is_err() {
                    context.tiers.count(Tier::Storage, |counts| counts.errors += 1);
                }
            }
        };
        drop(spawn_blocking(save).await);
        sleep(PAUSE).await;
    }
}

async fn save_to_store(
    context: Context,
    mut unstored: mpsc::Receiver<Vec<PageKey>>,
    step_loop: Waker,
    _storing: watch::Receiver<()>,
) {
    while let Some(chain) = unstored.recv().await {
        let (tiers, step_loop) = (Arc::clone(&context.tiers), step_loop.clone());
        drop(spawn_blocking(move || tiers.save_to_store(&chain, || step_loop.wake())).await);
    }
}
