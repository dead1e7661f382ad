//! `baton prefill` and `baton decode` with several ranks: this node's ranks as child processes.
//!
//! One port speaks for them all. When the group fails this exits, and whatever runs it starts every node again.

use std::future::pending;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use axum::http::{StatusCode, header};
use axum::routing::get;
use baton_engine::place_workers;
use baton_group::Group;
use baton_mesh::http;
use baton_protocol::Role;
use baton_telemetry::merge_scrapes;
use clap::ArgMatches;
use futures_util::future::join_all;
use tokio::task::spawn_blocking;

use crate::client::Client;
use crate::signals::Signals;
use crate::up::{GROUP_LINE, HTTP_LINE, Launch, LocalRanks, WorkerGroup, report};
use crate::{flags, roles};

/// Runs a worker, one of its ranks, or all that this node has.
pub(crate) async fn run(role: Role, flags: flags::Worker, matches: &ArgMatches, supervised: bool) -> Result<()> {
    if let Some(ranks) = flags.ranks.to_start(&flags.mesh)? {
        let launch = Launch::forwarding(matches, flags.mesh.peer_timeout)?;
        return node(role, flags, ranks, launch).await;
    }
    let Some(group) = flags.ranks.join(role, &flags.mesh)? else {
        return roles::worker(role, flags, None, supervised).await;
    };
    let result = rank(role, flags, &group, supervised).await;
    if let Err(error) = &result {
        group.fail(format_args!("{error:#}"));
    }
    group.close().await;
    result
}

async fn rank(role: Role, flags: flags::Worker, group: &Group, supervised: bool) -> Result<()> {
    writeln!(io::stdout(), "{GROUP_LINE}{}", group.address())?;
    roles::worker(role, flags, Some(group.clone()), supervised).await
}

async fn node(role: Role, flags: flags::Worker, ranks: Range<usize>, launch: Launch) -> Result<()> {
    let flags::Worker { host, port, model, engine, mesh, ranks: rank_flags, .. } = flags;
    let (signals, listener) = (Signals::listen(false)?, http::listen(&host, port).await?);
    writeln!(io::stdout(), "{HTTP_LINE}{}", listener.local_addr()?)?;
    let probed = Probed::default();
    tokio::spawn(http::serve(listener, routes(&probed), pending()));

    let settings = rank_flags.group.parallel.apply(engine.settings_as(role, &model));
    let placements = tokio::select! {
        checkpoint = roles::open(model) => place_workers(&checkpoint?, &settings, ranks.len())?,
        () = signals.leave() => return Ok(()),
    };
    let local = LocalRanks { sizes: settings.parallelism, first: ranks.start, mesh_bind: mesh.mesh_bind, placements };
    let mut group = WorkerGroup::new(&launch, &local);
    let serve = async {
        let addresses = group.start(role).await?;
        let clients = addresses.iter().map(|address| Client::new(address)).collect::<Result<Vec<_>>>()?;
        probed.get_or_init(|| ranks.zip(clients).collect());
        loop {
            report(group.next_report().await?);
        }
    };
    let death: Option<Result<()>> = tokio::select! {
        biased;
        () = signals.leave() => None,
        death = serve => Some(death),
    };
    if death.is_none() {
        tokio::select! {
            biased;
            () = signals.stop() => {}
            () = group.drain(mesh.drain_timeout) => {}
        }
    }
    match (group.stop().await, death) {
        (false, Some(Err(death))) => bail!(death),
        _ => Ok(()),
    }
}

/// Each rank and its HTTP port, once all have started.
type Probed = Arc<OnceLock<Vec<(usize, Client)>>>;

fn routes(probed: &Probed) -> axum::Router {
    let probe = |path: &'static str, while_starting: bool| {
        let probed = Arc::clone(probed);
        get(async move || {
            let all_pass = ask(&probed, path).await.iter().all(|(_, answer)| answer.is_some());
            let passes = all_pass && (while_starting || probed.get().is_some());
            if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
        })
    };
    let scraped = Arc::clone(probed);
    let metrics = get(async move || {
        let content_type = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
        let scrapes = ask(&scraped, "/metrics").await.into_iter();
        let scrapes: Vec<_> = scrapes.map(|(rank, text)| (rank.to_string(), text.unwrap_or_default())).collect();
        (content_type, merge_scrapes("rank", &scrapes))
    });
    axum::Router::new()
        .route("/metrics", metrics)
        .route("/health", probe("/health", true))
        .route("/ready", probe("/ready", false))
}

/// What each rank answers, if it is a success.
async fn ask(probed: &Probed, path: &'static str) -> Vec<(usize, Option<String>)> {
    let ask = async |(rank, client): (usize, Client)| {
        (rank, spawn_blocking(move || client.get(path).ok()).await.ok().flatten())
    };
    join_all(probed.get().cloned().unwrap_or_default().into_iter().map(ask)).await
}
