//! A vision tower's operations, on as many threads again as the steps have.

use std::f64::consts::FRAC_1_SQRT_2;

use baton_pages::CacheDtype;

use super::context::Context;
use super::matrix::Matrix;
use super::memory::Tensor;
use super::norm::{add_scaled, layer_norm};
use super::simd::{Isa, TILE_ROWS};
use super::sized;
use super::softmax::Softmax;
use crate::{Gelu, Result, Taps, TowerDevice, TowerSpec};

/// The most queries of one head in a task.
const TASK_ROWS: usize = 32 * TILE_ROWS;

pub struct Tower {
    context: Context,
    spec: TowerSpec,
    cos_sin: Vec<[f32; 2]>,
}

impl Tower {
    pub(super) fn new(steps: &Context, spec: TowerSpec) -> Result<Self> {
        let context = Context::new(steps.isa, steps.threads.count(), CacheDtype::Float32)?;
        Ok(Self { context, spec, cos_sin: Vec::new() })
    }
}

impl TowerDevice for Tower {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Tensor = Tensor;

    fn tensor(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::new(rows, width)
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Tensor) -> Result<()> {
        let rows = out.write(values.len() / width, width)?.into_rows();
        rows.zip(values.chunks(width)).for_each(|(out, row)| out.copy_from_slice(row));
        Ok(())
    }

    fn read(&mut self, rows: usize, x: &Tensor, into: &mut Vec<u8>) -> Result<()> {
        let x = x.read(rows, x.width())?;
        into.extend((0..rows).flat_map(|row| x.row(row)).flat_map(|value| value.to_le_bytes()));
        Ok(())
    }

    fn add_positions(&mut self, taps: &[Taps], table: &Matrix, x: &mut Tensor) -> Result<()> {
        let mut position = vec![0.0; table.columns];
        for (values, taps) in x.edit(taps.len(), table.columns)?.into_rows().zip(taps) {
            for &(row, weight) in taps {
                table.read_row(self.context.isa, row as usize, &mut position)?;
                add_scaled(values, weight, &position);
            }
        }
        Ok(())
    }

    fn set_rope(&mut self, cos_sin: Vec<[f32; 2]>) -> Result<()> {
        self.cos_sin = cos_sin;
        Ok(())
    }

    fn linear(
        &mut self,
        rows: usize,
        x: &Tensor,
        w: &Matrix,
        bias: Option<&Vec<f32>>,
        gelu: Option<Gelu>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (isa, bias) = (self.context.isa, bias.map(|bias| sized(bias, w.rows)).transpose()?);
        self.context.linear(x.read(rows, w.columns)?, w, out.write(rows, w.rows)?);
        self.context.for_each_row(out.edit(rows, w.rows)?, |_, values| {
            add_scaled(values, 1.0, bias.unwrap_or_default());
            match gelu {
                Some(Gelu::Exact) => values.iter_mut().for_each(|value| *value *= normal_below(*value)),
                Some(Gelu::Tanh) => tanh_gelu(isa, values),
                None => {}
            }
        });
        Ok(())
    }

    fn add(&mut self, rows: usize, x: &Tensor, sum: &mut Tensor) -> Result<()> {
        let (x, sum) = (x.read(rows, x.width())?, sum.edit(rows, x.width())?);
        self.context.for_each_row(sum, |row, sum| add_scaled(sum, 1.0, x.row(row)));
        Ok(())
    }

    fn norm(&mut self, rows: usize, x: &Tensor, [weight, bias]: [&Vec<f32>; 2], out: &mut Tensor) -> Result<()> {
        let (x, out, eps) = (x.read(rows, weight.len())?, out.write(rows, weight.len())?, self.spec.norm_eps);
        self.context.for_each_row(out, |row, out| layer_norm(x.row(row), weight, bias, eps, out));
        Ok(())
    }

    fn attend(&mut self, rows: usize, qkv: &mut Tensor, out: &mut Tensor) -> Result<()> {
        let (size, width, cos_sin) = (self.spec.head_size, self.spec.heads * self.spec.head_size, &self.cos_sin);
        if !cos_sin.is_empty() {
            self.context.for_each_row(qkv.edit(rows, 2 * width)?, |row, values| {
                for (first, second) in values.chunks_mut(size).map(|head| head.split_at_mut(size / 2)) {
                    for ((a, b), [cos, sin]) in first.iter_mut().zip(second).zip(&cos_sin[row * size / 2..]) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
            });
        }
        let (isa, qkv, scale) = (self.context.isa, qkv.read(rows, 3 * width)?, (size as f32).sqrt().recip());
        let tasks = out.write(rows, width)?.column_blocks(size).enumerate().flat_map(|(head, out)| {
            out.row_blocks(TASK_ROWS).enumerate().map(move |(block, out)| (head, block * TASK_ROWS, out))
        });
        self.context.threads.for_each(2 * rows * rows * width, tasks, |(head, first, out), scratch| {
            let part = |part: usize| qkv.slice_columns(part * width + head * size..part * width + (head + 1) * size);
            let (queries, scratch) =
                (part(0).slice_rows(first..first + out.rows()), scratch.grids(Softmax::scratch(out.rows())));
            let mut softmax = Softmax::new(isa, scale, queries, out, scratch);
            softmax.attend_all(part(1), part(2));
            softmax.finish();
        });
        Ok(())
    }

    fn join(&mut self, rows: usize, count: usize, x: &Tensor, out: &mut Tensor) -> Result<()> {
        let (width, x) = (x.width(), x.read(rows, x.width())?);
        let parts = out.write(rows / count, count * width)?.into_rows().flat_map(|row| row.chunks_mut(width));
        parts.enumerate().for_each(|(row, part)| part.copy_from_slice(x.row(row)));
        Ok(())
    }
}

/// It is `x * sigmoid(slope * x)`, with a slope that depends on `x`, and so a case of SwiGLU.
fn tanh_gelu(isa: Isa, values: &mut [f32]) {
    let slope = |x: f32| 1.595_769 * (1.0 + 0.044_715 * x * x);
    let gate = Vec::from_iter(values.iter().map(|&x| slope(x) * x));
    let up = Vec::from_iter(values.iter().map(|&x| slope(x).recip()));
    isa.swiglu(&gate, &up, values);
}

/// The normal distribution function, to 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
fn normal_below(x: f32) -> f32 {
    const TERMS: [f64; 5] = [1.061_405_429, -1.453_152_027, 1.421_413_741, -0.284_496_736, 0.254_829_592];
    let distance = f64::from(x.abs()) * FRAC_1_SQRT_2;
    let t = (1.0 + 0.327_591_1 * distance).recip();
    let tail = 0.5 * TERMS.iter().fold(0.0, |sum, term| (sum + term) * t) * (-distance * distance).exp();
    (if x < 0.0 { tail } else { 1.0 - tail }) as f32
}
