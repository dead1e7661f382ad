//! Placement by what workers have cached.

use baton_pages::PAGE_TOKENS;
use baton_protocol::{Holder, Namespace, Tier};

use super::*;
use crate::placement::index::GUESS_LIFE;

/// A mesh of roomy workers that report their caches.
struct Cached {
    placement: Placement,
    members: Vec<Member>,
    serials: BTreeMap<u64, u64>,
    now: Instant,
    requests: u64,
}

/// Some full pages and one more token. Prompts of one theme are prefixes of each other.
fn prompt(theme: u32, pages: usize) -> Vec<u32> {
    vec![theme; pages * PAGE_TOKENS + 1]
}

impl Cached {
    fn new(members: &[Member]) -> Self {
        let limits = Limits { max_model_len: 1 << 16, max_num_seqs: 64, pages: 1 << 12, state_slots: 0 };
        let members: Vec<_> = members.iter().map(|member| Member { limits, ..member.clone() }).collect();
        let (placement, serials) = (mesh(Local, &members), BTreeMap::new());
        let mut this = Self { placement, members: members.clone(), serials, now: Instant::now(), requests: 0 };
        members.iter().for_each(|member| this.holds(member.peer.boot.0, Tier::Device, &[]));
        this
    }

    fn member(&self, boot: u64) -> &Member {
        self.members.iter().find(|member| member.peer.boot.0 == boot).unwrap()
    }

    fn keys(&self, boot: u64, tokens: &[u32]) -> Vec<u64> {
        Prompt::new(tokens, Namespace::default()).keys(&self.member(boot).fingerprint).to_vec()
    }

    fn send(&mut self, boot: u64, tier: Tier, reset: bool, added: Vec<u64>, removed: Vec<u64>) -> bool {
        let next = self.serials.entry(boot).or_default();
        let events = CacheEvents { serial: std::mem::replace(next, *next + 1), tier, reset, added, removed };
        self.placement.set_cache(self.member(boot).peer, Some(&events))
    }

    fn holds(&mut self, boot: u64, tier: Tier, tokens: &[u32]) {
        assert!(self.send(boot, tier, false, self.keys(boot, tokens), Vec::new()));
    }

    fn reports(&mut self, boot: u64, load: Load) {
        self.placement.set_load(self.member(boot).peer, Some(load));
    }

    fn assignment(&mut self, tokens: &[u32], salt: &str) -> Assignment {
        self.requests += 1;
        let need = Need { prompt: Some(Prompt::new(tokens, Namespace::salted(salt))), ..need(tokens.len()) };
        self.placement.enqueue(ticket(self.requests), need);
        self.placement.assign(self.now).pop().unwrap().1
    }

    /// The decode worker and the source. The request stays with them.
    fn place(&mut self, tokens: &[u32]) -> (u64, Option<u64>) {
        let Assignment { decode, source, .. } = self.assignment(tokens, "");
        (decode.peer.boot.0, source.map(|source| source.boot.0))
    }

    /// As `place`, for a request that has ended, and whose guesses have lapsed, before the next.
    fn serve(&mut self, tokens: &[u32]) -> (u64, Option<u64>) {
        let placed = self.place(tokens);
        self.placement.release(ticket(self.requests));
        self.wait(GUESS_LIFE);
        placed
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.placement.assign(self.now);
    }

    fn status(&self) -> IndexStatus {
        self.placement.cache_status().0
    }
}

fn backlog(backlog_tokens: usize, prefill_tokens_per_s: u32) -> Load {
    Load { backlog_tokens, prefill_tokens_per_s, ..Load::default() }
}

#[test]
fn a_fill_goes_to_its_prefix_unless_the_queue_there_is_far_longer() {
    for (queued, source) in [(0, 3), (2000, 3), (20_000, 2)] {
        let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
        mesh.holds(3, Tier::Device, &prompt(7, 10));
        mesh.reports(3, backlog(queued, 0));
        assert_eq!(mesh.place(&prompt(7, 20)), (1, Some(source)));
    }
}

#[test]
fn a_fill_waits_for_the_full_worker_that_has_its_prefix_only_while_the_other_has_work() {
    for (frees_up, source) in [(true, 3), (false, 2)] {
        let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
        mesh.holds(3, Tier::Device, &prompt(7, 10));
        mesh.reports(3, Load { running: 64, ..Load::default() });
        assert_eq!(mesh.place(&prompt(8, 20)), (1, Some(2)));
        let prompt = Some(Prompt::new(prompt(7, 14), Namespace::default()));
        mesh.placement.enqueue(ticket(2), Need { prompt, ..need(14 * PAGE_TOKENS + 1) });
        assert_eq!(assign(&mut mesh.placement), []);
        if frees_up {
            mesh.reports(3, Load::default())
        } else {
            mesh.placement.start(ticket(1))
        }
        assert_eq!(assign(&mut mesh.placement), [(2, 1, Some(source))]);
    }
}

#[test]
fn a_much_faster_worker_wins_over_a_short_prefix_and_loses_to_a_long_one() {
    for (pages, source) in [(10, 3), (19, 2)] {
        let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
        mesh.holds(2, Tier::Device, &prompt(7, pages));
        mesh.reports(2, backlog(0, 100));
        mesh.reports(3, backlog(0, 400));
        assert_eq!(mesh.place(&prompt(7, 20)), (1, Some(source)));
    }
}

#[test]
fn the_host_tier_counts_for_less_than_the_device_and_carries_its_prefix_on() {
    for (on_device, source) in [(10, 2), (19, 3)] {
        let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
        mesh.holds(2, Tier::Device, &prompt(7, 2));
        assert!(mesh.send(2, Tier::Host, true, mesh.keys(2, &prompt(7, 20)).split_off(2), Vec::new()));
        mesh.holds(3, Tier::Device, &prompt(7, on_device));
        assert_eq!(mesh.place(&prompt(7, 20)), (1, Some(source)));
    }
}

#[test]
fn queued_work_is_charged_without_its_cached_tokens() {
    let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
    mesh.holds(3, Tier::Device, &prompt(7, 100));
    assert_eq!([prompt(8, 5), prompt(7, 101), prompt(9, 5)].map(|tokens| mesh.place(&tokens).1), [2, 3, 3].map(Some));
}

#[test]
fn a_burst_with_one_prefix_goes_to_one_source_before_any_report() {
    let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
    for tail in 0..8 {
        assert_eq!(mesh.place(&[prompt(7, 30), prompt(tail, 3)].concat()), (1, Some(2)));
    }
    assert_eq!(mesh.place(&prompt(8, 30)), (1, Some(3)));
}

#[test]
fn a_guess_lasts_while_its_fill_does_and_then_lapses() {
    let mut mesh = Cached::new(&[decode(1), prefill(2)]);
    mesh.place(&prompt(7, 10));
    mesh.wait(10 * GUESS_LIFE);
    assert_eq!(mesh.status().guessed_pages, 20);
    mesh.placement.start(ticket(1));
    mesh.wait(GUESS_LIFE);
    assert_eq!(mesh.status().guessed_pages, 0);
}

#[test]
fn a_worker_that_reports_no_cache_is_credited_with_none() {
    let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
    mesh.placement.set_cache(prefill(2).peer, None);
    assert_eq!([(); 3].map(|()| mesh.place(&prompt(7, 10)).1), [2, 3, 3].map(Some));
}

#[test]
fn a_shared_system_prompt_spreads_over_idle_workers() {
    let mut mesh = Cached::new(&[decode(1), decode(2), prefill(3), prefill(4), prefill(5)]);
    let (system, mut served) = (prompt(0, 16), BTreeMap::<u64, usize>::new());
    for tail in 1..=120 {
        let (decode, source) = mesh.serve(&[system.clone(), prompt(tail, 4)].concat());
        for boot in [decode, source.unwrap()] {
            mesh.holds(boot, Tier::Device, &system);
            *served.entry(boot).or_default() += 1;
        }
    }
    let is_even = |(&boot, &count): (&u64, &usize)| count.abs_diff(if boot <= 2 { 60 } else { 40 }) <= 2;
    assert!(served.len() == 5 && served.iter().all(is_even), "{served:?}");
}

#[test]
fn a_newcomer_does_not_draw_prompts_away_from_their_caches() {
    let mut mesh = Cached::new(&[decode(1), prefill(2), prefill(3)]);
    mesh.placement.set_load(prefill(3).peer, None);
    (0..20).for_each(|theme| assert_eq!(mesh.serve(&prompt(theme, 10)), (1, Some(2))));
    mesh.holds(2, Tier::Device, &prompt(7, 10));
    mesh.reports(3, Load::default());
    assert_eq!(mesh.place(&prompt(7, 14)), (1, Some(2)));
}

#[test]
fn a_decode_workers_prefix_outweighs_more_load_if_it_spares_a_handoff_or_computing() {
    let with_prefill = [decode(1), decode(2), prefill(3)];
    for (members, pages, running, expected) in [
        (&with_prefill[..], 30, 0, 2),
        (&with_prefill[..], 30, 2, 1),
        (&with_prefill[..], 21, 2, 2),
        (&with_prefill[..], 21, 4, 1),
        (&with_prefill[..2], 30, 4, 2),
        (&with_prefill[..2], 30, 8, 1),
    ] {
        let mut mesh = Cached::new(members);
        mesh.holds(2, Tier::Device, &prompt(7, 20));
        mesh.reports(2, Load { running, ..Load::default() });
        assert_eq!(mesh.place(&prompt(7, pages)).0, expected, "{pages} pages, {running} running");
    }
}

#[test]
fn of_two_decode_workers_with_equal_batches_the_one_with_free_pages_wins() {
    let mut mesh = Cached::new(&[decode(1), decode(2)]);
    mesh.reports(1, Load { running: 2, pages_in_use: 3000, ..Load::default() });
    mesh.reports(2, Load { running: 2, pages_in_use: 30, ..Load::default() });
    assert_eq!(mesh.place(&prompt(7, 1)), (2, None));
}

#[test]
fn a_holder_other_than_the_source_is_named_only_for_clearly_more_pages_in_either_tier() {
    for (tier, pages, named) in [(Tier::Device, 12, true), (Tier::Device, 11, false), (Tier::Host, 12, true)] {
        let mut mesh = Cached::new(&[decode(1), decode(2), prefill(3)]);
        mesh.holds(3, Tier::Device, &prompt(7, 10));
        mesh.holds(2, tier, &prompt(7, pages));
        mesh.reports(2, Load { running: 64, ..Load::default() });
        let (peer, pages) = if named { (decode(2).peer, pages) } else { (prefill(3).peer, 10) };
        assert_eq!(mesh.assignment(&prompt(7, 20), "").holder, Some(Holder { peer, pages }));
        assert_eq!(mesh.placement.cache_status().1, if named { 12 * 64 } else { 10 * 64 });
    }
}

#[test]
fn a_cached_turn_passes_a_prompt_that_waits_for_prefill_but_leaves_it_a_seat() {
    for (running, passes) in [(62, true), (63, false)] {
        let mut mesh = Cached::new(&[decode(1), prefill(2)]);
        mesh.holds(1, Tier::Device, &prompt(7, 10));
        mesh.reports(1, Load { running, ..Load::default() });
        mesh.reports(2, Load { running: 64, ..Load::default() });
        for (age, tokens) in [(1, prompt(8, 10)), (2, prompt(7, 20)), (3, prompt(7, 11))] {
            let need = Need { prompt: Some(Prompt::new(tokens.clone(), Namespace::default())), ..need(tokens.len()) };
            mesh.placement.enqueue(ticket(age), need);
        }
        assert_eq!(assign(&mut mesh.placement), Vec::from_iter(passes.then_some((3, 1, Some(2)))));
    }
}

#[test]
fn a_prefix_that_sequences_share_takes_its_room_once() {
    let mut mesh = Cached::new(&[decode(1)]);
    mesh.holds(1, Tier::Device, &prompt(7, 900));
    mesh.reports(1, Load { running: 1, pages_in_use: 4000, ..Load::default() });
    assert_eq!([(); 3].map(|()| mesh.place(&prompt(7, 901))), [(1, None); 3]);
}

#[test]
fn pages_count_only_under_their_own_fingerprint_and_salt() {
    for (salt, expected) in [("", 3), ("tenant", 1)] {
        let mut mesh = Cached::new(&[decode(1), fp8(decode(2)), fp8(decode(3))]);
        mesh.holds(3, Tier::Device, &prompt(7, 10));
        assert!(mesh.send(1, Tier::Device, false, mesh.keys(3, &prompt(7, 20)), Vec::new()));
        assert_eq!(mesh.assignment(&prompt(7, 20), salt).decode.peer.boot.0, expected);
    }
}

#[test]
fn a_cache_is_no_reason_to_return_to_a_worker_that_failed() {
    let mut mesh = Cached::new(&[decode(1), decode(2), prefill(3), prefill(4)]);
    [1, 3].into_iter().for_each(|boot| mesh.holds(boot, Tier::Device, &prompt(7, 9)));
    let (prompt, avoid) =
        (Some(Prompt::new(prompt(7, 9), Namespace::default())), vec![decode(1).peer, prefill(3).peer]);
    mesh.placement.enqueue(ticket(0), Need { prompt, avoid, ..need(9 * PAGE_TOKENS + 1) });
    let (_, Assignment { decode, source, holder, .. }) = mesh.placement.assign(mesh.now).remove(0);
    assert_eq!((decode.peer.boot.0, source, holder), (2, Some(prefill(4).peer), None));
}

#[test]
fn the_index_follows_evictions_and_resets_of_one_tier() {
    let mut mesh = Cached::new(&[decode(1)]);
    [Tier::Device, Tier::Host].into_iter().for_each(|tier| mesh.holds(1, tier, &prompt(7, 10)));
    assert!(mesh.send(1, Tier::Device, false, Vec::new(), mesh.keys(1, &prompt(7, 10)).split_off(6)));
    assert!(mesh.send(1, Tier::Host, true, mesh.keys(1, &prompt(8, 3)), Vec::new()));
    assert_eq!(mesh.status(), IndexStatus { workers: 1, device_pages: 6, host_pages: 3, ..IndexStatus::default() });
}

#[test]
fn after_a_gap_a_worker_has_nothing_until_a_new_stream_starts() {
    let mut mesh = Cached::new(&[decode(1)]);
    mesh.holds(1, Tier::Device, &prompt(7, 10));
    mesh.serials.insert(1, 9);
    assert!(!mesh.send(1, Tier::Device, false, vec![1], Vec::new()));
    assert_eq!(mesh.status(), IndexStatus { gaps: 1, ..IndexStatus::default() });
    mesh.serials.clear();
    mesh.holds(1, Tier::Device, &prompt(7, 4));
    assert_eq!(mesh.status().device_pages, 4);
}

#[test]
fn a_lost_or_departed_worker_leaves_nothing_in_the_index() {
    let mut mesh = Cached::new(&[decode(1), prefill(2)]);
    mesh.holds(2, Tier::Host, &prompt(7, 10));
    mesh.place(&prompt(8, 10));
    mesh.placement.set_load(decode(1).peer, None);
    join(&mut mesh.placement, &[decode(3)]);
    join(&mut mesh.placement, &[decode(3), decode(4), decode(5)]);
    assert_eq!(mesh.status(), IndexStatus::default());
}
