//! Gives each request that generates a span with OpenTelemetry's GenAI attributes.

use std::sync::Arc;

use baton_telemetry::Span;

use super::edge::REQUEST_ID;
use super::generate::Incoming;
use super::prompts::Generation;
use crate::stats::RequestSpan;

pub(super) fn request_span(Incoming { service, head, .. }: &Incoming) -> Arc<RequestSpan> {
    let header = |name: &str| head.headers.get(name)?.to_str().ok();
    let operation = if matches!(head.uri.path(), "/v1/completions" | "/generate") { "text_completion" } else { "chat" };
    let (model, id) = (service.config.served_model_name.as_str(), header(REQUEST_ID.as_str()).unwrap_or_default());
    let mut span = Span::entry(&format!("{operation} {model}"), header("traceparent"));
    span.set("gen_ai.operation.name", operation);
    span.set("gen_ai.provider.name", "baton");
    span.set("gen_ai.request.model", model);
    span.set("gen_ai.response.model", model);
    span.set("baton.request_id", id);
    Arc::new(RequestSpan::new(id.into(), span, service.metrics.clone()))
}

pub(super) fn describe(request_span: &RequestSpan, Generation { options, prompts, jobs, .. }: &Generation, id: &str) {
    request_span.set("gen_ai.response.id", id);
    request_span.set("gen_ai.usage.input_tokens", prompts.iter().map(|prompt| prompt.tokens.len()).sum::<usize>());
    request_span.set("gen_ai.request.choice.count", options.n);
    if let Some(job) = jobs.iter().flatten().next() {
        request_span.set("gen_ai.request.max_tokens", job.params.max_tokens);
        request_span.set("gen_ai.request.temperature", job.params.temperature);
        request_span.set("gen_ai.request.top_p", job.params.top_p);
    }
}
