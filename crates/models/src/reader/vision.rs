//! The settings that vision towers and their image processors have in common.

use baton_checkpoint::{Error, Fields, read_object};
use baton_kernels::Gelu;
use baton_media::{Filter, Processor, Sizing};
use baton_pages::Token;
use serde_json::Value;

use crate::VisionConfig;

/// Of a patch in pixels, and of a token in patches.
pub(crate) const PATCH_SIDE_MAX: usize = 64;

/// Gives `read` the tower's settings and the image processor's. A checkpoint that lacks either takes no images.
pub(crate) fn read(
    config: Fields,
    read: impl FnOnce(Fields, Fields) -> Result<VisionConfig, Error>,
) -> Result<Option<VisionConfig>, Error> {
    let Some(tower) = config.nested("vision_config")? else { return Ok(None) };
    // Newer versions of transformers write the first, and it then wins.
    let mut path = config.path.with_file_name("processor_config.json");
    let mut object = read_object(&path)?.and_then(|object| object.get("image_processor")?.as_object().cloned());
    if object.is_none() {
        path.set_file_name("preprocessor_config.json");
        object = read_object(&path)?;
    }
    let Some(object) = &object else { return Ok(None) };
    let vision = read(tower, Fields { path: &path, object })?;
    let multiple = vision.heads * if vision.rope_theta.is_some() { 4 } else { 1 };
    if !vision.hidden.is_multiple_of(multiple) {
        return Err(tower.error(format!("the vision tower's hidden_size must be a multiple of {multiple}")));
    }
    Ok(Some(vision))
}

pub(crate) fn image_token(config: Fields, default: usize, vocab: usize) -> Result<Token, Error> {
    match config.count("image_token_id", usize::MAX)?.unwrap_or(default) {
        token if token < vocab => Ok(token as Token),
        token => Err(config.error(format!("image_token_id {token} is outside the vocabulary of {vocab}"))),
    }
}

pub(crate) fn gelu(tower: Fields) -> Result<Gelu, Error> {
    match tower.text("hidden_act")? {
        None | Some("gelu_pytorch_tanh" | "gelu_new") => Ok(Gelu::Tanh),
        Some("gelu") => Ok(Gelu::Exact),
        Some(other) => Err(tower.error(format!("the vision tower's hidden_act {other} is not supported"))),
    }
}

/// A number inside a setting such as `size`.
pub(crate) fn edge(settings: Fields, key: &str, edge: &str, max: usize) -> Result<Option<usize>, Error> {
    settings.nested(key)?.map_or(Ok(None), |sizes| sizes.size(edge, max))
}

/// Reads the filter and the scaling of levels. `usual` has what the family assumes, and its sizes.
pub(crate) fn processor(settings: Fields, usual: Processor) -> Result<Processor, Error> {
    if !settings.flag("do_resize", true)? {
        return Err(settings.error("do_resize must be true"));
    }
    if let Sizing::Area { least, most } = usual.sizing
        && least > most
    {
        return Err(settings.error(format!("the least area, {least}, is more than the most, {most}")));
    }
    let filter = settings.parse("resample", "1, 2 or 3", |value| match value.as_u64()? {
        1 => Some(Filter::Lanczos),
        2 => Some(Filter::Bilinear),
        3 => Some(Filter::Bicubic),
        _ => None,
    })?;
    let mut processor = Processor {
        filter: filter.unwrap_or(usual.filter),
        rescale: settings.positive("rescale_factor")?.map_or(usual.rescale, |factor| factor as f32),
        mean: settings.parse("image_mean", "three numbers", channels)?.unwrap_or(usual.mean),
        deviation: settings
            .parse("image_std", "three positive numbers", |value| {
                channels(value).filter(|it| it.iter().all(|&x| x > 0.0))
            })?
            .unwrap_or(usual.deviation),
        ..usual
    };
    if !settings.flag("do_rescale", true)? {
        processor.rescale = 1.0;
    }
    if !settings.flag("do_normalize", true)? {
        (processor.mean, processor.deviation) = ([0.0; 3], [1.0; 3]);
    }
    Ok(processor)
}

fn channels(value: &Value) -> Option<[f32; 3]> {
    serde_json::from_value(value.clone()).ok().or_else(|| Some([value.as_f64()? as f32; 3]))
}
