//! One attention layer whose pool is full of random rows.

use baton_pages::{CacheDtype, PAGE_TOKENS, PageId, Token, mix, pages_for};
use baton_protocol::{Scheduled, Step};
use baton_weights::{Values, Weight};

use super::stopwatch::Stopwatch;
use crate::{
    AttentionKind, AttentionSpec, Device, DeviceSpec, IndexQueries, Indexer, Limits, Mla, Result, Rope,
    cuda::{attention::Stage, batch::Batch, matrix::Matrix, open::Cuda, tensor::Tensor},
};

pub(super) const LATENT: usize = 512;
pub(super) const NOPE: usize = 128;
pub(super) const ROPE: usize = 64;
pub(super) const VALUE: usize = 128;
pub(super) const INDEXER: Indexer =
    Indexer { heads: 64, head_size: 128, top_k: 2048, rope_interleaved: false, power_of_two_scales: true };

/// Sequences whose last `queries` tokens attend, the last of them to `context` tokens.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub sequences: usize,
    pub queries: usize,
    pub context: usize,
}

impl Work {
    pub(super) const fn decode(sequences: usize, context: usize) -> Self {
        Self { sequences, queries: 1, context }
    }
}

/// V3.2's own context, so that scratch memory and slabs are as they are in serving.
pub(super) const LIMITS: Limits = Limits { rows: 4096, sequences: 128, context: 163_840, batch_invariant: false };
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

fn spec(heads: usize) -> DeviceSpec {
    let frequencies = (0..ROPE / 2).map(|pair| 10_000f32.powf(-2.0 * pair as f32 / ROPE as f32)).collect();
    let attention = AttentionSpec {
        heads,
        kind: AttentionKind::Mla(Mla { latent: LATENT, nope: NOPE, rope: ROPE, value: VALUE, indexer: Some(INDEXER) }),
        softmax_scale: ((NOPE + ROPE) as f32).sqrt().recip(),
        rope: Rope { frequencies, amplitude: 1.0, interleaved: true },
        norm_eps: 1e-6,
    };
    let mut spec = DeviceSpec { vocab: VOCAB, ..DeviceSpec::default() };
    spec.add_layer(&attention, true);
    spec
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
        let mut device = Cuda::new(ordinal, &spec(heads), dtype, LIMITS, false)?;
        device.allocate_pool(PAGES, 0)?;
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
                device.embed(batch, &latent_table, 1.0, latents)?;
                device.store_latent(batch, 0, latents, &norm)?;
                device.embed(batch, index_table, 1.0, index)?;
                device.store_index_key(batch, 0, index, &index_norm, &index_bias)
            })?;
        }
        Ok(())
    }

    pub(super) fn row_bytes(&self) -> Result<usize> {
        Ok(self.device.core.cache(0, 0)?.row_bytes)
    }

    pub(super) fn indexer_bytes(&self) -> Result<usize> {
        Ok(self.device.attention[0].sparse()?.indexer_bytes())
    }

    pub(super) fn time_sparse(&mut self, work: Work, stages: &[Stage]) -> Result<f64> {
        let Self { device, stopwatch, up, inputs, out, .. } = self;
        within(device, work, |device, batch| {
            inputs.iter_mut().try_for_each(|(table, tensor)| device.embed(batch, table, 1.0, tensor))?;
            let ([(_, queries), (_, index), (_, head_weights)], (core, attention)) = (inputs, device.layer(0)?);
            let (sparse, index) = (attention.sparse()?, IndexQueries { queries: index, head_weights });
            let operands = sparse.operands(batch, 0, queries, Some(index), up.plain()?, out)?;
            sparse.run(core, &operands, 0..batch.rows, &Stage::ALL)?;
            stopwatch.time(core, |core| &core.stream, |core| sparse.run(core, &operands, 0..batch.rows, stages))
        })
    }

    /// Absorbed queries in and weighted latents out, as other libraries' kernels are timed.
    pub(super) fn time_dense(&mut self, work: Work) -> Result<f64> {
        let Self { device, stopwatch, up, inputs: [(table, queries), ..], out, .. } = self;
        within(device, work, |device, batch| {
            device.embed(batch, table, 1.0, queries)?;
            device.attend_mla(batch, 0, queries, up, out)?;
            let (core, attention) = device.layer(0)?;
            stopwatch.time(core, |core| &core.stream, |core| attention.attend_absorbed(core, batch, 0))
        })
    }
}
