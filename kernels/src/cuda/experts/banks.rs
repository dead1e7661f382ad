//! Launching the grouped products. A launch takes a *bank*: neighbouring experts whose weights have one format.

use std::ops::Range;

use super::{COUNTER_BYTES, Experts, MoeKernel, bands::BAND_ROWS};
use crate::{
    Mlp, MoeWeights, Result,
    cuda::{
        core::Core,
        driver::{Address, Argument, Buffer, Kernel, Kernels},
        matrix::Block,
        quantised::{Packed, Readers},
        tensor::Rows,
        weights::{Window, check_length},
    },
};

/// With more rows than this for the average expert, arithmetic is the limit rather than reading bf16 weights.
const BUSY_EXPERT_ROWS: usize = 56;
/// With more than this, many experts would fill a quiet task and have their quantised weights read twice.
const BUSY_QUANTISED_ROWS: usize = 28;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Projection {
    GateUp,
    Down,
}

pub(super) struct Bank {
    projection: Projection,
    experts: Range<usize>,
    weights: Weights,
}

enum Weights {
    /// bf16, in bands.
    Plain(Buffer),
    Packed(Packed),
}

/// What a bf16 product reads and writes.
#[repr(C)]
struct Operands {
    weights: Address,
    from: Rows,
    to: Rows,
}

impl Argument for Operands {}

/// A bank's share of what routing wrote.
#[repr(C)]
struct Lists {
    counters: Address,
    pairs: Address,
    experts: u32,
    capacity: u32,
}

impl Argument for Lists {}

/// Whether a launch runs beside its neighbours, as `common.cuh` describes.
#[derive(Clone, Copy)]
#[repr(u64)]
enum Company {
    Alone,
    Leads,
    Follows,
}

impl Argument for Company {}

/// The two bf16 products, at one size of tile.
pub(super) struct Products {
    /// By projection.
    kernels: [Kernel; 2],
    /// Blocks stay resident and take tiles in turn.
    blocks: usize,
}

impl Products {
    pub(super) fn quiet(core: &Core, kernels: &Kernels) -> Result<Self> {
        Self::new(core, [kernels.get("experts_gate_up")?, kernels.get("experts_down")?])
    }

    pub(super) fn busy(core: &Core, kernels: &Kernels) -> Result<Self> {
        Self::new(core, [kernels.get("busy_experts_gate_up")?, kernels.get("busy_experts_down")?])
    }

    fn new(core: &Core, kernels: [Kernel; 2]) -> Result<Self> {
        let blocks = kernels[0].resident_blocks(&core.stream.context)?;
        Ok(Self { kernels, blocks })
    }
}

impl Projection {
    /// Its weights for the `inner` values of an MLP.
    fn block(self, mlp: &Mlp, inner: Range<usize>) -> Block<'_> {
        let hidden = 0..mlp.down.rows;
        match self {
            Self::GateUp => {
                Block { weight: &mlp.gate, up: Some(&mlp.up), window: Window { rows: inner, columns: hidden } }
            }
            Self::Down => Block { weight: &mlp.down, up: None, window: Window { rows: hidden, columns: inner } },
        }
    }
}

impl MoeKernel {
    pub(super) fn load_banks(
        &self,
        core: &mut Core,
        mixture: &MoeWeights,
        projection: Projection,
    ) -> Result<Vec<Bank>> {
        let (moe, first) = (&self.moe, mixture.first_routed);
        let routed = (first..).zip(&mixture.routed).map(|(expert, mlp)| (expert, mlp, 0));
        let parts = |mlp| (0..moe.shared).map(move |part| (moe.experts + part, mlp, part * moe.width));
        let blocks: Vec<_> = (routed.chain(mixture.shared.iter().flat_map(parts)))
            .map(|(expert, mlp, start)| (expert, projection.block(mlp, start..start + moe.width)))
            .collect();
        blocks.iter().flat_map(|(_, block)| block.weights()).try_for_each(check_length)?;
        // The experts of a bank may have different static scales.
        let kind = |block: &Block| block.format().map(|(scheme, input)| (scheme, input.is_some()));
        let load = |run: &[(usize, Block)]| {
            let blocks = Vec::from_iter(run.iter().map(|(_, block)| block));
            let weights = match blocks[0].format() {
                None => Weights::Plain(self.arranger.load(core, projection, &blocks)?),
                Some((scheme, _)) => {
                    let suite = core.suite(scheme)?;
                    Weights::Packed(Packed::load(core, suite, &blocks, BAND_ROWS)?)
                }
            };
            Ok(Bank { projection, experts: run[0].0..run[0].0 + run.len(), weights })
        };
        blocks.chunk_by(|a, b| a.0 + 1 == b.0 && kind(&a.1) == kind(&b.1)).map(load).collect()
    }

    /// Queues both projections for the pairs of `rows` routed rows.
    pub(super) fn multiply(
        &self,
        core: &Core,
        experts: &Experts,
        rows: usize,
        [x, inner, outputs]: [Rows; 3],
    ) -> Result<()> {
        if let (Some(both), [first], [second]) = (&self.both, &experts.gate_up[..], &experts.down[..])
            && let (Weights::Plain(gate_up), Weights::Plain(down)) = (&first.weights, &second.weights)
            && !self.exceeds(rows, BUSY_EXPERT_ROWS)
        {
            let gate_up = Operands { weights: gate_up.address, from: x, to: inner };
            let down = Operands { weights: down.address, from: inner, to: outputs };
            let (lists, shared) = (self.lists_of(core, first), self.shared_in(first));
            return core.stream.launch(both, [self.quiet.blocks, 1, 1], &[&gate_up, &down, &lists, &shared]);
        }
        self.project(core, &experts.gate_up, rows, [x, inner])?;
        self.project(core, &experts.down, rows, [inner, outputs])
    }

    /// Queues one projection. Later banks take up the processors that the first leaves idle, which hides bf16 shared
    /// experts behind int4 routed ones.
    fn project(&self, core: &Core, banks: &[Bank], rows: usize, ends: [Rows; 2]) -> Result<()> {
        let rounds = |bank: &Bank| matches!(&bank.weights, Weights::Packed(weights) if weights.suite.rounds_inputs());
        // A bank that rounds its inputs must wait for the kernel that does it, whose room all banks share.
        let together = banks.len() > 1 && !banks.iter().any(rounds);
        banks.iter().enumerate().try_for_each(|(index, bank)| {
            let company = match (together, index) {
                (false, _) => Company::Alone,
                (true, 0) => Company::Leads,
                (true, _) => Company::Follows,
            };
            match &bank.weights {
                Weights::Plain(weights) => self.multiply_plain(core, bank, weights, rows, ends, company),
                Weights::Packed(weights) => self.multiply_packed(core, bank, weights, rows, ends, company),
            }
        })
    }

    fn lists_of(&self, core: &Core, Bank { experts, .. }: &Bank) -> Lists {
        let capacity = core.setup.limits.rows;
        Lists {
            counters: self.counts.address + (COUNTER_BYTES * experts.start) as u64,
            pairs: self.lists.address + (4 * capacity * experts.start) as u64,
            experts: experts.len() as u32,
            capacity: capacity as u32,
        }
    }

    fn shared_in(&self, Bank { experts, .. }: &Bank) -> usize {
        (self.moe.experts.max(experts.start)..experts.end).len()
    }

    /// Whether the average expert has more than `limit` of these rows.
    fn exceeds(&self, rows: usize, limit: usize) -> bool {
        rows * self.moe.active > limit * self.moe.experts
    }

    fn multiply_plain(
        &self,
        core: &Core,
        bank: &Bank,
        weights: &Buffer,
        rows: usize,
        [from, to]: [Rows; 2],
        company: Company,
    ) -> Result<()> {
        let products = self.busy.as_ref().filter(|_| self.exceeds(rows, BUSY_EXPERT_ROWS)).unwrap_or(&self.quiet);
        let (kernel, lists) = (&products.kernels[bank.projection as usize], self.lists_of(core, bank));
        // Shared experts are fetched while the kernel waits for its inputs, and one that follows does not wait.
        let shared = match company {
            Company::Follows => 0,
            Company::Alone | Company::Leads => self.shared_in(bank),
        };
        let operands = Operands { weights: weights.address, from, to };
        core.stream.launch(kernel, [products.blocks, 1, 1], &[&operands, &lists, &shared, &company])
    }

    fn multiply_packed(
        &self,
        core: &Core,
        bank: &Bank,
        weights: &Packed,
        rows: usize,
        [from, to]: [Rows; 2],
        company: Company,
    ) -> Result<()> {
        let (slots, lists) = (self.moe.active + self.moe.shared, self.lists_of(core, bank));
        let first = bank.experts.start as u32;
        let mut readers = Readers { choices: self.choices.address, first, count: lists.experts, ..Readers::ONE };
        let (inputs, space, outputs) = match bank.projection {
            Projection::GateUp => {
                // A row's experts share its rounding, unless each has a static scale of its own.
                readers.copies = if weights.is_static() { slots as u32 } else { 1 };
                (rows * readers.copies as usize, &self.outputs, self.moe.width)
            }
            Projection::Down => {
                (readers.slots, readers.own_slots) = (slots as u32, self.moe.active as u32);
                (rows * slots, &weights.suite.rounded, self.moe.hidden)
            }
        };
        let by_pair = usize::from(readers.copies > 1);
        let operands = weights.operands(weights.inputs(&core.stream, from, inputs, space, readers)?, to, outputs);
        let busy = self.exceeds(rows, BUSY_QUANTISED_ROWS);
        let products = &weights.suite.products[usize::from(busy)];
        let kernel = &products.grouped[bank.projection as usize];
        core.stream.launch(kernel, [products.blocks, 1, 1], &[&operands, &lists, &by_pair, &company])
    }
}
