//! One attention layer on a device whose pool starts out full of NaN.

use std::ops::Range;
use std::sync::Arc;

use baton_pages::{PAGE_TOKENS, PageId, Pool, Span, pages_for};

use super::*;
use crate::cpu::matrix::Matrix;
use crate::{GqaOptions, IndexQueries};

const LAYER: usize = 1;
const SEQUENCES: usize = 32;
const SEQUENCE_PAGES: usize = 3;

/// The random inputs that a token has.
#[derive(Clone, Copy)]
pub(super) enum Input {
    /// `[queries | keys | values]`, or `[queries | latent | rope key]`.
    Projected,
    /// `[index key | head weights]`.
    Index,
    IndexQueries,
}

pub(super) struct Rig {
    pub spec: AttentionSpec,
    /// Whether GQA has [`biases`], a norm of its queries with those as weights, and one of its keys with [`scales`].
    pub gqa_options: bool,
    /// Those of the last step.
    pub non_finite_rows: Vec<usize>,
    pub exact_up: Rows<f64>,
    /// Multiplies the indexer's head weights.
    pub index_gain: f32,
    cpu: Cpu,
    pool: Arc<dyn Pool>,
    up: Matrix,
}

/// The weights of a norm.
pub(super) fn scales(len: usize) -> Vec<f32> {
    random(50, 0.2, len).iter().map(|value| value + 1.0).collect()
}

pub(super) fn biases(len: usize) -> Vec<f32> {
    random(51, 0.2, len)
}

/// Pages go backwards, and no sequence's are neighbours.
fn page(sequence: usize, index: usize) -> PageId {
    ((SEQUENCE_PAGES - 1 - index) * SEQUENCES + sequence) as PageId
}

impl Rig {
    pub(super) fn new(isa: Isa, threads: usize, spec: &AttentionSpec, dtype: CacheDtype) -> Self {
        let mut cpu = Cpu::with_isa(isa, threads, &spec_with(spec), dtype, LIMITS).unwrap();
        let pool = cpu.allocate_pool(SEQUENCES * SEQUENCE_PAGES, 0).unwrap();
        for buffer in pool.buffers() {
            // All ones is NaN in float32, bf16 and e4m3 alike.
            pool.write(&[Span { address: buffer.base, len: buffer.len }], &vec![0xff; buffer.len]).unwrap();
        }
        let (rows, columns) = spec.mla().map_or((1, 1), |mla| (spec.heads * (mla.nope + mla.value), mla.latent));
        let (up, exact_up) = weight(52, Dtype::Bf16, rows, columns);
        Self {
            spec: spec.clone(),
            gqa_options: false,
            non_finite_rows: Vec::new(),
            exact_up,
            index_gain: 1.0,
            up: cpu.load_matrix(&[up]).unwrap(),
            cpu,
            pool,
        }
    }

    pub(super) fn input(&self, input: Input, sequence: usize, position: usize) -> Vec<f32> {
        let (heads, indexer) = (self.spec.heads, self.spec.indexer());
        let values = |len| random((input as usize * 1_000_000 + sequence * 1000 + position) as u64, 1.0, len);
        match (input, self.spec.kind, indexer) {
            (Input::Projected, AttentionKind::Gqa(gqa), _) => values((heads + 2 * gqa.kv_heads) * gqa.head_size),
            (Input::Projected, AttentionKind::Mla(mla), _) => {
                values(heads * (mla.nope + mla.rope) + mla.latent + mla.rope)
            }
            (Input::Index, _, Ok(indexer)) => {
                let mut values = values(indexer.head_size + indexer.heads);
                values[indexer.head_size..].iter_mut().for_each(|weight| *weight *= self.index_gain);
                values
            }
            (Input::IndexQueries, _, Ok(indexer)) => values(indexer.heads * indexer.head_size),
            (_, _, Err(_)) => vec![0.0],
        }
    }

    /// Runs one step of `(sequence, position)` decodes and `(sequence, positions)` chunks, and returns its rows.
    pub(super) fn step(&mut self, decodes: &[(usize, usize)], chunks: &[(usize, Range<usize>)]) -> Rows {
        let pages = |sequence, end| (0..pages_for(end)).map(|index| page(sequence, index)).collect();
        let (mut step, mut tokens) = (Step::default(), decodes.to_vec());
        for &(sequence, position) in decodes {
            step.sequences.push(Scheduled::decode(0, position, pages(sequence, position + 1)));
        }
        for (sequence, run) in chunks {
            step.sequences.push(Scheduled::prefill(&vec![0; run.len()], 0, run.start, pages(*sequence, run.end)));
            tokens.extend(run.clone().map(|position| (*sequence, position)));
        }
        let [mut projected, index, mut index_queries] =
            [Input::Projected, Input::Index, Input::IndexQueries].map(|input| {
                let rows: Rows =
                    tokens.iter().map(|&(sequence, position)| self.input(input, sequence, position)).collect();
                tensor(&mut self.cpu, &rows)
            });
        let mut out = self.cpu.tensor(projected.width()).unwrap();
        let forward = |cpu: &mut Cpu, batch: &Batch| {
            let AttentionKind::Mla(mla) = self.spec.kind else {
                let size = self.spec.gqa()?.head_size;
                let (bias, norms) = (biases(projected.width()), [biases(size), scales(size)]);
                let all = GqaOptions { bias: Some(&bias), head_norms: Some(norms.each_ref()) };
                cpu.store_gqa(
                    batch,
                    LAYER,
                    &mut projected,
                    if self.gqa_options { all } else { GqaOptions::default() },
                )?;
                return cpu.attend_gqa(batch, LAYER, &projected, None, &mut out);
            };
            cpu.store_latent(batch, LAYER, &projected, &scales(mla.latent))?;
            let Some(indexer) = mla.indexer else {
                return cpu.attend_mla(batch, LAYER, &mut projected, &self.up, &mut out);
            };
            cpu.store_index_key(batch, LAYER, &index, &scales(indexer.head_size), &biases(indexer.head_size))?;
            let index = IndexQueries { queries: &mut index_queries, head_weights: &index };
            cpu.attend_sparse(batch, LAYER, &mut projected, Some(index), &self.up, &mut out)
        };
        self.non_finite_rows = self.cpu.step(&step, forward).unwrap().non_finite_rows;
        rows_of(&out, tokens.len())
    }

    /// A token's bytes in one of the layer's buffers, as a transfer would read them.
    pub(super) fn cached(&self, buffer: usize, sequence: usize, position: usize) -> Vec<u8> {
        let buffer = self.pool.buffers().iter().filter(|buffer| buffer.layer == LAYER).nth(buffer).unwrap();
        let span = buffer.span(page(sequence, position / PAGE_TOKENS), position % PAGE_TOKENS + 1);
        let mut bytes = vec![0; span.len];
        self.pool.read(&[span], &mut bytes).unwrap();
        bytes.split_off(span.len - buffer.row_bytes)
    }
}
