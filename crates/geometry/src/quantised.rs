//! Quantised matrices: small codes, and a scale for each block of them. A value is its code times its block's scale.

use baton_pages::mix;
use bytes::Bytes;
use serde::Serialize;

use crate::Weight;

/// The side of a block of FP8 weights, and the run of activations that share a scale when they meet one.
pub const FP8_BLOCK: usize = 128;
/// The columns of a row of int4 weights that share a scale.
pub const INT4_GROUP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Scheme {
    /// One e4m3 byte a value. Blocks at the edges are partial.
    Fp8 {
        /// Whether activations' scales are rounded up to powers of two (ue8m0).
        power_of_two_scales: bool,
    },
    /// Two values a byte, the even column in the low half, each stored plus 8. Rows are whole groups.
    Int4,
    /// One signed byte a value, and one scale a row. Activations are rounded to int8 too.
    Int8,
}

#[derive(Clone, Debug)]
pub struct Quantised {
    pub scheme: Scheme,
    pub codes: Codes,
    /// As many rows and columns as [`Scheme::blocks`] says. It is never quantised itself.
    pub scales: Weight,
    /// How to round the input of [`Scheme::Int8`]. Without it, each token's scale is its largest magnitude over 127.
    pub input: Option<StaticScale>,
}

#[derive(Clone, Debug)]
pub enum Codes {
    /// Row by row, with no gaps. They need not be aligned.
    Stored(Bytes),
    /// Dummy codes, which each device makes for itself with [`Scheme::random_word`].
    Random { seed: u64 },
}

/// An activation `x` becomes `clamp(round(x / scale) + zero_point, -128, 127)`, with ties going to even.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StaticScale {
    pub scale: f32,
    pub zero_point: i8,
}

impl Scheme {
    /// The rows and columns that share a scale, in a matrix of this many columns.
    pub const fn block(self, columns: usize) -> (usize, usize) {
        match self {
            Self::Fp8 { .. } => (FP8_BLOCK, FP8_BLOCK),
            Self::Int4 => (1, INT4_GROUP),
            Self::Int8 => (1, columns),
        }
    }

    /// The shape of a matrix's scales.
    pub const fn blocks(self, rows: usize, columns: usize) -> (usize, usize) {
        let (height, width) = self.block(columns);
        (rows.div_ceil(height), columns.div_ceil(width))
    }

    /// The size of this many codes.
    pub const fn code_bytes(self, count: usize) -> usize {
        if matches!(self, Self::Int4) { count / 2 } else { count }
    }

    /// What a matrix takes on a GPU, which repacks it into whole tiles of 128 by 128.
    pub const fn packed_bytes(self, rows: usize, columns: usize) -> usize {
        const TILE: usize = 128;
        let (tile_scales, row_scales) = match self {
            Self::Fp8 { .. } => (TILE, 0),
            Self::Int4 => (2 * TILE * TILE / INT4_GROUP, 0),
            Self::Int8 => (0, 8),
        };
        rows.div_ceil(TILE)
            * (columns.div_ceil(TILE) * (self.code_bytes(TILE * TILE) + tile_scales) + TILE * row_scales)
    }

    /// The bits that a dummy word may have. Without its top exponent bit, an FP8 code is under 2 and never NaN.
    pub const fn random_mask(self) -> u64 {
        if matches!(self, Self::Fp8 { .. }) { 0xbfbf_bfbf_bfbf_bfbf } else { u64::MAX }
    }

    /// Bytes `8 * index..8 * index + 8` of dummy codes, little-endian.
    #[inline]
    pub const fn random_word(self, seed: u64, index: u64) -> u64 {
        mix(seed, index) & self.random_mask()
    }

    /// The root mean square of dummy codes.
    pub const fn random_magnitude(self) -> f32 {
        match self {
            Self::Fp8 { .. } => 0.6,
            Self::Int4 => 4.6,
            Self::Int8 => 74.0,
        }
    }
}

impl Quantised {
    /// Element `index` of a matrix with this many columns.
    pub(crate) fn value(&self, columns: usize, index: usize) -> f32 {
        let at = self.scheme.code_bytes(index);
        let byte = match self.codes {
            Codes::Stored(ref bytes) => bytes[at],
            Codes::Random { seed } => self.scheme.random_word(seed, at as u64 / 8).to_le_bytes()[at % 8],
        };
        let code = match self.scheme {
            Scheme::Fp8 { .. } => e4m3(byte),
            Scheme::Int4 => f32::from(byte >> (index % 2 * 4) & 15) - 8.0,
            Scheme::Int8 => f32::from(byte.cast_signed()),
        };
        let (height, width) = self.scheme.block(columns);
        code * self.scales.value(index / columns / height * self.scales.columns + index % columns / width)
    }

    /// Whether the codes and scales are those of a matrix of this shape.
    pub(crate) fn fits(&self, rows: usize, columns: usize) -> bool {
        let bytes = self.scheme.code_bytes(rows.saturating_mul(columns));
        columns > 0
            && (self.scheme != Scheme::Int4 || columns.is_multiple_of(INT4_GROUP))
            && !matches!(&self.codes, Codes::Stored(codes) if codes.len() != bytes)
            && (self.scales.rows, self.scales.columns) == self.scheme.blocks(rows, columns)
            && self.scales.quantised().is_none()
            && self.scales.is_whole()
    }
}

/// The value of an FP8 code: four exponent bits, three of mantissa, no infinities, and NaN where all seven are set.
pub const fn e4m3(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        small @ 0..8 => small as f32 / 512.0,
        0x7f => f32::NAN,
        normal => f32::from_bits((normal as u32 + ((127 - 7) << 3)) << 20),
    };
    if code < 128 { magnitude } else { -magnitude }
}
