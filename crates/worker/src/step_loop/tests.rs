//! The real loop and a real engine, under a policy that follows a script.

use baton_cache::{PagePool, PageTable};
use baton_pages::Chain;
use baton_protocol::{Input, Scheduled, Step};
use baton_scheduler::Tally;
use tokio::task::spawn_blocking;

use super::*;
use crate::fixture;

/// Plans its steps, each with an action beside it, and writes down what is asked of it.
struct Script {
    steps: VecDeque<(Batch, Option<Action>)>,
    action: Option<Action>,
    completed: usize,
    /// Is added to the line of each completion.
    observe: Box<dyn FnMut(Outcome) -> String + Send>,
    told: mpsc::Sender<String>,
}

impl Script {
    fn new(steps: impl IntoIterator<Item = (Batch, Option<Action>)>) -> (Self, mpsc::Receiver<String>) {
        let (told, heard) = mpsc::channel(16);
        (
            Self {
                steps: steps.into_iter().collect(),
                action: None,
                completed: 0,
                observe: Box::new(|_| String::new()),
                told,
            },
            heard,
        )
    }
}

impl Policy for Script {
    fn handle(&mut self, event: Event) {
        self.told.try_send(format!("{event:?}")).unwrap();
    }

    fn plan(&mut self) -> Option<Batch> {
        let (batch, action) = self.steps.pop_front()?;
        self.action = action;
        self.told.try_send("plan".into()).unwrap();
        Some(batch)
    }

    /// Each decode reports as many alternatives as steps are complete.
    fn fill_samplings(&mut self, samplings: &mut [Sampling], _: Duration) {
        samplings.iter_mut().for_each(|sampling| sampling.top_logprobs = self.completed);
    }

    fn complete(&mut self, outcome: Outcome) -> Tally {
        self.told.try_send(format!("complete{}", (self.observe)(outcome))).unwrap();
        self.completed += 1;
        Tally::default()
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.action.take()
    }

    fn load(&self) -> Load {
        Load::default()
    }
}

fn chunk() -> Batch {
    let step = Step::from(vec![Scheduled::prefill(&[7], 7, 0, vec![0])]);
    Batch { step, ..Batch::default() }
}

async fn assert_heard(heard: &mut mpsc::Receiver<String>, expected: &[&str]) {
    for expected in expected {
        assert_eq!(heard.recv().await.unwrap(), *expected);
    }
}

fn step_loop(policy: Script, overlap: bool) -> StepLoop {
    let (engine, state) = fixture::worker(&fixture::checkpoint(), overlap);
    StepLoop::new(engine, Box::new(policy), Arc::new(state))
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unread_sequence_is_refused_and_then_closed() {
    let (script, mut heard) = Script::new([(chunk(), Some(Action::Reply(0, Progress::Leaving)))]);
    let (step_loop, (inbox, messages)) = (step_loop(script, false), mpsc::channel(1));
    let (one_slot_left, mut orders) = mpsc::channel(1);
    assert!(inbox.try_send(Message::Sequence(0, Event::Drain, one_slot_left)).is_ok());
    let running = spawn_blocking(move || step_loop.run(messages));

    assert_heard(&mut heard, &["Drain", "plan", "complete", "Closed(0)"]).await;
    assert!(matches!(orders.recv().await, Some(ToTask::Reply(Progress::Refused(Refusal::Unread)))));
    drop(inbox);
    running.await.unwrap().unwrap();
}

/// Runs a script to its end. Nothing else wakes the loop meanwhile.
async fn run_to_the_end(step_loop: StepLoop) {
    let (inbox, messages) = mpsc::channel(1);
    drop(inbox);
    spawn_blocking(move || step_loop.run(messages)).await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn each_step_is_planned_before_the_last_is_complete_and_sampled_after() {
    let decodes = |position: usize| {
        let token = if position == 0 { Input::Known(7) } else { Input::Carried(0) };
        let step = Step::from(vec![Scheduled::decode(token, position, vec![0])]);
        (Batch { step, ..Batch::default() }, None)
    };
    let (mut script, mut heard) = Script::new((0..3).map(decodes));
    script.observe = Box::new(|outcome| format!(" {}", outcome.sequences[0].samples[0].top.len()));
    let step_loop = step_loop(script, true);
    let state = Arc::clone(&step_loop.state);
    run_to_the_end(step_loop).await;
    assert_heard(&mut heard, &["plan", "plan", "complete 0", "plan", "complete 1", "complete 2"]).await;
    assert_eq!(state.status().steps, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queued_step_keeps_its_pages_and_its_last_layer_until_it_is_finished_itself() {
    let supplied = || (chunk(), Some(Action::SupplyPlanned(0, Vec::new())));
    let (mut script, mut heard) = Script::new([supplied(), supplied()]);
    let pool = PagePool::new(2, None);
    let fingerprint = step_loop(Script::new([]).0, false).state.context.fingerprint;
    for (batch, _) in &script.steps {
        let mut table = PageTable::empty(&pool, Chain::new(&fingerprint, "", &[]));
        assert!(table.grow(1));
        table.lend(1, &batch.lease);
    }
    let ((sender, mut supplies), mut layers) = (mpsc::channel(2), Vec::new());
    script.observe = Box::new(move |_| {
        while let Ok(Supply::Computing(_, done)) = supplies.try_recv() {
            layers.push(done);
        }
        let whole = Vec::from_iter(layers.iter().map(|done| *done.borrow() == usize::MAX));
        format!(": {whole:?}, {} in use", pool.usage().in_use)
    });
    let mut step_loop = step_loop(script, true);
    step_loop.fills.insert(0, Supplies { sender, prefix: None, done_us: Arc::default() });
    run_to_the_end(step_loop).await;
    let expected = ["plan", "plan", "complete: [true, false], 1 in use", "complete: [true, true], 0 in use"];
    assert_heard(&mut heard, &expected).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_in_flight_is_completed_by_its_own_policy_before_another_takes_over_or_the_loop_stops() {
    let ((old, mut old_heard), (new, mut new_heard)) = (Script::new([]), Script::new([]));
    let ((stopped, mut stopped_heard), replace) = (Script::new([]), Message::Become(Box::new(new)));
    for (script, message) in [(old, replace), (stopped, Message::Stop)] {
        let (mut step_loop, (inbox, messages)) = (step_loop(script, true), mpsc::channel(1));
        step_loop.start(chunk()).unwrap();
        step_loop.engine.sample(&[]).unwrap();
        assert!(inbox.try_send(message).is_ok());
        drop(inbox);
        spawn_blocking(move || step_loop.run(messages)).await.unwrap().unwrap();
    }
    let heard = [old_heard.recv().await, new_heard.recv().await, stopped_heard.recv().await];
    assert_eq!(heard, [Some("complete".into()), None, Some("complete".into())]);
}

#[test]
fn a_message_ends_the_wait_for_a_step_but_cannot_hide_that_it_has_ended() {
    let (inbox, messages) = mpsc::channel(1);
    let mut looks = 0;
    let arrives_at_the_third_look = || {
        looks += 1;
        assert!(looks < 3 || inbox.try_send(Message::Wake).is_ok());
        Ok(true)
    };
    assert!(!ends_first(&messages, arrives_at_the_third_look).unwrap());
    assert_eq!(looks, 3);
    assert!(ends_first(&messages, || Ok(false)).unwrap());
}

#[tokio::test]
async fn a_chunk_that_ended_while_it_was_being_queued_does_not_look_fast() {
    let state = step_loop(Script::new([]).0, true).state;
    state.step_starts();
    state.step_finished(&chunk().step, Duration::from_secs(100));
    assert_eq!(state.fetcher.prefill_pace.tokens_per_s(), Some(0.01));
}
