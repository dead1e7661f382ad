//! The mathematics, written plainly in float64.

use super::*;
use crate::cpu::fp8;

pub(super) fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

pub(super) fn softmax(scores: &[f64]) -> Vec<f64> {
    let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
    scores.iter().map(|score| (score - peak).exp() / total).collect()
}

/// Indices from the highest score to the lowest, the lower index first in a tie.
pub(super) fn ranking(scores: &[f64]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..scores.len()).collect();
    indices.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
    indices
}

pub(super) fn rms_norm(x: &[f64], weight: &[f64], eps: f64) -> Vec<f64> {
    let root = (dot(x, x) / x.len() as f64 + eps).sqrt();
    x.iter().zip(weight).map(|(x, weight)| x / root * weight).collect()
}

pub(super) fn layer_norm(x: &[f64], weight: &[f64], bias: &[f64]) -> Vec<f64> {
    let mean = x.iter().sum::<f64>() / x.len() as f64;
    let centred: Vec<f64> = x.iter().map(|x| x - mean).collect();
    rms_norm(&centred, weight, 1e-6).iter().zip(bias).map(|(x, bias)| x + bias).collect()
}

pub(super) fn rotate(rope: &Rope, interleaved: bool, position: usize, x: &[f64]) -> Vec<f64> {
    let mut out = x.to_vec();
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (a, b) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + rope.frequencies.len()) };
        let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
        out[a] = (x[a] * cos - x[b] * sin) * f64::from(rope.amplitude);
        out[b] = (x[b] * cos + x[a] * sin) * f64::from(rope.amplitude);
    }
    out
}

pub(super) fn hadamard(x: &[f64]) -> Vec<f64> {
    let signed =
        |row: usize, column: usize| if (row & column).count_ones().is_multiple_of(2) { x[column] } else { -x[column] };
    (0..x.len())
        .map(|row| (0..x.len()).map(|column| signed(row, column)).sum::<f64>() / (x.len() as f64).sqrt())
        .collect()
}

pub(super) fn fp8_scale(x: &[f64], power_of_two: bool) -> f64 {
    let scale = x.iter().fold(1e-4, |peak, x| x.abs().max(peak)) / 448.0;
    if power_of_two { scale.log2().ceil().exp2() } else { scale }
}

pub(super) fn through_fp8(x: &[f64], power_of_two: bool) -> Vec<f64> {
    let scale = fp8_scale(x, power_of_two);
    x.iter().map(|x| f64::from(fp8::decode(fp8::encode((x / scale) as f32))) * scale).collect()
}

/// One head's attention over pairs of a key and a value.
pub(super) fn attend(query: &[f64], scale: f32, cached: &[(&[f64], &[f64])]) -> Vec<f64> {
    let weights = softmax(&cached.iter().map(|(key, _)| dot(query, key) * f64::from(scale)).collect::<Vec<_>>());
    let column = |column: usize| cached.iter().zip(&weights).map(|((_, value), weight)| value[column] * weight).sum();
    (0..cached[0].1.len()).map(column).collect()
}
