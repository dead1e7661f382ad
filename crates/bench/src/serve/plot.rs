//! A run as an SVG picture: its course in time above, and the tails of its latencies below.

use super::answer::Answer;
use super::drive::Run;
use super::report::{Report, Times};

const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 680.0;
/// Of the area inside a panel's axes.
const PANEL_WIDTH: f64 = 388.0;
const PANEL_HEIGHT: f64 = 190.0;
const PANEL_CORNERS: [(f64, f64); 4] = [(72.0, 146.0), (544.0, 146.0), (72.0, 436.0), (544.0, 436.0)];
/// Points on a line.
const POINTS: usize = 80;
/// What fits on a line of the heading.
const HEADING_CHARS_MAX: [usize; 2] = [80, 130];
/// The ticks of a tail: each leaves a tenth of the samples that the one before it does.
const PERCENTILES: [&str; 5] = ["0", "90", "99", "99.9", "99.99"];

const INK: &str = "#1f2328";
const MUTED: &str = "#59636e";
const GRID: &str = "#e3e6ea";
const RED: &str = "#c4262e";
/// These two stay apart under the common kinds of colour blindness.
const COLOURS: [&str; 2] = ["#0072b2", "#d98200"];

struct Panel {
    title: &'static str,
    x_label: &'static str,
    /// Positions and their labels. The last ends the axis.
    x_ticks: Vec<(f64, String)>,
    lines: Vec<(&'static str, Vec<(f64, f64)>)>,
}

pub(super) fn draw(report: &Report, run: &Run) -> String {
    let in_time = |title, lines| Panel { title, x_label: "seconds", x_ticks: ticks(run.duration), lines };
    let mut rates = vec![("requests", token_rate(&run.answers, run.duration))];
    let mut gaps = vec![("requests", &report.itl_ms)];
    if let Some(background) = &report.background {
        rates.push(("background", token_rate(&run.background, run.duration)));
        gaps.push(("background", &background.itl_ms));
    }
    let first_token = |answer: &Answer| answer.chunks.first().copied().unwrap_or(answer.ended);
    let phases = vec![
        ("streaming", occupancy(run, |answer| (first_token(answer), answer.ended))),
        ("waiting", occupancy(run, |answer| (answer.due, first_token(answer)))),
    ];
    let panels = [
        in_time("Output tokens a second", rates),
        in_time("Requests under way", phases),
        tails("Time to first token, ms", &[("requests", &report.ttft_ms)]),
        tails("Time between tokens, ms", &gaps),
    ];

    let Report { completed, failed, duration_s, output_tokens_per_s: rate, .. } = report;
    let totals =
        format!("{completed} completed and {failed} failed in {duration_s:.1} s, {rate:.1} output tokens a second");
    let [model, workload] =
        [0, 1].map(|line| shortened([&report.model, &report.workload][line], HEADING_CHARS_MAX[line]));
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" role="img">"#
        ),
        format!("<title>{}</title>", escaped(&format!("{model}: {totals}"))),
        format!(r#"<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#),
        text(24.0, 38.0, INK, r#"font-size="18" font-weight="bold""#, &model),
        text(24.0, 62.0, MUTED, r#"font-size="13""#, &workload),
        text(24.0, 82.0, if *failed > 0 { RED } else { MUTED }, r#"font-size="13""#, &totals),
    ];
    parts.extend(panels.iter().zip(PANEL_CORNERS).flat_map(|(panel, corner)| panel.draw(corner)));
    parts.join("\n") + "\n</svg>\n"
}

impl Panel {
    fn draw(&self, (left, top): (f64, f64)) -> Vec<String> {
        let y_ticks = ticks(self.lines.iter().flat_map(|(_, points)| points).map(|point| point.1).fold(0.0, f64::max));
        let end = |ticks: &[(f64, String)]| ticks[ticks.len() - 1].0;
        let (right, bottom) = (left + PANEL_WIDTH, top + PANEL_HEIGHT);
        let x = |value: f64| left + PANEL_WIDTH * value / end(&self.x_ticks);
        let y = |value: f64| bottom - PANEL_HEIGHT * value / end(&y_ticks);
        let (centred, flush_right) = (r#"text-anchor="middle""#, r#"text-anchor="end""#);

        let mut parts = vec![
            text(left - 48.0, top - 18.0, INK, r#"font-size="13" font-weight="bold""#, self.title),
            text((left + right) / 2.0, bottom + 36.0, MUTED, centred, self.x_label),
        ];
        for (value, label) in &y_ticks {
            parts.push(line(if *value == 0.0 { MUTED } else { GRID }, 1, [(left, y(*value)), (right, y(*value))]));
            parts.push(text(left - 8.0, y(*value) + 4.0, MUTED, flush_right, label));
        }
        for (value, label) in &self.x_ticks {
            parts.push(line(MUTED, 1, [(x(*value), bottom), (x(*value), bottom + 4.0)]));
            parts.push(text(x(*value), bottom + 18.0, MUTED, centred, label));
        }
        for (index, ((name, points), colour)) in self.lines.iter().zip(COLOURS).enumerate() {
            parts.push(line(colour, 2, points.iter().map(|point| (x(point.0), y(point.1)))));
            if self.lines.len() > 1 {
                let key = right - 186.0 + 96.0 * index as f64;
                parts.push(line(colour, 2, [(key, top - 22.0), (key + 14.0, top - 22.0)]));
                parts.push(text(key + 19.0, top - 18.0, MUTED, "", name));
            }
        }
        parts
    }
}

/// Cuts the run into equal slices, and gives the middle of each with its total over its length.
fn per_second(totals: [f64; POINTS], duration: f64) -> Vec<(f64, f64)> {
    let slice = duration / POINTS as f64;
    totals.iter().enumerate().map(|(index, total)| ((index as f64 + 0.5) * slice, total / slice)).collect()
}

/// Adds `amount` to the slices, spread evenly over a time.
fn spread(totals: &mut [f64; POINTS], duration: f64, (start, end): (f64, f64), amount: f64) {
    let [start, end] = [start, end].map(|time| time / duration * POINTS as f64);
    for (index, total) in totals.iter_mut().enumerate().take(end as usize + 1).skip(start as usize) {
        let overlap = end.min(index as f64 + 1.0) - start.max(index as f64);
        *total += if start < end { amount * overlap / (end - start) } else { amount };
    }
}

/// A token counts over the gap before it, or steps that do not divide a slice would show as ripples.
fn token_rate(answers: &[Answer], duration: f64) -> Vec<(f64, f64)> {
    let mut totals = [0.0; POINTS];
    for answer in answers {
        for (index, &time) in answer.chunks.iter().enumerate() {
            spread(&mut totals, duration, (answer.chunks[index.saturating_sub(1)], time), answer.tokens_per_chunk());
        }
    }
    per_second(totals, duration)
}

/// How many requests are in a phase, given when each entered and left it.
fn occupancy(run: &Run, phase: impl Fn(&Answer) -> (f64, f64)) -> Vec<(f64, f64)> {
    let mut totals = [0.0; POINTS];
    run.answers.iter().map(phase).for_each(|(start, end)| spread(&mut totals, run.duration, (start, end), end - start));
    per_second(totals, run.duration)
}

/// Each line goes as far as its samples reach: with 100 of them, to the 99th percentile.
fn tails(title: &'static str, series: &[(&'static str, &Times)]) -> Panel {
    let nines_max = (PERCENTILES.len() - 1) as f64;
    let reach =
        |times: &Times| (times.summary().map_or(0, |summary| summary.count) as f64).log10().clamp(0.5, nines_max);
    let curve = |times: &Times| {
        let reach = reach(times);
        let nines = (0..=POINTS).map(|index| reach * index as f64 / POINTS as f64);
        nines.filter_map(|nines| Some((nines, times.quantile(1.0 - 0.1_f64.powf(nines))?))).collect()
    };
    let last = series.iter().map(|(_, times)| reach(times)).fold(1.0, f64::max).ceil() as usize;
    let mut x_ticks: Vec<_> = (0..=last).map(|nines| (nines as f64, PERCENTILES[nines].into())).collect();
    x_ticks.insert(1, (std::f64::consts::LOG10_2, "50".into()));
    let lines = series.iter().map(|&(name, times)| (name, curve(times))).collect();
    Panel { title, x_label: "percentile", x_ticks, lines }
}

/// Round values from 0 to `most` or just beyond.
fn ticks(most: f64) -> Vec<(f64, String)> {
    let most = if most > 0.0 { most } else { 1.0 };
    let power = 10_f64.powf((most / 7.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|factor| 7.0 * factor * power >= most).unwrap_or(10.0) * power;
    let decimals = (-step.log10() - 1e-9).ceil().max(0.0) as usize;
    let label = |value: f64| match step >= 1e4 && value > 0.0 {
        true => format!("{:.0}k", value / 1e3),
        false => format!("{value:.decimals$}"),
    };
    (0..=(most / step - 1e-9).ceil() as usize).map(|index| index as f64 * step).map(|at| (at, label(at))).collect()
}

fn line(colour: &str, width: u8, points: impl IntoIterator<Item = (f64, f64)>) -> String {
    let points = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ");
    format!(
        r#"<polyline fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round" points="{points}"/>"#
    )
}

fn text(x: f64, y: f64, colour: &str, attributes: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" fill="{colour}" {attributes}>{}</text>"#, escaped(words))
}

fn shortened(words: &str, chars_max: usize) -> String {
    words.char_indices().nth(chars_max).map_or(words.into(), |(end, _)| format!("{}…", &words[..end]))
}

/// XML has no way at all to write some characters, so those are dropped.
fn escaped(words: &str) -> String {
    let allowed = words.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "");
    allowed.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_cover_the_data() {
        let labels = |most| ticks(most).into_iter().map(|(_, label)| label).collect::<Vec<_>>().join(" ");
        assert_eq!(labels(0.0), "0.0 0.2 0.4 0.6 0.8 1.0");
        assert_eq!(labels(0.3), "0.00 0.05 0.10 0.15 0.20 0.25 0.30");
        assert_eq!(labels(83.0), "0 20 40 60 80 100");
        assert_eq!(labels(41_000.0), "0 10k 20k 30k 40k 50k");
    }

    #[test]
    fn the_area_under_the_rate_is_the_tokens() {
        let answer = Answer { chunks: vec![0.5, 0.5, 0.51, 7.3], output_tokens: 8, ..Answer::default() };
        let area: f64 = token_rate(&[answer], 8.0).iter().map(|(_, rate)| rate * 8.0 / POINTS as f64).sum();
        assert!((area - 8.0).abs() < 1e-9, "{area}");
    }
}
