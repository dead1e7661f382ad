//! A GPU rearranges weights as it loads them, so its image is its own buffers.

use std::sync::Arc;

use baton_checkpoint::{WeightFiles, Weights};
use baton_kernels::cuda::{Cuda, Image};
use baton_pages::{Digest, WeightImage};

use super::{Copy, DeviceOutline, FillImage, Held, HoldsWeights, Outline, Parked, Place, Recipe, Resident, damaged};
use crate::Error;

impl HoldsWeights for Cuda {
    const MAPS_FILES: bool = false;

    fn layout(&self, Recipe { settings, checkpoint }: Recipe) -> Digest {
        let mut choices = format!("{:?} {} {}", settings.rank(), settings.draft_layer(), settings.activation_scales);
        if checkpoint.config().vision.is_some() {
            choices += if settings.tower_only { " only a tower" } else { " and a tower" };
        }
        Digest::of([self.image_layout().as_bytes(), choices.as_bytes()])
    }

    fn read(&mut self, recipe: Recipe, weights: Weights) -> Result<Held<Self>, Error> {
        let (network, untied_head, plan) = recipe.plan(&weights)?;
        // After this the card has its own copy, and the files no longer matter.
        let ((loaded, checksum, image), digest) = weights.digest_during(|| {
            let loaded = weights.stream(plan, || network.parameters.load(self, &weights))?;
            let image = self.image(loaded.parts());
            Ok::<_, Error>((loaded, self.image_checksum(&image)?, image))
        })?;
        let device = DeviceOutline { checksum, untied_head, formats: weights.formats() };
        let (layout, parts) = (self.layout(recipe), image.parts().to_vec());
        let outline = Arc::new(Outline { weights: digest, layout, parts, device: Some(device) });
        let resident = Resident { outline, place: Place::Card(image.into()) };
        Ok(Held { network, untied_head, loaded, files: WeightFiles::default(), resident })
    }

    fn receive(&mut self, recipe: Recipe, outline: &Outline, fill: FillImage) -> Result<Held<Self>, Error> {
        overwrite(self, recipe, Arc::new(outline.clone()), |_, image| fill(image.clone()).map_err(Error::Weights))
    }

    fn restore(&mut self, recipe: Recipe, Parked(copy): &Parked) -> Result<Held<Self>, Error> {
        let Copy::Image(outline, parts) = copy else { unreachable!("a worker keeps its device") };
        overwrite(self, recipe, outline.clone(), |cuda, image| Ok(cuda.restore(image, parts)?))
    }
}

/// Loads dummy weights of the outline's formats, and has `fill` copy the real ones over them.
fn overwrite(
    cuda: &mut Cuda,
    recipe: Recipe,
    outline: Arc<Outline>,
    fill: impl FnOnce(&mut Cuda, &Arc<Image>) -> Result<(), Error>,
) -> Result<Held<Cuda>, Error> {
    let unlike = || Error::Weights("the weights are laid out otherwise than on this device".into());
    let &DeviceOutline { checksum, untied_head, ref formats } = outline.device.as_ref().ok_or_else(unlike)?;
    let network = recipe.settings.network(recipe.checkpoint.config(), untied_head);
    let loaded = network.parameters.load(cuda, &Weights::blank(formats.clone()))?;
    let image = Arc::new(cuda.image(loaded.parts()));
    if (image.parts(), cuda.layout(recipe)) != (&outline.parts[..], outline.layout) {
        return Err(unlike());
    }
    fill(cuda, &image)?;
    if cuda.image_checksum(&image)? != checksum {
        return Err(damaged());
    }
    let resident = Resident { outline, place: Place::Card(image) };
    Ok(Held { network, untied_head, loaded, files: WeightFiles::default(), resident })
}
