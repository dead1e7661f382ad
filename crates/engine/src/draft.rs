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

use baton_kernels::PassOutput;
use baton_pages::{PAGE_TOKENS, Token};
use baton_protocol::{Drafting, Input, Outcome, Sampling, Scheduled, StateSlots, Step, Work};

use crate::forward::Program;
use crate::{Engine, Error};

/// The row from which a sequence makes its next draft.
#[derive(Clone, Copy)]
struct Proposal {
    sequence: usize,
    position: usize,
    /// The token at `position + 1`.
    token: Token,
    /// The row of an earlier pass whose state it takes.
    source: usize,
    drafting: Drafting,
    top_logprobs: usize,
}

impl Proposal {
    /// The draw has the key that the verifying row will have, so the two agree whenever their logits nearly do.
    fn sampling(&self) -> Sampling {
        let Drafting { temperature, seed, choice, .. } = self.drafting;
        let key = Sampling::key(seed, choice, self.position + 2);
        Sampling { temperature, key, top_logprobs: self.top_logprobs, ..Sampling::GREEDY }
    }
}

impl Engine {
    /// Follows the main pass of `step`, and adds each sequence's drafts to its `outcome`.
    pub(crate) fn draft(&mut self, step: &Step, samplings: &[Sampling], outcome: &mut Outcome) -> Result<(), Error> {
        let context = self.capacity.max_model_len;
        let has_room = |&Proposal { sequence, position, drafting, .. }: &Proposal, drafted: usize| {
            let has_page = position < step.sequences[sequence].pages.len() * PAGE_TOKENS;
            drafted < drafting.count && has_page && position + 2 < context
        };

        // Each row of the pass that only stores has its source and its sequence.
        let (mut store, mut sources, mut owners, mut proposals) = (Step::default(), Vec::new(), Vec::new(), Vec::new());
        for (sequence, (first_row, scheduled)) in step.by_first_row().enumerate() {
            let mut following = scheduled.following();
            if let Work::Decode(drafting) = scheduled.work {
                following = accepted(scheduled, outcome.sequences[sequence].samples.iter().map(|sample| sample.token));
                let last = following.len() - 1;
                let (position, token, source) = (scheduled.start + last, following[last], first_row + last);
                let top_logprobs = samplings[source].top_logprobs;
                let proposal = Proposal { sequence, position, token, source, drafting, top_logprobs };
                if has_room(&proposal, 0) {
                    proposals.push(proposal);
                    following.pop();
                }
            }
            if !following.is_empty() {
                sources.extend(first_row..first_row + following.len());
                owners.extend(following.iter().map(|_| sequence));
                let tokens = following.into_iter().map(Input::Known).collect();
                let work = if scheduled.is_decode() { scheduled.work } else { Work::Prefill { next: 0 } };
                store.sequences.push(Scheduled {
                    tokens,
                    start: scheduled.start,
                    pages: scheduled.pages.clone(),
                    state: scheduled.state.map(StateSlots::again),
                    // The draft layer sees only tokens, at their plain positions.
                    media: Default::default(),
                    work,
                });
            }
        }
        if let Some(output) = self.draft_pass(Program::Store, &store, &sources, &[])? {
            output.non_finite_rows.iter().for_each(|&row| outcome.sequences[owners[row]].non_finite = true);
        }

        for depth in 1..=self.capacity.num_speculative_tokens {
            let row = |it: &Proposal| {
                let Scheduled { pages, state, .. } = &step.sequences[it.sequence];
                Scheduled::decode(it.token, it.position, pages.clone()).with_state(state.map(StateSlots::again))
            };
            let propose = Step { sequences: proposals.iter().map(row).collect() };
            let sources = Vec::from_iter(proposals.iter().map(|proposal| proposal.source));
            let samplings = Vec::from_iter(proposals.iter().map(Proposal::sampling));
            let Some(output) = self.draft_pass(Program::Propose, &propose, &sources, &samplings)? else { break };
            for (row, (proposal, sample)) in proposals.iter_mut().zip(output.samples).enumerate() {
                *proposal = Proposal { position: proposal.position + 1, token: sample.token, source: row, ..*proposal };
                let computed = &mut outcome.sequences[proposal.sequence];
                computed.non_finite |= output.non_finite_rows.contains(&row);
                computed.drafts.push(sample);
            }
            proposals.retain(|proposal| has_room(proposal, depth));
        }
        Ok(())
    }

    /// Runs a pass to its end. There is none if no rank has a row for it.
    fn draft_pass(
        &mut self,
        program: Program,
        step: &Step,
        sources: &[usize],
        samplings: &[Sampling],
    ) -> Result<Option<PassOutput>, Error> {
        let (true, _watch) = self.start_pass(program, step, sources, None)? else { return Ok(None) };
        let output = self.runner.sample(samplings).and_then(|()| self.runner.finish());
        self.in_group(output).map(Some)
    }
}

/// What each accepted row sampled: the first, and each one whose token the row before it sampled.
fn accepted(scheduled: &Scheduled, sampled: impl Iterator<Item = Token>) -> Vec<Token> {
    let mut tokens = Vec::new();
    for (row, token) in sampled.enumerate() {
        tokens.push(token);
        if scheduled.tokens.get(row + 1) != Some(&Input::Known(token)) {
            break;
        }
    }
    tokens
}
