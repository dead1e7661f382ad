//! A mixture of experts, with or without an MLP that every token shares.

use baton_kernels::{Device, Gate, MoeSpec, Result};

use super::Forward;
use super::mlp::{MlpLayer, PROJECTIONS};
use crate::builder::{Builder, of_heads, widen};
use crate::parameters::{ExpertNames, ExpertsId, ExpertsParameter};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MoeConfig {
    pub spec: MoeSpec,
    /// That of the shared MLP. Unless it is `spec.shared` experts' widths, that MLP runs apart.
    pub shared_width: usize,
    /// Whether a table gives each token its experts.
    pub by_token: bool,
    pub(crate) names: MoeNames,
}

/// The router's and the experts' names start with the block's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MoeNames {
    pub block: &'static str,
    pub router: &'static str,
    /// It follows the router's name.
    pub router_bias: &'static str,
    pub experts: ExpertNames,
    pub shared: &'static str,
}

impl MoeNames {
    pub(crate) const USUAL: Self = Self {
        block: "mlp",
        router: "gate",
        router_bias: "e_score_correction_bias",
        experts: ExpertNames::Separate(PROJECTIONS),
        shared: "shared_experts",
    };
}

impl MoeConfig {
    pub(crate) fn new(spec: MoeSpec) -> Self {
        Self { spec, shared_width: spec.shared * spec.width, by_token: false, names: MoeNames::USUAL }
    }
}

pub(crate) struct MoeLayer {
    experts: ExpertsId,
    /// Whether other ranks hold some of them.
    is_spread: bool,
    /// Whether tensor ranks each have a part of every expert.
    is_sliced: bool,
    /// Unless it runs as more experts that every row chooses.
    shared: Option<MlpLayer>,
}

impl MoeLayer {
    pub(crate) fn declare(b: &mut Builder, config: &MoeConfig) -> Self {
        let &MoeConfig { mut spec, shared_width: width, by_token, names } = config;
        let (hidden, block) = (spec.hidden, format!("{}.{}", names.block, names.shared));
        let parts = if let ExpertNames::Separate(parts) = names.experts { parts } else { PROJECTIONS };
        let (gate, mut together, mut apart) = (format!("{block}_gate"), None, None);
        let (whole_width, slice, is_spread) =
            (spec.width, b.rank().expert_width(spec.width), b.rank().sizes.experts > 1);
        if width > 0 && (is_spread || width != spec.shared * spec.width) {
            widen(&mut b.widths.queries, hidden);
            let mut mlp = MlpLayer::declare(b, &block, parts, width, spec.activation.limit());
            mlp.output_gate = spec.shared_gate.then(|| b.table(&gate, 1, hidden));
            (apart, spec.shared, spec.shared_gate) = (Some(mlp), 0, false);
        } else if width > 0 {
            let ([gate, up, down], own) =
                (parts.map(|part| format!("{block}.{part}")), of_heads(&slice, spec.shared, 0));
            let [gate, up] = [gate, up].map(|name| b.module(&name, width, hidden).with_rows(own.clone()));
            together = Some([gate, up, b.module(&down, hidden, width).with_columns(own)]);
        }
        spec.width = slice.len();
        let router = b.module(&format!("{}.{}", names.block, names.router), spec.experts, hidden);
        b.device.add_experts(&spec);
        b.parameters.experts.push(ExpertsParameter {
            layer: b.layer.unwrap_or(0),
            spec,
            slice,
            width: whole_width,
            bias: (spec.gate != Gate::Softmax && !by_token).then(|| format!("{}.{}", router.name, names.router_bias)),
            by_token: by_token.then(|| (format!("{}.tid2eid", router.name), b.device.vocab)),
            router,
            held: b.device.rank.experts(spec.experts),
            spares: b.device.spare_experts,
            block: b.name(names.block),
            names: names.experts,
            shared: together,
            shared_gate: spec.shared_gate.then(|| b.module(&gate, 1, hidden)),
        });
        let is_sliced = !is_spread && b.rank().sizes.tensor > 1;
        Self { experts: ExpertsId(b.parameters.experts.len() - 1), is_spread, is_sliced, shared: apart }
    }

    /// The experts, if their sum on this rank is the block's whole result.
    pub(crate) fn whole(&self) -> Option<ExpertsId> {
        if self.is_spread || self.is_sliced || self.shared.is_some() { None } else { Some(self.experts) }
    }

    /// Replaces `x` with the experts' sum. A shared MLP's halves run while rows travel to other ranks, and back.
    pub(crate) fn run<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let experts = &forward.weights[self.experts];
        if self.is_spread {
            forward.device.dispatch(forward.batch, experts, &forward.t.x)?;
        }
        if let Some(shared) = &self.shared {
            shared.activate(forward)?;
        }
        if self.is_spread {
            forward.device.multiply_experts(forward.batch, experts)?;
        }
        if let Some(shared) = &self.shared {
            shared.project_aside(forward)?;
        }
        let Forward { device, batch, t, .. } = forward;
        if self.is_spread {
            device.combine(batch, experts, &mut t.x)?;
        } else {
            device.mix_experts(batch, experts, &mut t.x)?;
        }
        if self.shared.is_some() { device.add(batch, &mut t.x, &t.queries) } else { Ok(()) }
    }
}
