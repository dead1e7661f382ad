//! How weights get onto a device: from a checkpoint, from a peer, or from the host's memory after a sleep.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::sync::Arc;

use baton_checkpoint::{Formats, WeightFiles, Weights};
use baton_kernels::Device;
use baton_models::{Loaded, Network, Pretrained};
use baton_pages::{Digest, WeightImage};
use serde::{Deserialize, Serialize};

use crate::{Error, Settings};

/// Copies a peer's weights into an image, or says why it could not.
pub type FillImage<'a> = &'a mut dyn FnMut(Arc<dyn WeightImage>) -> Result<(), String>;

/// A device that is waiting for its weights. After a failure it can be given others.
pub trait WeightSink {
    /// The same for devices that can take each other's [`WeightImage`].
    fn layout(&self) -> Digest;

    /// Whether weights in a mapped file are used where they lie, which no copy can beat.
    fn maps_files(&self) -> bool;

    fn read(&mut self, weights: Weights) -> Result<(), Error>;

    /// Fails unless what `fill` has brought is what the outline stands for.
    fn receive(&mut self, outline: &Outline, fill: FillImage) -> Result<(), Error>;

    fn restore(&mut self, parked: &Parked) -> Result<(), Error>;
}

/// What a device must know of a [`WeightImage`] before its bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outline {
    pub weights: Digest,
    pub layout: Digest,
    pub parts: Vec<usize>,
    /// `None` for an image of whole files, whose hashes give `weights` itself.
    device: Option<DeviceOutline>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct DeviceOutline {
    /// Taken when the weights were first read from their files, so it shows any damage since.
    checksum: Digest,
    untied_head: bool,
    formats: Formats,
}

/// An engine's weights. It keeps their memory, even after the engine is gone.
#[derive(Clone)]
pub struct Resident {
    outline: Arc<Outline>,
    place: Place,
}

#[derive(Clone)]
enum Place {
    Host(Arc<Weights>),
    #[cfg(feature = "cuda")]
    Card(Arc<baton_kernels::cuda::Image>),
}

/// Weights in the host's memory.
pub struct Parked(Copy);

enum Copy {
    Files(Arc<Weights>),
    #[cfg(feature = "cuda")]
    Image(Arc<Outline>, Vec<bytes::Bytes>),
}

impl Resident {
    pub fn outline(&self) -> &Outline {
        &self.outline
    }

    /// Dummy weights on a CPU have none.
    pub fn image(&self) -> Option<Arc<dyn WeightImage>> {
        match &self.place {
            Place::Host(weights) => Some(Arc::new(cpu::Files::new(weights.contents()?))),
            #[cfg(feature = "cuda")]
            Place::Card(image) => Some(image.clone()),
        }
    }

    /// The host's memory that [`Self::park`] takes.
    pub fn bytes_to_park(&self) -> usize {
        if self.outline.device.is_some() { self.outline.parts.iter().sum() } else { 0 }
    }

    pub fn park(self) -> Result<Parked, Error> {
        Ok(Parked(match self.place {
            Place::Host(weights) => Copy::Files(weights),
            #[cfg(feature = "cuda")]
            Place::Card(image) => Copy::Image(self.outline, image.download()?),
        }))
    }
}

/// Finds what is missing or has the wrong shape, as far as the files' headers tell.
pub fn check_weights(checkpoint: &Pretrained, settings: &Settings, weights: &Weights) -> Result<(), Error> {
    let recipe = Recipe { checkpoint, settings };
    recipe.plan(weights).map(drop)
}

#[derive(Clone, Copy)]
pub(crate) struct Recipe<'a> {
    pub checkpoint: &'a Pretrained,
    pub settings: &'a Settings,
}

impl Recipe<'_> {
    /// The network for these weights, whether it has a head of its own that the config denies, and what it reads.
    fn plan(self, weights: &Weights) -> Result<(Network, bool, baton_checkpoint::ReadPlan), Error> {
        let model = self.checkpoint.config();
        let untied_head = model.tied_head && model.has_untied_head(weights);
        let network = self.settings.network(model, untied_head);
        let plan = weights.plan(|weights| network.parameters.visit(weights)).map_err(baton_models::LoadError::from)?;
        Ok((network, untied_head, plan))
    }
}

/// Weights on a device, and the network that they belong to.
pub(crate) struct Held<D: Device> {
    pub network: Network,
    pub untied_head: bool,
    pub loaded: Loaded<D>,
    pub files: WeightFiles,
    pub resident: Resident,
}

/// What [`WeightSink`] does, for one kind of device.
pub(crate) trait HoldsWeights: Device {
    const MAPS_FILES: bool;

    fn layout(&self, recipe: Recipe) -> Digest;
    fn read(&mut self, recipe: Recipe, weights: Weights) -> Result<Held<Self>, Error>;
    fn receive(&mut self, recipe: Recipe, outline: &Outline, fill: FillImage) -> Result<Held<Self>, Error>;
    fn restore(&mut self, recipe: Recipe, parked: &Parked) -> Result<Held<Self>, Error>;
}

pub(crate) struct Sink<'a, D: HoldsWeights> {
    pub device: &'a mut D,
    pub recipe: Recipe<'a>,
    pub held: Option<Held<D>>,
}

impl<D: HoldsWeights> Sink<'_, D> {
    /// The device has no room for two sets of weights.
    fn replace(&mut self, load: impl FnOnce(&mut D, Recipe) -> Result<Held<D>, Error>) -> Result<(), Error> {
        self.held = None;
        self.held = Some(load(self.device, self.recipe)?);
        Ok(())
    }
}

impl<D: HoldsWeights> WeightSink for Sink<'_, D> {
    fn layout(&self) -> Digest {
        self.device.layout(self.recipe)
    }

    fn maps_files(&self) -> bool {
        D::MAPS_FILES
    }

    fn read(&mut self, weights: Weights) -> Result<(), Error> {
        let weights = weights.with_activation_scales(self.recipe.settings.activation_scales);
        self.replace(|device, recipe| device.read(recipe, weights))
    }

    fn receive(&mut self, outline: &Outline, fill: FillImage) -> Result<(), Error> {
        self.replace(|device, recipe| device.receive(recipe, outline, fill))
    }

    fn restore(&mut self, parked: &Parked) -> Result<(), Error> {
        self.replace(|device, recipe| device.restore(recipe, parked))
    }
}

fn damaged() -> Error {
    Error::Weights("the copy of the weights does not match their checksum".into())
}
