//! The kernels of one scheme. A spec does not say how its weights are stored, so they are compiled when its first weight
//! comes.

use baton_weights::Scheme;

use crate::Result;
use crate::cuda::{
    compile::{self, Source, Target},
    driver::{Buffer, Kernel, Kernels, Stream},
    setup::Setup,
};

pub(in crate::cuda) const STRIP_ROWS: usize = 16;
const STRIPS: usize = 8;
pub(super) const TILE_ROWS: usize = STRIPS * STRIP_ROWS;
pub(in crate::cuda) const STEP_COLUMNS: usize = 128;
/// The tokens in a task of the quiet kernels, and the most in one of the busy kernels.
pub(super) const FEW_TOKENS: usize = 32;
pub(super) const MANY_TOKENS: usize = 128;
/// A dense product is split at most so many ways, and into tasks of at most so many tokens between them.
pub(super) const MAX_WAYS: usize = 8;
pub(super) const MAX_SPLIT_TOKENS: usize = 160 * MANY_TOKENS;
/// A block that adds up a split has this many threads, with four outputs each.
pub(super) const ADDING_THREADS: usize = 256;
/// Steps that half a warp rounds to FP8.
pub(super) const ROUNDED_UNITS: usize = 4;
/// The size of a `Rounding`.
const ROUNDING_BYTES: usize = 8;

/// The kernels and the scratch memory of one scheme.
pub(in crate::cuda) struct QuantisedKernels {
    pub(in crate::cuda) scheme: Scheme,
    pub(super) pack: Kernel,
    pub(super) dequantise: Kernel,
    pub(super) add_splits: Kernel,
    /// Absent where inputs stay in bf16.
    pub(super) round: Option<Kernel>,
    /// The quiet, and then the busy.
    pub(in crate::cuda) products: [Products; 2],
    /// Only for FP8 on Hopper: rounding a few inputs, and the dense products for very few rows and for very many.
    pub(super) round_few: Option<Kernel>,
    pub(super) thin: Option<Kernel>,
    pub(super) large: Option<Kernel>,
    /// Room for one product's rounded inputs.
    pub(in crate::cuda) rounded: Buffer,
    pub(super) split_sums: Buffer,
    pub(super) batch_invariant: bool,
}

/// The products for one size of task.
pub(in crate::cuda) struct Products {
    pub(super) tokens: usize,
    /// How many blocks of any of them the card runs at once.
    pub(in crate::cuda) blocks: usize,
    pub(super) linear: Kernel,
}

/// The room that rounded inputs take, in any scheme.
pub(in crate::cuda) fn rounded_bytes(rows: usize, columns: usize) -> usize {
    let steps = columns.div_ceil(STEP_COLUMNS);
    rows * (steps * STEP_COLUMNS + ROUNDING_BYTES.max(4 * steps.next_multiple_of(4)))
}

pub(in crate::cuda) fn is_native_fp8(scheme: Scheme, target: Target) -> bool {
    scheme.is_fp8() && target.hopper
}

/// Without tensor cores for FP8, its weights are widened in registers as int4's are.
fn rounds_inputs(scheme: Scheme, target: Target) -> bool {
    scheme == Scheme::Int8 || is_native_fp8(scheme, target)
}

/// Only Hopper can give a warp the registers for the sums of so many.
fn many_tokens(target: Target) -> usize {
    if target.hopper { MANY_TOKENS } else { MANY_TOKENS / 2 }
}

impl QuantisedKernels {
    /// Makes a source one for this scheme.
    pub(in crate::cuda) fn specialise(source: Source, target: Target, scheme: Scheme) -> Source {
        let scheme = scheme.packed();
        let (group, zero_points) = match scheme {
            Scheme::Int4 { group, zero_points } => (group, zero_points),
            _ => (scheme.byte_group().unwrap_or(STEP_COLUMNS), false),
        };
        source
            .header("strips.cuh", include_str!("strips.cuh"))
            .header("step.cuh", include_str!("step.cuh"))
            .header("pipeline.cuh", include_str!("pipeline.cuh"))
            .header("large_fp8.cuh", include_str!("large_fp8.cuh"))
            .header("thin_fp8.cuh", include_str!("thin_fp8.cuh"))
            .define("POWER_OF_TWO_SCALES", scheme == Scheme::Fp8 { power_of_two_scales: true })
            .define("FP8", u8::from(scheme.is_fp8()))
            .define("FP8_ROWS", u8::from(scheme == Scheme::Fp8Rows))
            .define("FP4", u8::from(scheme.is_fp4()))
            .define("INT4", u8::from(matches!(scheme, Scheme::Int4 { .. })))
            .define("GROUP", group)
            .define("ZERO_POINTS", u8::from(zero_points))
            .define("INT8", u8::from(scheme == Scheme::Int8))
            .define("SLAB_BYTES", scheme.tile_and_row_bytes().0)
            .define("FEW_TOKENS", FEW_TOKENS)
            .define("MANY_TOKENS", many_tokens(target))
            .define("SHARED_LIMIT", target.shared_bytes)
    }

    pub(in crate::cuda) fn sources(target: Target, scheme: Scheme) -> Vec<Source> {
        let scheme = scheme.packed();
        let pack = Source::new("pack.cu", include_str!("pack.cu"))
            .define("RANDOM_MASK", format_args!("{}ull", scheme.random_mask()))
            .define("RANDOM_GROUP_LEAST", scheme.random_group_bytes().0)
            .define("RANDOM_GROUP_MASK", scheme.random_group_bytes().1);
        let round = Source::new("round.cu", include_str!("round.cu")).define("ROUNDED_UNITS", ROUNDED_UNITS);
        let linear = Source::new("linear.cu", include_str!("linear.cu"))
            .define("MAX_WAYS", MAX_WAYS)
            .define("ADDING_THREADS", ADDING_THREADS);
        let mut sources = vec![pack, linear];
        sources.extend(rounds_inputs(scheme, target).then_some(round));
        if is_native_fp8(scheme, target) {
            sources.push(Source::new("linear_thin.cu", include_str!("linear_thin.cu")));
        }
        sources.into_iter().map(|source| Self::specialise(source, target, scheme)).collect()
    }

    pub(in crate::cuda) fn scratch(Setup { spec, limits, .. }: &Setup) -> [usize; 2] {
        let dense = rounded_bytes(limits.rows, spec.widest_input);
        let pairs = spec.experts.iter().map(|moe| rounded_bytes(limits.rows * (moe.active + moe.shared), moe.width));
        [pairs.fold(dense, usize::max), 4 * MAX_SPLIT_TOKENS * TILE_ROWS]
    }

    pub(in crate::cuda) fn rounds_inputs(&self) -> bool {
        self.round.is_some()
    }

    pub(in crate::cuda) fn new(setup: &Setup, target: Target, stream: &Stream, scheme: Scheme) -> Result<Self> {
        let kernels = Kernels::load(&stream.context, compile::compile(&Self::sources(target, scheme), target)?)?;
        let products = |tokens, linear| -> Result<_> {
            let linear = kernels.get(linear)?;
            let blocks = linear.resident_blocks(&stream.context)?;
            Ok(Products { tokens, blocks, linear })
        };
        let round = rounds_inputs(scheme, target).then(|| kernels.get("round_inputs")).transpose()?;
        let native = is_native_fp8(scheme, target);
        let [rounded, split_sums] = Self::scratch(setup);
        let zeroed = |bytes| stream.zeroed("quantised products", bytes);
        Ok(Self {
            scheme,
            pack: kernels.get("pack_strips")?,
            dequantise: kernels.get("dequantise_window")?,
            add_splits: kernels.get("add_splits")?,
            products: [products(FEW_TOKENS, "quiet_linear")?, products(many_tokens(target), "busy_linear")?],
            round_few: native.then(|| kernels.get("round_few_inputs")).transpose()?,
            thin: native.then(|| kernels.get("thin_linear")).transpose()?,
            large: native.then(|| kernels.get("large_linear")).transpose()?,
            rounded: zeroed(if round.is_some() { rounded } else { 1 })?,
            round,
            split_sums: zeroed(split_sums)?,
            batch_invariant: setup.limits.batch_invariant,
        })
    }
}
