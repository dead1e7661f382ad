//! Rope, and writing a step's rows to the cache.

use std::ops::Range;

use super::setup::AttentionSetup;
use crate::{
    Error, GqaOptions, Result,
    cuda::{
        batch::Batch,
        compile::Source,
        core::Core,
        driver::{Address, Buffer, Kernel, Kernels},
        tensor::{Rows, Tensor, VECTOR, Vector},
        weights,
    },
};

const THREADS: usize = 256;
/// Rows in a block that stores latents, which gives each a warp.
const LATENT_ROWS: usize = 4;

pub(in crate::cuda) struct CacheWriter {
    setup: AttentionSetup,
    compute_cos_sin: Kernel,
    store: Kernel,
    /// Only for MLA. GQA's queries are rotated as its rows are stored.
    rotate: Option<Kernel>,
    frequencies: Vector,
    /// The cosine and sine of each rope pair of each row, which all layers of this spec share.
    pub(in crate::cuda) cos_sin: Buffer,
}

/// The lanes that take one GQA head together.
fn head_lanes(setup: &AttentionSetup) -> usize {
    (setup.query_head().0 / VECTOR).next_power_of_two()
}

/// The address of a vector that must have `len` values, or 0 if there is none.
fn address(vector: Option<&Vector>, len: usize) -> Result<Address> {
    match vector {
        None => Ok(0),
        Some(vector) if vector.len == len => Ok(vector.buffer.address),
        Some(vector) => Err(Error::Unsupported(format!("a vector has {} weights where {len} are needed", vector.len))),
    }
}

impl CacheWriter {
    pub(super) fn source(setup: &AttentionSetup) -> Source {
        Source::new("store.cu", include_str!("store.cu"))
            .define("HEAD_LANES", head_lanes(setup))
            .define_float("NORM_EPS", setup.spec.norm_eps)
            .define_float("ROPE_AMPLITUDE", setup.spec.rope.amplitude)
    }

    pub(super) fn scratch(setup: &AttentionSetup) -> usize {
        8 * setup.limits.rows * setup.spec.rope.frequencies.len()
    }

    pub(super) fn new(core: &Core, setup: &AttentionSetup, kernels: &Kernels) -> Result<Self> {
        Ok(Self {
            compute_cos_sin: kernels.get("compute_cos_sin")?,
            store: kernels.get("store")?,
            rotate: setup.mla().ok().map(|_| kernels.get("rotate_queries")).transpose()?,
            frequencies: weights::floats(&core.stream, setup.spec.rope.frequencies.iter().copied())?,
            cos_sin: core.stream.zeroed("rope angles", Self::scratch(setup))?,
            setup: setup.clone(),
        })
    }

    /// It is the first thing in every pass.
    pub(in crate::cuda) fn compute_cos_sin(&self, core: &Core, batch: &Batch) -> Result<()> {
        let grid = [(batch.rows * self.frequencies.len).div_ceil(THREADS), 1, 1];
        let (frequencies, cos_sin) = (self.frequencies.buffer.address, self.cos_sin.address);
        core.stream.launch(&self.compute_cos_sin, grid, &[&batch.row_table, &batch.rows, &frequencies, &cos_sin])
    }

    /// Rotates the end of each MLA query head of `rows`, in place.
    pub(super) fn rotate_queries(&self, core: &Core, rows: Range<usize>, queries: Rows) -> Result<()> {
        let Some(rotate) = &self.rotate else { return Ok(()) };
        let units = rows.len() * self.setup.spec.heads * self.frequencies.len / VECTOR;
        core.stream.launch(
            rotate,
            [units.div_ceil(THREADS), 1, 1],
            &[&queries, &self.cos_sin.address, &rows.start, &rows.end],
        )
    }

    pub(in crate::cuda) fn store_gqa(
        &self,
        core: &Core,
        batch: &Batch,
        layer: usize,
        qkv: &Tensor,
        options: GqaOptions<Vector>,
    ) -> Result<()> {
        let gqa = self.setup.spec.gqa()?;
        let heads = self.setup.spec.heads + 2 * gqa.kv_heads;
        let (qkv, bias) = (qkv.input(heads * gqa.head_size)?, address(options.bias, heads * gqa.head_size)?);
        let [query_norm, key_norm] =
            [0, 1].map(|which| address(options.head_norms.map(|norms| norms[which]), gqa.head_size));
        let (cos_sin, cache) = (self.cos_sin.address, core.cache(layer, 0)?.base);
        core.stream.launch(
            &self.store,
            [batch.rows, (heads * head_lanes(&self.setup)).div_ceil(THREADS), 1],
            &[&batch.row_table, &qkv, &bias, &query_norm?, &key_norm?, &cos_sin, &cache, &batch.faults],
        )
    }

    /// Caches the last columns of `projected`.
    pub(in crate::cuda) fn store_latent(
        &self,
        core: &Core,
        batch: &Batch,
        layer: usize,
        projected: &Tensor,
        norm: &Vector,
    ) -> Result<()> {
        let mla = self.setup.mla()?;
        let (width, norm) = (mla.latent + mla.rope, address(Some(norm), mla.latent)?);
        let (fresh, cache) = (projected.input(width)?.at(0, projected.width - width), core.cache(layer, 0)?.base);
        core.stream.launch(
            &self.store,
            [batch.rows.div_ceil(LATENT_ROWS), 1, 1],
            &[&batch.row_table, &batch.rows, &fresh, &norm, &self.cos_sin.address, &cache, &batch.faults],
        )
    }
}
