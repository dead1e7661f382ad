//! Experts that are spread over cards, with rows that travel by NCCL.
//!
//! A collective takes equally many rows from every rank, so each rank's are padded to the longest step's. A table of
//! `Row`s marks the padding, which then chooses no expert.

mod nccl;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use self::nccl::Communicator;
use super::{
    batch::Batch,
    core::Core,
    driver::{Buffer, Pinned, Stream},
    experts::{Experts, MoeKernel, RoutedRows},
    setup::Setup,
    tables::PADDING,
    tensor::{Rows, Tensor},
};
use crate::{Error, Peers, RankStep, Result};

/// An allowance for the buffers and code that NCCL puts on a card.
const NCCL_BYTES: usize = 1 << 30;
/// NCCL may never finish closing if a rank on its host has died, and that must not keep this process alive.
const CLOSING_TIME_MAX: Duration = Duration::from_secs(5);
const ROW_BYTES: usize = size_of_val(&PADDING);

pub(super) struct Group {
    communicator: Arc<Communicator>,
    ranks: usize,
    /// The rows that each rank gives in this pass, padding included.
    share: usize,
    host_tables: Vec<Pinned>,
    table: Buffer,
    /// The ranks' own tables of rows, for experts that are chosen by token.
    tokens: Buffer,
    gathered: Buffer,
}

impl Group {
    pub(super) fn scratch(setup: &Setup, ranks: usize) -> [usize; 4] {
        let rows = ranks * setup.limits.rows;
        let hidden = setup.spec.experts.iter().map(|moe| moe.hidden).max().unwrap_or(0);
        [ROW_BYTES * rows, ROW_BYTES * rows, 2 * rows * hidden, NCCL_BYTES]
    }

    pub(super) fn join(Core { setup, stream, .. }: &Core, peers: &dyn Peers) -> Result<Self> {
        let [table, tokens, gathered, _] = Self::scratch(setup, peers.size());
        let group = Self {
            ranks: peers.size(),
            share: 0,
            host_tables: (0..crate::MAX_PASSES)
                .map(|_| Pinned::new(&stream.context, "the ranks' rows", table / 4))
                .collect::<Result<_>>()?,
            table: stream.zeroed("the ranks' rows", table)?,
            tokens: stream.zeroed("the ranks' rows", tokens)?,
            gathered: stream.zeroed("the ranks' rows", gathered)?,
            communicator: Arc::new(Communicator::connect(&stream.context, peers)?),
        };
        let communicator = Arc::downgrade(&group.communicator);
        peers.on_failure(Box::new(move || communicator.upgrade().iter().for_each(|live| live.abort())));

        // NCCL makes its links at the first collective. That should neither fail in a request nor fall into a recording.
        let (own, all, count) = (group.table.address, group.gathered.address, ROW_BYTES / 2);
        group.communicator.all_gather(stream, own, all, count)?;
        group.communicator.reduce_scatter(stream, all, own, count)?;
        stream.finish().and(peers.check()).map(|()| group)
    }

    /// Queues the upload of a pass's table. No rank has more than `share` rows.
    pub(super) fn plan(&mut self, stream: &Stream, lane: usize, ranks: &[RankStep], share: usize) -> Result<()> {
        if ranks.len() != self.ranks {
            return Err(Error::Unsupported(format!("a pass has {} ranks of {}", ranks.len(), self.ranks)));
        }
        self.share = share;
        let rows = ranks.iter().flat_map(|rank| (0..share).map(|row| if row < rank.rows { [0; _] } else { PADDING }));
        let host_table = &mut self.host_tables[lane];
        host_table.words().as_chunks_mut().0.iter_mut().zip(rows).for_each(|(entry, row)| *entry = row);
        stream.upload(self.table.address, &host_table.bytes()[..ROW_BYTES * self.ranks * share])
    }

    /// Runs this rank's experts on every rank's rows, and replaces its own with the sum of what all ranks made of them.
    pub(super) fn mix(
        &self,
        core: &mut Core,
        batch: &Batch,
        kernel: &MoeKernel,
        experts: &Experts,
        x: &mut Tensor,
    ) -> Result<()> {
        let (hidden, block) = (experts.spec.hidden, core.setup.limits.rows);
        if x.width != hidden {
            return Err(Error::Unsupported(format!("experts take rows of {hidden} values, not {}", x.width)));
        }
        let (own, all) = (x.input(hidden)?, Rows::new(self.gathered.address, hidden));
        let (rows, count) = (self.ranks * self.share, self.share * hidden);
        self.communicator.all_gather(&core.stream, own.address, all.address, count)?;
        if experts.needs_tokens() {
            // A shorter step sends the tables that follow its own too. They count as padding.
            self.communicator.all_gather(
                &core.stream,
                batch.row_table,
                self.tokens.address,
                self.share * ROW_BYTES / 2,
            )?;
        }
        // In blocks, so that the kernel's scratch need not grow with the group.
        for first in (0..rows).step_by(block) {
            let [table, tokens] = [&self.table, &self.tokens].map(|rows| rows.address + (ROW_BYTES * first) as u64);
            kernel.mix(
                core,
                RoutedRows { table, tokens, drawn: batch.drawn },
                block.min(rows - first),
                experts,
                all.at(first, 0),
            )?;
        }
        self.communicator.reduce_scatter(&core.stream, all.address, own.address, count)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let (communicator, (closed, closing)) = (self.communicator.clone(), mpsc::sync_channel(1));
        thread::spawn(move || {
            communicator.abort();
            closed.send(())
        });
        if closing.recv_timeout(CLOSING_TIME_MAX).is_err() {
            tracing::warn!("NCCL did not close within {CLOSING_TIME_MAX:?}");
        }
    }
}
