//! A worker from start to exit: load, join, serve, leave.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use baton_cache::PagePool;
use baton_checkpoint::Checkpoint;
use baton_engine::{Capacity, Engine, Settings};
use baton_mesh::directory::{self, DirectoryError, Location};
use baton_mesh::{Endpoint, Limits, Load, Member, Role};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::timeout;

use crate::state::State;
use crate::step_loop::{Message, StepLoop};
use crate::{Context, Policy, jobs};

/// Messages that may wait for the step loop. Beyond this, the streams' tasks wait instead.
const INBOX_LEN: usize = 1024;
/// After its last job a leaving worker stays this long, for the final replies to be delivered.
const LINGER: Duration = Duration::from_millis(100);

pub struct Config {
    pub role: Role,
    pub checkpoint: Checkpoint,
    pub engine: Settings,
    pub prefix_caching: bool,
    pub endpoint: Endpoint,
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
    #[error("the engine's thread died: {0}")]
    Crashed(#[from] JoinError),
}

#[derive(Clone)]
enum Phase {
    Loading,
    Serving(Arc<State>),
    Leaving,
}

/// Serves until `leave` resolves, and then finishes the work in hand. If the device fails, so does this, and the
/// routers carry its sequences on elsewhere.
pub async fn run(
    config: Config,
    policy: impl FnOnce(Context) -> Box<dyn Policy>,
    leave: impl Future<Output = ()>,
) -> Result<(), Error> {
    let Config { role, checkpoint, engine, prefix_caching, endpoint, directory, listener, drain_timeout } = config;
    let mut leave = pin!(leave);
    let phase = watch::Sender::new(Phase::Loading);
    tokio::spawn(baton_mesh::http::serve(listener, probes(phase.subscribe()), pending()));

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
    let state = Arc::new(State::new(role, context.clone(), endpoint.clone(), &engine));
    let step_loop = StepLoop::new(engine, policy(context), Arc::clone(&state));
    let (inbox, messages) = mpsc::channel(INBOX_LEN);
    let mut stepping = spawn_blocking(move || step_loop.run(messages));
    tokio::spawn(jobs::accept(Arc::clone(&state), inbox.clone()));

    let member = member(&state);
    let (id, address) = (member.id.clone(), member.peer.address);
    let registration = directory::register(&directory, &endpoint, member).await?;
    phase.send_replace(Phase::Serving(Arc::clone(&state)));
    tracing::info!("{id} is ready at {address}");

    let failure = tokio::select! {
        result = &mut stepping => Some(result),
        () = leave => None,
    };
    phase.send_replace(Phase::Leaving);
    registration.leave().await;
    if let Some(result) = failure {
        return Ok(result??);
    }
    let mut load = state.load.subscribe();
    if timeout(drain_timeout, load.wait_for(|load| *load == Load::default())).await.is_err() {
        tracing::warn!("work was still running after --drain-timeout, and is left to other workers");
    }
    tokio::time::sleep(LINGER).await;
    drop(inbox.send(Message::Stop).await);
    Ok(stepping.await??)
}

fn member(state: &State) -> Member {
    let Context { capacity: Capacity { pages, max_model_len, max_num_seqs, .. }, fingerprint, .. } = state.context;
    let (role, peer) = (state.role, state.endpoint.peer());
    let id = format!("{role}-{:06x}", peer.boot.0 >> 40);
    Member { id, role, peer, fingerprint, limits: Limits { max_model_len, max_num_seqs, pages } }
}

fn probes(phase: watch::Receiver<Phase>) -> axum::Router {
    let probe = |passes: fn(&Phase) -> bool| {
        let phase = phase.clone();
        get(async move || if passes(&phase.borrow()) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
    };
    axum::Router::new()
        .route("/health", probe(|phase| !matches!(phase, Phase::Serving(state) if !state.is_healthy())))
        .route("/ready", probe(|phase| matches!(phase, Phase::Serving(state) if state.is_healthy())))
}
