//! Runs a request's sequences, and merges what they say into one stream.
//!
//! The choices of a prompt share one prefill: the first starts alone, and the others follow at its first token, when
//! its pages are in the prefix cache.

use std::sync::Arc;

use axum::http::StatusCode;
use baton_pages::PAGE_TOKENS;
use baton_protocol::Output;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tracing::Instrument;

use super::error::ApiError;
use crate::Service;
use crate::choice::{Choice, Delta, TextOptions};
use crate::dispatch::{Dispatcher, Reservation};
use crate::sequence::{self, Job};
use crate::stats::{RequestSpan, SequenceStats};

/// A choice's index and its next delta.
pub(super) type Event = Result<(usize, Delta), ApiError>;
/// Dropping it cancels the sequences.
pub(super) type Events = BoxStream<'static, Event>;

#[derive(Clone)]
pub(super) struct Choices {
    pub(super) service: Arc<Service>,
    pub(super) text: Arc<TextOptions>,
    pub(super) arrival_us: u64,
    pub(super) request_span: Arc<RequestSpan>,
    pub(super) return_timing: bool,
}

impl Choices {
    /// `prompts` has the jobs of each prompt.
    pub(super) fn run(&self, mut prompts: Vec<Vec<Job>>) -> Result<Events, ApiError> {
        let shared_model = prompts.iter().flatten().nth(1).map(|_| Arc::default());
        prompts.iter_mut().flatten().for_each(|job| job.shared_model = shared_model.clone());
        let tenant = prompts.iter().flatten().next().map_or(0, Job::tenant);
        let reservation = Arc::new(self.service.dispatcher.admit(tenant, prompts.iter().map(Vec::len).sum())?);
        let (mut first, mut later, mut index) = (Vec::new(), Vec::new(), 0..);
        for jobs in prompts {
            let shares = jobs[0].prompt.len() > PAGE_TOKENS || jobs[0].params.prompt_logprobs.is_some();
            let mut jobs = jobs.into_iter().zip(&mut index).map(|(job, index)| (index, job));
            while let Some(job) = jobs.next() {
                first.push(job);
                later.push(if shares { jobs.by_ref().collect() } else { Vec::new() });
            }
        }
        let groups = self.start(&reservation, first, &[]).into_iter().zip(later).map(|(leader, followers)| {
            if followers.is_empty() {
                leader
            } else {
                stream::once(self.clone().follow(reservation.clone(), leader, followers).in_current_span())
                    .try_flatten()
                    .boxed()
            }
        });
        Ok(stream::select_all(groups).boxed())
    }

    async fn follow(
        self,
        reservation: Arc<Reservation>,
        mut leader: Events,
        mut followers: Vec<(usize, Job)>,
    ) -> Result<Events, ApiError> {
        let (index, delta) = leader.next().await.ok_or_else(lost)??;
        followers.iter_mut().for_each(|(_, job)| job.params.prompt_logprobs = None);
        let followers = self.start(&reservation, followers, &delta.step.prompt);
        let rest = stream::select_all([leader].into_iter().chain(followers));
        Ok(stream::iter([Ok((index, delta))]).chain(rest).boxed())
    }

    /// `scored` is the prompt's logprobs, if another choice has them already.
    fn start(&self, reservation: &Reservation, jobs: Vec<(usize, Job)>, scored: &[Output]) -> Vec<Events> {
        let handles = reservation.queue(self.arrival_us, jobs.iter().map(|(_, job)| job.need(&[])).collect());
        let start = |((index, job), handle)| {
            let choice = Choice::new(self.service.model.vocabulary.clone(), self.text.clone());
            let stats = Arc::new(SequenceStats::new(self.request_span.clone(), &job));
            let steps = sequence::spawn(job, handle, self.service.endpoint.clone(), stats.clone());
            let timed = self.return_timing.then(|| self.service.dispatcher.clone());
            recorded(events(index, choice, steps, scored.to_vec()), stats, timed)
        };
        jobs.into_iter().zip(handles).map(start).collect()
    }
}

fn events(index: usize, choice: Choice, steps: sequence::Updates, scored: Vec<Output>) -> Events {
    let next = move |state: Option<(Choice, sequence::Updates, Vec<Output>)>| async move {
        let (mut choice, mut steps, scored) = state?;
        let mut delta = match steps.recv().await.map(|step| *step) {
            Some(Ok(step)) => choice.push(step),
            Some(Err(failure)) => return Some((Err(failure.into()), None)),
            None => return Some((Err(lost()), None)),
        };
        delta.step.prompt.extend(scored);
        let rest = delta.step.finish.is_none().then_some((choice, steps, Vec::new()));
        Some((Ok((index, delta)), rest))
    };
    stream::unfold(Some((choice, steps, scored)), next).fuse().boxed()
}

/// With `timed`, which knows the workers' names, the last delta gets the sequence's timing.
fn recorded(events: Events, stats: Arc<SequenceStats>, timed: Option<Arc<Dispatcher>>) -> Events {
    let record = move |event: Event| {
        let (index, mut delta) = event.inspect_err(|error| stats.failed(error.status.as_str()))?;
        stats.update(&delta.step);
        delta.timing = delta.step.finish.and(timed.as_ref()).map(|dispatcher| stats.timing(&dispatcher.members()));
        Ok((index, delta))
    };
    events.map(record).boxed()
}

fn lost() -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the sequence was lost")
}
