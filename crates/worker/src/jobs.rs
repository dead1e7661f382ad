//! The task of each stream that needs the engine.

use std::future::pending;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use baton_grammar::Masks;
use baton_mesh::{LinkError, Stream};
use baton_pages::pages_for;
use baton_protocol::{Fill, Generate, Progress, Refusal, Request, now_us};
use baton_scheduler::{Event, Failed, JobId, PrefixLoad, Pull};
use baton_telemetry::Span;
use baton_transfer::Supply;
use futures_util::future::{FusedFuture, FutureExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::timeout;

use crate::images::{self, Images};
use crate::report::Attempt;
use crate::state::State;
use crate::step_loop::{Message, Supplies, ToTask, Waker, for_transfer};
use crate::weights::Lender;
use crate::worker::Serving;
use crate::{check, control};

/// Replies that may wait for a reader, beyond the stream's own window, before the sequence is given up.
const UNREAD_REPLIES_MAX: usize = 256;
/// How long a job that has ended waits to hear that its last message arrived, in case the worker is about to exit.
pub(crate) const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct StreamTask {
    id: JobId,
    state: Arc<State>,
    inbox: mpsc::Sender<Message>,
    lender: Option<Arc<Lender>>,
}

impl StreamTask {
    pub(crate) fn new(id: JobId, Serving { state, inbox, lender }: Serving) -> Self {
        Self { id, state, inbox, lender }
    }

    pub(crate) async fn serve(self, request: Request, stream: Stream) {
        let (id, context, mut closed) = (self.id, &self.state.context, pin!(stream.sender.closed().fuse()));
        let _delivering = (!matches!(request, Request::WatchCache | Request::Link | Request::ReadWeights(_)))
            .then(|| self.state.deliveries.subscribe());
        let is_job =
            matches!(request, Request::Generate(_) | Request::Prefetch(_) | Request::Fill(_) | Request::Embed(_));
        let images = Images::open(id, &request, &self.inbox).await;
        let supplying = async {
            match images {
                Some(images) => Box::pin(images.supply(id, &self.state, &self.inbox)).await,
                None => pending().await,
            }
        };
        let work = async {
            match request {
                Request::Generate(request) => {
                    let attempt = Attempt::new(request.origin.clone());
                    self.sequence(self.prepare(request.into()).await, attempt, stream).await
                }
                Request::Prefetch(request) => {
                    let checked = check::prefetch(context, &request).map(|()| Event::Prefetch(id, request.into()));
                    self.sequence(checked, Attempt::new(None), stream).await
                }
                Request::Fill(request) => self.fill(request, stream).await,
                Request::Embed(image) => {
                    self.post(Message::Event(Event::Encoding(id))).await;
                    Box::pin(images::serve(&self.state, image, stream)).await
                }
                Request::Link => {
                    self.state.transfer.serve_link(stream).await;
                    Ok(())
                }
                Request::WatchCache => control::report_cache(&self.state, stream).await,
                Request::ClearCache => control::clear_cache(&self.state, stream).await,
                Request::Weights { model, layout } if let Some(lender) = &self.lender => {
                    lender.offer(model, layout, stream).await
                }
                Request::ReadWeights(fill) if let Some(lender) = &self.lender => {
                    lender.serve(&fill, stream).await;
                    Ok(())
                }
                _ => Ok(()),
            }
        };
        // A link's error is the peer's to report. Either way the work is dropped here, with the pages that it held.
        tokio::select! {
            () = &mut closed => {}
            _ = work => {}
            never = supplying => match never {},
        }
        if is_job {
            self.post(Message::Event(Event::Closed(id))).await;
        }
        if !closed.is_terminated() {
            drop(timeout(DELIVERY_TIMEOUT, closed).await);
        }
    }

    /// If the loop has stopped, the message is dropped, and with it the channel that the job would wait on.
    async fn post(&self, message: Message) {
        drop(self.inbox.send(message).await);
    }

    /// A grammar is compiled here, off the step loop, so that it delays nobody else's tokens.
    async fn prepare(&self, request: Box<Generate>) -> Result<Event, Refusal> {
        check::generate(&self.state.context, &request)?;
        self.state.embedder.check(&request.params.media, request.prompt_len)?;
        let Some(grammar) = request.params.grammar.clone() else { return Ok(Event::Generate(self.id, request)) };
        let (id, state, step_loop) = (self.id, Arc::clone(&self.state), Waker::new(&self.inbox));
        let turn = Arc::clone(&state.compiling).acquire_owned().await;
        let compile = move || {
            let _turn = turn;
            let matcher =
                state.grammars.start(&grammar, &request.params.stop_tokens, &request.tokens[request.prompt_len..]);
            let masks = matcher.and_then(|matcher| Masks::new(matcher, &request.drafts, move || step_loop.wake()));
            masks.map(|masks| Event::Constrained(id, request, masks.into())).map_err(|error| match error {
                baton_grammar::Error::Busy => Refusal::GrammarsBusy,
                error => Refusal::Invalid(error.to_string()),
            })
        };
        spawn_blocking(compile).await.unwrap_or_else(|panic| Err(Refusal::Invalid(panic.to_string())))
    }

    /// Passes the router's commands to the step loop, and carries out the loop's orders.
    async fn sequence(
        &self,
        request: Result<Event, Refusal>,
        mut attempt: Attempt,
        stream: Stream,
    ) -> Result<(), LinkError> {
        let Stream { mut sender, mut receiver } = stream;
        let (to_task, mut orders) = mpsc::channel(UNREAD_REPLIES_MAX);
        match request {
            Ok(event) => self.post(Message::Sequence(self.id, event, to_task)).await,
            Err(refusal) => drop(to_task.try_send(ToTask::Reply(Progress::Refused(refusal)))),
        }
        let mut store_wait = Duration::ZERO;
        let mut next = None;
        loop {
            let order = match next.take() {
                Some(order) => order,
                None => tokio::select! {
                    order = orders.recv() => order,
                    command = receiver.recv() => {
                        self.post(Message::Event(Event::Command(self.id, command?))).await;
                        continue;
                    }
                },
            };
            match order {
                None => return Ok(()),
                Some(ToTask::Pull(pull)) => {
                    next = unless_refused(self.pull(*pull, store_wait, &attempt), &mut orders).await
                }
                Some(ToTask::LoadPrefix(prefix)) => {
                    next = unless_refused(self.load_prefix(*prefix, &mut store_wait), &mut orders).await;
                }
                Some(ToTask::Reply(progress)) => {
                    attempt.reply(&progress);
                    if progress == Progress::Refused(Refusal::NonFinite) {
                        self.state.report_non_finite();
                    }
                    sender.send(&progress).await?;
                    if let Progress::Finished(_) | Progress::Refused(_) = progress {
                        sender.finish();
                        return Ok(());
                    }
                }
            }
        }
    }

    async fn pull(&self, Pull { source, fill, pages }: Pull, store_wait: Duration, attempt: &Attempt) {
        let fill = Fill { store_wait, ..fill };
        let result = attempt.fill(fill, |fill| self.state.transfer.pull(source, fill, pages)).await;
        if let Err(failed) = &result {
            tracing::warn!("a fill from {} failed: {}", source.address, failed.error);
            if matches!(&failed.error, baton_transfer::Error::Link(error) if !error.is_shutdown()) {
                self.state.reachability.lost(self.state.transfer.endpoint(), source);
            }
        }
        self.post(Message::Event(Event::Pulled(self.id, result.map_err(for_policy)))).await;
    }

    async fn load_prefix(&self, prefix: PrefixLoad, store_wait: &mut Duration) {
        let pending = self.state.fetcher.load_prefix(&self.state, prefix, store_wait).await;
        self.post(Message::Event(Event::PrefixLoaded(self.id, pending))).await;
    }

    async fn fill(&self, request: Fill, stream: Stream) -> Result<(), LinkError> {
        let mut span =
            Span::continuing("prefill", request.origin.as_ref().and_then(|origin| origin.traceparent.as_deref()));
        span.set("gen_ai.usage.input_tokens", request.tokens.len());
        // Room for every page on its own, a snapshot, the scores and a last word, so that the step loop never has to wait.
        let (sender, supplies) = mpsc::channel(pages_for(request.tokens.len()) + 3);
        let (done_us, (prefix, ordered)) = (Arc::new(OnceLock::new()), oneshot::channel());
        let to_task = Supplies { sender, prefix: Some(prefix), done_us: Arc::clone(&done_us) };
        let mut checked = check::fill(&self.state.context, &request);
        if !request.cached_only {
            checked = checked.and(self.state.embedder.check(&request.media, usize::MAX));
        }
        match checked {
            Ok(()) if request.cached_only => {
                for supply in block_in_place(|| self.state.context.lend(&request)) {
                    drop(to_task.sender.try_send(for_transfer(supply)));
                }
            }
            Ok(()) => self.post(Message::Fill(self.id, Event::Fill(self.id, request.clone().into()), to_task)).await,
            Err(refusal) => drop(to_task.sender.try_send(Supply::Refused(refusal))),
        }
        let loading = async {
            if let Ok(prefix) = ordered.await {
                self.load_prefix(*prefix, &mut { request.store_wait }).await;
            }
            pending().await
        };
        let served = tokio::select! {
            served = self.state.transfer.serve(stream, &request, supplies) => served,
            never = loading => never,
        };
        if let (Ok(()), Some(&done_us)) = (&served, done_us.get()) {
            // Most pages leave while others are computed. This is the rest, which the request has to wait for.
            self.state.transfer_time.observe(Duration::from_micros(now_us().saturating_sub(done_us)));
            drop(span.split(done_us, "transfer"));
        } else if served.is_err() {
            span.fail("fill_failed");
        }
        match served {
            // A receiver hangs up whenever its client does.
            Ok(()) | Err(baton_transfer::Error::Link(_)) => {}
            Err(error) => tracing::warn!("a fill could not be served: {error}"),
        }
        Ok(())
    }
}

/// Runs a fetch, unless the step loop speaks first: the sequence has then lost its seat, and this returns that order.
async fn unless_refused(
    fetch: impl Future<Output = ()>,
    orders: &mut mpsc::Receiver<ToTask>,
) -> Option<Option<ToTask>> {
    tokio::select! {
        () = fetch => None,
        order = orders.recv() => Some(order),
    }
}

pub(crate) fn for_policy(failed: baton_transfer::Failed) -> Failed {
    Failed { pages: failed.pages, refusal: failed.error.refusal() }
}

#[cfg(test)]
mod tests {
    use baton_grammar::Grammars;
    use baton_protocol::{Grammar, Namespace, Params};

    use super::*;
    use crate::fixture;

    fn constrained(job: &StreamTask, pattern: String) -> Box<Generate> {
        Box::new(Generate {
            model: job.state.context.fingerprint.model,
            tokens: vec![7],
            prompt_len: 1,
            params: Params { grammar: Some(Grammar::Regex(pattern.into())), ..Params::default() },
            namespace: Namespace::default(),
            priority: 0,
            arrival_us: 0,
            source: None,
            source_required: false,
            moved: false,
            drafts: Vec::new(),
            holder: None,
            origin: None,
        })
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_slow_grammar_is_invalid_and_one_that_waits_behind_slow_ones_is_worth_trying_again() {
        let checkpoint = fixture::checkpoint();
        let (_engine, mut state) = fixture::worker(&checkpoint, false);
        state.grammars = Grammars::new(&checkpoint, checkpoint.config().vocab).compiling_within(Duration::ZERO);
        let job = StreamTask { id: 0, state: Arc::new(state), inbox: mpsc::channel(1).0, lender: None };

        // Folding the case of each class visits a million characters, so these pile up.
        for number in 0..1000 {
            let slow = format!("(?i){number}{}", r"\p{Any}".repeat(5));
            match job.prepare(constrained(&job, slow)).await {
                Err(Refusal::GrammarsBusy) if number > 0 => return,
                Err(Refusal::Invalid(cause)) => assert!(cause.contains("to compile; make it smaller"), "{cause}"),
                other => panic!("{other:?}"),
            }
        }
        panic!("no grammar was turned away");
    }
}
