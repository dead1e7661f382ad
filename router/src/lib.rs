//! The front of the mesh: OpenAI's API on one side, streams to decode workers on the other.
//!
//! A request is validated and tokenized once (`api`, `text`) and becomes a sequence for each choice. A sequence waits
//! for workers (`placement`, driven by `dispatch`) and outlives any of them (`sequence`). Its tokens become text in
//! `choice`, and its text becomes reasoning and tool calls in `parsers`.

mod api;
pub mod budget;
mod choice;
mod conversation;
mod demand;
mod dispatch;
mod members;
mod metrics;
mod page;
mod parsers;
pub mod placement;
pub mod sequence;
mod stats;
mod status;
mod tenant;
mod text;

use std::path::PathBuf;
use std::sync::Arc;

use baton_mesh::{Endpoint, Members};
use baton_models::Pretrained;
use baton_protocol::{Provenance, now_us};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use crate::api::edge::EdgeConfig;
use crate::api::{CheckedImages, Lanes};
use crate::demand::Estimator;
pub use crate::demand::{Demand, Needed, Targets};
use crate::dispatch::Dispatcher;
pub use crate::members::{RepeatedModel, members_by_model};
use crate::metrics::Metrics;
pub use crate::parsers::{ReasoningParser, ToolCallParser};
pub use crate::placement::ReplayRouter;
use crate::placement::{Identity, Placement};
use crate::status::Survey;
pub use crate::status::{MeshStatus, Mismatch, WorkerState, WorkerStatus};
pub use crate::tenant::{KeyError, Keys, Tenant, parse_key_file};
use crate::text::Model;

#[derive(Default)]
pub struct Config {
    pub served_model_name: String,
    /// Other names that a request may give for the model.
    pub model_aliases: Vec<String>,
    /// With several models, that of the first holds for all.
    pub edge: EdgeConfig,
    /// A file, or a template itself. This and the parsers replace what the checkpoint implies.
    pub chat_template: Option<String>,
    pub tool_call_parser: Option<ToolCallParser>,
    pub reasoning_parser: Option<ReasoningParser>,
    /// The hosts that images may be fetched from, each with or without a port.
    pub allowed_media_domains: Vec<String>,
    pub without_prefill: WithoutPrefill,
    pub targets: Targets,
    pub disable_status_page: bool,
    /// `/ready` first waits, once, for this many workers of each role.
    pub expected_prefill: usize,
    pub expected_decode: usize,
}

/// What happens to a prompt that no prefill worker can take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WithoutPrefill {
    /// The decode worker computes it.
    #[default]
    Local,
    /// It waits for one, for a limited time.
    Wait,
}

/// A tokenizer file or a chat template that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot load {}: {cause}", path.display())]
pub struct StartError {
    path: PathBuf,
    cause: String,
}

pub struct Router(Arc<Service>);

/// What the handlers share.
struct Service {
    config: Config,
    model: Model,
    endpoint: Endpoint,
    dispatcher: Arc<Dispatcher>,
    lanes: Lanes,
    checked_images: CheckedImages,
    metrics: Arc<Metrics>,
    survey: watch::Receiver<Survey>,
    started_s: u64,
    /// Dropping this stops following the workers.
    _background: JoinSet<()>,
}

impl Router {
    /// Loads the tokenizer and the chat template, and starts to follow `members`. Needs a tokio runtime.
    pub fn new(
        config: Config,
        checkpoint: &Pretrained,
        endpoint: Endpoint,
        members: Members,
    ) -> Result<Self, StartError> {
        let model = Model::load(checkpoint, &config)?;
        let placement = Placement::new(identity(checkpoint), config.without_prefill)
            .with_folder(Provenance::hash_folder(checkpoint.folder()))
            .expecting(config.expected_prefill, config.expected_decode);
        let dispatcher = Arc::new(Dispatcher::new(placement));
        let mut background = JoinSet::new();
        background.spawn(dispatcher.clone().follow(endpoint.clone(), members));
        background.spawn(config.edge.keys.clone().follow_file());
        let (estimator, (latest, survey)) = (Estimator::new(config.targets), watch::channel(Survey::default()));
        background.spawn(status::keep_surveying(endpoint.clone(), dispatcher.clone(), estimator, latest));
        Ok(Self(Arc::new(Service {
            config,
            model,
            endpoint,
            dispatcher,
            lanes: Lanes::default(),
            checked_images: CheckedImages::default(),
            metrics: Arc::default(),
            survey,
            started_s: now_us() / 1_000_000,
            _background: background,
        })))
    }

    /// The HTTP routes. They keep the router alive.
    pub fn app(&self) -> axum::Router {
        Self::app_for(std::slice::from_ref(self))
    }

    /// The HTTP routes of one or more models, which a request chooses by its `model`.
    pub fn app_for(routers: &[Self]) -> axum::Router {
        api::edge::app(routers.iter().map(|router| router.0.clone()).collect())
    }
}

impl Config {
    fn has_name(&self, name: &str) -> bool {
        name == self.served_model_name || self.model_aliases.iter().any(|alias| alias == name)
    }
}

fn identity(checkpoint: &Pretrained) -> Identity {
    Identity { tokenizer: checkpoint.tokenizer_digest(), config: checkpoint.config_digest() }
}

impl Service {
    /// The longest sequence that the mesh takes at present.
    fn max_model_len(&self) -> usize {
        self.dispatcher.longest_sequence().unwrap_or(usize::MAX).min(self.model.max_model_len)
    }
}
