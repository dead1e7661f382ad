//! Speculation: keeping the draft layer's cache, and proposing tokens with it.
//!
//! The layer's slot `i` is made from the main model's state at `i` and token `i + 1`, and predicts token `i + 2`. Here a
//! run of three has two rows accepted, and then drafts twice:
//!
//! ```text
//! position   7   8   9
//! main       a   b   x     7 samples b, 8 samples c, and x is rejected
//! store      b             a slot that is only cached
//! propose        c         drafts d
//! propose            d     from the draft layer's own state; drafts e
//! ```
//!
//! No slot before a step's first row is written. Those after its last accepted row are not valid, and are written again.

use baton_pages::{PAGE_TOKENS, Token, pages_for};
use baton_protocol::{Chunk, Decode, Sample, Sampling, Step};

use crate::forward::Program;
use crate::{Engine, Error, Lookahead, Run};

/// One row of a draft pass.
#[derive(Clone, Copy)]
struct Slot {
    run: usize,
    position: usize,
    /// The token at `position + 1`.
    token: Token,
    /// The row of an earlier pass whose state it takes.
    source: usize,
    top_logprobs: usize,
}

impl Slot {
    /// The draw has the key that the verifying row will have, so the two agree whenever their logits nearly do.
    fn decode(&self, runs: &[Run]) -> Decode {
        let (&Self { position, token, top_logprobs, .. }, run) = (self, &runs[self.run]);
        let key = Sampling::key(run.seed, run.choice, position + 2);
        let sampling = Sampling { temperature: run.temperature, key, top_logprobs, ..Sampling::GREEDY };
        Decode { token: token.into(), position, pages: run.pages[..pages_for(position + 1)].to_vec(), sampling }
    }
}

impl Engine {
    /// Follows the main pass of `step`, which drew `samples`. Returns each run's drafts.
    pub(crate) fn draft(
        &mut self,
        step: &Step,
        Lookahead { following, runs }: &Lookahead,
        samples: &[Sample],
    ) -> Result<Vec<Vec<Sample>>, Error> {
        let context = self.limits.context;
        let proposes = |slot: &Slot, drafted: usize| {
            let Run { drafts, pages, .. } = &runs[slot.run];
            drafted < *drafts && slot.position < pages.len() * PAGE_TOKENS && slot.position + 2 < context
        };
        let decodes = |slots: &[Slot]| slots.iter().map(|slot| slot.decode(runs)).collect();
        let sources = |slots: &[Slot]| slots.iter().map(|slot| slot.source).collect::<Vec<_>>();

        let (mut stored, mut heads) = (Vec::new(), Vec::new());
        for mut slots in accepted(&step.decodes, runs, samples) {
            heads.extend(slots.pop_if(|last| proposes(last, 0)));
            stored.append(&mut slots);
        }
        let store = Step { decodes: decodes(&stored), chunks: step.chunks.iter().zip(following).map(shift).collect() };
        let rows = Vec::from_iter(sources(&stored).into_iter().chain(step.decodes.len()..step.rows()));
        self.pass(Program::Store, &store, &rows, None)?;

        let mut drafts = vec![Vec::new(); runs.len()];
        for depth in 1..=self.capacity.num_speculative_tokens {
            let propose = Step { decodes: decodes(&heads), chunks: Vec::new() };
            let Some(samples) = self.pass(Program::Propose, &propose, &sources(&heads), None)? else { break };
            for (source, (head, sample)) in heads.iter_mut().zip(samples).enumerate() {
                *head = Slot { position: head.position + 1, token: sample.token, source, ..*head };
                drafts[head.run].push(sample);
            }
            heads.retain(|head| proposes(head, depth));
        }
        Ok(drafts)
    }
}

/// The slots of each run's accepted rows.
fn accepted(decodes: &[Decode], runs: &[Run], samples: &[Sample]) -> impl Iterator<Item = Vec<Slot>> {
    let mut end = 0;
    runs.iter().enumerate().map(move |(run, &Run { rows, .. })| {
        let first = end;
        end += rows;
        let slot = |row: usize| {
            let Decode { position, ref sampling, .. } = decodes[row];
            Slot { run, position, token: samples[row].token, source: row, top_logprobs: sampling.top_logprobs }
        };
        (first..end)
            .take_while(|&row| row == first || decodes[row].token == samples[row - 1].token.into())
            .map(slot)
            .collect()
    })
}

/// The chunk's positions, each with the token after it.
fn shift((chunk, &following): (&Chunk, &Token)) -> Chunk {
    Chunk { tokens: [&chunk.tokens[1..], &[following]].concat(), start: chunk.start, pages: chunk.pages.clone() }
}
