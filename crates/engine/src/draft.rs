//! Speculation: keeping the draft layer's cache, and proposing tokens with it.
//!
//! The layer's slot `i` is made from the main model's state at `i` and token `i + 1`, and predicts token `i + 2`. Here a
//! run of three has two rows accepted, and then drafts twice:
//!
//! ```text
//! position   7   8   9
//! main       a   b   x     7 samples b, 8 samples c, and x is rejected
//! propose    b   c   ?     every row drafts; 8 drafts d, and the others go to waste
//! propose            d     from the draft layer's own state; drafts e
//! ```
//!
//! The first proposals do not depend on which rows are accepted, so they are queued right behind the main pass. While
//! they run, the host reads that pass's samples, and queues the deeper proposals and the next step. The device carries
//! every token from pass to pass.
//!
//! No slot before a step's first row is written. Those after its last accepted row are not valid, and are written again.

use baton_pages::PAGE_TOKENS;
use baton_protocol::{Accepted, Drafting, Input, Outcome, Sampling, Scheduled, StateSlots, Step, Work};

use crate::forward::Program;
use crate::{Engine, Error};

/// A step's draft passes.
pub(crate) struct Drafts {
    step: Step,
    /// For each decode row.
    top_logprobs: Vec<usize>,
    /// Those that are queued, in order.
    passes: Vec<DraftPass>,
}

struct DraftPass {
    /// Each row's sequence.
    owners: Vec<usize>,
    /// The rows whose samples are their sequences' next drafts.
    drafting: Vec<usize>,
}

/// The row that makes a sequence's latest draft.
#[derive(Clone, Copy)]
struct Proposal {
    sequence: usize,
    position: usize,
    /// In its own pass, and that of the main pass which was accepted last.
    row: usize,
    main_row: usize,
}

impl Drafts {
    pub(crate) fn new(step: &Step) -> Self {
        Self { step: step.clone(), top_logprobs: Vec::new(), passes: Vec::new() }
    }

    pub(crate) fn has_decodes(&self) -> bool {
        self.step.decode_rows() > 0
    }

    fn drafting(&self, sequence: usize) -> Drafting {
        match self.step.sequences[sequence].work {
            Work::Decode(drafting) => drafting,
            Work::Prefill { .. } | Work::Score { .. } => Drafting::default(),
        }
    }

    /// The draw has the key that the verifying row will have, so the two agree whenever their logits nearly do.
    fn sampling(&self, Proposal { sequence, position, main_row, .. }: Proposal) -> Sampling {
        let Drafting { temperature, seed, choice, .. } = self.drafting(sequence);
        let key = Sampling::key(seed, choice, position + 2);
        Sampling { temperature, key, top_logprobs: self.top_logprobs[main_row], ..Sampling::GREEDY }
    }

    /// A sequence's part in a draft pass. The draft layer sees only tokens, at their plain positions.
    fn rows(&self, sequence: usize, start: usize, tokens: Vec<Input>) -> Scheduled {
        let scheduled = &self.step.sequences[sequence];
        Scheduled {
            tokens,
            start,
            pages: scheduled.pages.clone(),
            state: scheduled.state.map(StateSlots::again),
            media: Default::default(),
            work: if scheduled.is_decode() { scheduled.work } else { Work::Prefill { next: 0 } },
        }
    }

    fn has_room(&self, &Proposal { sequence, position, .. }: &Proposal, drafted: usize, context: usize) -> bool {
        let has_page = position < self.step.sequences[sequence].pages.len() * PAGE_TOKENS;
        drafted < self.drafting(sequence).count && has_page && position + 2 < context
    }
}

impl Engine {
    /// Follows the main pass: caches the slots of its chunks, and proposes from each of its decode rows.
    pub(crate) fn start_drafts(&mut self, drafts: &mut Drafts, samplings: &[Sampling]) -> Result<(), Error> {
        drafts.top_logprobs = samplings.iter().map(|sampling| sampling.top_logprobs).collect();
        let (mut store, mut stored_rows, mut stored_owners) = (Step::default(), Vec::new(), Vec::new());
        let (mut propose, mut proposals) = (Step::default(), Vec::new());
        for (sequence, (first_row, scheduled)) in drafts.step.by_first_row().enumerate() {
            let rows = first_row..first_row + scheduled.tokens.len();
            if scheduled.is_decode() {
                let proposal = |(row, position)| Proposal { sequence, position, row, main_row: row };
                proposals.extend(rows.clone().zip(scheduled.positions()).map(proposal));
                propose.sequences.push(drafts.rows(sequence, scheduled.start, rows.map(Input::Carried).collect()));
            } else {
                stored_owners.extend(rows.clone().map(|_| sequence));
                stored_rows.extend(rows);
                let following = scheduled.following().into_iter().map(Input::Known).collect();
                store.sequences.push(drafts.rows(sequence, scheduled.start, following));
            }
        }
        // This goes first, since proposing overwrites the main model's states.
        if self.queue_draft_pass(Program::Store, &store, &stored_rows, &[])? {
            drafts.passes.push(DraftPass { owners: stored_owners, drafting: Vec::new() });
        }
        let sources = Vec::from_iter(0..proposals.len());
        self.propose(drafts, &propose, &sources, &proposals).map(drop)
    }

    /// Finds each decode's accepted rows in the main pass's `outcome`, and queues the deeper proposals.
    pub(crate) fn deepen_drafts(&mut self, drafts: &mut Drafts, outcome: &Outcome) -> Result<Vec<Accepted>, Error> {
        let (mut accepted, mut proposals, context) = (Vec::new(), Vec::new(), self.capacity.max_model_len);
        for (sequence, (first_row, scheduled)) in drafts.step.by_first_row().enumerate() {
            if scheduled.is_decode() {
                let rows = scheduled.accepted_rows(&outcome.sequences[sequence].samples, &self.drawn);
                let (position, row) = (scheduled.start + rows - 1, first_row + rows - 1);
                proposals.push(Proposal { sequence, position, row, main_row: row });
                accepted.push(Accepted { rows, drafts: Vec::new() });
            }
        }
        proposals.retain(|proposal| drafts.has_room(proposal, 0, context));

        // Where the tokens of the latest pass start among those that the device keeps, and how many it draws.
        let (mut first, mut count) = (drafts.step.decode_rows(), drafts.step.decode_rows());
        for depth in 1.. {
            let draft = |proposal: &Proposal| Input::Carried(first + proposal.row);
            for proposal in &proposals {
                accepted[proposal.sequence].drafts.push(draft(proposal));
                drafts.passes.last_mut().expect("the proposal is queued").drafting.push(proposal.row);
            }
            if depth == self.capacity.num_speculative_tokens {
                break;
            }
            proposals.iter_mut().for_each(|proposal| proposal.position += 1);
            proposals.retain(|proposal| drafts.has_room(proposal, depth, context));
            let rows = |proposal: &Proposal| drafts.rows(proposal.sequence, proposal.position, vec![draft(proposal)]);
            let step = Step { sequences: proposals.iter().map(rows).collect() };
            let sources = Vec::from_iter(proposals.iter().map(|proposal| proposal.row));
            proposals.iter_mut().enumerate().for_each(|(row, proposal)| proposal.row = row);
            if !self.propose(drafts, &step, &sources, &proposals)? {
                break;
            }
            (first, count) = (first + count, proposals.len());
        }
        Ok(accepted)
    }

    /// Waits for the draft passes, and adds each sequence's drafts to its `outcome`.
    pub(crate) fn finish_drafts(&mut self, drafts: Drafts, outcome: &mut Outcome) -> Result<(), Error> {
        self.drawn.clear();
        let decodes = drafts.step.sequences.iter().zip(&outcome.sequences).filter(|(it, _)| it.is_decode());
        self.drawn.extend(decodes.flat_map(|(_, computed)| &computed.samples).map(|sample| sample.token));
        for DraftPass { owners, drafting } in drafts.passes {
            let output = self.finish_pass()?;
            self.drawn.extend(output.samples.iter().map(|sample| sample.token));
            output.non_finite_rows.iter().for_each(|&row| outcome.sequences[owners[row]].non_finite = true);
            drafting.iter().for_each(|&row| outcome.sequences[owners[row]].drafts.push(output.samples[row].clone()));
        }
        Ok(())
    }

    /// Queues a pass with a row for each of `proposals`, and says whether there is one.
    fn propose(
        &mut self,
        drafts: &mut Drafts,
        step: &Step,
        sources: &[usize],
        proposals: &[Proposal],
    ) -> Result<bool, Error> {
        let samplings = Vec::from_iter(proposals.iter().map(|&proposal| drafts.sampling(proposal)));
        let is_queued = self.queue_draft_pass(Program::Propose, step, sources, &samplings)?;
        if is_queued {
            let owners = proposals.iter().map(|proposal| proposal.sequence).collect();
            drafts.passes.push(DraftPass { owners, drafting: Vec::new() });
        }
        Ok(is_queued)
    }

    /// There is no pass if no replica has a row for it.
    fn queue_draft_pass(
        &mut self,
        program: Program,
        step: &Step,
        sources: &[usize],
        samplings: &[Sampling],
    ) -> Result<bool, Error> {
        if !self.start_pass(program, step, sources, None)? {
            return Ok(false);
        }
        let sampled = self.runner()?.sample(samplings);
        self.in_group(sampled).map(|()| true)
    }
}
