//! A sequence's attempts: each is a ticket, then an assignment, then a stream to a decode worker.
//!
//! An event only records what has happened. [`Sequence::advance`] then starts whatever is missing and due.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use baton_mesh::LinkError;
use baton_protocol::{Peer, Progress, Refusal, Request};

use super::moving::Move;
use super::transcript::Transcript;
use super::{Action, Event, Failure, Job, Retries, StreamId, Update};
use crate::placement::{Assignment, Need, Order, Ticket, Verdict};

/// Failures in a row, with no new output between them, that end a sequence. It may be what kills the workers.
pub const FAILURES_MAX: usize = 4;
/// The pause after the second failure in a row, which grows with each further one. The first has none.
pub(super) const FAILURE_PAUSE: Duration = Duration::from_millis(200);
/// How long a reader may be behind before its sequence gives up its worker.
pub(super) const READER_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause after a worker was too busy to compile the sequence's grammar.
pub(super) const GRAMMAR_PAUSE: Duration = Duration::from_secs(1);
/// Why an attempt fails whose assignment was withdrawn.
const LINK_LOST: &str = "the link to it, or to its prefill worker, was lost";

pub struct Sequence {
    pub(super) transcript: Transcript,
    pub(super) actions: VecDeque<Action>,
    /// The attempt whose output counts.
    pub(super) current: Option<Attempt>,
    /// Set while the current attempt's worker wants to be rid of it.
    pub(super) moving: Option<Move>,
    pub(super) retries: Retries,
    last_ticket: Ticket,
    /// The worker at fault in each failure since the last output.
    blamed: Vec<Peer>,
    /// A worker that is not at fault, but that the next attempt should avoid too.
    unready: Option<Peer>,
    /// No attempt is made before this.
    resting_until: Option<Instant>,
    /// How long after one worker is found dead the others that died with it may still seem alive.
    loss_spread: Duration,
    reader_behind_since: Option<Instant>,
    ended: bool,
}

pub(super) struct Attempt {
    pub(super) ticket: Ticket,
    /// `None` while it is queued.
    pub(super) assignment: Option<Assignment>,
    pub(super) started: bool,
}

impl Attempt {
    pub(super) fn stream(&self) -> StreamId {
        StreamId::Generate(self.ticket.attempt)
    }
}

impl Sequence {
    /// `ticket` has been queued already, with the job's first need.
    pub fn new(job: Job, ticket: Ticket, loss_spread: Duration) -> Self {
        Self {
            transcript: Transcript::new(job, ticket.arrival_us),
            actions: VecDeque::new(),
            current: Some(Attempt { ticket, assignment: None, started: false }),
            moving: None,
            retries: Retries::default(),
            last_ticket: ticket,
            blamed: Vec::new(),
            unready: None,
            resting_until: None,
            loss_spread,
            reader_behind_since: None,
            ended: false,
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        let (ticket, stream) = self.current.as_ref().map(|current| (current.ticket, current.stream())).unzip();
        match event {
            Event::Verdict(of, verdict) if Some(of) == ticket => self.verdict(now, verdict),
            Event::Progress(on, progress) if Some(on) == stream => self.progress(now, progress),
            Event::Broken(on, error) if Some(on) == stream => match error {
                LinkError::Silent(_) => self.lose(now, None, &error.to_string()),
                _ => self.fail(now, None, &error.to_string()),
            },
            Event::Verdict(ticket, verdict) => self.target_verdict(now, ticket, verdict),
            Event::Progress(stream, progress) => self.target_replied(now, stream, Ok(progress)),
            Event::Broken(stream, error) => self.target_replied(now, stream, Err(error.to_string())),
            Event::ReaderBehind => self.reader_behind_since = Some(now),
            Event::ReaderCaughtUp => self.reader_behind_since = None,
            Event::Timeout => {}
        }
        if !self.ended {
            self.advance(now);
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The workers that serve it now.
    pub(super) fn assignment(&self) -> Option<&Assignment> {
        self.current.as_ref()?.assignment.as_ref()
    }

    /// When the sequence wants [`Event::Timeout`].
    pub fn deadline(&self) -> Option<Instant> {
        let moving = self.moving.as_ref().and_then(Move::deadline);
        [self.resting_until, self.reader_deadline(), moving].into_iter().flatten().min()
    }

    fn reader_deadline(&self) -> Option<Instant> {
        self.current.as_ref().and(self.reader_behind_since).map(|since| since + READER_TIMEOUT)
    }

    fn advance(&mut self, now: Instant) {
        self.resting_until.take_if(|until| *until <= now);
        if self.reader_deadline().is_some_and(|deadline| deadline <= now) {
            self.give_up_workers();
        }
        if self.current.is_none() && self.resting_until.is_none() && self.reader_behind_since.is_none() {
            let avoid = self.blamed.iter().copied().chain(self.unready.take()).collect();
            self.current = Some(self.queue(Need { avoid, ..self.transcript.need() }));
        }
        self.advance_move(now);
    }

    pub(super) fn queue(&mut self, need: Need) -> Attempt {
        self.last_ticket.attempt += 1;
        self.actions.push_back(Action::Place(Order::Queue(self.last_ticket, need.into())));
        Attempt { ticket: self.last_ticket, assignment: None, started: false }
    }

    fn verdict(&mut self, now: Instant, verdict: Verdict) {
        let Some(current) = &mut self.current else { return };
        match verdict {
            Verdict::Assigned(assignment) => {
                let request = Request::Generate(self.transcript.generate(&assignment));
                self.actions.push_back(Action::Open(current.stream(), assignment.decode.peer, request.into()));
                current.assignment = Some(*assignment);
            }
            Verdict::Unplaced(reason) => self.end(Err(reason.into())),
            Verdict::Withdrawn(_) if current.started => {}
            Verdict::Withdrawn(worker) => self.lose(now, Some(worker), LINK_LOST),
        }
    }

    fn progress(&mut self, now: Instant, progress: Progress) {
        let Some(Attempt { ticket, assignment: Some(assignment), started }) = &mut self.current else { return };
        let Assignment { decode, source, .. } = &*assignment;
        match progress {
            Progress::Started { cached_tokens, .. } => {
                *started = true;
                self.transcript.started(cached_tokens);
                self.actions.push_back(Action::Place(Order::Start(*ticket)));
            }
            Progress::Prompt(outputs) => match self.transcript.score(outputs, decode) {
                Ok(true) => self.blamed.clear(),
                Ok(false) => {}
                Err(gap) => self.fail(now, None, &gap.to_string()),
            },
            Progress::Token(output) => match self.transcript.accept(output, decode) {
                Ok(Some(update)) => self.deliver(update),
                Ok(None) => {}
                Err(gap) => self.fail(now, None, &gap.to_string()),
            },
            Progress::Finished(finish) => {
                let update = self.transcript.update(None, Some(finish));
                self.deliver(update);
            }
            Progress::Leaving => drop(self.moving.get_or_insert_with(|| Move::new(now))),
            Progress::Paused { drafts } => self.paused(now, drafts),
            Progress::Refused(Refusal::Preempted | Refusal::Unread) => self.give_up_workers(),
            Progress::Refused(Refusal::Busy) => {
                self.actions.push_back(Action::Place(Order::Busy(decode.peer)));
                self.give_up_workers();
            }
            Progress::Refused(refusal @ Refusal::FillFailed(_)) => {
                // The fault may lie between the two, and there may be no other source.
                self.unready = Some(decode.peer);
                let source = *source;
                self.lose(now, source, &refusal.to_string());
            }
            Progress::Refused(Refusal::GrammarsBusy) => {
                (self.unready, self.resting_until) = (Some(decode.peer), Some(now + GRAMMAR_PAUSE));
                self.give_up_workers();
            }
            Progress::Refused(Refusal::Mismatch(cause)) => self.fail(now, None, &cause),
            Progress::Refused(Refusal::Invalid(cause)) => self.end(Err(Failure::Invalid(cause))),
            Progress::Refused(refusal @ Refusal::NonFinite) => self.end(Err(Failure::Model(refusal.to_string()))),
        }
    }

    fn deliver(&mut self, update: Update) {
        self.blamed.clear();
        if update.finish.is_some() { self.end(Ok(update)) } else { self.actions.push_back(Action::Update(update)) }
    }

    /// Counts a failure against `culprit`, or else against the decode worker.
    fn fail(&mut self, now: Instant, culprit: Option<Peer>, cause: &str) {
        let Some(Attempt { assignment: Some(Assignment { decode, .. }), .. }) = &self.current else { return };
        tracing::debug!("a sequence failed on {}: {cause}", decode.id);
        self.blamed.push(culprit.unwrap_or(decode.peer));
        if self.blamed.len() == FAILURES_MAX {
            return self.end(Err(Failure::Exhausted { worker: decode.id.clone(), cause: cause.into() }));
        }
        self.retries.failovers += 1;
        self.resting_until = Some(now + FAILURE_PAUSE * (self.blamed.len() as u32 - 1));
        self.give_up_workers();
    }

    /// As [`Self::fail`], when a link may have been lost. A whole host may have gone, so the last attempt waits until
    /// all that died together are known to be dead.
    fn lose(&mut self, now: Instant, culprit: Option<Peer>, cause: &str) {
        self.fail(now, culprit, cause);
        if self.blamed.len() == FAILURES_MAX - 1 {
            self.resting_until = self.resting_until.max(Some(now + self.loss_spread));
        }
    }

    fn end(&mut self, last: Result<Update, Failure>) {
        self.give_up_workers();
        self.actions.push_back(Action::End(last));
        self.ended = true;
    }

    /// Ends the current attempt, and its move with it.
    pub(super) fn give_up_workers(&mut self) {
        let target = self.moving.take().and_then(|moving| moving.target);
        for attempt in [self.current.take(), target].into_iter().flatten() {
            self.close(attempt.ticket);
        }
    }

    pub(super) fn close(&mut self, ticket: Ticket) {
        self.actions.extend([StreamId::Generate, StreamId::Prefetch].map(|id| Action::Close(id(ticket.attempt))));
        self.actions.push_back(Action::Place(Order::Release(ticket)));
    }
}
