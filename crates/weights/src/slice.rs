//! The part of a matrix that one rank holds.

use std::ops::Range;

use baton_pages::mix;
use bytes::Bytes;

use crate::{Codes, Dtype, Quantised, Scheme, Values, Weight};

/// Some rows and columns of a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Window {
    pub fn whole(rows: usize, columns: usize) -> Self {
        Self { rows: 0..rows, columns: 0..columns }
    }

    pub fn values(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// The blocks of this size that it touches.
    fn blocks(&self, (height, width): (usize, usize)) -> Self {
        let touched = |range: &Range<usize>, size: usize| range.start / size..range.end.div_ceil(size);
        Self { rows: touched(&self.rows, height), columns: touched(&self.columns, width) }
    }

    /// Its values in rows of `columns` values, each of `bits`. Whole rows need no copy.
    fn cut(&self, bytes: &Bytes, columns: usize, bits: usize) -> Bytes {
        let at = |row: usize, column: usize| (row * columns + column) * bits / 8;
        if self.columns.len() == columns {
            return bytes.slice(at(self.rows.start, 0)..at(self.rows.end, 0));
        }
        let row = |row| &bytes[at(row, self.columns.start)..at(row, self.columns.end)];
        Vec::from_iter(self.rows.clone().map(row)).concat().into()
    }

    /// Dummy windows differ unless they start at one place.
    fn seed(&self, seed: u64) -> u64 {
        mix(mix(seed, self.rows.start as u64), self.columns.start as u64)
    }
}

impl Scheme {
    /// Whether a window of a matrix with this many columns has scales of its own, and so stays quantised.
    pub fn can_slice(self, columns: usize, window: &Window) -> bool {
        let fits = |range: &Range<usize>, size: usize| {
            range.start.is_multiple_of(size) || range.start / size == (range.end - 1) / size
        };
        let ((height, width), own) = (self.block(columns), &window.columns);
        fits(&window.rows, height)
            && fits(own, self.byte_group().unwrap_or(width))
            && [own.start, own.end].iter().all(|edge| edge.is_multiple_of(self.column_multiple()))
    }
}

impl Weight {
    /// A window that cuts through its scheme's blocks is given in float32.
    #[must_use]
    pub fn slice(&self, window: &Window) -> Self {
        if *window == Window::whole(self.rows, self.columns) {
            return self.clone();
        }
        let values = match self.values {
            Values::Stored { dtype, ref bytes } => {
                Values::Stored { dtype, bytes: window.cut(bytes, self.columns, 8 * dtype.bytes()) }
            }
            Values::Random { seed, mean, deviation } => Values::Random { seed: window.seed(seed), mean, deviation },
            Values::Quantised(ref quantised) if quantised.scheme.can_slice(self.columns, window) => {
                Values::Quantised(quantised.slice(self.columns, window).into())
            }
            Values::Quantised(ref quantised) => match quantised.codes {
                Codes::Random { seed } => Values::Random {
                    seed: window.seed(seed),
                    mean: 0.0,
                    deviation: (self.columns as f32).sqrt().recip(),
                },
                Codes::Stored(_) => {
                    let mut bytes = Vec::with_capacity(4 * window.values());
                    for first in window.rows.clone().map(|row| row * self.columns) {
                        bytes
                            .extend(window.columns.clone().flat_map(|column| self.value(first + column).to_le_bytes()));
                    }
                    Values::Stored { dtype: Dtype::F32, bytes: bytes.into() }
                }
            },
        };
        Self { rows: window.rows.len(), columns: window.columns.len(), values }
    }
}

impl Quantised {
    fn slice(&self, columns: usize, window: &Window) -> Self {
        Self {
            codes: self.codes.slice(window, columns, self.scheme.code_bytes(8)),
            ..self.slice_scales(columns, window)
        }
    }

    /// Keeps the scales of a window, and leaves the codes as they are.
    #[must_use]
    pub fn slice_scales(&self, columns: usize, window: &Window) -> Self {
        let groups = self.group_bytes.as_ref().zip(self.scheme.byte_group());
        Self {
            scales: self.scales.slice(&window.blocks(self.scheme.block(columns))),
            group_bytes: groups
                .map(|(bytes, group)| bytes.slice(&window.blocks((1, group)), columns.div_ceil(group), 8)),
            ..self.clone()
        }
    }
}

impl Codes {
    fn slice(&self, window: &Window, columns: usize, bits: usize) -> Self {
        match *self {
            Self::Stored(ref bytes) => Self::Stored(window.cut(bytes, columns, bits)),
            Self::Random { seed } => Self::Random { seed: window.seed(seed) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: usize = 320;

    fn stored(scheme: Scheme) -> Weight {
        // Every format reads these bytes as finite values.
        let bytes =
            |seed, len: usize| Bytes::from_iter((0..len as u64).map(|index| 0x30 + mix(seed, index) as u8 % 15));
        let (rows, columns) = scheme.blocks(SIDE, SIDE);
        let scales = Values::Stored { dtype: Dtype::Bf16, bytes: bytes(1, 2 * rows * columns) };
        let quantised = Quantised {
            scheme,
            codes: Codes::Stored(bytes(2, scheme.code_bytes(SIDE * SIDE))),
            scales: Weight { rows, columns, values: scales },
            group_bytes: scheme.byte_group().map(|_| Codes::Stored(bytes(3, SIDE * scheme.row_group_bytes(SIDE)))),
            input: None,
        };
        Weight { rows: SIDE, columns: SIDE, values: Values::Quantised(quantised.into()) }
    }

    #[test]
    fn a_window_has_its_matrixs_values_and_stays_quantised_unless_it_cuts_a_block() {
        let windows = [(128..320, 0..320), (0..320, 128..256), (8..40, 160..192), (96..160, 0..320), (0..8, 40..200)];
        for (scheme, stays) in [
            (Scheme::Fp8 { power_of_two_scales: false }, [true, true, true, false, false]),
            (Scheme::Int4 { group: 64, zero_points: true }, [true, true, true, true, false]),
            (Scheme::Nvfp4, [true, true, true, true, false]),
            (Scheme::Int8, [true; 5]),
        ] {
            let whole = stored(scheme);
            for ((rows, columns), stays) in windows.clone().into_iter().zip(stays) {
                let part = whole.slice(&Window { rows: rows.clone(), columns: columns.clone() });
                assert!(part.is_whole() && part.quantised().is_some() == stays, "{scheme:?} {rows:?} {columns:?}");
                let indices = rows.flat_map(|row| columns.clone().map(move |column| row * SIDE + column));
                assert!(indices.enumerate().all(|(own, index)| part.value(own) == whole.value(index)), "{scheme:?}");
            }
        }
    }
}
