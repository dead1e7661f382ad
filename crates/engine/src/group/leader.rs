//! A whole replica, as its leader's engine runs it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use baton_group::{Channel, Group};
use baton_kernels::{Error, PassOutput, ReplicaStep, Result};
use baton_models::Progress;
use baton_pages::Token;
use baton_protocol::{Input, Sampling, Step};

use super::{Call, Executor, Forward, RemotePool, Report, lost};
use crate::forward::{ModelRunner, Program};

/// How long a look at whether a pass still runs may wait for another rank, instead of spinning.
const GLANCE: Duration = Duration::from_micros(200);

pub(crate) struct Leader {
    executor: Executor,
    group: Group,
    followers: Vec<usize>,
    other_leaders: Vec<usize>,
    pools: Vec<Arc<RemotePool>>,
    /// The width of an embedding.
    hidden: usize,
    /// The passes that some rank of this replica has yet to vouch for.
    unreported: VecDeque<Program>,
    /// The outputs of those before them, and whether the other replicas took part.
    reported: VecDeque<(PassOutput, bool)>,
    /// The tokens that those have left for a step to carry.
    drawn: Vec<Token>,
}

impl Leader {
    pub(crate) fn new(executor: Executor, pools: Vec<Arc<RemotePool>>, hidden: usize) -> Self {
        let (group, rank, (unreported, reported, drawn)) = (executor.group.clone(), executor.rank, Default::default());
        let (followers, other_leaders) = (rank.followers(), rank.counterparts().others());
        Self { executor, group, followers, other_leaders, pools, hidden, unreported, reported, drawn }
    }

    fn have_sent(&self, ranks: &[usize], channel: Channel) -> bool {
        ranks.iter().all(|&rank| self.group.is_ready(channel, rank, GLANCE))
    }

    /// Whether [`Leader::confirm`] would return at once.
    fn can_confirm(&mut self) -> Result<bool> {
        Ok(self.executor.has_finished()? && self.have_sent(&self.followers, Channel::Reports))
    }

    /// Waits until this replica has finished its oldest pass, and tells the other leaders.
    fn confirm(&mut self) -> Result<()> {
        let mut output = self.executor.finish()?;
        for &follower in &self.followers {
            let Report { drawn, non_finite_rows } = self.group.receive(Channel::Reports, follower).map_err(lost)?;
            if let Some(drawn) = drawn {
                [output.samples, output.scores] = drawn;
            }
            output.non_finite_rows.extend(non_finite_rows);
        }
        output.non_finite_rows.sort_unstable();
        output.non_finite_rows.dedup();
        let program = self.unreported.pop_front();
        if program == Some(Program::Main) {
            self.drawn.clear();
        }
        self.drawn.extend(output.samples.iter().map(|sample| sample.token));
        // Rows that are only stored take no experts, so each replica runs that pass alone.
        if program != Some(Program::Store) {
            self.group.send(Channel::Confirmations, &self.other_leaders, &());
        }
        self.reported.push_back((output, program != Some(Program::Store)));
        Ok(())
    }

    /// Waits until every leader has come to this pass, and returns the size of each one's step.
    fn meet(&mut self, step: &Step) -> Result<Vec<(usize, bool)>> {
        let own = (step.rows(), step.is_irregular());
        self.group.send(Channel::Sizes, &self.other_leaders, &own);
        // One of them may be waiting for our word on an earlier pass.
        while self.executor.sampled() > 0 && !self.have_sent(&self.other_leaders, Channel::Sizes) {
            if self.can_confirm()? {
                self.confirm()?;
            }
            thread::yield_now();
        }
        let theirs = self.other_leaders.iter().map(|&rank| self.group.receive(Channel::Sizes, rank).map_err(lost));
        theirs.chain([Ok(own)]).collect()
    }

    /// The last stage draws the tokens that the first needs, so a step that carries any waits for those before it.
    fn look_up_carried(&mut self, step: &mut Step) -> Result<()> {
        for input in step.sequences.iter_mut().flat_map(|sequence| &mut sequence.tokens) {
            let Input::Carried(index) = *input else { continue };
            while self.executor.sampled() > 0 {
                self.confirm()?;
            }
            let missing = || Error::BadStep("it carries a token that the step before does not sample".into());
            *input = Input::Known(*self.drawn.get(index).ok_or_else(missing)?);
        }
        Ok(())
    }

    fn call_followers(&self, program: Program, step: &Step, sources: &[usize], replicas: &[(usize, bool)]) {
        let (sizes, embeddings) = (self.executor.rank.sizes, step.embeddings());
        let send = |to: &[usize], step| {
            let (has_embeddings, sources, replicas) = (!embeddings.is_empty(), sources.to_vec(), replicas.to_vec());
            self.group.send(
                Channel::Calls,
                to,
                &Call::Forward(Forward { program, step, has_embeddings, sources, replicas }),
            );
        };
        if embeddings.is_empty() {
            return send(&self.followers, step.clone());
        }
        // Token 0 is the leader's, so the other tensor ranks add nothing to the rows whose embeddings it is given.
        let mut blanked = step.clone();
        for sequence in &mut blanked.sequences {
            for (first, bytes) in &sequence.media.embeddings {
                let rows = bytes.len() / (4 * self.hidden);
                sequence.tokens.iter_mut().skip(*first).take(rows).for_each(|token| *token = Input::Known(0));
            }
        }
        let (embedding, later) = self.followers.split_at(sizes.tensor - 1);
        send(embedding, blanked);
        send(later, step.clone());
    }
}

impl ModelRunner for Leader {
    fn forward(
        &mut self,
        program: Program,
        step: &Step,
        sources: &[usize],
        _: &[ReplicaStep],
        progress: Option<&Progress>,
    ) -> Result<bool> {
        let mut step = step.clone();
        if program == Program::Main && self.executor.rank.sizes.pipeline > 1 {
            self.look_up_carried(&mut step)?;
        }
        let is_shared = program != Program::Store && !self.other_leaders.is_empty();
        let replicas = if is_shared { self.meet(&step)? } else { Vec::new() };
        if step.rows() == 0 && replicas.iter().all(|&(rows, _)| rows == 0) {
            return Ok(false);
        }
        if !self.followers.is_empty() {
            self.call_followers(program, &step, sources, &replicas);
        }
        self.executor.forward(program, step, sources, &replicas, progress)?;
        self.unreported.push_back(program);
        Ok(true)
    }

    fn sample(&mut self, samplings: &[Sampling]) -> Result<()> {
        if !self.executor.is_unsampled() {
            return Err(Error::BadStep("it was never started".into()));
        }
        for &follower in &self.followers {
            let how = if follower == self.executor.rank.sampler() { samplings.to_vec() } else { Vec::new() };
            self.group.send(Channel::Calls, &[follower], &Call::Sample(samplings.len(), how));
        }
        self.executor.sample(samplings.len(), samplings)
    }

    fn is_running(&mut self) -> Result<bool> {
        self.group.check().map_err(lost)?;
        if self.reported.is_empty() && self.can_confirm()? {
            self.confirm()?;
        }
        Ok(match self.reported.front() {
            Some(&(_, is_shared)) => is_shared && !self.have_sent(&self.other_leaders, Channel::Confirmations),
            None => self.executor.sampled() > 0,
        })
    }

    fn finish(&mut self) -> Result<PassOutput> {
        if self.reported.is_empty() {
            self.confirm()?;
        }
        let (output, is_shared) = self.reported.pop_front().unwrap_or_default();
        for &leader in self.other_leaders.iter().filter(|_| is_shared) {
            self.group.receive::<()>(Channel::Confirmations, leader).map_err(lost)?;
        }
        Ok(output)
    }

    fn rest(&mut self) {
        self.group.send(Channel::Calls, &self.followers, &Call::Rest);
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.pools.iter().for_each(|pool| pool.close());
        self.group.send(Channel::Calls, &self.followers, &Call::End);
    }
}
