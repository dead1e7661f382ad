//! Rope, and writing a step's rows to the cache.

use std::ops::Range;

use super::setup::AttentionSetup;
use crate::{
    GqaOptions, Result,
    cuda::{
        batch::Batch,
        compile::Source,
        core::Core,
        driver::{Address, Argument, Buffer, Kernel, Kernels},
        tensor::{Rows, Tensor, VECTOR, Vector},
        weights,
    },
    layout::row_bytes,
};

const THREADS: usize = 256;
/// Rows in a block that stores latents, which gives each two warps.
const LATENT_ROWS: usize = 4;

/// `store.cuh` describes it.
#[repr(C)]
pub(in crate::cuda) struct FreshLatents {
    table: Address,
    rows: usize,
    projected: Rows,
    norm: Address,
    cache: Address,
    faults: Address,
}

impl FreshLatents {
    pub(super) const NONE: Self =
        Self { table: 0, rows: 0, projected: Rows { address: 0, stride: 0 }, norm: 0, cache: 0, faults: 0 };
}

impl Argument for FreshLatents {}

pub(in crate::cuda) struct CacheWriter {
    setup: AttentionSetup,
    compute_cos_sin: Kernel,
    store: Kernel,
    /// Only for MLA. GQA's queries are rotated as its rows are stored.
    rotate: Option<Kernel>,
    /// Only for GQA: the kernels that keep a chunk's window rows, and that apply gates.
    finish: Option<[Kernel; 2]>,
    /// With a window, a chunk's rows wait here until they have been attended to.
    fresh: Buffer,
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
    vector.map_or(Ok(0), |vector| vector.sized(len))
}

impl CacheWriter {
    pub(super) fn source(setup: &AttentionSetup) -> Source {
        Self::include_in(setup, Source::new("store.cu", include_str!("store.cu")))
            .define("HEAD_LANES", head_lanes(setup))
            .define_float("ROPE_AMPLITUDE", setup.spec.rope.amplitude)
    }

    /// For a source that writes to the cache.
    pub(super) fn include_in(setup: &AttentionSetup, source: Source) -> Source {
        source.header("store.cuh", include_str!("store.cuh")).define_float("NORM_EPS", setup.spec.norm_eps)
    }

    pub(super) fn scratch(setup: &AttentionSetup) -> [usize; 2] {
        let fresh = if setup.ring > 0 { row_bytes(setup.spec.kind, setup.dtype).unwrap_or(0) } else { 0 };
        [8 * setup.spec.rope.frequencies.len(), fresh].map(|bytes| bytes * setup.limits.rows)
    }

    pub(super) fn new(core: &Core, setup: &AttentionSetup, kernels: &Kernels) -> Result<Self> {
        let [cos_sin, fresh] = Self::scratch(setup).map(|bytes| core.stream.zeroed("a step's keys and angles", bytes));
        let finish =
            if setup.mla().is_ok() { None } else { Some([kernels.get("keep_window")?, kernels.get("gate_heads")?]) };
        Ok(Self {
            finish,
            fresh: fresh?,
            compute_cos_sin: kernels.get("compute_cos_sin")?,
            store: kernels.get("store")?,
            rotate: setup.mla().ok().map(|_| kernels.get("rotate_queries")).transpose()?,
            frequencies: weights::floats(&core.stream, setup.spec.rope.frequencies.iter().copied())?,
            cos_sin: cos_sin?,
            setup: setup.clone(),
        })
    }

    /// It is the first thing in every pass.
    pub(in crate::cuda) fn compute_cos_sin(&self, core: &Core, batch: &Batch) -> Result<()> {
        let grid = [(batch.rows * self.frequencies.len).div_ceil(THREADS), 1, 1];
        let (frequencies, cos_sin) = (self.frequencies.buffer.address, self.cos_sin.address);
        let [heights, widths] = core.setup.spec.rope_sections.unwrap_or_default();
        core.stream.launch(
            &self.compute_cos_sin,
            grid,
            &[&batch.row_table, &batch.rows, &frequencies, &cos_sin, &batch.rotary, &heights, &widths],
        )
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
        let width = self.setup.spec.heads * gqa.query_pitch() + 2 * gqa.kv_heads * gqa.head_size;
        let (qkv, bias) = (qkv.input(width)?, address(options.bias, width)?);
        let [query_norm, key_norm] =
            [0, 1].map(|which| address(options.head_norms.map(|norms| norms[which]), gqa.head_size));
        let (cos_sin, cache) = (self.cos_sin.address, self.rows_of(core, layer)?);
        core.stream.launch(
            &self.store,
            [batch.rows, (heads * head_lanes(&self.setup)).div_ceil(THREADS), 1],
            &[
                &batch.row_table,
                &qkv,
                &bias,
                &query_norm?,
                &key_norm?,
                &cos_sin,
                &cache,
                &batch.faults,
                &core.states(batch, layer)?,
                &batch.decodes,
            ],
        )
    }

    /// Where a layer's rows are written: its pages, or else the room for a window's new rows.
    pub(super) fn rows_of(&self, core: &Core, layer: usize) -> Result<Address> {
        if self.setup.ring > 0 { Ok(self.fresh.address) } else { Ok(core.cache(layer, 0)?.base) }
    }

    /// What follows GQA's attention.
    pub(super) fn finish_gqa(&self, core: &Core, batch: &Batch, layer: usize, qkv: Rows, out: Rows) -> Result<()> {
        let (Some([keep, gate]), gqa) = (&self.finish, self.setup.spec.gqa()?) else { return Ok(()) };
        if gqa.window.is_some() {
            let (grid, states) = ([batch.rows - batch.decodes, 1, 1], core.states(batch, layer)?);
            core.stream.launch(keep, grid, &[&batch.row_table, &states, &batch.decodes, &self.fresh.address])?;
        }
        if gqa.gated {
            let blocks = (self.setup.spec.heads * gqa.head_size).div_ceil(VECTOR * THREADS);
            core.stream.launch(gate, [batch.rows, blocks, 1], &[&qkv, &out])?;
        }
        Ok(())
    }

    /// Describes the rows to cache, which are the last columns of `projected`.
    pub(in crate::cuda) fn fresh_latents(
        &self,
        core: &Core,
        batch: &Batch,
        layer: usize,
        projected: &Tensor,
        norm: &Vector,
    ) -> Result<FreshLatents> {
        let mla = self.setup.mla()?;
        let width = mla.latent + mla.rope;
        Ok(FreshLatents {
            table: batch.row_table,
            rows: batch.rows,
            projected: projected.input(width)?.at(0, projected.width - width),
            norm: norm.sized(mla.latent)?,
            cache: core.cache(layer, 0)?.base,
            faults: batch.faults,
        })
    }

    pub(in crate::cuda) fn store_latents(&self, core: &Core, fresh: &FreshLatents) -> Result<()> {
        core.stream.launch(&self.store, [fresh.rows.div_ceil(LATENT_ROWS), 1, 1], &[fresh, &self.cos_sin.address])
    }
}
