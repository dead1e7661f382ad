//! A dense MLP: `down(silu(gate x) * up x)`.

use baton_kernels::{Device, Result};

use super::Forward;
use crate::builder::{Builder, widen};
use crate::parameters::MatrixId;

pub(crate) struct MlpLayer {
    gate_up: MatrixId,
    down: MatrixId,
}

impl MlpLayer {
    pub(crate) fn declare(b: &mut Builder, block: &str, width: usize) -> Self {
        widen(&mut b.widths.projected, 2 * width);
        widen(&mut b.widths.inner, width);
        let [gate, up, down] = ["gate", "up", "down"].map(|part| format!("{block}.{part}_proj"));
        Self {
            gate_up: b.matrix(&[(&gate, width), (&up, width)], b.hidden),
            down: b.matrix(&[(&down, b.hidden)], width),
        }
    }

    /// The first half, from `x` to `inner`.
    pub(crate) fn activate<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.linear(batch, &t.x, &weights[self.gate_up], &mut t.projected)?;
        device.swiglu(batch, &t.projected, &mut t.inner)
    }

    /// The second half, from `inner` to `x`.
    pub(crate) fn project<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.linear(batch, &t.inner, &weights[self.down], &mut t.x)
    }
}
