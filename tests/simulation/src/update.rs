//! An update under load, with a stand-in for `baton update`.

use baton_pages::ModelId;
use baton_protocol::{ModelSource, Pause, Peer, Role, WeightUpdate, update_turn};

use super::env::{Bug, Dice, Env, Tick};
use super::faults::Fault;
use super::worker::Worker;
use super::world::World;

/// As in a real worker, it is longer than a round trip.
const QUIET: Tick = 12;
/// Requests arrive until then, which is about when the update ends.
const LOAD_ENDS: Tick = 300;
/// By then every router has heard of the last worker.
const SETTLING: Tick = 40;

pub(super) struct Rollout {
    update: WeightUpdate,
    /// Once one worker has the new weights, the directory gives them to each that starts.
    has_begun: bool,
    turn: Option<(usize, Peer, Phase)>,
}

enum Phase {
    /// It takes no new request, and has had none since this tick.
    Retiring(Tick),
    Draining,
    /// Until this tick.
    Loading(Tick),
}

impl Rollout {
    pub(super) fn new(dice: &mut Dice, [old, new]: &[ModelId; 2]) -> Self {
        let (at_us, source) = (dice.within(20..=80) as u64, ModelSource { model: "new".into(), revision: None });
        let update = WeightUpdate { at_us, source, weights: new.weights, files: None, replaces: vec![old.weights] };
        Self { update, has_begun: false, turn: None }
    }

    pub(super) fn in_force(&self) -> Option<&WeightUpdate> {
        self.has_begun.then_some(&self.update)
    }
}

/// In half of the runs workers are killed meanwhile. In the others no request may fail.
pub(super) fn update_under_load(env: Env) -> Env {
    let mut world = World::calm(env, true);
    if world.env.dice.one_in(2) {
        (world.storm.kinds, world.storm.ends) = (vec![Fault::Kill], LOAD_ENDS);
    }
    for _ in 0..world.env.dice.within(5..=20) {
        let arrives = world.env.dice.within(16..=LOAD_ENDS);
        world.add_client(arrives);
    }
    let is_new = |worker: &Worker| worker.member.provenance.update.is_some();
    world.run_until("the update", |world| world.slots.iter().all(|slot| slot.worker.as_ref().is_some_and(is_new)));
    let (arrives, weights) = (world.env.tick + SETTLING, world.models[1].weights);
    world.add_client(arrives).accept_only(weights);
    world.run()
}

impl World {
    pub(super) fn tick_rollout(&mut self) {
        let tick = self.env.tick;
        let Some(rollout) = self.rollout.as_mut().filter(|it| tick as u64 >= it.update.at_us) else { return };
        let turn = match rollout.turn.take() {
            Some((host, peer, phase)) => self.advance(host, peer, phase).map(|phase| (host, peer, phase)),
            None => self.next_turn(),
        };
        self.rollout.as_mut().unwrap().turn = turn;
    }

    fn next_turn(&mut self) -> Option<(usize, Peer, Phase)> {
        let is_old =
            |host: &usize| self.slots[*host].worker.as_ref().is_some_and(|it| it.member.provenance.update.is_none());
        let of_role =
            |role| (0..self.slots.len()).filter(|&host| self.slots[host].settings.role == role).collect::<Vec<_>>();
        let left = |role| of_role(role).into_iter().filter(is_old).count();
        let turn = |&host: &usize| {
            let role = self.slots[host].settings.role;
            update_turn(role, left(role), of_role(role).len())
        };
        let host = (0..self.slots.len()).filter(is_old).min_by_key(turn)?;
        let is_last = self.slots[host].settings.role == Role::Decode && left(Role::Decode) == 1;

        let worker = self.slots[host].worker.as_mut()?;
        worker.pause = Some(Pause::Update);
        if is_last && self.env.planted != Some(Bug::NoRetirement) {
            self.env.note("retirement", &worker.member.id);
            return Some((host, worker.member.peer, Phase::Retiring(self.env.tick)));
        }
        self.env.note(if worker.is_busy() { "busy worker updated" } else { "idle worker updated" }, &worker.member.id);
        worker.drain(&self.env);
        Some((host, worker.member.peer, Phase::Draining))
    }

    /// `None` once the worker has the new weights, or has died.
    fn advance(&mut self, host: usize, peer: Peer, phase: Phase) -> Option<Phase> {
        let tick = self.env.tick;
        let Some(worker) = self.slots[host].worker.as_mut().filter(|worker| worker.member.peer == peer) else {
            self.env.note("kill in a worker's turn", host);
            return None;
        };
        Some(match phase {
            Phase::Retiring(_) if !worker.is_idle() => Phase::Retiring(tick),
            Phase::Retiring(since)
                if tick >= since + QUIET && !self.routers.iter().any(|it| it.needs_weights_of(peer)) =>
            {
                worker.drain(&self.env);
                Phase::Draining
            }
            Phase::Draining if worker.has_drained() => Phase::Loading(tick + self.env.dice.within(1..=40)),
            Phase::Loading(until) if tick >= until => {
                self.rollout.as_mut()?.has_begun = true;
                self.load_weights(host, peer);
                return None;
            }
            phase => phase,
        })
    }
}
