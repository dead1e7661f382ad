//! Single conversations with a sequence. `crate::simulation` tries the same code against real workers' policies.

use std::time::{Duration, Instant};

use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId};
use baton_protocol::{BootId, Limits, Member, Namespace, Refusal, Role};

use super::StreamId::{Generate, Prefetch};
use super::machine::{FAILURE_PAUSE, FAILURES_MAX, GRAMMAR_PAUSE, READER_TIMEOUT};
use super::moving::{HANDOVER_TIMEOUT, PREFETCH_TIMEOUT, RETRY_PAUSE_MIN};
use super::*;
use crate::placement::Assignment;

const STARTED: Progress = Progress::Started { cached_tokens: 0, pulled: true };
const PAUSED: Progress = Progress::Paused { drafts: Vec::new() };
const PROMPT_LEN: usize = 4;

fn worker(boot: u64) -> Member {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    Member {
        id: format!("decode-{boot}"),
        followers: Vec::new(),
        role: Role::Decode,
        peer: Peer { boot: BootId(boot), address: ([127, 0, 0, 1], 1).into() },
        fingerprint: Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false },
        limits: Limits { max_model_len: 640, max_num_seqs: 4, pages: 10, state_slots: 0 },
        provenance: Default::default(),
    }
}

fn ticket(attempt: u32) -> Ticket {
    Ticket { arrival_us: 0, serial: 0, attempt }
}

fn output(position: usize) -> Output {
    Output { position, token: 7, logprob: 0.0, top: Vec::new() }
}

/// Each method tells the sequence something, and returns its actions in words.
struct Conversation {
    sequence: Sequence,
    now: Instant,
}

impl Conversation {
    /// Attempt 0 has started on worker 1.
    fn started(prompt_logprobs: Option<usize>) -> Self {
        Self::started_with(prompt_logprobs, Duration::ZERO)
    }

    fn started_with(prompt_logprobs: Option<usize>, loss_spread: Duration) -> Self {
        let params = Params { max_tokens: 100, prompt_logprobs, ..Params::default() };
        let job = Job {
            prompt: Prompt::new([1; PROMPT_LEN], Namespace::default()),
            params,
            priority: 0,
            open_ended: false,
            shared_model: None,
        };
        let mut this = Self { sequence: Sequence::new(job, ticket(0), loss_spread), now: Instant::now() };
        this.assign(0, 1, None);
        this.reply(Generate(0), STARTED);
        this
    }

    /// Worker 1 is leaving, and attempt 1 is prefetching on worker 2.
    fn prefetching() -> Self {
        let mut this = Self::started(None);
        assert_eq!(this.reply(Generate(0), Progress::Leaving), "queue 1");
        assert_eq!(this.assign(1, 2, Some(1)), "prefetch 4 on 2");
        this
    }

    fn handing_over() -> Self {
        let mut this = Self::prefetching();
        assert_eq!(this.reply(Prefetch(1), STARTED), "Pause");
        assert_eq!(this.reply(Generate(0), Progress::Token(output(4))), "update 4");
        assert_eq!(this.reply(Generate(0), PAUSED), "move 5 to 2");
        this
    }

    fn assign(&mut self, attempt: u32, decode: u64, source: Option<u64>) -> String {
        let source = source.map(|boot| worker(boot).peer);
        let assignment = Assignment { decode: worker(decode), source, source_required: false, holder: None };
        self.tell(Event::Verdict(ticket(attempt), Verdict::Assigned(assignment.into())))
    }

    fn reply(&mut self, stream: StreamId, progress: Progress) -> String {
        self.tell(Event::Progress(stream, progress))
    }

    fn cut(&mut self, stream: StreamId) -> String {
        self.tell(Event::Broken(stream, LinkError::Ended))
    }

    fn wait(&mut self, time: Duration) -> String {
        self.now += time;
        assert_eq!(self.sequence.deadline(), Some(self.now));
        self.tell(Event::Timeout)
    }

    fn tell(&mut self, event: Event) -> String {
        self.sequence.handle(self.now, event);
        std::iter::from_fn(|| self.sequence.poll_action()).filter_map(describe).collect::<Vec<_>>().join(", ")
    }
}

fn describe(action: Action) -> Option<String> {
    Some(match action {
        Action::Place(Order::Queue(ticket, _)) => format!("queue {}", ticket.attempt),
        Action::Place(Order::Release(ticket)) => format!("release {}", ticket.attempt),
        Action::Place(_) | Action::Close(_) => return None,
        Action::Open(_, Peer { boot: BootId(to), .. }, request) => match *request {
            Request::Prefetch(prefetch) => format!("prefetch {} on {to}", prefetch.tokens.len()),
            Request::Generate(generate) if generate.moved => format!("move {} to {to}", generate.tokens.len()),
            Request::Generate(generate) if generate.params.prompt_logprobs.is_some() => format!("score on {to}"),
            _ => format!("generate on {to}"),
        },
        Action::Command(_, command) => format!("{command:?}"),
        Action::Update(Update { prompt, output, .. }) => {
            prompt.iter().chain(&output).fold("update".into(), |text, output| format!("{text} {}", output.position))
        }
        Action::End(last) => {
            format!("end {:?}", last.map(|update| update.finish).map_err(|failure| failure.to_string()))
        }
    })
}

#[test]
fn the_source_is_let_go_only_once_the_target_has_started() {
    let mut conversation = Conversation::handing_over();
    assert_eq!(conversation.reply(Generate(1), STARTED), "release 0");
    assert_eq!(conversation.reply(Generate(1), Progress::Token(output(5))), "update 5");
    assert_eq!(conversation.sequence.deadline(), None);
}

#[test]
fn the_sources_drafts_move_with_the_sequence() {
    let mut conversation = Conversation::prefetching();
    conversation.reply(Prefetch(1), STARTED);
    let Conversation { sequence, now } = &mut conversation;
    sequence.handle(*now, Event::Progress(Generate(0), Progress::Paused { drafts: vec![8, 9] }));
    let Some(Action::Open(_, _, request)) = sequence.poll_action() else { panic!("no handover began") };
    assert!(matches!(*request, Request::Generate(generate) if generate.drafts == [8, 9]));
}

#[test]
fn a_handover_that_fails_in_any_way_resumes_and_is_tried_again() {
    let failures: [fn(&mut Conversation) -> String; 5] = [
        |conversation| conversation.cut(Generate(1)),
        |conversation| conversation.cut(Prefetch(1)),
        |conversation| conversation.reply(Generate(1), Progress::Refused(Refusal::Busy)),
        |conversation| conversation.reply(Generate(1), Progress::Refused(Refusal::Invalid("no".into()))),
        |conversation| conversation.wait(HANDOVER_TIMEOUT),
    ];
    for fail in failures {
        let mut conversation = Conversation::handing_over();
        assert_eq!(fail(&mut conversation), "Resume, release 1");
        assert_eq!(conversation.reply(Generate(1), STARTED), "");
        assert_eq!(conversation.wait(RETRY_PAUSE_MIN), "queue 2");
    }
}

#[test]
fn a_prefetch_that_never_ends_is_given_up_without_a_pause() {
    assert_eq!(Conversation::prefetching().wait(PREFETCH_TIMEOUT), "release 1");
}

#[test]
fn the_answer_to_an_earlier_pause_does_not_start_a_handover() {
    let mut conversation = Conversation::prefetching();
    conversation.reply(Prefetch(1), STARTED);
    assert_eq!(conversation.cut(Prefetch(1)), "Resume, release 1");
    conversation.wait(RETRY_PAUSE_MIN);
    assert_eq!(conversation.assign(2, 3, None), "Pause");
    assert_eq!(conversation.reply(Generate(0), PAUSED), "");
    conversation.reply(Generate(0), Progress::Token(output(4)));
    assert_eq!(conversation.reply(Generate(0), PAUSED), "move 5 to 3");
}

#[test]
fn a_sequence_that_nobody_can_take_finishes_where_it_is() {
    let mut conversation = Conversation::started(None);
    conversation.reply(Generate(0), Progress::Leaving);
    assert_eq!(conversation.tell(Event::Verdict(ticket(1), Verdict::Unplaced(Unplaced::Draining))), "release 1");
    assert_eq!(conversation.reply(Generate(0), Progress::Finished(Finish::Stop)), "release 0, end Ok(Some(Stop))");
}

#[test]
fn a_source_that_dies_in_a_move_is_an_ordinary_failure() {
    assert_eq!(Conversation::handing_over().cut(Generate(0)), "release 0, release 1, queue 2");
}

#[test]
fn a_withdrawal_counts_only_until_the_attempt_has_started() {
    let mut conversation = Conversation::started(None);
    let withdrawn = |attempt| Event::Verdict(ticket(attempt), Verdict::Withdrawn(worker(9).peer));
    assert_eq!(conversation.tell(withdrawn(0)), "");
    conversation.cut(Generate(0));
    conversation.assign(1, 2, Some(9));
    assert_eq!(conversation.tell(withdrawn(1)), "release 1");
    assert_eq!(conversation.wait(FAILURE_PAUSE), "queue 2");
}

/// Workers 1 to 8 have died together. Their links time out in turn, and each attempt gets the one that is next.
fn outlives_a_host(mut conversation: Conversation, spread: Duration, loss: fn(StreamId) -> Event) -> bool {
    let first_loss = conversation.now;
    let lost_at = |worker: u64| first_loss + spread * (worker as u32 - 1) / 7;
    let mut doomed = 1;
    for attempt in 0.. {
        conversation.now = lost_at(doomed);
        if conversation.tell(loss(Generate(attempt))).contains("end") {
            break;
        }
        if let Some(deadline) = conversation.sequence.deadline() {
            conversation.wait(deadline - conversation.now);
        }
        let Some(next) = (1..=8).find(|&worker| lost_at(worker) > conversation.now) else { return true };
        doomed = next;
        conversation.assign(attempt + 1, doomed, None);
    }
    false
}

#[test]
fn the_last_attempt_is_not_spent_on_a_worker_that_died_with_the_others() {
    let losses: [fn(StreamId) -> Event; 2] = [
        |stream| Event::Broken(stream, LinkError::Silent(worker(1).peer.address)),
        |stream| Event::Progress(stream, Progress::Refused(Refusal::FillFailed("its source is silent".into()))),
    ];
    for loss in losses {
        assert!(!outlives_a_host(Conversation::started(None), Duration::from_secs(2), loss));
        for spread in [100, 400, 2000, 60_000].map(Duration::from_millis) {
            assert!(outlives_a_host(Conversation::started_with(None, spread), spread, loss));
        }
    }
}

#[test]
fn a_grammar_that_must_wait_prefers_another_worker_and_leaves_this_one_open() {
    let mut conversation = Conversation::started(None);
    for attempt in 0..=FAILURES_MAX as u32 {
        let Conversation { sequence, now } = &mut conversation;
        sequence.handle(*now, Event::Progress(Generate(attempt), Progress::Refused(Refusal::GrammarsBusy)));
        let is_release = |action| matches!(action, Action::Close(_) | Action::Place(Order::Release(_)));
        assert!(std::iter::from_fn(|| sequence.poll_action()).all(is_release));
        *now += GRAMMAR_PAUSE;
        assert_eq!(sequence.deadline(), Some(*now));
        sequence.handle(*now, Event::Timeout);
        let Some(Action::Place(Order::Queue(_, need))) = sequence.poll_action() else { panic!("it was not queued") };
        assert_eq!(need.avoid, [worker(1).peer]);
        conversation.assign(attempt + 1, 1, None);
    }
}

#[test]
fn a_reader_that_stays_behind_holds_no_worker() {
    let mut conversation = Conversation::prefetching();
    conversation.tell(Event::ReaderBehind);
    assert_eq!(conversation.wait(READER_TIMEOUT), "release 0, release 1");
    assert_eq!(conversation.sequence.deadline(), None);
    assert_eq!(conversation.tell(Event::ReaderCaughtUp), "queue 2");
}

#[test]
fn each_position_of_a_prompt_is_scored_once_whatever_fails() {
    let mut conversation = Conversation::started(Some(0));
    let scores = |positions: std::ops::Range<usize>| Progress::Prompt(positions.map(output).collect());
    conversation.reply(Generate(0), scores(1..3));
    conversation.cut(Generate(0));
    assert_eq!(conversation.assign(1, 2, None), "score on 2");
    conversation.reply(Generate(1), scores(1..4));
    assert_eq!(conversation.cut(Generate(1)), "release 1, queue 2");
    assert_eq!(conversation.assign(2, 3, None), "generate on 3");
    assert_eq!(conversation.reply(Generate(2), Progress::Token(output(4))), "update 1 2 3 4");
    assert_eq!(conversation.reply(Generate(2), Progress::Token(output(5))), "update 5");
}
