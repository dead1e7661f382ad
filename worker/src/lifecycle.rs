//! A worker from start to exit: load, join, serve, leave.

use std::future::pending;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use baton_cache::PagePool;
use baton_checkpoint::Checkpoint;
use baton_engine::{Capacity, Engine, Settings};
use baton_mesh::directory::{self, DirectoryError, Location};
use baton_mesh::{Endpoint, Limits, Load, Member, Role};
use baton_transfer::Transfer;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::timeout;

use crate::state::{STEP_TIME_MAX, Stage, State};
use crate::step_loop::{Message, StepLoop};
use crate::{Context, Event, Policy, jobs};

/// Messages that may wait for the step loop. Beyond this, the streams' tasks wait instead.
const INBOX_LEN: usize = 1024;

pub struct Config {
    pub role: Role,
    pub checkpoint: Checkpoint,
    pub engine: Settings,
    pub prefix_caching: bool,
    pub endpoint: Endpoint,
    pub transfer: baton_transfer::Config,
    pub directory: Location,
    /// Serves `/health` and `/ready`.
    pub listener: TcpListener,
    /// How long a leaving worker may take to finish what it has.
    pub drain_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Engine(#[from] baton_engine::Error),
    #[error("{0}")]
    Directory(#[from] DirectoryError),
    #[error("{0}")]
    Transfer(#[from] baton_transfer::Error),
    #[error("the engine's thread died: {0}")]
    Crashed(#[from] JoinError),
    #[error("the device has hung: a step has run for {} s", STEP_TIME_MAX.as_secs())]
    Hung,
}

/// Serves until `leave` resolves or an operator asks, and then drains. If the device fails, so does this, and the
/// routers carry its sequences on elsewhere.
pub async fn run(
    config: Config,
    policy: impl FnOnce(Context) -> Box<dyn Policy>,
    leave: impl Future<Output = ()>,
) -> Result<(), Error> {
    let Config { role, checkpoint, engine, prefix_caching, endpoint, transfer, directory, listener, drain_timeout } =
        config;
    let mut leave = pin!(leave);
    let joined = Arc::new(OnceLock::new());
    tokio::spawn(baton_mesh::http::serve(listener, probes(&joined), pending()));

    let loading = async {
        // A mistyped address should not cost a download.
        directory::reach(&directory, &endpoint).await?;
        Ok::<_, Error>(spawn_blocking(move || Engine::load(&checkpoint, &engine)).await??)
    };
    let engine = tokio::select! {
        engine = loading => engine?,
        () = &mut leave => return Ok(()),
    };

    let (capacity, fingerprint) = (engine.capacity(), engine.fingerprint());
    let context = Context { pages: PagePool::new(capacity.pages, prefix_caching), capacity, fingerprint };
    let transfer = Transfer::new(transfer, endpoint.clone(), engine.pool())?;
    let state = Arc::new(State::new(role, context.clone(), endpoint.clone(), transfer, &engine));
    let step_loop = StepLoop::new(engine, policy(context), Arc::clone(&state));
    let (inbox, messages) = mpsc::channel(INBOX_LEN);
    let mut stepping = spawn_blocking(move || step_loop.run(messages));
    tokio::spawn(jobs::accept(Arc::clone(&state), inbox.clone()));

    let member = member(&state);
    let (id, address) = (member.id.clone(), member.peer.address);
    let registration = directory::register(&directory, &endpoint, member).await?;
    joined.get_or_init(|| Arc::clone(&state));
    tracing::info!("{id} is ready at {address}");

    let serving = async {
        tokio::select! {
            () = leave => state.advance(Stage::Draining),
            () = state.reached(Stage::Draining) => {}
        }
        drain(&state, &inbox, drain_timeout).await;
    };
    let result = tokio::select! {
        () = serving => Ok(()),
        result = &mut stepping => result.map_err(Error::from).and_then(|stepped| Ok(stepped?)),
        () = until_hung(&state) => Err(Error::Hung),
    };
    registration.leave().await;
    result?;
    state.advance(Stage::Drained);
    drop(timeout(jobs::DELIVERY_PATIENCE, state.deliveries.closed()).await);
    drop(inbox.send(Message::Stop).await);
    Ok(stepping.await??)
}

/// The worker stays in the directory meanwhile, so that routers see its load and `status` shows it.
async fn drain(state: &State, inbox: &mpsc::Sender<Message>, patience: Duration) {
    tracing::info!("draining");
    drop(inbox.send(Message::Event(Event::Drain)).await);
    let (mut load, empty) = (state.load.subscribe(), Load { draining: true, ..Load::default() });
    if timeout(patience, load.wait_for(|load| *load == empty)).await.is_err() {
        tracing::warn!("work was still running after --drain-timeout, and is left to other workers");
    }
}

async fn until_hung(state: &State) {
    while state.is_healthy() {
        tokio::time::sleep(STEP_TIME_MAX / 30).await;
    }
}

fn member(state: &State) -> Member {
    let Context { capacity: Capacity { pages, max_model_len, max_num_seqs, .. }, fingerprint, .. } = state.context;
    let (role, peer) = (state.role, state.endpoint.peer());
    let id = format!("{role}-{:06x}", peer.boot.0 >> 40);
    Member { id, role, peer, fingerprint, limits: Limits { max_model_len, max_num_seqs, pages } }
}

/// A worker that is still loading is healthy but not ready, and so is one that is draining.
fn probes(joined: &Arc<OnceLock<Arc<State>>>) -> axum::Router {
    let probe = |passes: fn(Option<&Arc<State>>) -> bool| {
        let joined = Arc::clone(joined);
        get(async move || if passes(joined.get()) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
    };
    axum::Router::new()
        .route("/health", probe(|state| state.is_none_or(|state| state.is_healthy())))
        .route("/ready", probe(|state| state.is_some_and(|s| s.is_healthy() && *s.stage.borrow() == Stage::Serving)))
}
