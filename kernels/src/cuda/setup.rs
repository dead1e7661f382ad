//! What a device is built for, and whether the kernels can do it.

use baton_pages::CacheDtype;

use super::tensor::VECTOR;
use crate::{CacheLayer, DeviceSpec, Error, Limits, Result};

/// These keep grids within the driver's limits, indices within 31 bits, and positions exact in float32.
const MAX_ROWS: usize = 1 << 18;
const MAX_SEQUENCES: usize = 1 << 13;
const MAX_CONTEXT: usize = 1 << 24;

#[derive(Clone)]
pub(super) struct Setup {
    pub(super) spec: DeviceSpec,
    pub(super) dtype: CacheDtype,
    pub(super) limits: Limits,
}

impl Setup {
    pub(super) fn new(spec: &DeviceSpec, dtype: CacheDtype, limits: Limits) -> Self {
        Self { spec: spec.clone(), dtype, limits }
    }

    /// The rows of each part of the state of such a layer, and where it starts, counted from the first part.
    pub(super) fn state_parts(&self, layer: CacheLayer) -> Result<Vec<(usize, usize)>> {
        let alone = DeviceSpec { layers: vec![layer], ..self.spec.clone() };
        Ok(alone.state_layout(self.dtype)?.layers[0].iter().map(|part| (part.rows, part.offset)).collect())
    }

    /// Refuses what no card can run. Each attention spec has a check of its own.
    pub(super) fn check(&self) -> Result<()> {
        if self.dtype == CacheDtype::Float32 {
            let message = "a GPU cannot keep its cache in float32: use --kv-cache-dtype bf16, or --device cpu";
            return Err(Error::Unsupported(message.into()));
        }
        self.spec.layout(self.dtype)?;
        let Limits { rows, sequences, context, .. } = self.limits;
        if !(1..=rows.min(MAX_SEQUENCES)).contains(&sequences) || rows > MAX_ROWS || context > MAX_CONTEXT {
            return Err(Error::Unsupported(format!(
                "a GPU cannot run steps of {rows} tokens from {sequences} sequences of {context}: it takes at most \
                 {MAX_ROWS} tokens from {MAX_SEQUENCES} sequences of {MAX_CONTEXT}"
            )));
        }
        require("hidden size", self.spec.widest_norm, VECTOR, 1 << 15)?;
        require("MLP width", self.spec.widest_input, VECTOR, 1 << 20)?;
        for moe in &self.spec.experts {
            require("expert width", moe.width, VECTOR, 1 << 20)?;
            require("number of experts", moe.experts, 1, 1024)?;
            require("number of expert groups", moe.groups, 1, 32)?;
            require("number of active and shared experts", moe.active + moe.shared, 1, 32)?;
        }
        Ok(())
    }
}

pub(super) fn require(what: &str, size: usize, multiple: usize, most: usize) -> Result<()> {
    let rule = match size {
        _ if size > most => format!("at most {most}"),
        _ if !size.is_multiple_of(multiple) => format!("a multiple of {multiple}"),
        _ => return Ok(()),
    };
    Err(Error::Unsupported(format!("this model's {what} is {size}, and on a GPU it must be {rule}: use --device cpu")))
}
