//! A worker's engine through sleeps and updates.

use std::future::pending;
use std::sync::Arc;

use baton_engine::{Engine, Parked};
use baton_protocol::{Capacity, Limits, Member, Peer, Status, UpdateOrder};
use tokio::task::spawn_blocking;

use crate::Error;
use crate::ranks::Ranks;
use crate::running::{Running, Setup};
use crate::weights::{Loader, Version};

pub(crate) struct Life<'a> {
    pub setup: Setup<'a>,
    pub ranks: &'a Ranks,
    /// The fields of a status that no engine changes.
    fixed: Status,
    followers: Vec<Peer>,
    /// Of the running engine, or else of the last.
    version: Arc<Version>,
    /// `None` while it sleeps.
    pub running: Option<Running>,
    parked: Option<Arc<Parked>>,
}

impl<'a> Life<'a> {
    pub(crate) async fn begin(setup: Setup<'a>, ranks: &'a Ranks, fixed: Status) -> Result<Self, Error> {
        let peers = in_thread(&setup.loader, |loader| loader.exchange(loader.endpoint.peer())).await?;
        let followers = ranks.1.followers().into_iter().map(|rank| peers[rank]).collect();
        let (engine, version) = in_thread(&setup.loader, Loader::load_first).await?;
        let mut life = Self { setup, ranks, fixed, followers, version: Arc::new(version), running: None, parked: None };
        life.start(engine)?;
        Ok(life)
    }

    fn start(&mut self, engine: Engine) -> Result<(), Error> {
        let fixed = Status { weights_from: Some(self.version.from), group: self.ranks.seat(), ..self.fixed.clone() };
        self.setup.worker.weights.send_replace(Some(self.version.fingerprint.model.weights));
        self.running = Some(Running::start(&self.setup, engine, fixed)?);
        // Giving the host's memory back takes a while, and nothing needs to wait for that.
        let parked = self.parked.take();
        spawn_blocking(move || drop(parked));
        Ok(())
    }

    pub(crate) fn member(&self) -> Member {
        let Version { fingerprint, capacity, ref provenance, .. } = *self.version;
        let Capacity { pages, state_slots, max_model_len, max_num_seqs, .. } = capacity;
        let (role, peer) = (*self.setup.worker.role.borrow(), self.setup.loader.endpoint.peer());
        let (id, limits) = (peer.boot.name(role), Limits { max_model_len, max_num_seqs, pages, state_slots });
        Member {
            id,
            role,
            peer,
            fingerprint,
            limits,
            provenance: provenance.clone(),
            followers: self.followers.clone(),
        }
    }

    /// Resolves only if the device fails or hangs.
    pub(crate) async fn failed(&mut self) -> Error {
        match &mut self.running {
            Some(running) => running.failed().await,
            None => pending().await,
        }
    }

    /// Stops the engine on every rank, and gives its weights. No rank's loop can then take an exchange for a step.
    async fn free(&mut self) -> Result<Option<baton_engine::Resident>, Error> {
        let Some(running) = self.running.take() else { return Ok(None) };
        let resident = running.free(&self.setup).await?;
        self.ranks.meet().await.map(|()| Some(resident))
    }

    pub(crate) async fn sleep(&mut self) -> Result<(), Error> {
        if let Some(resident) = self.free().await? {
            self.parked = in_thread(&self.setup.loader, move |_| Loader::park(resident)).await?.map(Arc::new);
            tracing::info!("asleep");
        }
        Ok(())
    }

    /// The inner error leaves it asleep.
    pub(crate) async fn wake(&mut self) -> Result<Result<(), Error>, Error> {
        if self.running.is_some() {
            return Ok(Ok(()));
        }
        let (version, parked) = (self.version.clone(), self.parked.clone());
        let loaded = in_thread(&self.setup.loader, move |loader| loader.load_again(&version, parked.as_deref())).await;
        self.start_if_loaded(loaded)
    }

    /// One rank at least has the order. The inner error leaves the worker as it was.
    pub(crate) async fn update(&mut self, order: Option<UpdateOrder>) -> Result<Result<(), Error>, Error> {
        let resident = self.free().await?;
        let was_awake = resident.is_some();
        let order = in_thread(&self.setup.loader, move |loader| loader.share(order)).await?;
        let keeps_old = order.is_first;
        if let Some(resident) = resident {
            let park = move |_: &Loader| match keeps_old || resident.bytes_to_park() == 0 {
                true => Loader::park(resident),
                false => Ok(None),
            };
            self.parked = in_thread(&self.setup.loader, park).await?.map(Arc::new);
        }
        let old = self.version.clone();
        let loaded = in_thread(&self.setup.loader, move |loader| loader.load_update(&old, order)).await;
        let outcome = self.start_if_loaded(loaded)?;
        if let Err(error) = &outcome {
            tracing::warn!("the update failed, so this worker keeps its weights: {error}");
            if was_awake {
                self.wake().await??;
            }
        }
        Ok(outcome)
    }

    fn start_if_loaded(&mut self, loaded: Result<(Engine, Version), Error>) -> Result<Result<(), Error>, Error> {
        match loaded {
            Ok((engine, version)) => {
                self.version = Arc::new(version);
                self.start(engine).map(Ok)
            }
            // A rank that cannot load fails its whole group, for good.
            Err(error) if self.ranks.has_failed() => Err(error),
            Err(error) => Ok(Err(error)),
        }
    }
}

async fn in_thread<T: Send + 'static>(
    loader: &Arc<Loader>,
    work: impl FnOnce(&Loader) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let loader = Arc::clone(loader);
    spawn_blocking(move || work(&loader)).await.map_err(Error::Crashed)?
}
