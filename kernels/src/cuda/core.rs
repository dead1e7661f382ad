//! What every part of the device uses.

use std::{mem, sync::Arc};

use baton_pages::{BufferDescriptor, Pool};
use baton_weights::Scheme;

use super::{
    compile::Target,
    dense::Dense,
    driver::{Buffer, Fence, Stream},
    group::Collectives,
    pool::DevicePool,
    product::Product,
    quantised::QuantisedKernels,
    setup::Setup,
    stager::Stager,
    thin,
    weights::Loader,
};
use crate::{Error, Result, state::StateLayout};

pub(super) struct Core {
    pub(super) ranks: Collectives,
    pub(super) setup: Setup,
    pub(super) state: StateLayout,
    pub(super) target: Target,
    pub(super) stream: Stream,
    /// The second stream of [`Core::side_by_side`], and what orders it with the first.
    pub(super) side_stream: Stream,
    pub(super) side_fence: Fence,
    pub(super) loader: Loader,
    pub(super) stager: Stager,
    pub(super) dense: Dense,
    /// One for each quantisation scheme among the weights so far.
    pub(super) quantised: Vec<Arc<QuantisedKernels>>,
    pub(super) pool: Option<Arc<DevicePool>>,
    /// One for each of the pool's state slots.
    pub(super) backlogs: Option<Buffer>,
}

impl Core {
    pub(super) fn multiply(&mut self, product: &Product) -> Result<()> {
        self.dense.multiply(&self.stream, product)
    }

    /// Queues two chains of kernels that need nothing of each other, to run at once. What follows waits for both. Only
    /// the second may use the matrix library, which has one workspace.
    pub(super) fn side_by_side<T>(
        &mut self,
        first: impl FnOnce(&Self) -> Result<T>,
        second: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<T> {
        self.side_fence.order(&self.stream, &self.side_stream)?;
        let result = first(self)?;
        mem::swap(&mut self.stream, &mut self.side_stream);
        let queued = second(self);
        mem::swap(&mut self.stream, &mut self.side_stream);
        // Even after a failure, so that waiting for the step's stream waits for all.
        self.side_fence.order(&self.side_stream, &self.stream)?;
        queued.map(|()| result)
    }

    /// Whether a step takes the kernels for very few rows, whose sums have an order of their own.
    pub(super) fn is_few(&self, rows: usize) -> bool {
        rows <= thin::MAX_ROWS && !self.setup.limits.batch_invariant
    }

    pub(super) fn quantised_kernels(&mut self, scheme: Scheme) -> Result<Arc<QuantisedKernels>> {
        let scheme = scheme.packed();
        if let Some(kernels) = self.quantised.iter().find(|kernels| kernels.scheme == scheme) {
            return Ok(kernels.clone());
        }
        self.stream.context.bind()?;
        let kernels = Arc::new(QuantisedKernels::new(&self.setup, self.target, &self.stream, scheme)?);
        self.quantised.push(kernels.clone());
        Ok(kernels)
    }

    /// Buffer `index` of a layer's cache.
    pub(super) fn cache(&self, layer: usize, index: usize) -> Result<BufferDescriptor> {
        let buffers = self.pool.iter().flat_map(|pool| pool.buffers());
        let buffer = buffers.filter(|buffer| buffer.layer == layer).nth(index);
        buffer.copied().ok_or_else(|| Error::Unsupported(format!("layer {layer} has no buffer {index} in the cache")))
    }
}
