//! Mixtures of experts: logits, routing, two grouped products and the weighted sum.
//!
//! The shared MLP is cut into experts of the usual width, which every row chooses with weight 1. A row then has one
//! *slot* for each of its experts, and a *pair* is `row * slots + slot`. Routing puts each pair on its expert's list.
//! The products gather and scatter rows by those lists, so nothing is sorted or copied, and since a row's result does
//! not depend on its place in a list, neither does it on the order in which rows are routed.

mod bands;
mod products;
pub(super) mod sources;

use std::ops::Range;

use self::{
    products::{ExpertWeights, GroupedProducts, Routing},
    sources::COUNTER_BYTES,
};
use super::{
    core::Core,
    driver::{Address, Buffer, Kernel, Kernels},
    matrix::Matrix,
    product::Product,
    quantised::rounded_bytes,
    tensor::{Rows, VECTOR, Vector, padded},
    weights,
};
use crate::{Error, Limits, MoeSpec, MoeWeights, Result};

/// Rows in a block of `route`, and threads in one of `combine`.
const ROUTED_ROWS: usize = 4;
const COMBINE_THREADS: usize = 128;

/// One layer's experts: the routed ones that this device holds, then the parts of the shared one.
pub struct Experts {
    pub(super) spec: MoeSpec,
    router: Matrix,
    bias: Option<Vector>,
    /// Every routed expert's down biases.
    down_biases: Option<Vector>,
    /// Each token's experts. It holds integers.
    by_token: Option<Vector>,
    held: Range<usize>,
    weights: ExpertWeights,
}

impl Experts {
    pub(super) fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        // Taken apart whole, so that a new weight cannot be left out of a copy.
        let Self { spec: _, router, bias, down_biases, by_token, held: _, weights } = self;
        let vectors = [bias, down_biases, by_token].into_iter().flatten().map(|vector| &vector.buffer);
        router.buffers().chain(vectors).chain(weights.buffers())
    }

    pub(super) fn needs_tokens(&self) -> bool {
        self.by_token.is_some()
    }
}

/// Two tables of `Row`s: one says which rows are padding, and one has their tokens, or else names one in `drawn`.
#[derive(Clone, Copy)]
pub(super) struct RoutedRows {
    pub(super) table: Address,
    pub(super) tokens: Address,
    pub(super) drawn: Address,
}

pub(super) struct MoeKernel {
    moe: MoeSpec,
    route: Kernel,
    combine: Kernel,
    products: GroupedProducts,
    logits: Buffer,
    shares: Buffer,
    inner: Buffer,
}

impl MoeKernel {
    pub(super) fn scratch(moe: &MoeSpec, limits: Limits) -> [usize; 7] {
        let (rows, hidden, experts) = (limits.rows, moe.hidden, moe.experts + moe.shared);
        let pairs = rows * (moe.active + moe.shared);
        let (logits, lists) = (4 * rows * padded(moe.experts + 1), 4 * experts * rows);
        let outputs = rounded_bytes(pairs, hidden).max(2 * pairs * hidden);
        [logits, COUNTER_BYTES * experts, lists, 4 * pairs, 4 * pairs, 2 * pairs * moe.width, outputs]
    }

    pub(super) fn new(core: &Core, moe: &MoeSpec, kernels: &Kernels) -> Result<Self> {
        let [logits, counts, lists, choices, shares, inner, outputs] =
            Self::scratch(moe, core.setup.limits).map(|bytes| core.stream.zeroed("the experts' activations", bytes));
        let routing = Routing { counts: counts?, lists: lists?, choices: choices?, outputs: outputs? };
        Ok(Self {
            moe: *moe,
            route: kernels.get("route")?,
            combine: kernels.get("combine")?,
            products: GroupedProducts::new(core, moe, kernels, routing)?,
            logits: logits?,
            shares: shares?,
            inner: inner?,
        })
    }

    pub(super) fn spec(&self) -> &MoeSpec {
        &self.moe
    }

    pub(super) fn load(&mut self, core: &mut Core, layer: &MoeWeights) -> Result<Experts> {
        self.check_shapes(layer)?;
        layer.check_extras()?;
        let router = Vec::from_iter([&layer.router].into_iter().chain(&layer.extras.shared_gate).cloned());
        let (biases, by_token) = (layer.extras.biases.as_ref(), layer.extras.by_token.as_ref());
        let by_token = by_token.map(|table| weights::floats(&core.stream, table.iter().copied().map(f32::from_bits)));
        Ok(Experts {
            down_biases: biases.map(|[_, down]| weights::vector(&core.stream, down)).transpose()?,
            by_token: by_token.transpose()?,
            spec: self.moe,
            router: Matrix::load_floats(core, &router)?,
            bias: layer.bias.as_ref().map(|bias| weights::vector(&core.stream, bias)).transpose()?,
            held: layer.first_routed..layer.first_routed + layer.routed.len(),
            weights: self.products.load(core, layer)?,
        })
    }

    fn check_shapes(&self, layer: &MoeWeights) -> Result<()> {
        let (moe, MoeWeights { router, bias, first_routed, routed, shared, .. }) = (&self.moe, layer);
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
        RoutedRows { table: row_table, tokens, drawn }: RoutedRows,
        rows: usize,
        experts: &Experts,
        x: Rows,
    ) -> Result<()> {
        let (hidden, capacity) = (self.moe.hidden, core.setup.limits.rows);
        let routing = &self.products.routing;
        let [logits, counts, lists, choices, shares] =
            [&self.logits, &routing.counts, &routing.lists, &routing.choices, &self.shares]
                .map(|buffer| buffer.address);
        let (inner, outputs) =
            (Rows::new(self.inner.address, self.moe.width), Rows::new(routing.outputs.address, hidden));

        core.multiply(&Product::logits(rows, x, experts.router.plain()?, logits))?;
        let [bias, down_biases, by_token] = [&experts.bias, &experts.down_biases, &experts.by_token]
            .map(|vector| vector.as_ref().map_or(0, |vector| vector.buffer.address));
        let (first, held) = (experts.held.start, experts.held.len());
        core.stream.launch(
            &self.route,
            [rows.div_ceil(ROUTED_ROWS), 1, 1],
            &[
                &row_table, &rows, &logits, &bias, &first, &held, &counts, &lists, &capacity, &choices, &shares,
                &by_token, &tokens, &drawn,
            ],
        )?;

        self.products.multiply(core, &experts.weights, rows, [x, inner, outputs])?;

        let grid = [rows, hidden.div_ceil(VECTOR * COMBINE_THREADS), 1];
        core.stream.launch(&self.combine, grid, &[&row_table, &outputs, &shares, &x, &counts, &choices, &down_biases])
    }
}
