//! Mixtures of experts, in five launches: logits, routing, two grouped products and the weighted sum.
//!
//! The shared MLP is cut into experts of the usual width, which every row chooses with weight 1. A row then has one
//! *slot* for each of its experts, and a *pair* is `row * slots + slot`. Routing puts each pair on its expert's list.
//! The products gather and scatter rows by those lists, so nothing is sorted or copied, and since a row's result does
//! not depend on its place in a list, neither does it on the order in which rows are routed.

use baton_geometry::{Gate, Moe};

use super::{
    Batch, Core,
    compile::{Source, Target},
    dense::Product,
    driver::{Buffer, Kernel, Kernels, TensorMap},
    setup::Setup,
    tensor::{Matrix, Rows, Tensor, VECTOR, Vector, padded},
    weights,
};
use crate::{Error, Mixture, Result};

/// Each expert's counter has a cache line to itself, so that appends to different lists do not queue.
const COUNTER_BYTES: usize = 128;
/// Rows in a block of `route`, and threads in one of `combine`.
const ROUTED_ROWS: usize = 4;
const COMBINE_THREADS: usize = 128;
/// With more rows than this for the average expert, arithmetic is the limit rather than reading the weights.
const BUSY_EXPERT_ROWS: usize = 56;

/// One layer's experts: the routed ones, then the parts of the shared one.
pub struct Experts {
    router: Matrix,
    bias: Option<Vector>,
    /// Each expert's gate rows, then its up rows.
    gate_up: Matrix,
    down: Matrix,
}

/// The two grouped products, at one size of tile.
struct Products {
    gate_up: Kernel,
    down: Kernel,
    /// Blocks stay resident and take tiles in turn.
    blocks: usize,
    /// Rows of weights in one bulk copy, if the kernels make those.
    box_rows: Option<usize>,
}

pub(super) struct Mixer {
    moe: Moe,
    route: Kernel,
    combine: Kernel,
    quiet: Products,
    busy: Option<Products>,
    logits: Buffer,
    counts: Buffer,
    lists: Buffer,
    shares: Buffer,
    inner: Buffer,
    outputs: Buffer,
}

impl Mixer {
    pub(super) fn sources(setup: &Setup, moe: &Moe, target: Target) -> [Source; 2] {
        let shaped = |source: Source| {
            source
                .header("tiles.cuh", include_str!("tiles.cuh"))
                .define("HIDDEN", setup.geometry.hidden)
                .define("WIDTH", moe.width)
                .define("ROUTED", moe.experts)
                .define("ACTIVE", moe.active)
                .define("SHARED", moe.shared)
                .define("COUNTER_STRIDE", COUNTER_BYTES / 4)
        };
        let route = Source::new("route.cu", include_str!("route.cu"))
            .define("SIGMOID", moe.gate == Gate::BiasedSigmoid)
            .define("GROUPS", moe.groups.max(1))
            .define("GROUPS_KEPT", moe.groups_kept.max(1))
            .define("NORMALISE", moe.normalise)
            .define_float("ROUTED_SCALE", moe.scale);
        let products = match target.hopper {
            true => Source::new("products_hopper.cu", include_str!("products_hopper.cu")),
            false => Source::new("products.cu", include_str!("products.cu")),
        };
        [route, products].map(shaped)
    }

    pub(super) fn scratch(setup: &Setup, moe: &Moe) -> [usize; 6] {
        let (rows, experts) = (setup.limits.rows, moe.experts + moe.shared);
        let pairs = rows * (moe.active + moe.shared);
        let (inner, outputs) = (2 * pairs * moe.width, 2 * pairs * setup.geometry.hidden);
        [4 * rows * padded(moe.experts), COUNTER_BYTES * experts, 4 * experts * rows, 4 * pairs, inner, outputs]
    }

    pub(super) fn new(core: &Core, moe: &Moe, kernels: &Kernels) -> Result<Self> {
        let products = |gate_up, down, box_rows| -> Result<_> {
            let (gate_up, down) = (kernels.get(gate_up)?, kernels.get(down)?);
            Ok(Products { blocks: gate_up.resident_blocks(&core.stream.context)?, gate_up, down, box_rows })
        };
        let hopper = core.target.hopper;
        let [logits, counts, lists, shares, inner, outputs] =
            Self::scratch(&core.setup, moe).map(|bytes| core.stream.zeroed("the experts' activations", bytes));
        Ok(Self {
            moe: moe.clone(),
            route: kernels.get("route")?,
            combine: kernels.get("combine")?,
            quiet: products("experts_gate_up", "experts_down", hopper.then_some(64))?,
            busy: hopper.then(|| products("busy_experts_gate_up", "busy_experts_down", Some(128))).transpose()?,
            logits: logits?,
            counts: counts?,
            lists: lists?,
            shares: shares?,
            inner: inner?,
            outputs: outputs?,
        })
    }

    pub(super) fn load(&self, core: &Core, mixture: &Mixture) -> Result<Experts> {
        let (Core { stream, loader, .. }, Moe { experts, shared, width, .. }) = (core, &self.moe);
        let hidden = core.setup.geometry.hidden;
        self.check_shapes(mixture, hidden)?;
        let matrix = |rows, columns| -> Result<_> {
            Ok(Matrix { buffer: Buffer::new(&stream.context, "weights", 2 * rows * columns)?, rows, columns })
        };
        let gate_up = matrix((experts + shared) * 2 * width, hidden)?;
        let down = matrix((experts + shared) * hidden, *width)?;
        let routed = mixture.routed.iter().map(|mlp| (mlp, 0));
        let parts = mixture.shared.iter().flat_map(|mlp| (0..*shared).map(move |part| (mlp, part * width)));
        for (expert, (mlp, first)) in routed.chain(parts).enumerate() {
            let (inner, at) = (first..first + width, |matrix: &Matrix, row| matrix.view().at(row, 0).address);
            loader.place(stream, &mlp.gate, inner.clone(), 0..hidden, at(&gate_up, 2 * expert * width))?;
            loader.place(stream, &mlp.up, inner.clone(), 0..hidden, at(&gate_up, (2 * expert + 1) * width))?;
            loader.place(stream, &mlp.down, 0..hidden, inner, at(&down, expert * hidden))?;
        }
        let bias = mixture.bias.as_ref().map(|bias| weights::vector(stream, bias)).transpose()?;
        Ok(Experts { router: loader.matrix(stream, std::slice::from_ref(&mixture.router))?, bias, gate_up, down })
    }

    fn check_shapes(&self, Mixture { router, bias, routed, shared }: &Mixture, hidden: usize) -> Result<()> {
        let moe = &self.moe;
        let is = |mlp: &crate::Mlp, width| {
            [&mlp.gate, &mlp.up, &mlp.down].map(|part| (part.rows, part.columns))
                == [(width, hidden), (width, hidden), (hidden, width)]
        };
        let matches = (router.rows, router.columns, routed.len()) == (moe.experts, hidden, moe.experts)
            && bias.as_ref().is_none_or(|bias| bias.rows * bias.columns == moe.experts)
            && routed.iter().all(|mlp| is(mlp, moe.width))
            && shared.as_ref().map_or(moe.shared == 0, |mlp| is(mlp, moe.shared * moe.width));
        if matches { Ok(()) } else { Err(Error::Unsupported("a layer's experts are not the model's sizes".into())) }
    }

    pub(super) fn mix(&self, core: &mut Core, batch: &Batch, experts: &Experts, x: &Tensor) -> Result<()> {
        let (hidden, capacity) = (core.setup.geometry.hidden, core.setup.limits.rows);
        let (x, counts, lists) = (x.input(hidden)?, self.counts.address, self.lists.address);
        let (logits, shares) = (self.logits.address, self.shares.address);
        let (inner, outputs) = (Rows::new(self.inner.address, self.moe.width), Rows::new(self.outputs.address, hidden));

        core.multiply(&Product::logits(batch.rows, x, &experts.router, logits))?;
        let bias = experts.bias.as_ref().map_or(0, |bias| bias.buffer.address);
        core.stream.launch(
            &self.route,
            [batch.rows.div_ceil(ROUTED_ROWS), 1, 1],
            &[&batch.row_table, &batch.rows, &logits, &bias, &counts, &lists, &capacity, &shares],
        )?;

        let busy = batch.rows * self.moe.active > BUSY_EXPERT_ROWS * self.moe.experts;
        let products = self.busy.as_ref().filter(|_| busy).unwrap_or(&self.quiet);
        let grid = [products.blocks, 1, 1];
        for (kernel, weights, from, to) in
            [(&products.gate_up, &experts.gate_up, x, inner), (&products.down, &experts.down, inner, outputs)]
        {
            match products.box_rows {
                Some(box_rows) => {
                    let map = TensorMap::new(weights.view(), [weights.rows, weights.columns], box_rows)?;
                    core.stream.launch(kernel, grid, &[&map, &from, &to, &counts, &lists, &capacity])?;
                }
                None => core.stream.launch(kernel, grid, &[&weights.view(), &from, &to, &counts, &lists, &capacity])?,
            }
        }

        let grid = [batch.rows, hidden.div_ceil(VECTOR * COMBINE_THREADS), 1];
        core.stream.launch(&self.combine, grid, &[&batch.row_table, &outputs, &shares, &x, &counts])
    }
}
