//! The workers of `baton up`: starting them, starting them again, and retiring them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use baton_checkpoint::Checkpoint;
use baton_engine::{Placement, Settings, place_workers};
use baton_mesh::Role;
use futures_util::future::try_join_all;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use super::JOINED_LINE;
use super::child::{Child, Launch};

/// A worker is started again at once, but the delay doubles between these while it keeps dying young.
const RESTART_DELAY_MIN: Duration = Duration::from_millis(250);
const RESTART_DELAY_MAX: Duration = Duration::from_secs(30);

/// Each worker has an entry for as long as it has a process, or is about to have one again.
type Roster = watch::Sender<BTreeMap<usize, Entry>>;

#[derive(Clone, Copy)]
struct Entry {
    role: Role,
    order: Order,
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
    pub settings: Settings,
}

impl Fleet {
    pub(super) fn new(drain_timeout: Duration) -> Self {
        Self { roster: Roster::default(), keepers: JoinSet::new(), started: 0, drain_timeout }
    }

    /// Returns when all have joined, or when one has died before it could.
    pub(super) async fn start(
        &mut self,
        launch: &Launch,
        workers: impl Iterator<Item = (Role, Placement)>,
    ) -> Result<()> {
        let mut joins = Vec::new();
        for (role, Placement { device, threads, gpu_memory_utilization }) in workers {
            let launch = launch.with([
                ("device", device.to_string()),
                ("threads", threads.to_string()),
                ("gpu-memory-utilization", gpu_memory_utilization.to_string()),
            ]);
            let (child, (joined, join)) = (launch.spawn(&role.to_string())?, oneshot::channel());
            self.started += 1;
            self.roster.send_modify(|roster| _ = roster.insert(self.started, Entry { role, order: Order::Serve }));
            let keeper = Keeper { id: self.started, roster: self.roster.clone(), launch, first_join: Some(joined) };
            self.keepers.spawn(keeper.run(child, self.drain_timeout));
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
        let roster = self.roster.borrow();
        roster
            .iter()
            .filter(|(_, entry)| (entry.role, entry.order) == (role, Order::Serve))
            .map(|(&id, _)| id)
            .collect()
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
                let more = count - serving.len();
                let placements = block_in_place(|| place_workers(&recipe.checkpoint, &recipe.settings, more))?;
                self.start(&recipe.launch, placements.into_iter().map(|placement| (role, placement))).await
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
    launch: Launch,
    /// Until the worker has joined once, its death is an error to report rather than a reason to start it again.
    first_join: Option<oneshot::Sender<Result<()>>>,
}

impl Keeper {
    async fn run(mut self, mut child: Child, drain_timeout: Duration) {
        let (roster, id) = (self.roster.clone(), self.id);
        let ordered = async |order| drop(roster.subscribe().wait_for(|roster| roster[&id].order == order).await);
        let mut retire = async |child: &mut Child| {
            tokio::select! {
                () = self.keep(child) => {}
                () = ordered(Order::Drain) => child.drain(drain_timeout).await,
            }
        };
        tokio::select! {
            () = retire(&mut child) => {}
            () = ordered(Order::Stop) => {}
        }
        child.stop().await;
        roster.send_modify(|roster| _ = roster.remove(&id));
    }

    /// Returns when the worker has exited for good.
    async fn keep(&mut self, child: &mut Child) {
        let mut delay = Duration::ZERO;
        loop {
            let started = Instant::now();
            let death = loop {
                match child.reported(JOINED_LINE).await {
                    Ok(role) => {
                        self.joined(if role == Role::Prefill.to_string() { Role::Prefill } else { Role::Decode })
                    }
                    Err(death) => break death,
                }
            };
            if let Some(report) = self.first_join.take() {
                return drop(report.send(Err(death)));
            }
            if child.exited_cleanly() && !self.is_last_decoder() {
                return;
            }
            if started.elapsed() > RESTART_DELAY_MAX {
                delay = Duration::ZERO;
            }
            tracing::warn!("{death}; starting it again in {:.1} s", delay.as_secs_f32());
            sleep(delay).await;
            delay = (2 * delay).clamp(RESTART_DELAY_MIN, RESTART_DELAY_MAX);
            let role = self.roster.borrow()[&self.id].role;
            match self.launch.spawn(&role.to_string()) {
                Ok(again) => *child = again,
                Err(error) => tracing::warn!("{error:#}"),
            }
        }
    }

    /// A mesh needs one, so that one is started again even after a drain.
    fn is_last_decoder(&self) -> bool {
        let roster = self.roster.borrow();
        let decoders = roster.iter().filter(|(_, entry)| (entry.role, entry.order) == (Role::Decode, Order::Serve));
        decoders.map(|(&id, _)| id).eq([self.id])
    }

    fn joined(&mut self, role: Role) {
        self.roster.send_modify(|roster| _ = roster.entry(self.id).and_modify(|entry| entry.role = role));
        self.first_join.take().map(|report| report.send(Ok(())));
    }
}
