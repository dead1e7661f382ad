use baton_geometry::{Gate, Moe};

use super::family::MoeDefaults;
use super::{EXPERTS_MAX, LAYERS_MAX, WIDTH_MAX};
use crate::Error;
use crate::fields::Fields;

/// The experts, or `None` if no layer has any. Their settings are then not read at all.
pub(super) fn parse(config: Fields, defaults: &MoeDefaults, layer_count: usize) -> Result<Option<Moe>, Error> {
    let key =
        ["n_routed_experts", "num_experts", "num_local_experts"].into_iter().find(|&key| config.get(key).is_some());
    let experts = match key {
        Some(key) => config.count(key, EXPERTS_MAX)?,
        None => (!config.is_null("n_routed_experts")).then_some(defaults.experts),
    };
    let layers = expert_layers(config, defaults, layer_count)?;
    let Some(experts) = experts.filter(|&experts| experts > 0 && !layers.is_empty()) else { return Ok(None) };

    let (gate, grouped) = gate(config, defaults)?;
    let (groups, groups_kept) = if grouped { groups(config, defaults, gate, experts)? } else { (1, 1) };
    let active = config.size("num_experts_per_tok", EXPERTS_MAX)?.or(defaults.active);
    let active = active.ok_or_else(|| config.error("num_experts_per_tok is missing"))?;
    let eligible = experts / groups * groups_kept;
    if active > eligible {
        return Err(config.error(format!(
            "num_experts_per_tok {active} is more than the {eligible} experts that a token may choose from"
        )));
    }
    let width = config.size("moe_intermediate_size", WIDTH_MAX)?.unwrap_or(defaults.width);
    let unstated = if config.is_null("n_shared_experts") { 0 } else { defaults.shared };
    Ok(Some(Moe {
        layers,
        experts,
        active,
        width,
        shared: config.count("n_shared_experts", WIDTH_MAX / width)?.unwrap_or(unstated),
        gate,
        groups,
        groups_kept,
        normalise: config.flag("norm_topk_prob", defaults.normalise)?,
        scale: config.positive("routed_scaling_factor")?.unwrap_or(defaults.scale) as f32,
    }))
}

fn expert_layers(config: Fields, defaults: &MoeDefaults, count: usize) -> Result<Vec<usize>, Error> {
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
fn gate(config: Fields, defaults: &MoeDefaults) -> Result<(Gate, bool), Error> {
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
fn groups(config: Fields, defaults: &MoeDefaults, gate: Gate, experts: usize) -> Result<(usize, usize), Error> {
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
