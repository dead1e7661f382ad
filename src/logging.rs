//! Log lines go to standard error, and name their process, since `baton up` mixes several.

use std::fmt;
use std::io::{self, IsTerminal, Write};

use baton_telemetry::DROPPED_LOG_LINES;
use clap::ValueEnum;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Lines that wait to be written. Beyond this they are dropped, so a log that nobody reads never stops serving.
const QUEUED_LINES_MAX: usize = 8192;

/// Dropping the result writes the lines that still wait, for a second at most.
pub(crate) fn init(level: LevelFilter, format: LogFormat, process: &str) -> WorkerGuard {
    let queue = NonBlockingBuilder::default().lossy(true).buffered_lines_limit(QUEUED_LINES_MAX).thread_name("log");
    let (output, guard) = queue.finish(Stderr { drops_reported: 0 });
    let dropped = output.error_counter();
    DROPPED_LOG_LINES.get_or_init(|| Box::new(move || dropped.dropped_lines()));
    let format = match format {
        LogFormat::Text => tracing_subscriber::fmt::layer()
            .with_writer(output)
            .with_ansi(io::stderr().is_terminal())
            .with_target(false)
            .log_internal_errors(false)
            .with_timer(TimeAndProcess(process.into()))
            .boxed(),
        LogFormat::Json => {
            std::panic::set_hook(Box::new(|panic| tracing::error!("a thread {panic}")));
            JsonLines { process: process.into(), output }.boxed()
        }
    };
    // Libraries warn of what we report better ourselves, so they are heard only when debugging.
    let libraries = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { level.min(LevelFilter::ERROR) };
    let filter = Targets::new().with_target("baton", level).with_default(libraries);
    tracing_subscriber::registry().with(format).with(filter).init();
    guard
}

/// Used by the log's own thread alone.
struct Stderr {
    drops_reported: usize,
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write(line)
    }

    /// Called when the queue is empty, so there is room to say what it lost.
    fn flush(&mut self) -> io::Result<()> {
        let dropped = DROPPED_LOG_LINES.get().map_or(0, |count| count());
        if dropped > self.drops_reported {
            tracing::warn!("{} log lines were dropped while nobody read them", dropped - self.drops_reported);
            self.drops_reported = dropped;
        }
        Ok(())
    }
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
    output: NonBlocking,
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
        drop(self.output.clone().write_all(format!("{}\n", Value::Object(line.0)).as_bytes()));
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
