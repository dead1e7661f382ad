//! How a group fails.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::RANKS_MAX;

/// It travels, so that every rank reports the first cause rather than its neighbour's exit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("there is no rank {rank} in a group of {size}, and a group has at most {RANKS_MAX}")]
    NoSuchRank { rank: usize, size: usize },
    #[error("{0} is already in use; stop what holds it or choose another port with --dist-init-addr")]
    InUse(SocketAddr),
    #[error("cannot listen for the other ranks: {0}")]
    Listen(String),
    #[error("rank 0 was not reached at {leader} within {patience:?}: {cause}; check --dist-init-addr")]
    NoLeader { leader: String, patience: Duration, cause: String },
    #[error("ranks {ranks:?} did not come within {patience:?}; check --nnodes, --node-rank and --dist-init-addr")]
    Missing { ranks: Vec<usize>, patience: Duration },
    #[error("cannot join the group: {0}")]
    Refused(String),

    #[error("rank {rank} is lost: {cause}")]
    Lost { rank: usize, cause: String },
    #[error("rank {rank} failed: {cause}")]
    Failed { rank: usize, cause: String },
    #[error("rank {rank} has waited in a collective for {patience:?}, which is --dist-timeout")]
    Stalled { rank: usize, patience: Duration },
    #[error("rank {0} is out of step with the others; run the same version and flags on every rank")]
    OutOfStep(usize),
    #[error("rank {0} has left")]
    Left(usize),
}
