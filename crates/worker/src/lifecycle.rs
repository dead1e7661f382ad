//! A worker from start to exit: load, then join, serve and drain, once for each role and each version of the weights.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use baton_checkpoint::LoadFormat;
use baton_engine::{Bytes, Settings};
use baton_group::Order;
use baton_mesh::Endpoint;
use baton_mesh::directory::{self, DirectoryError, Location, Registration};
use baton_models::Pretrained;
use baton_protocol::{Member, Pause, Peer, Provenance, Role, Status, now_us};
use baton_scheduler::{Context, Policy};
use baton_transfer::{Ports, Tuning};
use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::cache::Saver;
use crate::jobs::DELIVERY_TIMEOUT;
use crate::life::Life;
use crate::ranks::Ranks;
use crate::running::Setup;
use crate::state::STEP_TIME_MAX;
use crate::weights::{Loader, Own};
use crate::worker::{Change, Worker};
use crate::{CacheConfig, accept, probes};

const REJOIN_PAUSE: Duration = Duration::from_secs(1);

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
    /// Whether weights may come from other workers, and not only from files.
    pub weights_from_peers: bool,
    /// How long a drain may take.
    pub drain_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Engine(baton_engine::Error),
    #[error(transparent)]
    Checkpoint(#[from] baton_checkpoint::Error),
    #[error("{0}")]
    Weights(String),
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
    let ranks = Ranks(config.engine.group.clone(), config.engine.rank());
    let (leave, (changes, mut asked)) = (leave.shared(), mpsc::channel(1));
    let worker = Arc::new(Worker::new(config.role, changes));
    let mut life = tokio::select! {
        life = start(config, &worker, &ranks, &policy) => life?,
        error = ranks.failed() => return Err(error),
        () = leave.clone() => return Ok(()),
    };
    let loader = Arc::clone(&life.setup.loader);
    tokio::spawn(accept::accept(loader.endpoint.clone(), Arc::clone(&worker), Arc::clone(&loader)));

    let mut listed: Option<(Member, Registration)> = None;
    let (mut operator, mut outcome) = (None::<Change>, Ok(()));
    let ended = loop {
        // A group is listed only once all of it can step, and is ready only once all of it is listed.
        ranks.meet().await?;
        tokio::select! {
            joined = join(&life, &mut listed) => joined?,
            () = leave.clone() => return Ok(()),
        }
        ranks.meet().await?;
        worker.has_joined.store(true, Relaxed);
        worker.set_pause(life.running.is_none().then_some(Pause::Asleep));
        report(Some(*worker.role.borrow()));
        if let Some(Change { done, .. }) = operator.take() {
            drop(done.send(outcome));
        }

        let order = match serve(&mut life, &mut asked, &mut operator, &report, &leave).await {
            Ok(Order::Exit) => break Ok(()),
            Ok(order) => order,
            Err(error) => break Err(error),
        };
        let obeyed = tokio::select! {
            obeyed = obey(&mut life, order, operator.as_mut(), &mut listed) => obeyed,
            error = ranks.failed() => Err(error),
            () = leave.clone(), if !matches!(order, Order::Become(_)) => return Ok(()),
        };
        outcome = match obeyed {
            Ok(_) if operator.as_ref().is_some_and(|it| it.order != order) => Err("another order came first".into()),
            Ok(outcome) => outcome.map_err(|error| error.to_string()),
            Err(error) => break Err(error),
        };
    };

    // If the device has failed, routers must stop sending work now: leaving the directory can take a while.
    worker.load.send_modify(|load| (load.draining, load.failed, load.pause) = (true, ended.is_err(), None));
    if let Some((_, registration)) = listed {
        registration.leave().await;
    }
    ended?;
    let stopped = match &mut life.running {
        Some(running) => running.stop(&life.setup).await,
        None => Ok(()),
    };
    drop((operator, asked));
    drop(timeout(DELIVERY_TIMEOUT, worker.deliveries.closed()).await);
    // A rank whose drain ran out of time may be in a step that the others have left.
    stopped.or_else(|error| ranks.seat().map(drop).ok_or(error))
}

/// Checks every setting that can be checked, and only then loads the weights.
async fn start<'a>(
    config: Config,
    worker: &Arc<Worker>,
    ranks: &'a Ranks,
    policy: &'a dyn Fn(Role, Context) -> Box<dyn Policy>,
) -> Result<Life<'a>, Error> {
    let Config { checkpoint, engine: settings, cache, saver, endpoint, directory, drain_timeout, .. } = config;
    tokio::spawn(baton_mesh::http::serve(config.listener, probes::routes(worker), pending()));
    let started_us = now_us();
    directory::reach(&directory, &endpoint).await.map_err(Error::Directory)?;
    let check = move || {
        let ports = Ports::open(config.transfer, Tuning::default(), endpoint.clone()).map_err(Error::Transfer)?;
        ports.check().map_err(Error::Transfer)?;
        cache.check(baton_engine::token_bytes(&checkpoint, &settings).map_err(Error::Engine)?)?;
        let dummy = settings.load_format == LoadFormat::Dummy;
        let files =
            if dummy { Some(checkpoint.weights(LoadFormat::Dummy)?.digest()?) } else { checkpoint.listing()? };
        let (folder, version) = (Some(Provenance::hash_folder(checkpoint.folder())), config.weight_version);
        let provenance = Provenance { started_us, folder, dummy, version, files, ..Provenance::default() };
        let own = Own { tokenizer: checkpoint.tokenizer_digest(), config: checkpoint.config_digest(), provenance };
        let (uses_peers, runtime) = (config.weights_from_peers, Handle::current());
        let loader =
            Loader { checkpoint, settings, own, uses_peers, endpoint, ports, directory, drain_timeout, runtime };
        Ok::<_, Error>((Arc::new(loader), cache))
    };
    let (loader, cache) = spawn_blocking(check).await.map_err(Error::Crashed)??;
    ranks.meet().await?;
    let fixed = Status { supervisor: config.supervisor, ..Status::of_this_process() };
    Life::begin(Setup { worker: Arc::clone(worker), loader, cache, saver, policy }, ranks, fixed).await
}

/// Lists the worker as it is now, unless it is listed so already. A follower is listed by its leader.
async fn join(life: &Life<'_>, listed: &mut Option<(Member, Registration)>) -> Result<(), Error> {
    if !life.ranks.1.is_leader() {
        return Ok(());
    }
    let (member, Loader { directory, endpoint, .. }) = (life.member(), &*life.setup.loader);
    let has_joined = life.setup.worker.has_joined.load(Relaxed);
    if let Some((_, registration)) = listed.take_if(|(old, _)| *old != member) {
        registration.leave().await;
    }
    while listed.is_none() {
        match directory::register(directory, endpoint, member.clone()).await {
            Ok(registration) => *listed = Some((member.clone(), registration)),
            // A directory that has answered before is only away, and a worker that changes outlasts that.
            Err(error) if has_joined => {
                tracing::warn!("{error}; still trying");
                sleep(REJOIN_PAUSE).await;
            }
            Err(error) => return Err(Error::Directory(error)),
        }
    }
    if life.running.is_some() {
        tracing::info!("{} is ready at {}", member.id, member.peer.address);
    }
    Ok(())
}

/// Serves, or sleeps, until there is an order. Returns it once every rank has drained. If it was given to this rank, it
/// is left in `operator`.
async fn serve(
    life: &mut Life<'_>,
    asked: &mut mpsc::Receiver<Change>,
    operator: &mut Option<Change>,
    report: impl Fn(Option<Role>),
    leave: &Shared<impl Future<Output = ()>>,
) -> Result<Order, Error> {
    let (ranks, worker, drain_timeout) = (life.ranks, Arc::clone(&life.setup.worker), life.setup.loader.drain_timeout);
    let draining = life.running.as_ref().map(|running| running.drain(drain_timeout));
    let needless = if life.running.is_some() { Order::Wake } else { Order::Sleep };
    let order = async {
        loop {
            tokio::select! {
                () = leave.clone() => return Order::Exit,
                Some(change) = asked.recv() => match change.order {
                    order if order == needless => drop(change.done.send(Ok(()))),
                    _ => return operator.insert(change).order,
                },
            }
        }
    };
    let drain = async |order| {
        match order {
            Order::Update => worker.set_pause(Some(Pause::Update)),
            Order::Sleep => worker.set_pause(Some(Pause::Sleep)),
            Order::Wake => {}
            Order::Become(_) | Order::Exit => report(None),
        }
        if let Some(draining) = draining {
            draining.await;
        }
        // A signal that came during another order's drain.
        if leave.clone().now_or_never().is_some() {
            ranks.order_exit();
        }
    };
    tokio::select! {
        order = ranks.serve(order, drain) => order,
        error = life.failed() => Err(error),
    }
}

/// The inner error is the operator's to hear of, and the worker goes on.
async fn obey(
    life: &mut Life<'_>,
    order: Order,
    given: Option<&mut Change>,
    listed: &mut Option<(Member, Registration)>,
) -> Result<Result<(), Error>, Error> {
    match order {
        Order::Become(role) => {
            // No router may send the old role's work to the new one.
            if let Some((_, registration)) = listed.take() {
                registration.leave().await;
            }
            life.setup.worker.role.send_replace(role);
            if let Some(running) = &life.running {
                running.take_up(&life.setup, role).await;
            }
            Ok(Ok(()))
        }
        Order::Update => life.update(given.and_then(|change| change.update.take())).await,
        Order::Sleep => life.sleep().await.map(Ok),
        Order::Wake => life.wake().await,
        Order::Exit => Ok(Ok(())),
    }
}
