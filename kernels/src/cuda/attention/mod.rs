//! Dense attention. Decodes read the pages in place, and chunks read keys that were laid out for them first.

mod absorb;
mod chunks;
mod decode;
mod plan;

use baton_geometry::Attention as Kind;

pub(super) use absorb::Absorber;
pub(super) use chunks::Passes;
pub(super) use decode::{Splits, Tile};

use self::{chunks::ChunkAttention, decode::DecodeAttention};
use super::{
    Batch, Core,
    batch::{SequenceRows, Tables},
    compile::{Source, Target},
    driver::{Buffer, Kernels},
    matrix::Matrix,
    setup::Setup,
    tensor::{Rows, Tensor},
};
use crate::{Error, Result};

pub(super) struct Attention {
    decode: DecodeAttention,
    chunks: ChunkAttention,
    /// The decodes' queries and results in the latent's space.
    absorbed: Buffer,
    mixed: Buffer,
}

/// The widths of a row of `absorbed` and of `mixed`.
pub(super) fn latent_widths(setup: &Setup) -> [usize; 2] {
    setup.mla().map_or([0; 2], |mla| [mla.latent + mla.rope, mla.latent].map(|head| setup.geometry.heads * head))
}

impl Attention {
    pub(super) fn sources(setup: &Setup, target: Target) -> Result<Vec<Source>> {
        let sources = [DecodeAttention::source(setup, target), ChunkAttention::source(setup, target)?];
        let sources = sources.into_iter().chain(setup.mla().ok().map(|_| Absorber::source()));
        Ok(sources.map(|source| setup.define_attention(source)).collect())
    }

    pub(super) fn scratch(setup: &Setup) -> impl Iterator<Item = usize> {
        let own = latent_widths(setup).map(|width| 2 * setup.limits.sequences * width);
        own.into_iter().chain(DecodeAttention::scratch(setup)).chain(ChunkAttention::scratch(setup))
    }

    /// The most that [`Attention::plan`] adds to a step's tables.
    pub(super) fn table_words(setup: &Setup) -> usize {
        DecodeAttention::table_words(setup) + ChunkAttention::table_words(setup)
    }

    pub(super) fn new(core: &Core, kernels: &Kernels) -> Result<Self> {
        let [absorbed, mixed] = latent_widths(&core.setup)
            .map(|width| core.stream.zeroed("absorbed attention", 2 * core.setup.limits.sequences * width));
        let (decode, chunks) = (DecodeAttention::new(core, kernels)?, ChunkAttention::new(core, kernels)?);
        Ok(Self { decode, chunks, absorbed: absorbed?, mixed: mixed? })
    }

    pub(super) fn plan(
        &self,
        decodes: &[SequenceRows],
        rows: usize,
        chunks: &[SequenceRows],
        tables: &mut Tables,
    ) -> (Splits, Passes) {
        (self.decode.plan(decodes, rows, tables), self.chunks.plan(chunks, tables))
    }

    pub(super) fn gqa(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        queries: &Tensor,
        out: &mut Tensor,
    ) -> Result<()> {
        let Kind::Gqa(gqa) = core.setup.geometry.attention else {
            return Err(Error::Unsupported("this operation needs a model with grouped-query attention".into()));
        };
        let width = core.setup.geometry.heads * gqa.head_size;
        let (queries, out) = (queries.input(width)?, out.output(width)?);
        core.rotate_queries(batch, 0..batch.rows, queries)?;
        self.decode.attend(core, batch, layer, queries, out)?;
        self.chunks.attend(core, batch, layer, queries, None, out)
    }

    /// Repeats the decodes' attention on the queries that [`Attention::mla`] last absorbed, so that it can be timed.
    pub(super) fn attend_absorbed(&self, core: &Core, batch: &Batch, layer: usize) -> Result<()> {
        let [absorbed, mixed] = latent_widths(&core.setup);
        let (absorbed, mixed) = (Rows::new(self.absorbed.address, absorbed), Rows::new(self.mixed.address, mixed));
        self.decode.attend(core, batch, layer, absorbed, mixed)
    }

    pub(super) fn mla(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        queries: &Tensor,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        let (mla, heads, up) = (core.setup.mla()?, core.setup.geometry.heads, up.plain()?);
        let (queries, out) = (queries.input(heads * (mla.nope + mla.rope))?, out.output(heads * mla.value)?);
        let [absorbed, mixed] = latent_widths(&core.setup);
        let (absorbed, mixed) = (Rows::new(self.absorbed.address, absorbed), Rows::new(self.mixed.address, mixed));
        core.absorb(batch, 0..batch.decodes, queries, up, absorbed)?;
        self.decode.attend(core, batch, layer, absorbed, mixed)?;
        core.unabsorb(batch.decodes, mixed, up, out)?;
        core.rotate_queries(batch, batch.decodes..batch.rows, queries)?;
        self.chunks.attend(core, batch, layer, queries, Some(up), out)
    }
}
