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
use crate::dispatch::{Admission, Dispatcher};
use crate::journey::{Journey, Visit};
use crate::sequence::{self, Job};

/// A choice's index and its next delta.
pub(super) type Event = Result<(usize, Delta), ApiError>;
/// Dropping it cancels the sequences.
pub(super) type Events = BoxStream<'static, Event>;

#[derive(Clone)]
pub(super) struct Choices {
    pub(super) service: Arc<Service>,
    pub(super) text: Arc<TextOptions>,
    pub(super) arrival_us: u64,
    pub(super) visit: Arc<Visit>,
    pub(super) return_timing: bool,
}

impl Choices {
    /// `prompts` has the jobs of each prompt.
    pub(super) fn run(&self, prompts: Vec<Vec<Job>>) -> Result<Events, ApiError> {
        let tenant = prompts.iter().flatten().next().map_or(0, Job::tenant);
        let admission = Arc::new(self.service.dispatcher.admit(tenant, prompts.iter().map(Vec::len).sum())?);
        let (mut first, mut later, mut index) = (Vec::new(), Vec::new(), 0..);
        for jobs in prompts {
            let shares = jobs[0].prompt.len() > PAGE_TOKENS || jobs[0].params.prompt_logprobs.is_some();
            let mut jobs = jobs.into_iter().zip(&mut index).map(|(job, index)| (index, job));
            while let Some(job) = jobs.next() {
                first.push(job);
                later.push(if shares { jobs.by_ref().collect() } else { Vec::new() });
            }
        }
        let groups = self.start(&admission, first, &[]).into_iter().zip(later).map(|(leader, followers)| {
            if followers.is_empty() {
                leader
            } else {
                stream::once(self.clone().follow(admission.clone(), leader, followers).in_current_span())
                    .try_flatten()
                    .boxed()
            }
        });
        Ok(stream::select_all(groups).boxed())
    }

    async fn follow(
        self,
        admission: Arc<Admission>,
        mut leader: Events,
        mut followers: Vec<(usize, Job)>,
    ) -> Result<Events, ApiError> {
        let (index, delta) = leader.next().await.ok_or_else(lost)??;
        followers.iter_mut().for_each(|(_, job)| job.params.prompt_logprobs = None);
        let followers = self.start(&admission, followers, &delta.step.prompt);
        let rest = stream::select_all([leader].into_iter().chain(followers));
        Ok(stream::iter([Ok((index, delta))]).chain(rest).boxed())
    }

    /// `scored` is the prompt's logprobs, if another choice has them already.
    fn start(&self, admission: &Admission, jobs: Vec<(usize, Job)>, scored: &[Output]) -> Vec<Events> {
        let seats = admission.queue(self.arrival_us, jobs.iter().map(|(_, job)| job.need(&[])).collect());
        let start = |((index, job), seat)| {
            let choice = Choice::new(self.service.model.vocabulary.clone(), self.text.clone());
            let journey = Arc::new(Journey::new(self.visit.clone(), &job));
            let steps = sequence::spawn(job, seat, self.service.endpoint.clone(), journey.clone());
            let timed = self.return_timing.then(|| self.service.dispatcher.clone());
            recorded(events(index, choice, steps, scored.to_vec()), journey, timed)
        };
        jobs.into_iter().zip(seats).map(start).collect()
    }
}

fn events(index: usize, choice: Choice, steps: sequence::Steps, scored: Vec<Output>) -> Events {
    let next = move |state: Option<(Choice, sequence::Steps, Vec<Output>)>| async move {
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

/// With `timed`, which knows the workers' names, the last delta gets the journey's timing.
fn recorded(events: Events, journey: Arc<Journey>, timed: Option<Arc<Dispatcher>>) -> Events {
    let record = move |event: Event| {
        let (index, mut delta) = event.inspect_err(|error| journey.failed(error.status.as_str()))?;
        journey.step(&delta.step);
        delta.timing = delta.step.finish.and(timed.as_ref()).map(|dispatcher| journey.timing(&dispatcher.members()));
        Ok((index, delta))
    };
    events.map(record).boxed()
}

fn lost() -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the sequence was lost")
}
