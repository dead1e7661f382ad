//! The kinds of layer. Each has its config, declares its parameters and its cache, and runs its forward pass.

pub(crate) mod compressed;
pub(crate) mod decoder;
pub(crate) mod delta;
pub(crate) mod draft;
pub(crate) mod gqa;
pub(crate) mod mla;
pub(crate) mod mlp;
pub(crate) mod moe;
pub(crate) mod residual;
pub(crate) mod sparse;

use baton_kernels::Device;

use crate::{Activations, Loaded};

/// A step's rows on their way through a network.
pub struct Forward<'a, D: Device> {
    pub device: &'a mut D,
    pub batch: &'a D::Batch,
    pub weights: &'a Loaded<D>,
    pub t: &'a mut Activations<D::Tensor>,
}
