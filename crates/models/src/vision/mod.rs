//! Vision towers: a transformer over an image's patches, whose merged rows stand in for tokens' embeddings.

mod runner;
mod tower;

use baton_kernels::Gelu;
use baton_media::{Filter, Processor, Sizing};
use baton_pages::{Digest, Token};

pub use self::runner::TowerRunner;
pub use self::tower::Tower;

#[derive(Clone, Debug, PartialEq)]
pub struct VisionConfig {
    pub processor: Processor,
    /// Holds the place of each of an image's rows in a prompt.
    pub image_token: Token,
    /// As [`baton_kernels::DeviceSpec::rope_sections`], for the text model.
    pub rope_sections: Option<[usize; 2]>,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) heads: usize,
    pub(crate) mlp_width: usize,
    pub(crate) gelu: Gelu,
    pub(crate) norm_eps: f32,
    /// The learned positions form a square of this side, which is stretched over a frame.
    pub(crate) position_side: usize,
    /// If queries and keys also turn by a patch's row and column.
    pub(crate) rope_theta: Option<f32>,
    pub(crate) names: &'static TowerNames,
}

/// What a family calls its tower's tensors. A layer's are under its number.
#[derive(Debug, PartialEq)]
pub(crate) struct TowerNames {
    pub patches: &'static str,
    /// Whether that convolution has a side for time.
    pub takes_video: bool,
    pub positions: &'static str,
    pub layers: &'static str,
    pub norms: [&'static str; 2],
    /// One projection, or three.
    pub qkv: &'static [&'static str],
    pub attention_out: &'static str,
    pub mlp: [&'static str; 2],
    pub last_norm: &'static str,
    /// With a hidden layer both of the merger's projections have biases, and without it the one has none.
    pub merger_hidden: Option<&'static str>,
    pub merger_out: &'static str,
}

impl VisionConfig {
    /// Stands for an image's file and for every setting that decides its rows and their positions.
    pub fn digest_of(&self, file: &[u8]) -> Digest {
        // Both are taken apart whole, so that a new field cannot be left out by mistake.
        let Self {
            ref processor,
            image_token: _,
            rope_sections,
            layers,
            hidden,
            heads,
            mlp_width,
            gelu,
            norm_eps,
            position_side,
            rope_theta,
            names: _,
        } = *self;
        let Processor { sizing, filter, patch, merge, repeats, rescale, mean, deviation } = *processor;
        let sizing = match sizing {
            Sizing::Area { least, most } => [0, least, most],
            Sizing::Tiles { longest, side, splits } => [1 + usize::from(splits), longest, side],
        };
        let filter = match filter {
            Filter::Lanczos => 1,
            Filter::Bilinear => 2,
            Filter::Bicubic => 3,
        };
        let tower = [layers, hidden, heads, mlp_width, usize::from(gelu == Gelu::Tanh), position_side];
        let sizes =
            [&sizing[..], &[filter, patch, merge, repeats], &tower, &rope_sections.unwrap_or_default()].concat();
        let floats = [mean, deviation, [rescale, norm_eps, rope_theta.unwrap_or(0.0)]].concat();
        let sizes = Vec::from_iter(sizes.into_iter().flat_map(|size| (size as u64).to_le_bytes()));
        Digest::of([&sizes[..], &Vec::from_iter(floats.into_iter().flat_map(f32::to_le_bytes)), file])
    }
}
