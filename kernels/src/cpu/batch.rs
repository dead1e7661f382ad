//! A step, checked and laid out row by row.

use baton_geometry::Geometry;
use baton_pages::{PAGE_TOKENS, PageId, Token, pages_for};
use baton_protocol::{Input, Sampling, Step};

use super::cache::Slot;
use crate::{Error, Limits, Pass, RankStep, Result};

/// A [`Step`] as the CPU's operations need it.
#[derive(Default)]
pub struct Batch {
    pub(super) rows: Vec<Row>,
    /// The decodes, one row each, and then the chunks.
    pub(super) sequences: Vec<Sequence>,
    /// One for each decode.
    pub(super) samplings: Vec<Sampling>,
    pub(super) sources: Vec<usize>,
    pub(super) ranks: Vec<RankStep>,
    /// The cosine and sine of each row's rope pairs, which every layer shares.
    turns: Vec<(f32, f32)>,
    pairs: usize,
}

pub(super) struct Row {
    pub token: Token,
    pub position: usize,
    sequence: usize,
}

pub(super) struct Sequence {
    pub first_row: usize,
    pub rows: usize,
    /// The position of the first row.
    pub start: usize,
    pub pages: Vec<PageId>,
}

impl Batch {
    /// `drawn` has every token that the step carries.
    pub(super) fn new(
        step: &Step,
        pass: Pass,
        drawn: &[Token],
        geometry: &Geometry,
        limits: Limits,
        pool_pages: usize,
    ) -> Result<Self> {
        let refuse = |what: String| Err(Error::Unsupported(format!("a step cannot run: {what}")));
        let (rows, sequences) = (step.rows(), step.decodes.len() + step.chunks.len());
        if rows > limits.rows || sequences > limits.sequences || !pass.fits(limits) {
            return refuse(format!("{rows} rows of {sequences} sequences are more than {limits:?}"));
        }
        let mut batch = Self { pairs: geometry.rope.frequencies.len(), ..Self::default() };
        let mut tokens = step.inputs().map(|input| match input {
            Input::Known(token) => token,
            Input::Carried(row) => drawn[row],
        });
        for (sequence, (positions, pages)) in step.sequences().enumerate() {
            let (start, end) = (positions.start, positions.end);
            if end > limits.context {
                return refuse(format!("{end} positions are more than the context of {}", limits.context));
            }
            let Some(pages) = pages.get(..pages_for(end)) else {
                return refuse(format!("{} pages do not hold {end} positions", pages.len()));
            };
            if let Some(page) = pages.iter().find(|&&page| page as usize >= pool_pages) {
                return refuse(format!("page {page} is outside the pool of {pool_pages}"));
            }
            let first_row = batch.rows.len();
            batch.sequences.push(Sequence { first_row, rows: positions.len(), start, pages: pages.to_vec() });
            batch.rows.extend(positions.zip(&mut tokens).map(|(position, token)| Row { token, position, sequence }));
        }
        if let Some(Row { token, .. }) = batch.rows.iter().find(|row| row.token as usize >= geometry.vocab) {
            return refuse(format!("token {token} is outside the vocabulary of {}", geometry.vocab));
        }
        batch.samplings = step.decodes.iter().map(|decode| decode.sampling.clone()).collect();
        (batch.sources, batch.ranks) = (pass.sources(rows).collect(), pass.ranks.to_vec());
        let rope = &geometry.rope;
        for row in &batch.rows {
            let angles = rope.frequencies.iter().map(|frequency| (row.position as f32 * frequency).sin_cos());
            batch.turns.extend(angles.map(|(sin, cos)| (cos * rope.amplitude, sin * rope.amplitude)));
        }
        Ok(batch)
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn decodes(&self) -> usize {
        self.samplings.len()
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

    /// Applies a row's rope to the leading values of one head.
    pub(super) fn rotate(&self, row: usize, interleaved: bool, head: &mut [f32]) {
        let turns = &self.turns[row * self.pairs..][..self.pairs];
        let turn =
            |a: &mut f32, b: &mut f32, (cos, sin): (f32, f32)| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        if interleaved {
            head.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], &by)| turn(a, b, by));
        } else {
            let (first, second) = head.split_at_mut(self.pairs);
            first.iter_mut().zip(second).zip(turns).for_each(|((a, b), &by)| turn(a, b, by));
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
