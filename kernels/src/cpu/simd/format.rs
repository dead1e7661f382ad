//! Reading weights and cache rows in the type that they are stored in.

use std::ops::Range;

use baton_weights::Dtype;

use super::{Vector, prefetch};
use crate::cpu::grid::Grid;

pub(super) const LINE_BYTES: usize = 64;

/// One tile of a product. Fetching further ahead measured no faster.
const ROWS_AHEAD: usize = 4;

/// A matrix of little-endian values, aligned or not.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Stored<'a> {
    pub dtype: Dtype,
    pub bytes: Grid<'a, u8>,
    /// As kernels read each byte they fetch the one this far on. Spread out so, fetching hides behind the arithmetic.
    pub(super) ahead: usize,
}

impl<'a> Stored<'a> {
    /// A matrix that is read from its first row to its last.
    #[inline(always)]
    pub(in crate::cpu) fn new(dtype: Dtype, bytes: Grid<'a, u8>) -> Self {
        Self { dtype, bytes, ahead: bytes.address(ROWS_AHEAD).addr().wrapping_sub(bytes.address(0).addr()) }
    }

    /// Has kernels fetch `next`, which is laid out alike, while they read this.
    pub(in crate::cpu) fn followed_by(self, next: Self) -> Self {
        Self { ahead: next.bytes.address(0).addr().wrapping_sub(self.bytes.address(0).addr()), ..self }
    }

    #[inline(always)]
    pub(in crate::cpu) fn rows(self) -> usize {
        self.bytes.rows()
    }

    #[inline(always)]
    pub(in crate::cpu) fn columns(self) -> usize {
        self.bytes.columns() >> self.size_log2()
    }

    #[inline(always)]
    pub(in crate::cpu) fn slice_rows(self, rows: Range<usize>) -> Self {
        Self { bytes: self.bytes.slice_rows(rows), ..self }
    }

    #[inline(always)]
    pub(in crate::cpu) fn slice_columns(self, columns: Range<usize>) -> Self {
        let shift = self.size_log2();
        Self { bytes: self.bytes.slice_columns(columns.start << shift..columns.end << shift), ..self }
    }

    #[inline(always)]
    fn size_log2(self) -> u32 {
        if matches!(self.dtype, Dtype::F32) { 2 } else { 1 }
    }

    /// To be called as byte `offset` of `row` is read, once for each cache line.
    #[inline(always)]
    pub(super) fn fetch_ahead(self, row: usize, offset: usize) {
        prefetch(self.bytes.address(row).wrapping_add(self.ahead).wrapping_add(offset));
    }
}

impl<'a> From<Grid<'a>> for Stored<'a> {
    #[inline(always)]
    fn from(grid: Grid<'a>) -> Self {
        const { assert!(cfg!(target_endian = "little"), "activations are read as little-endian values") };
        Self { dtype: Dtype::F32, bytes: grid.bytes(), ahead: 0 }
    }
}

/// A [`Dtype`], known when compiling.
pub(super) trait Format {
    type Bytes: Copy + 'static;

    fn split(row: &[u8]) -> &[Self::Bytes];
    fn value(bytes: Self::Bytes) -> f32;
    fn load<const N: usize, V: Vector<N>>(bytes: &[Self::Bytes; N]) -> V;
}

macro_rules! format_of {
    ($name:ident, $size:literal, $load:ident, |$bytes:ident| $value:expr) => {
        pub(super) struct $name;

        impl Format for $name {
            type Bytes = [u8; $size];

            #[inline(always)]
            fn split(row: &[u8]) -> &[Self::Bytes] {
                row.as_chunks().0
            }

            #[inline(always)]
            fn value($bytes: Self::Bytes) -> f32 {
                $value
            }

            #[inline(always)]
            fn load<const N: usize, V: Vector<N>>(bytes: &[Self::Bytes; N]) -> V {
                V::$load(bytes)
            }
        }
    };
}

format_of!(Bf16, 2, load_bf16, |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16));
format_of!(F16, 2, load_f16, |bytes| half::f16::from_le_bytes(bytes).to_f32_const());
format_of!(F32, 4, load_f32, |bytes| f32::from_le_bytes(bytes));

/// Rounds to the nearest bf16, and to the even one in a tie. Unlike `half`'s, it has no branch to mispredict.
#[inline]
pub(in crate::cpu) fn to_bf16(value: f32) -> [u8; 2] {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 0x40_0000 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
    ((rounded >> 16) as u16).to_le_bytes()
}

#[inline(always)]
pub(super) fn widen<const N: usize, V: Vector<N>>(w: Stored, row: usize, out: &mut [f32]) {
    assert_eq!(w.columns(), out.len());
    match w.dtype {
        Dtype::Bf16 => widen_as::<N, V, Bf16>(w.bytes.row(row), out),
        Dtype::F16 => widen_as::<N, V, F16>(w.bytes.row(row), out),
        Dtype::F32 => widen_as::<N, V, F32>(w.bytes.row(row), out),
    }
}

#[inline(always)]
fn widen_as<const N: usize, V: Vector<N>, F: Format>(row: &[u8], out: &mut [f32]) {
    let ((vectors, rest), (out, out_rest)) = (F::split(row).as_chunks::<N>(), out.as_chunks_mut::<N>());
    for (out, bytes) in out.iter_mut().zip(vectors) {
        *out = F::load::<N, V>(bytes).lanes();
    }
    for (out, bytes) in out_rest.iter_mut().zip(rest) {
        *out = F::value(*bytes);
    }
}
