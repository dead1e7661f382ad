//! The other ranks of a group, as a device sees them.

use crate::{Result, Team};

/// Links between the ranks' hosts. One rank's messages to another keep their order.
pub trait Peers: Send + Sync {
    /// It never waits.
    fn send(&self, to: usize, bytes: Vec<u8>);

    fn receive(&self, from: usize) -> Result<Vec<u8>>;

    /// Whether the group has failed. It waits for nobody.
    fn check(&self) -> Result<()>;

    fn fail(&self, cause: &str);

    /// Has `abort` called, on a thread that it may block, when the group fails.
    fn on_failure(&self, abort: Box<dyn FnOnce() + Send>);

    /// Counts bytes that have gone to other ranks' experts, or back from ours.
    fn count_expert_bytes(&self, bytes: usize);
}

impl Team {
    /// Sends each other member its part, by its place, and returns our own.
    pub(crate) fn post(&self, peers: &dyn Peers, mut part: impl FnMut(usize) -> Vec<u8>) -> Vec<u8> {
        for (place, &rank) in self.ranks.iter().enumerate().filter(|&(place, _)| place != self.place) {
            peers.send(rank, part(place));
        }
        part(self.place)
    }

    /// What each member has posted for us.
    pub(crate) fn collect(&self, peers: &dyn Peers, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let mut parts = self.others().into_iter().map(|rank| peers.receive(rank)).collect::<Result<Vec<_>>>()?;
        parts.insert(self.place, own);
        Ok(parts)
    }

    /// Every member's `bytes`.
    pub fn all_gather(&self, peers: &dyn Peers, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.collect(peers, self.post(peers, |_| bytes.to_vec()))
    }

    /// The first member's `bytes`.
    pub(crate) fn broadcast(&self, peers: &dyn Peers, bytes: &[u8]) -> Result<Vec<u8>> {
        if self.place == 0 { Ok(self.post(peers, |_| bytes.to_vec())) } else { peers.receive(self.ranks[0]) }
    }
}

/// The size of one replica's step.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaStep {
    pub rows: usize,
    pub has_chunks: bool,
}
