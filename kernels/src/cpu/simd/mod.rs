//! The inner loops, each written once over [`Vector`] and compiled for every instruction set.
//!
//! Within one instruction set, every output value is computed by the same operations in the same order whatever else
//! is computed with it. That is what makes a token's result independent of its batch and of the thread count.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod combine;
mod exp;
mod format;
mod portable;
mod product;

use super::grid::{Grid, GridMut};
pub(super) use format::{Stored, to_bf16};
use portable::Portable;
pub(super) use product::TILE_ROWS;

/// `N` floats in a register.
trait Vector<const N: usize>: Copy {
    fn splat(value: f32) -> Self;
    fn load(values: &[f32; N]) -> Self;
    fn load_f32(bytes: &[[u8; 4]; N]) -> Self;
    fn load_bf16(bytes: &[[u8; 2]; N]) -> Self;
    fn load_f16(bytes: &[[u8; 2]; N]) -> Self;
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
    /// The sum of each vector's lanes, taken in the same order for all four.
    fn sums(vectors: [Self; 4]) -> [f32; 4];
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Detected),
}

impl Isa {
    pub(super) fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(detected) = avx2::Detected::new() {
            return Self::Avx2(detected);
        }
        Self::Portable
    }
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
