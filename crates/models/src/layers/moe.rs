//! A mixture of experts, with or without an MLP that every token shares.

use baton_kernels::{Device, Gate, MoeSpec, Result};

use super::Forward;
use super::mlp::{MlpLayer, PROJECTIONS};
use crate::builder::Builder;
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
    /// In a group the routed experts see every rank's rows and the shared MLP only this rank's, so it runs apart.
    pub shared: Option<MlpLayer>,
}

impl MoeLayer {
    pub(crate) fn declare(b: &mut Builder, config: &MoeConfig) -> Self {
        let &MoeConfig { mut spec, shared_width: width, by_token, names } = config;
        let (hidden, block) = (spec.hidden, format!("{}.{}", names.block, names.shared));
        let parts = if let ExpertNames::Separate(parts) = names.experts { parts } else { PROJECTIONS };
        let (gate, mut together, mut apart) = (format!("{block}_gate"), None, None);
        if width > 0 && (b.sharding.ranks > 1 || width != spec.shared * spec.width) {
            let mut mlp = MlpLayer::declare(b, &block, parts, width, spec.activation.limit());
            mlp.output_gate = spec.shared_gate.then(|| b.table(&gate, 1, hidden));
            (apart, spec.shared, spec.shared_gate) = (Some(mlp), 0, false);
        } else if width > 0 {
            let shapes = [(parts[0], width, hidden), (parts[1], width, hidden), (parts[2], hidden, width)];
            together = Some(shapes.map(|(part, rows, columns)| b.module(&format!("{block}.{part}"), rows, columns)));
        }
        let router = b.module(&format!("{}.{}", names.block, names.router), spec.experts, hidden);
        b.device.add_experts(&spec);
        b.parameters.experts.push(ExpertsParameter {
            layer: b.layer.unwrap_or(0),
            spec,
            bias: (spec.gate != Gate::Softmax && !by_token).then(|| format!("{}.{}", router.name, names.router_bias)),
            by_token: by_token.then(|| (format!("{}.tid2eid", router.name), b.device.vocab)),
            router,
            held: b.sharding.experts(spec.experts),
            block: b.name(names.block),
            names: names.experts,
            shared: together,
            shared_gate: spec.shared_gate.then(|| b.module(&gate, 1, hidden)),
        });
        Self { experts: ExpertsId(b.parameters.experts.len() - 1), shared: apart }
    }

    /// Replaces `x` with the experts' sum.
    pub(crate) fn mix<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.mix_experts(batch, &weights[self.experts], &mut t.x)
    }
}
