//! Log lines go to standard error, and name their process, since `baton up` mixes several.

use std::fmt;
use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::prelude::*;

pub(crate) fn init(level: LevelFilter, process: &str) {
    let format = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .with_timer(TimeAndProcess(process.into()));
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
