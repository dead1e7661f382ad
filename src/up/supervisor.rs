//! The workers of `baton up`: starting them, starting them again, and retiring them. A group of ranks is one worker.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use baton_checkpoint::WEIGHTS_CHANGED;
use baton_engine::{Placement, Settings, place_workers};
use baton_models::Pretrained;
use baton_protocol::Role;
use futures_util::future::try_join_all;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinSet, block_in_place};

use super::backoff::Backoff;
use super::child::Launch;
use super::group::{LocalRanks, WorkerGroup};

/// Each worker has an entry for as long as it has a process, or is about to have one again.
type WorkerTable = watch::Sender<BTreeMap<usize, Entry>>;

#[derive(Clone, Copy)]
struct Entry {
    role: Role,
    goal: Goal,
    /// It may have been told to by somebody else.
    draining: bool,
}

impl Entry {
    fn serves(&self, role: Role) -> bool {
        (self.role, self.goal, self.draining) == (role, Goal::Serve, false)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Goal {
    Serve,
    Drain,
    Stop,
}

pub(super) struct Supervisor {
    table: WorkerTable,
    monitors: JoinSet<()>,
    started: usize,
    drain_timeout: Duration,
}

/// What it takes to start more workers.
pub(super) struct WorkerSpec {
    pub launch: Launch,
    pub checkpoint: Pretrained,
    pub settings: BTreeMap<Role, Settings>,
    pub mesh_bind: SocketAddr,
}

/// A worker's role, and where each of its ranks runs.
pub(super) type Placed = (Role, Vec<Placement>);

/// Shares this host out among so many workers of each role.
pub(super) fn place(
    checkpoint: &Pretrained,
    settings: &BTreeMap<Role, Settings>,
    counts: &[(Role, usize)],
) -> Result<Vec<Placed>> {
    let ranks = counts.iter().map(|&(role, count)| count * settings[&role].parallelism.ranks()).sum();
    let (mut workers, mut taken) = (Vec::new(), 0);
    for &(role, count) in counts.iter().filter(|(_, count)| *count > 0) {
        // What a rank must hold depends on the size of its group, but which place each is dealt does not.
        let size = settings[&role].parallelism.ranks();
        let all = place_workers(checkpoint, &settings[&role], ranks)?;
        workers.extend(all[taken..].chunks(size).take(count).map(|placements| (role, placements.to_vec())));
        taken += count * size;
    }
    Ok(workers)
}

impl Supervisor {
    pub(super) fn new(drain_timeout: Duration) -> Self {
        Self { table: WorkerTable::default(), monitors: JoinSet::new(), started: 0, drain_timeout }
    }

    /// Returns when all have joined, or when one has died before it could.
    pub(super) async fn start(&mut self, spec: &WorkerSpec, workers: Vec<Placed>) -> Result<()> {
        let mut joins = Vec::new();
        for (role, placements) in workers {
            let local =
                LocalRanks { sizes: spec.settings[&role].parallelism, first: 0, mesh_bind: spec.mesh_bind, placements };
            let (entry, (joined, join)) = (Entry { role, goal: Goal::Serve, draining: false }, oneshot::channel());
            self.started += 1;
            self.table.send_modify(|table| _ = table.insert(self.started, entry));
            let monitor = Monitor { id: self.started, table: self.table.clone(), first_join: Some(joined) };
            self.monitors.spawn(monitor.run(WorkerGroup::new(&spec.launch, &local), self.drain_timeout));
            joins.push(async { join.await? });
        }
        while self.monitors.try_join_next().is_some() {}
        try_join_all(joins).await.map(drop)
    }

    pub(super) fn count(&self, role: Role) -> usize {
        self.serving(role).len()
    }

    /// Oldest first.
    fn serving(&self, role: Role) -> Vec<usize> {
        self.table.borrow().iter().filter(|(_, entry)| entry.serves(role)).map(|(&id, _)| id).collect()
    }

    /// Returns when new workers have joined, or the newest have drained and exited.
    pub(super) async fn scale(&mut self, spec: &WorkerSpec, role: Role, count: usize) -> Result<()> {
        let serving = self.serving(role);
        match serving.get(count..) {
            _ if (role, count) == (Role::Decode, 0) => bail!("a mesh needs at least one decode worker"),
            Some(surplus) => {
                self.reach(Goal::Drain, surplus).await;
                Ok(())
            }
            None => {
                let (WorkerSpec { checkpoint, settings, .. }, more) = (spec, count - serving.len());
                let workers = block_in_place(|| place(checkpoint, settings, &[(role, more)]))?;
                self.start(spec, workers).await
            }
        }
    }

    pub(super) async fn stop(self) {
        let all: Vec<usize> = self.table.borrow().keys().copied().collect();
        self.reach(Goal::Stop, &all).await;
    }

    /// Returns when those workers have gone.
    async fn reach(&self, goal: Goal, ids: &[usize]) {
        self.table.send_modify(|table| {
            table.iter_mut().filter(|(id, _)| ids.contains(id)).for_each(|(_, entry)| entry.goal = goal);
        });
        drop(self.table.subscribe().wait_for(|table| !ids.iter().any(|id| table.contains_key(id))).await);
    }
}

/// Looks after one worker.
struct Monitor {
    id: usize,
    table: WorkerTable,
    /// Until the worker has joined once, its death is an error to report rather than a reason to start it again.
    first_join: Option<oneshot::Sender<Result<()>>>,
}

impl Monitor {
    async fn run(mut self, mut group: WorkerGroup, drain_timeout: Duration) {
        let (table, id) = (self.table.clone(), self.id);
        let asked_to = async |goal| drop(table.subscribe().wait_for(|table| table[&id].goal == goal).await);
        let mut retire = async |group: &mut WorkerGroup| {
            tokio::select! {
                () = self.keep(group) => {}
                () = asked_to(Goal::Drain) => group.drain(drain_timeout).await,
            }
        };
        tokio::select! {
            () = retire(&mut group) => {}
            () = asked_to(Goal::Stop) => {}
        }
        group.stop().await;
        table.send_modify(|table| _ = table.remove(&id));
    }

    /// Returns when the worker has exited for good.
    async fn keep(&mut self, group: &mut WorkerGroup) {
        let mut backoff = Backoff::new();
        loop {
            let Err(death) = self.follow(group).await;
            if let Some(report) = self.first_join.take() {
                return drop(report.send(Err(death)));
            }
            if group.stop().await && !self.is_last_decoder() {
                return;
            }
            let death = format!("{death:#}");
            // A new process would serve whatever the file holds now, under the model's name.
            if death.contains(WEIGHTS_CHANGED) {
                return tracing::error!("{death}. This worker is not started again: check the file, and restart Baton");
            }
            self.change(|entry| entry.draining = false);
            backoff.wait_after(&death).await;
        }
    }

    /// Starts the worker, and keeps its entry true until one of its processes exits.
    async fn follow(&mut self, group: &mut WorkerGroup) -> Result<Infallible> {
        let role = self.table.borrow()[&self.id].role;
        group.start(role).await?;
        loop {
            let serving = group.next_report().await?;
            self.change(|entry| (entry.role, entry.draining) = (serving.unwrap_or(entry.role), serving.is_none()));
            if let Some(report) = self.first_join.take() {
                drop(report.send(Ok(())));
            }
        }
    }

    /// A mesh needs one, so that one is started again even after a drain.
    fn is_last_decoder(&self) -> bool {
        let table = self.table.borrow();
        let mut others = table.iter().filter(|(id, _)| **id != self.id);
        table[&self.id].role == Role::Decode && !others.any(|(_, entry)| entry.serves(Role::Decode))
    }

    fn change(&self, change: impl FnOnce(&mut Entry)) {
        self.table.send_modify(|table| _ = table.entry(self.id).and_modify(change));
    }
}
