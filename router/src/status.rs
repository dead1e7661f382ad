//! The live state of every worker, as `GET /status` returns it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_mesh::Endpoint;
use baton_pages::Fingerprint;
use baton_protocol::{BootId, Member, Pause, Peer, Request, Role, Seat, Status};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::demand::{Demand, Estimator, Queued};
use crate::dispatch::Dispatcher;

/// How long a worker has to answer before it is called unreachable.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between surveys.
const SURVEY_PAUSE: Duration = Duration::from_secs(1);
/// A router that is idle, and sees no demand, makes only one survey in this many.
const IDLE_ROUNDS: u64 = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeshStatus {
    /// Prefill workers first, and then by id, with the ranks of a group together and in order.
    pub workers: Vec<WorkerStatus>,
    pub needed: Demand,
    /// Sequences in this router's queue. A router of release 59e794a does not say.
    pub queued: Option<usize>,
}

/// What the latest round of questions found.
#[derive(Default)]
pub(crate) struct Survey {
    /// A group is here once.
    pub(crate) workers: Vec<(Role, WorkerState)>,
    pub(crate) needed: Demand,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub id: String,
    pub role: Role,
    pub state: WorkerState,
    /// The model that it serves, by its name in the API. A mismatched worker serves none.
    pub model: Option<String>,
    /// All zeros when the worker did not answer.
    #[serde(flatten)]
    pub status: Status,
    pub address: SocketAddr,
    pub boot: BootId,
    pub max_model_len: usize,
    pub fingerprint: Fingerprint,
    pub mismatch: Vec<Mismatch>,
    /// Its weights came by a `baton update`, which has tried them.
    #[serde(default)]
    pub updated: bool,
}

impl WorkerStatus {
    /// Whether it is rank 0, or in no group. Counting these counts whole workers.
    pub fn is_first(&self) -> bool {
        self.status.group.is_none_or(|seat| seat.rank == 0)
    }

    /// How many processes its worker has.
    pub fn ranks(&self) -> usize {
        self.status.group.map_or(1, |seat| seat.size)
    }

    /// Whether `other` is this process, or a rank of its group.
    pub fn is_with(&self, other: &Self) -> bool {
        let groups = self.status.group.zip(other.status.group);
        self.boot == other.boot || groups.is_some_and(|(ours, theirs)| ours.group == theirs.group)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Ready,
    /// It gets no new work, and exits once it has none.
    Draining,
    /// It cannot reach some prefill worker of its own kind, and is not paired with that one.
    Degraded,
    /// Its config or tokenizer is not the router's, or its weights are not the mesh's, so it gets no work.
    Mismatched,
    Unreachable,
    /// It is finishing its requests, or loading the weights of a `baton update`.
    Updating,
    /// `baton sleep` has freed its device's memory.
    Asleep,
}

impl WorkerState {
    pub(crate) const ALL: [Self; 7] = [
        Self::Ready,
        Self::Draining,
        Self::Degraded,
        Self::Mismatched,
        Self::Unreachable,
        Self::Updating,
        Self::Asleep,
    ];

    /// Whether it is given new requests.
    pub fn takes_work(self) -> bool {
        matches!(self, Self::Ready | Self::Degraded)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Draining => "draining",
            Self::Degraded => "degraded",
            Self::Mismatched => "mismatched",
            Self::Unreachable => "unreachable",
            Self::Updating => "updating",
            Self::Asleep => "asleep",
        }
    }
}

impl std::fmt::Display for WorkerState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// How a worker's fingerprint differs from another's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
    /// A worker's id, or `router`.
    pub with: String,
    pub fields: Vec<String>,
}

pub(crate) async fn gather(endpoint: &Endpoint, dispatcher: &Dispatcher) -> Vec<WorkerStatus> {
    let (members, differences): (Vec<_>, Vec<_>) = dispatcher.members_and_differences().into_iter().unzip();
    let answers = join_all(members.iter().map(|member| timeout(ANSWER_TIMEOUT, ask(endpoint, member.peer)))).await;
    let answers: Vec<Option<Status>> = answers.into_iter().map(|answer| answer.ok().flatten()).collect();
    // Being cut off from a worker that has died is no fault of the others.
    let live = members.iter().zip(&answers).filter(|(_, answer)| answer.is_some());
    let live: Vec<(Peer, Role)> = live.map(|(member, _)| (member.peer, member.role)).collect();

    let mut workers = Vec::new();
    for ((member, differences), mut answer) in members.iter().zip(differences).zip(answers) {
        if let Some(status) = &mut answer {
            status.unreachable.retain(|&source| live.contains(&(source, Role::Prefill)));
        }
        let pause = answer.as_ref().and_then(|status| status.load.pause).or(dispatcher.pause_of(member.peer));
        workers.push(WorkerStatus {
            id: member.id.clone(),
            role: member.role,
            state: match &answer {
                None => WorkerState::Unreachable,
                Some(_) if pause == Some(Pause::Update) => WorkerState::Updating,
                Some(_) if pause == Some(Pause::Asleep) => WorkerState::Asleep,
                Some(status) if status.load.draining || pause.is_some() => WorkerState::Draining,
                Some(_) if !differences.is_empty() => WorkerState::Mismatched,
                Some(status) if !status.unreachable.is_empty() => WorkerState::Degraded,
                Some(_) => WorkerState::Ready,
            },
            model: None,
            status: answer.unwrap_or_default(),
            address: member.peer.address,
            boot: member.peer.boot,
            max_model_len: member.limits.max_model_len,
            fingerprint: member.fingerprint,
            updated: member.provenance.update.is_some(),
            mismatch: mismatches(member, differences, &members),
        });
    }
    let followers = workers
        .iter()
        .zip(&members)
        .flat_map(|(leader, member)| member.followers.iter().map(move |&peer| (leader, peer)));
    workers.extend(join_all(followers.map(|(leader, peer)| follower(endpoint, leader, peer))).await);
    let seat = |worker: &WorkerStatus| worker.status.group.map(|seat| (seat.group, seat.rank));
    workers.sort_by(|a, b| (a.role, seat(a), &a.id).cmp(&(b.role, seat(b), &b.id)));
    workers
}

/// A rank that has no scheduler shares its leader's state.
async fn follower(endpoint: &Endpoint, leader: &WorkerStatus, peer: Peer) -> WorkerStatus {
    let answer = timeout(ANSWER_TIMEOUT, ask(endpoint, peer)).await.ok().flatten();
    // One that does not answer must still not be counted as a worker.
    let seat = leader.status.group.map(|seat| Seat { rank: seat.size, follows: Some(seat.rank), ..seat });
    WorkerStatus {
        id: peer.boot.name(leader.role),
        state: if answer.is_some() { leader.state } else { WorkerState::Unreachable },
        status: answer.unwrap_or(Status { group: seat, ..Status::default() }),
        address: peer.address,
        boot: peer.boot,
        ..leader.clone()
    }
}

/// Asks every worker about once a second, for ever, and works out how many each role needs.
pub(crate) async fn keep_surveying(
    endpoint: Endpoint,
    dispatcher: Arc<Dispatcher>,
    mut estimator: Estimator,
    latest: watch::Sender<Survey>,
) {
    let (mut idle_after, mut mismatched) = (None, Vec::new());
    for round in 0.. {
        sleep(SURVEY_PAUSE).await;
        let before = std::mem::replace(&mut idle_after, dispatcher.idle_after());
        let is_idle = before.is_some() && before == idle_after && latest.borrow().needed == Demand::default();
        if is_idle && round % IDLE_ROUNDS != 0 {
            continue;
        }
        let workers = gather(&endpoint, &dispatcher).await;
        warn_of_mismatches(&workers, &mut mismatched);
        let serving =
            workers.iter().filter(|worker| worker.state.takes_work() || worker.state == WorkerState::Draining);
        let serving = serving.filter(|worker| worker.status.group.is_none_or(|seat| seat.follows.is_none()));
        let serving: Vec<_> = serving.map(|worker| (worker.boot, worker.role, &worker.status)).collect();
        let (sequences, tokens) = dispatcher.queued();
        let needed = estimator.observe(Instant::now(), &serving, Queued { sequences, tokens });
        let whole = workers.iter().filter(|worker| worker.is_first());
        latest.send_replace(Survey { workers: whole.map(|worker| (worker.role, worker.state)).collect(), needed });
    }
}

/// Logs each mismatched worker once. `known` has those of the last survey.
fn warn_of_mismatches(workers: &[WorkerStatus], known: &mut Vec<BootId>) {
    let mismatched = workers.iter().filter(|worker| worker.state == WorkerState::Mismatched);
    for worker in mismatched.clone().filter(|worker| !known.contains(&worker.boot)) {
        let fields = worker.mismatch.first().map(|mismatch| mismatch.fields.join(" and ")).unwrap_or_default();
        tracing::warn!("{} gets no work: it differs from the served model in its {fields}", worker.id);
    }
    *known = mismatched.map(|worker| worker.boot).collect();
}

async fn ask(endpoint: &Endpoint, peer: Peer) -> Option<Status> {
    let mut stream = endpoint.open(peer, &Request::Status).await.ok()?;
    stream.receiver.recv().await.ok()
}

fn mismatches(member: &Member, from_router: Vec<&'static str>, members: &[Member]) -> Vec<Mismatch> {
    // An encode worker exchanges no pages, so only its model counts.
    let others = members.iter().filter(|other| other.role != Role::Encode && member.role != Role::Encode);
    let workers = others.map(|other| (other.id.as_str(), member.fingerprint.differences(&other.fingerprint)));
    std::iter::once(("router", from_router))
        .chain(workers)
        .filter(|(_, fields)| !fields.is_empty())
        .map(|(with, fields)| Mismatch { with: with.into(), fields: fields.into_iter().map(String::from).collect() })
        .collect()
}
