//! One attention spec, as its kernels are built for it.

use baton_pages::CacheDtype;

use super::plan::SEGMENT_ALIGNMENT;
use crate::{
    AttentionKind, AttentionSpec, Limits, Mla, Result,
    cuda::{
        compile::Source,
        driver::Address,
        setup::{Setup, require},
    },
};

/// The depth of one tensor core product.
const MMA_DEPTH: usize = 16;

#[derive(Clone)]
pub(in crate::cuda) struct AttentionSetup {
    pub(in crate::cuda) spec: AttentionSpec,
    /// Its place among the device's specs, and among a batch's plans.
    pub(in crate::cuda) index: usize,
    pub(in crate::cuda) dtype: CacheDtype,
    pub(in crate::cuda) limits: Limits,
    /// The rows of a window's ring, or 0.
    pub(in crate::cuda) ring: usize,
}

/// What one layer attends to.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    pub(super) layer: usize,
    /// Its pages or, with a window, the chunks' own rows.
    pub(super) rows: Address,
    /// 0 if there are none.
    pub(super) sinks: Address,
    /// The keys that each row of a chunk attends to, as `segments.cuh` describes, or 0 for all that it sees.
    pub(super) masks: Address,
}

impl AttentionSetup {
    pub(in crate::cuda) fn all(&Setup { ref spec, dtype, limits }: &Setup) -> impl Iterator<Item = Self> {
        let spare = spec.unsettled();
        spec.attention.iter().cloned().enumerate().map(move |(index, spec)| Self {
            ring: spec.window().map_or(0, |window| window + spare),
            spec,
            index,
            dtype,
            limits,
        })
    }

    pub(in crate::cuda) fn mla(&self) -> Result<Mla> {
        self.spec.mla()
    }

    /// The values of a query head, and how many at its end are the same for every head's keys or else are all of it.
    pub(in crate::cuda) fn query_head(&self) -> (usize, usize) {
        match self.spec.kind {
            AttentionKind::Gqa(gqa) => (gqa.head_size, gqa.head_size),
            AttentionKind::Mla(mla) => (mla.nope + mla.rope, mla.rope),
        }
    }

    /// The widths of a row of queries in the latent's space, and of a row of results there.
    pub(in crate::cuda) fn latent_widths(&self) -> [usize; 2] {
        self.mla().map_or([0; 2], |mla| [mla.latent + mla.rope, mla.latent].map(|head| self.spec.heads * head))
    }

    /// The keys that a mask covers. Past a few selections' length, attending to only the selected ones costs less.
    pub(in crate::cuda) fn mask_keys(&self) -> usize {
        let keys = self.spec.indexer().map_or(0, |indexer| indexer.top_k.saturating_mul(4).min(self.limits.context));
        keys.next_multiple_of(SEGMENT_ALIGNMENT)
    }

    /// Defines the shape of attention. GQA is given as a head with no latent, all of which counts as its rope part.
    pub(in crate::cuda) fn define(&self, source: Source) -> Source {
        let spec = &self.spec;
        let (kv_heads, latent, value) = match spec.kind {
            AttentionKind::Gqa(gqa) => (gqa.kv_heads, 0, gqa.head_size),
            AttentionKind::Mla(mla) => (1, mla.latent, mla.value),
        };
        let (head, rope) = self.query_head();
        source
            .define("HEADS", spec.heads)
            .define("KV_HEADS", kv_heads)
            .define("LATENT", latent)
            .define("NOPE", head - rope)
            .define("ROPE", rope)
            .define("ROTATED", 2 * spec.rope.frequencies.len())
            .define("VALUE", value)
            .define("ROPE_INTERLEAVED", spec.rope.interleaved)
            .define("WINDOW", spec.window().unwrap_or(0))
            .define("RING", self.ring.max(1))
            .define("SINKS", spec.gqa().is_ok_and(|gqa| gqa.sinks))
            .define("GATED", spec.gqa().is_ok_and(|gqa| gqa.gated))
            .define("FP8_CACHE", self.dtype == CacheDtype::Fp8)
            .define_float("SOFTMAX_SCALE", spec.softmax_scale)
    }

    /// Refuses what no card can run.
    pub(in crate::cuda) fn check(&self) -> Result<()> {
        let rotated = 2 * self.spec.rope.frequencies.len();
        match self.spec.kind {
            AttentionKind::Gqa(gqa) => {
                require("head size", gqa.head_size, MMA_DEPTH, 256)?;
                require("rotated part of a head", rotated, MMA_DEPTH, gqa.head_size)
            }
            AttentionKind::Mla(mla) => {
                require("latent size", mla.latent, MMA_DEPTH, 512)?;
                require("unrotated head size", mla.nope, MMA_DEPTH, 1024)?;
                require("rotated head size", mla.rope, MMA_DEPTH, 192)?;
                require("rotated part of a head", rotated, mla.rope, mla.rope)?;
                require("value head size", mla.value, MMA_DEPTH, 256)
            }
        }
    }
}
