//! Runs a checkpoint's cases through an engine, with the expected tokens forced.

use std::path::{Path, PathBuf};
use std::{env, fs};

use baton_checkpoint::Spec;
use baton_engine::{DeviceChoice, Engine, Settings};
use baton_group::Channel;
use baton_models::{AttentionConfig, Pretrained};
use baton_pages::{CacheDtype, PAGE_TOKENS, PageId, Token};
use baton_protocol::{
    Adjustment, Drafting, Input, MAX_TOP_LOGPROBS, Sample, Sampling, Scheduled, StateSlots, Step, Work,
};
use serde::Deserialize;

/// Pages for each case, enough for the longest wide prompt.
const CASE_PAGES: usize = 18;
/// Chunks that hold any prompt whole, and chunks that end inside pages.
pub(crate) const CHUNKS: [usize; 2] = [1100, 50];
/// Any rounding changes what these select, so they are compared in float32 only.
const RANDOM_INDEXERS: [&str; 4] = ["deepseek_v32", "glm_moe_dsa", "glm_moe_dsa_mtp", "deepseek_v4"];

pub(crate) struct Fixture {
    pub name: String,
    pub checkpoint: Pretrained,
    pub cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Expected {
    cases: Vec<Case>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Case {
    pub prompt: Vec<Token>,
    pub tokens: Vec<Token>,
    pub steps: Vec<Likeliest>,
    #[serde(default)]
    pub mtp_steps: Vec<Likeliest>,
    pub mtp_counts: Option<Counts>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Likeliest {
    pub top_ids: Vec<Token>,
    pub top_logprobs: Vec<f32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub(crate) struct Counts {
    pub drafted: usize,
    pub accepted: usize,
}

impl Likeliest {
    pub(crate) fn error(&self, sample: &Sample) -> f32 {
        let gap = |(id, expected): (&Token, &f32)| {
            let found = sample.top.iter().find(|(token, logprob)| token == id && !logprob.is_nan());
            found.map_or(f32::INFINITY, |(_, logprob)| (logprob - expected).abs())
        };
        self.top_ids.iter().zip(&self.top_logprobs).map(gap).fold(0.0, f32::max)
    }
}

/// The device of the comparisons that allow for rounding.
pub(crate) fn device() -> DeviceChoice {
    env::var("REFERENCE_DEVICE").map_or(DeviceChoice::Cpu, |name| name.parse().unwrap())
}

/// A test binary that was built elsewhere finds them from the working folder.
fn small_models() -> PathBuf {
    let here = PathBuf::from("tests/reference/models");
    if here.is_dir() { here } else { Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(here) }
}

impl Fixture {
    fn open(folder: &Path) -> Self {
        let Expected { cases } = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let spec = Spec { model: folder.display().to_string(), revision: None, max_model_len: None };
        let name = folder.file_name().unwrap().to_str().unwrap().into();
        Self { name, checkpoint: Pretrained::open(&spec).unwrap(), cases }
    }

    pub(crate) fn small(name: &str) -> Self {
        Self::open(&small_models().join(name))
    }

    pub(crate) fn all() -> Vec<Self> {
        Self::all_in(&small_models())
    }

    fn all_in(folder: &Path) -> Vec<Self> {
        let mut found: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        found.sort();
        assert!(!found.is_empty());
        found.iter().map(|folder| Self::open(folder)).collect()
    }

    /// Those of the comparisons that allow for rounding.
    pub(crate) fn rounded(wanted: impl Fn(&Self) -> bool) -> Vec<Self> {
        let mut fixtures = Self::all_in(&env::var_os("REFERENCE_MODELS").map_or_else(small_models, Into::into));
        fixtures.retain(|fixture| !RANDOM_INDEXERS.contains(&&*fixture.name) && wanted(fixture));
        assert!(!fixtures.is_empty());
        let shard = env::var("REFERENCE_SHARD").unwrap_or_else(|_| "0/1".into());
        let (index, count) = shard.split_once('/').expect("REFERENCE_SHARD is INDEX/COUNT");
        fixtures.into_iter().skip(index.parse().unwrap()).step_by(count.parse().unwrap()).collect()
    }

    pub(crate) fn has_draft_layer(&self) -> bool {
        self.checkpoint.config().draft.is_some()
    }

    /// Float32 on the CPU, with room for every case to have a chunk in one step.
    pub(crate) fn settings(&self, chunk: usize, num_speculative_tokens: usize) -> Settings {
        Settings {
            device: DeviceChoice::Cpu,
            kv_cache_dtype: CacheDtype::Float32,
            kv_cache_tokens: Some(self.cases.len() * CASE_PAGES * PAGE_TOKENS),
            max_num_seqs: Some(self.cases.len()),
            max_num_batched_tokens: Some(self.cases.len() * chunk),
            num_speculative_tokens,
            ..Settings::default()
        }
    }

    pub(crate) fn load(&self, settings: &Settings) -> Engine {
        Engine::load(&self.checkpoint, settings).unwrap()
    }

    /// Whether its pages hold keys and values, and not latents.
    pub(crate) fn is_gqa(&self) -> bool {
        !matches!(self.checkpoint.config().layers[0].attention, AttentionConfig::Mla(_))
    }

    /// [`Self::matches_with`] for bf16 pages.
    pub(crate) fn medians_match(&self, records: &[Record]) -> bool {
        self.matches_with(CacheDtype::Bf16, records)
    }

    /// Checks each prompt's median error, of its samples and of its drafts, and the 90th percentile of all errors.
    pub(crate) fn matches_with(&self, pages: CacheDtype, records: &[Record]) -> bool {
        let limit = match &*self.name {
            // These have their activations rounded as well.
            "deepseek_v2_w8a8" => 0.4,
            name if name.ends_with("_fp8") && device() != DeviceChoice::Cpu => 0.8,
            _ if pages == CacheDtype::Fp8 && self.is_gqa() => 0.3,
            _ => 0.15,
        };
        let lists = Vec::from_iter(records.iter().flat_map(|record| [&record.errors[..], &record.draft_errors]));
        let median = lists.iter().filter_map(|errors| percentile(errors, 50)).reduce(f32::max).unwrap();
        let (tail, tail_limit) = (percentile(&lists.concat(), 90).unwrap(), 2.0 * limit);
        println!("{}: median {median:.4} of {limit}, 90th percentile {tail:.4} of {tail_limit}", self.name);
        median <= limit && tail <= tail_limit
    }

    #[track_caller]
    pub(crate) fn assert_exact(&self, records: &[Record]) {
        let errors = records.iter().flat_map(|record| record.errors.iter().chain(&record.draft_errors));
        let worst = errors.copied().reduce(f32::max).unwrap();
        assert!(worst <= 0.001, "{}: {worst}", self.name);
    }
}

fn percentile(errors: &[f32], percent: usize) -> Option<f32> {
    let mut sorted = errors.to_vec();
    sorted.sort_by(f32::total_cmp);
    sorted.get(sorted.len() * percent / 100).copied()
}

/// What one case came to.
#[derive(Default)]
pub(crate) struct Record {
    /// One for each new token.
    pub errors: Vec<f32>,
    /// One for each step's first draft.
    pub draft_errors: Vec<f32>,
    /// Each step's drafts, with the number of new tokens that they follow.
    pub drafts: Vec<(usize, Vec<Sample>)>,
    pub counts: Counts,
}

#[derive(Clone, Copy)]
pub(crate) enum Drafts {
    /// They are fed to the next step.
    Verified,
    /// Every step has one row, so that there are drafts after every token.
    Dropped,
    /// Three expected tokens stand in for them, which takes no draft layer.
    Foreseen,
}

struct Sequence<'a> {
    case: &'a Case,
    tokens: Vec<Token>,
    pages: Vec<PageId>,
    slot: Option<PageId>,
    cached: usize,
    pending: Vec<Token>,
    record: Record,
}

impl Sequence<'_> {
    /// Its part in the next step, unless it is done. The samplings of its decode rows are added to the step's.
    fn plan(&mut self, chunk: usize, drafts: usize, samplings: &mut Vec<Sampling>) -> Option<Scheduled> {
        let Self { case, tokens, pages, slot, cached, pending, .. } = self;
        let start = *cached;
        let state = slot.map(|slot| StateSlots::at(slot, start));
        if start + 1 < case.prompt.len() {
            *cached = (start + chunk).min(case.prompt.len() - 1);
            return Some(
                Scheduled::prefill(&tokens[start..*cached], tokens[*cached], start, pages.clone()).with_state(state),
            );
        }
        pending.truncate((tokens.len() - start).checked_sub(2)?);
        samplings.extend(tokens[start + 1..][..=pending.len()].iter().map(|&token| forcing(token)));
        let tokens = [tokens[start]].into_iter().chain(pending.iter().copied()).map(Input::Known).collect();
        Some(Scheduled {
            tokens,
            start,
            pages: pages.clone(),
            state,
            media: Default::default(),
            work: greedy_drafts(drafts),
        })
    }

    fn complete(&mut self, samples: &[Sample], drafts: Vec<Sample>, mode: Drafts) {
        let Self { case, record, .. } = self;
        let accepted = self.pending.iter().zip(samples).take_while(|(draft, sample)| **draft == sample.token).count();
        record.counts.drafted += self.pending.len();
        record.counts.accepted += accepted;
        for sample in &samples[..=accepted] {
            record.errors.push(case.steps[record.errors.len()].error(sample));
        }
        self.cached += accepted + 1;
        self.pending = match mode {
            Drafts::Verified => drafts.iter().map(|draft| draft.token).collect(),
            Drafts::Dropped => Vec::new(),
            Drafts::Foreseen => self.tokens.iter().skip(self.cached + 1).take(3).copied().collect(),
        };
        record.draft_errors.extend(drafts.first().map(|draft| case.mtp_steps[record.errors.len() - 1].error(draft)));
        record.drafts.push((record.errors.len(), drafts));
    }
}

pub(crate) fn forcing(token: Token) -> Sampling {
    let adjustments = vec![Adjustment { token, penalty: 1.0, bias: 1000.0 }];
    Sampling { top_logprobs: MAX_TOP_LOGPROBS, adjustments, ..Sampling::GREEDY }
}

pub(crate) fn greedy_drafts(count: usize) -> Work {
    Work::Decode(Drafting { count, ..Drafting::default() })
}

/// Whether any replica's leader says yes. They ask between steps, when nothing else is on this channel.
fn any_replica(engine: &Engine, own: bool) -> bool {
    let (Some(group), others) = (engine.group(), engine.rank().counterparts().others()) else { return own };
    group.send(Channel::Sizes, &others, &own);
    others.iter().fold(own, |any, &rank| any | group.receive::<bool>(Channel::Sizes, rank).unwrap())
}

/// Runs the cases in shared steps, so short prompts decode beside the chunks of long ones. A replica goes on with empty
/// steps until its whole group is done.
pub(crate) fn run<'a>(engine: &mut Engine, cases: &'a [Case], chunk: usize, mode: Drafts) -> Vec<Record> {
    let has_state = engine.capacity().state_slots > 0;
    let sequence = |(index, case): (usize, &'a Case)| {
        let Case { prompt, tokens, .. } = case;
        let pages = (0..CASE_PAGES).rev().map(|page| (page * cases.len() + index) as PageId).collect();
        let tokens = [&prompt[..], tokens].concat();
        Sequence {
            case,
            tokens,
            pages,
            slot: has_state.then_some(index as PageId),
            cached: 0,
            pending: Vec::new(),
            record: Record::default(),
        }
    };
    let mut sequences: Vec<Sequence> = cases.iter().enumerate().map(sequence).collect();
    let depth = engine.capacity().num_speculative_tokens;
    loop {
        let mut samplings = Vec::new();
        let mut planned = Vec::from_iter(
            sequences
                .iter_mut()
                .enumerate()
                .filter_map(|(index, it)| Some((index, it.plan(chunk, depth, &mut samplings)?))),
        );
        planned.sort_by_key(|(_, scheduled)| !scheduled.is_decode());
        let (owners, scheduled): (Vec<usize>, Vec<Scheduled>) = planned.into_iter().unzip();
        let step = Step::from(scheduled);
        if !any_replica(engine, step.rows() > 0) {
            assert!(sequences.iter().all(|sequence| sequence.record.errors.len() == sequence.case.tokens.len()));
            return sequences.into_iter().map(|sequence| sequence.record).collect();
        }
        for (owner, computed) in owners.into_iter().zip(engine.step(&step, &samplings).unwrap().sequences) {
            assert!(!computed.non_finite);
            if !computed.samples.is_empty() {
                assert_eq!(computed.drafts.len(), depth);
                sequences[owner].complete(&computed.samples, computed.drafts, mode);
            }
        }
    }
}
