//! What a sequence has produced so far. This is all that another worker needs to carry it on.

use std::cmp::Ordering;

use baton_pages::{ModelId, Token};
use baton_protocol::{Finish, Generate, Member, Output, Params, Prefetch};

use super::{Job, Update};
use crate::placement::{Assignment, Need};

pub(super) struct Transcript {
    job: Job,
    arrival_us: u64,
    generated: Vec<Token>,
    /// The prompt's own outputs, until the first update takes them.
    scored: Vec<Output>,
    /// Set by the first output, since the rest must come from the same weights.
    model: Option<ModelId>,
    /// As the first worker to start it counted them.
    cached_tokens: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
#[error("it sent position {found} when {expected} was due")]
pub(super) struct Gap {
    found: usize,
    expected: usize,
}

impl Transcript {
    pub(super) fn new(job: Job, arrival_us: u64) -> Self {
        Self { job, arrival_us, generated: Vec::new(), scored: Vec::new(), model: None, cached_tokens: None }
    }

    pub(super) fn need(&self) -> Need {
        Need { model: self.model, under_way: true, ..self.job.need(&self.generated) }
    }

    /// The length that the sequence may reach on `worker`.
    pub(super) fn length_on(&self, worker: &Member) -> usize {
        self.job.prompt.len().saturating_add(self.job.params.max_tokens).min(worker.limits.max_model_len)
    }

    pub(super) fn generate(&self, Assignment { decode, source, source_required, holder }: &Assignment) -> Generate {
        let Job { prompt, params, .. } = &self.job;
        let unscored = self.generated.is_empty() && self.scored.len() + 1 < prompt.len();
        let prompt_logprobs = params.prompt_logprobs.filter(|_| unscored);
        Generate {
            model: decode.fingerprint.model,
            tokens: self.tokens(),
            prompt_len: prompt.len(),
            params: Params { max_tokens: self.length_on(decode) - prompt.len(), prompt_logprobs, ..params.clone() },
            namespace: prompt.namespace.clone(),
            priority: self.job.priority,
            arrival_us: self.arrival_us,
            source: *source,
            source_required: *source_required,
            moved: false,
            drafts: Vec::new(),
            holder: *holder,
            origin: None,
        }
    }

    /// There is nothing to prefetch without a source.
    pub(super) fn prefetch(&self, Assignment { decode, source, .. }: &Assignment) -> Option<Prefetch> {
        let (fingerprint, source) = (decode.fingerprint, (*source)?);
        let (namespace, media) = (self.job.prompt.namespace.clone(), self.job.params.media.clone());
        Some(Prefetch { fingerprint, tokens: self.tokens(), namespace, media, source })
    }

    fn tokens(&self) -> Vec<Token> {
        [&self.job.prompt, self.generated.as_slice()].concat()
    }

    fn len(&self) -> usize {
        self.job.prompt.len() + self.generated.len()
    }

    pub(super) fn started(&mut self, cached_tokens: usize) {
        self.cached_tokens.get_or_insert(cached_tokens.min(self.job.prompt.len()));
    }

    /// Takes outputs of the prompt, and says whether any was new. Each attempt scores from the start.
    pub(super) fn score(&mut self, outputs: Vec<Output>, worker: &Member) -> Result<bool, Gap> {
        let before = self.scored.len();
        for output in outputs {
            if self.generated.is_empty() && is_next(&output, self.scored.len() + 1)? {
                self.model = Some(worker.fingerprint.model);
                self.scored.push(output);
            }
        }
        Ok(self.scored.len() > before)
    }

    /// Makes an update of a token, unless it is a repeat.
    ///
    /// The update says whether the token is the last. The worker is about to say so too, but it may die first, and the
    /// next one would carry on past the end.
    pub(super) fn accept(&mut self, output: Output, worker: &Member) -> Result<Option<Update>, Gap> {
        if !is_next(&output, self.len())? {
            return Ok(None);
        }
        self.model = Some(worker.fingerprint.model);
        self.generated.push(output.token);
        let finish = match self.job.params.stop_tokens.contains(&output.token) {
            true => Some(Finish::Stop),
            false => (self.len() >= self.length_on(worker)).then_some(Finish::Length),
        };
        Ok(Some(self.update(Some(output), finish)))
    }

    pub(super) fn update(&mut self, output: Option<Output>, finish: Option<Finish>) -> Update {
        Update {
            prompt: std::mem::take(&mut self.scored),
            output,
            finish,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            weights: self.model.map(|model| model.weights),
        }
    }
}

fn is_next(output: &Output, expected: usize) -> Result<bool, Gap> {
    match output.position.cmp(&expected) {
        Ordering::Less => Ok(false),
        Ordering::Equal => Ok(true),
        Ordering::Greater => Err(Gap { found: output.position, expected }),
    }
}
