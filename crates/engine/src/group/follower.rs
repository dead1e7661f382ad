//! A rank that runs its leader's passes.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use baton_group::{Channel, Group};
use baton_kernels::{PassOutput, Result};
use baton_pages::Pool;
use bytes::Bytes;

use super::{Call, Executor, Forward, Report, lost, pool};

pub(crate) struct Follower {
    executor: Executor,
    group: Group,
    /// Answers for this rank's pages until the leader has ended.
    pool_server: Option<JoinHandle<()>>,
    has_ended: bool,
}

impl Follower {
    pub(crate) fn new(executor: Executor, pages: Arc<dyn Pool>) -> Self {
        let (group, leader) = (executor.group.clone(), executor.rank.leader());
        let pool_server = Some(thread::spawn(move || pool::serve(&group, leader, &*pages)));
        Self { group: executor.group.clone(), executor, pool_server, has_ended: false }
    }

    /// Reports what has finished, and obeys a call if there is one. Says whether there may be more to do at once.
    pub(crate) fn follow(&mut self) -> Result<bool> {
        while self.executor.has_finished()? {
            self.report()?;
        }
        let is_called =
            !self.has_ended && self.group.is_ready(Channel::Calls, self.executor.rank.leader(), Duration::ZERO);
        if is_called {
            self.obey()?;
        } else {
            thread::yield_now();
        }
        Ok(is_called || self.executor.sampled() > 0)
    }

    /// Follows until the leader rests or ends.
    pub(crate) fn follow_to_rest(&mut self) -> Result<()> {
        while !self.has_ended {
            while self.executor.sampled() > 0 {
                self.report()?;
            }
            if !self.obey()? {
                break;
            }
        }
        Ok(())
    }

    fn report(&mut self) -> Result<()> {
        let (PassOutput { samples, scores, non_finite_rows }, rank) = (self.executor.finish()?, self.executor.rank);
        let drawn = (rank.index == rank.sampler()).then_some([samples, scores]);
        self.group.send(Channel::Reports, &[rank.leader()], &Report { drawn, non_finite_rows });
        Ok(())
    }

    /// Waits for a call, and says whether it was part of a pass.
    fn obey(&mut self) -> Result<bool> {
        match self.group.receive(Channel::Calls, self.executor.rank.leader()).map_err(lost)? {
            Call::Forward(Forward { program, mut step, has_embeddings, sources, replicas }) => {
                if let Some(first) = step.sequences.first_mut().filter(|_| has_embeddings) {
                    first.media.embeddings.push((0, Bytes::new()));
                }
                self.executor.forward(program, step, &sources, &replicas, None)?;
            }
            Call::Sample(rows, samplings) => self.executor.sample(rows, &samplings)?,
            Call::Rest => return Ok(false),
            Call::End => self.has_ended = true,
        }
        Ok(!self.has_ended)
    }
}

/// The leader may have steps to finish, and pages to store, after this rank has been told to stop.
impl Drop for Follower {
    fn drop(&mut self) {
        if thread::panicking() {
            self.group.fail("it has panicked");
        }
        while !self.has_ended {
            if let Err(error) = self.group.check().map_err(lost).and_then(|()| self.follow_to_rest()) {
                self.group.fail(error);
                break;
            }
        }
        drop(self.pool_server.take().map(JoinHandle::join));
    }
}
