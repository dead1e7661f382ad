//! What sequences and placement say to each other.

use std::sync::{Arc, OnceLock};

use baton_pages::{Fingerprint, ModelId};
use baton_protocol::{Holder, Member, Peer};

use super::Prompt;

/// Names one attempt of one sequence. Tickets sort by the age of their sequences, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub arrival_us: u64,
    /// Tells this router's sequences apart.
    pub serial: u64,
    pub attempt: u32,
}

/// The model of all of a request's sequences. The first to be assigned sets it.
pub type SharedModel = Arc<OnceLock<ModelId>>;

/// What a sequence asks of its next workers.
#[derive(Clone, Debug, Default)]
pub struct Need {
    /// As in [`baton_scheduler::Owner`].
    pub tenant: u64,
    pub priority: i64,
    /// The prompt and the output so far.
    pub tokens: usize,
    /// Those tokens, unless cached pages are of no use to it.
    pub prompt: Option<Arc<Prompt>>,
    /// The length that the decode worker must allow.
    pub length: usize,
    /// Set once there is output.
    pub model: Option<ModelId>,
    /// `None` for a request's only sequence.
    pub shared_model: Option<SharedModel>,
    /// Workers that have just failed it. They get it again only if there is no other.
    pub avoid: Vec<Peer>,
    /// Whether the mesh has had a decode worker for it, so that a missing one is likely to be restarting.
    pub under_way: bool,
    /// The draining worker that still runs it, and is the source for any other of the same fingerprint.
    pub leaving: Option<(Peer, Fingerprint)>,
}

impl Need {
    /// The only model that it may go to, once its answer has begun.
    pub(super) fn bound_model(&self) -> Option<ModelId> {
        self.model.or_else(|| self.shared_model.as_ref()?.get().copied())
    }
}

#[derive(Debug)]
pub enum Order {
    Queue(Ticket, Box<Need>),
    Start(Ticket),
    Release(Ticket),
    /// The worker said that it has no room.
    Busy(Peer),
}

#[derive(Debug)]
pub enum Verdict {
    Assigned(Box<Assignment>),
    /// The ticket has left the queue.
    Unplaced(Unplaced),
    /// The link to this one of its workers was lost before it started. Its stream would take as long again to say so.
    Withdrawn(Peer),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub decode: Member,
    pub source: Option<Peer>,
    pub source_required: bool,
    pub holder: Option<Holder>,
}

/// Why no worker could take a sequence, however much room it had.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unplaced {
    #[error("no decode worker has joined the mesh")]
    NoDecode,
    #[error("no decode worker serves the router's model: {worker} differs in {}", fields.join(" and "))]
    Mismatched { worker: String, fields: Vec<&'static str> },
    #[error("no decode worker is left with the weights that began this answer")]
    ModelGone,
    #[error("the request needs a length of {length} tokens, and the decode workers allow at most {limit}")]
    TooLong { length: usize, limit: usize },
    #[error("no decode worker that could serve the request is reachable")]
    Unreachable,
    #[error("every decode worker that could serve the request is draining")]
    Draining,
    #[error("the workers that could serve the request are still loading new weights")]
    Updating,
    #[error("the mesh is asleep; `baton wake` wakes it")]
    Asleep,
    #[error("no prefill worker matches a decode worker and can take the prompt, and --without-prefill is wait")]
    NoPrefill,
}
