//! A network on a device, and the passes that it runs.

use baton_kernels::{Device, Pass, PassOutput, ReplicaStep, Result};
use baton_models::{Activations, Forward, Loaded, Network, Progress};
use baton_protocol::{Sampling, Scheduled, Step, Work};
use serde::{Deserialize, Serialize};

use crate::group::Balancer;

/// The operations that a pass is made of.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    Main,
    /// Only caches the draft layer's rows.
    Store,
    /// Caches them, and makes the logits of a draft from each.
    Propose,
}

/// A network on some device, or on all of a replica's.
pub(crate) trait ModelRunner: Send {
    /// Queues a pass, and says whether there is one: no replica may have a row. [`Pass`] describes the two lists.
    fn forward(
        &mut self,
        program: Program,
        step: &Step,
        sources: &[usize],
        replicas: &[ReplicaStep],
        progress: Option<&Progress>,
    ) -> Result<bool>;
    fn sample(&mut self, samplings: &[Sampling]) -> Result<()>;
    fn is_running(&mut self) -> Result<bool>;
    fn finish(&mut self) -> Result<PassOutput>;
    /// Lets the followers, if there are any, out of [`crate::Engine::computes_finite_values`].
    fn rest(&mut self) {}
}

pub(crate) struct Runner<D: Device> {
    pub network: Network,
    pub weights: Loaded<D>,
    pub activations: Activations<D::Tensor>,
    pub balancer: Option<Balancer>,
    /// Last, so that it outlives the memory that it handed out.
    pub device: D,
}

impl<D: Device> ModelRunner for Runner<D> {
    fn forward(
        &mut self,
        program: Program,
        step: &Step,
        sources: &[usize],
        replicas: &[ReplicaStep],
        progress: Option<&Progress>,
    ) -> Result<bool> {
        let Self { network, weights, activations, balancer, device } = self;
        if step.rows() == 0 && replicas.is_empty() {
            return Ok(false);
        }
        if let Some(balancer) = balancer.as_mut().filter(|_| program == Program::Main) {
            balancer.before_step(device, weights.experts_mut())?;
        }
        let pass = Pass { program: program as u8, appends: program != Program::Main, sources, replicas };
        // A step without prompts may be recorded, so an idle replica's must not differ from a busy one's.
        let wants_logits = |sequence: &Scheduled| !matches!(sequence.work, Work::Prefill { .. });
        let has_logits = step.sequences.is_empty() || step.sequences.iter().any(wants_logits);
        // A chunk that is not scored needs the last layer only as far as its pages.
        let is_scored = |sequence: &Scheduled| matches!(sequence.work, Work::Score { .. });
        let chunks_only_store = !step.sequences.iter().any(is_scored)
            && !network.has_draft_layer()
            && replicas.is_empty()
            && network.device.rank.is_last_stage();
        device.forward(step, pass, |device, batch| {
            let decodes;
            let forward = &mut Forward { device, batch, weights, t: activations };
            match program {
                Program::Store => return network.store_draft(forward),
                Program::Main if chunks_only_store && !has_logits => return network.store(forward, progress),
                Program::Main => {
                    network.store(forward, progress)?;
                    decodes = forward.device.without_chunks(batch).filter(|_| chunks_only_store);
                    forward.batch = decodes.as_ref().unwrap_or(batch);
                    network.finish(forward)?;
                }
                Program::Propose => {
                    network.store_draft(forward)?;
                    network.finish_draft(forward)?;
                }
            }
            if has_logits { network.logits(forward) } else { Ok(()) }
        })?;
        Ok(true)
    }

    fn sample(&mut self, samplings: &[Sampling]) -> Result<()> {
        self.device.sample(samplings)
    }

    fn is_running(&mut self) -> Result<bool> {
        self.device.is_running()
    }

    fn finish(&mut self) -> Result<PassOutput> {
        self.device.finish()
    }
}
