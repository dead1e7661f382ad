//! Sends ended spans to a collector, in batches, from a thread that sleeps while there are none.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use prost::Message;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use crate::otlp::{self, Attribute, ExportRequest, Resource, ResourceSpans, Scope, ScopeSpans};
use crate::settings::{Sampler, SettingError, Settings};

/// Spans that may wait while the collector is slow or away. Further ones are dropped.
const QUEUE_MAX: usize = 8192;
const BATCH_MAX: usize = 512;
/// How long an exit waits for the last batch.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) static SINK: OnceLock<Sink> = OnceLock::new();

pub(crate) struct Sink {
    pub sampler: Sampler,
    queue: SyncSender<Item>,
}

enum Item {
    Span(Box<otlp::Span>),
    /// Dropped once all that came before it has been sent.
    Flush(SyncSender<()>),
}

impl Sink {
    pub(crate) fn offer(&self, span: Box<otlp::Span>) {
        drop(self.queue.try_send(Item::Span(span)));
    }
}

/// Dropping it sends the spans that still wait.
pub struct Exporter(());

impl Exporter {
    /// Switches tracing on for this process, if the environment names an endpoint.
    pub fn start(role: &str) -> Result<Option<Self>, SettingError> {
        let Some(settings) = Settings::read(role, |name| std::env::var(name).ok())? else { return Ok(None) };
        SINK.get_or_init(|| {
            let (sampler, (queue, items)) = (settings.sampler, mpsc::sync_channel(QUEUE_MAX));
            std::thread::spawn(move || export(&settings, &items));
            Sink { sampler, queue }
        });
        Ok(Some(Self(())))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let (flush, flushed) = mpsc::sync_channel(0);
        if SINK.get().is_some_and(|sink| sink.queue.try_send(Item::Flush(flush)).is_ok()) {
            flushed.recv_timeout(EXIT_PATIENCE).ok();
        }
    }
}

fn export(settings: &Settings, items: &Receiver<Item>) {
    let (agent, mut failing) = (agent(settings.timeout), false);
    while let Ok(first) = items.recv() {
        let due = Instant::now() + settings.delay;
        let later = std::iter::from_fn(|| items.recv_timeout(due.saturating_duration_since(Instant::now())).ok());
        let (mut spans, mut flush) = (Vec::new(), None);
        for item in std::iter::once(first).chain(later).take(BATCH_MAX) {
            match item {
                Item::Span(span) => spans.push(*span),
                Item::Flush(waiter) => {
                    flush = Some(waiter);
                    break;
                }
            }
        }
        if !spans.is_empty() {
            let failure = send(&agent, settings, spans).err();
            if let (false, Some(error)) = (std::mem::replace(&mut failing, failure.is_some()), failure) {
                tracing::warn!("traces are dropped until the collector takes them: {error}");
            }
        }
        drop(flush);
    }
}

fn agent(timeout: Duration) -> Agent {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    // A proxy in the environment is there for the hub, and would not reach a collector in the cluster.
    let config = Agent::config_builder().tls_config(tls.build()).proxy(None).max_redirects(0);
    let config = config.user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")));
    config.timeout_global(Some(timeout).filter(|timeout| !timeout.is_zero())).build().new_agent()
}

fn send(agent: &Agent, settings: &Settings, spans: Vec<otlp::Span>) -> Result<(), ureq::Error> {
    let attributes = settings.resource.iter().map(|(key, value)| Attribute::new(key, value.as_str())).collect();
    let scope_spans = ScopeSpans { scope: Scope { name: "baton".into() }, spans };
    let body = ExportRequest { resource_spans: ResourceSpans { resource: Resource { attributes }, scope_spans } };
    let request = agent.post(&settings.url).content_type("application/x-protobuf");
    let request = settings.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
    // Reading the reply to its end frees the connection for the next batch.
    request.send(body.encode_to_vec())?.body_mut().read_to_vec().map(drop)
}
