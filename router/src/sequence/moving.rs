//! Moves a sequence off a worker that is leaving, by the steps that [`baton_protocol::Prefetch`] lists.
//!
//! The target is a second attempt, made while the first streams on. Its source is the leaving worker if their
//! fingerprints are equal, and else its own prefill partner. If anything goes wrong the first attempt carries on and
//! the move is tried again later, so a sequence that nobody can take finishes where it is.

use std::time::{Duration, Instant};

use baton_pages::Token;
use baton_protocol::{Command, Generate, Peer, Progress, Refusal, Request};

use super::machine::{Attempt, Sequence};
use super::{Action, StreamId};
use crate::placement::{Assignment, Need, Order, Ticket, Verdict};

/// How long a target may take over its prefetch. The client notices nothing of it.
pub(super) const PREFETCH_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a sequence stays paused for a target that has not started it. The client waits meanwhile.
pub(super) const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause before a move is tried again doubles between these.
pub(super) const RETRY_PAUSE_MIN: Duration = Duration::from_millis(100);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(5);

pub(super) struct Move {
    stage: Stage,
    pub(super) target: Option<Attempt>,
    failed_targets: Vec<Peer>,
    retry_pause: Duration,
    /// Only the answer to the latest pause says where the sequence has stopped.
    unanswered_pauses: usize,
}

#[derive(Clone, Copy)]
enum Stage {
    Resting {
        until: Instant,
    },
    Queued,
    Prefetching {
        until: Instant,
    },
    /// Tokens still flow. The wait ends with the worker's step, or with its link.
    Pausing,
    HandingOver {
        until: Instant,
    },
}

impl Move {
    pub(super) fn new(now: Instant) -> Self {
        let stage = Stage::Resting { until: now };
        Self { stage, target: None, failed_targets: Vec::new(), retry_pause: RETRY_PAUSE_MIN, unanswered_pauses: 0 }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Resting { until } | Stage::Prefetching { until } | Stage::HandingOver { until } => Some(until),
            Stage::Queued | Stage::Pausing => None,
        }
    }
}

impl Sequence {
    pub(super) fn advance_move(&mut self, now: Instant) {
        let Some(mut moving) = self.moving.take_if(|moving| moving.deadline().is_some_and(|until| until <= now)) else {
            return;
        };
        if let (Stage::Resting { .. }, Some(Attempt { assignment: Some(from), .. })) = (moving.stage, &self.current) {
            let need = Need {
                // A move is never a reason to stop sooner, even for a sequence that named no length.
                length: self.transcript.length_on(&from.decode),
                model: Some(from.decode.fingerprint.model),
                avoid: moving.failed_targets.clone(),
                leaving: Some((from.decode.peer, from.decode.fingerprint)),
                ..self.transcript.need()
            };
            (moving.stage, moving.target) = (Stage::Queued, Some(self.queue(need)));
            self.moving = Some(moving);
        } else {
            self.moving = Some(moving);
            self.target_failed(now, "it took too long");
        }
    }

    pub(super) fn target_verdict(&mut self, now: Instant, ticket: Ticket, verdict: Verdict) {
        let Some(Move { stage, target: Some(target), .. }) = &mut self.moving else { return };
        match verdict {
            _ if target.ticket != ticket => {}
            Verdict::Assigned(assignment) => {
                let assignment = target.assignment.insert(*assignment);
                let Some(prefetch) = self.transcript.prefetch(assignment) else { return self.pause() };
                let (stream, request) = (StreamId::Prefetch(ticket.attempt), Request::Prefetch(prefetch));
                self.actions.push_back(Action::Open(stream, assignment.decode.peer, request.into()));
                *stage = Stage::Prefetching { until: now + PREFETCH_TIMEOUT };
            }
            Verdict::Unplaced(_) => self.retry_later(now),
            Verdict::Withdrawn(_) => self.target_failed(now, "a link was lost"),
        }
    }

    pub(super) fn target_replied(&mut self, now: Instant, stream: StreamId, reply: Result<Progress, String>) {
        let Some(Move { stage, target: Some(target), .. }) = &self.moving else { return };
        let Some(Assignment { decode, .. }) = &target.assignment else { return };
        let (StreamId::Generate(attempt) | StreamId::Prefetch(attempt)) = stream;
        match (reply, stream, stage) {
            _ if attempt != target.ticket.attempt => {}
            (Ok(Progress::Started { .. }), StreamId::Prefetch(_), Stage::Prefetching { .. }) => self.pause(),
            (Ok(Progress::Started { .. }), StreamId::Generate(_), Stage::HandingOver { .. }) => self.take_over(),
            (Ok(Progress::Refused(Refusal::Busy)), ..) => {
                self.actions.push_back(Action::Place(Order::Busy(decode.peer)));
                self.retry_later(now);
            }
            (Ok(Progress::Refused(refusal)), ..) => self.target_failed(now, &refusal.to_string()),
            (Ok(_), ..) => self.target_failed(now, "it spoke out of turn"),
            (Err(cause), ..) => self.target_failed(now, &cause),
        }
    }

    fn pause(&mut self) {
        let (Some(moving), Some(current)) = (&mut self.moving, &self.current) else { return };
        moving.stage = Stage::Pausing;
        moving.unanswered_pauses += 1;
        self.actions.push_back(Action::Command(current.stream(), Command::Pause));
    }

    pub(super) fn paused(&mut self, now: Instant, drafts: Vec<Token>) {
        let Some(moving) = &mut self.moving else { return };
        moving.unanswered_pauses = moving.unanswered_pauses.saturating_sub(1);
        if let Move { stage: Stage::Pausing, unanswered_pauses: 0, target: Some(target), .. } = moving
            && let Some(assignment) = &target.assignment
        {
            // Were the fill to fail, carrying on here would be quicker than computing the pages there.
            let generate =
                Generate { moved: true, source_required: true, drafts, ..self.transcript.generate(assignment) };
            let request = Request::Generate(generate).into();
            self.actions.push_back(Action::Open(target.stream(), assignment.decode.peer, request));
            moving.stage = Stage::HandingOver { until: now + HANDOVER_TIMEOUT };
        }
    }

    fn take_over(&mut self) {
        let Some(Move { target: Some(target), .. }) = self.moving.take() else { return };
        self.give_up_workers();
        self.actions.push_back(Action::Close(StreamId::Prefetch(target.ticket.attempt)));
        self.actions.push_back(Action::Place(Order::Start(target.ticket)));
        self.retries.moves += 1;
        self.current = Some(Attempt { started: true, ..target });
    }

    fn target_failed(&mut self, now: Instant, cause: &str) {
        if let Some(Move { target: Some(target), failed_targets, .. }) = &mut self.moving
            && let Some(Assignment { decode, .. }) = &target.assignment
        {
            tracing::debug!("a sequence could not move to {}: {cause}", decode.id);
            if !failed_targets.contains(&decode.peer) {
                failed_targets.push(decode.peer);
            }
        }
        self.retry_later(now);
    }

    fn retry_later(&mut self, now: Instant) {
        let (Some(moving), Some(current)) = (&mut self.moving, &self.current) else { return };
        if matches!(moving.stage, Stage::Pausing | Stage::HandingOver { .. }) {
            self.actions.push_back(Action::Command(current.stream(), Command::Resume));
        }
        moving.stage = Stage::Resting { until: now + moving.retry_pause };
        moving.retry_pause = RETRY_PAUSE_MAX.min(2 * moving.retry_pause);
        if let Some(target) = moving.target.take() {
            self.close(target.ticket);
        }
    }
}
