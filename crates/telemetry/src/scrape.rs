//! The answer to `GET /metrics`. Its values are read when it is asked for, so nothing is kept up to date for it.

use std::fmt::Write;
use std::sync::OnceLock;
use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// From a transfer's tail to a long answer. The default targets, 0.1 s and 2 s, are among them.
const BUCKETS_S: [f64; 24] = [
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.0, 3.0, 5.0,
    10.0, 30.0, 60.0, 180.0, 600.0,
];

/// Labels are constants, so no request can add a series.
type Labels<const N: usize> = [(&'static str, &'static str); N];
type Float = std::sync::atomic::AtomicU64;

/// Set by the process's logger: how many lines it has dropped because nobody read them.
pub static DROPPED_LOG_LINES: OnceLock<Box<dyn Fn() -> usize + Send + Sync>> = OnceLock::new();

/// A histogram of times.
pub struct Latency(Histogram);

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new(BUCKETS_S))
    }
}

impl Latency {
    pub fn observe(&self, time: Duration) {
        self.0.observe(time.as_secs_f64());
    }
}

/// Every name gets `baton_` in front, and a counter's gets `_total` behind.
pub struct Scrape(Registry);

impl Scrape {
    /// `role` becomes a label of every series.
    pub fn new(role: Option<&'static str>) -> Self {
        Self(Registry::with_prefix_and_labels("baton", role.map(|role| ("role".into(), role.into())).into_iter()))
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    pub fn counter(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    pub fn latency(&mut self, name: &str, help: &str, latency: &Latency) {
        self.0.register(name, help, latency.0.clone());
    }

    pub fn gauges<const N: usize>(&mut self, name: &str, help: &str, all: impl IntoIterator<Item = (Labels<N>, f64)>) {
        let family = Family::<Labels<N>, Gauge<f64, Float>>::default();
        for (labels, value) in all {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    pub fn counters(&mut self, name: &str, help: &str, label: &'static str, all: &[(&'static str, u64)]) {
        let family = Family::<Labels<1>, Counter>::default();
        for &(label_value, count) in all {
            family.get_or_create(&[(label, label_value)]).inc_by(count);
        }
        self.0.register(name, help, family);
    }

    /// For labels whose values are the operator's own names, such as those of models and tenants.
    pub fn named_counters<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = ([(&'static str, &'a str); N], u64)>,
    ) {
        let family = Family::<[(&'static str, String); N], Counter>::default();
        for (labels, count) in all {
            family.get_or_create(&labels.map(|(label, value)| (label, value.to_owned()))).inc_by(count);
        }
        self.0.register(name, help, family);
    }

    pub fn dropped_log_lines(&mut self) {
        let count = DROPPED_LOG_LINES.get().map_or(0, |count| count());
        self.counter("log_lines_dropped", "Log lines that were dropped because nobody read them", count as f64);
    }

    /// The library writes OpenMetrics. Prometheus's own format, which every scraper and `promtool` read, differs here
    /// only in that a counter's `HELP` and `TYPE` lines have the `_total` too.
    pub fn text(&self) -> Result<String, std::fmt::Error> {
        let (mut open, mut text) = (String::new(), String::new());
        encode(&mut open, &self.0)?;
        let mut lines = open.lines().filter(|line| *line != "# EOF").peekable();
        while let Some(line) = lines.next() {
            let described = line.strip_prefix("# HELP ").and_then(|rest| rest.split_once(' '));
            match described.filter(|_| lines.next_if(|next| next.ends_with(" counter")).is_some()) {
                Some((name, help)) => writeln!(text, "# HELP {name}_total {help}\n# TYPE {name}_total counter")?,
                None => writeln!(text, "{line}")?,
            }
        }
        Ok(text)
    }
}

impl IntoResponse for Scrape {
    fn into_response(self) -> Response {
        let text = self.text().expect("writing to a string cannot fail");
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
    }
}

/// Puts scrapes together, with `label` to tell their series apart. Prometheus wants a metric's series to follow one
/// description.
pub fn merge_scrapes(label: &str, scrapes: &[(String, String)]) -> String {
    let mut metrics: Vec<(&str, String)> = Vec::new();
    for (value, scrape) in scrapes {
        let pair = format!("{label}=\"{}\"", escaped(value));
        for metric in scrape.split("# HELP ").skip(1) {
            let lines = metric.split_inclusive('\n');
            let (description, series) = metric.split_at(lines.take(2).map(str::len).sum());
            let series = series.lines().map(|line| match line.split_once('{') {
                Some((name, rest)) => format!("{name}{{{pair},{rest}\n"),
                None => line.replacen(' ', &format!("{{{pair}}} "), 1) + "\n",
            });
            match metrics.iter_mut().find(|(known, _)| *known == description) {
                Some((_, all)) => all.extend(series),
                None => metrics.push((description, series.collect())),
            }
        }
    }
    metrics.iter().flat_map(|(description, series)| ["# HELP ", description, series]).collect()
}

/// A label's value, as the text format writes it.
fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_series_stand_under_one_description() {
        let scrape = |n| format!("# HELP a A.\n# TYPE a gauge\na {n}\n# HELP b B.\n# TYPE b gauge\nb{{x=\"y\"}} 0\n");
        assert_eq!(
            merge_scrapes("rank", &[("2".into(), scrape(7)), ("3".into(), String::new()), ("4".into(), scrape(8))]),
            "# HELP a A.\n# TYPE a gauge\na{rank=\"2\"} 7\na{rank=\"4\"} 8\n\
             # HELP b B.\n# TYPE b gauge\nb{rank=\"2\",x=\"y\"} 0\nb{rank=\"4\",x=\"y\"} 0\n"
        );
    }

    #[test]
    fn a_name_cannot_break_out_of_its_label() {
        let mut scrape = Scrape::new(None);
        scrape.named_counters("seen", "Seen", [([("model", "a\"\\\n")], 1)]);
        assert!(scrape.text().unwrap().contains(r#"baton_seen_total{model="a\"\\\n"} 1"#));
    }
}
