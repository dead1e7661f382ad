//! Gives each stream that a peer opens a task. Some need an engine, and end with it.

use std::pin::pin;
use std::sync::Arc;

use baton_group::Order;
use baton_mesh::{Endpoint, LinkError, Stream};
use baton_protocol::{Fill, Generate, Progress, Refusal, Request, Role};
use baton_scheduler::JobId;
use futures_util::future::{FusedFuture, FutureExt};
use tokio::time::timeout;
use tracing::Instrument;

use crate::jobs::{DELIVERY_TIMEOUT, StreamTask};
use crate::report::log_span;
use crate::weights::Loader;
use crate::worker::Worker;
use crate::{control, orders, responses};

/// Serves streams until the endpoint closes.
pub(crate) async fn accept(endpoint: Endpoint, worker: Arc<Worker>, loader: Arc<Loader>) {
    for id in 0.. {
        let Some((request, stream)) = endpoint.accept().await else { return };
        let log = log_span(match &request {
            Request::Generate(Generate { origin, .. }) | Request::Fill(Fill { origin, .. }) => origin.as_deref(),
            _ => None,
        });
        let worker = Arc::clone(&worker);
        match request {
            Request::Generate(_)
            | Request::Prefetch(_)
            | Request::Fill(_)
            | Request::Embed(_)
            | Request::Link
            | Request::WatchCache
            | Request::ClearCache
            | Request::Weights { .. }
            | Request::ReadWeights(_) => tokio::spawn(with_engine(worker, id, request, stream).instrument(log)),
            _ => tokio::spawn(without_engine(worker, Arc::clone(&loader), request, stream)),
        };
    }
}

async fn with_engine(worker: Arc<Worker>, id: JobId, request: Request, stream: Stream) {
    let mut engines = worker.serving.subscribe();
    if request == Request::WatchCache {
        // A router that was turned away would wait longer and longer before it asked again.
        tokio::select! {
            _ = engines.wait_for(Option::is_some) => {}
            () = stream.sender.closed() => return,
        }
    }
    let serving = engines.borrow_and_update().clone();
    let Some(serving) = serving else { return drop(refuse(request, stream).await) };
    tokio::select! {
        () = StreamTask::new(id, serving).serve(request, stream) => {}
        _ = engines.changed() => {}
    }
}

async fn refuse(request: Request, stream: Stream) -> Result<(), LinkError> {
    match request {
        Request::Generate(_) | Request::Prefetch(_) => control::answer(stream, &Progress::Refused(Refusal::Busy)).await,
        Request::Embed(_) => control::answer(stream, &Err::<(), _>(Refusal::Busy)).await,
        _ => control::answer(stream, &Err::<(), _>("it is asleep, or loading other weights")).await,
    }
}

async fn without_engine(worker: Arc<Worker>, loader: Arc<Loader>, request: Request, stream: Stream) {
    let mut closed = pin!(stream.sender.closed().fuse());
    let _delivering = (request != Request::WatchLoad).then(|| worker.deliveries.subscribe());
    let work = async {
        match request {
            Request::WatchLoad => control::report_load(&worker, stream).await,
            Request::Status => control::answer(stream, &worker.status()).await,
            Request::Response(command) => responses::serve(&worker, command, stream).await,
            Request::Drain => orders::change_role(&worker, Order::Exit, stream).await,
            // An encode worker has loaded no text model, and any other has a pool that it would waste.
            Request::Become(role) if role == Role::Encode || *worker.role.borrow() == Role::Encode => Ok(()),
            Request::Become(role) => orders::change_role(&worker, Order::Become(role), stream).await,
            Request::CheckWeights(source) => orders::check_weights(loader, source, stream).await,
            Request::Retire(pause) => orders::retire(&worker, pause, loader.drain_timeout, stream).await,
            Request::Update(update) => orders::change(&worker, Order::Update, Some(update), stream).await,
            Request::Sleep => orders::change(&worker, Order::Sleep, None, stream).await,
            Request::Wake => orders::change(&worker, Order::Wake, None, stream).await,
            Request::Join(_) => {
                tracing::warn!("a worker tried to join through this worker: --join takes a router's address");
                Ok(())
            }
            _ => Ok(()),
        }
    };
    // A link's error is the peer's to report.
    tokio::select! {
        () = &mut closed => {}
        _ = work => {}
    }
    if !closed.is_terminated() {
        drop(timeout(DELIVERY_TIMEOUT, closed).await);
    }
}
