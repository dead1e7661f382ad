//! The CUDA device: bf16 or quantised weights, bf16 activations, float32 sums.
//!
//! The driver, NVRTC and cuBLASLt are loaded at run time. Each part of the model is a Rust file that plans and
//! launches, beside the `.cu` file that computes, which is compiled for the model's sizes when the device is opened.

mod attention;
mod batch;
pub mod bench;
mod blas;
mod compile;
mod concat;
mod dense;
mod device;
mod driver;
mod experts;
mod group;
mod matrix;
mod pool;
mod quantised;
mod rows;
mod sample;
mod setup;
mod sparse;
mod tensor;
mod timeline;
mod weights;

use std::{collections::HashMap, sync::Arc};

use baton_geometry::{Geometry, Indexer, Scheme};
use baton_pages::{BufferDescriptor, CacheDtype};

use self::{
    attention::{Absorber, Attention},
    batch::Uploader,
    concat::Concat,
    dense::{Dense, Product},
    driver::{Context, Graph, Kernels, Stream},
    experts::Mixer,
    group::Group,
    pool::{Copier, DevicePool},
    quantised::Suite,
    rows::RowKernels,
    sample::Sampler,
    setup::Setup,
    sparse::Sparse,
    timeline::Timeline,
    weights::Loader,
};
pub use self::{
    batch::Batch,
    compile::Target,
    driver::{Gpu, gpu_count, gpus},
    experts::Experts,
    matrix::Matrix,
    pool::bare_pool,
    tensor::{Tensor, Vector},
};
use crate::{Error, Limits, Result};
use baton_pages::Pool;

/// Device memory that the driver takes as it goes, for our code, cuBLASLt's and the graphs.
const DRIVER_BYTES: usize = 256 << 20;

pub struct Cuda {
    /// Recorded passes by their program and rows, if graphs are on. They go first, since NCCL cannot close under them.
    graphs: Option<HashMap<(u8, usize), Graph>>,
    group: Option<Group>,
    core: Core,
    timeline: Timeline,
    uploader: Uploader,
    attention: Attention,
    sparse: Option<Sparse>,
    mixer: Option<Mixer>,
    sampler: Sampler,
    concat: Concat,
    /// Until the pool takes it.
    copier: Option<Copier>,
}

/// What every part of the device uses.
struct Core {
    setup: Setup,
    target: Target,
    stream: Stream,
    loader: Loader,
    dense: Dense,
    /// One for each quantisation scheme among the weights so far.
    suites: Vec<Arc<Suite>>,
    rows: RowKernels,
    absorber: Option<Absorber>,
    pool: Option<Arc<DevicePool>>,
}

impl Core {
    fn multiply(&mut self, product: &Product) -> Result<()> {
        self.dense.multiply(&self.stream, product)
    }

    /// Buffer `index` of a layer's cache.
    fn cache(&self, layer: usize, index: usize) -> Result<BufferDescriptor> {
        let buffers = self.pool.iter().flat_map(|pool| pool.buffers());
        let buffer = buffers.filter(|buffer| buffer.layer == layer).nth(index);
        buffer.copied().ok_or_else(|| Error::Unsupported(format!("layer {layer} has no cache")))
    }
}

impl Cuda {
    /// Opens a card, compiles the model's kernels unless they are cached, and allocates all scratch memory. With
    /// `graphs`, steps that have no chunks are recorded once for each size and then replayed.
    pub fn new(ordinal: usize, geometry: &Geometry, dtype: CacheDtype, limits: Limits, graphs: bool) -> Result<Self> {
        Self::with_target(ordinal, geometry, dtype, limits, graphs, Target::best)
    }

    /// As [`Cuda::new`], with the kernels that `target` picks for the card's compute capability.
    pub fn with_target(
        ordinal: usize,
        geometry: &Geometry,
        dtype: CacheDtype,
        limits: Limits,
        graphs: bool,
        target: fn(u32) -> Target,
    ) -> Result<Self> {
        let setup = Setup::new(geometry, dtype, limits);
        setup.check()?;
        let context = Context::open(ordinal)?;
        let target = target(context.capability);
        let kernels = &Kernels::load(&context, Self::compile(geometry, dtype, limits, target)?)?;
        let stream = Stream::for_steps(&context, target.hopper)?;
        let core = Core {
            loader: Loader::new(kernels)?,
            dense: Dense::new(&stream, kernels)?,
            rows: RowKernels::new(&setup, &stream, kernels)?,
            absorber: setup.mla().ok().map(|_| Absorber::new(kernels)).transpose()?,
            suites: Vec::new(),
            pool: None,
            setup,
            target,
            stream,
        };
        Ok(Self {
            timeline: Timeline::default(),
            uploader: Uploader::new(&core.setup, &core.stream)?,
            attention: Attention::new(&core, kernels)?,
            sparse: indexer(&core.setup).map(|indexer| Sparse::new(&core, indexer, kernels)).transpose()?,
            mixer: geometry.moe.as_ref().map(|moe| Mixer::new(&core, moe, kernels)).transpose()?,
            sampler: Sampler::new(&core, kernels)?,
            copier: Some(Copier::new(&context, kernels)?),
            concat: Concat::new(kernels)?,
            group: None,
            graphs: graphs.then(HashMap::new),
            core,
        })
    }

    /// Every cubin that a model needs on a kind of card. It takes NVRTC, but no GPU.
    pub fn compile(geometry: &Geometry, dtype: CacheDtype, limits: Limits, target: Target) -> Result<Vec<Vec<u8>>> {
        let setup = &Setup::new(geometry, dtype, limits);
        setup.check()?;
        let mut sources = vec![Loader::source(), Copier::source(), Dense::source()];
        sources.extend([RowKernels::source(setup), Sampler::source(setup), Concat::source()]);
        sources.extend(Attention::sources(setup, target)?);
        sources.extend(geometry.moe.iter().flat_map(|moe| Mixer::sources(setup, moe, target)));
        if let Some(indexer) = indexer(setup) {
            sources.extend(Sparse::sources(setup, indexer, target)?);
        }
        compile::compile(&sources, target)
    }

    /// The cubins that weights of `scheme` add to [`Cuda::compile`].
    pub fn compile_quantised(
        geometry: &Geometry,
        scheme: Scheme,
        limits: Limits,
        target: Target,
    ) -> Result<Vec<Vec<u8>>> {
        compile::compile(&Suite::sources(&Setup::new(geometry, CacheDtype::Bf16, limits), target, scheme), target)
    }

    /// The most memory that a device takes beside its weights, its tensors and its pool. It needs no GPU.
    pub fn scratch_bytes(geometry: &Geometry, dtype: CacheDtype, limits: Limits) -> usize {
        let setup = &Setup::new(geometry, dtype, limits);
        let mut sizes = vec![DRIVER_BYTES, blas::WORKSPACE_BYTES];
        sizes.extend(Copier::SCRATCH.into_iter().chain(Uploader::scratch(setup)).chain(Sampler::scratch(setup)));
        sizes.extend(Attention::scratch(setup).chain(Suite::scratch(setup)));
        sizes.extend(geometry.moe.iter().flat_map(|moe| Mixer::scratch(setup, moe)));
        sizes.extend(indexer(setup).into_iter().flat_map(|indexer| Sparse::scratch(setup, indexer)));
        driver::footprint(sizes)
    }

    /// What joining a group of `ranks` adds to [`Cuda::scratch_bytes`].
    pub fn group_bytes(geometry: &Geometry, dtype: CacheDtype, limits: Limits, ranks: usize) -> usize {
        driver::footprint(Group::scratch(&Setup::new(geometry, dtype, limits), ranks))
    }
}

fn indexer(setup: &Setup) -> Option<Indexer> {
    setup.mla().ok()?.indexer
}
