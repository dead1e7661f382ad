//! `baton up`: a router and its workers as child processes.
//!
//! Whatever can be known to fail is checked here first, so that it is said once and before any download. Until the
//! mesh is ready, a child's death is an error. After that, a worker that dies is started again.

mod child;

use std::future::pending;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use baton_engine::{Placement, place_workers};
use baton_mesh::Role;
use clap::ArgMatches;
use futures_util::future::{join_all, select_all};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use child::{Child, Launch};

use crate::client::Client;
use crate::signals::Signals;
use crate::{flags, roles};

/// How a child's standard output begins the lines that the supervisor reads.
pub(crate) const HTTP_LINE: &str = "http address: ";
pub(crate) const MESH_LINE: &str = "mesh address: ";
pub(crate) const ERROR_LINE: &str = "error: ";

const READY_POLL: Duration = Duration::from_millis(25);
/// A worker is started again at once, but the delay doubles between these while it keeps dying young.
const RESTART_DELAY_MIN: Duration = Duration::from_millis(250);
const RESTART_DELAY_MAX: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Mesh {
    router: Option<Child>,
    workers: Vec<Child>,
}

pub(crate) async fn run(flags: flags::Up, matches: &ArgMatches) -> Result<()> {
    let signals = Signals::listen(false)?;
    let mut mesh = Mesh::default();
    let result = tokio::select! {
        biased;
        () = signals.leave() => Ok(()),
        result = mesh.serve(flags, Launch::forwarding(matches)?) => result,
    };
    if let (Ok(()), Some(router)) = (&result, &mut mesh.router) {
        // The router finishes its streams, so the workers must outlast it.
        tokio::select! {
            biased;
            () = signals.stop() => {}
            () = router.drain() => {}
        }
    }
    join_all(mesh.router.into_iter().chain(mesh.workers).map(Child::stop)).await;
    result
}

impl Mesh {
    /// Returns only to report a failure.
    async fn serve(&mut self, flags: flags::Up, launch: Launch) -> Result<()> {
        let flags::Up { prefill, decode, model, api, engine, mesh, .. } = flags;
        let (settings, checkpoint) = (engine.settings(&model), roles::open(model).await?);
        let placements = place_workers(&checkpoint, &settings, prefill + decode)?;

        let expected = [("expect-prefill", prefill.to_string()), ("expect-decode", decode.to_string())];
        let router = self.router.insert(launch.with("router", expected).spawn()?);
        let http: SocketAddr = router.reported(HTTP_LINE).await?.parse()?;
        let join = Some(router.reported(MESH_LINE).await?).filter(|_| mesh.etcd.is_empty());
        spawn_blocking(move || checkpoint.weights(settings.load_format).map(drop)).await??;

        let roles = [vec![Role::Decode; decode], vec![Role::Prefill; prefill]].concat();
        for (role, Placement { device, threads, gpu_memory_utilization }) in roles.into_iter().zip(placements) {
            let own = [
                ("device", device.to_string()),
                ("threads", threads.to_string()),
                ("gpu-memory-utilization", gpu_memory_utilization.to_string()),
                // The ports and the public address that were asked for are the router's.
                ("mesh-bind", mesh.mesh_bind.ip().to_string()),
                ("host", Ipv4Addr::LOCALHOST.to_string()),
                ("port", 0.to_string()),
            ];
            let join = join.clone().map(|address| ("join", address));
            self.workers.push(launch.with(&role.to_string(), own.into_iter().chain(join)).spawn()?);
        }

        let url = format!("http://{}", dialable(http));
        let deaths = self.workers.iter_mut().chain([&mut *router]).map(|child| Box::pin(child.died()));
        tokio::select! {
            (death, ..) = select_all(deaths) => return Err(anyhow!(death)),
            ready = until_ready(&url) => ready?,
        }
        drop(io::stdout().write_all(welcome(&url, api.api_key.is_some()).as_bytes()));
        tokio::select! {
            death = router.died() => Err(anyhow!(death)),
            (failure, ..) = select_all(self.workers.iter_mut().map(|worker| Box::pin(keep_alive(worker)))) => failure,
        }
    }
}

async fn keep_alive(worker: &mut Child) -> Result<()> {
    let mut delay = Duration::ZERO;
    loop {
        let started = Instant::now();
        let death = worker.died().await;
        if worker.exited_cleanly() {
            // It was drained on purpose.
            return pending().await;
        }
        if started.elapsed() > RESTART_DELAY_MAX {
            delay = Duration::ZERO;
        }
        tracing::warn!("{death}; starting it again in {:.1} s", delay.as_secs_f32());
        sleep(delay).await;
        *worker = worker.again()?;
        delay = (2 * delay).clamp(RESTART_DELAY_MIN, RESTART_DELAY_MAX);
    }
}

/// It has no deadline, since a large model takes long to load. A worker that cannot load exits.
async fn until_ready(url: &str) -> Result<()> {
    let client = Client::new(url, None);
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
