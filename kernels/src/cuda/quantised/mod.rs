//! Quantised weights. They are repacked at load as `strips.cuh` describes, and never widened in memory.
//!
//! A spec does not say how its weights are stored, so a scheme's kernels are compiled when its first weight comes.

mod pack;
mod product;

use std::sync::Arc;

use baton_geometry::Scheme;

pub(super) use self::{
    pack::Packed,
    product::{Inputs, Readers},
};
use super::{
    compile::{self, Source, Target},
    core::Core,
    driver::{Buffer, Kernel, Kernels},
    experts::MoeKernel,
    setup::Setup,
};
use crate::Result;

pub(super) const STRIP_ROWS: usize = 16;
const STRIPS: usize = 8;
const TILE_ROWS: usize = STRIPS * STRIP_ROWS;
const STEP_COLUMNS: usize = 128;
/// The tokens in a task of the quiet kernels, and the most in one of the busy kernels.
const FEW_TOKENS: usize = 32;
const MANY_TOKENS: usize = 128;
/// The most tasks that a dense product is split into, each of which has room for its sums.
const MAX_SPLIT_TASKS: usize = 160;

/// The kernels and the scratch memory of one scheme.
pub(super) struct Suite {
    scheme: Scheme,
    pack: Kernel,
    dequantise: Kernel,
    /// Absent where inputs stay in bf16.
    round: Option<Kernel>,
    /// The quiet, and then the busy.
    pub(super) products: [Products; 2],
    /// Room for one product's rounded inputs.
    pub(super) rounded: Buffer,
    split_sums: Buffer,
    tickets: Buffer,
}

/// The products for one size of task.
pub(super) struct Products {
    tokens: usize,
    /// How many blocks of any of them the card runs at once.
    pub(super) blocks: usize,
    linear: Kernel,
    /// The experts' two, if the model has experts.
    pub(super) grouped: Vec<Kernel>,
}

/// Without tensor cores for FP8, its weights are widened in registers as int4's are.
fn rounds_inputs(scheme: Scheme, target: Target) -> bool {
    scheme == Scheme::Int8 || (scheme.is_fp8() && target.hopper)
}

/// Only Hopper can give a warp the registers for the sums of so many.
fn many_tokens(target: Target) -> usize {
    if target.hopper { MANY_TOKENS } else { MANY_TOKENS / 2 }
}

impl Suite {
    pub(super) fn sources(setup: &Setup, target: Target, scheme: Scheme) -> Vec<Source> {
        let scheme = scheme.packed();
        let (group, zero_points) = match scheme {
            Scheme::Int4 { group, zero_points } => (group, zero_points),
            _ => (scheme.byte_group().unwrap_or(STEP_COLUMNS), false),
        };
        let specialise = |source: Source| {
            source
                .header("strips.cuh", include_str!("strips.cuh"))
                .header("step.cuh", include_str!("step.cuh"))
                .header("pipeline.cuh", include_str!("pipeline.cuh"))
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
        };
        let pack = Source::new("pack.cu", include_str!("pack.cu"))
            .define("RANDOM_MASK", format_args!("{}ull", scheme.random_mask()))
            .define("RANDOM_GROUP_LEAST", scheme.random_group_bytes().0)
            .define("RANDOM_GROUP_MASK", scheme.random_group_bytes().1);
        let round = Source::new("round.cu", include_str!("round.cu"))
            .define("POWER_OF_TWO_SCALES", scheme == Scheme::Fp8 { power_of_two_scales: true });
        let mut sources = vec![pack, Source::new("linear.cu", include_str!("linear.cu"))];
        sources.extend(rounds_inputs(scheme, target).then_some(round));
        sources.extend(setup.spec.experts.iter().map(MoeKernel::quantised_source));
        sources.into_iter().map(specialise).collect()
    }

    pub(super) fn scratch(Setup { spec, limits, .. }: &Setup) -> [usize; 3] {
        let dense = Inputs::bytes(limits.rows, spec.widest_input);
        let pairs = spec.experts.iter().map(|moe| Inputs::bytes(limits.rows * (moe.active + moe.shared), moe.width));
        let tasks = MAX_SPLIT_TASKS;
        [pairs.fold(dense, usize::max), 4 * tasks * TILE_ROWS * MANY_TOKENS, 4 * tasks * STRIPS]
    }

    pub(super) fn rounds_inputs(&self) -> bool {
        self.round.is_some()
    }

    fn new(Core { setup, target, stream, .. }: &Core, scheme: Scheme) -> Result<Self> {
        let kernels =
            Kernels::load(&stream.context, compile::compile(&Self::sources(setup, *target, scheme), *target)?)?;
        let products = |tokens, linear, grouped: [_; 2]| -> Result<_> {
            let linear = kernels.get(linear)?;
            let grouped = setup.spec.experts.iter().flat_map(|_| grouped).map(|name| kernels.get(name));
            let blocks = linear.resident_blocks(&stream.context)?;
            Ok(Products { tokens, blocks, linear, grouped: grouped.collect::<Result<_>>()? })
        };
        let round = rounds_inputs(scheme, *target).then(|| kernels.get("round_inputs")).transpose()?;
        let [rounded, split_sums, tickets] = Self::scratch(setup);
        let zeroed = |bytes| stream.zeroed("quantised products", bytes);
        Ok(Self {
            scheme,
            pack: kernels.get("pack_strips")?,
            dequantise: kernels.get("dequantise_window")?,
            products: [
                products(FEW_TOKENS, "quiet_linear", ["quiet_gate_up", "quiet_down"])?,
                products(many_tokens(*target), "busy_linear", ["busy_gate_up", "busy_down"])?,
            ],
            rounded: zeroed(if round.is_some() { rounded } else { 1 })?,
            round,
            split_sums: zeroed(split_sums)?,
            tickets: zeroed(tickets)?,
        })
    }
}

impl Core {
    pub(super) fn suite(&mut self, scheme: Scheme) -> Result<Arc<Suite>> {
        let scheme = scheme.packed();
        if let Some(suite) = self.suites.iter().find(|suite| suite.scheme == scheme) {
            return Ok(suite.clone());
        }
        self.stream.context.bind()?;
        let suite = Arc::new(Suite::new(self, scheme)?);
        self.suites.push(suite.clone());
        Ok(suite)
    }
}
