//! The inner loops, each written once over [`Vector`] and compiled for every instruction set.
//!
//! Within one instruction set, every output value is computed by the same operations in the same order whatever else
//! is computed with it. That is what makes a token's result independent of its batch and of the thread count.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod coded;
mod combine;
mod exp;
#[cfg(target_arch = "x86_64")]
mod fixed;
mod format;
mod int8;
mod portable;
mod product;

use std::ops::Range;

use baton_weights::StaticScale;

use super::grid::{Grid, GridMut};
use super::threads::Threads;
pub(super) use coded::Coded;
pub(super) use format::{Stored, to_bf16};
pub(super) use int8::{INT8_COLUMNS_MAX, Rounded};
use portable::Portable;
pub(super) use product::TILE_ROWS;

/// `N` floats in a register.
trait Vector<const N: usize>: Copy {
    fn splat(value: f32) -> Self;
    fn load(values: &[f32; N]) -> Self;
    fn load_f32(bytes: &[[u8; 4]; N]) -> Self;
    fn load_bf16(bytes: &[[u8; 2]; N]) -> Self;
    fn load_f16(bytes: &[[u8; 2]; N]) -> Self;
    /// FP8 codes over 256, which is what their bits mean in f16. A NaN code may become a number.
    fn load_fp8(codes: &[u8; N]) -> Self;
    fn load_i8(codes: &[u8; N]) -> Self;
    /// The halves of the first `N / 2` bytes, low before high, each less 8.
    fn load_nibbles(codes: &[u8]) -> Self;
    /// The same halves, as e2m1.
    fn load_fp4(codes: &[u8]) -> Self;
    fn lanes(self) -> [f32; N];

    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self * factor + term`, fused where the processor can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// Gives `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// Gives `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// Moves each lane's lowest bits into its exponent.
    fn shift_to_exponent(self) -> Self;
    /// Takes each lane's bits as an integer, and adds to it the products of two inputs with two signed bytes.
    fn add_pair_products(self, x: &[[i16; 2]; N], codes: &[[u8; 2]; N]) -> Self;
    /// The sum of each vector's lanes, taken in the same order for all four.
    fn sums(vectors: [Self; 4]) -> [f32; 4];
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Detected),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Detected),
}

impl Isa {
    /// From the slowest to the fastest.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let detected = [avx2::Detected::new().map(Self::Avx2), avx512::Detected::new().map(Self::Avx512)];
        #[cfg(not(target_arch = "x86_64"))]
        let detected = [None];
        [Self::Portable].into_iter().chain(detected.into_iter().flatten())
    }

    pub(super) fn best() -> Self {
        Self::available().last().unwrap_or(Self::Portable)
    }

    /// `out = x wᵀ`. All but outliers are in fixed point if [`fixed_units`] gave `w` any units.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub(super) fn quick_product(self, x: Grid, w: Stored, units: &[f32], out: GridMut) {
        #[cfg(target_arch = "x86_64")]
        if matches!(self, Self::Avx512(_)) && !units.is_empty() {
            return fixed::product(self, x, w, units, out);
        }
        self.product(x, w, out);
    }
}

/// What [`Isa::quick_product`] needs for each row of `w`, or nothing if it leaves `w` to float32.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn fixed_units(w: Stored, threads: &mut Threads) -> Vec<f32> {
    #[cfg(target_arch = "x86_64")]
    if fixed::suits(w) {
        return fixed::units(w, threads);
    }
    Vec::new()
}

/// Makes each generic kernel a method of [`Isa`]. Kernels and all that they call are `inline(always)`, so that they
/// are compiled with the features of the function made here.
macro_rules! kernels {
    ($($(#[$doc:meta])* fn $module:ident::$name:ident($($arg:ident: $type:ty),*) $(-> $output:ty)?;)*) => {
        #[allow(unsafe_code)]
        impl Isa {$(
            $(#[$doc])*
            pub(super) fn $name(self, $($arg: $type),*) $(-> $output)? {
                match self {
                    Self::Portable => $module::$name::<4, Portable>($($arg),*),
                    #[cfg(target_arch = "x86_64")]
                    Self::Avx2(_) => {
                        #[target_feature(enable = "avx2,fma,f16c")]
                        fn run($($arg: $type),*) $(-> $output)? {
                            $module::$name::<8, avx2::Avx2>($($arg),*)
                        }
                        // SAFETY: a `Detected` proves that the processor has these features.
                        unsafe { run($($arg),*) }
                    }
                    #[cfg(target_arch = "x86_64")]
                    Self::Avx512(_) => {
                        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq")]
                        fn run($($arg: $type),*) $(-> $output)? {
                            $module::$name::<16, avx512::Avx512>($($arg),*)
                        }
                        // SAFETY: as above.
                        unsafe { run($($arg),*) }
                    }
                }
            }
        )*}
    };
}

kernels! {
    /// `out = x wᵀ`.
    fn product::product(x: Grid, w: Stored, out: GridMut);
    /// `out += x w`.
    fn combine::combine(x: Grid, w: Stored, out: GridMut);
    /// `out = x wᵀ`.
    fn coded::coded_product(x: Grid, w: Coded, out: GridMut);
    /// `out += x w`.
    fn coded::coded_combine(x: Grid, w: Coded, out: GridMut);
    /// Rounds to int8, with a fixed scale or else with one for each row.
    fn int8::round(x: Grid, fixed: Option<StaticScale>) -> Rounded;
    /// `out = x wᵀ` for some rows of `x`, and int8 weights.
    fn int8::int8_product(x: &Rounded, rows: Range<usize>, w: Coded, out: GridMut);
    /// Converts one row to float32.
    fn format::widen(w: Stored, row: usize, out: &mut [f32]);
    /// The largest value that is a number, or negative infinity.
    fn exp::peak(values: &[f32]) -> f32;
    /// Replaces each value with `exp((value - peak) * scale)`, and returns their sum.
    fn exp::exponentiate(values: &mut [f32], peak: f32, scale: f32) -> f32;
    /// `out = silu(gate) * up`.
    fn exp::swiglu(gate: &[f32], up: &[f32], out: &mut [f32]);
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    avx2::prefetch(address);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
