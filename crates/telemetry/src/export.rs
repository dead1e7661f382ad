//! Sets up OpenTelemetry's SDK, which sends ended spans to a collector in batches.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use tokio::runtime::{self, Runtime};

use crate::settings::Settings;

/// How long an exit waits for the last batch.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

pub type StartError = Box<dyn std::error::Error + Send + Sync>;

/// Dropping it sends the spans that still wait.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// Switches tracing on for this process, if the environment names an endpoint.
    pub fn start(role: &str) -> Result<Option<Self>, StartError> {
        let Some(settings) = Settings::read(role, |name| std::env::var(name).ok())? else { return Ok(None) };
        let collector = Collector::new(&settings)?;
        let resource = Resource::builder_empty()
            .with_detector(Box::new(TelemetryResourceDetector))
            .with_attributes(settings.resource.into_iter().map(|(key, value)| KeyValue::new(key, value)));
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(collector)
            .with_sampler(settings.sampler)
            .with_resource(resource.build())
            .build();
        TRACER.get_or_init(|| provider.tracer("baton"));
        Ok(Some(Self(provider)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        // A collector that fails has been reported already.
        drop(self.0.shutdown_with_timeout(EXIT_TIMEOUT));
    }
}

/// The OTLP exporter on a runtime of its own, so that it takes no thread that carries tokens, and outlives them all.
#[derive(Debug)]
struct Collector {
    otlp: opentelemetry_otlp::SpanExporter,
    runtime: Runtime,
    is_failing: AtomicBool,
}

impl Collector {
    fn new(Settings { protocol, url, timeout, .. }: &Settings) -> Result<Self, StartError> {
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).thread_name("traces").enable_all().build()?;
        let _entered = runtime.enter();
        let builder = opentelemetry_otlp::SpanExporter::builder();
        let otlp = if *protocol == Protocol::Grpc {
            let mut grpc = builder.with_tonic().with_endpoint(url).with_timeout(*timeout);
            if url.starts_with("https://") {
                baton_http::use_ring();
                grpc = grpc.with_tls_config(ClientTlsConfig::new().with_native_roots());
            }
            grpc.build()?
        } else {
            // A proxy in the environment is there for the hub, and would not reach a collector in the cluster.
            let client = baton_http::builder(url).no_proxy().redirect(reqwest::redirect::Policy::none());
            let http = builder.with_http().with_protocol(*protocol).with_endpoint(url).with_timeout(*timeout);
            http.with_http_client(client.timeout(*timeout).build()?).build()?
        };
        Ok(Self { otlp, runtime, is_failing: AtomicBool::new(false) })
    }
}

impl SpanExporter for Collector {
    /// Runs on the SDK's own thread, which may block.
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.runtime.block_on(self.otlp.export(batch));
        let was_failing = self.is_failing.swap(result.is_err(), Relaxed);
        if let Err(error) = &result
            && !was_failing
        {
            tracing::warn!("traces are dropped until the collector takes them: {error}");
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
