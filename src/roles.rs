//! `baton router`, and the commands of the workers' roles.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use baton_decode::Decode;
use baton_engine::Settings;
use baton_group::Group;
use baton_mesh::directory::{Embedded, Location};
use baton_mesh::{Endpoint, http};
use baton_models::Pretrained;
use baton_prefill::Prefill;
use baton_protocol::{Request, Role};
use baton_router::{Config, Router, members_by_model};
use baton_worker::{CacheConfig, Encode, Policy, Saver};
use futures_util::future::try_join_all;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::flags::{self, MeshFlags, ModelFlags};
use crate::signals::Signals;
use crate::up::{HTTP_LINE, MESH_LINE, report, send_heartbeats};

/// How long a worker that is stopped goes on storing pages. A supervisor waits a second longer.
const STOP_SAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn router(flags: flags::Router, supervised: bool) -> Result<()> {
    let flags::Router { models, api, mesh, expect_prefill, expect_decode, .. } = flags;
    let models = models.each()?;
    let (names, tls) = (api.names(&models)?, api.tls()?);
    with_endpoint(&mesh, supervised, async |endpoint, signals| {
        let listener = http::listen(&api.host, api.port).await?;
        let edge = api.edge(listener.local_addr()?.ip().is_loopback())?;
        let (members, embedded) = match (mesh.cluster(), Embedded::default()) {
            (Some(etcd), _) => (etcd.watch().await?, None),
            (None, embedded) => (embedded.members(), Some(embedded)),
        };
        let checkpoints = try_join_all(models.into_iter().map(open)).await?;
        let mut routers = Vec::new();
        for ((checkpoint, members), names) in
            checkpoints.iter().zip(members_by_model(members, &checkpoints)?).zip(names)
        {
            let config = api.config(edge.clone(), names);
            let config = Config { expected_prefill: expect_prefill, expected_decode: expect_decode, ..config };
            routers.push(Router::new(config, checkpoint, endpoint.clone(), members)?);
        }
        tokio::spawn(admit_workers(endpoint.clone(), embedded));
        writeln!(io::stdout(), "{HTTP_LINE}{}\n{MESH_LINE}{}", listener.local_addr()?, endpoint.peer().address)?;

        let out_of_time = async {
            signals.leave().await;
            sleep(mesh.drain_timeout).await;
        };
        tokio::select! {
            () = http::serve_with(listener, tls, Router::app_for(&routers), signals.leave()) => {}
            () = out_of_time => tracing::warn!("responses were still open after --drain-timeout"),
        }
        Ok(())
    })
    .await
}

/// Lists the workers that come with `--join`, if this router holds the directory.
async fn admit_workers(endpoint: Endpoint, embedded: Option<Embedded>) {
    while let Some((request, stream)) = endpoint.accept().await {
        match (request, embedded.clone()) {
            (Request::Join(member), Some(directory)) => {
                drop(tokio::spawn(async move { directory.serve(member, stream).await }))
            }
            (Request::List, Some(directory)) => drop(tokio::spawn(async move { directory.list(stream).await })),
            _ => {}
        }
    }
}

pub(crate) async fn worker(role: Role, flags: flags::Worker, group: Option<Group>, supervised: bool) -> Result<()> {
    let parallel = flags.ranks.group.parallel;
    let flags::Worker { join, supervisor, host, port, model, engine, cache, mesh, transfer, weight_version, .. } =
        flags;
    let directory = join.map(Location::Router).or(mesh.cluster().map(Location::Etcd));
    let directory = directory.context("a worker needs --etcd URL, or --join with a router's mesh address")?;
    let saver = Saver::default();
    with_endpoint(&mesh, supervised, async |endpoint, signals| {
        let listener = http::listen(&host, port).await?;
        writeln!(io::stdout(), "{HTTP_LINE}{}", listener.local_addr()?)?;
        let settings = Settings { group, ..parallel.apply(engine.settings_as(role, &model)) };
        let has_pages = role != Role::Encode && settings.rank().is_leader();
        let config = baton_worker::Config {
            role,
            engine: settings,
            checkpoint: open(model).await?,
            cache: if has_pages {
                cache.config()?
            } else {
                CacheConfig { host_tokens: 0, store: None, ..cache.config()? }
            },
            saver: saver.clone(),
            endpoint: endpoint.clone(),
            transfer: transfer.config(),
            directory,
            supervisor,
            listener,
            weight_version,
            weights_from_peers: engine.weights_from == "auto",
            drain_timeout: mesh.drain_timeout,
        };
        let policy = |role, context| -> Box<dyn Policy> {
            match role {
                Role::Prefill => Box::new(Prefill::new(context)),
                Role::Encode => Box::new(Encode::default()),
                Role::Decode => Box::new(Decode::new(context, cache.local_prefill_tokens)),
            }
        };
        Ok(baton_worker::run(config, policy, report, signals.leave()).await?)
    })
    .await?;
    saver.finish(STOP_SAVE_TIMEOUT).await;
    Ok(())
}

/// Runs a role until it ends or is stopped. Either way its peers are told at once, and need not wait for a timeout.
async fn with_endpoint(
    mesh: &MeshFlags,
    supervised: bool,
    role: impl AsyncFnOnce(&Endpoint, &Signals) -> Result<()>,
) -> Result<()> {
    let (signals, endpoint) = (Signals::listen(supervised)?, mesh.bind()?);
    if supervised {
        tokio::spawn(send_heartbeats());
    }
    let result = tokio::select! {
        biased;
        () = signals.stop() => Ok(()),
        result = role(&endpoint, &signals) => result,
    };
    match result {
        Ok(()) => endpoint.close().await,
        Err(_) => endpoint.close_as_failed().await,
    }
    result
}

pub(crate) async fn open(model: ModelFlags) -> Result<Pretrained> {
    spawn_blocking(move || model.open()).await?
}
