mod caches;
mod turns;
mod weights;

use baton_pages::CacheDtype;
use baton_protocol::{Limits, Provenance};
use proptest::prelude::*;

use super::queue::{ARRIVAL_TIMEOUT, RESTART_TIMEOUT};
use super::*;
use crate::WithoutPrefill::{Local, Wait};

fn member(role: Role, boot: u64) -> Member {
    let same = Digest::of(["same"]);
    let model = ModelId { weights: same, tokenizer: same, config: same };
    Member {
        id: format!("{role}-{boot}"),
        followers: Vec::new(),
        role,
        peer: Peer { boot: BootId(boot), address: ([127, 0, 0, 1], 1).into() },
        fingerprint: Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: same, draft_layer: false },
        limits: Limits { max_model_len: 640, max_num_seqs: 4, pages: 10, state_slots: 0 },
        provenance: Provenance::default(),
    }
}

fn decode(boot: u64) -> Member {
    member(Role::Decode, boot)
}

fn prefill(boot: u64) -> Member {
    member(Role::Prefill, boot)
}

fn changed(mut member: Member, change: impl FnOnce(&mut Member)) -> Member {
    change(&mut member);
    member
}

fn mesh(without_prefill: WithoutPrefill, members: &[Member]) -> Placement {
    let same = Digest::of(["same"]);
    let mut placement = Placement::new(Identity { tokenizer: same, config: same }, without_prefill);
    join(&mut placement, members);
    placement
}

/// Lists exactly these workers, and ends the links of all others.
fn join(placement: &mut Placement, members: &[Member]) {
    placement.set_members(members);
    for member in placement.members().cloned().collect::<Vec<_>>() {
        placement.set_load(member.peer, members.contains(&member).then(Load::default));
    }
}

fn ticket(age: u64) -> Ticket {
    Ticket { arrival_us: age, serial: 0, attempt: 0 }
}

fn need(tokens: usize) -> Need {
    Need { tokens, length: tokens + 1, ..Need::default() }
}

fn moving_from(worker: &Member) -> Need {
    Need { leaving: Some((worker.peer, worker.fingerprint)), ..need(10) }
}

fn fp8(member: Member) -> Member {
    changed(member, |m| m.fingerprint.kv_cache_dtype = CacheDtype::Fp8)
}

/// Each assignment as the ticket's arrival, its decode worker and its source.
fn assign(placement: &mut Placement) -> Vec<(u64, u64, Option<u64>)> {
    let brief = |(ticket, to): (Ticket, Assignment)| {
        (ticket.arrival_us, to.decode.peer.boot.0, to.source.map(|source| source.boot.0))
    };
    placement.assign(Instant::now()).into_iter().map(brief).collect()
}

#[test]
fn a_burst_spreads_evenly_before_any_report() {
    let mut placement = mesh(Local, &[decode(1), decode(2), prefill(3), prefill(4)]);
    (0..4).for_each(|age| placement.enqueue(ticket(age), need(10)));
    assert_eq!(assign(&mut placement), [(0, 1, Some(3)), (1, 2, Some(4)), (2, 1, Some(3)), (3, 2, Some(4))]);
}

#[test]
fn a_report_adds_other_routers_load_and_does_not_count_ours_twice() {
    let mut placement = mesh(Local, &[decode(1)]);
    placement.enqueue(ticket(0), need(10));
    assign(&mut placement);
    placement.set_load(decode(1).peer, Some(Load { running: 2, ..Load::default() }));
    (1..5).for_each(|age| placement.enqueue(ticket(age), need(10)));
    assert_eq!(assign(&mut placement), [(1, 1, None), (2, 1, None)]);
}

#[test]
fn a_fill_goes_where_the_fewest_tokens_are_ahead_of_it() {
    let mut placement = mesh(Local, &[decode(1), prefill(2), prefill(3)]);
    placement.set_load(prefill(2).peer, Some(Load { running: 1, backlog_tokens: 500, ..Load::default() }));
    placement.set_load(prefill(3).peer, Some(Load { running: 3, backlog_tokens: 30, ..Load::default() }));
    placement.enqueue(ticket(0), need(10));
    assert_eq!(assign(&mut placement), [(0, 1, Some(3))]);
}

#[test]
fn a_source_is_free_again_once_the_sequence_starts() {
    let mut placement = mesh(Local, &[decode(1), changed(prefill(2), |m| m.limits.max_num_seqs = 1)]);
    (0..2).for_each(|age| placement.enqueue(ticket(age), need(10)));
    assert_eq!(assign(&mut placement), [(0, 1, Some(2))]);
    placement.start(ticket(0));
    assert_eq!(assign(&mut placement), [(1, 1, Some(2))]);
}

#[test]
fn a_short_prompt_does_not_overtake_a_long_one_that_waits_for_pages() {
    let mut placement = mesh(Local, &[decode(1)]);
    for (age, tokens) in [(0, 300), (1, 400), (2, 10)] {
        placement.enqueue(ticket(age), need(tokens));
    }
    assert_eq!(assign(&mut placement), [(0, 1, None)]);
    placement.release(ticket(0));
    assert_eq!(assign(&mut placement), [(1, 1, None), (2, 1, None)]);
}

#[test]
fn a_sequence_that_comes_back_keeps_its_age() {
    let mut placement = mesh(Local, &[changed(decode(1), |m| m.limits.max_num_seqs = 1)]);
    (0..2).for_each(|age| placement.enqueue(ticket(age), need(10)));
    assign(&mut placement);
    placement.enqueue(ticket(0), need(12));
    assert_eq!(assign(&mut placement), [(0, 1, None)]);
}

#[test]
fn only_equal_fingerprints_pair_and_a_partner_outweighs_load() {
    let mut placement = mesh(Local, &[decode(1), fp8(decode(2)), fp8(prefill(3))]);
    (0..2).for_each(|age| placement.enqueue(ticket(age), need(10)));
    assert_eq!(assign(&mut placement), [(0, 2, Some(3)), (1, 2, Some(3))]);
    placement.set_load(decode(2).peer, None);
    placement.enqueue(ticket(2), need(10));
    assert_eq!(assign(&mut placement), [(2, 1, None)]);
}

#[test]
fn a_decode_worker_is_paired_only_with_sources_that_it_can_reach() {
    for (mode, alone) in [(Local, vec![(0, 1, None)]), (Wait, vec![])] {
        let mut placement = mesh(mode, &[decode(1), decode(2), prefill(3), prefill(4)]);
        let mut place = |cut_from_1: &[u64], cut_from_2: &[u64]| {
            for (decoder, cut) in [(1, cut_from_1), (2, cut_from_2)] {
                placement.set_unreachable(decode(decoder).peer, cut.iter().map(|&boot| prefill(boot).peer).collect());
            }
            placement.enqueue(ticket(0), need(10));
            assign(&mut placement)
        };
        assert_eq!(place(&[3, 4], &[3, 4]), alone);
        assert_eq!(place(&[3, 4], &[3]), [(0, 2, Some(4))]);
        assert_eq!(place(&[4], &[3, 4]), [(0, 1, Some(3))]);
    }
}

#[test]
fn a_prefill_worker_too_small_for_the_prompt_is_no_source() {
    let members = [decode(1), changed(prefill(2), |m| m.limits.max_model_len = 64)];
    for (mode, expected) in [(Local, vec![(0, 1, None), (1, 1, Some(2))]), (Wait, vec![(1, 1, Some(2))])] {
        let mut placement = mesh(mode, &members);
        placement.enqueue(ticket(0), need(65));
        placement.enqueue(ticket(1), need(64));
        assert_eq!(assign(&mut placement), expected);
    }
}

#[test]
fn a_sequence_never_moves_to_other_weights() {
    let mut placement = mesh(Local, &[changed(decode(1), |m| m.fingerprint.model.weights = Digest::of(["new"]))]);
    placement.enqueue(ticket(0), Need { model: Some(decode(1).fingerprint.model), under_way: true, ..need(10) });
    assert_eq!(assign(&mut placement), []);
    let now = Instant::now();
    placement.expire(now);
    assert_eq!(placement.expire(now + RESTART_TIMEOUT), [(ticket(0), Unplaced::ModelGone)]);
}

#[test]
fn a_worker_that_failed_a_sequence_gets_it_again_only_as_the_last_resort() {
    let wary = Need { avoid: vec![decode(1).peer, prefill(3).peer], ..need(10) };
    let mut placement = mesh(Local, &[decode(1), decode(2), prefill(3), prefill(4)]);
    placement.enqueue(ticket(0), wary.clone());
    assert_eq!(assign(&mut placement), [(0, 2, Some(4))]);
    join(&mut placement, &[decode(1), prefill(3)]);
    placement.enqueue(ticket(0), wary);
    assert_eq!(assign(&mut placement), [(0, 1, Some(3))]);
}

#[test]
fn a_busy_worker_is_left_alone_for_a_moment() {
    let (mut placement, now) = (mesh(Local, &[decode(1)]), Instant::now());
    placement.set_busy(decode(1).peer, now);
    placement.enqueue(ticket(0), need(10));
    assert_eq!(placement.assign(now).len(), 0);
    assert_eq!(placement.assign(now + BUSY_PAUSE).len(), 1);
}

#[test]
fn waiting_for_room_has_no_clock_and_waiting_for_a_worker_has_two() {
    let (mut placement, now) = (mesh(Local, &[decode(1)]), Instant::now());
    placement.set_load(decode(1).peer, Some(Load { running: 4, ..Load::default() }));
    placement.enqueue(ticket(0), need(10));
    placement.expire(now);
    let now = now + 100 * RESTART_TIMEOUT;
    assert_eq!(placement.expire(now), []);

    placement.set_load(decode(1).peer, None);
    placement.enqueue(ticket(1), need(10));
    assert_eq!(placement.expire(now), []);
    assert_eq!(placement.expire(now + ARRIVAL_TIMEOUT), [(ticket(1), Unplaced::Unreachable)]);
    assert_eq!(placement.expire(now + RESTART_TIMEOUT), [(ticket(0), Unplaced::Unreachable)]);
}

#[test]
fn the_wait_for_a_prefill_worker_is_bounded() {
    let (mut placement, now) = (mesh(Wait, &[decode(1)]), Instant::now());
    placement.enqueue(ticket(0), need(10));
    placement.expire(now);
    assert_eq!(placement.expire(now + ARRIVAL_TIMEOUT), []);
    assert_eq!(placement.expire(now + RESTART_TIMEOUT), [(ticket(0), Unplaced::NoPrefill)]);
}

#[test]
fn readiness_waits_for_the_expected_workers_only_once() {
    let mut placement = mesh(Local, &[]).expecting(1, 1);
    let mut ready_with = |members: &[Member]| {
        join(&mut placement, members);
        placement.readiness().is_ok()
    };
    assert!(!ready_with(&[decode(1)]));
    assert!(ready_with(&[decode(1), prefill(2)]));
    assert!(ready_with(&[decode(1)]));
    assert!(!ready_with(&[prefill(2)]));
}

#[test]
fn a_draining_worker_gets_no_new_work() {
    let mut placement = mesh(Local, &[decode(1), decode(2), prefill(3), prefill(4)]);
    let draining = Some(Load { draining: true, ..Load::default() });
    placement.set_load(decode(1).peer, draining);
    placement.set_load(prefill(3).peer, draining);
    (0..2).for_each(|age| placement.enqueue(ticket(age), need(10)));
    assert_eq!(assign(&mut placement), [(0, 2, Some(4)), (1, 2, Some(4))]);
    placement.set_load(decode(2).peer, draining);
    assert_eq!(placement.readiness(), Err(Unplaced::Draining.to_string()));
}

#[test]
fn a_move_copies_pages_if_it_can_and_else_uses_the_targets_partner() {
    let mut members = vec![decode(1), fp8(decode(2)), fp8(prefill(3)), decode(4)];
    for expected in [vec![(0, 4, Some(1))], vec![(0, 2, Some(3))], vec![]] {
        let mut placement = mesh(Wait, &members);
        placement.enqueue(ticket(0), moving_from(&decode(1)));
        assert_eq!(assign(&mut placement), expected);
        members.pop();
    }
}

#[test]
fn a_lost_link_withdraws_what_has_not_started() {
    let mut placement = mesh(Local, &[decode(1), prefill(2)]);
    (0..2).for_each(|age| placement.enqueue(ticket(age), need(10)));
    assign(&mut placement);
    placement.start(ticket(0));
    for worker in [prefill(2), decode(1)] {
        assert_eq!(placement.set_load(worker.peer, None), [ticket(1)]);
        assert_eq!(placement.set_load(worker.peer, None), []);
    }
}

#[test]
fn a_worker_that_the_directory_drops_gets_work_until_its_link_fails() {
    let mut placement = mesh(Local, &[decode(1), prefill(2)]);
    placement.set_members(&[]);
    placement.enqueue(ticket(0), need(10));
    assert_eq!(assign(&mut placement), [(0, 1, Some(2))]);
    placement.set_load(decode(1).peer, None);
    assert_eq!(placement.members().collect::<Vec<_>>(), [&prefill(2)]);
    assert!(placement.is_idle());
}

proptest! {
    #[test]
    fn whatever_happens_no_worker_is_overfilled_and_every_share_comes_back(
        events in prop::collection::vec((0..5u8, 0..16u64, 1..600usize), 0..200),
    ) {
        let all = [decode(0), decode(1), prefill(2), prefill(3)];
        let mut placement = mesh(Local, &all);
        for (kind, which, tokens) in events {
            match kind {
                0 | 1 => placement.enqueue(ticket(which), need(tokens)),
                2 => placement.start(ticket(which)),
                3 => placement.release(ticket(which)),
                _ => {
                    let present: Vec<_> = all.iter().filter(|m| which >> m.peer.boot.0 & 1 == 1).cloned().collect();
                    join(&mut placement, &present);
                }
            }
            assign(&mut placement);
            for boot in all.iter().map(|member| member.peer.boot) {
                let held = placement.shares.values().filter(|share| share.decode == boot || share.source == Some(boot));
                prop_assert!(held.count() <= 4);
            }
        }
        (0..16).for_each(|age| placement.release(ticket(age)));
        prop_assert!(placement.is_idle());
    }
}
