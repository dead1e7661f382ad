//! A worker from start to exit: load, then join, serve, drain and leave, once for each role that it is given.

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use baton_checkpoint::LoadFormat;
use baton_engine::{Bytes, Engine, Settings};
use baton_grammar::Grammars;
use baton_mesh::Endpoint;
use baton_mesh::directory::{self, DirectoryError, Location};
use baton_models::Pretrained;
use baton_protocol::{Capacity, Limits, Load, Member, Peer, Provenance, Role, Status, now_us};
use baton_scheduler::{Context, Event, Policy};
use baton_transfer::Transfer;
use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::cache::{Fetcher, Saver};
use crate::ranks::Ranks;
use crate::state::{Change, STEP_TIME_MAX, State};
use crate::step_loop::{Message, StepLoop, Waker};
use crate::{CacheConfig, jobs, probes};

/// Messages that may wait for the step loop. Beyond this, the streams' tasks wait instead.
const INBOX_LEN: usize = 1024;
const REJOIN_PAUSE: Duration = Duration::from_secs(1);
/// How long a worker that has drained goes on storing pages.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Config {
    pub role: Role,
    pub checkpoint: Pretrained,
    pub engine: Settings,
    pub cache: CacheConfig,
    pub saver: Saver,
    pub endpoint: Endpoint,
    pub transfer: baton_transfer::Config,
    pub directory: Location,
    /// The `baton up` that started this worker.
    pub supervisor: Option<Peer>,
    /// Serves `/health`, `/ready` and `/metrics`.
    pub listener: TcpListener,
    pub weight_version: Option<String>,
    /// How long a drain may take.
    pub drain_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Engine(baton_engine::Error),
    #[error("{0}")]
    Directory(DirectoryError),
    #[error("{0}")]
    Transfer(baton_transfer::Error),
    #[error("{0}")]
    Group(baton_group::Error),
    #[error("{0}")]
    Store(baton_store::Error),
    #[error("--host-cache-tokens {tokens} needs {} of memory: {why}", Bytes(*bytes))]
    HostTier { tokens: usize, bytes: usize, why: String },
    #[error("the engine's thread died: {0}")]
    Crashed(JoinError),
    #[error("the device has hung: a step has run for {} s", STEP_TIME_MAX.as_secs())]
    Hung,
}

/// Serves until `leave` resolves or an operator asks, and then drains. If the device fails, so does this, and the
/// routers carry its sequences on elsewhere. `report` hears of each role once the worker is listed in it, and of
/// none as it begins to drain.
pub async fn run(
    config: Config,
    policy: impl Fn(Role, Context) -> Box<dyn Policy>,
    report: impl Fn(Option<Role>),
    leave: impl Future<Output = ()>,
) -> Result<(), Error> {
    let Config { mut role, checkpoint, engine, cache, endpoint, directory, drain_timeout, .. } = config;
    let (leave, ranks) = (leave.shared(), Ranks(engine.group.clone()));
    let probed = Arc::new(OnceLock::new());
    tokio::spawn(baton_mesh::http::serve(config.listener, probes::routes(&probed), pending()));

    let provenance = Provenance {
        started_us: now_us(),
        folder: Some(Provenance::hash_folder(checkpoint.folder())),
        dummy: engine.load_format == LoadFormat::Dummy,
        version: config.weight_version,
    };
    let grammars = Grammars::new(&checkpoint, checkpoint.config().vocab);
    let (write_policy, fetcher) = (cache.write, Fetcher::new(cache.prefetch));
    let load = move || {
        let engine = Engine::load(&checkpoint, &engine).map_err(Error::Engine)?;
        Ok((cache.open(&engine)?, engine))
    };
    let loading = async {
        // A mistyped address should not cost a download.
        directory::reach(&directory, &endpoint).await.map_err(Error::Directory)?;
        ranks.meet().await?;
        spawn_blocking(load).await.map_err(Error::Crashed)?
    };
    let ((pages, tiers), engine) = tokio::select! {
        loaded = loading => loaded?,
        error = ranks.failed() => return Err(error),
        () = leave.clone() => return Ok(()),
    };

    let (capacity, fingerprint) = (engine.capacity(), engine.fingerprint());
    let context = Context { pages, tiers, capacity, fingerprint, here: endpoint.peer() };
    let transfer = Transfer::new(config.transfer, endpoint.clone(), engine.pool()).map_err(Error::Transfer)?;
    let (changes, mut asked) = mpsc::channel(1);
    let fixed = Status { supervisor: config.supervisor, group: ranks.seat(), ..fixed_status(&engine) };
    let state = Arc::new(State::new(role, context.clone(), transfer, fetcher, grammars, changes, fixed));
    let (inbox, messages) = mpsc::channel(INBOX_LEN);
    let waker = Waker::new(&inbox);
    config.saver.start(&context, write_policy, waker.clone());
    engine.group().inspect(|group| group.on_call(move || waker.wake()));
    let step_loop = StepLoop::new(engine, policy(role, context.clone()), Arc::clone(&state));
    let mut stepping = spawn_blocking(move || step_loop.run(messages));
    tokio::spawn(jobs::accept(endpoint.clone(), Arc::clone(&state), inbox.clone()));

    // A group is listed only once all of it can step, and is ready only once all of it is listed.
    ranks.meet().await?;
    let mut operator: Option<oneshot::Sender<()>> = None;
    loop {
        let member = member(role, endpoint.peer(), &context, provenance.clone());
        let id = member.id.clone();
        let registration = loop {
            let registering = directory::register(&directory, &endpoint, member.clone());
            match tokio::select! { result = registering => result, () = leave.clone() => return Ok(()) } {
                Ok(registration) => break registration,
                // A directory that has answered before is only away, and a worker that changes role outlasts that.
                Err(error) if probed.get().is_some() => tracing::warn!("{error}; still trying"),
                Err(error) => return Err(Error::Directory(error)),
            }
            sleep(REJOIN_PAUSE).await;
        };
        ranks.meet().await?;
        probed.get_or_init(|| Arc::clone(&state));
        tracing::info!("{id} is ready at {}", endpoint.peer().address);
        report(Some(role));
        operator.take().map(|operator| operator.send(()));

        let order = async {
            tokio::select! {
                () = leave.clone() => None,
                Some(Change { role, done }) = asked.recv() => {
                    operator = Some(done);
                    role
                }
            }
        };
        let draining = async {
            report(None);
            drain(&state, &inbox, drain_timeout).await;
            // A signal that came during a change of role.
            if leave.clone().now_or_never().is_some() {
                ranks.order_exit();
            }
        };
        let next = tokio::select! {
            next = ranks.serve(order, draining) => next,
            stepped = &mut stepping => from_engine_thread(stepped).map(|()| None),
            () = until_hung(&state) => Err(Error::Hung),
        };
        // If the device has failed, routers must stop sending work now: leaving the directory can take a while.
        state.load.send_modify(|load| (load.draining, load.failed) = (true, next.is_err()));
        registration.leave().await;
        let Some(next) = next? else { break };
        role = next;
        state.role.send_replace(role);
        drop(inbox.send(Message::Become(policy(role, context.clone()))).await);
    }

    config.saver.finish(SAVE_TIMEOUT).await;
    operator.map(|operator| operator.send(()));
    drop(asked);
    drop(timeout(jobs::DELIVERY_TIMEOUT, state.deliveries.closed()).await);
    drop(inbox.send(Message::Stop).await);
    // A rank whose drain ran out of time may be in a step that the others have left.
    from_engine_thread(stepping.await).or_else(|error| ranks.seat().map(drop).ok_or(error))
}

fn from_engine_thread<T>(result: Result<Result<T, baton_engine::Error>, JoinError>) -> Result<T, Error> {
    result.map_err(Error::Crashed)?.map_err(Error::Engine)
}

/// The worker stays in the directory meanwhile, so that routers see its load and `status` shows it.
async fn drain(state: &State, inbox: &mpsc::Sender<Message>, drain_timeout: Duration) {
    tracing::info!("draining");
    let mut load = state.load.subscribe();
    let is_empty = |load: &Load| load.draining && load.running + load.waiting + load.pages_in_use == 0;
    drop(inbox.send(Message::Event(Event::Drain)).await);
    if timeout(drain_timeout, load.wait_for(is_empty)).await.is_err() {
        tracing::warn!("work was still running after --drain-timeout, and is left to other workers");
    }
}

async fn until_hung(state: &State) {
    while state.is_healthy() {
        sleep(STEP_TIME_MAX / 30).await;
    }
}

fn fixed_status(engine: &Engine) -> Status {
    Status {
        device: engine.device().to_string(),
        max_num_seqs: engine.capacity().max_num_seqs,
        pages_total: engine.capacity().pages,
        bytes_per_token: engine.pool().buffers().iter().map(|buffer| buffer.row_bytes).sum(),
        ..Status::of_this_process()
    }
}

fn member(role: Role, peer: Peer, context: &Context, provenance: Provenance) -> Member {
    let Context { capacity: Capacity { pages, max_model_len, max_num_seqs, .. }, fingerprint, .. } = *context;
    let id = format!("{role}-{:06x}", peer.boot.0 >> 40);
    Member { id, role, peer, fingerprint, limits: Limits { max_model_len, max_num_seqs, pages }, provenance }
}
