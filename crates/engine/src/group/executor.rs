//! One rank's share of its replica's passes.

use std::collections::VecDeque;

use baton_checkpoint::WeightFiles;
use baton_group::{Group, Watch};
use baton_kernels::{Error, MAX_PASSES, PassOutput, Rank, ReplicaStep, Result};
use baton_models::Progress;
use baton_protocol::{Sampling, Step};

use super::lost;
use crate::forward::{ModelRunner, Program};

pub(crate) struct Executor {
    runner: Box<dyn ModelRunner>,
    pub(super) group: Group,
    pub(super) rank: Rank,
    has_state: bool,
    weight_files: WeightFiles,
    /// The passes that are started and not finished, oldest first. One that the device has no more of has its output.
    passes: VecDeque<Option<PassOutput>>,
    is_unsampled: bool,
    /// Since the oldest pass on the device began to have it to itself.
    watch: Option<Watch>,
}

impl Executor {
    pub(crate) fn new(
        runner: Box<dyn ModelRunner>,
        group: Group,
        rank: Rank,
        has_state: bool,
        files: WeightFiles,
    ) -> Self {
        Self {
            runner,
            group,
            rank,
            has_state,
            weight_files: files,
            passes: VecDeque::new(),
            is_unsampled: false,
            watch: None,
        }
    }

    /// How many passes could be finished.
    pub(super) fn sampled(&self) -> usize {
        self.passes.len() - usize::from(self.is_unsampled)
    }

    pub(super) fn is_unsampled(&self) -> bool {
        self.is_unsampled
    }

    pub(super) fn forward(
        &mut self,
        program: Program,
        mut step: Step,
        sources: &[usize],
        replicas: &[(usize, bool)],
        progress: Option<&Progress>,
    ) -> Result<()> {
        // Only the last stage has the draft layer.
        let mut output = Some(PassOutput::default());
        if program == Program::Main || self.rank.is_last_stage() {
            // A pipeline has more in flight than one device takes.
            if self.passes.iter().filter(|pass| pass.is_none()).count() == MAX_PASSES {
                self.wait_for_device()?;
            }
            if !self.has_state {
                step.sequences.iter_mut().for_each(|sequence| sequence.state = None);
            }
            self.watch.get_or_insert_with(|| self.group.watch());
            let replicas = Vec::from_iter(replicas.iter().map(|&(rows, has_chunks)| ReplicaStep { rows, has_chunks }));
            self.runner.forward(program, &step, sources, &replicas, progress)?;
            output = None;
        }
        self.passes.push_back(output);
        self.is_unsampled = true;
        Ok(())
    }

    /// Only the rank that samples needs `samplings`.
    pub(super) fn sample(&mut self, rows: usize, samplings: &[Sampling]) -> Result<()> {
        match self.passes.back() {
            Some(Some(_)) => {}
            _ if self.rank.index == self.rank.sampler() => self.runner.sample(samplings)?,
            _ => self.runner.sample(&vec![Sampling::GREEDY; if self.rank.is_last_stage() { rows } else { 0 }])?,
        }
        self.is_unsampled = false;
        Ok(())
    }

    /// Whether [`Executor::finish`] would return at once, with a pass.
    pub(super) fn has_finished(&mut self) -> Result<bool> {
        Ok(self.sampled() > 0 && (self.passes[0].is_some() || !self.runner.is_running()?))
    }

    /// Waits for the oldest pass, and vouches for it.
    pub(super) fn finish(&mut self) -> Result<PassOutput> {
        if self.passes.front().is_none_or(Option::is_none) {
            self.wait_for_device()?;
        }
        self.weight_files.check().map_err(|error| Error::Driver(error.to_string()))?;
        self.group.check().map_err(lost)?;
        Ok(self.passes.pop_front().flatten().unwrap_or_default())
    }

    fn wait_for_device(&mut self) -> Result<()> {
        let output = self.runner.finish()?;
        let mut running = self.passes.iter_mut().filter(|pass| pass.is_none());
        running.next().into_iter().for_each(|pass| *pass = Some(output.clone()));
        self.watch = None;
        self.watch = running.next().map(|_| self.group.watch());
        Ok(())
    }
}

/// Memory must outlast the passes that use it, even if an error has left some in flight.
impl Drop for Executor {
    fn drop(&mut self) {
        drop(self.runner.sample(&[]));
        self.passes.iter().filter(|pass| pass.is_none()).for_each(|_| drop(self.runner.finish()));
    }
}
