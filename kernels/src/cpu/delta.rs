//! Gated delta layers, a token at a time. A chunk does exactly what its decodes would.

use super::batch::{Batch, Run};
use super::cache::{narrow, widen};
use super::context::Context;
use super::grid::{Grid, GridMut};
use super::memory::{Scratch, Tensor};
use super::norm::{rms_norm_in_place, sigmoid, softplus};
use super::simd::Isa;
use super::sized;
use super::state::State;
use crate::{DeltaSpec, DeltaWeights, Result};

/// The parts of the layer's state.
const MATRICES: usize = 0;
const UPDATES: usize = 1;
const POSITIONS: usize = 2;
const INPUTS: usize = 3;

/// Is added to the squared length of a query or a key.
const LENGTH_EPS: f32 = 1e-6;

/// Where one value head's inputs start in a row.
struct Columns {
    query: usize,
    key: usize,
    value: usize,
    gate: usize,
    beta: usize,
    decay: usize,
}

impl Columns {
    fn of(spec: &DeltaSpec, head: usize, by_key_head: bool) -> Self {
        let DeltaSpec { heads, key_heads, key_size, value_size, .. } = *spec;
        let (group, scalars) = (heads / key_heads, spec.channels() + spec.values());
        let (key_head, member) = (head / group, head % group);
        if by_key_head {
            let (query, beta) =
                (key_head * 2 * (key_size + group * value_size), scalars + 2 * group * key_head + member);
            let value = query + 2 * key_size + member * value_size;
            return Self {
                query,
                key: query + key_size,
                value,
                gate: value + group * value_size,
                beta,
                decay: beta + group,
            };
        }
        Self {
            query: key_head * key_size,
            key: (key_heads + key_head) * key_size,
            value: 2 * key_heads * key_size + head * value_size,
            gate: spec.channels() + head * value_size,
            beta: scalars + head,
            decay: scalars + heads + head,
        }
    }
}

#[derive(Clone, Copy)]
struct Layer<'a> {
    isa: Isa,
    spec: DeltaSpec,
    batch: &'a Batch,
    state: State<'a>,
    inputs: Grid<'a>,
    convolution: &'a [f32],
    decay: &'a [f32],
    norm: &'a [f32],
}

pub(super) fn run(
    context: &mut Context,
    batch: &Batch,
    state: State,
    spec: DeltaSpec,
    inputs: &Tensor,
    weights: DeltaWeights<Vec<f32>>,
    out: &mut Tensor,
) -> Result<()> {
    let layer = Layer {
        isa: context.isa,
        spec,
        batch,
        state,
        inputs: inputs.read(batch.len(), spec.input_width())?,
        convolution: sized(weights.convolution, spec.channels() * spec.taps)?,
        decay: sized(weights.decay, 2 * spec.heads)?,
        norm: sized(weights.norm, spec.value_size)?,
    };
    let (channels, mut out) = (spec.channels(), out.write(batch.len(), spec.values())?);
    let mut mixed = vec![0.0; batch.len() * channels];
    for run in &batch.runs {
        layer.convolve(context, run, &mut mixed[run.first_row * channels..][..run.rows * channels]);
    }
    let mixed = Grid::new(&mixed, batch.len(), channels, channels);
    let heads = batch.runs.iter().flat_map(move |run| {
        out.take_rows(run.rows).column_blocks(spec.value_size).enumerate().map(move |(head, out)| (run, head, out))
    });
    context.threads.for_each(4 * batch.len() * spec.key_size * spec.values(), heads, |(run, head, out), scratch| {
        layer.run_head(run, head, mixed, out, scratch);
    });
    Ok(())
}

impl Layer<'_> {
    /// Fills `mixed` with a run's rows of `[queries | keys | values]`.
    fn convolve(self, context: &mut Context, run: &Run, mixed: &mut [f32]) {
        let DeltaSpec { heads, key_heads, key_size, value_size, taps, .. } = self.spec;
        let (channels, dtype) = (self.spec.channels(), self.state.dtype);
        for head in 0..heads {
            let (from, to) =
                (Columns::of(&self.spec, head, self.spec.by_key_head), Columns::of(&self.spec, head, false));
            let parts =
                [(from.query, to.query, key_size), (from.key, to.key, key_size), (from.value, to.value, value_size)];
            for (row, out) in (run.first_row..).zip(mixed.chunks_mut(channels)) {
                for (from, to, len) in parts {
                    out[to..][..len].copy_from_slice(&self.inputs.row(row)[from..][..len]);
                }
            }
        }
        let fresh = Grid::new(mixed, run.rows, channels, channels);
        let history = self.state.extend(
            run,
            INPUTS,
            taps - 1,
            fresh,
            |row, bytes| narrow(dtype, row, bytes),
            |bytes, row| widen(dtype, bytes, row),
        );

        let ones = vec![1.0; channels];
        context.for_each_row(GridMut::new(mixed, run.rows, channels, channels), |row, out| {
            let end = run.start + row + 1;
            let (seen, mut sums) = (history.rows(end.saturating_sub(taps)..end), vec![0.0; channels]);
            for (index, tap) in (taps - seen.rows()..taps).enumerate() {
                let terms = seen.row(index).iter().zip(self.convolution.chunks(taps));
                sums.iter_mut().zip(terms).for_each(|(sum, (input, weights))| *sum += input * weights[tap]);
            }
            self.isa.swiglu(&sums, &ones, out);
            for (head, values) in out.chunks_mut(key_size).take(2 * key_heads).enumerate() {
                let length = (values.iter().map(|value| value * value).sum::<f32>() + LENGTH_EPS).sqrt();
                let scale = if head < key_heads { length * (key_size as f32).sqrt() } else { length }.recip();
                values.iter_mut().for_each(|value| *value *= scale);
            }
        });
    }

    fn run_head(self, run: &Run, head: usize, mixed: Grid, out: GridMut, scratch: &mut Scratch) {
        let Self { spec, state, .. } = self;
        let (DeltaSpec { key_size, value_size, .. }, len, slot) = (spec, spec.update_len(), run.slot);
        let [mut matrix, mut update, mut recalled] =
            scratch.grids([(1, key_size * value_size), (1, len), (1, value_size)]);
        let (matrix, update) = (matrix.row(0), update.row(0));
        update.fill(0.0);
        let mut stands_at = [0.0];
        state.read(slot, MATRICES, (head, 0), matrix);
        state.read(slot, POSITIONS, (head, 0), &mut stands_at);
        let stands_at = (stands_at[0] as usize).min(run.start);
        let kept_at = if run.decodes { stands_at.max(run.start.saturating_sub(1)) } else { run.start + run.rows };
        let apply = |matrix: &mut [f32], update: &[f32], position: usize| {
            let (key, change, decay) =
                (&update[..key_size], &update[key_size..][..value_size], update[key_size + value_size]);
            for (row, key) in matrix.chunks_mut(value_size).zip(key) {
                row.iter_mut().zip(change).for_each(|(value, change)| *value = decay * *value + key * change);
            }
            if position + 1 == kept_at {
                state.write(slot, MATRICES, (head, 0), matrix);
                state.write(slot, POSITIONS, (head, 0), &[kept_at as f32]);
            }
        };
        for position in stands_at..run.start {
            state.read(slot, UPDATES, (position, head * len), update);
            apply(matrix, update, position);
        }

        let (given, own) = (Columns::of(&spec, head, spec.by_key_head), Columns::of(&spec, head, false));
        for ((mut out, row), position) in out.row_blocks(1).zip(run.first_row..).zip(run.start..) {
            let (inputs, mixed) = (self.inputs.row(row), mixed.slice_rows(row..row + 1));
            let [query, key] = [own.query, own.key].map(|first| mixed.slice_columns(first..first + key_size));
            let beta = sigmoid(inputs[given.beta]);
            let decay = (-self.decay[head].exp() * softplus(inputs[given.decay] + self.decay[spec.heads + head])).exp();
            recalled.clear();
            self.isa.combine(key, Grid::new(matrix, key_size, value_size, value_size).into(), recalled.reborrow());
            update[..key_size].copy_from_slice(key.row(0));
            let pairs = mixed.row(0)[own.value..].iter().zip(recalled.row(0));
            update[key_size..]
                .iter_mut()
                .zip(pairs)
                .for_each(|(change, (value, known))| *change = beta * (value - decay * *known));
            update[key_size + value_size] = decay;
            if run.decodes {
                state.write(slot, UPDATES, (position, head * len), update);
            }
            apply(matrix, update, position);

            recalled.clear();
            self.isa.combine(query, Grid::new(matrix, key_size, value_size, value_size).into(), recalled.reborrow());
            rms_norm_in_place(recalled.row(0), self.norm, spec.norm_eps);
            self.isa.swiglu(&inputs[given.gate..][..value_size], recalled.row(0), out.row(0));
            self.batch.check_finite(row, out.row(0));
        }
    }
}
