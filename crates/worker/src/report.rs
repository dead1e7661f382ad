//! The spans of one job. All of it happens in the job's task, and none on the engine's thread.

use std::sync::Arc;

use baton_protocol::{Fill, Origin, Progress, Refusal};
use baton_telemetry::{Kind, Span};
use baton_transfer::{Failed, Received};

/// Puts the request's id into the lines that are logged inside it, at any level.
pub(crate) fn log_span(origin: Option<&Origin>) -> tracing::Span {
    origin.map_or_else(tracing::Span::none, |origin| tracing::error_span!("request", request_id = origin.request_id))
}

/// One attempt at a sequence: `generate`, and under it `fill` and `decode`.
pub(crate) struct Attempt {
    origin: Option<Arc<Origin>>,
    /// Children come first, so that they end first.
    decode: Span,
    whole: Span,
    tokens: usize,
}

impl Attempt {
    pub(crate) fn new(origin: Option<Arc<Origin>>) -> Self {
        let whole = Span::continuing("generate", origin.as_ref().and_then(|origin| origin.traceparent.as_deref()));
        Self { origin, decode: Span::default(), whole, tokens: 0 }
    }

    /// Runs `pull` in a span, and has its source carry the trace on.
    pub(crate) async fn fill<Pull: Future<Output = Result<Received, Failed>>>(
        &self,
        fill: Fill,
        pull: impl FnOnce(Fill) -> Pull,
    ) -> Pull::Output {
        let mut span = self.whole.child("fill", Kind::Client);
        span.set("baton.fill.tokens", fill.tokens.len());
        span.set("baton.fill.skipped_pages", fill.skip_pages);
        let origin = self.origin.as_ref().map(|origin| origin.under(span.traceparent()));
        pull(Fill { origin, ..fill }).await.inspect_err(|_| span.fail("fill_failed"))
    }

    /// Notes a reply on its way out.
    pub(crate) fn reply(&mut self, progress: &Progress) {
        match progress {
            Progress::Started { cached_tokens, .. } => {
                self.whole.set("gen_ai.usage.cache_read.input_tokens", *cached_tokens);
                self.decode = self.whole.child("decode", Kind::Internal);
            }
            Progress::Token(_) => self.tokens += 1,
            Progress::Refused(refusal) => self.whole.fail(kind(refusal)),
            Progress::Prompt(_) | Progress::Leaving | Progress::Paused { .. } | Progress::Finished(_) => {}
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.decode.set("gen_ai.usage.output_tokens", self.tokens);
    }
}

fn kind(refusal: &Refusal) -> &'static str {
    match refusal {
        Refusal::Busy => "busy",
        Refusal::Preempted => "preempted",
        Refusal::Unread => "unread",
        Refusal::FillFailed(_) => "fill_failed",
        Refusal::Mismatch(_) => "mismatch",
        Refusal::Invalid(_) => "invalid",
        Refusal::GrammarsBusy => "grammars_busy",
        Refusal::NonFinite => "non_finite",
    }
}
