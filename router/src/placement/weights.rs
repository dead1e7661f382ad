//! Which weights are the mesh's. A router cannot hash them itself, so it goes by what decode workers say of theirs.
//!
//! The mesh's weights are those of the worker that ranks first: real weights before dummy ones, then those of the latest
//! `baton update`, then those from the router's own model folder, then the longest running. That needs no agreement
//! between routers, and a restart of one changes nothing. Other weights get work in only three cases, which are all an
//! operator's doing:
//!
//! - They carry a `--weight-version` of their own. They are then served beside the mesh's.
//! - The latest update replaces them, and has yet to reach a worker that was running when it began.
//! - Every decode worker with the mesh's weights has been drained. After a crash, a worker that was turned away stays so.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use baton_pages::Digest;
use baton_protocol::{BootId, Member};

#[derive(Default)]
pub(super) struct ServedWeights {
    /// As in [`baton_protocol::Provenance`], for the router's `--model`.
    pub(super) folder: Option<Digest>,
    /// The mesh's weights, and the earliest start of any worker that has had them.
    current: Option<(Digest, u64)>,
    /// Those, and the ones that are being rolled out or in.
    served: BTreeSet<Digest>,
    /// Workers that have been turned away, and may not take over.
    rejected: BTreeSet<BootId>,
}

impl ServedWeights {
    /// Until a decode worker has joined, no weights are wrong.
    pub(super) fn serves(&self, worker: &Member) -> bool {
        self.current.is_none() || self.served.contains(&weights(worker))
    }

    /// Takes all decode workers, whether or not their links are up, apart into those that stay and those that drain.
    pub(super) fn update(&mut self, staying: &[&Member], draining: &[&Member]) {
        let is_current = |worker: &&Member| self.current.is_some_and(|(current, _)| current == weights(worker));
        let is_kept = staying.iter().any(is_current);
        let is_handed_over = !is_kept && draining.iter().any(is_current);
        let may_lead = |worker: &&Member| {
            let is_heir = is_handed_over && !worker.provenance.dummy;
            is_heir || worker.provenance.update.is_some() || !self.rejected.contains(&worker.peer.boot)
        };
        let leader = staying.iter().copied().filter(may_lead).min_by_key(|worker| self.rank(worker));
        if let Some(first) = leader {
            self.current = Some((weights(first), self.since_us(first)));
        }

        // A version names one set of weights: the mesh's if any worker has them under it, or else its first worker's.
        let mut versions: BTreeMap<&str, &Member> = BTreeMap::new();
        let rank =
            |worker: &Member| (self.current.map(|current| current.0) != Some(weights(worker)), self.rank(worker));
        for &worker in staying {
            if let Some(version) = &worker.provenance.version {
                let first = versions.entry(version).or_insert(worker);
                if rank(worker) < rank(first) {
                    *first = worker;
                }
            }
        }
        self.served = versions.into_values().map(weights).chain(self.current.map(|current| current.0)).collect();
        if let Some(update) = leader.and_then(|leader| leader.provenance.update.as_ref()) {
            let predates = |worker: &&Member| worker.provenance.started_us < update.at_us;
            self.served.extend(
                staying.iter().copied().filter(predates).map(weights).filter(|it| update.replaces.contains(it)),
            );
        }
        self.rejected = staying.iter().filter(|worker| !self.serves(worker)).map(|worker| worker.peer.boot).collect();
    }

    fn rank(&self, worker: &Member) -> (bool, Reverse<Option<u64>>, bool, u64, BootId) {
        let is_ours = self.folder.is_some() && worker.provenance.folder == self.folder;
        (
            worker.provenance.dummy,
            Reverse(worker.provenance.updated_us()),
            !is_ours,
            self.since_us(worker),
            worker.peer.boot,
        )
    }

    /// A worker that restarts with the mesh's weights does not become younger than a stray.
    fn since_us(&self, worker: &Member) -> u64 {
        match self.current {
            Some((current, since_us)) if current == weights(worker) => since_us.min(worker.provenance.started_us),
            _ => worker.provenance.started_us,
        }
    }
}

fn weights(worker: &Member) -> Digest {
    worker.fingerprint.model.weights
}
