//! Mixtures of experts: logits, routing, two grouped products and the weighted sum.
//!
//! The shared MLP is cut into experts of the usual width, which every row chooses with weight 1. A row then has one
//! *slot* for each of its experts, and a *pair* is `row * slots + slot`. Routing puts each pair on its expert's list.
//! The products gather and scatter rows by those lists, so nothing is sorted or copied, and since a row's result does
//! not depend on its place in a list, neither does it on the order in which rows are routed.

mod bands;
mod banks;

use std::ops::Range;

use self::{
    bands::{Arranger, BAND_ROWS, PANEL_BYTES},
    banks::{Bank, Products, Projection},
};
use super::{
    compile::{Source, Target},
    core::Core,
    driver::{Address, Buffer, Kernel, Kernels},
    matrix::Matrix,
    product::Product,
    quantised::Inputs,
    tensor::{Rows, VECTOR, Vector, padded},
    weights,
};
use crate::{Error, Gate, Limits, MoeSpec, MoeWeights, Result};

/// Each expert's counters have a cache line to themselves, so that appends to different lists do not queue.
const COUNTER_BYTES: usize = 128;
/// Rows in a block of `route`, and threads in one of `combine`.
const ROUTED_ROWS: usize = 4;
const COMBINE_THREADS: usize = 128;

/// One layer's experts: the routed ones that this device holds, then the parts of the shared one.
pub struct Experts {
    pub(super) spec: MoeSpec,
    router: Matrix,
    bias: Option<Vector>,
    held: Range<usize>,
    gate_up: Vec<Bank>,
    down: Vec<Bank>,
}

pub(super) struct MoeKernel {
    moe: MoeSpec,
    route: Kernel,
    combine: Kernel,
    arranger: Arranger,
    quiet: Products,
    /// Only on Hopper.
    busy: Option<Products>,
    /// The quiet products in one launch, also only on Hopper.
    both: Option<Kernel>,
    logits: Buffer,
    counts: Buffer,
    lists: Buffer,
    /// Each pair's expert.
    choices: Buffer,
    shares: Buffer,
    inner: Buffer,
    /// Before there are outputs, it holds the first product's inputs if they are rounded.
    outputs: Buffer,
}

impl MoeKernel {
    fn shaped(moe: &MoeSpec, source: Source) -> Source {
        source
            .header("tiles.cuh", include_str!("tiles.cuh"))
            .define("HIDDEN", moe.hidden)
            .define("WIDTH", moe.width)
            .define("ROUTED", moe.experts)
            .define("ACTIVE", moe.active)
            .define("SHARED", moe.shared)
            .define("BAND_ROWS", BAND_ROWS)
            .define("COUNTER_BYTES", COUNTER_BYTES)
    }

    pub(super) fn sources(moe: &MoeSpec, target: Target) -> [Source; 3] {
        let route = Source::new("route.cu", include_str!("route.cu"))
            .define("SIGMOID", moe.gate == Gate::BiasedSigmoid)
            .define("GROUPS", moe.groups.max(1))
            .define("GROUPS_KEPT", moe.groups_kept.max(1))
            .define("NORMALISE", moe.normalise)
            .define_float("ROUTED_SCALE", moe.scale);
        let products = match target.hopper {
            true => Source::new("products_hopper.cu", include_str!("products_hopper.cu"))
                .header("ring.cuh", include_str!("ring.cuh")),
            false => Source::new("products.cu", include_str!("products.cu")),
        };
        let [bands, products] = [Source::new("bands.cu", include_str!("bands.cu")), products]
            .map(|source| source.header("bands.cuh", include_str!("bands.cuh")).define("PANEL_BYTES", PANEL_BYTES));
        [route, bands, products].map(|source| Self::shaped(moe, source))
    }

    /// What each scheme's suite compiles for the experts.
    pub(super) fn quantised_source(moe: &MoeSpec) -> Source {
        Self::shaped(moe, Source::new("products_quantised.cu", include_str!("products_quantised.cu")))
    }

    pub(super) fn scratch(moe: &MoeSpec, limits: Limits) -> [usize; 7] {
        let (rows, hidden, experts) = (limits.rows, moe.hidden, moe.experts + moe.shared);
        let pairs = rows * (moe.active + moe.shared);
        let (logits, lists) = (4 * rows * padded(moe.experts), 4 * experts * rows);
        let outputs = Inputs::bytes(pairs, hidden).max(2 * pairs * hidden);
        [logits, COUNTER_BYTES * experts, lists, 4 * pairs, 4 * pairs, 2 * pairs * moe.width, outputs]
    }

    pub(super) fn new(core: &Core, moe: &MoeSpec, kernels: &Kernels) -> Result<Self> {
        let [logits, counts, lists, choices, shares, inner, outputs] =
            Self::scratch(moe, core.setup.limits).map(|bytes| core.stream.zeroed("the experts' activations", bytes));
        Ok(Self {
            moe: *moe,
            route: kernels.get("route")?,
            combine: kernels.get("combine")?,
            arranger: Arranger::new(kernels)?,
            quiet: Products::quiet(core, kernels)?,
            busy: core.target.hopper.then(|| Products::busy(core, kernels)).transpose()?,
            both: core.target.hopper.then(|| kernels.get("experts_both")).transpose()?,
            logits: logits?,
            counts: counts?,
            lists: lists?,
            choices: choices?,
            shares: shares?,
            inner: inner?,
            outputs: outputs?,
        })
    }

    pub(super) fn spec(&self) -> &MoeSpec {
        &self.moe
    }

    pub(super) fn load(&self, core: &mut Core, mixture: &MoeWeights) -> Result<Experts> {
        self.check_shapes(mixture)?;
        Ok(Experts {
            spec: self.moe,
            router: core.load_plain_matrix(&mixture.router)?,
            bias: mixture.bias.as_ref().map(|bias| weights::vector(&core.stream, bias)).transpose()?,
            held: mixture.first_routed..mixture.first_routed + mixture.routed.len(),
            gate_up: self.load_banks(core, mixture, Projection::GateUp)?,
            down: self.load_banks(core, mixture, Projection::Down)?,
        })
    }

    fn check_shapes(&self, mixture: &MoeWeights) -> Result<()> {
        let (moe, MoeWeights { router, bias, first_routed, routed, shared, .. }) = (&self.moe, mixture);
        let hidden = moe.hidden;
        let is = |mlp: &crate::Mlp, width| {
            [&mlp.gate, &mlp.up, &mlp.down].map(|part| (part.rows, part.columns))
                == [(width, hidden), (width, hidden), (hidden, width)]
        };
        let matches = (router.rows, router.columns) == (moe.experts, hidden)
            && first_routed + routed.len() <= moe.experts
            && bias.as_ref().is_none_or(|bias| bias.rows * bias.columns == moe.experts)
            && routed.iter().all(|mlp| is(mlp, moe.width))
            && shared.as_ref().map_or(moe.shared == 0, |mlp| is(mlp, moe.shared * moe.width));
        if matches { Ok(()) } else { Err(Error::Unsupported("a layer's experts are not their spec's sizes".into())) }
    }

    /// Replaces each row of `x` that is not padding with the sum of those of its experts that this device holds.
    pub(super) fn mix(
        &self,
        core: &mut Core,
        row_table: Address,
        rows: usize,
        experts: &Experts,
        x: Rows,
    ) -> Result<()> {
        let (hidden, capacity) = (self.moe.hidden, core.setup.limits.rows);
        let [logits, counts, lists, choices, shares] =
            [&self.logits, &self.counts, &self.lists, &self.choices, &self.shares].map(|buffer| buffer.address);
        let (inner, outputs) = (Rows::new(self.inner.address, self.moe.width), Rows::new(self.outputs.address, hidden));

        core.multiply(&Product::logits(rows, x, experts.router.plain()?, logits))?;
        let bias = experts.bias.as_ref().map_or(0, |bias| bias.buffer.address);
        let (first, held) = (experts.held.start, experts.held.len());
        core.stream.launch(
            &self.route,
            [rows.div_ceil(ROUTED_ROWS), 1, 1],
            &[&row_table, &rows, &logits, &bias, &first, &held, &counts, &lists, &capacity, &choices, &shares],
        )?;

        self.multiply(core, experts, rows, [x, inner, outputs])?;

        let grid = [rows, hidden.div_ceil(VECTOR * COMBINE_THREADS), 1];
        core.stream.launch(&self.combine, grid, &[&row_table, &outputs, &shares, &x, &counts])
    }
}
