//! Quantised matrices: small codes, and a scale for each block of them. Every published format is read into this form.

use baton_pages::mix;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Weight;

/// The side of a block of FP8 weights, and the run of activations that share a scale when they meet one.
pub const FP8_BLOCK: usize = 128;
/// A group of 4-bit codes is a multiple of this many columns.
pub const SMALLEST_GROUP: usize = 16;
/// A GPU repacks a matrix into whole square tiles of this side.
const TILE: usize = 128;

/// What the codes of FP4 mean.
pub const E2M1: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// Codes of four bits lie two to a byte, with the even column in the low half. Blocks at the edges may be partial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scheme {
    /// e4m3 codes, and a scale for each block of 128 by 128.
    Fp8 {
        /// Whether activations' scales are rounded up to powers of two (ue8m0).
        power_of_two_scales: bool,
    },
    /// e4m3 codes, and a scale for each row.
    Fp8Rows,
    /// Codes from 0 to 15, less a zero point, and a scale for each `group` columns of a row. A zero point is 8, unless
    /// each group has its own.
    Int4 { group: usize, zero_points: bool },
    /// e2m1 codes, an e4m3 scale for each 16 columns of a row, and one more scale for the row.
    Nvfp4,
    /// The same, but with a power of two (e8m0) for each 32 columns.
    Mxfp4,
    /// Signed bytes, and a scale for each row. Activations are rounded to int8 too.
    Int8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quantised {
    pub scheme: Scheme,
    pub codes: Codes,
    /// As many rows and columns as [`Scheme::blocks`] says. It is never quantised itself.
    pub scales: Weight,
    /// A byte for each [`Scheme::byte_group`] of each row: the zero point of int4, or the scale of FP4.
    pub group_bytes: Option<Codes>,
    /// How to round the input of [`Scheme::Int8`]. Without it, each token's scale is its largest magnitude over 127.
    pub input: Option<StaticScale>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Codes {
    /// Row by row, with no gaps. They need not be aligned.
    Stored(#[serde(with = "baton_pages::byte_string")] Bytes),
    /// Dummy ones, which each device makes for itself with [`Scheme::random_word`] or [`Scheme::random_group_word`].
    Random { seed: u64 },
}

/// An activation `x` becomes `clamp(round(x / scale) + zero_point, -128, 127)`, with ties going to even.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StaticScale {
    pub scale: f32,
    pub zero_point: i8,
}

impl Scheme {
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8 { .. } | Self::Fp8Rows)
    }

    pub const fn is_fp4(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Mxfp4)
    }

    /// The rows and columns that share one of [`Quantised::scales`], in a matrix of this many columns.
    pub const fn block(self, columns: usize) -> (usize, usize) {
        match self {
            Self::Fp8 { .. } => (FP8_BLOCK, FP8_BLOCK),
            Self::Int4 { group, .. } => (1, group),
            Self::Fp8Rows | Self::Nvfp4 | Self::Mxfp4 | Self::Int8 => (1, columns),
        }
    }

    /// The shape of a matrix's scales.
    pub const fn blocks(self, rows: usize, columns: usize) -> (usize, usize) {
        let (height, width) = self.block(columns);
        (rows.div_ceil(height), columns.div_ceil(width))
    }

    /// The columns that share one of [`Quantised::group_bytes`], if the scheme has those.
    pub const fn byte_group(self) -> Option<usize> {
        match self {
            Self::Int4 { group, zero_points: true } => Some(group),
            Self::Nvfp4 => Some(16),
            Self::Mxfp4 => Some(32),
            _ => None,
        }
    }

    /// How many of [`Quantised::group_bytes`] a row has.
    pub fn row_group_bytes(self, columns: usize) -> usize {
        self.byte_group().map_or(0, |group| columns.div_ceil(group))
    }

    /// What a matrix's columns must be a multiple of.
    pub const fn column_multiple(self) -> usize {
        match self {
            Self::Nvfp4 => 16,
            Self::Int4 { .. } | Self::Mxfp4 => 32,
            Self::Fp8 { .. } | Self::Fp8Rows | Self::Int8 => 1,
        }
    }

    /// The size of this many codes.
    pub const fn code_bytes(self, count: usize) -> usize {
        if matches!(self, Self::Int4 { .. }) || self.is_fp4() { count / 2 } else { count }
    }

    /// The scale that a group's byte stands for in FP4.
    #[inline]
    pub const fn group_scale(self, byte: u8) -> f32 {
        if matches!(self, Self::Nvfp4) { e4m3(byte) } else { f32::from_bits((byte as u32) << 23) }
    }

    /// The scheme on a GPU, where no group crosses the edge of a tile. Longer groups repeat their scales.
    pub const fn packed(self) -> Self {
        match self {
            Self::Int4 { group, zero_points } => {
                Self::Int4 { group: 1 << (group | TILE).trailing_zeros(), zero_points }
            }
            other => other,
        }
    }

    /// What a tile takes on a GPU, and what each row takes besides. `strips.cuh` has the layout.
    pub const fn tile_and_row_bytes(self) -> (usize, usize) {
        let (scales, row) = match self.packed() {
            Self::Fp8 { .. } => (TILE, 0),
            Self::Fp8Rows => (0, 4),
            Self::Int4 { group, zero_points } => {
                let groups = TILE / group;
                (TILE * 2 * (groups + if zero_points { groups.div_ceil(4) } else { 0 }), 0)
            }
            Self::Nvfp4 => (TILE * TILE / 16, 4),
            Self::Mxfp4 => (TILE * TILE / 32, 4),
            Self::Int8 => (0, 8),
        };
        (self.code_bytes(TILE * TILE) + scales, row)
    }

    /// What a matrix takes on a GPU.
    pub const fn packed_bytes(self, rows: usize, columns: usize) -> usize {
        let (tile, row) = self.tile_and_row_bytes();
        rows.div_ceil(TILE) * (columns.div_ceil(TILE) * tile + TILE * row)
    }

    /// The bits that a dummy word may have. Without its top exponent bit, an FP8 code is under 2 and never NaN.
    pub const fn random_mask(self) -> u64 {
        if self.is_fp8() { 0xbfbf_bfbf_bfbf_bfbf } else { u64::MAX }
    }

    /// Bytes `8 * index..8 * index + 8` of dummy codes, little-endian.
    #[inline]
    pub const fn random_word(self, seed: u64, index: u64) -> u64 {
        mix(seed, index) & self.random_mask()
    }

    /// The least dummy group byte, and the random bits that are added to it: scales near 1, or zero points near 8.
    pub const fn random_group_bytes(self) -> (u8, u8) {
        match self {
            Self::Nvfp4 => (0x30, 15),
            Self::Mxfp4 => (126, 1),
            _ => (6, 3),
        }
    }

    /// Bytes `8 * index..8 * index + 8` of dummy group bytes, little-endian.
    #[inline]
    pub const fn random_group_word(self, seed: u64, index: u64) -> u64 {
        let (least, mask) = self.random_group_bytes();
        u64::from_le_bytes([least; 8]) + (mix(seed, index) & u64::from_le_bytes([mask; 8]))
    }

    /// The root mean square of dummy values whose [`Quantised::scales`] are 1.
    pub const fn random_magnitude(self) -> f32 {
        match self {
            Self::Fp8 { .. } | Self::Fp8Rows => 0.6,
            Self::Int4 { .. } => 4.6,
            Self::Nvfp4 => 3.4,
            Self::Mxfp4 => 2.3,
            Self::Int8 => 74.0,
        }
    }
}

impl Codes {
    fn byte(&self, at: usize, random_word: impl Fn(u64, u64) -> u64) -> u8 {
        match *self {
            Self::Stored(ref bytes) => bytes[at],
            Self::Random { seed } => random_word(seed, at as u64 / 8).to_le_bytes()[at % 8],
        }
    }

    fn fit(&self, len: usize) -> bool {
        !matches!(self, Self::Stored(bytes) if bytes.len() != len)
    }
}

impl Quantised {
    /// Element `index` of a matrix with this many columns.
    pub(crate) fn value(&self, columns: usize, index: usize) -> f32 {
        let (scheme, row, column) = (self.scheme, index / columns, index % columns);
        let byte = self.codes.byte(scheme.code_bytes(index), |seed, at| scheme.random_word(seed, at));
        let nibble = byte >> (index % 2 * 4) & 15;
        let group_byte = match (&self.group_bytes, scheme.byte_group()) {
            (Some(bytes), Some(group)) => {
                let at = row * columns.div_ceil(group) + column / group;
                bytes.byte(at, |seed, at| scheme.random_group_word(seed, at))
            }
            _ => 8,
        };
        let (height, width) = scheme.block(columns);
        let scale = self.scales.value(row / height * self.scales.columns + column / width);
        match scheme {
            Scheme::Fp8 { .. } | Scheme::Fp8Rows => e4m3(byte) * scale,
            Scheme::Int4 { .. } => (f32::from(nibble) - f32::from(group_byte)) * scale,
            Scheme::Nvfp4 | Scheme::Mxfp4 => E2M1[usize::from(nibble)] * (scheme.group_scale(group_byte) * scale),
            Scheme::Int8 => f32::from(byte.cast_signed()) * scale,
        }
    }

    /// Whether the codes and scales are those of a matrix of this shape.
    pub(crate) fn fits(&self, rows: usize, columns: usize) -> bool {
        let scheme = self.scheme;
        let group_bytes = rows.saturating_mul(scheme.row_group_bytes(columns));
        columns > 0
            && columns.is_multiple_of(scheme.column_multiple())
            && !matches!(scheme, Scheme::Int4 { group, .. } if !group.is_multiple_of(SMALLEST_GROUP))
            && self.codes.fit(scheme.code_bytes(rows.saturating_mul(columns)))
            && self.group_bytes.as_ref().map_or(group_bytes == 0, |bytes| group_bytes > 0 && bytes.fit(group_bytes))
            && (self.scales.rows, self.scales.columns) == scheme.blocks(rows, columns)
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
