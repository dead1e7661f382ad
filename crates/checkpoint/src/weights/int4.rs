//! Int4 matrices. AWQ and GPTQ store theirs transposed, so those are rewritten row by row.

use std::num::NonZero;
use std::thread;

use baton_weights::{Codes, Quantised, Scheme, Values, Weight};
use bytes::Bytes;
use safetensors::Dtype;

use super::quantised::Parts;
use crate::Error;
use crate::config::quantisation::Packing;

/// Which of a word's nibbles holds each of its eight values.
type Order = [u32; 8];
const IN_ORDER: Order = [0, 1, 2, 3, 4, 5, 6, 7];
const AWQ_ORDER: Order = [0, 4, 1, 5, 2, 6, 3, 7];

/// The rows that are rewritten together. They take whole cache lines of the source.
const BAND_ROWS: usize = 128;
const THREADS_MAX: usize = 8;

impl Parts<'_> {
    pub(super) fn int4(&self, group: usize, has_zero_points: bool) -> Result<Quantised, Error> {
        let (rows, columns, groups) = (self.rows, self.columns, self.columns.div_ceil(group));
        self.refuse_act_order(group)?;
        let own_rows = |codes: Bytes| codes.slice(self.own.start * columns / 2..self.own.end * columns / 2);
        let (codes, scales, zero_points) = match self.form.packing {
            Packing::Plain | Packing::CompressedTensors | Packing::Blocks => {
                let mut zero_points = None;
                if has_zero_points {
                    let words = self.tensor("weight_zero_point")?.bytes(Dtype::I32, &[rows.div_ceil(8), groups])?;
                    let word = |eight, group| word(&words, eight * groups + group);
                    zero_points = Some(unpack_zero_points(rows, groups, IN_ORDER, word));
                }
                let codes = self.tensor("weight_packed")?.rows(Dtype::I32, [rows, columns / 8], &self.own)?;
                (codes, self.scales("weight_scale")?, zero_points)
            }
            Packing::Awq => {
                (own_rows(self.awq_codes()?), self.transposed_scales(groups)?, Some(self.qzeros(groups, AWQ_ORDER, 0)?))
            }
            Packing::Gptq { first_version } => {
                // Its writers subtract from whole words, so a zero point of 0 has borrowed from its neighbour.
                let zero_points = self.qzeros(groups, IN_ORDER, if first_version { 0x1111_1111 } else { 0 })?;
                if !has_zero_points && zero_points.iter().any(|&point| point != 8) {
                    return Err(self.tensor("qzeros")?.error("has zero points other than 8, but config.json says sym"));
                }
                (own_rows(self.gptq_codes()?), self.transposed_scales(groups)?, has_zero_points.then_some(zero_points))
            }
        };
        Ok(Quantised {
            scheme: Scheme::Int4 { group, zero_points: has_zero_points },
            codes: Codes::Stored(codes),
            scales,
            group_bytes: zero_points.map(Codes::Stored),
            input: None,
        })
    }

    /// A config does not always admit to it.
    fn refuse_act_order(&self, group: usize) -> Result<(), Error> {
        let Ok(tensor) = self.tensor("g_idx").or_else(|_| self.tensor("weight_g_idx")) else { return Ok(()) };
        let groups = tensor.bytes(Dtype::I32, &[self.columns])?;
        if (0..self.columns).any(|column| word(&groups, column) as usize != column / group) {
            return Err(tensor.error("scatters each group's columns (act-order), which is not supported"));
        }
        Ok(())
    }

    /// A word of `qweight` is eight rows of one column.
    fn awq_codes(&self) -> Result<Bytes, Error> {
        let eights = self.rows.div_ceil(8);
        let words = self.tensor("qweight")?.bytes(Dtype::I32, &[self.columns, eights])?;
        Ok(rewrite(self.rows, self.columns / 8, |eight, across| {
            let columns: [u32; 8] = std::array::from_fn(|at| word(&words, (8 * across + at) * eights + eight));
            AWQ_ORDER.map(|place| (0..8).fold(0, |row, at| row | (columns[at] >> (4 * place) & 15) << (4 * at)))
        }))
    }

    /// A word of `qweight` is eight columns of one row.
    fn gptq_codes(&self) -> Result<Bytes, Error> {
        let rows = self.rows;
        let words = self.tensor("qweight")?.bytes(Dtype::I32, &[self.columns / 8, rows])?;
        Ok(rewrite(rows, self.columns / 8, |eight, across| {
            std::array::from_fn(|at| word(&words, across * rows + (8 * eight + at).min(rows - 1)))
        }))
    }

    fn qzeros(&self, groups: usize, order: Order, addend: u32) -> Result<Bytes, Error> {
        let eights = self.rows.div_ceil(8);
        let words = self.tensor("qzeros")?.bytes(Dtype::I32, &[groups, eights])?;
        let word = |eight, group| word(&words, group * eights + eight).wrapping_add(addend);
        Ok(unpack_zero_points(self.rows, groups, order, word))
    }

    fn transposed_scales(&self, groups: usize) -> Result<Weight, Error> {
        let (dtype, stored) = self.tensor("scales")?.floats(&[groups, self.rows])?;
        let mut bytes = Vec::with_capacity(stored.len());
        for row in 0..self.rows {
            for group in 0..groups {
                bytes.extend_from_slice(&stored[(group * self.rows + row) * dtype.bytes()..][..dtype.bytes()]);
            }
        }
        Ok(Weight { rows: self.rows, columns: groups, values: Values::Stored { dtype, bytes: bytes.into() } })
    }
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

/// A byte for each group of each row. `word` gives those of a group in the nth eight rows.
fn unpack_zero_points(rows: usize, groups: usize, order: Order, word: impl Fn(usize, usize) -> u32) -> Bytes {
    let mut points = Vec::with_capacity(rows * groups);
    for row in 0..rows {
        points.extend((0..groups).map(|group| (word(row / 8, group) >> (4 * order[row % 8]) & 15) as u8));
    }
    points.into()
}

/// Rows of `row_words` words. `words` gives one column of words in the nth eight rows.
fn rewrite(rows: usize, row_words: usize, words: impl Fn(usize, usize) -> [u32; 8] + Sync) -> Bytes {
    let fill = |first_row: usize, share: &mut [[u8; 4]]| {
        for (band, first_row) in share.chunks_mut(BAND_ROWS * row_words).zip((first_row..).step_by(BAND_ROWS)) {
            for across in 0..row_words {
                for (eight, index) in band.chunks_mut(8 * row_words).zip(first_row / 8..) {
                    for (row, word) in eight.chunks_mut(row_words).zip(words(index, across)) {
                        row[across] = word.to_le_bytes();
                    }
                }
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(THREADS_MAX);
    let share_rows = rows.div_ceil(threads).next_multiple_of(BAND_ROWS);
    let mut out = vec![[0; 4]; rows * row_words];
    thread::scope(|scope| {
        for (share, first_row) in out.chunks_mut(share_rows * row_words).zip((0..).step_by(share_rows)) {
            scope.spawn(move || fill(first_row, share));
        }
    });
    out.into_flattened().into()
}
