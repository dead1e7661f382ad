//! What a CPU rank does with the others. Rows travel between the hosts as floats, and sums are taken in rank order.

use std::ops::Range;
use std::sync::Arc;

use baton_pages::Token;

use super::grid::{Grid, GridMut};
use super::norm::add_scaled;
use crate::ranks::share;
use crate::{Error, Peers, Rank, Result, Team};

pub(super) struct Collectives {
    pub rank: Rank,
    /// Until it has joined a group, every collective is left out.
    pub peers: Option<Arc<dyn Peers>>,
}

pub(super) fn push_floats(bytes: &mut Vec<u8>, values: &[f32]) {
    bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
}

fn to_bytes(rows: Grid) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(4 * rows.rows() * rows.columns());
    (0..rows.rows()).for_each(|row| push_floats(&mut bytes, rows.row(row)));
    bytes
}

pub(super) fn to_floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

pub(super) fn out_of_step() -> Error {
    Error::Group("a rank has sent the wrong number of rows; run the same version and flags on every rank".into())
}

/// Calls `join` with each row of `out` and the row of `bytes` for it.
fn unpack(bytes: &[u8], out: GridMut, join: impl Fn(&mut [f32], &[f32])) -> Result<()> {
    let columns = out.columns();
    if bytes.len() != 4 * out.rows() * columns {
        return Err(out_of_step());
    }
    out.into_rows().zip(to_floats(bytes).chunks(columns)).for_each(|(row, values)| join(row, values));
    Ok(())
}

impl Collectives {
    fn tensor(&self) -> Option<(&dyn Peers, Team)> {
        let peers = self.peers.as_deref().filter(|_| self.rank.sizes.tensor > 1)?;
        Some((peers, self.rank.tensor_team()))
    }

    /// The rows that the tensor rank at `place` is left with.
    fn rows_of(&self, place: usize, rows: usize, is_split: bool) -> Range<usize> {
        if is_split { share(rows, rows.div_ceil(self.rank.sizes.tensor), place) } else { 0..rows }
    }

    pub(super) fn reduce_scatter(&self, mut x: GridMut, is_split: bool) -> Result<()> {
        let Some((peers, team)) = self.tensor() else { return Ok(()) };
        let own = team.post(peers, |place| to_bytes(x.view().slice_rows(self.rows_of(place, x.rows(), is_split))));
        let mut sums = x.slice_rows(self.rows_of(team.place, x.rows(), is_split));
        sums.clear();
        for terms in team.collect(peers, own)? {
            unpack(&terms, sums.reborrow(), |sum, term| add_scaled(sum, 1.0, term))?;
        }
        Ok(())
    }

    pub(super) fn all_gather(&self, mut x: GridMut) -> Result<()> {
        let Some((peers, team)) = self.tensor() else { return Ok(()) };
        let own = to_bytes(x.view().slice_rows(self.rank.rows(x.rows())));
        for (place, rows) in team.all_gather(peers, &own)?.iter().enumerate() {
            unpack(rows, x.slice_rows(self.rows_of(place, x.rows(), true)), <[f32]>::copy_from_slice)?;
        }
        Ok(())
    }

    /// Fills in the other tensor ranks' tokens.
    pub(super) fn gather_logits(&self, mut logits: GridMut) -> Result<()> {
        let Some((peers, team)) = self.tensor() else { return Ok(()) };
        let vocab = logits.columns();
        let own = to_bytes(logits.view().slice_columns(self.rank.vocabulary(vocab)));
        for (place, part) in team.all_gather(peers, &own)?.iter().enumerate() {
            let tokens = share(vocab, self.rank.vocabulary_share(vocab), place);
            unpack(part, logits.slice_columns(tokens), <[f32]>::copy_from_slice)?;
        }
        Ok(())
    }

    /// Replaces `tokens` with the first tensor rank's.
    pub(super) fn share_tokens(&self, tokens: &mut [Token]) -> Result<()> {
        let Some((peers, team)) = self.tensor().filter(|_| !tokens.is_empty()) else { return Ok(()) };
        let first = team.broadcast(peers, &Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes())))?;
        if first.len() != size_of_val(tokens) {
            return Err(out_of_step());
        }
        tokens.iter_mut().zip(first.as_chunks().0).for_each(|(token, &bytes)| *token = Token::from_le_bytes(bytes));
        Ok(())
    }

    pub(super) fn send_to_next_stage(&self, x: Grid) {
        if let Some(peers) = &self.peers {
            peers.send(self.rank.index + self.rank.sizes.stage_ranks(), to_bytes(x));
        }
    }

    pub(super) fn receive_from_last_stage(&self, x: GridMut) -> Result<()> {
        let Some(peers) = &self.peers else { return Ok(()) };
        unpack(&peers.receive(self.rank.index - self.rank.sizes.stage_ranks())?, x, <[f32]>::copy_from_slice)
    }
}
