//! Drives the policy with a model whose pages record which prefix each row stands for.

mod claims;
mod masks;
mod overlap;
mod turns;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem;
use std::sync::Arc;

use baton_cache::{Eviction, PagePool, Tiers};
use baton_pages::{CacheDtype, Digest, Fingerprint, HostPool, Layout, ModelId, PageId, Region, Token};
use baton_protocol::{
    Accepted, BootId, Capacity, Computed, Generate, Input, Namespace, Params, Peer, Sample, Sampling, Scheduled, Step,
    Work,
};
use baton_scheduler::{Pull, Supply};

use super::*;

const VOCAB: usize = 50;
/// The model never picks it, and whatever is computed with it is not finite.
const NAN_TOKEN: Token = 9999;

/// What a row holds: a hash of every token up to its own.
fn rows(mut before: u64, tokens: &[Token]) -> Vec<u64> {
    let mut row = |token| {
        let mut hasher = DefaultHasher::new();
        (before, token).hash(&mut hasher);
        before = hasher.finish();
        before
    };
    tokens.iter().map(&mut row).collect()
}

/// The model's answer depends on every row, so a wrong one anywhere changes it.
fn predict(rows: &[u64]) -> Token {
    (rows.iter().fold(0, |sum, row| sum ^ row) % VOCAB as u64) as Token
}

/// A bias that is positive forces its token. Any others change the answer.
fn draw(rows: &[u64], Sampling { adjustments, allowed, .. }: &Sampling) -> Token {
    if let Some(words) = allowed {
        let tokens = Vec::from_iter((0..32 * words.len()).filter(|token| words[token / 32] >> (token % 32) & 1 == 1));
        return tokens[predict(rows) as usize % tokens.len()] as Token;
    }
    let forced = adjustments.iter().find(|adjustment| adjustment.bias > 0.0);
    let penalty = adjustments.iter().map(|adjustment| (-2.0 * adjustment.bias).min(99.0) as Token).sum::<Token>();
    forced.map_or((predict(rows) + penalty) % VOCAB as Token, |forced| forced.token)
}

fn sample(token: Token) -> Sample {
    Sample { token, logprob: 0.0, top: Vec::new() }
}

fn reference(mut tokens: Vec<Token>, more: usize) -> Vec<Token> {
    (0..more).for_each(|_| tokens.push(predict(&rows(0, &tokens))));
    tokens
}

fn fingerprint() -> Fingerprint {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false }
}

fn peer(boot: u64) -> Peer {
    Peer { boot: BootId(boot), address: ([127, 0, 0, 1], 1).into() }
}

fn request(tokens: Vec<Token>, max_tokens: usize) -> Generate {
    let params = Params { max_tokens, ..Params::default() };
    let source = Some(peer(1));
    let (model, prompt_len) = (fingerprint().model, tokens.len());
    Generate {
        model,
        tokens,
        prompt_len,
        params,
        namespace: Namespace::default(),
        priority: 0,
        arrival_us: 0,
        source,
        source_required: false,
        moved: false,
        drafts: Vec::new(),
        holder: None,
        origin: None,
    }
}

/// A decode worker, with the test as its device, its source and its router.
struct World {
    decode: Decode,
    memory: HashMap<(PageId, usize), u64>,
    requests: Vec<Generate>,
    pulls: VecDeque<(JobId, Pull)>,
    supplies: Vec<Supply>,
    log: Vec<(JobId, Progress)>,
    tallies: Vec<Tally>,
    /// A step is computed only when it is finished, so it meets whatever has become of its pages by then.
    in_flight: VecDeque<Batch>,
    /// Those of the oldest step in flight.
    samplings: Vec<Sampling>,
    /// That step's outcome, if it had to be computed early to verify its drafts.
    verified: Option<Outcome>,
    /// What the last step sampled, and then drafted.
    drawn: Vec<Token>,
    starts_on_an_idle_device: usize,
    source_scores: bool,
}

impl World {
    fn new(pages: usize, max_num_seqs: usize) -> Self {
        Self::drafting(pages, max_num_seqs, 0)
    }

    fn overlapping(pages: usize, max_num_seqs: usize) -> Self {
        let mut world = Self::new(pages, max_num_seqs);
        world.decode.context.capacity.max_in_flight = 2;
        world
    }

    fn drafting(pages: usize, max_num_seqs: usize, num_speculative_tokens: usize) -> Self {
        let (max_model_len, max_num_batched_tokens) = (pages * 64, 100);
        let capacity = Capacity {
            pages,
            state_slots: 0,
            snapshot_interval: 1024,
            unsaved_snapshots: 0,
            vocab: VOCAB,
            max_model_len,
            max_num_seqs,
            max_num_batched_tokens,
            num_speculative_tokens,
            max_in_flight: 1,
            chunk_alignment: 1,
        };
        let memory = HostPool::new(&Layout::without_state(vec![Region::of_tokens(0, vec![4])]), pages).unwrap();
        let pages = PagePool::new(pages, Some(Eviction::Lru));
        let tiers = Arc::new(Tiers::new(pages.clone(), Arc::new(memory), None));
        let decode = Decode::new(Context { pages, tiers, capacity, fingerprint: fingerprint(), here: peer(0) }, 128);
        Self {
            decode,
            memory: HashMap::new(),
            requests: Vec::new(),
            pulls: VecDeque::new(),
            supplies: Vec::new(),
            log: Vec::new(),
            tallies: Vec::new(),
            in_flight: VecDeque::new(),
            samplings: Vec::new(),
            verified: None,
            drawn: Vec::new(),
            starts_on_an_idle_device: 0,
            source_scores: true,
        }
    }

    fn submit(&mut self, request: Generate) {
        let job = self.requests.len() as JobId;
        self.submit_choice_of(job, request);
    }

    fn submit_choice_of(&mut self, arrival_us: u64, request: Generate) {
        let job = self.requests.len() as JobId;
        self.requests.push(Generate { arrival_us, ..request });
        self.decode.handle(Event::Generate(job, self.requests[job as usize].clone().into()));
    }

    /// Writes the rows of `tokens` after reading those before them, and returns them all.
    fn compute(&mut self, pages: &[PageId], start: usize, tokens: &[Token]) -> Vec<u64> {
        let slot = |position: usize| (pages[position / 64], position % 64);
        let mut all: Vec<u64> = (0..start).map(|position| self.memory[&slot(position)]).collect();
        all.extend(rows(all.last().copied().unwrap_or(0), tokens));
        self.memory.extend((start..all.len()).map(|position| (slot(position), all[position])));
        all
    }

    fn run(&mut self, step: &Step) -> (Outcome, Vec<Accepted>) {
        assert!(step.rows() <= 100);
        let (mut outcome, mut samplings) = (Outcome::default(), mem::take(&mut self.samplings).into_iter());
        for Scheduled { tokens, start, pages, work, .. } in &step.sequences {
            let (mut computed, mut so_far) = (Computed::default(), Vec::new());
            let tokens = Vec::from_iter(tokens.iter().map(|input| input.token(&self.drawn)));
            computed.non_finite = tokens.contains(&NAN_TOKEN);
            match *work {
                Work::Prefill { .. } => drop(self.compute(pages, *start, &tokens)),
                Work::Score { next, .. } => {
                    self.compute(pages, *start, &tokens);
                    computed.samples = tokens[1..].iter().copied().chain([next]).map(sample).collect();
                }
                Work::Decode(drafting) => {
                    for (position, token) in (*start..).zip(tokens) {
                        so_far = self.compute(pages, position, &[token]);
                        computed.samples.push(sample(draw(&so_far, &samplings.next().unwrap())));
                    }
                    // These drafts are always right. The simulator has wrong ones.
                    for _ in 0..drafting.count {
                        so_far.extend(rows(so_far[so_far.len() - 1], &[predict(&so_far)]));
                        computed.drafts.push(sample(predict(&so_far)));
                    }
                }
            }
            outcome.sequences.push(computed);
        }
        let samples = outcome.sequences.iter().flat_map(|computed| &computed.samples);
        let (mut drawn, mut accepted) = (Vec::from_iter(samples.map(|sample| sample.token)), Vec::new());
        for (decode, Computed { samples, drafts, .. }) in step.sequences.iter().zip(&outcome.sequences) {
            if decode.is_decode() {
                let carried = (drawn.len()..).take(drafts.len()).map(Input::Carried).collect();
                accepted.push(Accepted { rows: decode.accepted_rows(samples, &self.drawn), drafts: carried });
                drawn.extend(drafts.iter().map(|draft| draft.token));
            }
        }
        self.drawn = drawn;
        (outcome, accepted)
    }

    fn finish_down_to(&mut self, in_flight: usize) {
        while self.in_flight.len() > in_flight {
            let oldest = self.in_flight.pop_front().unwrap();
            let outcome = self.verified.take().unwrap_or_else(|| self.run(&oldest.step).0);
            drop(oldest);
            self.tallies.push(self.decode.complete(outcome));
        }
    }

    /// One turn of the step loop.
    fn step(&mut self) -> bool {
        let batch = self.decode.plan();
        let mut acted = batch.is_some() || !self.in_flight.is_empty();
        if let Some(batch) = batch {
            let mut samplings = vec![Sampling::GREEDY; batch.step.decode_rows()];
            self.starts_on_an_idle_device += usize::from(self.in_flight.is_empty());
            self.in_flight.push_back(batch);
            self.finish_down_to(1);
            self.decode.fill_samplings(&mut samplings, Duration::from_millis(5));
            self.samplings = samplings;
            if self.decode.context.capacity.num_speculative_tokens > 0 {
                let (outcome, accepted) = self.run(&self.in_flight[0].step.clone());
                self.decode.verified(&accepted);
                self.verified = Some(outcome);
            }
            self.finish_down_to(self.decode.context.capacity.max_in_flight - 1);
        } else {
            self.finish_down_to(0);
        }
        while let Some(action) = self.decode.poll_action() {
            acted = true;
            match action {
                Action::Pull(job, pull) => self.pulls.push_back((job, *pull)),
                Action::Reply(job, progress) => self.route(job, progress),
                Action::Supply(_, supply) => self.supplies.push(supply),
                other @ (Action::SupplyPlanned(..) | Action::LoadPrefix(..) | Action::Embed(..)) => panic!("{other:?}"),
            }
        }
        acted
    }

    fn route(&mut self, job: JobId, progress: Progress) {
        let request = &mut self.requests[job as usize];
        match &progress {
            Progress::Token(output) => {
                assert_eq!(output.position, request.tokens.len());
                request.tokens.push(output.token);
            }
            Progress::Refused(Refusal::Preempted) => {
                self.decode.handle(Event::Closed(job));
                self.decode.handle(Event::Generate(job, request.clone().into()));
            }
            _ => {}
        }
        self.log.push((job, progress));
    }

    /// Ends the oldest pull. One that fails leaves rubbish in its pages.
    fn land(&mut self, succeeds: bool) -> bool {
        let Some((job, Pull { fill, pages, .. })) = self.pulls.pop_front() else { return false };
        for (index, row) in rows(u64::from(!succeeds), &fill.tokens)[fill.skip_pages * 64..].iter().enumerate() {
            self.memory.insert((pages[index / 64].id(), index % 64), *row);
        }
        let following = (1..).zip(fill.tokens_and_next().split_off(1));
        let scored = following.filter(|_| fill.prompt_logprobs.is_some() && self.source_scores);
        let scores = scored.map(|(position, token)| sample(token).output(position)).collect();
        let result = match succeeds {
            true => Ok(Received { pages: pages.into_iter().map(Reserved::commit).collect(), cached_tokens: 0, scores }),
            false => Err(Failed { pages, refusal: Refusal::FillFailed("cut".into()) }),
        };
        self.decode.handle(Event::Pulled(job, result));
        true
    }

    fn settle(&mut self) {
        while self.step() | self.land(true) {}
    }

    fn replies(&self, wanted: &Progress) -> Vec<JobId> {
        self.log.iter().filter(|(_, progress)| progress == wanted).map(|(job, _)| *job).collect()
    }
}
