//! A network on a device, and the passes that it runs.

use baton_kernels::{Device, Pass, PassOutput, Result};
use baton_models::{Activations, Forward, Loaded, Network, Progress};
use baton_protocol::{Sampling, Scheduled, Step, Work};

/// The operations that a pass is made of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Program {
    Main,
    /// Only caches the draft layer's rows.
    Store,
    /// Caches them, and makes the logits of a draft from each.
    Propose,
}

/// A network on some device.
pub(crate) trait ModelRunner: Send {
    fn forward(&mut self, program: Program, step: &Step, pass: Pass, progress: Option<&Progress>) -> Result<()>;
    fn sample(&mut self, samplings: &[Sampling]) -> Result<()>;
    fn is_running(&mut self) -> Result<bool>;
    fn finish(&mut self) -> Result<PassOutput>;
}

pub(crate) struct Runner<D: Device> {
    pub network: Network,
    pub weights: Loaded<D>,
    pub activations: Activations<D::Tensor>,
    /// Last, so that it outlives the memory that it handed out.
    pub device: D,
}

impl<D: Device> ModelRunner for Runner<D> {
    fn forward(&mut self, program: Program, step: &Step, pass: Pass, progress: Option<&Progress>) -> Result<()> {
        let Self { network, weights, activations, device } = self;
        // A step without prompts may be recorded, so an idle rank's must not differ from a busy one's.
        let wants_logits = |sequence: &Scheduled| !matches!(sequence.work, Work::Prefill { .. });
        let has_logits = step.sequences.is_empty() || step.sequences.iter().any(wants_logits);
        let only_pages = !has_logits && !network.has_draft_layer() && pass.ranks.is_empty();
        device.forward(step, pass, |device, batch| {
            let forward = &mut Forward { device, batch, weights, t: activations };
            match program {
                Program::Store => return network.store_draft(forward),
                Program::Main if only_pages => return network.store(forward, progress),
                Program::Main => {
                    network.store(forward, progress)?;
                    network.finish(forward)?;
                }
                Program::Propose => {
                    network.store_draft(forward)?;
                    network.finish_draft(forward)?;
                }
            }
            if has_logits { network.logits(forward) } else { Ok(()) }
        })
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
