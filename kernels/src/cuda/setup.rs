//! What a device is built for, and whether the kernels can do it.

use baton_geometry::{Attention, Geometry, Mla};
use baton_pages::CacheDtype;

use super::{compile::Source, tensor::VECTOR};
use crate::{Error, Limits, Result};

/// The depth of one tensor core product.
const MMA_DEPTH: usize = 16;
/// These keep grids within the driver's limits, indices within 31 bits, and positions exact in float32.
const MAX_ROWS: usize = 1 << 18;
const MAX_SEQUENCES: usize = 1 << 13;
const MAX_CONTEXT: usize = 1 << 24;

#[derive(Clone)]
pub(super) struct Setup {
    pub(super) geometry: Geometry,
    pub(super) dtype: CacheDtype,
    pub(super) limits: Limits,
}

impl Setup {
    pub(super) fn new(geometry: &Geometry, dtype: CacheDtype, limits: Limits) -> Self {
        Self { geometry: geometry.clone(), dtype, limits }
    }

    pub(super) fn mla(&self) -> Result<Mla> {
        match self.geometry.attention {
            Attention::Mla(mla) => Ok(mla),
            Attention::Gqa(_) => Err(Error::Unsupported("this operation needs a model with latent attention".into())),
        }
    }

    /// The values of a query head, and how many at its end are rotated.
    pub(super) fn query_head(&self) -> (usize, usize) {
        match self.geometry.attention {
            Attention::Gqa(gqa) => (gqa.head_size, gqa.head_size),
            Attention::Mla(mla) => (mla.nope + mla.rope, mla.rope),
        }
    }

    /// Defines the shape of attention. GQA is given as a head with no latent, all of which is rotated.
    pub(super) fn define_attention(&self, source: Source) -> Source {
        let geometry = &self.geometry;
        let (kv_heads, latent, value) = match geometry.attention {
            Attention::Gqa(gqa) => (gqa.kv_heads, 0, gqa.head_size),
            Attention::Mla(mla) => (1, mla.latent, mla.value),
        };
        let (head, rope) = self.query_head();
        source
            .define("HEADS", geometry.heads)
            .define("KV_HEADS", kv_heads)
            .define("LATENT", latent)
            .define("NOPE", head - rope)
            .define("ROPE", rope)
            .define("VALUE", value)
            .define("ROPE_INTERLEAVED", geometry.rope.interleaved)
            .define("FP8_CACHE", self.dtype == CacheDtype::Fp8)
            .define_float("SOFTMAX_SCALE", geometry.softmax_scale)
    }

    /// Refuses what no card can run.
    pub(super) fn check(&self) -> Result<()> {
        let geometry = &self.geometry;
        if self.dtype == CacheDtype::Float32 {
            let message = "a GPU cannot keep its cache in float32: use --kv-cache-dtype bf16, or --device cpu";
            return Err(Error::Unsupported(message.into()));
        }
        geometry.layout(self.dtype).map_err(|error| Error::Unsupported(error.to_string()))?;
        let Limits { rows, sequences, context } = self.limits;
        if !(1..=rows.min(MAX_SEQUENCES)).contains(&sequences) || rows > MAX_ROWS || context > MAX_CONTEXT {
            return Err(Error::Unsupported(format!(
                "a GPU cannot run steps of {rows} tokens from {sequences} sequences of {context}: it takes at most \
                 {MAX_ROWS} tokens from {MAX_SEQUENCES} sequences of {MAX_CONTEXT}"
            )));
        }
        require("hidden size", geometry.hidden, VECTOR, 1 << 15)?;
        require("MLP width", geometry.dense_width, VECTOR, 1 << 20)?;
        match geometry.attention {
            Attention::Gqa(gqa) => require("head size", gqa.head_size, MMA_DEPTH, 256)?,
            Attention::Mla(mla) => {
                require("query rank", mla.query_rank.unwrap_or(0), VECTOR, 1 << 15)?;
                require("latent size", mla.latent, MMA_DEPTH, 512)?;
                require("unrotated head size", mla.nope, MMA_DEPTH, 1024)?;
                require("rotated head size", mla.rope, MMA_DEPTH, 192)?;
                require("value head size", mla.value, MMA_DEPTH, 256)?;
            }
        }
        if 2 * geometry.rope.frequencies.len() != self.query_head().1 {
            return Err(Error::Unsupported("a GPU cannot rotate only a part of a head: use --device cpu".into()));
        }
        if let Some(moe) = &geometry.moe {
            require("expert width", moe.width, VECTOR, 1 << 20)?;
            require("number of experts", moe.experts, 1, 1024)?;
            require("number of expert groups", moe.groups, 1, 32)?;
            require("number of active and shared experts", moe.active + moe.shared, 1, 32)?;
        }
        Ok(())
    }
}

fn require(what: &str, size: usize, multiple: usize, most: usize) -> Result<()> {
    let rule = match size {
        _ if size > most => format!("at most {most}"),
        _ if !size.is_multiple_of(multiple) => format!("a multiple of {multiple}"),
        _ => return Ok(()),
    };
    Err(Error::Unsupported(format!("this model's {what} is {size}, and on a GPU it must be {rule}: use --device cpu")))
}
