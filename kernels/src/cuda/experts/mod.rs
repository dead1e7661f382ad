//! Mixtures of experts: logits, routing, two grouped products and the weighted sum.
//!
//! The shared MLP is cut into experts of the usual width, which every row chooses with weight 1. A row then has one
//! *slot* for each of its experts, and a *pair* is `row * slots + slot`. Routing puts each pair on its expert's list.
//! The products gather and scatter rows by those lists, so nothing is sorted or copied, and since a row's result does
//! not depend on its place in a list, neither does it on the order in which rows are routed.

mod bands;
mod placement;
mod products;
mod rounds;
mod router;
pub(super) mod sources;
mod spread;
mod thin;

pub(super) use self::spread::Spread;
use self::{
    placement::Placement,
    products::{ExpertWeights, GroupedProducts, Routing},
    sources::COUNTER_BYTES,
};
use super::{
    batch::Batch,
    core::Core,
    driver::{Address, Argument, Buffer, Kernel, Kernels},
    matrix::Matrix,
    quantised::rounded_bytes,
    rows::Residual,
    tensor::{Rows, VECTOR, Vector, padded},
    weights,
};
use crate::{Error, Limits, MoeSpec, MoeWeights, Result};

/// Threads in a block of `combine`.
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
    /// If they are spread over ranks.
    placement: Option<Placement>,
    weights: ExpertWeights,
}

impl Experts {
    pub(super) fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        // Taken apart whole, so that a new weight cannot be left out of a copy.
        let Self { spec: _, router, bias, down_biases, by_token, placement: _, weights } = self;
        let vectors = [bias, down_biases, by_token].into_iter().flatten().map(|vector| &vector.buffer);
        router.buffers().chain(vectors).chain(weights.buffers())
    }
}

/// How far [`MoeKernel::mix`] took the rows.
pub(super) enum Mixed {
    /// Each has been replaced with the sum of its experts.
    Summed,
    /// Their experts' outputs have yet to be combined.
    Apart,
}

/// What `route.cu` calls a `Mixture`.
#[repr(C)]
struct Mixture {
    table: Address,
    outputs: Rows,
    shares: Address,
    counters: Address,
    choices: Address,
    biases: Address,
}

impl Argument for Mixture {}

pub(super) struct MoeKernel {
    moe: MoeSpec,
    route: Kernel,
    /// Only on Hopper, and for a small router.
    add_norm_route: Option<Kernel>,
    combine: Kernel,
    combine_add_norm: Kernel,
    products: GroupedProducts,
    logits: Buffer,
    shares: Buffer,
    inner: Buffer,
    spread: Option<Spread>,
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
            add_norm_route: router::fuses_norm(moe, core.target).then(|| kernels.get("add_norm_route")).transpose()?,
            combine: kernels.get("combine")?,
            combine_add_norm: kernels.get("combine_add_rms_norm")?,
            products: GroupedProducts::new(core, moe, kernels, routing)?,
            logits: logits?,
            shares: shares?,
            inner: inner?,
            spread: Spread::new(core, moe, kernels)?,
        })
    }

    pub(super) fn spec(&self) -> &MoeSpec {
        &self.moe
    }

    pub(super) fn load(&mut self, core: &mut Core, layer: &MoeWeights) -> Result<Experts> {
        self.check_shapes(layer, core.setup.spec.rank)?;
        layer.check_extras()?;
        // The library is many times slower for an odd number of outputs, so the shared gate fills their padding too.
        let gates = layer.extras.shared_gate.iter().cycle().take(padded(self.moe.experts + 1) - self.moe.experts);
        let router = Vec::from_iter([&layer.router].into_iter().chain(gates).cloned());
        let (biases, by_token) = (layer.extras.biases.as_ref(), layer.extras.by_token.as_ref());
        let by_token = by_token.map(|table| weights::floats(&core.stream, table.iter().copied().map(f32::from_bits)));
        let spec = &core.setup.spec;
        let placement = self.spread.as_ref().map(|_| Placement::new(&core.stream, spec, &self.moe)).transpose()?;
        let first_spare = placement.as_ref().map_or(0, |it| it.first_spare_list(spec.rank.expert_rank()));
        let spare_lists = first_spare..first_spare + spec.spare_experts;
        Ok(Experts {
            down_biases: biases.map(|[_, down]| weights::vector(&core.stream, down)).transpose()?,
            by_token: by_token.transpose()?,
            spec: self.moe,
            router: Matrix::load_floats(core, &router)?,
            bias: layer.bias.as_ref().map(|bias| weights::vector(&core.stream, bias)).transpose()?,
            placement,
            weights: self.products.load(core, layer, spare_lists)?,
        })
    }

    fn check_shapes(&self, layer: &MoeWeights, rank: crate::Rank) -> Result<()> {
        let (moe, MoeWeights { router, bias, first_routed, routed, shared, .. }) = (&self.moe, layer);
        let hidden = moe.hidden;
        let is = |mlp: &crate::Mlp, width| {
            [&mlp.gate, &mlp.up, &mlp.down].map(|part| (part.rows, part.columns))
                == [(width, hidden), (width, hidden), (hidden, width)]
        };
        let matches = (router.rows, router.columns) == (moe.experts, hidden)
            && (*first_routed..first_routed + routed.len()) == rank.experts(moe.experts)
            && bias.as_ref().is_none_or(|bias| bias.rows * bias.columns == moe.experts)
            && routed.iter().all(|mlp| is(mlp, moe.width))
            && shared.as_ref().map_or(moe.shared == 0, |mlp| is(mlp, moe.shared * moe.width));
        if matches { Ok(()) } else { Err(Error::Unsupported("a layer's experts are not their spec's sizes".into())) }
    }

    /// Runs the experts, which this device all holds, of each row of `x` that is not padding. With a `residual`,
    /// which needs [`MoeKernel::routes_with_norm`], `x` is first added to that and replaced with its norm.
    pub(super) fn mix(
        &self,
        core: &mut Core,
        batch: &Batch,
        experts: &Experts,
        residual: Option<&Residual>,
        x: Rows,
    ) -> Result<Mixed> {
        let thin = self.products.thin(core, &experts.weights, batch.rows);
        let routed = self.routed_rows(core, (batch.row_table, batch.drawn), batch.rows, experts, thin.is_none());
        match residual {
            Some(residual) => self.add_norm_and_route(core, &routed, experts, residual, x)?,
            None => self.route(core, &routed, experts, x)?,
        }
        if let Some(thin) = thin {
            let (inner, tables) =
                (Rows::new(self.inner.address, self.moe.width), [batch.row_table, self.shares.address]);
            return self.products.mix_few(core, thin, batch.rows, [x, inner], tables).map(|()| Mixed::Summed);
        }
        self.multiply(core, experts, batch.rows, x).map(|()| Mixed::Apart)
    }

    /// Replaces those rows with the sums of their experts.
    pub(super) fn combine(&self, core: &Core, batch: &Batch, experts: &Experts, x: Rows) -> Result<()> {
        self.add_up(core, (batch.row_table, self.products.routing.choices.address), batch.rows, experts, x)
    }

    /// Adds the sums to the residual instead, and leaves its norm in `x`.
    pub(super) fn combine_into(
        &self,
        core: &Core,
        batch: &Batch,
        experts: &Experts,
        residual: &Residual,
        x: Rows,
    ) -> Result<()> {
        let mixture = self.mixture(batch.row_table, self.products.routing.choices.address, experts);
        core.stream.launch(&self.combine_add_norm, [batch.rows, 1, 1], &[&mixture, residual, &x])
    }

    fn outputs(&self) -> Rows {
        Rows::new(self.products.routing.outputs.address, self.moe.hidden)
    }

    /// Both products, for the pairs that are on the lists.
    fn multiply(&self, core: &Core, experts: &Experts, rows: usize, x: Rows) -> Result<()> {
        let inner = Rows::new(self.inner.address, self.moe.width);
        self.products.multiply(core, &experts.weights, rows, [x, inner, self.outputs()])
    }

    /// Writes the weighted sums of the rows in `table`. `choices` has each pair's expert.
    fn add_up(
        &self,
        core: &Core,
        (table, choices): (Address, Address),
        rows: usize,
        experts: &Experts,
        x: Rows,
    ) -> Result<()> {
        let grid = [rows, self.moe.hidden.div_ceil(VECTOR * COMBINE_THREADS), 1];
        core.stream.launch(&self.combine, grid, &[&self.mixture(table, choices, experts), &x])
    }

    fn mixture(&self, table: Address, choices: Address, experts: &Experts) -> Mixture {
        let (shares, counters) = (self.shares.address, self.products.routing.counts.address);
        let biases = address_of(experts.down_biases.as_ref());
        Mixture { table, outputs: self.outputs(), shares, counters, choices, biases }
    }
}

fn address_of(vector: Option<&Vector>) -> Address {
    vector.map_or(0, |vector| vector.buffer.address)
}
