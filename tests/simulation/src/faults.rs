//! What goes wrong. Each run has only some kinds of fault, so that the gentle ones are not always drowned out.

use super::env::{Dice, Tick};
use super::network::{Health, PEER_TIMEOUT};
use super::worker::Worker;
use super::world::World;

/// By now the links are up.
const STORM_STARTS: Tick = 16;

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Kill,
    KillRank,
    Freeze,
    Partition,
    Drain,
    DamageFills,
    HarmStore,
    CrashRouter,
    DirectoryOutage,
}

pub(super) struct Storm {
    pub(super) kinds: Vec<Fault>,
    /// The mean time between faults.
    interval: Tick,
    pub(super) ends: Tick,
}

impl Storm {
    pub(super) fn new(dice: &mut Dice) -> Self {
        use Fault::*;
        // Drains have the most states to be caught in, and a router's crash leaves the least to check.
        let odds = [(Kill, 3), (KillRank, 3), (Freeze, 3), (Partition, 3), (Drain, 2), (Drain, 2), (DamageFills, 3)];
        let odds = odds.into_iter().chain([(HarmStore, 2), (CrashRouter, 8), (DirectoryOutage, 4)]);
        let kinds = odds.filter(|&(_, one_in)| dice.one_in(one_in)).map(|(fault, _)| fault).collect();
        Self { kinds, interval: dice.pick(&[6, 15, 30]), ends: dice.within(60..=140) }
    }
}

impl World {
    pub(super) fn maybe_inject_fault(&mut self) {
        let Self { env, storm, .. } = self;
        if !(STORM_STARTS..storm.ends).contains(&env.tick) || storm.kinds.is_empty() || !env.dice.one_in(storm.interval)
        {
            return;
        }
        // About half last longer than a peer timeout.
        let until = env.tick + env.dice.within(1..=2 * PEER_TIMEOUT);
        // Of two hosts the busier one is struck, since a fault on an idle one tests little.
        let hosts = [(); 2].map(|()| env.dice.below(self.slots.len()));
        let is_busy = |host: usize| self.slots[host].worker.as_ref().is_some_and(Worker::is_busy);
        let host = if is_busy(hosts[0]) { hosts[0] } else { hosts[1] };
        let running = self.slots[host].worker.as_mut().filter(|_| env.network.hosts[host].health == Health::Up);
        match (env.dice.pick(&storm.kinds), running) {
            (Fault::Kill | Fault::KillRank | Fault::Freeze | Fault::Drain, None) => {}
            (Fault::Kill, Some(worker)) => {
                env.note("kill", &worker.member.id);
                self.set_health(host, Health::Dead, until);
            }
            (Fault::KillRank, Some(worker)) => worker.kill_a_rank(env),
            (Fault::Freeze, Some(worker)) => {
                env.note("freeze", format_args!("{} until {until}", worker.member.id));
                self.set_health(host, Health::Frozen, until);
            }
            (Fault::Drain, Some(worker)) => {
                env.note("drain", &worker.member.id);
                worker.drain(env);
            }
            (Fault::Partition, _) => {
                let hosts = env.network.hosts.len();
                let pair = [host, (host + env.dice.within(1..=hosts - 1)) % hosts];
                env.note("partition", format_args!("{pair:?} until {until}"));
                env.network.cuts.push((pair, until));
            }
            (Fault::DamageFills, _) => env.fills_damaged_until = until,
            (Fault::HarmStore, _) => env.disk.harm(&mut env.dice),
            (Fault::CrashRouter, _) => {
                let router = env.dice.below(self.routers.len());
                env.note("router crash", router);
                self.routers[router] = self.start_router(router);
            }
            (Fault::DirectoryOutage, _) => {
                env.note("directory outage", format_args!("until {until}"));
                self.directory_wrong_until = until;
            }
        }
    }
}
