//! The settings of experts.

use baton_checkpoint::{Error, Fields};
use baton_kernels::{Gate, MoeSpec};

use super::{EXPERTS_MAX, LAYERS_MAX, Reader, WIDTH_MAX};
use crate::{AttentionConfig, ModelConfig, MoeConfig};

/// The defaults of a family that spells its experts' settings as DeepSeek does.
#[derive(Clone, Copy)]
pub(crate) struct DeepSeekMoe {
    pub dense_layers: usize,
    pub experts: usize,
    pub active: Option<usize>,
    pub width: usize,
    pub shared: usize,
    pub method: &'static str,
    pub groups: usize,
    pub groups_kept: usize,
    pub normalise: bool,
    pub scale: f64,
}

impl DeepSeekMoe {
    /// A softmax gate with no groups.
    pub(crate) const V2: Self = Self {
        dense_layers: 0,
        experts: 64,
        active: None,
        width: 1407,
        shared: 2,
        method: "greedy",
        groups: 1,
        groups_kept: 1,
        normalise: false,
        scale: 1.0,
    };

    /// A biased sigmoid gate.
    pub(crate) const V3: Self = Self {
        dense_layers: 3,
        experts: 256,
        active: Some(8),
        width: 2048,
        shared: 1,
        method: "noaux_tc",
        groups: 8,
        groups_kept: 4,
        normalise: true,
        scale: 2.5,
    };
}

impl Reader<'_> {
    /// The number of routed experts, under any of its names.
    fn expert_count(&self, default: usize) -> Result<usize, Error> {
        let keys = ["n_routed_experts", "num_experts", "num_local_experts"];
        match keys.into_iter().find(|&key| self.fields.get(key).is_some()) {
            Some(key) => Ok(self.fields.count(key, EXPERTS_MAX)?.unwrap_or(0)),
            None if self.fields.is_null("n_routed_experts") => Ok(0),
            None => Ok(default),
        }
    }

    fn active_experts(&self, default: Option<usize>, eligible: usize) -> Result<usize, Error> {
        let active = self.fields.size("num_experts_per_tok", EXPERTS_MAX)?.or(default);
        let active = active.ok_or_else(|| self.fields.error("num_experts_per_tok is missing"))?;
        if active > eligible {
            return Err(self.fields.error(format!(
                "num_experts_per_tok {active} is more than the {eligible} experts that a token may choose from"
            )));
        }
        Ok(active)
    }

    /// Experts as Mixtral has them: a softmax over the chosen ones' logits, and no shared MLP. Each argument is a
    /// default, and `width` has its key too.
    pub(crate) fn softmax_moe(&self, experts: usize, active: usize, width: (&str, usize)) -> Result<MoeConfig, Error> {
        let experts = self.expert_count(experts)?;
        let spec = MoeSpec {
            hidden: self.hidden,
            experts,
            active: self.active_experts(Some(active), experts)?,
            width: self.fields.size(width.0, WIDTH_MAX)?.unwrap_or(width.1),
            groups: 1,
            groups_kept: 1,
            normalise: true,
            scale: 1.0,
            ..MoeSpec::default()
        };
        Ok(MoeConfig::new(spec))
    }

    /// The model with this attention and DeepSeek's kind of experts. If no layer has any, their settings are not read.
    pub(crate) fn finish_with_deepseek_moe(
        self,
        attention: impl Into<AttentionConfig>,
        defaults: DeepSeekMoe,
    ) -> Result<ModelConfig, Error> {
        let (fields, experts) = (self.fields, self.expert_count(defaults.experts)?);
        let layers = expert_layers(fields, &defaults, self.layers)?;
        if experts == 0 || layers.is_empty() {
            return self.finish_dense(attention);
        }
        let (gate, grouped) = gate(fields, &defaults)?;
        let (groups, groups_kept) = if grouped { groups(fields, &defaults, gate, experts)? } else { (1, 1) };
        let width = fields.size("moe_intermediate_size", WIDTH_MAX)?.unwrap_or(defaults.width);
        let unstated = if fields.is_null("n_shared_experts") { 0 } else { defaults.shared };
        let spec = MoeSpec {
            hidden: self.hidden,
            experts,
            active: self.active_experts(defaults.active, experts / groups * groups_kept)?,
            width,
            shared: fields.count("n_shared_experts", WIDTH_MAX / width)?.unwrap_or(unstated),
            gate,
            groups,
            groups_kept,
            normalise: fields.flag("norm_topk_prob", defaults.normalise)?,
            scale: fields.positive("routed_scaling_factor")?.unwrap_or(defaults.scale) as f32,
            ..MoeSpec::default()
        };
        self.finish(attention, Some(MoeConfig::new(spec)), |layer| layers.contains(&layer))
    }
}

fn expert_layers(config: Fields, defaults: &DeepSeekMoe, count: usize) -> Result<Vec<usize>, Error> {
    let Some(kinds) = config.texts("mlp_layer_types")? else {
        let first = config.count("first_k_dense_replace", usize::MAX)?.unwrap_or(defaults.dense_layers);
        let period = config.size("moe_layer_freq", LAYERS_MAX)?.unwrap_or(1);
        return Ok((first..count).filter(|layer| layer.is_multiple_of(period)).collect());
    };
    // A longer list is fine: it is what cutting num_hidden_layers down leaves behind.
    if kinds.len() < count {
        return Err(config.error(format!("mlp_layer_types has {} entries for {count} layers", kinds.len())));
    }
    if let Some(other) = kinds.iter().find(|kind| !matches!(**kind, "dense" | "sparse")) {
        return Err(config.error(format!("mlp_layer_types has {other}, but only dense and sparse are supported")));
    }
    Ok((0..count).filter(|&layer| kinds[layer] == "sparse").collect())
}

/// The gate, and whether it heeds groups.
fn gate(config: Fields, defaults: &DeepSeekMoe) -> Result<(Gate, bool), Error> {
    let method = config.text("topk_method")?.unwrap_or(defaults.method);
    match (method, config.text("scoring_func")?) {
        ("greedy", None | Some("softmax")) => Ok((Gate::Softmax, false)),
        ("group_limited_greedy", None | Some("softmax")) => Ok((Gate::Softmax, true)),
        ("noaux_tc", None | Some("sigmoid")) => Ok((Gate::BiasedSigmoid, true)),
        (_, scoring) => Err(config.error(format!(
            "topk_method {method}{} is not supported; Baton has greedy and group_limited_greedy with softmax, \
             and noaux_tc with sigmoid",
            scoring.map(|scoring| format!(" with scoring_func {scoring}")).unwrap_or_default()
        ))),
    }
}

/// How many groups there are, and how many are kept.
fn groups(config: Fields, defaults: &DeepSeekMoe, gate: Gate, experts: usize) -> Result<(usize, usize), Error> {
    if config.is_null("n_group") {
        return Ok((1, 1));
    }
    let groups = config.size("n_group", EXPERTS_MAX)?.unwrap_or(defaults.groups);
    let kept = config.size("topk_group", EXPERTS_MAX)?.unwrap_or(defaults.groups_kept.min(groups));
    let problem = if !experts.is_multiple_of(groups) {
        format!("n_routed_experts {experts} is not a multiple of n_group {groups}")
    } else if kept > groups {
        format!("topk_group {kept} is more than n_group {groups}")
    } else if kept == groups {
        // Keeping every group is the same as having none.
        return Ok((1, 1));
    } else if gate == Gate::BiasedSigmoid && experts == groups {
        format!("n_group {groups} leaves one expert a group, but noaux_tc ranks a group by its best two")
    } else {
        return Ok((groups, kept));
    };
    Err(config.error(problem))
}
