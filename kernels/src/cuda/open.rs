//! The parts of a device, and bringing them up.

use std::collections::HashMap;

use baton_pages::CacheDtype;

use super::{
    attention::{Attention, AttentionSetup},
    blas,
    compile::{self, Source, Target},
    compressed::CompressedAttention,
    core::Core,
    delta::DeltaKernels,
    dense::Dense,
    driver::{self, Context, Fence, Graph, Kernels, Stream},
    experts::{self, MoeKernel, Spread},
    group::Collectives,
    pool::Copier,
    quantised::QuantisedKernels,
    rows::RowKernels,
    sample::Sampler,
    setup::Setup,
    stager::Stager,
    streams::StreamKernels,
    timeline::Timeline,
    upload::Uploader,
    weights::Loader,
};
use crate::{DeviceSpec, Limits, Result};

/// Device memory that the driver takes as it goes, for our code, cuBLASLt's and the graphs.
const DRIVER_BYTES: usize = 256 << 20;

pub(super) struct Recorded {
    pub(super) graph: Graph,
    /// What a replay sends to other ranks' experts, and back.
    pub(super) expert_bytes: usize,
}

pub struct Cuda {
    /// Recorded passes by their program and rows, if graphs are on. They go first, since NCCL cannot close under them.
    pub(super) graphs: Option<HashMap<(u8, usize), Recorded>>,
    pub(super) core: Core,
    pub(super) timeline: Timeline,
    pub(super) uploader: Uploader,
    pub(super) rows: RowKernels,
    /// One for each spec, as are the next three.
    pub(super) attention: Vec<Attention>,
    pub(super) moe: Vec<MoeKernel>,
    pub(super) delta: Vec<DeltaKernels>,
    pub(super) compressed: Vec<CompressedAttention>,
    pub(super) streams: Option<StreamKernels>,
    pub(super) sampler: Sampler,
    /// Until the pool takes it.
    pub(super) copier: Option<Copier>,
}

/// The sources that every device has, and then those of each spec, in the order of [`Cuda`]'s fields.
/// Kernels of two specs have the same names, so each list is loaded apart.
fn sources(setup: &Setup, target: Target) -> Result<Vec<Vec<Source>>> {
    setup.check()?;
    let common =
        [Loader::source(), Copier::source(), Dense::source(), RowKernels::source(setup), Sampler::source(setup)];
    let mut lists = vec![common.into_iter().chain(Collectives::source(setup)).collect()];
    for attention in AttentionSetup::all(setup) {
        lists.push(Attention::sources(&attention, target)?);
    }
    for moe in &setup.spec.experts {
        let spread = (setup.spec.rank.sizes.experts > 1).then(|| experts::sources::spread(moe));
        lists.push(experts::sources::floats(moe, target).into_iter().chain(spread).collect());
    }
    for index in 0..setup.spec.delta.len() {
        lists.push(DeltaKernels::sources(setup, index, target)?);
    }
    for index in 0..setup.spec.compressed.len() {
        lists.push(CompressedAttention::sources(setup, index, target)?);
    }
    if let Some(streams) = setup.spec.streams {
        lists.push(vec![StreamKernels::source(streams)?]);
    }
    Ok(lists)
}

impl Cuda {
    /// Opens a card, compiles the kernels unless they are cached, and allocates all scratch memory. With `graphs`,
    /// steps that only decode are recorded once for each size and then replayed.
    pub fn new(ordinal: usize, spec: &DeviceSpec, dtype: CacheDtype, limits: Limits, graphs: bool) -> Result<Self> {
        Self::with_target(ordinal, spec, dtype, limits, graphs, Target::best)
    }

    /// As [`Cuda::new`], with the kernels that `target` picks for the card's compute capability.
    pub fn with_target(
        ordinal: usize,
        spec: &DeviceSpec,
        dtype: CacheDtype,
        limits: Limits,
        graphs: bool,
        target: fn(u32) -> Target,
    ) -> Result<Self> {
        let setup = Setup::new(spec, dtype, limits);
        setup.check()?;
        let context = Context::open(ordinal)?;
        let target = target(context.capability);
        let sources = sources(&setup, target)?;
        let lengths = Vec::from_iter(sources.iter().map(Vec::len));
        let mut cubins = compile::compile(&Vec::from_iter(sources.into_iter().flatten()), target)?.into_iter();
        let load = |length| Kernels::load(&context, cubins.by_ref().take(length).collect());
        let lists = lengths.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let (common, (attention, rest)) = (&lists[0], lists[1..].split_at(spec.attention.len()));
        let (moe, rest) = rest.split_at(spec.experts.len());
        let (delta, rest) = rest.split_at(spec.delta.len());
        let (compressed, streams) = rest.split_at(spec.compressed.len());

        let stream = Stream::for_steps(&context, target.hopper)?;
        let (loader, dense) = (Loader::new(common)?, Dense::new(&stream, common, limits.batch_invariant)?);
        let stager = Stager::new(&context);
        let core = Core {
            ranks: Collectives::new(&setup, &stream, common)?,
            setup,
            state: spec.state_layout(dtype)?,
            target,
            stream,
            side_stream: Stream::for_steps(&context, target.hopper)?,
            side_fence: Fence::new(&context)?,
            loader,
            stager,
            dense,
            quantised: Vec::new(),
            pool: None,
            backlogs: None,
        };
        let attention = AttentionSetup::all(&core.setup)
            .zip(attention)
            .map(|(setup, kernels)| Attention::new(&core, setup, kernels));
        let moe = spec.experts.iter().zip(moe).map(|(spec, kernels)| MoeKernel::new(&core, spec, kernels));
        let delta = spec.delta.iter().zip(delta).map(|(&spec, kernels)| DeltaKernels::new(&core, spec, kernels));
        let compressed = spec
            .compressed
            .iter()
            .zip(compressed)
            .map(|(spec, kernels)| CompressedAttention::new(&core, spec, kernels));
        Ok(Self {
            delta: delta.collect::<Result<_>>()?,
            compressed: compressed.collect::<Result<_>>()?,
            streams: spec.streams.map(|spec| StreamKernels::new(&core, spec, &streams[0])).transpose()?,
            timeline: Timeline::default(),
            uploader: Uploader::new(&core)?,
            rows: RowKernels::new(&core, common)?,
            attention: attention.collect::<Result<_>>()?,
            moe: moe.collect::<Result<_>>()?,
            sampler: Sampler::new(&core, common)?,
            copier: Some(Copier::new(&context, common)?),
            graphs: graphs.then(HashMap::new),
            core,
        })
    }

    /// Every cubin that a spec needs on a kind of card. It takes NVRTC, but no GPU.
    pub fn compile(spec: &DeviceSpec, dtype: CacheDtype, limits: Limits, target: Target) -> Result<Vec<Vec<u8>>> {
        let sources = sources(&Setup::new(spec, dtype, limits), target)?;
        compile::compile(&Vec::from_iter(sources.into_iter().flatten()), target)
    }

    /// The cubins that weights of `scheme` add to [`Cuda::compile`].
    pub fn compile_quantised(spec: &DeviceSpec, scheme: baton_weights::Scheme, target: Target) -> Result<Vec<Vec<u8>>> {
        let mut sources = QuantisedKernels::sources(target, scheme);
        sources.extend(spec.experts.iter().flat_map(|moe| experts::sources::quantised(moe, target, scheme)));
        compile::compile(&sources, target)
    }

    /// The most memory that a device takes beside its weights, its tensors and its pool. It needs no GPU.
    pub fn scratch_bytes(spec: &DeviceSpec, dtype: CacheDtype, limits: Limits) -> usize {
        let setup = &Setup::new(spec, dtype, limits);
        let mut sizes = vec![DRIVER_BYTES, blas::WORKSPACE_BYTES, Uploader::scratch(setup), RowKernels::scratch(setup)];
        sizes
            .extend(Copier::SCRATCH.into_iter().chain(Sampler::scratch(setup)).chain(QuantisedKernels::scratch(setup)));
        sizes.extend(AttentionSetup::all(setup).flat_map(|attention| Attention::scratch(&attention)));
        sizes.extend(spec.experts.iter().flat_map(|moe| MoeKernel::scratch(moe, limits)));
        sizes.extend(spec.experts.iter().flat_map(|moe| Spread::scratch(setup, moe)));
        sizes.extend(Collectives::scratch(setup));
        sizes.extend(spec.delta.iter().flat_map(|delta| DeltaKernels::scratch(delta, limits)));
        sizes.extend(spec.compressed.iter().flat_map(|compressed| CompressedAttention::scratch(setup, compressed)));
        sizes.extend(spec.streams.into_iter().flat_map(|streams| StreamKernels::scratch(streams, limits)));
        driver::footprint(sizes)
    }
}
