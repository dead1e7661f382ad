//! The output head and sampling. The kernel writes its results straight to host memory.

use std::iter::repeat;

use super::{
    Batch, Core,
    batch::Tables,
    compile::Source,
    dense::Product,
    driver::{Address, Buffer, Kernel, Kernels, Pinned, Stream},
    matrix::Matrix,
    setup::Setup,
    tensor::{Tensor, padded},
};
use crate::{Decode, Error, MAX_TOP_LOGPROBS, Result, Sample};

/// The sizes of the kernel's `Draw`, `Adjustment` and `Outcome`.
pub(super) const DRAW_WORDS: usize = 12;
const ADJUSTMENT_WORDS: usize = 4;
const OUTCOME_WORDS: usize = 2 * (1 + MAX_TOP_LOGPROBS);
/// Room at first for each sequence's adjustments. Room for a whole vocabulary each would pin gigabytes for nothing, so
/// a step that has more in all doubles it. It is host memory, which the kernel reads in place.
const USUAL_ADJUSTMENTS: usize = 2048;

pub(super) struct Sampler {
    kernel: Kernel,
    vocab: usize,
    logits: Buffer,
    adjustments: Pinned,
    /// Room for each sequence's bits of allowed tokens.
    masks: Pinned,
    outcomes: Pinned,
}

impl Sampler {
    pub(super) fn source(setup: &Setup) -> Source {
        Source::new("sample.cu", include_str!("sample.cu"))
            .define("VOCAB", setup.geometry.vocab)
            .define("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS)
    }

    pub(super) fn scratch(setup: &Setup) -> [usize; 1] {
        [4 * setup.limits.sequences * padded(setup.geometry.vocab)]
    }

    pub(super) fn new(Core { setup, stream, .. }: &Core, kernels: &Kernels) -> Result<Self> {
        let ([logits], sequences) = (Self::scratch(setup), setup.limits.sequences);
        Ok(Self {
            kernel: kernels.get("sample")?,
            vocab: setup.geometry.vocab,
            logits: stream.zeroed("logits", logits)?,
            adjustments: Pinned::new(&stream.context, "adjustments", sequences * USUAL_ADJUSTMENTS * ADJUSTMENT_WORDS)?,
            masks: Pinned::new(&stream.context, "token masks", sequences * setup.geometry.vocab.div_ceil(32))?,
            outcomes: Pinned::new(&stream.context, "samples", sequences * OUTCOME_WORDS)?,
        })
    }

    /// Adds a table of `rows` draws, of which those after `decodes` are never read.
    pub(super) fn plan(
        &mut self,
        stream: &Stream,
        decodes: &[Decode],
        rows: usize,
        tables: &mut Tables,
    ) -> Result<Address> {
        let adjustments = || decodes.iter().flat_map(|decode| &decode.sampling.adjustments);
        let words = ADJUSTMENT_WORDS * adjustments().count();
        if words > self.adjustments.words().len() {
            self.adjustments = Pinned::new(&stream.context, "adjustments", words.next_power_of_two())?;
        }
        for (record, adjustment) in self.adjustments.words().as_chunks_mut().0.iter_mut().zip(adjustments()) {
            *record = [adjustment.token, adjustment.penalty.to_bits(), adjustment.bias.to_bits(), 0];
        }
        let mut next = self.adjustments.address();
        let masks = self.masks.words().chunks_mut(self.vocab.div_ceil(32));
        let draws = decodes.iter().zip(masks).map(|(Decode { sampling, .. }, mask)| -> [u32; DRAW_WORDS] {
            let allowed = sampling.allowed.as_ref().map_or(0, |allowed| {
                mask.iter_mut().zip(allowed.iter().chain(repeat(&u32::MAX))).for_each(|(word, &bits)| *word = bits);
                mask.as_ptr() as Address
            });
            let first = next;
            next += (4 * ADJUSTMENT_WORDS * sampling.adjustments.len()) as u64;
            [
                sampling.key as u32,
                (sampling.key >> 32) as u32,
                first as u32,
                (first >> 32) as u32,
                allowed as u32,
                (allowed >> 32) as u32,
                sampling.adjustments.len() as u32,
                sampling.temperature.to_bits(),
                sampling.top_k.min(self.vocab) as u32,
                sampling.top_p.to_bits(),
                sampling.min_p.to_bits(),
                alternatives(sampling.top_logprobs, self.vocab) as u32,
            ]
        });
        Ok(tables.push(draws.chain(repeat([0; DRAW_WORDS])).take(rows).flatten()))
    }

    pub(super) fn sample(&self, core: &mut Core, batch: &Batch, x: &Tensor, head: &Matrix) -> Result<()> {
        let head = head.plain()?;
        if head.rows != self.vocab {
            return Err(Error::Unsupported(format!("the head has {} rows for {} tokens", head.rows, self.vocab)));
        }
        core.multiply(&Product::logits(batch.decodes, x.input(head.columns)?, head, self.logits.address))?;
        core.stream.launch(
            &self.kernel,
            [batch.decodes, 1, 1],
            &[&batch.row_table, &batch.draws, &self.logits.address, &self.outcomes.address()],
        )
    }

    /// What a finished step drew.
    pub(super) fn samples(&mut self, decodes: &[Decode]) -> Vec<Sample> {
        let outcomes = self.outcomes.words().as_chunks::<OUTCOME_WORDS>().0;
        let read = |(decode, outcome): (&Decode, &[u32; OUTCOME_WORDS])| {
            let top = outcome.as_chunks().0.iter().skip(1).take(alternatives(decode.sampling.top_logprobs, self.vocab));
            let top = top.map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect();
            Sample { token: outcome[0], logprob: f32::from_bits(outcome[1]), top }
        };
        decodes.iter().zip(outcomes).map(read).collect()
    }
}

fn alternatives(asked: usize, vocab: usize) -> usize {
    asked.min(MAX_TOP_LOGPROBS).min(vocab)
}
