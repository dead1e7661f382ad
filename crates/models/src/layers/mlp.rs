//! A dense MLP: `down(silu(gate x) * up x)`, perhaps times the sigmoid of one more logit.

use baton_kernels::{Device, Result};

use super::Forward;
use crate::builder::{Builder, widen};
use crate::parameters::MatrixId;

pub(crate) const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

pub(crate) struct MlpLayer {
    gate_up: MatrixId,
    limit: f32,
    down: MatrixId,
    /// Makes that logit.
    pub output_gate: Option<MatrixId>,
}

impl MlpLayer {
    pub(crate) fn declare(b: &mut Builder, block: &str, names: [&str; 3], width: usize, limit: f32) -> Self {
        let own = b.rank().mlp_width(width);
        widen(&mut b.widths.projected, 2 * own.len());
        widen(&mut b.widths.inner, own.len());
        let [gate, up, down] = names.map(|name| format!("{block}.{name}"));
        Self {
            gate_up: b.own_rows(&[(&gate, width, own.clone()), (&up, width, own.clone())], b.hidden),
            limit,
            down: b.own_columns(&down, width, own),
            output_gate: None,
        }
    }

    /// The first half, from `x` to `inner`.
    pub(crate) fn activate<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        if let Some(gate) = self.output_gate {
            device.linear(batch, &t.x, &weights[gate], &mut t.index)?;
        }
        device.linear(batch, &t.x, &weights[self.gate_up], &mut t.projected)?;
        device.swiglu(batch, &t.projected, self.limit, &mut t.inner)
    }

    /// The second half, from `inner` to `x`.
    pub(crate) fn project<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.linear(batch, &t.inner, &weights[self.down], &mut t.x)
    }

    /// Likewise to `queries`, for a shared MLP whose experts still need `x`.
    pub(crate) fn project_aside<D: Device>(
        &self,
        Forward { device, batch, weights, t }: &mut Forward<D>,
    ) -> Result<()> {
        device.linear(batch, &t.inner, &weights[self.down], &mut t.queries)?;
        if self.output_gate.is_some() { device.gate_rows(batch, &mut t.queries, &t.index) } else { Ok(()) }
    }
}
