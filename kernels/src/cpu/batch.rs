//! A step, checked and laid out row by row.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use baton_pages::{PAGE_TOKENS, PageId, Token, pages_for};
use baton_protocol::{Input, Step, Work};
use bytes::Bytes;

use super::norm::all_finite;
use crate::{AttentionSpec, DeviceSpec, Pass};

/// A page, and a row in it.
pub(super) type Slot = (PageId, usize);

/// A [`Step`] as the CPU's operations need it.
#[derive(Default)]
pub struct Batch {
    pub(super) rows: Vec<Row>,
    /// The decodes, one row each, and then the chunks.
    pub(super) sequences: Vec<Sequence>,
    /// Only for a model with state.
    pub(super) runs: Vec<Run>,
    decodes: usize,
    pub(super) scored: Vec<Scored>,
    pub(super) embeddings: Vec<(usize, Bytes)>,
    pub(super) sources: Vec<usize>,
    /// Whether tensor ranks divide its rows between the norms.
    pub(super) is_split: bool,
    /// For each attention spec, the cosine and sine of each row's rope pairs. Its layers share them.
    cos_sin: Vec<Vec<(f32, f32)>>,
}

pub(super) struct Row {
    pub token: Token,
    pub position: usize,
    sequence: usize,
    non_finite: AtomicBool,
}

/// A chunk of a prompt, and the token after each of its rows.
pub(super) struct Scored {
    pub first_row: usize,
    pub following: Vec<Token>,
    pub top_logprobs: usize,
}

pub(super) struct Sequence {
    pub first_row: usize,
    pub rows: usize,
    /// The position of the first row.
    pub start: usize,
    pub pages: Vec<PageId>,
}

/// All of one sequence's rows, drafts included, and its state slot.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub first_row: usize,
    pub rows: usize,
    pub start: usize,
    pub slot: PageId,
    pub decodes: bool,
}

impl Batch {
    /// The step has been checked, and `drawn` has every token that it carries.
    pub(super) fn new(step: &Step, pass: Pass, drawn: &[Token], spec: &DeviceSpec) -> Self {
        let mut batch = Self { decodes: step.decode_rows(), embeddings: step.embeddings(), ..Self::default() };
        let mut tokens = step.inputs().map(|input| match input {
            Input::Known(token) => token,
            Input::Carried(row) => drawn[row],
        });
        for (sequence, (positions, pages)) in step.attention_runs().enumerate() {
            let (first_row, pages) = (batch.rows.len(), pages[..pages_for(positions.end)].to_vec());
            batch.sequences.push(Sequence { first_row, rows: positions.len(), start: positions.start, pages });
            for (position, token) in positions.zip(&mut tokens) {
                batch.rows.push(Row { token, position, sequence, non_finite: AtomicBool::new(false) });
            }
        }
        for (first_row, sequence) in step.by_first_row() {
            if let Some(state) = sequence.state {
                let (rows, start, decodes) = (sequence.tokens.len(), sequence.start, sequence.is_decode());
                batch.runs.push(Run { first_row, rows, start, slot: state.working, decodes });
            }
            if let Work::Score { top_logprobs, .. } = sequence.work {
                batch.scored.push(Scored { first_row, following: sequence.following(), top_logprobs });
            }
        }
        (batch.sources, batch.is_split) = (pass.sources(step.rows()).collect(), spec.splits_rows(step));
        let [heights, widths] = spec.rope_sections.unwrap_or_default();
        let axis = move |pair: usize| if pair / 3 < [0, heights, widths][pair % 3] { pair % 3 } else { 0 };
        for AttentionSpec { rope, .. } in &spec.attention {
            let angles = step.rotary().flat_map(|place| {
                rope.frequencies.iter().enumerate().map(move |(pair, frequency)| place[axis(pair)] as f32 * frequency)
            });
            let scaled = angles.map(f32::sin_cos).map(|(sin, cos)| (cos * rope.amplitude, sin * rope.amplitude));
            batch.cos_sin.push(scaled.collect());
        }
        batch
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn tokens(&self) -> Vec<Token> {
        self.rows.iter().map(|row| row.token).collect()
    }

    pub(super) fn decodes(&self) -> usize {
        self.decodes
    }

    /// Marks the row if any of its `values` is NaN or infinite.
    pub(super) fn check_finite(&self, row: usize, values: &[f32]) {
        if !all_finite(values) {
            self.rows[row].non_finite.store(true, Relaxed);
        }
    }

    pub(super) fn non_finite_rows(&self) -> Vec<usize> {
        (0..self.len()).filter(|&row| self.rows[row].non_finite.load(Relaxed)).collect()
    }

    /// How many pairs of a query and a key causal attention has in one head.
    pub(super) fn attended(&self) -> usize {
        self.rows.iter().map(|row| row.position + 1).sum()
    }

    /// The pages of a row's sequence.
    pub(super) fn pages(&self, row: usize) -> &[PageId] {
        &self.sequences[self.rows[row].sequence].pages
    }

    /// Where a row is cached.
    pub(super) fn slot(&self, row: usize) -> Slot {
        slot(self.pages(row), self.rows[row].position)
    }

    /// Applies a row's rope, as the attention spec of this number has it, to the leading values of one head.
    pub(super) fn rotate(&self, attention: usize, row: usize, interleaved: bool, head: &mut [f32]) {
        let pairs = self.cos_sin[attention].len() / self.len();
        let cos_sin = &self.cos_sin[attention][row * pairs..][..pairs];
        let turn =
            |a: &mut f32, b: &mut f32, (cos, sin): (f32, f32)| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        if interleaved {
            head.as_chunks_mut().0.iter_mut().zip(cos_sin).for_each(|([a, b], &by)| turn(a, b, by));
        } else {
            let (first, second) = head.split_at_mut(pairs);
            first.iter_mut().zip(second).zip(cos_sin).for_each(|((a, b), &by)| turn(a, b, by));
        }
    }
}

pub(super) fn slot(pages: &[PageId], position: usize) -> Slot {
    (pages[position / PAGE_TOKENS], position % PAGE_TOKENS)
}

/// The pages that hold the positions before `end`: each with its first position and how many of them it has.
pub(super) fn pages_before(pages: &[PageId], end: usize) -> impl Iterator<Item = (PageId, usize, usize)> {
    pages
        .iter()
        .zip((0..end).step_by(PAGE_TOKENS))
        .map(move |(&page, first)| (page, first, PAGE_TOKENS.min(end - first)))
}
