//! A step as tables in device memory, sent in one copy.
//!
//! In a step without chunks, where each table lies depends only on the number of rows, so a graph can be replayed on
//! new contents. That is why the page tables, whose length varies, come last.
//!
//! The copy waits in the stream for the pass before. So the device has one set of tables, and the host one for each lane.

use baton_pages::{PAGE_TOKENS, pages_for};
use baton_protocol::{Input, Step};

use super::{
    attention::{Attention, Passes, Splits},
    driver::{Address, Buffer, Pinned, Stream},
    setup::Setup,
};
use crate::{Limits, MAX_IN_FLIGHT, Pass, Result};

/// Tables start on 16-byte boundaries.
const ALIGNMENT_WORDS: usize = 4;
/// More tables than a step has.
const MAX_TABLES: usize = 10;
/// The `Row` that pads a step: with no slot, it writes no page and chooses no expert.
pub(super) const PADDING: [u32; 4] = [0, 0, u32::MAX, 0];

pub struct Batch {
    /// Padding included.
    pub(super) rows: usize,
    /// The leading rows that are decodes, padding included.
    pub(super) decodes: usize,
    /// A `Row` for each row.
    pub(super) row_table: Address,
    /// [`Pass::sources`], one for each row.
    pub(super) sources: Address,
    /// Every sequence's pages. `Row::pages` says where its own start.
    pub(super) page_table: Address,
    /// The cosine and sine of each rope pair of each row.
    pub(super) turns: Address,
    /// Holds the address of a flag for each row, in host memory, which a kernel sets if the row is not finite.
    pub(super) faults: Address,
    /// The token that each decode has sampled: those of the pass before, until this one samples.
    pub(super) drawn: Address,
    pub(super) splits: Splits,
    pub(super) passes: Passes,
}

/// Where a decode or a chunk lies in the step and in its sequence.
#[derive(Clone, Copy)]
pub(super) struct SequenceRows {
    pub(super) first_row: usize,
    pub(super) rows: usize,
    /// The position of the first row.
    pub(super) start: usize,
    /// Where its pages start in the page table.
    pub(super) pages: usize,
}

/// Appends tables to an upload.
pub(super) struct Tables<'a> {
    words: &'a mut [u32],
    used: usize,
    base: Address,
}

impl Tables<'_> {
    /// Returns where the table will be on the device.
    pub(super) fn push(&mut self, table: impl IntoIterator<Item = u32>) -> Address {
        self.used = self.used.next_multiple_of(ALIGNMENT_WORDS);
        let address = self.base + 4 * self.used as u64;
        table.into_iter().for_each(|word| {
            self.words[self.used] = word;
            self.used += 1;
        });
        address
    }
}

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
    turns: Buffer,
}

impl Uploader {
    pub(super) fn scratch(setup: &Setup) -> [usize; 2] {
        let Limits { rows, sequences, context } = setup.limits;
        let own = rows * (PADDING.len() + 1) + sequences * pages_for(context) + 2;
        let words = own + Attention::table_words(setup) + MAX_TABLES * ALIGNMENT_WORDS;
        [4 * words, 8 * rows * setup.geometry.rope.frequencies.len()]
    }

    pub(super) fn new(setup: &Setup, stream: &Stream) -> Result<Self> {
        let [tables, turns] = Self::scratch(setup);
        let lane = |_| Pinned::new(&stream.context, "a step's tables", tables / 4);
        Ok(Self {
            lanes: (0..MAX_IN_FLIGHT).map(lane).collect::<Result<_>>()?,
            device: stream.zeroed("a step's tables", tables)?,
            turns: stream.zeroed("rope angles", turns)?,
        })
    }

    /// Queues the upload of a checked step.
    pub(super) fn upload(
        &mut self,
        stream: &Stream,
        step: &Step,
        pass: Pass,
        Place { lane, decodes, faults, drawn }: Place,
        attention: &Attention,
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
        let mut tables = Tables { words: host.words(), used: 0, base: self.device.address };
        let row_table = tables.push(rows.iter().flatten().copied());
        let sources = tables.push(pass.sources(rows.len()).map(|row| row as u32));
        let faults = tables.push([faults as u32, (faults >> 32) as u32]);
        let (live, chunks) = sequences.split_at(step.decode_rows());
        let (splits, passes) = attention.plan(live, decodes, chunks, &mut tables);
        let pages = step.attention_runs().flat_map(|(positions, pages)| &pages[..pages_for(positions.end)]);
        let page_table = tables.push(pages.copied());
        let bytes = 4 * tables.used;
        stream.upload(self.device.address, &host.bytes()[..bytes])?;
        let turns = self.turns.address;
        Ok(Batch { rows: rows.len(), decodes, row_table, sources, page_table, turns, faults, drawn, splits, passes })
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
