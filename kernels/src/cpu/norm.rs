//! Normalising one row.

/// Independent partial sums, so that the compiler may vectorise.
const LANES: usize = 16;

#[inline]
fn mean_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for vector in vectors {
        sums.iter_mut().zip(vector).for_each(|(sum, &value)| *sum += term(value));
    }
    (sums.iter().sum::<f32>() + rest.iter().map(|&value| term(value)).sum::<f32>()) / values.len() as f32
}

pub(super) fn rms_norm(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let scale = inverse_rms(x, eps);
    out.iter_mut().zip(x).zip(weight).for_each(|((out, value), weight)| *out = value * scale * weight);
}

pub(super) fn rms_norm_in_place(x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = inverse_rms(x, eps);
    x.iter_mut().zip(weight).for_each(|(value, weight)| *value = *value * scale * weight);
}

pub(super) fn layer_norm(x: &[f32], weight: &[f32], bias: &[f32], eps: f32, out: &mut [f32]) {
    let mean = mean_of(x, |value| value);
    let scale = (mean_of(x, |value| (value - mean) * (value - mean)) + eps).sqrt().recip();
    for (((out, value), weight), bias) in out.iter_mut().zip(x).zip(weight).zip(bias) {
        *out = (value - mean) * scale * weight + bias;
    }
}

/// It has no early exit, so that the compiler may vectorise.
pub(super) fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// `sum += factor * values`.
pub(super) fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub(super) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

pub(super) fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// What an RMSNorm multiplies `x` by, before its weight.
pub(super) fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    (mean_of(x, |value| value * value) + eps).sqrt().recip()
}
