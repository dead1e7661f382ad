//! One sparse layer with the same random inputs on either device. Every input is exact in bf16.

use std::sync::Arc;

use baton_pages::{CacheDtype, PAGE_TOKENS, PageId, Pool, Span, mix, pages_for};
use baton_protocol::{Scheduled, Step};
use baton_weights::{Dtype, Values, Weight};
use half::bf16;

use crate::{AttentionKind, AttentionSpec, Device, DeviceSpec, Indexer, Limits, Mla, Result, Rope};

pub(super) const LIMITS: Limits = Limits { rows: 700, sequences: 48, context: 20_000, batch_invariant: false };
/// Not the first, so that a layer's offset matters.
pub(super) const LAYER: usize = 1;
/// A prime, so that stepping through the pool by any stride shuffles it.
const PAGES: usize = 503;
const TOKENS: usize = 127;
pub(super) const INDEX_SIZE: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) heads: usize,
    pub(super) latent: usize,
    pub(super) rope: usize,
    pub(super) indexer: Indexer,
    pub(super) dtype: CacheDtype,
    /// Past tokens draw their index keys from this many. With few, scores tie.
    pub(super) distinct_keys: u64,
}

impl Shape {
    pub(super) fn mla(self) -> Mla {
        Mla { latent: self.latent, nope: 32, rope: self.rope, value: 32, indexer: Some(self.indexer) }
    }

    /// Layer 0 has no index keys, so that a layer's place in the pool is no multiple of anything.
    pub(super) fn spec(self) -> DeviceSpec {
        let frequencies = (0..self.rope / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / self.rope as f32)).collect();
        let attention = AttentionSpec {
            heads: self.heads,
            kind: AttentionKind::Mla(self.mla()),
            softmax_scale: 0.15,
            rope: Rope { frequencies, amplitude: 1.1, interleaved: true },
            norm_eps: 1e-6,
        };
        let mut spec = DeviceSpec { vocab: TOKENS, ..DeviceSpec::default() };
        spec.add_layer(&attention, false);
        spec.add_layer(&attention, true);
        spec
    }
}

/// Sequences decode at the given positions, and chunks are `(start, length)`. No two share a page.
pub(super) fn step(seed: u64, decodes: &[usize], chunks: &[(usize, usize)]) -> Step {
    let mut pool = (0..PAGES).map(|page| ((page + 1) * (37 + seed as usize) % PAGES) as PageId);
    let mut pages = |end| (0..pages_for(end)).map(|_| pool.next().unwrap()).collect();
    let mut tokens = (0..).map(|index| (mix(seed, index) % TOKENS as u64) as u32);
    let mut step = Step::default();
    for &position in decodes {
        step.sequences.push(Scheduled::decode(tokens.next().unwrap(), position, pages(position + 1)));
    }
    for &(start, len) in chunks {
        let tokens = Vec::from_iter(tokens.by_ref().take(len));
        step.sequences.push(Scheduled::prefill(&tokens, 0, start, pages(start + len)));
    }
    step
}

/// Each row's position, and its sequence's pages.
pub(super) fn rows(step: &Step) -> Vec<(usize, &[PageId])> {
    step.attention_runs().flat_map(|(positions, pages)| positions.map(move |position| (position, pages))).collect()
}

pub(super) fn slot(pages: &[PageId], position: usize) -> usize {
    pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

/// A copy of the layer's latent pages and of its index pages.
#[derive(Clone, PartialEq)]
pub(super) struct Pages {
    latents: Vec<u8>,
    pub(super) index: Vec<u8>,
}

impl Pages {
    /// Random rows for the positions before the step, and NaN in every other slot.
    pub(super) fn before(shape: Shape, step: &Step) -> Self {
        let noise = |seed: u64, at: usize| Values::random(seed, 0.0, 1.0, at as u64);
        let values = |seed, count| (0..count).flat_map(move |at| bf16::from_f32(noise(seed, at)).to_le_bytes());
        // Any code but NaN, most of them large, as quantising makes them.
        let code = |bits: u64| (bits as u8 & 0x80) | (126 - ((bits >> 8) % 127 * ((bits >> 32) % 4 + 1) / 4) as u8);
        let codes = |seed, count| (0..count as u64).map(move |at| code(mix(seed, at)));
        let scale = |seed, at| (0.008 + 0.002 * noise(seed, at)).to_le_bytes();
        let latent = |seed| match shape.dtype {
            CacheDtype::Fp8 => {
                let scales = (1000..1004).flat_map(|at| scale(seed, at));
                codes(seed, shape.latent).chain(scales).chain(values(seed, shape.rope)).collect()
            }
            _ => Vec::from_iter(values(seed, shape.latent + shape.rope)),
        };
        let (row_bytes, slots) = (latent(0).len(), PAGES * PAGE_TOKENS);
        let mut pages = Self { latents: vec![0xff; slots * row_bytes], index: vec![0xff; slots * (INDEX_SIZE + 4)] };
        for &Scheduled { start, pages: ref own, .. } in &step.sequences {
            for slot in (0..start).map(|position| slot(own, position)) {
                pages.latents[slot * row_bytes..][..row_bytes].copy_from_slice(&latent(slot as u64));
                let key = mix(1, slot as u64) % shape.distinct_keys;
                pages.set_key(slot, &Vec::from_iter(codes(!key, INDEX_SIZE)), scale(key, 0));
            }
        }
        pages
    }

    /// Where a slot's codes and its scale start.
    fn key_offsets(slot: usize) -> [usize; 2] {
        let (page, row) = (slot / PAGE_TOKENS * PAGE_TOKENS * (INDEX_SIZE + 4), slot % PAGE_TOKENS);
        [page + row * INDEX_SIZE, page + PAGE_TOKENS * INDEX_SIZE + 4 * row]
    }

    pub(super) fn key(&self, slot: usize) -> (&[u8], [u8; 4]) {
        let [codes, scale] = Self::key_offsets(slot);
        (&self.index[codes..][..INDEX_SIZE], self.index[scale..].as_chunks().0[0])
    }

    pub(super) fn set_key(&mut self, slot: usize, codes: &[u8], scale: [u8; 4]) {
        let [codes_at, scale_at] = Self::key_offsets(slot);
        self.index[codes_at..][..INDEX_SIZE].copy_from_slice(codes);
        self.index[scale_at..][..4].copy_from_slice(&scale);
    }

    pub(super) fn key_values(&self, slot: usize) -> Vec<f32> {
        let (codes, scale) = self.key(slot);
        let value = |&code: &u8| f32::from_bits(u32::from(code & 0x80) << 24 | u32::from(code & 0x7f) << 20);
        codes.iter().map(|code| value(code) * 2f32.powi(120) * f32::from_le_bytes(scale)).collect()
    }

    pub(super) fn write(&self, pool: &dyn Pool) {
        for (span, bytes) in self.spans(pool).into_iter().zip([&self.latents, &self.index]) {
            pool.write(&[span], bytes).unwrap();
        }
    }

    pub(super) fn read(mut self, pool: &dyn Pool) -> Self {
        for (span, bytes) in self.spans(pool).into_iter().zip([&mut self.latents, &mut self.index]) {
            pool.read(&[span], bytes).unwrap();
        }
        self
    }

    fn spans(&self, pool: &dyn Pool) -> [Span; 2] {
        let mut buffers = pool.buffers().iter().filter(|buffer| buffer.layer == LAYER);
        [&self.latents, &self.index].map(|bytes| Span { address: buffers.next().unwrap().base, len: bytes.len() })
    }
}

fn exact(seed: u64, rows: usize, columns: usize, mean: f32, deviation: f32) -> Weight {
    let value = |at| bf16::from_f32(Values::random(seed, mean, deviation, at as u64)).to_le_bytes();
    let bytes = Vec::from_iter((0..rows * columns).flat_map(value)).into();
    Weight { rows, columns, values: Values::Stored { dtype: Dtype::Bf16, bytes } }
}

/// Everything of a layer but its device.
pub(super) struct Layer<D: Device> {
    pub(super) pool: Arc<dyn Pool>,
    pub(super) up: D::Matrix,
    /// Makes an output of zeros from queries.
    pub(super) eraser: D::Matrix,
    /// Queries, index queries, `[latent | rope key]`, and the output.
    pub(super) tensors: [D::Tensor; 4],
    /// `[index key | head weights]`, which is as wide as a product makes it: no multiple of anything.
    pub(super) index: D::Tensor,
    tables: [D::Matrix; 3],
    /// Picks the index's values out of the latent's, which rounds nothing.
    picker: D::Matrix,
    norms: [D::Vector; 3],
}

impl<D: Device> Layer<D> {
    pub(super) fn new(device: &mut D, shape: Shape) -> Result<Self> {
        let (Shape { heads, latent, rope, indexer, .. }, Mla { nope, value, .. }) = (shape, shape.mla());
        let (cached, index) = (latent + rope, INDEX_SIZE + indexer.heads);
        let widths = [heads * (nope + rope), indexer.heads * INDEX_SIZE, cached, heads * value];
        let one = |at| bf16::from_f32(f32::from(at % cached == at / cached)).to_le_bytes();
        let picker =
            Values::Stored { dtype: Dtype::Bf16, bytes: Vec::from_iter((0..index * cached).flat_map(one)).into() };
        Ok(Self {
            pool: device.allocate_pool(PAGES, 0)?,
            up: device.load_matrix(&[exact(4, heads * (nope + value), latent, 0.0, (latent as f32).sqrt().recip())])?,
            eraser: device.load_matrix(&[exact(0, heads * value, 8, 0.0, 0.0)])?,
            tensors: widths.map(|width| device.tensor(width).unwrap()),
            index: device.tensor(index)?,
            tables: [0, 1, 2].map(|at| device.load_matrix(&[exact(at as u64, TOKENS, widths[at], 0.1, 1.5)]).unwrap()),
            picker: device.load_matrix(&[Weight { rows: index, columns: cached, values: picker }])?,
            norms: [(5, latent, 1.0), (6, INDEX_SIZE, 1.0), (7, INDEX_SIZE, 0.0)]
                .map(|(seed, len, mean)| device.load_vector(&exact(seed, 1, len, mean, 0.2)).unwrap()),
        })
    }

    /// Fills the inputs, and caches the step's rows.
    pub(super) fn store(&mut self, device: &mut D, batch: &D::Batch) -> Result<()> {
        self.tables.iter().zip(&mut self.tensors).try_for_each(|(table, out)| device.embed(batch, table, 1.0, out))?;
        let ([_, _, cached, _], [norm, index_norm, index_bias]) = (&self.tensors, &self.norms);
        device.linear(batch, cached, &self.picker, &mut self.index)?;
        device.store_latent(batch, LAYER, cached, norm)?;
        device.store_index_key(batch, LAYER, &self.index, index_norm, index_bias)
    }
}
