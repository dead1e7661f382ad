//! The exponential, and the softmax and SiLU steps that are made of it.

use std::f32::consts::LOG2_E;

use super::Vector;

/// Good to a few units in the last place. It gives 0 from -88 down, stops growing at 88, and keeps NaN.
#[inline(always)]
fn exp<const N: usize, V: Vector<N>>(x: V) -> V {
    // Adding this rounds to an integer, and leaves that plus the exponent's bias in the lowest bits.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    // The first part has few enough bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = V::splat(88.0).min(V::splat(-88.0).max(x));
    let rounded = x.mul_add(V::splat(LOG2_E), V::splat(ROUND));
    let twos = rounded.add(V::splat(-ROUND));
    let rest = twos.mul_add(V::splat(-LN_2[1]), twos.mul_add(V::splat(-LN_2[0]), x));
    let mut series = V::splat(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = series.mul_add(rest, V::splat(coefficient));
    }
    series.mul(rounded.shift_to_exponent())
}

/// Fewer than `N` values, followed by `filler`.
#[inline(always)]
fn padded<const N: usize, V: Vector<N>>(values: &[f32], filler: f32) -> V {
    let mut lanes = [filler; N];
    lanes[..values.len()].copy_from_slice(values);
    V::load(&lanes)
}

#[inline(always)]
pub(super) fn peak<const N: usize, V: Vector<N>>(values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks::<N>();
    let mut peaks = V::splat(f32::NEG_INFINITY);
    for vector in vectors {
        peaks = V::load(vector).max(peaks);
    }
    let larger = |peak: f32, &value: &f32| if value > peak { value } else { peak };
    rest.iter().fold(peaks.lanes().iter().fold(f32::NEG_INFINITY, larger), larger)
}

#[inline(always)]
pub(super) fn exponentiate<const N: usize, V: Vector<N>>(values: &mut [f32], peak: f32, scale: f32) -> f32 {
    let (vectors, rest) = values.as_chunks_mut::<N>();
    let (shift, scale, mut total) = (V::splat(-peak), V::splat(scale), V::splat(0.0));
    for vector in vectors {
        let weights = exp(V::load(vector).add(shift).mul(scale));
        *vector = weights.lanes();
        total = total.add(weights);
    }
    if !rest.is_empty() {
        let weights = exp(padded::<N, V>(rest, f32::NEG_INFINITY).add(shift).mul(scale));
        rest.copy_from_slice(&weights.lanes()[..rest.len()]);
        total = total.add(weights);
    }
    V::sums([total; 4])[0]
}

#[inline(always)]
pub(super) fn swiglu<const N: usize, V: Vector<N>>(gate: &[f32], up: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn apply<const N: usize, V: Vector<N>>(gate: V, up: V) -> [f32; N] {
        gate.div(exp(gate.mul(V::splat(-1.0))).add(V::splat(1.0))).mul(up).lanes()
    }

    assert!(gate.len() == out.len() && up.len() == out.len());
    let ((gate, gate_rest), (up, up_rest)) = (gate.as_chunks::<N>(), up.as_chunks::<N>());
    let (out, rest) = out.as_chunks_mut::<N>();
    for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
        *out = apply(V::load(gate), V::load(up));
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&apply::<N, V>(padded(gate_rest, 0.0), padded(up_rest, 0.0))[..rest.len()]);
    }
}
