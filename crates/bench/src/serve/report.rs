//! The figures of a run. Latencies and tokens are those of the requests that completed, and the others are counted.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use super::answer::{Answer, Failure};
use super::drive::Run;

/// A stretch in which each stream gets fewer tokens than this is no steady state.
const STEADY_TOKENS_MIN: f64 = 8.0;

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) model: String,
    pub(super) workload: String,
    pub(super) duration_s: f64,
    pub(super) completed: usize,
    /// With the background's failures.
    pub(super) failed: usize,
    pub(super) failures: BTreeMap<String, Failures>,
    /// Completed, but with fewer tokens than were asked for.
    pub(super) short: usize,
    pub(super) prompt_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) output_tokens: usize,
    pub(super) requests_per_s: f64,
    pub(super) prompt_tokens_per_s: f64,
    pub(super) output_tokens_per_s: f64,
    pub(super) ttft_ms: Times,
    pub(super) itl_ms: Times,
    pub(super) tpot_ms: Times,
    pub(super) e2el_ms: Times,
    /// From when a request was due until it was sent.
    pub(super) send_delay_ms: Times,
    pub(super) goodput: Option<Goodput>,
    pub(super) steady: Option<Steady>,
    pub(super) background: Option<Background>,
}

#[derive(Serialize)]
pub(super) struct Failures {
    pub(super) count: usize,
    pub(super) example: String,
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Goodput {
    pub(super) requests: usize,
    pub(super) requests_per_s: f64,
    /// Of all requests, those that failed included.
    pub(super) share: f64,
}

/// The longest stretch in which the most streams were all between their first token and their last.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Steady {
    pub(super) streams: usize,
    pub(super) duration_s: f64,
    pub(super) tokens_per_s: f64,
    pub(super) step_ms: f64,
    pub(super) mean_context: f64,
}

#[derive(Serialize)]
pub(super) struct Background {
    pub(super) output_tokens: usize,
    pub(super) output_tokens_per_s: f64,
    pub(super) itl_ms: Times,
}

impl Report {
    pub(super) fn new(model: String, workload: String, run: &Run, goals: &[Goal]) -> Self {
        let completed: Vec<_> = run.answers.iter().filter(|answer| answer.failure.is_none()).collect();
        let mut failures = BTreeMap::<_, Failures>::new();
        for Failure { cause, message } in run.answers.iter().chain(&run.background).flat_map(|answer| &answer.failure) {
            failures.entry(cause.clone()).or_insert_with(|| Failures { count: 0, example: message.clone() }).count += 1;
        }
        let each = || completed.iter().copied();
        let total = |tokens: fn(&Answer) -> usize| each().map(tokens).sum::<usize>();
        let (prompt_tokens, output_tokens) = (total(|a| a.prompt_tokens), total(|a| a.output_tokens));
        let rate = |count: usize| count as f64 / run.duration;
        let goodput = (!goals.is_empty()).then(|| {
            let requests = each().filter(|answer| goals.iter().all(|goal| goal.is_met_by(answer))).count();
            Goodput {
                requests,
                requests_per_s: rate(requests),
                share: requests as f64 / run.answers.len().max(1) as f64,
            }
        });
        let background = (!run.background.is_empty()).then(|| {
            let output_tokens = run.background.iter().map(|answer| answer.output_tokens).sum();
            let itl_ms = run.background.iter().flat_map(Answer::gaps).collect();
            Background { output_tokens, output_tokens_per_s: rate(output_tokens), itl_ms }
        });
        Self {
            model,
            workload,
            duration_s: run.duration,
            completed: completed.len(),
            failed: failures.values().map(|failures| failures.count).sum(),
            failures,
            short: each().filter(|answer| answer.output_tokens < answer.max_tokens).count(),
            prompt_tokens,
            cached_tokens: total(|answer| answer.cached_tokens),
            output_tokens,
            requests_per_s: rate(completed.len()),
            prompt_tokens_per_s: rate(prompt_tokens),
            output_tokens_per_s: rate(output_tokens),
            ttft_ms: each().filter_map(Answer::first_token).collect(),
            itl_ms: each().flat_map(Answer::gaps).collect(),
            tpot_ms: each().filter_map(Answer::per_output_token).collect(),
            e2el_ms: each().filter_map(Answer::end_to_end).collect(),
            send_delay_ms: run.answers.iter().map(|answer| answer.sent - answer.due).collect(),
            goodput,
            steady: steady(&completed).filter(|_| background.is_none()),
            background,
        }
    }
}

fn steady(answers: &[&Answer]) -> Option<Steady> {
    let span = |answer: &Answer| Some((*answer.chunks.first()?, *answer.chunks.last()?));
    let spans = answers.iter().filter_map(|answer| span(answer));
    let mut changes: Vec<(f64, isize)> = spans.flat_map(|(first, last)| [(first, 1), (last, -1)]).collect();
    changes.sort_by(|a, b| a.0.total_cmp(&b.0));
    let stretches = changes.windows(2).scan(0, |running, pair| {
        *running += pair[0].1;
        Some((*running, pair[0].0, pair[1].0))
    });
    let (_, start, end) = stretches
        .filter(|(_, start, end)| start < end)
        .max_by(|a, b| a.0.cmp(&b.0).then((a.2 - a.1).total_cmp(&(b.2 - b.1))))?;

    let (mut streams, mut tokens, mut context) = (0, 0.0, 0.0);
    for answer in answers.iter().filter(|answer| span(answer).is_some_and(|span| span.0 <= start && end <= span.1)) {
        let (before, after) = (tokens_by(answer, start), tokens_by(answer, end));
        streams += 1;
        tokens += after - before;
        context += answer.prompt_tokens as f64 + (before + after) / 2.0;
    }
    let (duration_s, each) = (end - start, tokens / streams as f64);
    (each >= STEADY_TOKENS_MIN).then(|| Steady {
        streams,
        duration_s,
        tokens_per_s: tokens / duration_s,
        step_ms: 1e3 * duration_s / each,
        mean_context: context / streams as f64,
    })
}

/// The tokens by a time that is not before the first. The next counts in part, since a stretch begins and ends in the
/// middle of most streams' steps.
fn tokens_by(answer: &Answer, time: f64) -> f64 {
    let whole = answer.chunks.partition_point(|&chunk| chunk <= time);
    let last = answer.chunks[whole - 1];
    let part = answer.chunks.get(whole).map_or(0.0, |next| (time - last) / (next - last));
    (whole as f64 + part) * answer.tokens_per_chunk()
}

/// Collected from seconds, and kept as sorted milliseconds.
pub(super) struct Times(Vec<f64>);

#[derive(Serialize)]
pub(super) struct Summary {
    pub(super) count: usize,
    pub(super) mean: f64,
    pub(super) p50: f64,
    pub(super) p90: f64,
    pub(super) p99: f64,
    pub(super) max: f64,
}

impl Times {
    /// Between two samples it is interpolated, as NumPy does.
    pub(super) fn quantile(&self, share: f64) -> Option<f64> {
        let rank = share * self.0.len().checked_sub(1)? as f64;
        let (below, above) = (self.0[rank.floor() as usize], self.0[rank.ceil() as usize]);
        Some(below + (above - below) * rank.fract())
    }

    pub(super) fn summary(&self) -> Option<Summary> {
        let [p50, p90, p99, max] = [0.5, 0.9, 0.99, 1.0].map(|share| self.quantile(share));
        let (count, sum) = (self.0.len(), self.0.iter().sum::<f64>());
        Some(Summary { count, mean: sum / count as f64, p50: p50?, p90: p90?, p99: p99?, max: max? })
    }
}

impl FromIterator<f64> for Times {
    fn from_iter<I: IntoIterator<Item = f64>>(seconds: I) -> Self {
        let mut millis: Vec<_> = seconds.into_iter().map(|seconds| 1e3 * seconds).collect();
        millis.sort_unstable_by(f64::total_cmp);
        Self(millis)
    }
}

impl Serialize for Times {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.summary().serialize(serializer)
    }
}

/// A limit on one of a request's times.
#[derive(Clone)]
pub(super) struct Goal {
    time: fn(&Answer) -> Option<f64>,
    limit_ms: f64,
}

impl Goal {
    /// An answer of one token has no gaps, and so none that is too long.
    fn is_met_by(&self, answer: &Answer) -> bool {
        (self.time)(answer).is_none_or(|seconds| 1e3 * seconds <= self.limit_ms)
    }
}

impl FromStr for Goal {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected ttft, tpot, e2el or itl, a colon and milliseconds, as in ttft:500";
        let (name, limit) = text.split_once(':').ok_or(EXPECTED)?;
        let time: fn(&Answer) -> _ = match name.trim() {
            "ttft" => Answer::first_token,
            "tpot" => Answer::per_output_token,
            "e2el" => Answer::end_to_end,
            "itl" => |answer| answer.gaps().reduce(f64::max),
            _ => return Err(EXPECTED),
        };
        let limit_ms = limit.trim().trim_end_matches("ms").parse().ok().filter(|ms| *ms >= 0.0).ok_or(EXPECTED)?;
        Ok(Self { time, limit_ms })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Due at 0, with a prompt of 100 tokens.
    fn answer(first: f64, gap: f64, tokens: usize) -> Answer {
        let chunks = (0..tokens).map(|index| first + gap * index as f64).collect();
        Answer { chunks, prompt_tokens: 100, output_tokens: tokens, max_tokens: tokens, ..Answer::default() }
    }

    fn report(answers: Vec<Answer>, goals: &[&str]) -> Report {
        let goals: Vec<Goal> = goals.iter().map(|goal| goal.parse().unwrap()).collect();
        let run = Run { answers, background: Vec::new(), duration: 10.0, interrupted: false };
        Report::new(String::new(), String::new(), &run, &goals)
    }

    #[test]
    fn percentiles_are_interpolated() {
        let Summary { count, mean, p50, p90, max, .. } = Times::from_iter([4.0, 1.0, 3.0, 2.0]).summary().unwrap();
        assert_eq!((count, mean, p50, p90.round(), max), (4, 2500.0, 2500.0, 3700.0, 4000.0));
        assert!(Times::from_iter([]).summary().is_none());
    }

    #[test]
    fn the_steady_rate_leaves_out_the_start_and_the_tail() {
        // All three run from 4.25 s to 20 s, out of step with each other.
        let answers = vec![answer(0.0, 0.5, 41), answer(2.125, 0.5, 60), answer(4.25, 0.5, 60), answer(90.0, 0.1, 60)];
        let context = 100.0 + (25.25 + 21.0 + 16.75) / 3.0;
        assert_eq!(
            report(answers, &[]).steady,
            Some(Steady { streams: 3, duration_s: 15.75, tokens_per_s: 6.0, step_ms: 500.0, mean_context: context })
        );
        assert_eq!(report(vec![answer(0.0, 1.0, 20), answer(17.0, 1.0, 20)], &[]).steady, None);
    }

    #[test]
    fn goodput_needs_every_goal_and_a_failure_meets_none() {
        let failed = Answer { failure: Some(Failure::new("cut off", "")), ..answer(0.1, 0.01, 5) };
        let stalled = Answer { chunks: vec![0.1, 0.1, 0.1, 0.1, 0.4], ..answer(0.0, 0.0, 5) };
        let late = answer(2.0, 0.01, 5);
        let answers = vec![answer(0.1, 0.01, 5), answer(0.1, 0.0, 1), late, answer(0.1, 0.2, 5), stalled, failed];
        let report = report(answers, &["ttft:1000", "tpot:100", "itl:250"]);
        assert_eq!(report.goodput, Some(Goodput { requests: 2, requests_per_s: 0.2, share: 2.0 / 6.0 }));
        assert_eq!((report.completed, report.failed, report.output_tokens), (5, 1, 21));
    }
}
