//! Brings an engine up with the right weights, from the quickest place that has them: the host's memory after a sleep,
//! peers, or a checkpoint's files. Every call blocks.

mod choose;
mod peers;

use std::thread;
use std::time::{Duration, Instant};

use baton_checkpoint::{LoadFormat, Source, Spec, Weights};
use baton_engine::{Bytes, Engine, Parked, Resident, Settings, WeightSink, check_weights, planned_pages};
use baton_mesh::Endpoint;
use baton_mesh::directory::{self, Location};
use baton_models::Pretrained;
use baton_pages::{Digest, Fingerprint, ModelId};
use baton_protocol::{Capacity, Listing, ModelSource, Provenance, UpdateOrder, WeightUpdate, WeightsFrom, now_us};
use baton_transfer::Ports;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;

pub(crate) use self::choose::Own;
pub(crate) use self::peers::Lender;
use crate::Error;

/// How long a GPU may take to have as much free as before. Peers that had mapped our pool must let go of it.
const ROOM_TIMEOUT: Duration = Duration::from_secs(5);
const ROOM_POLL: Duration = Duration::from_millis(20);
/// Weights that sleep in the host's memory leave one part in this many of what is free.
const HOST_RESERVE_PARTS: usize = 8;

pub(crate) struct Loader {
    /// Its config and tokenizer hold for all weights that follow.
    pub checkpoint: Pretrained,
    pub settings: Settings,
    pub own: Own,
    pub uses_peers: bool,
    pub endpoint: Endpoint,
    pub ports: Ports,
    pub directory: Location,
    pub drain_timeout: Duration,
    pub runtime: Handle,
}

/// The weights that an engine was loaded with, and what it could hold.
pub(crate) struct Version {
    pub fingerprint: Fingerprint,
    pub capacity: Capacity,
    pub provenance: Provenance,
    pub from: WeightsFrom,
}

#[derive(Clone, Copy, Default)]
struct Wanted<'a> {
    /// `None` takes whatever our own files hold.
    weights: Option<Digest>,
    /// Their files are this update's, and not our own.
    update: Option<&'a WeightUpdate>,
    parked: Option<&'a Parked>,
}

impl Loader {
    /// The weights of `--model`, or those that the mesh has been updated to since.
    pub(crate) fn load_first(&self) -> Result<(Engine, Version), Error> {
        let (mut digest, mut listing) = (None, self.listing()?);
        loop {
            let leader = self.own.leader(digest, &listing).cloned();
            let update = leader.as_ref().and_then(|leader| leader.provenance.update.as_ref());
            let weights = leader.as_ref().map(|leader| leader.fingerprint.model.weights);
            if let (None, Some(leader)) = (self.own.provenance.files, &leader) {
                // The folder may be one whose copying has yet to reach the weights.
                let (folder, id) = (self.checkpoint.folder().display(), &leader.id);
                tracing::info!("{folder} has no weights, so this worker takes the mesh's, which {id} has");
            }
            let (engine, from) = self.load(Wanted { weights, update, parked: None }, &listing)?;
            let weights = engine.fingerprint().model.weights;
            if update.is_none() {
                digest = Some(weights);
            }
            // An update may have come meanwhile, or have replaced weights whose digest we know only now.
            listing = self.listing()?;
            let latest = self.own.leader(digest, &listing).filter(|latest| latest.provenance.update.is_some());
            let is_stale = latest.is_some_and(|latest| latest.fingerprint.model.weights != weights);
            if !self.exchange(is_stale)?.contains(&true) {
                let provenance = self.own.provenance(digest, latest.or(leader.as_ref()));
                return Ok(described(engine, provenance, from));
            }
            tracing::info!("the mesh has been updated to other weights, which are loaded instead");
        }
    }

    /// The same weights as before a sleep.
    pub(crate) fn load_again(&self, old: &Version, parked: Option<&Parked>) -> Result<(Engine, Version), Error> {
        self.wait_for_room(old)?;
        let wanted =
            Wanted { weights: Some(old.fingerprint.model.weights), update: old.provenance.update.as_ref(), parked };
        // With the weights at hand, a directory that is away must not keep the worker asleep.
        let listing = if parked.is_some() { Listing::default() } else { self.listing().unwrap_or_default() };
        let (engine, from) = self.load(wanted, &listing)?;
        Ok(described(engine, old.provenance.clone(), if parked.is_some() { old.from } else { from }))
    }

    pub(crate) fn load_update(&self, old: &Version, order: UpdateOrder) -> Result<(Engine, Version), Error> {
        let UpdateOrder { update, is_first } = order;
        self.wait_for_room(old)?;
        let wanted = Wanted { weights: Some(update.weights), update: Some(&update), parked: None };
        let (mut engine, from) = self.load(wanted, &self.listing().unwrap_or_default())?;
        if is_first && self.exchange(engine.computes_finite_values().map_err(Error::Engine)?)?.contains(&false) {
            return Err(Error::Weights(format!("{} computes NaN or infinite values", update.source.model)));
        }
        let (files, update) = (update.files, Some(update));
        Ok(described(engine, Provenance { files, update, dummy: false, version: None, ..old.provenance.clone() }, from))
    }

    /// Finds all that can be found wrong with a checkpoint while the old weights still serve. It reads every byte.
    pub(crate) fn check(&self, source: ModelSource) -> Result<WeightUpdate, Error> {
        let checkpoint = self.open(&source)?;
        let (files, weights) = (checkpoint.listing()?, checkpoint.open_weights(LoadFormat::Auto)?);
        check_weights(&self.checkpoint, &self.settings, &weights).map_err(Error::Engine)?;
        let source = ModelSource { revision: checkpoint.commit().map(String::from), ..source };
        // The latest update wins, whatever the hosts' clocks say.
        let earlier = self.listing()?.updated.into_iter().filter_map(|member| member.provenance.update);
        let at_us = earlier.map(|update| update.at_us + 1).fold(now_us(), u64::max);
        Ok(WeightUpdate { at_us, source, weights: weights.digest()?, files, replaces: Vec::new() })
    }

    /// Moves weights to the host's memory, if it has room. Otherwise they must be loaded again.
    pub(crate) fn park(resident: Resident) -> Result<Option<Parked>, Error> {
        let (bytes, free) = (resident.bytes_to_park(), baton_engine::host_bytes_available().unwrap_or(usize::MAX));
        if bytes > free - free / HOST_RESERVE_PARTS {
            tracing::warn!("{} of weights do not fit the host's free memory, and are dropped", Bytes(bytes));
            return Ok(None);
        }
        resident.park().map(Some).map_err(Error::Engine)
    }

    /// Gives every rank the order that one of them has.
    pub(crate) fn share(&self, order: Option<UpdateOrder>) -> Result<UpdateOrder, Error> {
        let order = self.exchange(order)?.into_iter().flatten().next();
        order.ok_or_else(|| Error::Weights("no rank knows which weights to load".into()))
    }

    fn load(&self, wanted: Wanted, listing: &Listing) -> Result<(Engine, WeightsFrom), Error> {
        let (mut from, mut opened) = (WeightsFrom::Peer, None);
        if wanted.weights.is_none() && self.checkpoint.has_weights_on_disk() {
            // A first start hashes the files while the device compiles its kernels.
            opened = self.checkpoint.open_weights(self.settings.load_format).ok().inspect(Weights::hash_ahead);
        }
        let mut supply = |sink: &mut dyn WeightSink| {
            if let Some(parked) = wanted.parked {
                match sink.restore(parked) {
                    Ok(()) => return Ok(()),
                    Err(error) => tracing::warn!("the weights in the host's memory cannot be used: {error}"),
                }
            }
            let is_mapped = sink.maps_files() && wanted.update.is_none() && self.checkpoint.has_weights_on_disk();
            if let Some(weights) = wanted.weights.filter(|_| self.uses_peers && !is_mapped) {
                let model = ModelId { weights, tokenizer: self.own.tokenizer, config: self.own.config };
                if self.take_from_peers(sink, model, &listing.live) {
                    return Ok(());
                }
            }
            from = self.read_files(sink, wanted.update, opened.take())?;
            Ok(())
        };
        let engine = Engine::load_from(&self.checkpoint, &self.settings, &mut supply).map_err(Error::Engine)?;
        match (wanted.weights, engine.fingerprint().model.weights) {
            (Some(wanted), found) if wanted != found => Err(Error::Weights(format!(
                "the checkpoint's files have changed: they hold the weights {found}, and the mesh has {wanted}"
            ))),
            _ => Ok((engine, from)),
        }
    }

    fn read_files(
        &self,
        sink: &mut dyn WeightSink,
        update: Option<&WeightUpdate>,
        opened: Option<Weights>,
    ) -> Result<WeightsFrom, baton_engine::Error> {
        let Some(WeightUpdate { source, .. }) = update else {
            sink.read(opened.map_or_else(|| self.checkpoint.open_weights(self.settings.load_format), Ok)?)?;
            return Ok(if self.own.provenance.dummy { WeightsFrom::Dummy } else { origin(&self.checkpoint) });
        };
        let mut read = || {
            let checkpoint = self.open(source)?;
            sink.read(checkpoint.open_weights(LoadFormat::Auto)?).map_err(Error::Engine)?;
            Ok(origin(&checkpoint))
        };
        let failed =
            |error: Error| format!("cannot load {}, which `baton update` gave this mesh: {error}", source.model);
        read().map_err(|error| baton_engine::Error::Weights(failed(error)))
    }

    /// Opens another checkpoint, which must differ from ours in its weights alone. It need not have a tokenizer.
    fn open(&self, ModelSource { model, revision }: &ModelSource) -> Result<Pretrained, Error> {
        let spec =
            Spec { model: model.clone(), revision: revision.clone(), max_model_len: self.settings.max_model_len };
        let other = Pretrained::open(&spec)?;
        let difference = if other.config_digest() != self.own.config {
            "config"
        } else if !other.is_quantised_as(&self.checkpoint) {
            "quantisation"
        } else if other.vocabulary_file().is_some() && other.tokenizer_digest() != self.own.tokenizer {
            "tokenizer"
        } else {
            return Ok(other);
        };
        Err(Error::Weights(format!("{model} has another {difference} than the mesh, and only weights can be updated")))
    }

    /// All ranks give one answer, so that a lack of memory on one does not end the group.
    fn wait_for_room(&self, old: &Version) -> Result<(), Error> {
        let since = Instant::now();
        let planned = loop {
            let planned = planned_pages(&self.checkpoint, &self.settings).map_err(|error| error.to_string());
            let is_as_before = matches!(planned, Ok(pages) if pages.is_none_or(|pages| pages >= old.capacity.pages));
            if is_as_before || since.elapsed() > ROOM_TIMEOUT {
                break planned;
            }
            thread::sleep(ROOM_POLL);
        };
        self.exchange(planned)?.into_iter().try_for_each(|planned| planned.map(drop).map_err(Error::Weights))
    }

    /// Every rank's value.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>, Error> {
        match &self.settings.group {
            Some(group) => group.exchange(value).map_err(Error::Group),
            None => Ok(vec![value]),
        }
    }

    fn listing(&self) -> Result<Listing, Error> {
        self.runtime.block_on(directory::list(&self.directory, &self.endpoint)).map_err(Error::Directory)
    }
}

fn described(engine: Engine, provenance: Provenance, from: WeightsFrom) -> (Engine, Version) {
    let version = Version { fingerprint: engine.fingerprint(), capacity: engine.capacity(), provenance, from };
    (engine, version)
}

fn origin(checkpoint: &Pretrained) -> WeightsFrom {
    match checkpoint.source() {
        Source::Folder => WeightsFrom::Folder,
        Source::Hub => WeightsFrom::Hub,
        Source::Bucket => WeightsFrom::S3,
    }
}
