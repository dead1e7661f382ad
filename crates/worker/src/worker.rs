//! What lasts as long as the process. An engine and its [`State`] last only until a sleep or an update.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use baton_group::Order;
use baton_pages::Digest;
use baton_protocol::{Load, Pause, Role, Status, UpdateOrder};
use tokio::sync::{mpsc, oneshot, watch};

use crate::reachability::Reachability;
use crate::responses::HeldResponses;
use crate::state::State;
use crate::step_loop::Message;
use crate::weights::Lender;

/// What the streams that need an engine are served by.
#[derive(Clone)]
pub(crate) struct Serving {
    pub state: Arc<State>,
    pub inbox: mpsc::Sender<Message>,
    pub lender: Option<Arc<Lender>>,
}

/// An operator's order. Each but [`Order::Wake`] begins with a drain.
pub(crate) struct Change {
    pub order: Order,
    pub update: Option<UpdateOrder>,
    pub done: oneshot::Sender<Result<(), String>>,
}

pub(crate) struct Worker {
    pub role: watch::Sender<Role>,
    pub load: watch::Sender<Load>,
    pub reachability: Reachability,
    /// Those that the directory has been told of, or is being told.
    pub weights: watch::Sender<Option<Digest>>,
    /// `None` while there is no engine. A change ends the streams of the engine before.
    pub serving: watch::Sender<Option<Serving>>,
    /// The last engine's status as it started.
    pub resting: watch::Sender<Status>,
    pub has_joined: AtomicBool,
    pub changes: mpsc::Sender<Change>,
    /// Operators that keep new requests away at present.
    pub retirements: AtomicUsize,
    /// Each router that still needs the weights of this retiring worker holds a receiver.
    pub holds: watch::Sender<()>,
    /// Each stream that has an answer to deliver holds a receiver, so an exit can wait for them all.
    pub deliveries: watch::Sender<()>,
    pub responses: Mutex<HeldResponses>,
}

impl Worker {
    pub(crate) fn new(role: Role, changes: mpsc::Sender<Change>) -> Self {
        let (load, reachability, weights, serving, resting) = Default::default();
        let (has_joined, retirements, holds, deliveries, responses) = Default::default();
        let role = watch::Sender::new(role);
        Self {
            role,
            load,
            reachability,
            weights,
            serving,
            resting,
            has_joined,
            changes,
            retirements,
            holds,
            deliveries,
            responses,
        }
    }

    pub(crate) fn state(&self) -> Option<Arc<State>> {
        self.serving.borrow().as_ref().map(|serving| serving.state.clone())
    }

    pub(crate) fn status(&self) -> Status {
        match self.state() {
            Some(state) => state.status(),
            None => Status { load: *self.load.borrow(), ..self.resting.borrow().clone() },
        }
    }

    pub(crate) fn set_pause(&self, pause: Option<Pause>) {
        self.load.send_modify(|load| load.pause = pause);
    }

    /// A worker that loads or sleeps is healthy.
    pub(crate) fn is_healthy(&self) -> bool {
        self.state().is_none_or(|state| state.is_healthy())
    }

    pub(crate) fn is_ready(&self) -> bool {
        let Load { draining, pause, .. } = *self.load.borrow();
        self.has_joined.load(Relaxed) && self.is_healthy() && !draining && pause.is_none()
    }
}
