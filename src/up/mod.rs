//! `baton up`: a router and its workers as child processes.
//!
//! Whatever can be known to fail is checked here first, so that it is said once and before any download. Until the
//! mesh is ready, a child's death is an error. After that, a child that dies or freezes is started again.

mod backoff;
mod child;
mod group;
mod scaling;
mod supervisor;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use baton_engine::{DeviceChoice, Settings};
use baton_protocol::Role;
use clap::ArgMatches;
use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use backoff::Backoff;
use child::Child;
pub(crate) use child::Launch;
pub(crate) use group::{LocalRanks, WorkerGroup};
use scaling::Autoscale;
use supervisor::{Supervisor, WorkerSpec};

use crate::client::{ApiKey, Client, Verify};
use crate::signals::Signals;
use crate::{flags, roles};

/// How a child's standard output begins the lines that the supervisor reads.
pub(crate) const HTTP_LINE: &str = "http address: ";
pub(crate) const MESH_LINE: &str = "mesh address: ";
pub(crate) const GROUP_LINE: &str = "group address: ";
const JOINED_LINE: &str = "joined as: ";
const DRAINING_LINE: &str = "draining";
pub(crate) const ERROR_LINE: &str = "error: ";
const REPORT_LINES: [&str; 5] = [HTTP_LINE, MESH_LINE, GROUP_LINE, JOINED_LINE, DRAINING_LINE];
const HEARTBEAT_LINE: &str = "alive";

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const READY_POLL: Duration = Duration::from_millis(25);

/// Says that this worker has begun to serve in a role or, with none, to drain.
pub(crate) fn report(serving: Option<Role>) {
    let line = serving.map_or(DRAINING_LINE.into(), |role| format!("{JOINED_LINE}{role}"));
    drop(writeln!(io::stdout(), "{line}"));
}

/// Tells the supervisor that this process and its runtime still run.
pub(crate) async fn send_heartbeats() {
    while let Ok(Ok(())) = spawn_blocking(|| writeln!(io::stdout(), "{HEARTBEAT_LINE}")).await {
        sleep(HEARTBEAT_INTERVAL).await;
    }
}

pub(crate) async fn run(mut flags: flags::Up, matches: &ArgMatches) -> Result<()> {
    let mut launch = Launch::forwarding(matches, flags.mesh.peer_timeout)?;
    if let Some(model) = flags.model_operand.take() {
        launch = launch.with([("model", model.clone())]);
        flags.model.model = model;
    }
    let signals = Signals::listen(false)?;
    let drain_timeout = flags.mesh.drain_timeout;
    let (mut router, mut supervisor) = (None, Supervisor::new(drain_timeout));
    let result = tokio::select! {
        biased;
        () = signals.leave() => Ok(()),
        result = serve(flags, launch, &mut router, &mut supervisor) => result,
    };
    if let (Ok(()), Some(router)) = (&result, &mut router) {
        // The router finishes its streams, so the workers must outlast it.
        tokio::select! {
            biased;
            () = signals.stop() => {}
            () = router.drain(drain_timeout) => {}
        }
    }
    tokio::join!(supervisor.stop(), join_all(router.as_mut().map(Child::stop)));
    result
}

/// Returns only to report a failure.
async fn serve(
    flags: flags::Up,
    launch: Launch,
    router: &mut Option<Child>,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let flags::Up { prefill, decode, encode, autoscale, max_workers, model, api, engine, sizes, mut mesh, .. } = flags;
    let of = |role| (role, sizes.apply(role, engine.settings_as(role, &model)));
    let mut settings = BTreeMap::from(Role::ALL.map(of));
    api.keys()?;
    let scheme = if api.tls()?.is_some() { "https" } else { "http" };
    let checkpoint = roles::open(model).await?;
    // A role with no workers yet may be given some later.
    [Role::Prefill, Role::Decode].iter().try_for_each(|role| settings[role].check(&checkpoint))?;
    let Settings { load_format, device, .. } = settings[&Role::Decode];
    let prefill = prefill.map_or_else(|| default_prefill_workers(device), Ok)?;
    let counts = [(Role::Decode, decode), (Role::Prefill, prefill), (Role::Encode, encode)];
    let (workers, is_opened) = thread::scope(|scope| {
        // A first start waits for the files' hashes, and a worker takes most of a second to reach a GPU. So they are
        // begun here, and the workers read them from the records. With etcd, a peer may make them needless.
        let is_early = device != DeviceChoice::Cpu && mesh.etcd.is_empty() && checkpoint.has_weights_on_disk();
        let open = || {
            let Ok(weights) = checkpoint.open_weights(load_format) else { return false };
            if weights.can_record_hashes() {
                weights.hash_ahead();
            }
            true
        };
        let opening = is_early.then(|| scope.spawn(open));
        let workers = supervisor::place(&checkpoint, &settings, &counts);
        (workers, opening.is_some_and(|opening| matches!(opening.join(), Ok(true))))
    });
    let workers = workers?;
    // Workers that are added later get as many threads as the first.
    let threads = workers.first().map(|(_, placements)| placements[0].threads);
    settings.values_mut().for_each(|settings| settings.threads = threads);

    let replicas = |role, workers: usize| (workers * settings[&role].parallelism.replicas()).to_string();
    let expected =
        [("expect-prefill", replicas(Role::Prefill, prefill)), ("expect-decode", replicas(Role::Decode, decode))];
    let router = router.insert(launch.with(expected).spawn("router")?);
    let http_address: SocketAddr = router.reported(HTTP_LINE).await?.parse()?;
    let mesh_address: SocketAddr = router.reported(MESH_LINE).await?.parse()?;
    let url = format!("{scheme}://{}", dialable(http_address));
    let join = mesh.etcd.is_empty().then(|| mesh_address.to_string());
    // Clients and workers find a new router where the old one was.
    let mesh_bind = SocketAddr::new(mesh.mesh_bind.ip(), mesh_address.port());
    let relaunch = launch.with([("port", http_address.port().to_string()), ("mesh-bind", mesh_bind.to_string())]);
    // In a mesh of its own no peer can have the weights, so they are downloaded here, with one progress bar.
    let checkpoint = match join {
        Some(_) if !is_opened => {
            spawn_blocking(move || checkpoint.open_weights(load_format).map(|_| checkpoint)).await??
        }
        _ => checkpoint,
    };

    // The ports and the public address that were asked for are the router's.
    mesh.mesh_bind.set_port(0);
    let endpoint = mesh.bind()?;
    let address = ("supervisor", format!("{}@{}", endpoint.peer().boot.0, endpoint.peer().address));
    let launch = launch.with([address]).with(join.map(|address| ("join", address)));
    let spec = WorkerSpec { launch, checkpoint, settings, mesh_bind: mesh.mesh_bind };

    // It is our own child at that address, whatever name its certificate has.
    let key = ApiKey { key: api.api_key.first().cloned(), file: api.api_key_file.clone() };
    let (has_key, client) = (key.is_set(), Client::with(&url, key, Verify::Nothing)?);
    let start = async {
        supervisor.start(&spec, workers).await?;
        until_ready(&client).await
    };
    tokio::select! {
        death = router.died() => return Err(anyhow!(death)),
        started = start => started?,
    }
    drop(io::stdout().write_all(welcome(&url, has_key).as_bytes()));
    let autoscale = autoscale.then_some(Autoscale {
        router: client,
        least_prefill: prefill,
        least_decode: decode,
        least_encode: encode,
        most: max_workers,
    });
    tokio::select! {
        result = keep_router(router, &relaunch) => result,
        () = scaling::follow(&endpoint, autoscale, supervisor, &spec) => Ok(()),
    }
}

/// Two workers on one card hold the weights twice and take turns, which is slower and gives no steadier a stream.
fn default_prefill_workers(device: DeviceChoice) -> Result<usize> {
    if device.cards()? != 1 {
        return Ok(1);
    }
    tracing::info!("with one GPU, decode workers compute prompts too, which is faster; --prefill 1 splits the roles");
    Ok(0)
}

/// Starts the router again whenever it ends. The workers keep their weights and caches, and join the new one.
async fn keep_router(router: &mut Child, launch: &Launch) -> Result<()> {
    let mut backoff = Backoff::new();
    loop {
        backoff.wait_after(&router.died().await).await;
        *router = launch.spawn("router")?;
    }
}

/// The workers have joined by now, so this waits only for the router to reach them.
async fn until_ready(client: &Client) -> Result<()> {
    loop {
        let client = client.clone();
        if spawn_blocking(move || client.get("/ready").is_ok()).await.context("cannot ask the router")? {
            return Ok(());
        }
        sleep(READY_POLL).await;
    }
}

fn dialable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

fn welcome(url: &str, has_key: bool) -> String {
    let key = if has_key { r#" -H "Authorization: Bearer $BATON_API_KEY""# } else { "" };
    let body = r#"{"messages": [{"role": "user", "content": "What is the capital of France?"}], "stream": true}"#;
    format!(
        "\nBaton is serving at {url}. Try:\n\n  \
         curl -N {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'\n\n\
         `baton chat` talks to it, `baton status` shows its workers, and Ctrl-C stops it.\n\n"
    )
}
