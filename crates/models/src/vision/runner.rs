//! A tower on a device, and its forward pass.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use baton_kernels::{Device, Error, Gelu, Result, Taps, TowerDevice};
use baton_media::{Pixels, patch_places};

use super::tower::Linear;
use super::{Tower, VisionConfig};
use crate::Loaded;

type Tensor<D> = <<D as Device>::Tower as TowerDevice>::Tensor;

pub struct TowerRunner<D: Device> {
    tower: Tower,
    weights: Loaded<D>,
    /// As [`Tower::tensors`] lists them.
    tensors: Vec<Tensor<D>>,
    device: D::Tower,
}

impl<D: Device> TowerRunner<D> {
    /// Takes the tower's weights out of its network's.
    pub fn new(tower: Tower, device: &mut D, weights: &mut Loaded<D>) -> Result<Self> {
        let mut device = device.tower(tower.spec)?;
        let tensors = tower.tensors().into_iter().map(|(rows, width)| device.tensor(rows, width));
        Ok(Self {
            tensors: tensors.collect::<Result<_>>()?,
            weights: weights.split_off(&tower.parameters),
            tower,
            device,
        })
    }

    /// Appends a frame's embeddings, in little-endian float32. Once it is not `wanted`, it stops and appends nothing.
    pub fn encode(&mut self, frame: &Pixels, wanted: &AtomicBool, into: &mut Vec<u8>) -> Result<()> {
        let Self { tower, weights, tensors, device } = self;
        let [residual, x, inner, joined, merger, out] = &mut tensors[..] else { unreachable!("there are six") };
        let (config, processor, weights) = (&tower.config, &tower.config.processor, &*weights);
        let grid = [frame.height, frame.width].map(|pixels| pixels / processor.patch);
        let (rows, merged) = (grid[0] * grid[1], processor.merge.pow(2));
        if rows > tower.spec.patches {
            return Err(Error::Unsupported(format!(
                "{rows} patches are more than the {} that fit",
                tower.spec.patches
            )));
        }
        let linear = |device: &mut D::Tower, rows, x: &Tensor<D>, by: Linear, gelu, out: &mut Tensor<D>| {
            device.linear(rows, x, &weights[by.weight], by.bias.map(|bias| &weights[bias]), gelu, out)
        };

        device.write(&processor.patches(frame), processor.patch_len(), inner)?;
        linear(device, rows, inner, tower.patches, None, residual)?;
        device.add_positions(&taps(config, grid), &weights[tower.positions], residual)?;
        device.set_rope(cos_sin(config, grid))?;
        for layer in &tower.layers {
            if !wanted.load(Relaxed) {
                return Ok(());
            }
            let [first_norm, second_norm] = layer.norms.map(|norm| norm.map(|part| &weights[part]));
            device.norm(rows, residual, first_norm, x)?;
            linear(device, rows, x, layer.qkv, None, inner)?;
            device.attend(rows, inner, x)?;
            linear(device, rows, x, layer.attention_out, None, inner)?;
            device.add(rows, inner, residual)?;
            device.norm(rows, residual, second_norm, x)?;
            linear(device, rows, x, layer.up, Some(config.gelu), inner)?;
            linear(device, rows, inner, layer.down, None, x)?;
            device.add(rows, x, residual)?;
        }
        device.norm(rows, residual, tower.last_norm.map(|part| &weights[part]), x)?;
        device.join(rows, merged, x, joined)?;
        if let Some(hidden) = tower.merger_hidden {
            linear(device, rows / merged, joined, hidden, Some(Gelu::Exact), merger)?;
            std::mem::swap(joined, merger);
        }
        linear(device, rows / merged, joined, tower.merger_out, None, out)?;
        device.read(rows / merged, out, into)
    }
}

/// Each patch's place among the learned positions, whose corners lie on the frame's.
fn taps(config: &VisionConfig, grid: [usize; 2]) -> Vec<Taps> {
    let side = config.position_side;
    let along = |index: usize, len: usize| {
        let place = (index * (side - 1)) as f32 / (len - 1).max(1) as f32;
        [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
    };
    let of_patch = |[row, column]: [usize; 2]| {
        let (down, across) = (along(row, grid[0]), along(column, grid[1]));
        std::array::from_fn(|tap| {
            let ((row, row_weight), (column, column_weight)) = (down[tap / 2], across[tap % 2]);
            ((row * side + column) as u32, row_weight * column_weight)
        })
    };
    patch_places(grid, config.processor.merge).map(of_patch).collect()
}

/// The first half of a head's pairs turn by the patch's row, and the rest by its column.
fn cos_sin(config: &VisionConfig, grid: [usize; 2]) -> Vec<[f32; 2]> {
    let Some(theta) = config.rope_theta else { return Vec::new() };
    let pairs = config.hidden / config.heads / 4;
    let mut turns = Vec::new();
    for index in 0..grid[0].max(grid[1]) {
        let angles = (0..pairs).map(|pair| index as f32 * theta.powf(pair as f32 / pairs as f32).recip());
        turns.extend(angles.map(|angle| [angle.cos(), angle.sin()]));
    }
    let mut all = Vec::with_capacity(grid[0] * grid[1] * 2 * pairs);
    for index in patch_places(grid, config.processor.merge).flatten() {
        all.extend_from_slice(&turns[index * pairs..][..pairs]);
    }
    all
}
