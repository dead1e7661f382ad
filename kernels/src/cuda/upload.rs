//! A step as tables in device memory, sent in one copy.
//!
//! In a step without chunks, where each table lies depends only on the number of rows, so a graph can be replayed on
//! new contents. That is why the page tables, whose length varies, come last.
//!
//! The copy waits in the stream for the pass before. So the device has one set of tables, and the host one for each lane.

use baton_pages::{PAGE_TOKENS, pages_for};
use baton_protocol::{Input, Step};

use super::{
    attention::{Attention, AttentionSetup},
    batch::Batch,
    core::Core,
    driver::{Address, Buffer, Pinned, Stream},
    setup::Setup,
    tables::{ALIGNMENT_WORDS, PADDING, SequenceRows, Tables},
};
use crate::{Limits, MAX_IN_FLIGHT, Pass, Result};

/// The tables that a step has, and those that each attention spec adds.
const OWN_TABLES: usize = 4;
const ATTENTION_TABLES: usize = 4;

/// Where a step goes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) lane: usize,
    /// Its decodes are padded to this many rows.
    pub(super) decodes: usize,
    pub(super) faults: Address,
    pub(super) drawn: Address,
}

pub(super) struct Uploader {
    lanes: Vec<Pinned>,
    device: Buffer,
}

impl Uploader {
    pub(super) fn scratch(setup: &Setup) -> usize {
        let Limits { rows, sequences, context } = setup.limits;
        let own = rows * (PADDING.len() + 1) + sequences * pages_for(context) + 2 + OWN_TABLES * ALIGNMENT_WORDS;
        let attention = |setup| Attention::table_words(&setup) + ATTENTION_TABLES * ALIGNMENT_WORDS;
        4 * (own + AttentionSetup::all(setup).map(attention).sum::<usize>())
    }

    pub(super) fn new(Core { setup, stream, .. }: &Core) -> Result<Self> {
        let bytes = Self::scratch(setup);
        let lane = |_| Pinned::new(&stream.context, "a step's tables", bytes / 4);
        Ok(Self {
            lanes: (0..MAX_IN_FLIGHT).map(lane).collect::<Result<_>>()?,
            device: stream.zeroed("a step's tables", bytes)?,
        })
    }

    /// Queues the upload of a checked step.
    pub(super) fn upload(
        &mut self,
        stream: &Stream,
        step: &Step,
        pass: Pass,
        Place { lane, decodes, faults, drawn }: Place,
        attention: &[Attention],
    ) -> Result<Batch> {
        let (mut rows, mut sequences, mut first_page) = (Vec::with_capacity(decodes + step.rows()), Vec::new(), 0);
        let mut tokens = step.inputs().map(|input| match input {
            Input::Known(token) => token,
            Input::Carried(row) => !(row as u32),
        });
        for (positions, pages) in step.attention_runs() {
            let (start, end) = (positions.start, positions.end);
            sequences.push(SequenceRows { first_row: rows.len(), rows: positions.len(), start, pages: first_page });
            rows.extend(positions.zip(&mut tokens).map(|(position, token)| {
                let slot = pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
                [token, position as u32, slot as u32, first_page as u32]
            }));
            first_page += pages_for(end);
        }
        rows.resize(rows.len().max(decodes), PADDING);

        let host = &mut self.lanes[lane];
        let mut tables = Tables::new(host.words(), self.device.address);
        let row_table = tables.push(rows.iter().flatten().copied());
        let sources = tables.push(pass.sources(rows.len()).map(|row| row as u32));
        let faults = tables.push([faults as u32, (faults >> 32) as u32]);
        let (live, chunks) = sequences.split_at(step.decode_rows());
        let attention = attention.iter().map(|kernels| kernels.plan(live, decodes, chunks, &mut tables)).collect();
        let pages = step.attention_runs().flat_map(|(positions, pages)| &pages[..pages_for(positions.end)]);
        let page_table = tables.push(pages.copied());
        let bytes = tables.bytes();
        stream.upload(self.device.address, &host.bytes()[..bytes])?;
        Ok(Batch { rows: rows.len(), decodes, row_table, sources, page_table, faults, drawn, attention })
    }
}

/// The rows of the graph that runs `decodes` decodes. Few sizes mean few graphs, and padding costs almost nothing.
pub(super) fn bucket(decodes: usize, limits: Limits) -> usize {
    let size = match decodes {
        0..=16 => decodes.next_power_of_two(),
        17..=256 => decodes.next_multiple_of(16),
        _ => decodes.next_multiple_of(64),
    };
    size.min(limits.sequences)
}
