//! What a GPU does with the other ranks' cards, by NCCL. It has a communicator for each team that it is in.

mod nccl;

use std::{
    sync::{Arc, Weak, mpsc},
    thread,
    time::Duration,
};

pub(super) use self::nccl::{Communicator, Parcel};
use super::{
    batch::Batch,
    compile::Source,
    core::Core,
    driver::{Address, Buffer, Kernel, Kernels, Stream},
    product::Product,
    sample::logit_rows,
    setup::Setup,
    tensor::{Plain, Rows, padded},
};
use crate::{Peers, Rank, Result, Team};

/// An allowance for what NCCL puts on a card: its code, and each communicator's buffers.
const NCCL_BYTES: usize = 512 << 20;
/// NCCL may never finish closing if a rank on its host has died, and that must not keep this process alive.
const CLOSING_TIME_MAX: Duration = Duration::from_secs(5);
/// How often NCCL is asked whether a link has broken.
const LINK_POLL: Duration = Duration::from_millis(100);
/// NCCL picks its algorithm by a collective's size, and connects each at its first use. That should neither fail in a
/// request nor fall into a recording, so it is tried with this many bytes in all.
const WARM_UP_BYTES: [usize; 3] = [16 << 10, 1 << 20, 32 << 20];
/// The tokens that a block of `join_logits` takes.
const JOINED_TOKENS: usize = 1024;

/// Until it has joined a group it has no communicators, and every collective is left out.
pub(super) struct Collectives {
    rank: Rank,
    peers: Option<Arc<dyn Peers>>,
    /// Which of the next three it needs.
    needs: [bool; 3],
    tensor: Option<Arc<Communicator>>,
    pipeline: Option<Arc<Communicator>>,
    pub(super) experts: Option<Arc<Communicator>>,
    /// For tensor ranks: each one's logits, and what joins them.
    logits: Option<(Buffer, Kernel)>,
    /// What the pass that is being queued sends to other ranks' experts, and back.
    pub(super) expert_bytes: usize,
}

fn needs(Setup { spec, .. }: &Setup) -> [bool; 3] {
    let sizes = spec.rank.sizes;
    [sizes.tensor > 1, sizes.pipeline > 1, sizes.replicas() > 1 || spec.spare_experts > 0]
}

fn logit_bytes(setup: &Setup) -> usize {
    let rank = setup.spec.rank;
    4 * logit_rows(setup) * rank.sizes.tensor * rank.vocabulary_share(setup.spec.vocab)
}

impl Collectives {
    pub(super) fn source(setup: &Setup) -> Option<Source> {
        needs(setup)[0].then(|| Source::new("logits.cu", include_str!("logits.cu")))
    }

    pub(super) fn scratch(setup: &Setup) -> Vec<usize> {
        let needs = needs(setup);
        match needs.into_iter().filter(|&needed| needed).count() {
            0 => Vec::new(),
            teams => vec![(1 + teams) * NCCL_BYTES, usize::from(needs[0]) * logit_bytes(setup)],
        }
    }

    pub(super) fn new(setup: &Setup, stream: &Stream, kernels: &Kernels) -> Result<Self> {
        let (needs, mut logits) = (needs(setup), None);
        if needs[0] {
            logits = Some((stream.zeroed("logits", logit_bytes(setup))?, kernels.get("join_logits")?));
        }
        let (peers, tensor, pipeline, experts) = Default::default();
        Ok(Self { rank: setup.spec.rank, peers, needs, tensor, pipeline, experts, logits, expert_bytes: 0 })
    }

    pub(super) fn join(&mut self, stream: &Stream, peers: Arc<dyn Peers>) -> Result<()> {
        let teams = [self.rank.tensor_team(), self.rank.pipeline_team(), self.rank.expert_team()];
        let slots = [&mut self.tensor, &mut self.pipeline, &mut self.experts];
        for (((slot, team), passes_rows), needed) in
            slots.into_iter().zip(teams).zip([false, true, true]).zip(self.needs)
        {
            if needed {
                let communicator = slot.insert(Arc::new(Communicator::connect(&stream.context, &*peers, &team)?));
                watch(Arc::downgrade(communicator), &peers);
                warm_up(stream, communicator, &team, passes_rows)?;
                peers.check()?;
            }
        }
        self.peers = Some(peers);
        Ok(())
    }

    pub(super) fn count_expert_bytes(&mut self) {
        let bytes = std::mem::take(&mut self.expert_bytes);
        self.peers.iter().for_each(|peers| peers.count_expert_bytes(bytes));
    }

    /// Whether the group has failed, after which nothing that came by NCCL can be trusted.
    pub(super) fn check(&self) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), |peers| peers.check())
    }

    /// This rank's equal share of the rows, and its values.
    fn own_share(&self, batch: &Batch, x: Rows) -> (Address, usize) {
        let each = batch.rows.div_ceil(self.rank.sizes.tensor);
        (x.at(self.rank.tensor_rank() * each, 0).address, each * x.stride)
    }

    pub(super) fn reduce_scatter(&self, stream: &Stream, batch: &Batch, x: Rows) -> Result<()> {
        let Some(tensor) = &self.tensor else { return Ok(()) };
        if batch.own_rows.is_none() {
            return tensor.all_reduce(stream, x.address, batch.rows * x.stride);
        }
        let (own, count) = self.own_share(batch, x);
        tensor.reduce_scatter(stream, x.address, own, count)
    }

    pub(super) fn all_gather(&self, stream: &Stream, batch: &Batch, x: Rows) -> Result<()> {
        let Some(tensor) = self.tensor.as_ref().filter(|_| batch.own_rows.is_some()) else { return Ok(()) };
        let (own, count) = self.own_share(batch, x);
        tensor.all_gather(stream, own, x.address, 2 * count)
    }

    /// Queues the copying of the first tensor rank's `count` tokens over the others'.
    pub(super) fn share_tokens(&self, stream: &Stream, tokens: Address, count: usize) -> Result<()> {
        let Some(tensor) = self.tensor.as_ref().filter(|_| count > 0) else { return Ok(()) };
        tensor.broadcast(stream, tokens, 4 * count)
    }

    pub(super) fn send_to_next_stage(&self, stream: &Stream, batch: &Batch, x: Rows) -> Result<()> {
        let Some(pipeline) = &self.pipeline else { return Ok(()) };
        let rows = Parcel { place: self.rank.stage() + 1, address: x.address, bytes: 2 * batch.rows * x.stride };
        pipeline.exchange(stream, &[rows], &[])
    }

    pub(super) fn receive_from_last_stage(&self, stream: &Stream, batch: &Batch, x: Rows) -> Result<()> {
        let Some(pipeline) = &self.pipeline else { return Ok(()) };
        let rows = Parcel { place: self.rank.stage() - 1, address: x.address, bytes: 2 * batch.rows * x.stride };
        pipeline.exchange(stream, &[], &[rows])
    }
}

impl Core {
    /// Writes the logits of the whole vocabulary for `rows` of `x`, with this rank's part of the head.
    pub(super) fn logits(&mut self, rows: usize, x: Rows, head: &Plain, out: Address) -> Result<()> {
        let Some((parts, join)) = self.ranks.logits.clone().filter(|_| rows > 0) else {
            return self.multiply(&Product::logits(rows, x, head, out));
        };
        let (rank, vocab) = (self.ranks.rank, self.setup.spec.vocab);
        let share = rank.vocabulary_share(vocab);
        let own = parts.address + (4 * rank.tensor_rank() * rows * share) as u64;
        let mut product = Product::logits(rows, x, head, own);
        product.shape.out.row = share;
        self.multiply(&product)?;
        if let Some(tensor) = &self.ranks.tensor {
            tensor.all_gather(&self.stream, own, parts.address, 4 * rows * share)?;
        }
        let grid = [rows, padded(vocab).div_ceil(JOINED_TOKENS), 1];
        self.stream.launch(&join, grid, &[&parts.address, &share, &out, &padded(vocab)])
    }
}

/// Fails the group when one of the communicator's links breaks, and aborts it when the group fails.
fn watch(communicator: Weak<Communicator>, peers: &Arc<dyn Peers>) {
    let aborted = communicator.clone();
    peers.on_failure(Box::new(move || aborted.upgrade().iter().for_each(|live| live.abort())));
    let peers = Arc::downgrade(peers);
    thread::spawn(move || {
        while let Some(links) = communicator.upgrade().map(|live| live.check_links()) {
            if let (Err(error), Some(peers)) = (links, peers.upgrade()) {
                return peers.fail(&error.to_string());
            }
            thread::sleep(LINK_POLL);
        }
    });
}

fn warm_up(stream: &Stream, communicator: &Communicator, team: &Team, passes_rows: bool) -> Result<()> {
    let memory = stream.zeroed("connecting the ranks", 2 * WARM_UP_BYTES[2])?;
    let (all, members) = (memory.address, team.ranks.len());
    for total in WARM_UP_BYTES {
        let bytes = total / members / 16 * 16;
        let parcel = |base: Address| move |place| Parcel { place, address: base + (place * bytes) as u64, bytes };
        let own = parcel(all)(team.place).address;
        communicator.all_gather(stream, own, all, bytes)?;
        communicator.reduce_scatter(stream, all, own, bytes / 2)?;
        if passes_rows {
            let [sent, received] = [all, all + total as u64].map(|base| Vec::from_iter((0..members).map(parcel(base))));
            communicator.exchange(stream, &sent, &received)?;
        } else {
            communicator.all_reduce(stream, all, total / 2)?;
            communicator.broadcast(stream, all, bytes)?;
        }
    }
    stream.finish()
}

impl Drop for Collectives {
    fn drop(&mut self) {
        // All at once, since the ranks close theirs in no set order and each may wait for its peers.
        let (closed, closing) = mpsc::channel::<()>();
        for communicator in [&self.tensor, &self.pipeline, &self.experts].into_iter().flatten() {
            let (communicator, closed) = (Arc::clone(communicator), closed.clone());
            thread::spawn(move || {
                communicator.abort();
                drop(closed);
            });
        }
        drop(closed);
        if closing.recv_timeout(CLOSING_TIME_MAX) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("NCCL did not close within {CLOSING_TIME_MAX:?}");
        }
    }
}
