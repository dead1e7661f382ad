//! `baton update`, `baton sleep` and `baton wake`. The orders go straight to the workers, and a rank passes each on to
//! its group. A command that is interrupted can be run again.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_mesh::{Endpoint, LinkError, Stream};
use baton_pages::Digest;
use baton_protocol::{ModelSource, Pause, Peer, Request, Role, UpdateOrder, WeightUpdate, update_turn};
use baton_router::{MeshStatus, WorkerState, WorkerStatus};
use clap::Args;
use futures_util::future::{join_all, try_join_all};
use serde::de::DeserializeOwned;
use tokio::task::block_in_place;
use tokio::time::{sleep as pause, timeout};

use super::{Client, ClientFlags, SecretFlags, printable};
use crate::flags;

/// Workers that may die under their orders before an update gives up. The new weights may be what kills them.
const DEATHS_MAX: usize = 3;
/// A dead worker leaves the directory within this time.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(crate) struct OrderFlags {
    /// Of a router's several models, the one that is meant
    #[arg(long, value_name = "NAME")]
    only_model: Option<String>,
    /// How long to wait for all workers
    #[arg(long, default_value = "120m", value_name = "TIME", value_parser = flags::duration(0.0))]
    timeout: Duration,
    #[command(flatten)]
    client: ClientFlags,
    #[command(flatten)]
    secret: SecretFlags,
}

#[derive(Args)]
pub(crate) struct UpdateFlags {
    /// The new weights: a Hugging Face model id, a folder as the workers see it, or s3://BUCKET/PREFIX
    #[arg(long, alias = "model-path", value_name = "ID_OR_FOLDER")]
    model: String,
    /// A branch, tag or commit of a hub model
    #[arg(long)]
    revision: Option<String>,
    #[command(flatten)]
    order: OrderFlags,
}

pub(crate) async fn update(UpdateFlags { model, revision, order }: UpdateFlags) -> Result<()> {
    // A router's pod has the first weights' revision in its environment.
    let options = [("model", Some(model.clone())), ("revision", revision.clone().or(Some("main".into())))];
    // Workers have working folders of their own.
    let model = std::fs::canonicalize(&model).map_or(model, |folder| folder.display().to_string());
    order.run("update", &options, async |mesh| mesh.update(ModelSource { model, revision }).await).await
}

pub(crate) async fn sleep(order: OrderFlags) -> Result<()> {
    order.run("sleep", &[], Mesh::sleep).await
}

pub(crate) async fn wake(order: OrderFlags) -> Result<()> {
    order.run("wake", &[], Mesh::wake).await
}

impl OrderFlags {
    async fn run(
        self,
        command: &str,
        options: &[(&str, Option<String>)],
        work: impl AsyncFnOnce(&Mesh) -> Result<String>,
    ) -> Result<()> {
        let Self { only_model, timeout: limit, client, secret } = self;
        if let Some(release) = client.release.release() {
            let common = [("only-model", only_model), ("timeout", Some(format!("{}s", limit.as_secs_f64())))];
            let given = options.iter().chain(&common).filter_map(|(flag, value)| Some((flag, value.as_ref()?)));
            return release.order_within(command, given.map(|(flag, value)| format!("--{flag}={value}")), limit);
        }
        let client = client.client()?;
        let any = workers(&client, only_model.as_deref())?.pop().context("the mesh has no workers")?;
        let mesh = Mesh { endpoint: secret.dial(peer(&any))?, client, only_model };
        let report = timeout(limit, work(&mesh)).await;
        mesh.endpoint.close().await;
        let report =
            report.map_err(|_| anyhow!("it is not done after --timeout; run the command again to go on"))??;
        Ok(writeln!(io::stdout(), "{report}")?)
    }
}

struct Mesh {
    client: Client,
    endpoint: Endpoint,
    only_model: Option<String>,
}

impl Mesh {
    fn workers(&self) -> Result<Vec<WorkerStatus>> {
        workers(&self.client, self.only_model.as_deref())
    }

    /// Returns the stream too, since some orders hold while it is open.
    async fn ask<T: DeserializeOwned>(&self, worker: &WorkerStatus, request: &Request) -> Result<(T, Stream)> {
        let asking = async {
            let mut stream = self.endpoint.open(peer(worker), request).await?;
            Ok::<_, LinkError>((stream.receiver.recv::<Result<T, String>>().await?, stream))
        };
        let (answer, stream) = asking.await.with_context(|| format!("{} did not answer", worker.id))?;
        Ok((answer.map_err(|why| anyhow!("{}: {}", worker.id, printable(&why)))?, stream))
    }

    /// Returns once the workers have no request left. They get no new one while the streams are kept.
    async fn retire(&self, workers: impl Iterator<Item = &WorkerStatus>, why: Pause) -> Result<Vec<((), Stream)>> {
        let request = Request::Retire(why);
        try_join_all(workers.map(|worker| self.ask(worker, &request))).await
    }

    async fn order_all(&self, request: &Request, seen: fn(WorkerState) -> bool) -> Result<usize> {
        let workers = self.workers()?;
        let firsts = workers.iter().filter(|worker| worker.is_first() && !is_leaving(worker));
        let answers = join_all(firsts.map(|worker| self.ask::<()>(worker, request))).await;
        let failures =
            Vec::from_iter(answers.iter().filter_map(|answer| Some(format!("{:#}", answer.as_ref().err()?))));
        ensure!(failures.is_empty(), "{} of {} workers failed: {}", failures.len(), answers.len(), failures.join("; "));
        let was_ordered = |worker: &&WorkerStatus| workers.iter().any(|it| it.boot == worker.boot && !is_leaving(it));
        block_in_place(|| self.client.until(|now| now.iter().filter(was_ordered).all(|worker| seen(worker.state))))?;
        Ok(answers.len())
    }

    async fn sleep(&self) -> Result<String> {
        // Prefill workers go on meanwhile, since a running request may need its prompt again.
        let workers = self.workers()?;
        let decoders = workers.iter().filter(|worker| worker.role == Role::Decode && !is_leaving(worker));
        let _retired = self.retire(decoders, Pause::Sleep).await.context("the mesh stays awake")?;
        let count = self.order_all(&Request::Sleep, |state| state == WorkerState::Asleep).await?;
        Ok(format!("Workers asleep: {count}. Requests get a 503 until `baton wake`."))
    }

    async fn wake(&self) -> Result<String> {
        let is_awake = |state| !matches!(state, WorkerState::Asleep | WorkerState::Draining);
        Ok(format!("Workers awake: {}.", self.order_all(&Request::Wake, is_awake).await?))
    }

    async fn update(&self, source: ModelSource) -> Result<String> {
        let update = self.check(source).await.context("the mesh keeps its weights")?;
        let (mut deaths, mut stuck_since) = (Vec::new(), None);
        loop {
            let workers = self.workers()?;
            let old = Vec::from_iter(workers.iter().filter(|it| weights(it) != update.weights && can_change(it)));
            let reachable = old.iter().filter(|it| it.state != WorkerState::Unreachable && !deaths.contains(&it.boot));
            let Some(next) = reachable.copied().filter(|it| it.is_first()).min_by_key(|it| turn(it, &old, &workers))
            else {
                let Some(left) = old.first() else {
                    let count = workers.iter().filter(|it| it.is_first() && weights(it) == update.weights).count();
                    return Ok(format!("Workers with the weights {}: {count}.", update.weights));
                };
                let waited = stuck_since.get_or_insert_with(Instant::now).elapsed();
                ensure!(waited < UNREACHABLE_TIMEOUT, "{} cannot be reached, and still has the old weights", left.id);
                pause(POLL).await;
                continue;
            };
            stuck_since = None;
            // A worker that was started with these weights has not tried them, and an encode worker cannot.
            let has_tried = |it: &WorkerStatus| it.updated && it.role != Role::Encode && weights(it) == update.weights;
            let is_first = next.role != Role::Encode && !workers.iter().any(has_tried);
            match self.update_one(next, &workers, UpdateOrder { update: update.clone(), is_first }).await {
                Ok(()) => tracing::info!("{} has the new weights", next.id),
                Err(error) if error.is::<LinkError>() && !is_first && deaths.len() < DEATHS_MAX => {
                    tracing::warn!("{error:#}; going on with the others");
                    deaths.push(next.boot);
                }
                Err(error) if is_first => return Err(error.context("the mesh keeps its weights")),
                Err(error) => bail!("some workers have the old weights, so run the command again: {error:#}"),
            }
        }
    }

    /// Has the worker that goes first read the checkpoint, while it still serves.
    async fn check(&self, source: ModelSource) -> Result<WeightUpdate> {
        let workers = self.workers()?;
        let served = Vec::from_iter(workers.iter().filter(|it| it.state != WorkerState::Mismatched && can_change(it)));
        let is_one_model = served.iter().all(|worker| worker.model == served[0].model);
        ensure!(is_one_model, "the router serves several models, so name one with --only-model");
        let reachable = served.iter().filter(|worker| worker.state != WorkerState::Unreachable);
        let first = reachable.min_by_key(|it| turn(it, &served, &workers)).context("no worker can be updated")?;
        let request = Request::CheckWeights(source);
        let ranks = workers.iter().filter(|worker| worker.is_with(first));
        let mut checked = try_join_all(ranks.map(|rank| self.ask::<WeightUpdate>(rank, &request))).await?;
        let (mut update, _) = checked.swap_remove(0);
        let is_alike = checked.iter().all(|(other, _)| other.weights == update.weights);
        ensure!(is_alike, "the ranks of {} find different weights under that name", first.id);
        update.replaces = served.iter().map(|worker| weights(worker)).collect();
        update.replaces.sort_unstable();
        update.replaces.dedup();
        Ok(update)
    }

    async fn update_one(&self, next: &WorkerStatus, workers: &[WorkerStatus], order: UpdateOrder) -> Result<()> {
        // A drain moves streams to another worker with their weights. The last such worker has to finish them itself.
        let takes_over = |other: &WorkerStatus| {
            other.role == Role::Decode
                && other.state.takes_work()
                && weights(other) == weights(next)
                && !other.is_with(next)
        };
        let is_last = next.role == Role::Decode && !workers.iter().any(takes_over);
        let _retired = self.retire(workers.iter().filter(|rank| is_last && rank.is_with(next)), Pause::Update).await?;
        let old = weights(next);
        self.ask::<()>(next, &Request::Update(order)).await?;
        // The next worker must not stop before the router sends work to this one.
        let is_behind =
            |it: &WorkerStatus| it.is_with(next) && (weights(it) == old || it.state == WorkerState::Updating);
        block_in_place(|| self.client.until(|workers| !workers.iter().any(is_behind)))
    }
}

fn workers(client: &Client, model: Option<&str>) -> Result<Vec<WorkerStatus>> {
    let MeshStatus { mut workers, .. } = block_in_place(|| client.status())?;
    if let Some(model) = model {
        workers.retain(|worker| worker.model.as_deref() == Some(model));
        ensure!(!workers.is_empty(), "no worker serves a model called {model:?}");
    }
    Ok(workers)
}

fn turn(worker: &WorkerStatus, old: &[&WorkerStatus], all: &[WorkerStatus]) -> impl Ord + use<> {
    let is_alike = |other: &WorkerStatus| other.role == worker.role && other.is_first();
    let (left, total) = (old.iter().filter(|it| is_alike(it)).count(), all.iter().filter(|it| is_alike(it)).count());
    update_turn(worker.role, left, total)
}

fn can_change(worker: &WorkerStatus) -> bool {
    let has_another_model = worker.mismatch.iter().any(|it| it.with == "router" && it.fields != ["weights"]);
    !has_another_model && !is_leaving(worker)
}

fn is_leaving(worker: &WorkerStatus) -> bool {
    worker.status.load.draining && worker.status.load.pause.is_none()
}

fn weights(worker: &WorkerStatus) -> Digest {
    worker.fingerprint.model.weights
}

fn peer(worker: &WorkerStatus) -> Peer {
    Peer { boot: worker.boot, address: worker.address }
}
