//! A residual of several streams.

use super::batch::Batch;
use super::context::Context;
use super::grid::{Grid, GridMut};
use super::matrix::Matrix;
use super::memory::Tensor;
use super::norm::{add_scaled, inverse_rms, rms_norm, rms_norm_in_place, sigmoid};
use super::sized;
use crate::{Result, StreamWeights, StreamsSpec};

pub(super) struct Streams {
    spec: StreamsSpec,
    /// The weights that the last block made for each row: for reading, for adding, and for mixing.
    weights: Vec<f32>,
}

impl Streams {
    pub(super) fn new(spec: StreamsSpec) -> Self {
        Self { spec, weights: Vec::new() }
    }

    fn width(&self) -> usize {
        self.spec.count * self.spec.width
    }

    pub(super) fn start(
        &self,
        context: &mut Context,
        batch: &Batch,
        x: &Tensor,
        earlier: Option<Grid>,
        streams: &mut Tensor,
    ) -> Result<()> {
        let x = x.read(batch.len(), self.spec.width)?;
        context.for_each_row(streams.write(batch.len(), self.width())?, |row, streams| {
            streams.chunks_mut(self.spec.width).for_each(|stream| stream.copy_from_slice(x.row(row)));
            if let Some(earlier) = earlier {
                add_scaled(streams, 1.0, earlier.row(batch.sources[row]));
            }
        });
        Ok(())
    }

    pub(super) fn read(
        &mut self,
        context: &mut Context,
        rows: usize,
        streams: &Tensor,
        weights: StreamWeights<Matrix, Vec<f32>>,
        x: &mut Tensor,
    ) -> Result<()> {
        let (spec @ StreamsSpec { count, width, norm_eps, eps, .. }, len) = (self.spec, weights.logits.rows);
        let (streams, norm) = (streams.read(rows, self.width())?, sized(weights.norm, width)?);
        let (biases, scales) = sized(weights.constants, len + if len == count { 1 } else { 3 })?.split_at(len);
        self.weights.resize(rows * len, 0.0);
        context.linear(streams, weights.logits, GridMut::new(&mut self.weights, rows, len, len));
        context.for_each_row(GridMut::new(&mut self.weights, rows, len, len), |row, logits| {
            let scale = inverse_rms(streams.row(row), norm_eps);
            for (index, logit) in logits.iter_mut().enumerate() {
                let kind = (index / count).min(2);
                let value = *logit * scale * scales[kind] + biases[index];
                *logit = [sigmoid(value) + eps, 2.0 * sigmoid(value), value][kind];
            }
            if len > count {
                balance(spec, &mut logits[2 * count..]);
            }
        });
        context.for_each_row(x.write(rows, width)?, |row, x| {
            x.fill(0.0);
            for (stream, &weight) in streams.row(row).chunks(width).zip(&self.weights[row * len..]) {
                add_scaled(x, weight, stream);
            }
            rms_norm_in_place(x, norm, norm_eps);
        });
        Ok(())
    }

    pub(super) fn write(&self, context: &mut Context, rows: usize, streams: &mut Tensor, x: &Tensor) -> Result<()> {
        let (StreamsSpec { count, width, .. }, len) = (self.spec, self.spec.logits());
        let (x, weights) = (x.read(rows, width)?, sized(&self.weights, rows * len)?);
        context.for_each_row(streams.edit(rows, self.width())?, |row, streams| {
            let (before, (adding, mixing)) = (streams.to_vec(), weights[row * len + count..].split_at(count));
            for (to, stream) in streams.chunks_mut(width).enumerate() {
                stream.fill(0.0);
                for (from, old) in before.chunks(width).enumerate() {
                    add_scaled(stream, mixing[from * count + to], old);
                }
                add_scaled(stream, adding[to], x.row(row));
            }
        });
        Ok(())
    }

    pub(super) fn norm(
        &self,
        context: &mut Context,
        rows: usize,
        streams: &Tensor,
        weight: &[f32],
        out: &mut Tensor,
    ) -> Result<()> {
        let StreamsSpec { width, norm_eps, .. } = self.spec;
        let (streams, weight) = (streams.read(rows, self.width())?, sized(weight, width)?);
        context.for_each_row(out.write(rows, self.width())?, |row, out| {
            for (stream, out) in streams.row(row).chunks(width).zip(out.chunks_mut(width)) {
                rms_norm(stream, weight, norm_eps, out);
            }
        });
        Ok(())
    }
}

/// Turns a square of logits into weights whose rows and columns each add up to about 1, by Sinkhorn's iteration.
fn balance(StreamsSpec { count, eps, iterations, .. }: StreamsSpec, matrix: &mut [f32]) {
    for row in matrix.chunks_mut(count) {
        let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter_mut().for_each(|value| *value = (*value - peak).exp());
        let sum: f32 = row.iter().sum();
        row.iter_mut().for_each(|value| *value = *value / sum + eps);
    }
    for iteration in 0..iterations {
        for row in matrix.chunks_mut(count).filter(|_| iteration > 0) {
            let sum = row.iter().sum::<f32>() + eps;
            row.iter_mut().for_each(|value| *value /= sum);
        }
        for column in 0..count {
            let sum = matrix[column..].iter().step_by(count).sum::<f32>() + eps;
            matrix[column..].iter_mut().step_by(count).for_each(|value| *value /= sum);
        }
    }
}
