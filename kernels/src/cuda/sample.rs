//! The output head and sampling. The kernel writes its results straight to host memory, and keeps the tokens on
//! the card for the next step.

use std::iter::repeat;

use baton_protocol::{Decode, MAX_TOP_LOGPROBS, Sample};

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
use crate::{Error, MAX_IN_FLIGHT, Result};

/// The sizes of the kernel's `Draw`, `Adjustment` and `Outcome`.
pub(super) const DRAW_WORDS: usize = 14;
const ADJUSTMENT_WORDS: usize = 4;
const OUTCOME_WORDS: usize = 2 * (1 + MAX_TOP_LOGPROBS);
/// Room at first for each sequence's adjustments. Room for a whole vocabulary each would pin gigabytes for nothing, so
/// a step that has more in all doubles it. It is host memory, which the kernel reads in place.
const USUAL_ADJUSTMENTS: usize = 2048;

pub(super) struct Sampler {
    kernel: Kernel,
    vocab: usize,
    logits: Buffer,
    /// The token of each decode that has last sampled.
    pub(super) drawn: Buffer,
    lanes: Vec<Lane>,
}

/// The host memory of one pass, which is the kernel's until that has finished.
struct Lane {
    adjustments: Pinned,
    /// Room for each sequence's bits of allowed tokens.
    masks: Pinned,
    outcomes: Pinned,
    /// How many each decode reports.
    alternatives: Vec<usize>,
}

impl Sampler {
    pub(super) fn source(setup: &Setup) -> Source {
        Source::new("sample.cu", include_str!("sample.cu"))
            .define("VOCAB", setup.geometry.vocab)
            .define("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS)
            .define("DRAW_WORDS", DRAW_WORDS)
    }

    pub(super) fn scratch(setup: &Setup) -> [usize; 2] {
        [4 * setup.limits.sequences * padded(setup.geometry.vocab), 4 * setup.limits.sequences]
    }

    pub(super) fn new(Core { setup, stream, .. }: &Core, kernels: &Kernels) -> Result<Self> {
        let ([logits, drawn], sequences, vocab) = (Self::scratch(setup), setup.limits.sequences, setup.geometry.vocab);
        let pinned = |what, words| Pinned::new(&stream.context, what, sequences * words);
        let lane = |_| {
            Ok(Lane {
                adjustments: pinned("adjustments", USUAL_ADJUSTMENTS * ADJUSTMENT_WORDS)?,
                masks: pinned("token masks", vocab.div_ceil(32))?,
                outcomes: pinned("samples", OUTCOME_WORDS)?,
                alternatives: Vec::with_capacity(sequences),
            })
        };
        Ok(Self {
            kernel: kernels.get("sample")?,
            vocab,
            logits: stream.zeroed("logits", logits)?,
            drawn: stream.zeroed("samples", drawn)?,
            lanes: (0..MAX_IN_FLIGHT).map(lane).collect::<Result<_>>()?,
        })
    }

    /// Adds a table of `rows` draws, of which those after `decodes` are never read.
    pub(super) fn plan(
        &mut self,
        stream: &Stream,
        lane: usize,
        decodes: &[Decode],
        rows: usize,
        tables: &mut Tables,
    ) -> Result<Address> {
        let (vocab, lane) = (self.vocab, &mut self.lanes[lane]);
        let adjustments = || decodes.iter().flat_map(|decode| &decode.sampling.adjustments);
        let words = ADJUSTMENT_WORDS * adjustments().count();
        if words > lane.adjustments.words().len() {
            lane.adjustments = Pinned::new(&stream.context, "adjustments", words.next_power_of_two())?;
        }
        for (record, adjustment) in lane.adjustments.words().as_chunks_mut().0.iter_mut().zip(adjustments()) {
            *record = [adjustment.token, adjustment.penalty.to_bits(), adjustment.bias.to_bits(), 0];
        }
        lane.alternatives.clear();
        let mut next = lane.adjustments.address();
        let masks = lane.masks.words().chunks_mut(vocab.div_ceil(32));
        let draws = decodes.iter().zip(masks).map(|(Decode { sampling, .. }, mask)| -> [u32; DRAW_WORDS] {
            let allowed = sampling.allowed.as_ref().map_or(0, |allowed| {
                mask.iter_mut().zip(allowed.iter().chain(repeat(&u32::MAX))).for_each(|(word, &bits)| *word = bits);
                mask.as_ptr() as Address
            });
            let first = next;
            next += (4 * ADJUSTMENT_WORDS * sampling.adjustments.len()) as u64;
            let outcome = lane.outcomes.address() + (4 * OUTCOME_WORDS * lane.alternatives.len()) as u64;
            let alternatives = sampling.top_logprobs.min(MAX_TOP_LOGPROBS).min(vocab);
            lane.alternatives.push(alternatives);
            [
                sampling.key as u32,
                (sampling.key >> 32) as u32,
                first as u32,
                (first >> 32) as u32,
                allowed as u32,
                (allowed >> 32) as u32,
                outcome as u32,
                (outcome >> 32) as u32,
                sampling.adjustments.len() as u32,
                sampling.temperature.to_bits(),
                sampling.top_k.min(vocab) as u32,
                sampling.top_p.to_bits(),
                sampling.min_p.to_bits(),
                alternatives as u32,
            ]
        });
        Ok(tables.push(draws.chain(repeat([0; DRAW_WORDS])).take(rows).flatten()))
    }

    /// Stands in for [`Sampler::plan`] in a pass that has no rows.
    pub(super) fn skip(&mut self, lane: usize) {
        self.lanes[lane].alternatives.clear();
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
            &[&batch.row_table, &batch.draws, &self.logits.address, &batch.drawn],
        )
    }

    /// What the finished pass in `lane` drew.
    pub(super) fn samples(&mut self, lane: usize) -> Vec<Sample> {
        let Lane { outcomes, alternatives, .. } = &mut self.lanes[lane];
        let read = |(&alternatives, outcome): (&usize, &[u32; OUTCOME_WORDS])| {
            let top = outcome.as_chunks().0.iter().skip(1).take(alternatives);
            let top = top.map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect();
            Sample { token: outcome[0], logprob: f32::from_bits(outcome[1]), top }
        };
        alternatives.iter().zip(outcomes.words().as_chunks().0).map(read).collect()
    }
}
