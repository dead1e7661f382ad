//! One request, and the check of every step of its answer against the model.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use baton_pages::{Digest, ModelId, PAGE_TOKENS, Token};
use baton_protocol::{Finish, Namespace, Output, Params, Sampling};
use baton_router::placement::{Prompt, SharedModel};
use baton_router::sequence::{Job, Update};

use super::device::{Context, POISON};
use super::env::{Dice, Tick};

/// The longest prompt and its longest answer fit in this many pages.
pub(super) const SEQUENCE_PAGES_MAX: usize = 4;
const PROMPT_MAX: usize = 3 * PAGE_TOKENS - 1;
/// Updates that a client can leave unread before it is behind.
const BACKLOG_MAX: usize = 4;

#[derive(Clone)]
pub(super) struct Client {
    pub(super) choices: usize,
    pub(super) namespace: Namespace,
    pub(super) priority: i64,
    /// Whether a check of fairness is waiting for it.
    pub(super) is_watched: bool,
    pub(super) arrives: Tick,
    pub(super) hangs_up: Option<Tick>,
    /// When it arrived, or got its latest step.
    pub(super) waits_since: Tick,
    /// It reads nothing in this time.
    stalls: Range<Tick>,
    unread: usize,
    prompt: Vec<Token>,
    params: Params,
    open_ended: bool,
    shared_model: Option<SharedModel>,
    /// The weights that the request's choices say they came from.
    weights: Arc<OnceLock<Digest>>,
    answered: usize,
    /// The tokens so far, under each model that could have given them.
    contexts: Vec<Context>,
    models: Vec<ModelId>,
}

impl Client {
    pub(super) fn new(dice: &mut Dice, models: &[ModelId], arrives: Tick) -> Self {
        // Most end near a page's edge, so that they soon need another, and share a prefix with others.
        let near_edge = dice.within(1..=2) * PAGE_TOKENS + 1 - dice.pick(&[0, 1, 2, 5, 12]);
        let anywhere = dice.within(1..=PROMPT_MAX);
        let len = dice.pick(&[1, PAGE_TOKENS - 2, anywhere, anywhere, near_edge, near_edge, near_edge]);
        let shared = if dice.one_in(2) { len } else { dice.within(0..=len) };
        let (theme, own) = (dice.below(2), dice.within(1..=POISON as usize - 1));
        let token = |position| (if position < shared { position + theme } else { position * own }) as Token % POISON;
        // Admission leaves room for two pages of growth, so only the longest answers cause preemption.
        let longest = SEQUENCE_PAGES_MAX * PAGE_TOKENS - len;
        let brief = dice.within(1..=PAGE_TOKENS);
        let params = Params {
            max_tokens: dice.pick(&[1, brief, brief, brief, longest]),
            stop_tokens: if dice.one_in(3) { vec![0] } else { Vec::new() },
            seed: dice.below(usize::MAX) as u64,
            prompt_logprobs: dice.one_in(8).then_some(0),
            frequency_penalty: dice.one_in(8).into(),
            ..Params::default()
        };
        let stall = arrives + dice.below(20);
        Self {
            arrives,
            waits_since: arrives,
            hangs_up: dice.one_in(6).then(|| arrives + dice.below(40)),
            stalls: stall..stall + if dice.one_in(6) { dice.below(60) } else { 0 },
            unread: 0,
            prompt: (0..len).map(token).collect(),
            params,
            choices: dice.pick(&[1, 1, 1, 1, 1, 3]),
            namespace: Namespace {
                tenant: dice.pick(&["", "", "", "other"]).into(),
                salt: dice.pick(&["", "", "", "", "salt"]).into(),
                user: dice.pick(&["", "", "", "", "ann", "bob"]).into(),
                shared_tokens: dice.pick(&[0, PAGE_TOKENS + 1]),
            },
            priority: dice.pick(&[0, 0, -1]),
            is_watched: false,
            open_ended: dice.one_in(4),
            shared_model: None,
            weights: Arc::default(),
            answered: 0,
            contexts: Vec::new(),
            models: models.to_vec(),
        }
    }

    /// One that reads all of its answer, and asks for nothing special.
    pub(super) fn plain(dice: &mut Dice, models: &[ModelId], arrives: Tick, len: usize, max_tokens: usize) -> Self {
        Self {
            choices: 1,
            namespace: Namespace::default(),
            priority: 0,
            hangs_up: None,
            stalls: 0..0,
            prompt: (0..len).map(|_| dice.below(POISON as usize) as Token).collect(),
            params: Params { max_tokens, ..Params::default() },
            open_ended: false,
            ..Self::new(dice, models, arrives)
        }
    }

    /// A client for each choice, which checks that choice alone.
    pub(super) fn into_choices(mut self) -> impl Iterator<Item = Self> {
        self.shared_model = (self.choices > 1).then(Arc::default);
        (0..self.choices as u32)
            .map(move |choice| Self { params: Params { choice, ..self.params.clone() }, ..self.clone() })
    }

    /// Makes the request kill every worker that computes its prompt.
    pub(super) fn poison(&mut self) {
        self.prompt[0] = POISON;
    }

    pub(super) fn job(&self) -> Job {
        let prompt = Prompt::new(self.prompt.as_slice(), self.namespace.clone());
        Job {
            prompt,
            params: self.params.clone(),
            priority: self.priority,
            open_ended: self.open_ended,
            shared_model: self.shared_model.clone(),
        }
    }

    /// A prompt's scores bind it to weights before any token names them.
    pub(super) fn may_be_bound_to(&self, weights: Digest) -> bool {
        let known = self.weights.get().copied().or_else(|| Some(self.shared_model.as_ref()?.get()?.weights));
        known.map_or(self.params.prompt_logprobs.is_some(), |known| known == weights)
    }

    pub(super) fn accept_only(&mut self, weights: Digest) {
        self.models.retain(|model| model.weights == weights);
    }

    pub(super) fn has_output(&self) -> bool {
        self.answered > 0
    }

    pub(super) fn read(&mut self, tick: Tick) {
        if !self.stalls.contains(&tick) {
            self.unread = 0;
        }
    }

    pub(super) fn is_behind(&self) -> bool {
        self.unread >= BACKLOG_MAX
    }

    pub(super) fn check(&mut self, Update { prompt, output, finish, cached_tokens, weights }: Update) {
        let weights = weights.expect("a token names its weights");
        assert_eq!(*self.weights.get_or_init(|| weights), weights, "one answer mixes two versions");
        assert!(!self.is_behind(), "a step came that the reader had no room for");
        assert!(cached_tokens <= self.prompt.len());
        let scored = self.params.prompt_logprobs.is_some() && self.answered == 0;
        assert_eq!(prompt.len(), if scored { self.prompt.len() - 1 } else { 0 }, "the prompt's outputs are miscounted");
        if self.answered == 0 {
            self.check_prompt(&prompt, weights);
        }

        let (output, position) =
            (output.expect("only a grammar ends without a token"), self.prompt.len() + self.answered);
        let penalty = self.params.frequency_penalty * self.answered as f32;
        let key = Sampling::key(self.params.seed, self.params.choice, position) ^ penalty as u64;
        self.expect(&output, position, |context| context.next_token(key));
        self.advance(output.token);
        (self.answered, self.unread) = (self.answered + 1, self.unread + 1);

        let at_a_limit = self.open_ended && finish.is_some() && (position + 1).is_multiple_of(PAGE_TOKENS);
        let expected = match self.params.stop_tokens.contains(&output.token) {
            true => Some(Finish::Stop),
            false => (self.answered == self.params.max_tokens || at_a_limit).then_some(Finish::Length),
        };
        assert_eq!(finish, expected, "the answer ends in the wrong place");
    }

    fn check_prompt(&mut self, outputs: &[Output], weights: Digest) {
        self.contexts = self.models.iter().filter(|model| model.weights == weights).map(Context::new).collect();
        for (position, token) in self.prompt.clone().into_iter().enumerate() {
            if position > 0 && !outputs.is_empty() {
                self.expect(&outputs[position - 1], position, |_| token);
            }
            self.advance(token);
        }
    }

    /// Keeps the models that give `output`. One of them must give the whole answer.
    fn expect(&mut self, output: &Output, position: usize, token: impl Fn(Context) -> Token) {
        assert_eq!(output.position, position, "a position was lost or repeated");
        self.contexts.retain(|&context| output.token == token(context) && output.logprob == context.logprob());
        assert!(!self.contexts.is_empty(), "an answer came from rows that are not its own, at {position}");
    }

    fn advance(&mut self, token: Token) {
        for context in &mut self.contexts {
            *context = context.then(token);
        }
    }
}
