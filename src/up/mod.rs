//! `baton up`: a router and its workers as child processes.
//!
//! Whatever can be known to fail is checked here first, so that it is said once and before any download. Until the
//! mesh is ready, a child's death is an error. After that, a worker that dies is started again.

mod child;
mod crew;
mod fleet;
mod orders;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use baton_engine::Settings;
use baton_protocol::Role;
use clap::ArgMatches;
use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use child::Child;
pub(crate) use child::Launch;
pub(crate) use crew::{Crew, Seats};
use fleet::{Fleet, Recipe};
use orders::Autoscale;

use crate::client::Client;
use crate::signals::Signals;
use crate::{flags, roles};

/// How a child's standard output begins the lines that the supervisor reads.
pub(crate) const HTTP_LINE: &str = "http address: ";
pub(crate) const MESH_LINE: &str = "mesh address: ";
pub(crate) const GROUP_LINE: &str = "group address: ";
const JOINED_LINE: &str = "joined as: ";
const DRAINING_LINE: &str = "draining";
pub(crate) const ERROR_LINE: &str = "error: ";

const READY_POLL: Duration = Duration::from_millis(25);

/// Says that this worker has begun to serve in a role or, with none, to drain.
pub(crate) fn report(serving: Option<Role>) {
    let line = serving.map_or(DRAINING_LINE.into(), |role| format!("{JOINED_LINE}{role}"));
    drop(writeln!(io::stdout(), "{line}"));
}

pub(crate) async fn run(flags: flags::Up, matches: &ArgMatches) -> Result<()> {
    let signals = Signals::listen(false)?;
    let drain_timeout = flags.mesh.drain_timeout;
    let (mut router, mut fleet) = (None, Fleet::new(drain_timeout));
    let result = tokio::select! {
        biased;
        () = signals.leave() => Ok(()),
        result = serve(flags, Launch::forwarding(matches)?, &mut router, &mut fleet) => result,
    };
    if let (Ok(()), Some(router)) = (&result, &mut router) {
        // The router finishes its streams, so the workers must outlast it.
        tokio::select! {
            biased;
            () = signals.stop() => {}
            () = router.drain(drain_timeout) => {}
        }
    }
    tokio::join!(fleet.stop(), join_all(router.as_mut().map(Child::stop)));
    result
}

/// Returns only to report a failure.
async fn serve(flags: flags::Up, launch: Launch, router: &mut Option<Child>, fleet: &mut Fleet) -> Result<()> {
    let flags::Up { prefill, decode, autoscale, max_workers, model, api, engine, sizes, mut mesh, .. } = flags;
    let of = |role| (role, Settings { expert_parallel_size: sizes.of(role), ..engine.settings_as(role, &model) });
    let mut settings = BTreeMap::from([Role::Prefill, Role::Decode].map(of));
    let checkpoint = roles::open(model).await?;
    // A role with no workers yet may be given some later.
    settings.values().try_for_each(|settings| settings.check(&checkpoint))?;
    let workers = fleet::place(&checkpoint, &settings, &[(Role::Decode, decode), (Role::Prefill, prefill)])?;
    // Workers that are added later get as many threads as the first.
    let threads = workers.first().map(|(_, placements)| placements[0].threads);
    settings.values_mut().for_each(|settings| settings.threads = threads);

    let ranks = |role, workers: usize| (workers * sizes.of(role)).to_string();
    let expected = [("expect-prefill", ranks(Role::Prefill, prefill)), ("expect-decode", ranks(Role::Decode, decode))];
    let router = router.insert(launch.with(expected).spawn("router")?);
    let url = format!("http://{}", dialable(router.reported(HTTP_LINE).await?.parse()?));
    let join = Some(router.reported(MESH_LINE).await?).filter(|_| mesh.etcd.is_empty());
    let load_format = settings[&Role::Decode].load_format;
    let checkpoint = spawn_blocking(move || checkpoint.weights(load_format).map(|_| checkpoint)).await??;

    // The ports and the public address that were asked for are the router's.
    mesh.mesh_bind.set_port(0);
    let endpoint = mesh.bind()?;
    let supervisor = ("supervisor", format!("{}@{}", endpoint.peer().boot.0, endpoint.peer().address));
    let launch = launch.with([supervisor]).with(join.map(|address| ("join", address)));
    let recipe = Recipe { launch, checkpoint, settings, mesh_bind: mesh.mesh_bind };

    let supervise = async {
        fleet.start(&recipe, workers).await?;
        until_ready(&url).await?;
        drop(io::stdout().write_all(welcome(&url, !api.api_key.is_empty()).as_bytes()));
        let router = Client::new(&url, api.api_key.first().cloned());
        let autoscale =
            autoscale.then_some(Autoscale { router, least_prefill: prefill, least_decode: decode, most: max_workers });
        orders::follow(&endpoint, autoscale, fleet, &recipe).await;
        Ok(())
    };
    tokio::select! {
        death = router.died() => Err(anyhow!(death)),
        result = supervise => result,
    }
}

/// The workers have joined by now, so this waits only for the router to reach them.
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
