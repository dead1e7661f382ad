//! All that one attention spec needs. In dense attention decodes read the pages in place, and chunks read keys that
//! were laid out for them first.

use super::{
    absorb::Absorber,
    chunks::ChunkAttention,
    decode::DecodeAttention,
    setup::{AttentionSetup, Keys},
    sparse::{Sparse, Stage},
    store::{CacheWriter, FreshLatents},
};
use crate::{
    Error, IndexQueries, Result,
    cuda::{
        batch::{AttentionPlan, Batch},
        compile::{Source, Target},
        core::Core,
        driver::{Buffer, Kernels},
        tables::{SequenceRows, Tables},
        tensor::{Plain, Rows, Tensor, Vector},
    },
};

pub(in crate::cuda) struct Attention {
    setup: AttentionSetup,
    pub(in crate::cuda) writer: CacheWriter,
    decode: DecodeAttention,
    chunks: ChunkAttention,
    /// Only for MLA.
    absorber: Option<Absorber>,
    sparse: Option<Sparse>,
    /// The decodes' queries and results in the latent's space.
    absorbed: Buffer,
    mixed: Buffer,
}

impl Attention {
    pub(in crate::cuda) fn sources(setup: &AttentionSetup, target: Target) -> Result<Vec<Source>> {
        setup.check()?;
        let mut sources = vec![
            CacheWriter::source(setup),
            DecodeAttention::source(setup, target),
            ChunkAttention::source(setup, target)?,
        ];
        if setup.mla().is_ok() {
            sources.push(Absorber::source(setup));
        }
        if let Ok(indexer) = setup.spec.indexer() {
            sources.extend(Sparse::sources(setup, indexer, target)?);
        }
        Ok(sources.into_iter().map(|source| setup.define(source)).collect())
    }

    /// The size of each buffer that `new` allocates.
    pub(in crate::cuda) fn scratch(setup: &AttentionSetup) -> Vec<usize> {
        let mut sizes = Vec::from(CacheWriter::scratch(setup));
        sizes.extend(setup.latent_widths().map(|width| 2 * setup.limits.sequences * width));
        sizes.extend(DecodeAttention::scratch(setup).into_iter().chain(ChunkAttention::scratch(setup)));
        if let Ok(indexer) = setup.spec.indexer() {
            sizes.extend(Sparse::scratch(setup, indexer));
        }
        sizes
    }

    /// The most that [`Attention::plan`] adds to a step's tables.
    pub(in crate::cuda) fn table_words(setup: &AttentionSetup) -> usize {
        DecodeAttention::table_words(setup) + ChunkAttention::table_words(setup) + Sparse::table_words(setup)
    }

    pub(in crate::cuda) fn new(core: &Core, setup: AttentionSetup, kernels: &Kernels) -> Result<Self> {
        let [absorbed, mixed] = setup
            .latent_widths()
            .map(|width| core.stream.zeroed("absorbed attention", 2 * setup.limits.sequences * width));
        let writer = CacheWriter::new(core, &setup, kernels)?;
        let absorber = setup.mla().ok().map(|_| Absorber::new(&setup, writer.cos_sin.address, kernels)).transpose()?;
        let sparse = match (setup.spec.indexer(), &absorber) {
            (Ok(indexer), Some(absorber)) => {
                Some(Sparse::new(core, &setup, indexer, absorber, writer.cos_sin.address, kernels)?)
            }
            _ => None,
        };
        let (decode, chunks) =
            (DecodeAttention::new(core, &setup, kernels)?, ChunkAttention::new(core, &setup, kernels)?);
        Ok(Self { setup, writer, decode, chunks, absorber, sparse, absorbed: absorbed?, mixed: mixed? })
    }

    /// The decodes are padded to `rows`.
    pub(in crate::cuda) fn plan(
        &self,
        decodes: &[SequenceRows],
        rows: usize,
        chunks: &[SequenceRows],
        tables: &mut Tables,
    ) -> AttentionPlan {
        let splits = self.decode.plan(decodes, rows, chunks, tables);
        let (passes, segments) = self.chunks.plan(chunks, tables);
        let masked = self.sparse.as_ref().is_some_and(|sparse| sparse.prefers_masks(chunks));
        let widened = self.sparse.as_ref().filter(|_| !masked).and_then(|sparse| sparse.plan_widening(chunks, tables));
        AttentionPlan { splits, passes, segments, masked, widened }
    }

    pub(in crate::cuda) fn sparse(&self) -> Result<&Sparse> {
        self.sparse.as_ref().ok_or_else(|| Error::Unsupported("this layer's attention is not sparse".into()))
    }

    pub(in crate::cuda) fn gqa(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        queries: &Tensor,
        sinks: Option<&Vector>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (heads, gqa) = (self.setup.spec.heads, self.setup.spec.gqa()?);
        let (queries, out) = (queries.input(heads * gqa.query_pitch())?, out.output(heads * gqa.head_size)?);
        if sinks.is_some() != gqa.sinks {
            return Err(Error::Unsupported("a layer's sinks are not as its spec says".into()));
        }
        let sinks = sinks.map_or(Ok(0), |sinks| sinks.sized(heads))?;
        let keys = Keys { layer, rows: self.writer.rows_of(core, layer)?, sinks, masks: 0 };
        self.decode.attend(core, batch, keys, queries, out)?;
        self.chunks.attend(core, batch, keys, queries, None, out)?;
        self.writer.finish_gqa(core, batch, layer, queries, out)
    }

    fn latents(&self, core: &Core, layer: usize) -> Result<Keys> {
        Ok(Keys { layer, rows: self.writer.rows_of(core, layer)?, sinks: 0, masks: 0 })
    }

    fn latent_rows(&self) -> [Rows; 2] {
        let [absorbed, mixed] = self.setup.latent_widths();
        [Rows::new(self.absorbed.address, absorbed), Rows::new(self.mixed.address, mixed)]
    }

    /// The decodes' attention on the queries that [`Attention::mla`] last absorbed.
    pub(in crate::cuda) fn attend_absorbed(&self, core: &Core, batch: &Batch, layer: usize) -> Result<()> {
        let [absorbed, mixed] = self.latent_rows();
        self.decode.attend(core, batch, self.latents(core, layer)?, absorbed, mixed)
    }

    /// It first caches the `fresh` rows, if there are any.
    pub(in crate::cuda) fn mla(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        (queries, mut fresh): (&Tensor, Option<FreshLatents>),
        up: &Plain,
        out: &mut Tensor,
    ) -> Result<()> {
        let (mla, heads) = (self.setup.mla()?, self.setup.spec.heads);
        let absorber = self.absorber.as_ref().expect("MLA has an absorber");
        let (queries, out) = (queries.input(heads * (mla.nope + mla.rope))?, out.output(heads * mla.value)?);
        let [absorbed, mixed] = self.latent_rows();
        // Absorbing reaches only the decodes.
        if let Some(fresh) = fresh.take_if(|_| batch.rows > batch.decodes) {
            self.writer.store_latents(core, &fresh)?;
        }
        absorber.absorb(core, 0..batch.decodes, queries, up, absorbed, fresh.as_ref())?;
        let keys = self.latents(core, layer)?;
        let attend_decodes = |core: &Core| self.decode.attend_pieces(core, batch, keys, absorbed, mixed);
        let attend_chunks = |core: &mut Core| {
            self.writer.rotate_queries(core, batch.decodes..batch.rows, queries)?;
            self.chunks.attend(core, batch, keys, queries, Some(up), out)
        };
        let pieces = if self.decode.runs_beside_chunks() && (1..batch.rows).contains(&batch.decodes) {
            core.side_by_side(attend_decodes, attend_chunks)?
        } else {
            let pieces = attend_decodes(core)?;
            attend_chunks(core)?;
            pieces
        };
        if absorber.merges(core, batch.decodes) {
            return absorber.unabsorb_pieces(core, batch.decodes, &pieces, up, out);
        }
        self.decode.merge(core, batch, &pieces)?;
        absorber.unabsorb(core, batch.decodes, mixed, up, out)
    }

    /// Chunks near their sequences' starts attend in the expanded form, with their selections as masks.
    pub(in crate::cuda) fn sparse_mla(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        (queries, index): (&Tensor, Option<IndexQueries<'_, Tensor>>),
        up: &Plain,
        out: &mut Tensor,
    ) -> Result<()> {
        let sparse = self.sparse()?;
        let operands = sparse.operands(batch, layer, queries, index, up, out)?;
        let plan = &batch.attention[self.setup.index];
        if let Some(pages) = &plan.widened {
            sparse.run(core, &operands, 0..batch.decodes, &Stage::ALL)?;
            return sparse.run_widened(core, operands, pages, self.chunks.spare_rows());
        }
        if !plan.masked {
            return sparse.run(core, &operands, 0..batch.rows, &Stage::ALL);
        }
        sparse.run(core, &operands, 0..batch.decodes, &Stage::ALL)?;
        sparse.run(core, &operands, batch.decodes..batch.rows, &[Stage::Score, Stage::Mask])?;
        self.writer.rotate_queries(core, batch.decodes..batch.rows, operands.queries)?;
        let keys = Keys { masks: sparse.masks(), ..self.latents(core, layer)? };
        self.chunks.attend(core, batch, keys, operands.queries, Some(up), operands.out)
    }
}
