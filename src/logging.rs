//! Log lines go to standard error, and name their process, since `baton up` mixes several.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use clap::ValueEnum;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) fn init(level: LevelFilter, format: LogFormat, process: &str) {
    let format = match format {
        LogFormat::Text => tracing_subscriber::fmt::layer()
            .with_writer(io::stderr)
            .with_ansi(io::stderr().is_terminal())
            .with_target(false)
            .log_internal_errors(false)
            .with_timer(TimeAndProcess(process.into()))
            .boxed(),
        LogFormat::Json => JsonLines { process: process.into() }.boxed(),
    };
    // Libraries warn of what we report better ourselves, so they are heard only when debugging.
    let libraries = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { level.min(LevelFilter::ERROR) };
    let filter = Targets::new().with_target("baton", level).with_default(libraries);
    tracing_subscriber::registry().with(format).with(filter).init();
}

struct TimeAndProcess(String);

impl FormatTime for TimeAndProcess {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        SystemTime.format_time(writer)?;
        write!(writer, " {:<7}", self.0)
    }
}

/// Writes one flat object a line: an event's fields, and those of the spans around it.
struct JsonLines {
    process: String,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let (Some(span), mut fields) = (context.span(id), Fields::default()) else { return };
        attributes.record(&mut fields);
        span.extensions_mut().insert(fields);
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut time = String::new();
        SystemTime.format_time(&mut Writer::new(&mut time)).ok();
        let head = [("time", &*time), ("level", event.metadata().level().as_str()), ("process", &self.process)];
        let mut line = Fields(head.into_iter().map(|(key, value)| (key.into(), value.into())).collect());
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            line.0.extend(span.extensions().get::<Fields>().into_iter().flat_map(|fields| fields.0.clone()));
        }
        event.record(&mut line);
        // In one write, so that the lines of several processes do not mix.
        drop(io::stderr().write_all(format!("{}\n", Value::Object(line.0)).as_bytes()));
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
