//! The workers of `baton up`: starting them, starting them again, and retiring them. A group of ranks is one worker.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use baton_checkpoint::Checkpoint;
use baton_engine::{Placement, Settings, place_workers};
use baton_protocol::Role;
use futures_util::future::try_join_all;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use super::child::Launch;
use super::crew::{Crew, Seats};

/// A worker is started again at once, but the delay doubles between these while it keeps dying young.
const RESTART_DELAY_MIN: Duration = Duration::from_millis(250);
const RESTART_DELAY_MAX: Duration = Duration::from_secs(30);

/// Each worker has an entry for as long as it has a process, or is about to have one again.
type Roster = watch::Sender<BTreeMap<usize, Entry>>;

#[derive(Clone, Copy)]
struct Entry {
    role: Role,
    order: Order,
    /// It may have been told to by somebody else.
    draining: bool,
}

impl Entry {
    fn serves(&self, role: Role) -> bool {
        (self.role, self.order, self.draining) == (role, Order::Serve, false)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Serve,
    Drain,
    Stop,
}

pub(super) struct Fleet {
    roster: Roster,
    keepers: JoinSet<()>,
    started: usize,
    drain_timeout: Duration,
}

/// What it takes to start more workers.
pub(super) struct Recipe {
    pub launch: Launch,
    pub checkpoint: Checkpoint,
    pub settings: BTreeMap<Role, Settings>,
    pub mesh_bind: SocketAddr,
}

/// A worker's role, and where each of its ranks runs.
pub(super) type Placed = (Role, Vec<Placement>);

/// Shares this host out among so many workers of each role.
pub(super) fn place(
    checkpoint: &Checkpoint,
    settings: &BTreeMap<Role, Settings>,
    counts: &[(Role, usize)],
) -> Result<Vec<Placed>> {
    let ranks = counts.iter().map(|&(role, count)| count * settings[&role].expert_parallel_size).sum();
    let (mut workers, mut taken) = (Vec::new(), 0);
    for &(role, count) in counts.iter().filter(|(_, count)| *count > 0) {
        // What a rank must hold depends on the size of its group, but which place each is dealt does not.
        let size = settings[&role].expert_parallel_size;
        let all = place_workers(checkpoint, &settings[&role], ranks)?;
        workers.extend(all[taken..].chunks(size).take(count).map(|placements| (role, placements.to_vec())));
        taken += count * size;
    }
    Ok(workers)
}

impl Fleet {
    pub(super) fn new(drain_timeout: Duration) -> Self {
        Self { roster: Roster::default(), keepers: JoinSet::new(), started: 0, drain_timeout }
    }

    /// Returns when all have joined, or when one has died before it could.
    pub(super) async fn start(&mut self, recipe: &Recipe, workers: Vec<Placed>) -> Result<()> {
        let mut joins = Vec::new();
        for (role, placements) in workers {
            let seats = Seats { size: placements.len(), first: 0, mesh_bind: recipe.mesh_bind, placements };
            let (entry, (joined, join)) = (Entry { role, order: Order::Serve, draining: false }, oneshot::channel());
            self.started += 1;
            self.roster.send_modify(|roster| _ = roster.insert(self.started, entry));
            let keeper = Keeper { id: self.started, roster: self.roster.clone(), first_join: Some(joined) };
            self.keepers.spawn(keeper.run(Crew::new(&recipe.launch, &seats), self.drain_timeout));
            joins.push(async { join.await? });
        }
        while self.keepers.try_join_next().is_some() {}
        try_join_all(joins).await.map(drop)
    }

    pub(super) fn count(&self, role: Role) -> usize {
        self.serving(role).len()
    }

    /// Oldest first.
    fn serving(&self, role: Role) -> Vec<usize> {
        self.roster.borrow().iter().filter(|(_, entry)| entry.serves(role)).map(|(&id, _)| id).collect()
    }

    /// Returns when new workers have joined, or the newest have drained and exited.
    pub(super) async fn scale(&mut self, recipe: &Recipe, role: Role, count: usize) -> Result<()> {
        let serving = self.serving(role);
        match serving.get(count..) {
            _ if (role, count) == (Role::Decode, 0) => bail!("a mesh needs at least one decode worker"),
            Some(surplus) => {
                self.order(Order::Drain, surplus).await;
                Ok(())
            }
            None => {
                let (Recipe { checkpoint, settings, .. }, more) = (recipe, count - serving.len());
                let workers = block_in_place(|| place(checkpoint, settings, &[(role, more)]))?;
                self.start(recipe, workers).await
            }
        }
    }

    pub(super) async fn stop(self) {
        let all: Vec<usize> = self.roster.borrow().keys().copied().collect();
        self.order(Order::Stop, &all).await;
    }

    /// Returns when those workers have gone.
    async fn order(&self, order: Order, ids: &[usize]) {
        self.roster.send_modify(|roster| {
            roster.iter_mut().filter(|(id, _)| ids.contains(id)).for_each(|(_, entry)| entry.order = order);
        });
        drop(self.roster.subscribe().wait_for(|roster| !ids.iter().any(|id| roster.contains_key(id))).await);
    }
}

/// Looks after one worker.
struct Keeper {
    id: usize,
    roster: Roster,
    /// Until the worker has joined once, its death is an error to report rather than a reason to start it again.
    first_join: Option<oneshot::Sender<Result<()>>>,
}

impl Keeper {
    async fn run(mut self, mut crew: Crew, drain_timeout: Duration) {
        let (roster, id) = (self.roster.clone(), self.id);
        let ordered = async |order| drop(roster.subscribe().wait_for(|roster| roster[&id].order == order).await);
        let mut retire = async |crew: &mut Crew| {
            tokio::select! {
                () = self.keep(crew) => {}
                () = ordered(Order::Drain) => crew.drain(drain_timeout).await,
            }
        };
        tokio::select! {
            () = retire(&mut crew) => {}
            () = ordered(Order::Stop) => {}
        }
        crew.disband().await;
        roster.send_modify(|roster| _ = roster.remove(&id));
    }

    /// Returns when the worker has exited for good.
    async fn keep(&mut self, crew: &mut Crew) {
        let mut delay = Duration::ZERO;
        loop {
            let started = Instant::now();
            let Err(death) = self.follow(crew).await;
            if let Some(report) = self.first_join.take() {
                return drop(report.send(Err(death)));
            }
            if crew.disband().await && !self.is_last_decoder() {
                return;
            }
            self.change(|entry| entry.draining = false);
            if started.elapsed() > RESTART_DELAY_MAX {
                delay = Duration::ZERO;
            }
            tracing::warn!("{death:#}; starting it again in {:.1} s", delay.as_secs_f32());
            sleep(delay).await;
            delay = (2 * delay).clamp(RESTART_DELAY_MIN, RESTART_DELAY_MAX);
        }
    }

    /// Starts the worker, and keeps its entry true until one of its processes exits.
    async fn follow(&mut self, crew: &mut Crew) -> Result<Infallible> {
        let role = self.roster.borrow()[&self.id].role;
        crew.start(role).await?;
        loop {
            let serving = crew.next_report().await?;
            self.change(|entry| (entry.role, entry.draining) = (serving.unwrap_or(entry.role), serving.is_none()));
            self.first_join.take().map(|report| report.send(Ok(())));
        }
    }

    /// A mesh needs one, so that one is started again even after a drain.
    fn is_last_decoder(&self) -> bool {
        let roster = self.roster.borrow();
        let mut others = roster.iter().filter(|(id, _)| **id != self.id);
        roster[&self.id].role == Role::Decode && !others.any(|(_, entry)| entry.serves(Role::Decode))
    }

    fn change(&self, change: impl FnOnce(&mut Entry)) {
        self.roster.send_modify(|roster| _ = roster.entry(self.id).and_modify(change));
    }
}
