//! A store that fails now and then, and a stand-in for the task that loads a prefix.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use baton_cache::{PendingPages, Tiers, first_stored};
use baton_protocol::{Fill, Tier};
use baton_scheduler::{Context, PrefixLoad, Supply};
use baton_store::{Backend, Entry};

use super::env::{Dice, Env};
use super::fill::Receiver;

/// Shared by every worker, whatever its fingerprint, and kept across restarts.
#[derive(Clone, Default)]
pub(super) struct Disk(Arc<Mutex<Files>>);

#[derive(Default)]
struct Files {
    by_name: BTreeMap<String, Vec<u8>>,
    is_away: bool,
}

impl Disk {
    /// Flips a bit of a file, cuts it short, deletes it, gives it another's content, or takes the disk away or back.
    pub(super) fn harm(&self, dice: &mut Dice) {
        let Files { by_name, is_away } = &mut *self.0.lock().unwrap();
        let names = Vec::from_iter(by_name.keys().cloned());
        *is_away = !*is_away && dice.one_in(4);
        for name in &names {
            let Some(other) = by_name.get(&names[dice.below(names.len())]).cloned() else { continue };
            let file = by_name.get_mut(name).unwrap();
            let at = dice.below(file.len() + 1);
            match dice.below(12) {
                0 => drop(file.get_mut(at).map(|byte| *byte ^= 1)),
                1 => file.truncate(at),
                2 => *file = other,
                3 => drop(by_name.remove(name)),
                _ => {}
            }
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> T) -> io::Result<T> {
        let files = &mut *self.0.lock().unwrap();
        if files.is_away { Err(io::ErrorKind::TimedOut.into()) } else { Ok(work(&mut files.by_name)) }
    }
}

impl Backend for Disk {
    fn has(&self, name: &str) -> io::Result<bool> {
        self.with(|files| files.contains_key(name))
    }

    fn read(&self, name: &str, limit: usize) -> io::Result<Option<Vec<u8>>> {
        self.with(|files| files.get(name).map(|file| file[..limit.min(file.len())].to_vec()))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.with(|files| drop(files.insert(name.into(), bytes.into())))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.with(|files| drop(files.remove(name)))
    }

    fn list(&self) -> io::Result<Vec<Entry>> {
        let entry = |(name, file): (&String, &Vec<u8>)| Entry {
            name: name.clone(),
            bytes: file.len() as u64,
            used: UNIX_EPOCH,
        };
        self.with(|files| files.iter().map(entry).collect())
    }
}

/// Answers a peer's fill that is `cached_only`.
pub(super) fn lend(env: &mut Env, context: &Context, fill: &Fill) -> Vec<Supply> {
    // The pool has saved these pages and lost them since the router last heard, which leaves the host tier or nothing.
    let ticks_in_four = if context.tiers.host().is_some() { 3 } else { 1 };
    if env.tick % 4 < ticks_in_four {
        let chain = fill.namespace.chain(&context.fingerprint, &fill.tokens_and_next(), &fill.media);
        context.tiers.save_to_host(chain.keys());
        if let Some((snapshots, last)) = context.tiers.snapshots().zip(chain.keys().last()) {
            snapshots.save_to_host(&[last.snapshot()]);
        }
        context.pages.clear();
    }
    let host_hits = || context.tiers.statuses().iter().find(|status| status.tier == Tier::Host).map(|host| host.hits);
    let (before, supplies) = (host_hits(), context.lend(fill));
    if host_hits() > before {
        env.note("lent from the host tier", "");
    }
    supplies
}

pub(super) struct Fetch {
    prefix: PrefixLoad,
    pull: Option<Receiver>,
}

impl Fetch {
    pub(super) fn new(env: &mut Env, context: &Context, mut prefix: PrefixLoad) -> Self {
        let (had, usable) = (prefix.pending.have(), prefix.pending.usable());
        context.tiers.load_from_host(&mut prefix.pending);
        if prefix.pending.have() > had {
            env.note("hit in the host tier", prefix.pending.have() - had);
        }
        if context.tiers.snapshots().is_some() && prefix.pending.usable() > usable {
            env.note("snapshot from the host tier", prefix.pending.usable());
        }
        prefix.pages_per_pull = env.dice.pick(&[1, 1, 128]);
        let pull = prefix.ask_holder(|| !env.dice.one_in(8)).map(|pull| Receiver::new(env, context.here, pull));
        Self { prefix, pull }
    }

    /// Says whether it is over. The store gives a page a tick, until it has no more or the time is up.
    pub(super) fn tick(
        &mut self,
        env: &mut Env,
        Context { tiers, here, .. }: &Context,
        device: &dyn baton_pages::Pool,
    ) -> bool {
        if let Some(pull) = &mut self.pull {
            let Some(outcome) = pull.tick(env, device) else { return false };
            let (usable, pages) = (self.prefix.pending.usable(), self.prefix.holder_answered(outcome));
            if tiers.snapshots().is_some() && self.prefix.pending.usable() > usable {
                env.note("snapshot from a peer", self.prefix.pending.usable());
            }
            env.note(if pages > 0 { "hit at a peer" } else { "miss at a peer" }, pages);
            self.pull = self.prefix.ask_holder(|| true).map(|pull| Receiver::new(env, *here, pull));
            if self.pull.is_some() {
                env.note("another part from a peer", "");
                return false;
            }
        }
        let (is_worth_it, pending) = (self.prefix.is_worth_asking_store(), &mut self.prefix.pending);
        let next = pending.lacking().get(..1).filter(|_| is_worth_it && !env.dice.one_in(8));
        let Some((store, next)) = tiers.store().zip(next) else {
            load_stored_snapshot(env, tiers, pending);
            return true;
        };
        let errors = store.errors();
        let loaded = store.get(next).pop().is_some_and(|image| tiers.load(Tier::Storage, &image, pending));
        if loaded || store.errors() > errors {
            env.note(if loaded { "hit in the store" } else { "store fault taken for a miss" }, "");
        }
        if !loaded {
            load_stored_snapshot(env, tiers, pending);
        }
        !loaded
    }

    pub(super) fn finish(self) -> PendingPages {
        self.prefix.pending
    }
}

fn load_stored_snapshot(env: &mut Env, tiers: &Tiers, pending: &mut PendingPages) {
    let Some(store) = tiers.snapshots().and_then(|snapshots| snapshots.store()) else { return };
    let wanted = pending.wanted_snapshots();
    if let Some((index, image)) = first_stored(store, &Vec::from_iter(wanted.iter().map(|&(_, key)| key)))
        && tiers.load_stored_snapshot(wanted[index], image.as_ref(), pending)
    {
        env.note("snapshot from the store", wanted[index].0);
    }
}
