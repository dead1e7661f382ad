//! Mixtures of experts. Each expert runs once, on all the rows that chose it, and rows add them up in order of id.

use baton_pages::Token;

use super::best::Best;
use super::context::Context;
use super::grid::GridMut;
use super::matrix::{Matrix, load_vector};
use super::memory::Tensor;
use super::norm::{add_scaled, all_finite, sigmoid, softplus};
use crate::{Activation, Error, Gate, Mlp, MoeSpec, MoeWeights, Result};

/// One layer's experts.
pub struct Experts {
    moe: MoeSpec,
    router: Matrix,
    bias: Vec<f32>,
    /// Those that this device holds, from `first_routed` on.
    routed: Vec<Expert>,
    first_routed: usize,
    shared: Option<Expert>,
    by_token: Option<Vec<u32>>,
}

struct Expert {
    gate_up: Matrix,
    down: Matrix,
    /// Of `gate_up` and of `down`. Most are empty.
    biases: [Vec<f32>; 2],
}

/// The scratch that every layer's experts share.
pub(super) struct MoeKernel {
    gathered: Tensor,
    sum: Tensor,
    gate_up: Tensor,
    activated: Tensor,
}

impl Experts {
    pub(super) fn hidden(&self) -> usize {
        self.moe.hidden
    }

    pub(super) fn needs_tokens(&self) -> bool {
        self.by_token.is_some()
    }

    pub(super) fn load(context: &mut Context, weights: &MoeWeights) -> Result<Self> {
        let (Context { isa, threads, .. }, moe) = (context, weights.spec);
        weights.check_extras()?;
        let router = Matrix::load(threads, [&weights.router].into_iter().chain(&weights.extras.shared_gate))?;
        if (router.rows, router.columns) != (moe.experts + usize::from(moe.shared_gate), moe.hidden) {
            return Err(Error::Unsupported(format!("a router needs {} by {} values", moe.experts, moe.hidden)));
        }
        let bias = weights.bias.as_ref().map_or(Ok(vec![0.0; moe.experts]), |bias| load_vector(*isa, threads, bias))?;
        let first_routed = weights.first_routed;
        if first_routed + weights.routed.len() > moe.experts || bias.len() != moe.experts {
            return Err(Error::Unsupported(format!("a layer has up to {} experts, and a bias for each", moe.experts)));
        }
        let mut load = |mlp: &Mlp| {
            let (gate_up, down) = (Matrix::load(threads, [&mlp.gate, &mlp.up])?, Matrix::load(threads, [&mlp.down])?);
            if (gate_up.rows, gate_up.columns, down.rows) != (2 * down.columns, moe.hidden, moe.hidden) {
                return Err(Error::Unsupported("an expert's three weights do not fit each other and the model".into()));
            }
            Ok(Expert { gate_up, down, biases: Default::default() })
        };
        let mut routed: Vec<Expert> = weights.routed.iter().map(&mut load).collect::<Result<_>>()?;
        if let Some([gate_up, down]) = &weights.extras.biases {
            for (expert, id) in routed.iter_mut().zip(first_routed..) {
                let alternating =
                    (0..2).flat_map(|half| (0..moe.width).map(move |at| 2 * (id * moe.width + at) + half));
                expert.biases[0] = alternating.map(|index| gate_up.value(index)).collect();
                expert.biases[1] = (0..moe.hidden).map(|at| down.value(id * moe.hidden + at)).collect();
            }
        }
        let shared = weights.shared.as_ref().map(load).transpose()?;
        Ok(Self { moe, router, bias, routed, first_routed, shared, by_token: weights.extras.by_token.clone() })
    }
}

impl MoeKernel {
    pub(super) fn new(specs: &[MoeSpec], rows: usize) -> Result<Self> {
        let most = |size: fn(&MoeSpec) -> usize| specs.iter().map(size).max().unwrap_or(0);
        let (hidden, experts) = (most(|moe| moe.hidden), most(|moe| moe.experts));
        let width = most(|moe| moe.width * moe.shared.max(1));
        Ok(Self {
            gathered: Tensor::new(rows, hidden.max(experts + 1))?,
            sum: Tensor::new(rows, hidden)?,
            gate_up: Tensor::new(rows, 2 * width)?,
            activated: Tensor::new(rows, width)?,
        })
    }

    pub(super) fn mix(
        &mut self,
        context: &mut Context,
        experts: &Experts,
        tokens: &[Token],
        mut x: GridMut,
    ) -> Result<()> {
        let (rows, hidden) = (x.rows(), x.columns());
        let mut logits = self.gathered.write(rows, experts.router.rows)?;
        context.linear(x.view(), &experts.router, logits.reborrow());
        let held = experts.first_routed..experts.first_routed + experts.routed.len();
        let mut choices = Vec::with_capacity(rows * experts.moe.active);
        let (moe, mut shared_weights) = (&experts.moe, Vec::with_capacity(rows));
        for (row, logits) in logits.into_rows().enumerate() {
            let (logits, shared_logit) = logits.split_at_mut(moe.experts);
            shared_weights.push(shared_logit.first().copied().map_or(1.0, sigmoid));
            let given =
                experts.by_token.as_ref().map(|table| &table[tokens[row] as usize * moe.active..][..moe.active]);
            let chosen = route(context, moe, &experts.bias, given, logits);
            let held = chosen.into_iter().filter(|(expert, _)| held.contains(expert));
            choices.extend(held.map(|(expert, weight)| (expert - experts.first_routed, row, weight)));
        }
        choices.sort_unstable_by_key(|&(expert, row, _)| (expert, row));

        let mut sum = self.sum.write(rows, hidden)?;
        sum.clear();
        for choices in choices.chunk_by(|a, b| a.0 == b.0) {
            let mut gathered = self.gathered.write(choices.len(), hidden)?;
            for (index, &(_, row, _)) in choices.iter().enumerate() {
                gathered.row(index).copy_from_slice(x.row(row));
            }
            experts.routed[choices[0].0].apply(
                context,
                moe.activation,
                gathered.reborrow(),
                &mut self.gate_up,
                &mut self.activated,
            )?;
            for (result, &(_, row, weight)) in gathered.into_rows().zip(choices) {
                add_scaled(sum.row(row), weight, result);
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
