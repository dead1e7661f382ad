//! Being one rank of a group.
//!
//! A replica's *leader* has its scheduler. It sends each call on its runner to the *followers*, which make the same
//! call on theirs. The devices then meet in their own collectives.
//!
//! ```text
//! leader ──sizes──▶ the other leaders         so that all replicas run a pass, even those with no rows
//!        ──calls──▶ its followers             forward, and then sample
//!        ◀─reports─                           each as its pass ends
//!        ──confirmations──▶ the other leaders
//! ```
//!
//! A rank that aborts a collective may feed the others garbage before they hear of it. It never reports or confirms
//! that pass, so no result of it is ever used.

mod balance;
mod executor;
mod follower;
mod leader;
mod pool;

use std::sync::{Arc, Mutex, PoisonError};

use baton_group::{Channel, Group};
use baton_kernels::{Limits, Peers};
use baton_pages::Fingerprint;
use baton_protocol::{ExpertStatus, Sample, Sampling, Step};
use serde::{Deserialize, Serialize};

pub(crate) use self::balance::Balancer;
pub(crate) use self::executor::Executor;
pub(crate) use self::follower::Follower;
pub(crate) use self::leader::Leader;
pub(crate) use self::pool::{RemotePool, reach_pool};
use crate::forward::Program;
use crate::{DeviceChoice, Error, PoolSize, Settings};

#[derive(Serialize, Deserialize)]
enum Call {
    Forward(Forward),
    /// Only the rank that samples is told how. For the others it is as many greedy rows.
    Sample(usize, Vec<Sampling>),
    /// No call follows until the engine is put to work.
    Rest,
    End,
}

#[derive(Serialize, Deserialize)]
struct Forward {
    program: Program,
    step: Step,
    /// They stay with the leader, but all ranks must take the step for the same kind.
    has_embeddings: bool,
    sources: Vec<usize>,
    /// Each replica's rows, and whether it has chunks.
    replicas: Vec<(usize, bool)>,
}

#[derive(Serialize, Deserialize)]
struct Report {
    /// From the rank that samples: its samples, and its scores.
    drawn: Option<[Vec<Sample>; 2]>,
    non_finite_rows: Vec<usize>,
}

/// Refuses ranks that would compute different things, or disagree on the size of a collective.
pub(crate) fn check_ranks(
    group: &Group,
    settings: &Settings,
    fingerprint: Fingerprint,
    device: DeviceChoice,
    limits: Limits,
) -> Result<(), Error> {
    let terms = [
        ("sizes", settings.parallelism.to_string()),
        ("weights", fingerprint.model.weights.to_string()),
        ("tokenizer", fingerprint.model.tokenizer.to_string()),
        ("config", fingerprint.model.config.to_string()),
        ("--kv-cache-dtype", settings.kv_cache_dtype.to_string()),
        ("--num-speculative-tokens", settings.num_speculative_tokens.to_string()),
        ("page layout", fingerprint.layout.to_string()),
        ("activation scales", settings.activation_scales.to_string()),
        ("--device", if device == DeviceChoice::Cpu { "cpu" } else { "cuda" }.into()),
        ("--enforce-eager", (!settings.cuda_graphs).to_string()),
        ("--overlap-steps", (settings.max_in_flight(device) > 1).to_string()),
        ("--max-num-seqs", settings.max_num_seqs(device).to_string()),
        ("--max-num-batched-tokens", limits.rows.to_string()),
        ("balancing", format!("{:?}", settings.balancing)),
    ];
    let all = group.exchange(Vec::from_iter(terms.iter().map(|(_, value)| value.clone())))?;
    for (rank, values) in all.iter().enumerate() {
        if let Some(((name, ours), theirs)) = terms.iter().zip(values).find(|((_, ours), theirs)| ours != *theirs) {
            let own = group.rank();
            return Err(Error::BadSettings(format!(
                "the ranks differ in {name}: rank {own} has {ours}, and rank {rank} has {theirs}"
            )));
        }
    }
    Ok(())
}

/// The pool, and the longest sequence, that every rank of this replica has room for.
pub(crate) fn common_size(
    group: &Group,
    settings: &Settings,
    size: PoolSize,
    len: usize,
) -> Result<(PoolSize, usize), Error> {
    let (rank, all) = (settings.rank(), group.exchange([size.pages, size.state_slots, len])?);
    let ours = Vec::from_iter(rank.followers().into_iter().chain([rank.leader()]).map(|index| all[index]));
    // A stage may have no state, and then no slots.
    let least = |figure: usize| ours.iter().map(|figures| figures[figure]).filter(|&it| it > 0).min().unwrap_or(0);
    Ok((PoolSize { pages: least(0), state_slots: least(1) }, least(2)))
}

/// What a rank has done for experts that are spread over its group, for any thread to read.
#[derive(Clone, Default)]
pub struct ExpertCounters(Arc<Mutex<ExpertStatus>>);

impl ExpertCounters {
    pub fn status(&self) -> ExpertStatus {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut ExpertStatus)) {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner));
    }
}

/// A group as devices know it.
#[derive(Clone)]
pub(crate) struct Links {
    pub group: Group,
    pub counters: ExpertCounters,
}

fn lost(error: baton_group::Error) -> baton_kernels::Error {
    baton_kernels::Error::Group(error.to_string())
}

impl Peers for Links {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        self.group.send_bytes(Channel::Device, to, bytes);
    }

    fn receive(&self, from: usize) -> baton_kernels::Result<Vec<u8>> {
        self.group.receive_bytes(Channel::Device, from).map_err(lost)
    }

    fn check(&self) -> baton_kernels::Result<()> {
        self.group.check().map_err(lost)
    }

    fn fail(&self, cause: &str) {
        self.group.fail(cause);
    }

    fn on_failure(&self, abort: Box<dyn FnOnce() + Send>) {
        self.group.on_failure(abort);
    }

    fn count_expert_bytes(&self, bytes: usize) {
        self.counters.change(|status| status.bytes_sent += bytes as u64);
    }
}
