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
    batch::{Batch, DeltaPlan},
    core::Core,
    driver::{Address, Buffer, Pinned, Stream},
    setup::Setup,
    tables::{ALIGNMENT_WORDS, PADDING, SequenceRows, Tables},
};
use crate::{Limits, MAX_PASSES, Pass, Result};

/// The tables that a step has, and those that each attention spec adds.
const OWN_TABLES: usize = 8;
const ATTENTION_TABLES: usize = 5;
const RUN_WORDS: usize = 4;
const ROTARY_WORDS: usize = 3;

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
    has_state: bool,
    has_rope_sections: bool,
}

impl Uploader {
    pub(super) fn scratch(setup: &Setup) -> usize {
        let Limits { rows, sequences, context, .. } = setup.limits;
        let own = rows * (PADDING.len() + 1) + sequences * pages_for(context) + 2 + OWN_TABLES * ALIGNMENT_WORDS;
        // A run for each row, and at most one chunk and one tile.
        let own = own + rows * (RUN_WORDS + 2) + rows * ROTARY_WORDS;
        let attention = |setup| Attention::table_words(&setup) + ATTENTION_TABLES * ALIGNMENT_WORDS;
        4 * (own + AttentionSetup::all(setup).map(attention).sum::<usize>())
    }

    pub(super) fn new(Core { setup, stream, state, .. }: &Core) -> Result<Self> {
        let bytes = Self::scratch(setup);
        let lane = |_| Pinned::new(&stream.context, "a step's tables", bytes / 4);
        Ok(Self {
            lanes: (0..MAX_PASSES).map(lane).collect::<Result<_>>()?,
            device: stream.zeroed("a step's tables", bytes)?,
            has_state: state.bytes > 0,
            has_rope_sections: setup.spec.rope_sections.is_some(),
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
        let mut runs = Vec::new();
        for sequence in &step.sequences {
            let (Some(state), rows) = (sequence.state, sequence.tokens.len() as u32) else { break };
            runs.extend((0..rows).map(|index| [state.working, index, rows, 0]));
        }
        for (positions, pages) in step.attention_runs() {
            let (start, end, first_row) = (positions.start, positions.end, rows.len());
            let state_slot = runs.get(first_row).map_or(0, |run| run[0] as usize);
            sequences.push(SequenceRows { first_row, rows: positions.len(), start, pages: first_page, state_slot });
            rows.extend(positions.zip(&mut tokens).map(|(position, token)| {
                let slot = pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
                [token, position as u32, slot as u32, first_page as u32]
            }));
            first_page += pages_for(end);
        }
        rows.resize(rows.len().max(decodes), PADDING);

        let (host, has_state) = (&mut self.lanes[lane], self.has_state);
        let mut tables = Tables::new(host.words(), self.device.address);
        let row_table = tables.push(rows.iter().flatten().copied());
        let sources = tables.push(pass.sources(rows.len()).map(|row| row as u32));
        let faults = tables.push([faults as u32, (faults >> 32) as u32]);
        let mut rotary = 0;
        if self.has_rope_sections {
            rotary = tables.push(step.rotary().chain(std::iter::repeat([0; ROTARY_WORDS])).take(rows.len()).flatten());
        }
        let (live, chunks) = sequences.split_at(step.decode_rows());
        let (mut run_table, mut delta) = (0, DeltaPlan::default());
        if has_state {
            runs.resize(rows.len(), [0; RUN_WORDS]);
            run_table = tables.push(runs.into_iter().flatten());
            let starts_tile =
                |chunk: &SequenceRows, row: usize| row == 0 || (chunk.start + row).is_multiple_of(PAGE_TOKENS);
            let tiles = chunks.iter().flat_map(|chunk| {
                (0..chunk.rows)
                    .filter(move |&row| starts_tile(chunk, row))
                    .map(move |row| (chunk.first_row + row) as u32)
            });
            delta.chunks = (tables.push(chunks.iter().map(|chunk| chunk.first_row as u32)), chunks.len());
            delta.tiles = (tables.push(tiles.clone()), tiles.count());
        }
        let attention = attention.iter().map(|kernels| kernels.plan(live, decodes, chunks, &mut tables)).collect();
        let pages = step.attention_runs().flat_map(|(positions, pages)| &pages[..pages_for(positions.end)]);
        let page_table = tables.push(pages.copied());
        let bytes = tables.bytes();
        stream.upload(self.device.address, &host.bytes()[..bytes])?;
        Ok(Batch {
            rows: rows.len(),
            decodes,
            own_rows: None,
            padded_to: None,
            row_table,
            sources,
            rotary,
            embeddings: step.embeddings(),
            runs: run_table,
            delta,
            page_table,
            faults,
            drawn,
            attention,
        })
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
