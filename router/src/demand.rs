//! How many workers each role needs, for an autoscaler. A group of ranks counts as one. There is no I/O here.
//!
//! The figure has two parts, so that it is right for any number of routers. One comes from the workers' own state, and
//! every router finds the same: take the largest. The other is for one router's queue: add them up.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use baton_protocol::{BootId, Role, Status};
use serde::{Deserialize, Serialize};

/// A prefill worker should be busy this share of the time at most: beyond it, queues grow steeply.
const PREFILL_BUSY: f64 = 0.7;
/// A decode worker's slots and pages should be this full at most, which leaves room to take over another's streams.
const DECODE_FULL: f64 = 0.8;
/// An encode worker works on two images at once, and should have no more than as many waiting.
const IMAGES_PER_ENCODER: f64 = 4.0;
/// A rise counts once it has lasted this many observations, so that one burst starts no worker.
const RISE_OBSERVATIONS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Targets {
    /// Time to first token.
    pub ttft: Duration,
    /// Time between tokens.
    pub itl: Duration,
    /// A fall counts once it has lasted this long.
    pub scale_down_delay: Duration,
}

impl Default for Targets {
    fn default() -> Self {
        Self {
            ttft: Duration::from_secs(2),
            itl: Duration::from_millis(100),
            scale_down_delay: Duration::from_secs(60),
        }
    }
}

/// Workers that one role needs, in fractions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Needed {
    pub workers: f64,
    pub for_queue: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub prefill: Needed,
    pub decode: Needed,
    #[serde(default)]
    pub encode: Needed,
}

/// What waits in this router's queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queued {
    pub sequences: usize,
    pub tokens: usize,
}

pub(crate) struct Estimator {
    targets: Targets,
    /// Each worker's counters when it was last observed.
    last: HashMap<BootId, Counters>,
    dampers: [Damper; 5],
}

#[derive(Clone, Copy)]
struct Counters {
    at: Instant,
    busy_s: f64,
    steps: u64,
}

impl Estimator {
    pub(crate) fn new(targets: Targets) -> Self {
        Self { targets, last: HashMap::new(), dampers: Default::default() }
    }

    /// Takes the status of every worker that answered, about once a second.
    pub(crate) fn observe(&mut self, now: Instant, workers: &[(BootId, Role, &Status)], queued: Queued) -> Demand {
        let counters = |status: &Status| Counters { at: now, busy_s: status.busy_us as f64 / 1e6, steps: status.steps };
        let current = workers.iter().map(|&(boot, _, status)| (boot, counters(status))).collect();
        let last = std::mem::replace(&mut self.last, current);
        let of = |wanted| workers.iter().filter(move |(_, role, _)| *role == wanted).map(|&(boot, _, s)| (boot, s));

        // The tokens that one prefill worker computes within the target.
        let total = |count: fn(&Status) -> u64| of(Role::Prefill).map(|(_, status)| count(status) as f64).sum::<f64>();
        let in_time =
            ratio(total(|s| s.tokens_prefilled), total(|s| s.busy_us) / 1e6) * self.targets.ttft.as_secs_f64();
        // More workers cannot speed up one prompt or one stream, so no term exceeds the number of them.
        let for_backlog = |tokens: usize, prompts: usize| ratio(tokens as f64, in_time).min(prompts as f64);

        let mut raw = Demand::default();
        for &(boot, role, status) in workers {
            let (now, load) = (counters(status), status.load);
            let before = last.get(&boot).unwrap_or(&now);
            // Counters start again after a sleep or an update.
            let busy_s = (now.busy_s - before.busy_s).max(0.0);
            let busy = ratio(busy_s, (now.at - before.at).as_secs_f64()).min(1.0) / PREFILL_BUSY;
            if role == Role::Encode {
                let images = load.running + load.waiting;
                raw.encode.workers += busy.max(ratio(images as f64, IMAGES_PER_ENCODER));
            } else if role == Role::Prefill {
                raw.prefill.workers +=
                    busy.max(for_backlog(load.backlog_tokens, load.running + load.waiting)) / ranks(status);
            } else {
                let step_s = busy_s / now.steps.saturating_sub(before.steps).max(1) as f64;
                let for_pace = ratio(step_s, self.targets.itl.as_secs_f64()).min(load.running as f64);
                raw.decode.workers += for_pace.max(occupancy(status) / DECODE_FULL) / ranks(status);
            }
        }
        // A sequence queues for both roles at once. It is put down to decode only when no decode worker has room.
        let slots = of(Role::Decode).map(|(_, status)| status.max_num_seqs).max().unwrap_or(1);
        let size = |role| of(role).map(|(_, status)| ranks(status)).fold(1.0, f64::max);
        if of(Role::Decode).all(|(_, status)| occupancy(status) > DECODE_FULL) {
            raw.decode.for_queue = ratio(queued.sequences as f64, slots as f64) / DECODE_FULL / size(Role::Decode);
        } else {
            raw.prefill.for_queue = for_backlog(queued.tokens, queued.sequences) / size(Role::Prefill);
        }

        let Demand { prefill, decode, encode } = &mut raw;
        let parts = [
            &mut prefill.workers,
            &mut prefill.for_queue,
            &mut decode.workers,
            &mut decode.for_queue,
            &mut encode.workers,
        ];
        for (part, damper) in parts.into_iter().zip(&mut self.dampers) {
            *part = damper.damp(now, *part, self.targets.scale_down_delay);
        }
        raw
    }
}

/// How many schedulers its group has.
fn ranks(status: &Status) -> f64 {
    status.group.map_or(1, |seat| seat.replicas.unwrap_or(seat.size).max(1)) as f64
}

/// How full a decode worker is, by slots or by pages.
fn occupancy(Status { load, max_num_seqs, pages_total, .. }: &Status) -> f64 {
    let slots = ratio((load.running + load.waiting) as f64, *max_num_seqs as f64);
    slots.max(ratio(load.pages_in_use as f64, *pages_total as f64))
}

/// What has not been measured yet asks for nothing.
fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// Follows a value up once it has stayed up, and down once it has stayed down.
#[derive(Default)]
struct Damper {
    recent: [f64; RISE_OBSERVATIONS],
    /// Sustained values that may yet be the highest within the delay, highest and oldest first.
    peaks: VecDeque<(Instant, f64)>,
}

impl Damper {
    fn damp(&mut self, now: Instant, value: f64, delay: Duration) -> f64 {
        self.recent.rotate_right(1);
        self.recent[0] = value;
        let sustained = self.recent.into_iter().fold(value, f64::min);
        self.peaks.retain(|&(at, peak)| peak > sustained && now - at < delay);
        self.peaks.push_back((now, sustained));
        self.peaks[0].1
    }
}

#[cfg(test)]
mod tests {
    use baton_protocol::{Load, Seat};

    use super::*;

    /// A worker at `second` that has been busy for `busy` of the time, at 1,000 tokens and `steps` steps a busy second.
    fn worker(second: u64, busy: f64, steps: f64, load: Load) -> Status {
        let busy_s = second as f64 * busy;
        let (busy_us, tokens_prefilled, steps) =
            ((busy_s * 1e6) as u64, (busy_s * 1e3) as u64, (busy_s * steps) as u64);
        Status { busy_us, tokens_prefilled, steps, load, max_num_seqs: 10, pages_total: 100, ..Status::default() }
    }

    /// The four parts, to two places, after a steady while with one worker of each role.
    fn steady(prefill: (f64, Load), decode: (f64, Load), queued: Queued) -> [f64; 4] {
        let (start, mut estimator) = (Instant::now(), Estimator::new(Targets::default()));
        let observe = |second| {
            let (first, other) = (worker(second, prefill.0, 1.0, prefill.1), worker(second, 1.0, decode.0, decode.1));
            let workers = [(BootId(1), Role::Prefill, &first), (BootId(2), Role::Decode, &other)];
            estimator.observe(start + Duration::from_secs(second), &workers, queued)
        };
        let Demand { prefill, decode, .. } = (0..6).map(observe).collect::<Vec<_>>()[5];
        [prefill.workers, prefill.for_queue, decode.workers, decode.for_queue].map(|n| (n * 100.0).round() / 100.0)
    }

    fn load(running: usize, pages_in_use: usize, backlog_tokens: usize) -> Load {
        Load { running, pages_in_use, backlog_tokens, ..Load::default() }
    }

    #[test]
    fn prefill_follows_its_busy_time_or_its_backlog_but_never_exceeds_one_worker_a_prompt() {
        let needed = |busy, load| steady((busy, load), (50.0, Load::default()), Queued::default());
        assert_eq!(needed(0.35, load(1, 0, 100)), [0.5, 0.0, 0.0, 0.0]);
        assert_eq!(needed(1.0, load(9, 0, 8000))[0], 4.0);
        assert_eq!(needed(1.0, load(2, 0, 80_000))[0], 2.0);
    }

    #[test]
    fn decode_follows_slots_pages_or_pace_whichever_is_shortest() {
        let needed = |steps, load| steady((0.0, Load::default()), (steps, load), Queued::default())[2];
        assert_eq!(
            [needed(50.0, load(4, 8, 0)), needed(50.0, load(4, 80, 0)), needed(4.0, load(4, 8, 0))],
            [0.5, 1.0, 2.5]
        );
    }

    #[test]
    fn the_queue_is_put_down_to_the_role_that_is_short() {
        let needed = |running| {
            steady((0.7, Load::default()), (50.0, load(running, 0, 0)), Queued { sequences: 16, tokens: 6000 })
        };
        assert_eq!([needed(4), needed(10)], [[1.0, 3.0, 0.5, 0.0], [1.0, 0.0, 1.25, 2.0]]);
    }

    #[test]
    fn a_group_counts_as_one_worker() {
        let rank = |rank| {
            let group = Some(Seat { group: BootId(9), rank, size: 4, replicas: None, follows: None });
            Status { group, ..worker(0, 0.0, 0.0, load(10, 0, 0)) }
        };
        let (ranks, mut estimator) = ([0, 1, 2, 3].map(rank), Estimator::new(Targets::default()));
        let workers: Vec<_> = (0..).zip(&ranks).map(|(boot, status)| (BootId(boot), Role::Decode, status)).collect();
        let observe = |_| estimator.observe(Instant::now(), &workers, Queued { sequences: 16, tokens: 0 });
        let [.., settled] = [(); RISE_OBSERVATIONS].map(observe);
        assert_eq!(settled.decode, Needed { workers: 1.25, for_queue: 0.5 });
    }

    #[test]
    fn a_burst_is_ignored_and_a_fall_waits_for_the_delay() {
        let (start, mut damper) = (Instant::now(), Damper::default());
        let values = [9.0, 9.0, 1.0, 4.0, 4.0, 4.0, 1.0, 4.0, 1.0, 1.0, 1.0];
        let damp = |(second, value)| damper.damp(start + Duration::from_secs(second), value, Duration::from_secs(4));
        assert_eq!(
            (0..).zip(values).map(damp).collect::<Vec<_>>(),
            [0.0, 0.0, 1.0, 1.0, 1.0, 4.0, 4.0, 4.0, 4.0, 1.0, 1.0]
        );
    }
}
