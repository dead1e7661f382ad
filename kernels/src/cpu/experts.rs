//! Mixtures of experts. Each expert runs once, on all the rows that chose it, and rows add them up in order of id.

use std::cell::Cell;

use baton_pages::Token;
use baton_weights::Weight;

use super::best::Best;
use super::context::Context;
use super::grid::{Grid, GridMut};
use super::matrix::{Matrix, load_vector};
use super::memory::Tensor;
use super::norm::{add_scaled, all_finite, sigmoid, softplus};
use crate::{Activation, DeviceSpec, Error, ExpertMap, Gate, Mlp, MoeSpec, MoeWeights, Result, SHARES};

/// One layer's experts.
pub struct Experts {
    pub(super) moe: MoeSpec,
    router: Matrix,
    bias: Vec<f32>,
    /// Those whose home this device is, and copies of others.
    routed: Vec<Expert>,
    pub(super) spares: Vec<Option<Expert>>,
    /// As [`crate::MoeExtras::biases`].
    pub(super) biases: Option<[Weight; 2]>,
    shared: Option<Expert>,
    by_token: Option<Vec<u32>>,
    pub(super) map: ExpertMap,
    /// For each of its cells.
    pub(super) loads: Vec<Cell<u32>>,
}

pub(super) struct Expert {
    /// The matrices share their bytes with these.
    pub weights: Mlp,
    gate_up: Matrix,
    down: Matrix,
    /// Of `gate_up` and of `down`. Most are empty.
    biases: [Vec<f32>; 2],
}

/// One of a row's experts.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub row: usize,
    pub expert: usize,
    pub weight: f32,
}

/// The scratch that every layer's experts share.
pub(super) struct MoeKernel {
    gathered: Tensor,
    gate_up: Tensor,
    activated: Tensor,
}

impl Experts {
    pub(super) fn hidden(&self) -> usize {
        self.moe.hidden
    }

    pub(super) fn held(&self, rank: usize, expert: usize) -> Option<&Expert> {
        match self.map.spare_of(rank, expert) {
            Some(spare) => self.spares[spare].as_ref(),
            None => self.routed.get(expert.checked_sub(self.map.homed(rank).start)?),
        }
    }

    pub(super) fn load(context: &mut Context, spec: &DeviceSpec, weights: &MoeWeights) -> Result<Self> {
        let moe = weights.spec;
        weights.check_extras()?;
        let router = context.load_matrix([&weights.router].into_iter().chain(&weights.extras.shared_gate))?;
        if (router.rows, router.columns) != (moe.experts + usize::from(moe.shared_gate), moe.hidden) {
            return Err(Error::Unsupported(format!("a router needs {} by {} values", moe.experts, moe.hidden)));
        }
        let Context { isa, threads, .. } = context;
        let bias = weights.bias.as_ref().map_or(Ok(vec![0.0; moe.experts]), |bias| load_vector(*isa, threads, bias))?;
        let held = weights.first_routed..weights.first_routed + weights.routed.len();
        if held != spec.rank.experts(moe.experts) || bias.len() != moe.experts {
            return Err(Error::Unsupported(format!(
                "a layer needs its share of {} experts, and a bias each",
                moe.experts
            )));
        }
        let (biases, mut routed) = (weights.extras.biases.clone(), Vec::new());
        for (mlp, id) in weights.routed.iter().zip(held) {
            routed.push(Expert::load(context, &moe, mlp)?.with_biases(&moe, biases.as_ref(), id));
        }
        Ok(Self {
            moe,
            router,
            bias,
            routed,
            spares: (0..spec.spare_experts).map(|_| None).collect(),
            biases,
            shared: weights.shared.as_ref().map(|mlp| Expert::load(context, &moe, mlp)).transpose()?,
            by_token: weights.extras.by_token.clone(),
            map: ExpertMap::new(moe.experts, spec.rank.sizes.experts, spec.spare_experts),
            loads: vec![Cell::new(0); moe.experts * SHARES],
        })
    }
}

impl MoeKernel {
    pub(super) fn new(specs: &[MoeSpec], rows: usize) -> Result<Self> {
        let most = |size: fn(&MoeSpec) -> usize| specs.iter().map(size).max().unwrap_or(0);
        let (hidden, experts) = (most(|moe| moe.hidden), most(|moe| moe.experts));
        let width = most(|moe| moe.width * moe.shared.max(1));
        Ok(Self {
            gathered: Tensor::new(rows, hidden.max(experts + 1))?,
            gate_up: Tensor::new(rows, 2 * width)?,
            activated: Tensor::new(rows, width)?,
        })
    }

    /// Each row's experts, row by row, and the weight of its shared MLP.
    pub(super) fn route(
        &mut self,
        context: &mut Context,
        experts: &Experts,
        tokens: &[Token],
        x: Grid,
    ) -> Result<(Vec<Choice>, Vec<f32>)> {
        let (moe, rows) = (&experts.moe, x.rows());
        let mut logits = self.gathered.write(rows, experts.router.rows)?;
        context.linear(x, &experts.router, logits.reborrow());
        let (mut choices, mut shared_weights) = (Vec::with_capacity(rows * moe.active), Vec::with_capacity(rows));
        for (row, logits) in logits.into_rows().enumerate() {
            let (logits, shared_logit) = logits.split_at_mut(moe.experts);
            shared_weights.push(shared_logit.first().copied().map_or(1.0, sigmoid));
            let given =
                experts.by_token.as_ref().map(|table| &table[tokens[row] as usize * moe.active..][..moe.active]);
            let chosen = route(context, moe, &experts.bias, given, logits);
            choices.extend(chosen.into_iter().map(|(expert, weight)| Choice { row, expert, weight }));
        }
        Ok((choices, shared_weights))
    }

    /// One routed expert's outputs for `inputs`.
    pub(super) fn apply<'a>(
        &mut self,
        context: &mut Context,
        experts: &Experts,
        expert: &Expert,
        inputs: impl ExactSizeIterator<Item = &'a [f32]>,
    ) -> Result<GridMut<'_>> {
        let mut rows = self.gathered.write(inputs.len(), experts.hidden())?;
        rows.reborrow().into_rows().zip(inputs).for_each(|(row, input)| row.copy_from_slice(input));
        expert.apply(context, experts.moe.activation, rows.reborrow(), &mut self.gate_up, &mut self.activated)?;
        Ok(rows)
    }

    /// For a device that holds every expert. `sum` is scratch.
    pub(super) fn mix(
        &mut self,
        context: &mut Context,
        experts: &Experts,
        tokens: &[Token],
        sum: &mut Tensor,
        mut x: GridMut,
    ) -> Result<()> {
        let (moe, (mut choices, shared_weights)) = (&experts.moe, self.route(context, experts, tokens, x.view())?);
        choices.sort_unstable_by_key(|choice| (choice.expert, choice.row));
        let mut sum = sum.write(x.rows(), x.columns())?;
        sum.clear();
        for choices in choices.chunk_by(|a, b| a.expert == b.expert) {
            let (expert, inputs) = (&experts.routed[choices[0].expert], x.view());
            let results = self.apply(context, experts, expert, choices.iter().map(|choice| inputs.row(choice.row)))?;
            for (result, choice) in results.into_rows().zip(choices) {
                add_scaled(sum.row(choice.row), choice.weight, result);
            }
        }
        match &experts.shared {
            Some(shared) => {
                shared.apply(context, moe.activation, x.reborrow(), &mut self.gate_up, &mut self.activated)?
            }
            None => x.clear(),
        }
        for ((x, sum), weight) in x.into_rows().zip(sum.into_rows()).zip(shared_weights) {
            x.iter_mut().zip(sum).for_each(|(shared, routed)| *shared = *shared * weight + *routed);
        }
        Ok(())
    }
}

impl Expert {
    pub(super) fn load(context: &mut Context, moe: &MoeSpec, mlp: &Mlp) -> Result<Self> {
        let (gate_up, down) = (context.load_matrix([&mlp.gate, &mlp.up])?, context.load_matrix([&mlp.down])?);
        if (gate_up.rows, gate_up.columns, down.rows) != (2 * down.columns, moe.hidden, moe.hidden) {
            return Err(Error::Unsupported("an expert's three weights do not fit each other and the model".into()));
        }
        Ok(Self { weights: mlp.clone(), gate_up, down, biases: Default::default() })
    }

    /// With those of routed expert `id`, if the layer has any.
    pub(super) fn with_biases(mut self, moe: &MoeSpec, all: Option<&[Weight; 2]>, id: usize) -> Self {
        if let Some([gate_up, down]) = all {
            let alternating = (0..2).flat_map(|half| (0..moe.width).map(move |at| 2 * (id * moe.width + at) + half));
            self.biases[0] = alternating.map(|index| gate_up.value(index)).collect();
            self.biases[1] = (0..moe.hidden).map(|at| down.value(id * moe.hidden + at)).collect();
        }
        self
    }

    /// Replaces `x` with the expert's output.
    fn apply(
        &self,
        context: &mut Context,
        activation: Activation,
        mut x: GridMut,
        gate_up: &mut Tensor,
        activated: &mut Tensor,
    ) -> Result<()> {
        let mut gate_up = gate_up.write(x.rows(), self.gate_up.rows)?;
        let mut activated = activated.write(x.rows(), self.down.columns)?;
        context.linear(x.view(), &self.gate_up, gate_up.reborrow());
        gate_up.reborrow().into_rows().for_each(|row| add_scaled(row, 1.0, &self.biases[0]));
        context.activate(activation, gate_up.view(), activated.reborrow());
        context.linear(activated.view(), &self.down, x.reborrow());
        x.into_rows().for_each(|row| add_scaled(row, 1.0, &self.biases[1]));
        Ok(())
    }
}

/// One row's experts and their weights. `scores` come in as the router's logits. They choose, unless experts are `given`.
fn route(
    context: &Context,
    moe: &MoeSpec,
    bias: &[f32],
    given: Option<&[u32]>,
    scores: &mut [f32],
) -> Vec<(usize, f32)> {
    let (logit_bias, rank_bias) = if moe.gate == Gate::BiasedSoftmax { (bias, &[][..]) } else { (&[][..], bias) };
    add_scaled(scores, 1.0, logit_bias);
    match moe.gate {
        Gate::Softmax | Gate::BiasedSoftmax => {
            let total = context.isa.exponentiate(scores, context.isa.peak(scores), 1.0);
            scores.iter_mut().for_each(|score| *score /= total);
        }
        Gate::BiasedSigmoid => scores.iter_mut().for_each(|score| *score = sigmoid(*score)),
        Gate::SqrtSoftplus => scores.iter_mut().for_each(|score| *score = softplus(*score).sqrt()),
    }
    let mut ranks = scores.to_vec();
    add_scaled(&mut ranks, 1.0, rank_bias);
    let finite = all_finite(&ranks);
    if moe.groups_kept < moe.groups {
        let (size, counted) = (moe.experts / moe.groups, if moe.gate == Gate::Softmax { 1 } else { 2 });
        let merit = |group| Best::of(counted, group).iter().map(|best| best.1).sum();
        let merits: Vec<f32> = ranks.chunks(size).map(merit).collect();
        for &(group, _) in &Best::of(moe.groups, &merits)[moe.groups_kept..] {
            ranks[group as usize * size..][..size].fill(f32::NEG_INFINITY);
        }
    }
    let best = match given {
        Some(given) => given.to_vec(),
        None => Best::of(moe.active, &ranks).into_iter().map(|(expert, _)| expert).collect(),
    };
    let chosen = best.iter().map(|&expert| (expert as usize, scores[expert as usize]));
    // Ranking passes over a NaN, which must still show in the result.
    let total = if !finite {
        f32::NAN
    } else if moe.normalise {
        chosen.clone().map(|(_, score)| score).sum::<f32>()
    } else {
        1.0
    };
    // Every sigmoid can underflow to zero.
    chosen.map(|(expert, score)| (expert, score / (total + 1e-20) * moe.scale)).collect()
}
