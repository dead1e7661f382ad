//! One task for each stream that a peer opens.

use std::sync::Arc;
use std::time::Duration;

use baton_mesh::{Fill, Generate, LinkError, Progress, Refusal, Request, Role, Sender, Stream};
use baton_pages::pages_for;
use baton_transfer::Supply;
use tokio::sync::mpsc;

use crate::state::State;
use crate::step_loop::{Message, Order};
use crate::{Event, JobId, Pull, check};

/// Replies that may wait for a reader, beyond the stream's own window, before the sequence is given up.
const UNREAD_REPLIES_MAX: usize = 256;
/// Load is reported at most this often.
const LOAD_INTERVAL: Duration = Duration::from_millis(5);

/// Serves streams until the endpoint closes.
pub(crate) async fn accept(state: Arc<State>, inbox: mpsc::Sender<Message>) {
    for id in 0.. {
        let Some((request, stream)) = state.endpoint.accept().await else { return };
        tokio::spawn(Job { id, state: Arc::clone(&state), inbox: inbox.clone() }.serve(request, stream));
    }
}

struct Job {
    id: JobId,
    state: Arc<State>,
    inbox: mpsc::Sender<Message>,
}

impl Job {
    async fn serve(self, request: Request, Stream { sender, receiver: _held_open }: Stream) {
        match request {
            Request::Generate(request) => self.until_closed(sender.closed(), self.generate(request, sender)).await,
            Request::Fill(request) => self.until_closed(sender.closed(), self.fill(request, sender)).await,
            Request::WatchLoad => tokio::select! {
                () = sender.closed() => {}
                _ = self.report_load(sender) => {}
            },
            Request::Status => drop(self.report_status(sender).await),
            Request::Join(_) => tracing::warn!("a worker tried to join through this worker: --join takes a router"),
        }
    }

    /// Runs `work` until the peer loses interest, and tells the step loop once it has let go of its pages.
    async fn until_closed(&self, closed: impl Future<Output = ()>, work: impl Future) {
        tokio::select! {
            () = closed => {}
            _ = work => {}
        }
        self.post(Message::Event(Event::Closed(self.id))).await;
    }

    /// If the loop has stopped, the message is dropped, and with it the channel that the job would wait on.
    async fn post(&self, message: Message) {
        drop(self.inbox.send(message).await);
    }

    fn require_role(&self, role: Role) -> Result<(), Refusal> {
        if self.state.role == role { Ok(()) } else { Err(Refusal::Mismatch(format!("this is not a {role} worker"))) }
    }

    async fn generate(&self, request: Generate, mut sender: Sender) -> Result<(), LinkError> {
        let (to_task, mut orders) = mpsc::channel(UNREAD_REPLIES_MAX);
        match self.require_role(Role::Decode).and_then(|()| check::generate(&self.state.context, &request)) {
            Ok(()) => self.post(Message::Generate(self.id, request, to_task)).await,
            Err(refusal) => drop(to_task.try_send(Order::Reply(Progress::Refused(refusal)))),
        }
        while let Some(order) = orders.recv().await {
            match order {
                Order::Pull(pull) => self.pull(*pull).await,
                Order::Reply(last @ (Progress::Finished(_) | Progress::Refused(_))) => {
                    return sender.send(&last).await.map(|()| sender.finish());
                }
                Order::Reply(progress) => sender.send(&progress).await?,
            }
        }
        Ok(())
    }

    async fn pull(&self, Pull { source, fill, pages }: Pull) {
        let State { endpoint, pool, counters, .. } = &*self.state;
        let result = baton_transfer::pull(endpoint, source, fill, &**pool, pages, &counters.quic_bytes).await;
        if let Err(failed) = &result {
            tracing::warn!("a fill from {} failed: {}", source.address, failed.error);
        }
        self.post(Message::Event(Event::Pulled(self.id, result))).await;
    }

    async fn fill(&self, request: Fill, sender: Sender) {
        // Room for every page on its own and a last word, so that the step loop never has to wait.
        let (to_task, supplies) = mpsc::channel(pages_for(request.tokens.len()) + 1);
        match self.require_role(Role::Prefill).and_then(|()| check::fill(&self.state.context, &request)) {
            Ok(()) => self.post(Message::Fill(self.id, request.clone(), to_task)).await,
            Err(refusal) => drop(to_task.try_send(Supply::Refused(refusal))),
        }
        match baton_transfer::serve(sender, &request, &*self.state.pool, supplies).await {
            // A receiver hangs up whenever its client does.
            Ok(()) | Err(baton_transfer::Error::Link(_)) => {}
            Err(error) => tracing::warn!("a fill could not be served: {error}"),
        }
    }

    async fn report_load(&self, mut sender: Sender) -> Result<(), LinkError> {
        let mut loads = self.state.load.subscribe();
        loads.mark_changed();
        while loads.changed().await.is_ok() {
            let load = *loads.borrow_and_update();
            sender.send(&load).await?;
            tokio::time::sleep(LOAD_INTERVAL).await;
        }
        Ok(())
    }

    async fn report_status(&self, mut sender: Sender) -> Result<(), LinkError> {
        sender.send(&self.state.status()).await.map(|()| sender.finish())
    }
}
