//! Being one rank of a group that shares the routed experts.

use baton_group::Group;
use baton_kernels::{Limits, Peers, RankStep};
use baton_models::ModelConfig;
use baton_pages::Fingerprint;
use baton_protocol::Step;

use crate::{DeviceChoice, Error, Settings};

/// Refuses a model that `ranks` cannot share.
pub(crate) fn check_model(model: &ModelConfig, ranks: usize) -> Result<(), Error> {
    let problem = match model.routed_experts() {
        _ if ranks == 1 => return Ok(()),
        None => "needs a model with experts, and this one has none".into(),
        Some(experts) if (1..=experts).contains(&ranks) => return Ok(()),
        Some(experts) => format!("must be from 1 to this model's {experts} routed experts"),
    };
    Err(Error::BadSettings(format!("--expert-parallel-size {ranks} {problem}")))
}

/// Refuses ranks that would compute different things, or disagree on the size of a collective.
pub(crate) fn check_ranks(
    group: &Group,
    settings: &Settings,
    fingerprint: Fingerprint,
    device: DeviceChoice,
    limits: Limits,
) -> Result<(), Error> {
    let terms = [
        ("weights", fingerprint.model.weights.to_string()),
        ("tokenizer", fingerprint.model.tokenizer.to_string()),
        ("config", fingerprint.model.config.to_string()),
        ("--kv-cache-dtype", settings.kv_cache_dtype.to_string()),
        ("--num-speculative-tokens", settings.num_speculative_tokens.to_string()),
        ("page layout", fingerprint.layout.to_string()),
        ("activation scales", settings.activation_scales.to_string()),
        ("--device", if device == DeviceChoice::Cpu { "cpu" } else { "cuda" }.into()),
        ("--enforce-eager", (!settings.cuda_graphs).to_string()),
        ("--max-num-seqs", settings.max_num_seqs(device).to_string()),
        ("--max-num-batched-tokens", limits.rows.to_string()),
    ];
    let all = group.exchange_patiently(&Vec::from_iter(terms.iter().map(|(_, value)| value.clone())))?;
    for (rank, values) in all.iter().enumerate() {
        if let Some(((name, ours), theirs)) = terms.iter().zip(values).find(|((_, ours), theirs)| ours != *theirs) {
            let own = group.rank();
            return Err(Error::BadSettings(format!(
                "the ranks differ in {name}: rank {own} has {ours}, and rank {rank} has {theirs}"
            )));
        }
    }
    Ok(())
}

/// Waits until every rank has come to this pass, and returns the size of each one's step.
pub(crate) fn meet(group: &Group, step: &Step) -> Result<Vec<RankStep>, Error> {
    let all = group.exchange(&(step.rows(), step.is_irregular()))?;
    Ok(all.into_iter().map(|(rows, has_chunks)| RankStep { rows, has_chunks }).collect())
}

/// A group as devices know it.
pub(crate) struct Links(pub Group);

fn lost(error: baton_group::Error) -> baton_kernels::Error {
    baton_kernels::Error::Group(error.to_string())
}

impl Peers for Links {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn broadcast(&self, bytes: &[u8]) -> baton_kernels::Result<Vec<u8>> {
        self.0.exchange(&bytes.to_vec()).map(|mut all| all.swap_remove(0)).map_err(lost)
    }

    fn all_gather(&self, values: &[f32]) -> baton_kernels::Result<Vec<f32>> {
        self.0.all_gather(values).map_err(lost)
    }

    fn reduce_scatter(&self, values: &[f32], counts: &[usize]) -> baton_kernels::Result<Vec<f32>> {
        self.0.reduce_scatter(values, counts).map_err(lost)
    }

    fn check(&self) -> baton_kernels::Result<()> {
        self.0.check().map_err(lost)
    }

    fn on_failure(&self, abort: Box<dyn FnOnce() + Send>) {
        self.0.on_failure(abort);
    }
}
