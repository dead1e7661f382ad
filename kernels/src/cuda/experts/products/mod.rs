//! Launching the grouped products. A launch takes a *group*: neighbouring experts whose weights have one format.

mod weights;

use std::{ops::Range, sync::Arc};

use baton_weights::Scheme;

use super::{
    bands::{Arranger, Projection},
    sources::COUNTER_BYTES,
    thin::{Arguments, ThinExperts},
};
use crate::{
    MoeSpec, Result,
    cuda::{
        core::Core,
        driver::{Address, Argument, Buffer, Company, Kernel, Kernels, PANEL},
        quantised::{Packed, Readers},
        tensor::{Rows, Vector},
    },
};

/// With more rows than this for the average expert, arithmetic is the limit rather than reading bf16 weights.
const BUSY_EXPERT_ROWS: usize = 56;
/// Up to this many, weights that are all in bf16 take `products_transposed.cu`.
const TRANSPOSED_EXPERT_ROWS: usize = 384;
/// Up to this many, they take its quiet form.
const QUIET_EXPERT_ROWS: usize = 20;
/// With more than this, many experts would fill a quiet task and have their quantised weights read twice.
const BUSY_QUANTISED_ROWS: usize = 28;

/// The kernels that multiply rows by the experts of one spec.
pub(super) struct GroupedProducts {
    moe: MoeSpec,
    pub(super) routing: Routing,
    arranger: Arranger,
    quiet: Products,
    /// Only on Hopper.
    busy: Option<Products>,
    /// With one band to a tile, and with two. These too are only on Hopper.
    transposed: Option<[Kernel; 2]>,
    thin: Option<ThinExperts>,
    /// For each scheme among the weights so far.
    quantised: Vec<(Scheme, Arc<QuantisedProducts>)>,
}

struct QuantisedProducts {
    /// The quiet and then the busy, each by projection.
    kernels: [[Kernel; 2]; 2],
    thin: Option<ThinExperts>,
}

/// What routing writes for the products, and where they leave their results.
pub(super) struct Routing {
    pub(super) counts: Buffer,
    pub(super) lists: Buffer,
    /// Each pair's expert.
    pub(super) choices: Buffer,
    /// Before there are outputs, it holds the first product's inputs if they are rounded.
    pub(super) outputs: Buffer,
}

/// One layer's weights.
pub(super) struct ExpertWeights {
    gate_up: Vec<ExpertGroup>,
    down: Vec<ExpertGroup>,
}

struct ExpertGroup {
    projection: Projection,
    experts: Range<usize>,
    /// Whether those are the lists of slots for copies.
    is_spare: bool,
    weights: Weights,
    /// Its experts' gate and up biases.
    biases: Option<Vector>,
}

enum Weights {
    /// bf16, in bands.
    Plain(Buffer),
    Packed(Packed, Arc<QuantisedProducts>),
}

/// What a bf16 product reads and writes.
#[repr(C)]
struct Operands {
    weights: Address,
    from: Rows,
    to: Rows,
}

impl Argument for Operands {}

/// A group's share of what routing wrote.
#[repr(C)]
struct Lists {
    counters: Address,
    pairs: Address,
    experts: u32,
    capacity: u32,
    biases: Address,
}

impl Argument for Lists {}

/// A layer's experts, as the kernels for a few rows take them.
pub(super) struct Thin<'a> {
    kernels: &'a ThinExperts,
    gate_up: Address,
    down: Address,
    experts: Range<usize>,
}

/// The two bf16 products, at one size of tile.
struct Products {
    /// By projection.
    kernels: [Kernel; 2],
    /// Blocks stay resident and take tiles in turn.
    blocks: usize,
}

impl Products {
    fn new(core: &Core, kernels: &Kernels, [gate_up, down]: [&'static str; 2]) -> Result<Self> {
        let kernels = [kernels.get(gate_up)?, kernels.get(down)?];
        let blocks = kernels[0].resident_blocks(&core.stream.context)?;
        Ok(Self { kernels, blocks })
    }
}

impl GroupedProducts {
    pub(super) fn new(core: &Core, moe: &MoeSpec, kernels: &Kernels, routing: Routing) -> Result<Self> {
        let (mut busy, mut transposed, mut thin) = (None, None, None);
        if core.target.hopper {
            // Their blocks come in clusters of two.
            let coupled = [kernels.get("busy_experts_gate_up")?, kernels.get("busy_experts_down")?];
            busy = Some(Products { kernels: coupled, blocks: core.stream.context.processors / 2 * 2 });
            transposed = Some([kernels.get("quiet_experts")?, kernels.get("transposed_experts")?]);
            thin = Some(ThinExperts::new(kernels, PANEL)?);
        }
        let quiet = Products::new(core, kernels, ["experts_gate_up", "experts_down"])?;
        Ok(Self {
            moe: *moe,
            routing,
            arranger: Arranger::new(kernels)?,
            quiet,
            busy,
            transposed,
            thin,
            quantised: Vec::new(),
        })
    }

    /// The kernels for a few rows, and the weights of both projections, if the experts all have a format that they take.
    pub(super) fn thin<'a>(&'a self, core: &Core, experts: &'a ExpertWeights, rows: usize) -> Option<Thin<'a>> {
        let ([first], [second]) = (&experts.gate_up[..], &experts.down[..]) else { return None };
        let (kernels, gate_up, down) = match (&first.weights, &second.weights) {
            (Weights::Plain(gate_up), Weights::Plain(down)) => (&self.thin, gate_up, down),
            (Weights::Packed(gate_up, kernels), Weights::Packed(down, others)) if Arc::ptr_eq(kernels, others) => {
                (&kernels.thin, &gate_up.buffer, &down.buffer)
            }
            _ => return None,
        };
        let kernels = kernels.as_ref().filter(|kernels| core.is_few(rows) && kernels.takes(&self.moe, rows))?;
        Some(Thin { kernels, gate_up: gate_up.address, down: down.address, experts: first.experts.clone() })
    }

    /// Queues both projections, and the sum into `x`.
    pub(super) fn mix_few(
        &self,
        core: &Core,
        Thin { kernels, gate_up, down, experts }: Thin,
        rows: usize,
        [x, inner]: [Rows; 2],
        [table, shares]: [Address; 2],
    ) -> Result<()> {
        let arguments = Arguments {
            weights: gate_up,
            from: x,
            to: inner,
            table,
            choices: self.routing.choices.address,
            shares,
            first: experts.start as u32,
            experts: experts.len() as u32,
        };
        kernels.mix(&core.stream, &self.moe, rows, arguments, down)
    }

    /// Queues both projections for the pairs of `rows` routed rows.
    pub(super) fn multiply(
        &self,
        core: &Core,
        experts: &ExpertWeights,
        rows: usize,
        [x, inner, outputs]: [Rows; 3],
    ) -> Result<()> {
        if let (Some([one_band, two_bands]), [first], [second]) =
            (&self.transposed, &experts.gate_up[..], &experts.down[..])
            && let (Weights::Plain(gate_up), Weights::Plain(down)) = (&first.weights, &second.weights)
            && !self.exceeds(core, rows, TRANSPOSED_EXPERT_ROWS)
        {
            let gate_up = Operands { weights: gate_up.address, from: x, to: inner };
            let down = Operands { weights: down.address, from: inner, to: outputs };
            let (lists, shared) = (self.lists_of(core, first), self.shared_in(first));
            let (kernel, blocks) = match self.exceeds(core, rows, QUIET_EXPERT_ROWS) {
                true => (two_bands, core.stream.context.processors),
                false => (one_band, 2 * core.stream.context.processors),
            };
            return core.stream.launch(kernel, [blocks, 1, 1], &[&gate_up, &down, &lists, &shared]);
        }
        self.project(core, &experts.gate_up, rows, [x, inner], false)?;
        self.project(core, &experts.down, rows, [inner, outputs], experts.input_rounding().is_some())
    }

    /// Queues one projection. Later groups take up the processors that the first leaves idle, which hides bf16 shared
    /// experts behind int4 routed ones. It `is_routed` if no kernel from here on can start before the lists are whole.
    fn project(
        &self,
        core: &Core,
        groups: &[ExpertGroup],
        rows: usize,
        ends: [Rows; 2],
        is_routed: bool,
    ) -> Result<()> {
        let rounds = |group: &ExpertGroup| matches!(&group.weights, Weights::Packed(weights, _) if weights.kernels.rounds_inputs());
        // A group that rounds its inputs must wait for the kernel that does it, whose room all groups share.
        let together = groups.len() > 1 && !groups.iter().any(rounds);
        groups.iter().enumerate().try_for_each(|(index, group)| {
            let company = match (together, index) {
                (false, _) => Company::Alone,
                (true, 0) => Company::Leads,
                (true, _) => Company::Follows,
            };
            match &group.weights {
                Weights::Plain(weights) => self.multiply_plain(core, group, weights, rows, ends, company),
                Weights::Packed(weights, kernels) => {
                    self.multiply_packed(core, group, (weights, kernels), rows, ends, (company, is_routed))
                }
            }
        })
    }

    fn lists_of(&self, core: &Core, ExpertGroup { experts, biases, .. }: &ExpertGroup) -> Lists {
        let capacity = core.setup.limits.rows;
        Lists {
            counters: self.routing.counts.address + (COUNTER_BYTES * experts.start) as u64,
            pairs: self.routing.lists.address + (4 * capacity * experts.start) as u64,
            experts: experts.len() as u32,
            capacity: capacity as u32,
            biases: biases.as_ref().map_or(0, |biases| biases.buffer.address),
        }
    }

    fn shared_in(&self, ExpertGroup { experts, .. }: &ExpertGroup) -> usize {
        (self.moe.experts.max(experts.start)..experts.end).len()
    }

    /// Whether the average expert has more than `limit` of these rows. Batch invariance takes every step for busy.
    fn exceeds(&self, core: &Core, rows: usize, limit: usize) -> bool {
        core.setup.limits.batch_invariant || rows * self.moe.active > limit * self.moe.experts
    }

    fn multiply_plain(
        &self,
        core: &Core,
        group: &ExpertGroup,
        weights: &Buffer,
        rows: usize,
        [from, to]: [Rows; 2],
        company: Company,
    ) -> Result<()> {
        let products = self.busy.as_ref().filter(|_| self.exceeds(core, rows, BUSY_EXPERT_ROWS)).unwrap_or(&self.quiet);
        let (kernel, lists) = (&products.kernels[group.projection as usize], self.lists_of(core, group));
        // Shared experts are fetched while the kernel waits for its inputs, and one that follows does not wait.
        let shared = match company {
            Company::Follows => 0,
            Company::Alone | Company::Leads => self.shared_in(group),
        };
        let operands = Operands { weights: weights.address, from, to };
        core.stream.launch(kernel, [products.blocks, 1, 1], &[&operands, &lists, &shared, &company])
    }

    fn multiply_packed(
        &self,
        core: &Core,
        group: &ExpertGroup,
        (weights, kernels): (&Packed, &QuantisedProducts),
        rows: usize,
        [from, to]: [Rows; 2],
        (company, is_routed): (Company, bool),
    ) -> Result<()> {
        let (slots, lists) = (self.moe.active + self.moe.shared, self.lists_of(core, group));
        let first = group.experts.start as u32;
        let mut readers =
            Readers { choices: self.routing.choices.address, first, count: lists.experts, ..Readers::ONE };
        let (inputs, space, outputs) = match group.projection {
            Projection::GateUp => {
                // A row's experts share its rounding, unless each has a static scale of its own.
                readers.copies = if weights.is_static() { slots as u32 } else { 1 };
                (rows * readers.copies as usize, &self.routing.outputs, self.moe.width)
            }
            Projection::Down => {
                (readers.slots, readers.own_slots) = (slots as u32, self.moe.active as u32);
                (rows * slots, &weights.kernels.rounded, self.moe.hidden)
            }
        };
        let by_pair = usize::from(readers.copies > 1);
        // A kernel that starts only once the routing is done can fetch its weights while its inputs are being made.
        let rounding = if is_routed { Company::Alone } else { Company::Leads };
        let inputs = weights.inputs(&core.stream, from, inputs, space, readers, rounding)?;
        let (operands, is_routed) =
            (weights.operands(inputs, to, outputs), is_routed || weights.kernels.rounds_inputs());
        let busy = self.exceeds(core, rows, BUSY_QUANTISED_ROWS);
        let products = &weights.kernels.products[usize::from(busy)];
        let kernel = &kernels.kernels[usize::from(busy)][group.projection as usize];
        core.stream.launch(
            kernel,
            [products.blocks, 1, 1],
            &[&operands, &lists, &by_pair, &usize::from(is_routed), &company],
        )
    }
}
