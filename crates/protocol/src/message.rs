//! What peers say to each other. Every exchange is one stream, and closing it cancels its work.
//!
//! Messages are CBOR maps: a reader skips fields that it does not know, so a new field needs only a default. The
//! exception is [`Params`].

use std::sync::Arc;
use std::time::Duration;

use baton_pages::{Digest, Filled, Fingerprint, ModelId, Token};
use serde::{Deserialize, Serialize};

use crate::{Embed, Holder, Media, Member, ModelSource, Namespace, Pause, Peer, Role, UpdateOrder};

/// The first message on a stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Router to decode worker. Answered with [`Progress`] until `Finished` or `Refused`.
    Generate(Generate),
    /// Router to decode worker. Answered with one [`Progress`]: `Started` once the pages are here, or `Refused`.
    Prefetch(Prefetch),
    /// Worker to worker. Answered in the fill protocol.
    Fill(Fill),
    /// Worker to worker. Answered with a `Result<Embedded, Refusal>`, and then the raw bytes that it announces.
    Embed(Embed),
    /// Worker to worker. Sets up and proves a transport, in the transfer engine's own messages.
    Link,
    /// Operator to worker. Answered with one [`Status`](crate::Status) once it has no work left, just before it exits.
    Drain,
    /// Operator to worker: drain, and take up this role. Answered likewise once it is listed again.
    Become(Role),
    /// Operator to `baton up`. Answered when done, with a `Result<bool, String>`: whether `--autoscale` is on.
    Scale {
        role: Role,
        count: usize,
    },
    /// Router to worker. Answered with a [`LoadReport`](crate::LoadReport) at once, and again soon after each change.
    /// During a [`Request::Retire`] the router says, with a `bool`, whether it has sequences on the worker's weights.
    WatchLoad,
    /// Router to worker. Answered with [`CacheEvents`](crate::CacheEvents): a snapshot, and then each change.
    WatchCache,
    /// Operator to worker: forget every cached page, in every tier. Answered with a `Result<(), String>`.
    ClearCache,
    /// Router to worker. Answered with one [`Status`](crate::Status).
    Status,
    /// Router to worker: store, fetch or delete one of OpenAI's Responses.
    Response(crate::ResponseCommand),
    /// Worker to a router that holds the directory. The worker is a member while the stream is open.
    Join(Member),
    /// Rank to rank, on the endpoints of their group. Goes on in the group's own messages.
    Rank,
    /// Worker to a router that holds the directory. Answered with a [`Listing`](crate::Listing).
    List,
    /// Worker to worker: offer these weights, in this layout. Answered with a `Result` of their outline, or of why not.
    Weights {
        model: ModelId,
        layout: Digest,
    },
    /// Worker to worker: one batch of weights that were offered. Answered in the fill protocol.
    ReadWeights(Fill),
    /// Operator to worker: read this checkpoint and change nothing. Answered with a `Result<WeightUpdate, String>`.
    CheckWeights(ModelSource),
    /// Operator to worker: take no new request while this stream is open. Answered with a `Result<(), String>` once it
    /// has none left. The next three are answered likewise, when they are done.
    Retire(Pause),
    /// Operator to worker: drain, and load other weights.
    Update(UpdateOrder),
    /// Operator to worker: drain, and free the device's memory.
    Sleep,
    Wake,
}

/// A sequence is its tokens and its parameters, so any decode worker of the same model can carry it on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generate {
    pub model: ModelId,
    /// The prompt, and then whatever earlier attempts have produced.
    pub tokens: Vec<Token>,
    pub prompt_len: usize,
    pub params: Params,
    #[serde(flatten)]
    pub namespace: Namespace,
    /// Orders one tenant's requests. Lower goes first.
    #[serde(default)]
    pub priority: i64,
    /// When the router received the request, in microseconds since the Unix epoch. Older sequences come first.
    pub arrival_us: u64,
    /// Where to get the prompt's pages. With none, or if the fill fails, the decode worker computes them itself.
    pub source: Option<Peer>,
    /// Whether to refuse with [`Refusal::FillFailed`] instead, so that the router can name another source.
    pub source_required: bool,
    /// A leaving decode worker has paused this sequence. All of its pages then come from `source`, however few, and it
    /// is admitted at once or refused as [`Refusal::Busy`].
    pub moved: bool,
    /// What the leaving worker had drafted to follow `tokens`.
    pub drafts: Vec<Token>,
    /// The worker that has the longest prefix of `tokens`, if the decode worker has less. It may be `source`.
    pub holder: Option<Holder>,
    pub origin: Option<Arc<Origin>>,
}

/// Ties a worker's logs and spans to the client's request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub request_id: String,
    /// The sender's span, in W3C's form, if the request is traced.
    pub traceparent: Option<String>,
}

impl Origin {
    /// The same request, one hop further on.
    pub fn under(&self, traceparent: Option<String>) -> Arc<Self> {
        Arc::new(Self { request_id: self.request_id.clone(), traceparent })
    }
}

/// Copies the full pages of a sequence that is still running on `source`, and holds them while the stream is open.
///
/// A drain moves a sequence in four steps, of which the client can notice only the last two:
///
/// 1. The source says [`Progress::Leaving`], and goes on generating.
/// 2. The router asks the target to prefetch.
/// 3. The router sends [`Command::Pause`], and takes the source's tokens up to [`Progress::Paused`].
/// 4. The router sends the target a [`Generate`] that is `moved`. At its [`Progress::Started`] the router closes the
///    other two streams. If it fails instead, the router sends [`Command::Resume`].
///
/// If the two fingerprints differ, the target's own prefill worker stands in as `source` in steps 2 and 4.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prefetch {
    pub fingerprint: Fingerprint,
    /// The prompt and the output so far.
    pub tokens: Vec<Token>,
    #[serde(flatten)]
    pub namespace: Namespace,
    #[serde(default, skip_serializing_if = "Media::is_empty")]
    pub media: Media,
    pub source: Peer,
}

/// What a router may say on a [`Generate`] stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Pause,
    Resume,
}

/// What the output must conform to. All of a request's sequences share one copy of the text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Grammar {
    JsonSchema(Arc<str>),
    Regex(Arc<str>),
    Lark(Arc<str>),
}

/// Every field here changes the answer, so a worker refuses a request with one that it does not know. Leave a new field
/// out of the message while it has its neutral value, and older workers still serve the requests that do not use it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    /// Counts from the end of the prompt, as `min_tokens` does. At least 1.
    pub max_tokens: usize,
    /// `stop_tokens` cannot be sampled until there are this many.
    pub min_tokens: usize,
    /// Each ends the sequence, and is sent as its last token.
    pub stop_tokens: Vec<Token>,
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    /// Which of the request's choices this is. Each draws its own random numbers.
    pub choice: u32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(Token, f32)>,
    /// Alternatives to report with each token.
    pub top_logprobs: usize,
    /// Asks for [`Progress::Prompt`], with this many alternatives, unless there is output already. The whole prompt is
    /// then computed, since a cached page holds no logits.
    pub prompt_logprobs: Option<usize>,
    pub grammar: Option<Grammar>,
    #[serde(default, skip_serializing_if = "Media::is_empty")]
    pub media: Media,
}

/// One greedy token, with nothing adjusted.
impl Default for Params {
    fn default() -> Self {
        Self {
            max_tokens: 1,
            min_tokens: 0,
            stop_tokens: Vec::new(),
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            choice: 0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            top_logprobs: 0,
            prompt_logprobs: None,
            grammar: None,
            media: Media::default(),
        }
    }
}

/// Asks for the KV pages of `tokens`, leaving out the first `skip_pages`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fill {
    pub fingerprint: Fingerprint,
    pub tokens: Vec<Token>,
    pub skip_pages: usize,
    /// Asks too for the snapshot at the end of `tokens`, which then fill whole pages. It travels as one more page.
    #[serde(default)]
    pub snapshot: bool,
    #[serde(flatten)]
    pub namespace: Namespace,
    /// All of the prompt's, even what lies beyond `tokens`.
    #[serde(default, skip_serializing_if = "Media::is_empty")]
    pub media: Media,
    #[serde(default)]
    pub priority: i64,
    pub arrival_us: u64,
    /// The token after `tokens`, which a draft layer's last row depends on.
    pub next: Token,
    /// Refuse rather than compute. `tokens` then fill whole pages.
    pub cached_only: bool,
    /// Asks for the logprob of each token after the first, with this many alternatives. Release 59e794a sends none.
    #[serde(default)]
    pub prompt_logprobs: Option<usize>,
    /// Where the source can fetch a prefix that it lacks.
    pub holder: Option<Holder>,
    /// How long the request has waited for the store already.
    pub store_wait: Duration,
    pub origin: Option<Arc<Origin>>,
}

impl Fill {
    /// All of `tokens`, in the default namespace.
    pub fn new(fingerprint: Fingerprint, tokens: Vec<Token>) -> Self {
        Self {
            fingerprint,
            tokens,
            skip_pages: 0,
            snapshot: false,
            namespace: Namespace::default(),
            media: Media::default(),
            priority: 0,
            arrival_us: 0,
            next: 0,
            cached_only: false,
            prompt_logprobs: None,
            holder: None,
            store_wait: Duration::ZERO,
            origin: None,
        }
    }

    /// Seeds the checksums of its pages. A source that knows nothing of media then cannot pass for one that does.
    pub fn checksum_salt(&self) -> String {
        let marks = self.media.marks().into_iter().map(|(_, mark)| mark.to_string());
        std::iter::once(self.namespace.private_salt().into_owned()).chain(marks).collect()
    }

    pub fn tokens_and_next(&self) -> Vec<Token> {
        [&self.tokens[..], &[self.next]].concat()
    }
}

/// A committed fill. If it has a snapshot, that is the last of its pages.
#[derive(Debug)]
pub struct Received {
    pub pages: Vec<Filled>,
    /// Positions that the source found in its cache.
    pub cached_tokens: usize,
    /// What the source sent for [`Fill::prompt_logprobs`].
    pub scores: Vec<Output>,
}

/// The most of a prompt's outputs in one message. With every alternative they come to less than 3 MiB.
pub const SCORES_PER_MESSAGE: usize = 8192;

/// A decode worker's replies to [`Generate`]. A stream that ends without `Finished` or `Refused` has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// The sequence has its pages and no further use for its source. Sent once, before the first token.
    Started {
        /// Positions that no worker had to compute.
        cached_tokens: usize,
        /// Whether any pages came from the source.
        pulled: bool,
    },
    /// The next of the prompt's own tokens, from position 1, with their logprobs. All come before the first `Token`.
    Prompt(Vec<Output>),
    Token(Output),
    /// The worker is draining, and this sequence is ready to be moved. If it is not, it finishes here. Sent once.
    Leaving,
    /// Answers [`Command::Pause`]: no token follows until [`Command::Resume`], and the pages are held.
    Paused {
        drafts: Vec<Token>,
    },
    Finished(Finish),
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// Counted from the start of the prompt.
    pub position: usize,
    pub token: Token,
    pub logprob: f32,
    pub top: Vec<(Token, f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    Stop,
    Length,
}

/// Why a worker will not start, or go on with, a sequence or a fill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// Worth trying again, here or elsewhere.
    #[error("the worker's queue is full")]
    Busy,
    /// Worth trying again at once, with the tokens so far.
    #[error("another sequence needed its seat or its pages")]
    Preempted,
    /// Worth trying again once the reader has caught up.
    #[error("its tokens were not being read")]
    Unread,
    /// Worth trying again with another source.
    #[error("the fill failed: {0}")]
    FillFailed(String),
    /// Only another worker can serve it.
    #[error("{0}")]
    Mismatch(String),
    /// No worker will serve it.
    #[error("{0}")]
    Invalid(String),
    /// Worth trying again after a while. The worker still takes other sequences.
    #[error("other grammars are taking too long to compile")]
    GrammarsBusy,
    /// No worker with these weights will serve it.
    #[error("the model computed NaN or infinite values; its weights may be damaged")]
    NonFinite,
}

#[cfg(test)]
mod tests {
    use ciborium::Value;

    use super::*;

    #[test]
    fn a_parameter_from_a_later_version_is_refused_by_name() {
        let mut params = Value::serialized(&Params::default()).unwrap();
        assert_eq!(params.deserialized::<Params>().unwrap(), Params::default());
        params.as_map_mut().unwrap().push(("typical_p".into(), 0.5.into()));
        assert!(params.deserialized::<Params>().unwrap_err().to_string().contains("typical_p"));
    }
}
