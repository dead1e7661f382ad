//! One attention layer whose pool is full of random rows.

use baton_geometry::{Attention, Geometry, Mla, Rope, Values, Weight};
use baton_pages::{CacheDtype, PAGE_TOKENS, PageId, Token, mix, pages_for};
use baton_protocol::{Scheduled, Step};

use super::{INDEXER, LATENT, NOPE, ROPE, VALUE, Work, stopwatch::Stopwatch};
use crate::{
    Device, Error, Limits, Result, SparseQueries,
    cuda::{
        Batch, Cuda, Matrix, Tensor,
        sparse::{Sparse, Stage},
    },
};

/// V3.2's own context, so that scratch memory and slabs are as they are in serving.
pub(super) const LIMITS: Limits = Limits { rows: 4096, sequences: 128, context: 163_840 };
/// Enough for the largest work, with no page shared.
const PAGES: usize = 32_768;
const VOCAB: usize = 4096;

pub(super) struct Rig {
    pub(super) heads: usize,
    pub(super) dtype: CacheDtype,
    device: Cuda,
    stopwatch: Stopwatch,
    up: Matrix,
    /// Random rows for each token, and the tensors that they are embedded in: queries, index queries and index keys.
    inputs: [(Matrix, Tensor); 3],
    out: Tensor,
}

fn geometry(heads: usize) -> Geometry {
    let frequencies = (0..ROPE / 2).map(|pair| 10_000f32.powf(-2.0 * pair as f32 / ROPE as f32)).collect();
    let mla = Mla { query_rank: None, latent: LATENT, nope: NOPE, rope: ROPE, value: VALUE, indexer: Some(INDEXER) };
    Geometry {
        layers: 1,
        hidden: LATENT,
        vocab: VOCAB,
        norm_eps: 1e-6,
        tied_head: false,
        heads,
        attention: Attention::Mla(mla),
        softmax_scale: ((NOPE + ROPE) as f32).sqrt().recip(),
        rope: Rope { frequencies, amplitude: 1.0, interleaved: true },
        dense_width: LATENT,
        moe: None,
    }
}

fn random(rows: usize, columns: usize, mean: f32, deviation: f32) -> Weight {
    Weight { rows, columns, values: Values::Random { seed: mix(rows as u64, columns as u64), mean, deviation } }
}

fn tokens(seed: usize, count: usize) -> Vec<Token> {
    (0..count).map(|index| (mix(seed as u64, index as u64) % VOCAB as u64) as Token).collect()
}

/// The work as a step, on shuffled pages.
fn step(Work { sequences, queries, context }: Work) -> Step {
    let mut pool: Vec<PageId> = (0..PAGES as PageId).collect();
    pool.sort_by_cached_key(|&page| mix(0, page.into()));
    let mut step = Step::default();
    for (sequence, pages) in pool.chunks(pages_for(context)).take(sequences).enumerate() {
        let (tokens, start, pages) = (tokens(PAGES + sequence, queries), context - queries, pages.to_vec());
        step.sequences.push(match tokens[..] {
            [token] => Scheduled::decode(token, start, pages),
            _ => Scheduled::prefill(&tokens, 0, start, pages),
        });
    }
    step
}

/// Runs `measure` inside a step.
fn within(device: &mut Cuda, work: Work, measure: impl FnOnce(&mut Cuda, &Batch) -> Result<f64>) -> Result<f64> {
    let mut seconds = 0.0;
    device.step(&step(work), |device, batch| measure(device, batch).map(|measured| seconds = measured))?;
    Ok(seconds)
}

impl Rig {
    pub(super) fn new(ordinal: usize, heads: usize, dtype: CacheDtype) -> Result<Self> {
        let mut device = Cuda::new(ordinal, &geometry(heads), dtype, LIMITS, false)?;
        device.allocate_pool(PAGES)?;
        let mut input = |width| Ok((device.load_matrix(&[random(VOCAB, width, 0.0, 1.0)])?, device.tensor(width)?));
        let widths = [heads * (NOPE + ROPE), INDEXER.heads * INDEXER.head_size, INDEXER.head_size + INDEXER.heads];
        let [queries, index_queries, index]: [Result<_>; 3] = widths.map(&mut input);
        let mut rig = Self {
            heads,
            dtype,
            stopwatch: Stopwatch::new(&device.core.stream)?,
            up: device.load_matrix(&[random(heads * (NOPE + VALUE), LATENT, 0.0, (LATENT as f32).sqrt().recip())])?,
            inputs: [queries?, index_queries?, index?],
            out: device.tensor(heads * VALUE)?,
            device,
        };
        rig.fill_pool().map(|()| rig)
    }

    /// Caches a random token in every slot, as a model would.
    fn fill_pool(&mut self) -> Result<()> {
        let Self { device, inputs: [.., (index_table, index)], out: latents, .. } = self;
        let latent_table = device.load_matrix(&[random(VOCAB, LATENT + ROPE, 0.0, 1.0)])?;
        let mut vector = |len, mean| device.load_vector(&random(1, len, mean, 0.1));
        let (norm, index_norm) = (vector(LATENT, 1.0)?, vector(INDEXER.head_size, 1.0)?);
        let index_bias = vector(INDEXER.head_size, 0.0)?;
        for (seed, pages) in Vec::from_iter(0..PAGES as PageId).chunks(LIMITS.rows / PAGE_TOKENS).enumerate() {
            let chunk = Scheduled::prefill(&tokens(seed, LIMITS.rows), 0, 0, pages.to_vec());
            device.step(&vec![chunk].into(), |device, batch| {
                device.embed(batch, &latent_table, latents)?;
                device.store_latent(batch, 0, latents, &norm)?;
                device.embed(batch, index_table, index)?;
                device.store_index_key(batch, 0, index, &index_norm, &index_bias)
            })?;
        }
        Ok(())
    }

    pub(super) fn row_bytes(&self) -> Result<usize> {
        Ok(self.device.core.cache(0, 0)?.row_bytes)
    }

    pub(super) fn indexer_bytes(&self) -> usize {
        Sparse::indexer_bytes(&self.device.core.setup, INDEXER)
    }

    pub(super) fn time_sparse(&mut self, work: Work, stages: &[Stage]) -> Result<f64> {
        let Self { device, stopwatch, up, inputs, out, .. } = self;
        within(device, work, |device, batch| {
            inputs.iter_mut().try_for_each(|(table, tensor)| device.embed(batch, table, tensor))?;
            let ([(_, attention), (_, index), (_, head_weights)], Cuda { core, sparse, .. }) = (inputs, device);
            let sparse = sparse.as_ref().ok_or_else(|| Error::Unsupported("this model has no indexer".into()))?;
            let queries = SparseQueries { attention, index, head_weights };
            let operands = sparse.operands(&core.setup, batch, 0, queries, up, out)?;
            sparse.run(core, &operands, &Stage::ALL)?;
            stopwatch.time(core, |core| &core.stream, |core| sparse.run(core, &operands, stages))
        })
    }

    /// Absorbed queries in and weighted latents out, as other libraries' kernels are timed.
    pub(super) fn time_dense(&mut self, work: Work) -> Result<f64> {
        let Self { device, stopwatch, up, inputs: [(table, queries), ..], out, .. } = self;
        within(device, work, |device, batch| {
            device.embed(batch, table, queries)?;
            device.attend_mla(batch, 0, queries, up, out)?;
            stopwatch.time(
                &mut device.core,
                |core| &core.stream,
                |core| device.attention.attend_absorbed(core, batch, 0),
            )
        })
    }
}
