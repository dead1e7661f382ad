//! One weight in the host's memory, left where and as it is stored.

use std::ops::Range;

use baton_weights::{Codes, Dtype, Quantised, Scheme, StaticScale, Values, Weight};
use bytes::Bytes;

use crate::cpu::grid::{Grid, GridMut};
use crate::cpu::memory::map;
use crate::cpu::simd::{Coded, INT8_COLUMNS_MAX, Isa, Stored, fixed_units, to_bf16};
use crate::cpu::threads::Threads;
use crate::{Error, Result};

/// Dummy values that one task makes.
const RANDOM_RUN: usize = 1 << 16;

pub(super) struct Part {
    pub rows: usize,
    columns: usize,
    bytes: Bytes,
    encoding: Encoding,
    /// Each row's, if plain weights are multiplied in fixed point.
    units: Vec<f32>,
}

enum Encoding {
    Plain(Dtype),
    Coded { scheme: Scheme, scales: Box<Part>, group_bytes: Bytes, input: Option<StaticScale> },
}

/// Rows of a weight, as kernels read them.
#[derive(Clone, Copy)]
pub(in crate::cpu) enum View<'a> {
    Plain(Stored<'a>, &'a [f32]),
    Coded(Coded<'a>),
}

impl Part {
    pub(super) fn load(threads: &mut Threads, weight: &Weight, columns: usize) -> Result<Self> {
        let (rows, count) = (weight.rows, weight.rows.saturating_mul(columns));
        if weight.columns != columns || !weight.is_whole() {
            return Err(Error::Unsupported(format!("a weight's bytes are not {rows} rows of {columns} values")));
        }
        let (bytes, encoding) = match weight.values {
            Values::Stored { dtype, ref bytes } => (bytes.clone(), Encoding::Plain(dtype)),
            Values::Random { seed, mean, deviation } => {
                let value = |index| to_bf16(Values::random(seed, mean, deviation, index));
                (generate(threads, count.saturating_mul(2), value)?, Encoding::Plain(Dtype::Bf16))
            }
            Values::Quantised(ref quantised) => {
                let Quantised { scheme, ref codes, ref scales, ref group_bytes, input } = **quantised;
                if scheme == Scheme::Int8 && columns > INT8_COLUMNS_MAX {
                    let limit = format!("an int8 matrix has {columns} columns, and at most {INT8_COLUMNS_MAX} work");
                    return Err(Error::Unsupported(limit));
                }
                let codes = match *codes {
                    Codes::Stored(ref bytes) => bytes.clone(),
                    Codes::Random { seed } => {
                        let word = |index| scheme.random_word(seed, index).to_le_bytes();
                        generate(threads, scheme.code_bytes(count), word)?
                    }
                };
                let group_bytes = match *group_bytes {
                    None => Bytes::new(),
                    Some(Codes::Stored(ref bytes)) => bytes.clone(),
                    Some(Codes::Random { seed }) => {
                        let word = |index| scheme.random_group_word(seed, index).to_le_bytes();
                        generate(threads, rows.saturating_mul(scheme.row_group_bytes(columns)), word)?
                    }
                };
                let scales = Box::new(Self::load(threads, scales, scales.columns)?);
                (codes, Encoding::Coded { scheme, scales, group_bytes, input })
            }
        };
        Ok(Self { rows, columns, bytes, encoding, units: Vec::new() })
    }

    pub(super) fn find_units(&mut self, threads: &mut Threads) {
        if let View::Plain(w, _) = self.view() {
            self.units = fixed_units(w, threads);
        }
    }

    pub(super) fn view(&self) -> View<'_> {
        let Self { rows, columns, ref bytes, .. } = *self;
        match self.encoding {
            Encoding::Plain(dtype) => {
                let row_bytes = columns * dtype.bytes();
                View::Plain(Stored::new(dtype, Grid::new(bytes, rows, row_bytes, row_bytes)), &self.units)
            }
            Encoding::Coded { scheme, ref scales, ref group_bytes, .. } => {
                let View::Plain(scales, _) = scales.view() else { unreachable!("a whole weight's scales are plain") };
                View::Coded(Coded::new(scheme, bytes, scales, group_bytes, rows, columns))
            }
        }
    }

    /// Whether its scheme rounds inputs to int8 and, if so, with what static scale.
    #[expect(clippy::option_option, reason = "the inner one is the weight's own field")]
    pub(super) fn rounding(&self) -> Option<Option<StaticScale>> {
        if let Encoding::Coded { scheme: Scheme::Int8, input, .. } = self.encoding { Some(input) } else { None }
    }
}

/// `len` bytes, made `N` at a time from their index.
fn generate<const N: usize>(threads: &mut Threads, len: usize, make: impl Fn(u64) -> [u8; N] + Sync) -> Result<Bytes> {
    let count = len.div_ceil(N);
    let mut memory = map("dummy weights", count.saturating_mul(N))?;
    let runs = memory.as_chunks_mut().0.chunks_mut(RANDOM_RUN).zip((0..).step_by(RANDOM_RUN));
    threads.for_each(count.saturating_mul(16), runs, |(run, first), _| {
        run.iter_mut().zip(first..).for_each(|(bytes, index)| *bytes = make(index));
    });
    Ok(Bytes::from_owner(memory).slice(..len))
}

impl View<'_> {
    pub(in crate::cpu) fn rows(self) -> usize {
        match self {
            Self::Plain(w, _) => w.rows(),
            Self::Coded(w) => w.rows(),
        }
    }

    pub(in crate::cpu) fn slice_rows(self, rows: Range<usize>) -> Self {
        match self {
            Self::Plain(w, units) => Self::Plain(w.slice_rows(rows.clone()), units.get(rows).unwrap_or_default()),
            Self::Coded(w) => Self::Coded(w.slice_rows(rows)),
        }
    }

    pub(in crate::cpu) fn read_row(self, isa: Isa, row: usize, out: &mut [f32]) {
        match self {
            Self::Plain(w, _) => isa.widen(w, row, out),
            Self::Coded(w) => {
                let len = out.len();
                out.fill(0.0);
                isa.coded_combine(
                    Grid::new(&[1.0], 1, 1, 1),
                    w.slice_rows(row..row + 1),
                    GridMut::new(out, 1, len, len),
                );
            }
        }
    }

    /// `out = x selfᵀ`, with `x` as it is.
    pub(in crate::cpu) fn product(self, isa: Isa, x: Grid, out: GridMut) {
        match self {
            Self::Plain(w, _) => isa.product(x, w, out),
            Self::Coded(w) => isa.coded_product(x, w, out),
        }
    }

    /// `out += x self`.
    pub(in crate::cpu) fn combine(self, isa: Isa, x: Grid, out: GridMut) {
        match self {
            Self::Plain(w, _) => isa.combine(x, w, out),
            Self::Coded(w) => isa.coded_combine(x, w, out),
        }
    }
}
