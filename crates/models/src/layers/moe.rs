//! A mixture of experts, with or without an MLP that every token shares.

use baton_kernels::{Device, Gate, MoeSpec, Result};

use super::Forward;
use super::mlp::MlpLayer;
use crate::builder::Builder;
use crate::parameters::{ExpertNames, ExpertsId, ExpertsParameter};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MoeConfig {
    pub spec: MoeSpec,
    pub(crate) names: MoeNames,
}

/// The router's and the experts' names start with the block's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MoeNames {
    pub block: &'static str,
    pub router: &'static str,
    pub experts: ExpertNames,
}

impl MoeNames {
    pub(crate) const USUAL: Self =
        Self { block: "mlp", router: "gate", experts: ExpertNames::Separate(["gate_proj", "up_proj", "down_proj"]) };
}

pub(crate) struct MoeLayer {
    experts: ExpertsId,
    /// In a group the routed experts see every rank's rows and the shared MLP only this rank's, so it runs apart.
    pub shared: Option<MlpLayer>,
}

impl MoeLayer {
    pub(crate) fn declare(b: &mut Builder, &MoeConfig { mut spec, names }: &MoeConfig) -> Self {
        let (hidden, width, shared_block) =
            (spec.hidden, spec.shared * spec.width, format!("{}.shared_experts", names.block));
        let (mut together, mut apart) = (None, None);
        if width > 0 && b.sharding.ranks > 1 {
            spec.shared = 0;
            apart = Some(MlpLayer::declare(b, &shared_block, width));
        } else if width > 0 {
            let shapes = [("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)];
            together = Some(
                shapes.map(|(part, rows, columns)| b.module(&format!("{shared_block}.{part}_proj"), rows, columns)),
            );
        }
        let router = b.module(&format!("{}.{}", names.block, names.router), spec.experts, hidden);
        b.device.add_experts(&spec);
        b.parameters.experts.push(ExpertsParameter {
            layer: b.layer.unwrap_or(0),
            spec,
            bias: (spec.gate == Gate::BiasedSigmoid).then(|| format!("{}.e_score_correction_bias", router.name)),
            router,
            held: b.sharding.experts(spec.experts),
            block: b.name(names.block),
            names: names.experts,
            shared: together,
        });
        Self { experts: ExpertsId(b.parameters.experts.len() - 1), shared: apart }
    }

    /// Replaces `x` with the experts' sum.
    pub(crate) fn mix<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.mix_experts(batch, &weights[self.experts], &mut t.x)
    }
}
