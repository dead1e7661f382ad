//! What to ask, and when. All of it follows from the flags and the seed.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_pages::{Token, mix};
use clap::Args;

use crate::count;
use crate::trace::{self, Record};

const DEFAULT_PROMPTS: usize = 100;
const TOKENS_MAX: u64 = 1 << 24;
const STREAMS_MAX: u64 = 1 << 16;
/// Keeps every arrival within what a `Duration` holds.
const RATE_MIN: f64 = 0.001;
/// Small beside any prompt that is worth measuring them against.
const BACKGROUND_PROMPT_TOKENS: usize = 16;

#[derive(Args)]
#[command(next_help_heading = "Workload")]
pub(super) struct WorkloadFlags {
    /// Requests to send [default: 100, or the whole trace]
    #[arg(long, value_name = "N", value_parser = count(1..=1 << 22))]
    num_prompts: Option<usize>,
    /// Poisson arrivals, in requests a second. With inf, each request goes as soon as it may
    #[arg(long, default_value = "inf", value_name = "RATE", value_parser = rate, conflicts_with = "trace")]
    request_rate: f64,
    /// The most requests that are under way at once [default: no limit]
    #[arg(long, value_name = "N", value_parser = count(1..=STREAMS_MAX))]
    max_concurrency: Option<usize>,
    /// Tokens in a prompt, after any shared prefix
    #[arg(long, default_value_t = 1024, value_name = "N", value_parser = count(1..=TOKENS_MAX))]
    #[arg(conflicts_with = "trace")]
    random_input_len: usize,
    /// Tokens in an answer
    #[arg(long, default_value_t = 128, value_name = "N", value_parser = count(1..=TOKENS_MAX))]
    #[arg(conflicts_with = "trace")]
    random_output_len: usize,
    /// Both lengths vary evenly by this share, up and down
    #[arg(long, default_value_t = 0.0, value_name = "F", value_parser = ratio, conflicts_with = "trace")]
    random_range_ratio: f64,
    /// Tokens that every prompt begins with
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = count(0..=TOKENS_MAX))]
    #[arg(conflicts_with = "trace")]
    random_prefix_len: usize,
    /// Different prefixes, which prompts take in turn. With one for each prompt, they are conversations' histories
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = count(1..=STREAMS_MAX))]
    #[arg(conflicts_with = "trace")]
    random_prefix_count: usize,
    /// Send each prefix first, unmeasured, so that the server can cache it
    #[arg(long, conflicts_with = "trace")]
    warm_prefixes: bool,
    /// Replay a trace in Mooncake's format, with its times, lengths and shared prefixes
    #[arg(long, alias = "dataset-path", value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Replay it this many times as fast. With inf, its times are ignored
    #[arg(long, default_value_t = 1.0, value_name = "F", value_parser = rate, requires = "trace")]
    trace_speed: f64,
    /// vLLM needs this. Here --trace decides
    #[arg(long, hide = true, value_parser = ["random", "mooncake"], requires_if("mooncake", "trace"))]
    dataset_name: Option<String>,
    /// Streams that run from before the first request until after the last, and are reported apart
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = count(0..=STREAMS_MAX))]
    background_streams: usize,
    /// Tokens after which a background stream starts afresh
    #[arg(long, default_value_t = 512, value_name = "N", value_parser = count(2..=TOKENS_MAX))]
    background_output_len: usize,
    /// Requests that go first, one by one, and are not measured
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = count(0..=STREAMS_MAX))]
    num_warmups: usize,
    /// Prompts have token ids below this. The default suits any model
    #[arg(long, default_value_t = 256, value_name = "N", value_parser = count(2..=TOKENS_MAX))]
    vocab_size: usize,
    /// Decides prompts, lengths and arrivals. A server may still have an earlier run's prompts cached
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
}

fn rate(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|rate| *rate >= RATE_MIN).ok_or(format!("expected a number from {RATE_MIN}, or inf"))
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|ratio| (0.0..1.0).contains(ratio)).ok_or("expected a number from 0 and below 1")
}

#[derive(Debug, PartialEq)]
pub(super) struct Request {
    pub(super) prompt: Vec<Token>,
    pub(super) max_tokens: usize,
}

/// Each use of random numbers has a stream of its own, so that changing one flag changes nothing else.
#[derive(Clone, Copy)]
enum Draw {
    Arrival,
    InputLength,
    OutputLength,
    Prefix,
    Prompt,
    Warmup,
    Background,
}

pub(super) struct Workload {
    flags: WorkloadFlags,
    /// Empty without `--trace`.
    trace: Vec<Record>,
    pub(super) requests: usize,
}

impl Workload {
    pub(super) fn new(flags: WorkloadFlags) -> Result<Self> {
        let trace = flags.trace.as_deref().map(trace::read).transpose()?.unwrap_or_default();
        let requests = flags.num_prompts.unwrap_or(if trace.is_empty() { DEFAULT_PROMPTS } else { trace.len() });
        let in_trace = trace.len();
        ensure!(in_trace == 0 || requests <= in_trace, "--num-prompts is {requests}, and the trace has {in_trace}");
        Ok(Self { flags, trace, requests })
    }

    pub(super) fn concurrency(&self) -> usize {
        self.flags.max_concurrency.unwrap_or(self.requests)
    }

    pub(super) fn background_streams(&self) -> usize {
        self.flags.background_streams
    }

    /// When each request is due. In a closed loop none has a time of its own: it is due when there is room for it.
    pub(super) fn arrivals(&self) -> impl Iterator<Item = Option<Duration>> {
        let WorkloadFlags { request_rate, trace_speed, max_concurrency, .. } = self.flags;
        let is_closed = max_concurrency.is_some() && !self.is_paced();
        (0..self.requests).scan(0.0, move |poisson_s, index| {
            let due_s = self.trace.get(index).map_or(*poisson_s, |record| record.arrival.as_secs_f64() / trace_speed);
            *poisson_s -= (1.0 - self.uniform(Draw::Arrival, index)).ln() / request_rate;
            Some((!is_closed).then(|| Duration::from_secs_f64(due_s)))
        })
    }

    fn is_paced(&self) -> bool {
        if self.trace.is_empty() { self.flags.request_rate } else { self.flags.trace_speed }.is_finite()
    }

    pub(super) fn request(&self, index: usize) -> Request {
        let WorkloadFlags { random_input_len, random_output_len, vocab_size, .. } = self.flags;
        if let Some(record) = self.trace.get(index) {
            // The seed moves every id alike, which keeps what is shared and misses an earlier run's cache.
            let (vocab, shift) = (vocab_size as Token, self.tokens(Draw::Prefix, 0, 1)[0]);
            let prompt = record.prompt(0..vocab).into_iter().map(|token| (token + shift) % vocab).collect();
            return Request { prompt, max_tokens: record.output_length.max(1) };
        }
        let varied = |len: usize, draw| {
            let change = self.flags.random_range_ratio * (2.0 * self.uniform(draw, index) - 1.0);
            ((len as f64 * (1.0 + change)).round() as usize).max(1)
        };
        let mut prompt = self.prefix(index);
        prompt.extend(self.tokens(Draw::Prompt, index, varied(random_input_len, Draw::InputLength)));
        Request { prompt, max_tokens: varied(random_output_len, Draw::OutputLength) }
    }

    fn prefix(&self, request: usize) -> Vec<Token> {
        self.tokens(Draw::Prefix, request % self.flags.random_prefix_count, self.flags.random_prefix_len)
    }

    /// First some that are as long as the first request and share nothing with any, and then the prefixes to warm.
    pub(super) fn warmups(&self) -> impl Iterator<Item = Request> {
        let WorkloadFlags { num_warmups, warm_prefixes, random_prefix_len, random_prefix_count, .. } = self.flags;
        let unrelated = (0..num_warmups).map(|index| {
            let first = self.request(0);
            Request { prompt: self.tokens(Draw::Warmup, index, first.prompt.len()), ..first }
        });
        let prefixes = if warm_prefixes && random_prefix_len > 0 { random_prefix_count.min(self.requests) } else { 0 };
        // A server need not cache a prompt's last token, so one more follows.
        let warm = |index| Request { prompt: [self.prefix(index), vec![0]].concat(), max_tokens: 1 };
        unrelated.chain((0..prefixes).map(warm))
    }

    pub(super) fn background(&self, stream: usize, round: usize) -> Request {
        let prompt =
            self.tokens(Draw::Background, round * self.background_streams() + stream, BACKGROUND_PROMPT_TOKENS);
        Request { prompt, max_tokens: self.flags.background_output_len }
    }

    fn random(&self, draw: Draw, index: usize) -> u64 {
        mix(mix(self.flags.seed, draw as u64), index as u64)
    }

    /// From 0, and below 1.
    fn uniform(&self, draw: Draw, index: usize) -> f64 {
        (self.random(draw, index) >> 11) as f64 / (1u64 << 53) as f64
    }

    fn tokens(&self, draw: Draw, index: usize, len: usize) -> Vec<Token> {
        let key = self.random(draw, index);
        (0..len as u64).map(|position| (mix(key, position) % self.flags.vocab_size as u64) as Token).collect()
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = &self.flags;
        write!(f, "{} requests", self.requests)?;
        match flags.trace.as_ref().and_then(|path| path.file_name()) {
            Some(name) => write!(f, " from {}", name.display())?,
            None => {
                let about = if flags.random_range_ratio > 0.0 { "about " } else { "" };
                let input = flags.random_prefix_len + flags.random_input_len;
                write!(f, " of {about}{input} tokens in and {} out", flags.random_output_len)?;
            }
        }
        match (self.is_paced(), self.trace.is_empty()) {
            (true, true) => write!(f, ", {} a second", flags.request_rate)?,
            (true, false) => write!(f, ", at {} times its speed", flags.trace_speed)?,
            (false, _) if flags.max_concurrency.is_none() => write!(f, ", all at once")?,
            (false, _) => {}
        }
        if let Some(limit) = flags.max_concurrency {
            write!(f, ", at most {limit} at a time")?;
        }
        if flags.background_streams > 0 {
            write!(f, ", among {} background streams", flags.background_streams)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    fn workload(words: &str) -> Workload {
        let command = WorkloadFlags::augment_args(Command::new("serve").no_binary_name(true));
        let matches = command.try_get_matches_from(words.split_whitespace()).unwrap();
        Workload::new(WorkloadFlags::from_arg_matches(&matches).unwrap()).unwrap()
    }

    #[test]
    fn gaps_between_arrivals_are_exponential_at_the_rate() {
        let arrivals: Vec<_> = workload("--num-prompts 20001 --request-rate 4").arrivals().flatten().collect();
        let gaps: Vec<_> = arrivals.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect();
        let share_over = |limit: f64| gaps.iter().filter(|&&gap| gap > limit).count() as f64 / 20_000.0;
        for means in [0.1_f64, 1.0, 3.0] {
            assert!((share_over(means / 4.0) - (-means).exp()).abs() < 0.01, "over {means} times the mean");
        }
    }

    #[test]
    fn only_a_closed_loop_has_no_times() {
        let second = |words| workload(words).arrivals().nth(1).unwrap();
        assert_eq!(second(""), Some(Duration::ZERO));
        assert_eq!(second("--max-concurrency 2"), None);
        assert!(second("--max-concurrency 2 --request-rate 5") > Some(Duration::ZERO));
    }

    #[test]
    fn prompts_take_the_prefixes_in_turn_and_each_is_warmed_once() {
        let flags = "--num-prompts 5 --random-prefix-len 20 --random-prefix-count 2 --vocab-size 5000";
        assert_eq!(workload(flags).warmups().count(), 0);
        let workload = workload(&format!("{flags} --warm-prefixes"));
        let warmed = Vec::from_iter(workload.warmups().map(|request| request.prompt[..20].to_vec()));
        assert!(warmed.len() == 2 && warmed[0] != warmed[1]);
        assert!((0..5).all(|index| workload.request(index).prompt.starts_with(&warmed[index % 2])));
    }

    #[test]
    fn the_seed_decides_the_requests_and_they_share_only_the_prefix() {
        let flags = "--random-prefix-len 20 --random-input-len 100 --random-range-ratio 0.5 --vocab-size 5000";
        let requests = |seed: u64| {
            let workload = workload(&format!("{flags} --seed {seed}"));
            (0..200).map(|index| workload.request(index)).collect::<Vec<_>>()
        };
        let all = requests(1);
        assert!(all == requests(1) && all[0].prompt[..20] != requests(2)[0].prompt[..20]);
        for Request { prompt, max_tokens } in &all[1..] {
            assert!(prompt[..20] == all[0].prompt[..20] && prompt[20..24] != all[0].prompt[20..24]);
            assert!(prompt.iter().all(|&token| token < 5000));
            assert!((70..=170).contains(&prompt.len()) && (64..=192).contains(max_tokens));
        }
        assert!(all.iter().any(|r| r.prompt.len() < 80) && all.iter().any(|r| r.prompt.len() > 160));
    }
}
