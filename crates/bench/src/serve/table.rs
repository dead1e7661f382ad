//! A report for the terminal.

use super::printable;
use super::report::{Failures, Goodput, Report, Steady, Summary};

pub(super) fn write(report: &Report) -> String {
    let Report { completed, duration_s, requests_per_s, prompt_tokens, cached_tokens, output_tokens, .. } = report;
    let mut lines = vec![printable(&format!("{}: {}", report.model, report.workload)), String::new()];
    let mut say = |name: &str, text: String| lines.push(format!("{name:<15}{text}"));
    say("completed", format!("{completed} in {duration_s:.1} s, {requests_per_s:.2} a second"));
    say("failed", report.failed.to_string());
    for (cause, Failures { count, example }) in &report.failures {
        say("", format!("{count} x {cause}: {example}"));
    }
    if report.short > 0 {
        say("short", format!("{} had fewer tokens than were asked for", report.short));
    }
    say(
        "prompt tokens",
        format!("{prompt_tokens}, {:.1} a second, {cached_tokens} cached", report.prompt_tokens_per_s),
    );
    say("output tokens", format!("{output_tokens}, {:.1} a second", report.output_tokens_per_s));
    if let Some(background) = &report.background {
        let (tokens, rate) = (background.output_tokens, background.output_tokens_per_s);
        say("background", format!("{tokens} tokens, {rate:.1} a second"));
    }
    if let Some(Steady { streams, duration_s, tokens_per_s, step_ms, mean_context }) = report.steady {
        say("steady decode", format!("{tokens_per_s:.1} tokens a second, {step_ms:.2} ms a step"));
        say("", format!("batch {streams} for {duration_s:.1} s, at a mean context of {mean_context:.0}"));
    }
    if let Some(Goodput { requests, requests_per_s, share }) = report.goodput {
        say("goodput", format!("{requests} requests, {requests_per_s:.2} a second, {:.1}% of all", 100.0 * share));
    }

    let row =
        |name: &str, cells: [String; 5]| format!("{name:<22}{}", cells.map(|cell| format!("{cell:>10}")).concat());
    lines.extend([String::new(), row("milliseconds", ["mean", "p50", "p90", "p99", "max"].map(Into::into))]);
    for (name, times) in [
        ("time to first token", Some(&report.ttft_ms)),
        ("time between tokens", Some(&report.itl_ms)),
        ("  in the background", report.background.as_ref().map(|background| &background.itl_ms)),
        ("time per output token", Some(&report.tpot_ms)),
        ("end to end", Some(&report.e2el_ms)),
        ("delay before sending", Some(&report.send_delay_ms)),
    ] {
        if let Some(Summary { mean, p50, p90, p99, max, .. }) = times.and_then(|times| times.summary()) {
            lines.push(row(name, [mean, p50, p90, p99, max].map(|millis| format!("{millis:.1}"))));
        }
    }
    lines.join("\n")
}
