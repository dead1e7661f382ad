//! A chat's images: reads their files, checks them against the limits, and gives each its positions in the prompt.
//!
//! The file itself travels on to the workers. Its header is all that the prompt's length depends on.

mod fetch;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use baton_media::{Header, Sizing, Tiling};
use baton_models::VisionConfig;
use baton_pages::{Digest, Token};
use baton_protocol::{Blob, Content, MEDIA_BYTES_MAX, Media, MediaItem, Namespace};
use bytes::Bytes;
use serde_json::Value;

pub(super) use self::fetch::{Fetched, fetch};
use super::error::ApiError;
use super::fields::at_most;
use super::generate::Incoming;
use super::lanes;
use super::prompts::unusable;
use crate::conversation::{Conversation, Image};
use crate::text::{Model, TextError};

/// Of one request, its history included.
const IMAGES_MAX: usize = 100;
const ALL_PIXELS_MAX: usize = 400_000_000;
const CHECKED_MAX: usize = 1 << 14;

/// The images that have been decoded here without a fault, so that a later turn need not wait for that again.
#[derive(Default)]
pub(crate) struct CheckedImages(Mutex<HashSet<Digest>>);

/// A conversation's images, in the prompt's order.
#[derive(Default)]
pub(super) struct Images {
    pub(super) media: Media,
    /// Each one's place in the request, and its header.
    headers: Vec<(String, Header)>,
}

/// The URL or the base64 of a part that is an image, on any API.
pub(super) fn source_of(part: &Value) -> Option<&str> {
    let (url, source) = (&part["image_url"], &part["source"]);
    match part["type"].as_str()? {
        "image_url" | "input_image" => url.as_str().or(url["url"].as_str()),
        "image" => [&source["data"], &source["url"], &part["data"], &part["image"]].into_iter().find_map(Value::as_str),
        _ => None,
    }
}

/// Takes either alphabet, with or without padding and line breaks.
pub(super) fn from_base64(text: &str) -> Option<Vec<u8>> {
    let text = text.trim_end().trim_end_matches('=');
    let mended = || text.replace(['\n', '\r', ' '], "").replace('-', "+").replace('_', "/");
    STANDARD_NO_PAD.decode(text).or_else(|_| STANDARD_NO_PAD.decode(mended())).ok()
}

fn refused(path: &str, cause: impl Display) -> ApiError {
    ApiError::field(path, format_args!("is an image that cannot be used: {cause}")).code("invalid_image")
}

fn file_of(incoming: &Incoming, Image { path, source, .. }: &Image) -> Result<Bytes, ApiError> {
    // Base64 has no colon.
    let data = match source.split_once(':') {
        None => source.as_str(),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("data") => {
            rest.split_once(',').map_or("", |(_, data)| data)
        }
        Some((scheme, _)) if ["http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) => {
            return match incoming.fetched.get().and_then(|fetched| fetched.get(source)) {
                Some(outcome) => outcome.clone().map_err(|cause| refused(path, cause)),
                None => Err(refused(path, "its host is not among --allowed-media-domains; send it as a data URL")),
            };
        }
        Some(_) => return Err(refused(path, "only data, http and https URLs are read, and never local files")),
    };
    from_base64(data).map(Bytes::from).ok_or_else(|| refused(path, "its data is not base64"))
}

impl Images {
    /// `tokens` has one placeholder for each image, and gets all of the image's tokens in its place.
    pub(super) fn place(
        incoming: &Incoming,
        field: &str,
        conversation: &Conversation,
        tokens: &mut Vec<Token>,
    ) -> Result<Self, ApiError> {
        let (model, images) = (&incoming.service.model, conversation.messages.iter().flat_map(|it| &it.images));
        let images = Vec::from_iter(images);
        let Some(vision) = model.vision.as_ref().filter(|_| !images.is_empty()) else { return Ok(Self::default()) };
        at_most(field, images.len(), IMAGES_MAX, "images")?;
        let rendered = std::mem::take(tokens);
        let texts = Vec::from_iter(rendered.split(|&token| token == vision.image_token));
        if texts.len() != images.len() + 1 {
            let (shown, all) = (texts.len() - 1, images.len());
            return Err(unusable(field, TextError::Template(format!("it shows {shown} images where they have {all}"))));
        }

        let (mut items, mut headers, mut bytes, mut pixels) = (Vec::new(), Vec::new(), 0, 0);
        tokens.extend(texts[0]);
        for (image, text) in images.into_iter().zip(&texts[1..]) {
            let file = file_of(incoming, image)?;
            let header = baton_media::inspect(&file).map_err(|error| refused(&image.path, error))?;
            let tiling = vision.processor.tiling(header).map_err(|error| refused(&image.path, error))?;
            (bytes, pixels) = (bytes + file.len(), pixels + header.width * header.height);
            if bytes > MEDIA_BYTES_MAX || pixels > ALL_PIXELS_MAX {
                let limits = format!("{MEDIA_BYTES_MAX} bytes and {ALL_PIXELS_MAX} pixels");
                return Err(refused(&image.path, format_args!("with it the images pass their limits of {limits}")));
            }
            let mut runs = Vec::new();
            for token in layout(model, vision, tiling).map_err(|error| unusable(field, error))? {
                if token == vision.image_token {
                    runs.push(tokens.len()..tokens.len() + tiling.frame_tokens());
                    tokens.resize(tokens.len() + tiling.frame_tokens(), token);
                } else {
                    tokens.push(token);
                }
            }
            tokens.extend(*text);
            let (digest, grid) = (vision.digest_of(&file), vision.rope_sections.map(|_| tiling.tokens));
            items.push(MediaItem { digest, runs, grid, content: Content::Image(Blob(file)) });
            headers.push((image.path.clone(), header));
        }
        Ok(Self { media: Media::new(items), headers })
    }

    /// Decodes each within the budget, so that a broken one is refused before it takes a worker's place.
    pub(super) async fn check(self, incoming: &Incoming, namespace: &Namespace) -> Result<(), ApiError> {
        let checked = || incoming.service.checked_images.0.lock().unwrap_or_else(PoisonError::into_inner);
        for (item, (path, header)) in self.media.items.iter().zip(&self.headers) {
            let key = Digest::of([namespace.private_salt().as_bytes(), item.digest.as_bytes()]);
            let Content::Image(Blob(file)) = &item.content else { continue };
            if checked().contains(&key) {
                continue;
            }
            // However short a file is, it can take a while to decode.
            let lane = incoming.service.lanes.for_body(usize::MAX);
            let turn = lane.turn(&incoming.tenant).await;
            let (turn, charge) = lane.step_aside(turn, incoming.account.charge(header.decoding_bytes)).await;
            let charge = charge.map_err(|refusal| match refusal {
                crate::budget::OverBudget::TooLarge(_) => refused(path, refusal),
                _ => refusal.into(),
            })?;
            let file = file.clone();
            let decode = move || {
                let _charge = charge;
                baton_media::check(&file)
            };
            lanes::run_in(turn, decode).await?.1.map_err(|error| refused(path, error))?;
            let mut checked = checked();
            if checked.len() == CHECKED_MAX {
                checked.clear();
            }
            checked.insert(key);
        }
        Ok(())
    }
}

/// An image's tokens, with one placeholder for each frame. Tiles are named by their rows and columns.
fn layout(model: &Model, vision: &VisionConfig, tiling: Tiling) -> Result<Vec<Token>, TextError> {
    const EDGE: &str = "<fake_token_around_image>";
    if matches!(vision.processor.sizing, Sizing::Area { .. }) {
        return Ok(vec![vision.image_token]);
    }
    let (frame, [rows, columns]) = (model.token_name(vision.image_token).unwrap_or_default(), tiling.tiles);
    let mut text = String::new();
    for row in 1..=rows {
        text.extend((1..=columns).map(|column| format!("{EDGE}<row_{row}_col_{column}>{frame}")));
        text += if row == rows { "\n\n" } else { "\n" };
    }
    model.encode(&format!("{text}{EDGE}<global-img>{frame}{EDGE}"), false)
}
