//! Changing the weights of a running mesh, and putting it to sleep.

use std::cmp::Reverse;

use baton_pages::Digest;
use serde::{Deserialize, Serialize};

use crate::{Member, Role};

/// Where a worker got the weights that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WeightsFrom {
    Folder,
    Hub,
    S3,
    Peer,
    Dummy,
}

/// Why a worker takes no new request although it is not leaving. Until it is `draining` too, it still takes the
/// sequences that are bound to its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pause {
    Update,
    Sleep,
    /// Its device's memory is free.
    Asleep,
}

/// A checkpoint, as `--model` and `--revision` name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelSource {
    pub model: String,
    pub revision: Option<String>,
}

/// One run of `baton update`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WeightUpdate {
    /// When it began, in microseconds since the Unix epoch. The latest update has the mesh's weights.
    pub at_us: u64,
    pub source: ModelSource,
    pub weights: Digest,
    /// As in [`Provenance`](crate::Provenance).
    pub files: Option<Digest>,
    /// The weights that were served when it began. They go on serving until their workers' turns come.
    pub replaces: Vec<Digest>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpdateOrder {
    pub update: WeightUpdate,
    /// No worker has run these weights yet. This one tries them, and keeps its old ones at hand.
    pub is_first: bool,
}

/// An update goes on with the role whose turn is least, of which `left` of `total` workers have the old weights.
///
/// Both roles get through it together, so that each version has some of both. The last prefill worker waits for every
/// decode worker, since a sequence that is bound to the old weights may need its prompt again. Encode workers
/// wait too: the first worker has to try the new weights, which they cannot.
pub fn update_turn(role: Role, left: usize, total: usize) -> impl Ord {
    (
        role == Role::Encode || (role == Role::Prefill && left == 1),
        1000 * (2 * (total - left) + 1) / total.max(1),
        Reverse(role),
    )
}

/// What a starting worker learns from the directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub live: Vec<Member>,
    /// For each model folder, the worker that had its latest update. It may have died since.
    pub updated: Vec<Member>,
}
