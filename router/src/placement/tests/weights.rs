//! Which weights get work.

use super::*;

/// A decode worker that started at time `boot`.
fn with_weights(boot: u64, weights: &str) -> Member {
    changed(decode(boot), |m| {
        m.fingerprint.model.weights = Digest::of([weights]);
        m.provenance = Provenance { started_us: boot, dummy: weights == "dummy", ..Provenance::default() };
    })
}

fn versioned(member: Member, version: &str) -> Member {
    changed(member, |m| m.provenance.version = Some(version.into()))
}

/// The workers that a new request could go to.
fn serving(placement: &Placement) -> Vec<u64> {
    placement.decoders_for(&need(10)).into_iter().flatten().map(|worker| worker.member.peer.boot.0).collect()
}

fn drain(placement: &mut Placement, boot: u64) {
    placement.set_load(decode(boot).peer, Some(Load { draining: true, ..Load::default() }));
}

#[test]
fn every_router_turns_away_later_weights_in_whatever_order_it_hears_of_them() {
    let members = [with_weights(1, "ours"), with_weights(2, "other"), with_weights(3, "other")];
    for first in 0..3 {
        let mut placement = mesh(Local, &members[first..]);
        join(&mut placement, &members);
        assert_eq!(serving(&placement), [1]);
        assert_eq!(placement.differences(&members[1]), ["weights"]);
    }
}

#[test]
fn real_weights_and_those_of_the_routers_folder_win_over_earlier_ones() {
    assert_eq!(serving(&mesh(Local, &[with_weights(1, "dummy"), with_weights(2, "ours")])), [2]);
    let folder = Digest::of(["folder"]);
    let mut placement = mesh(Local, &[]).with_folder(folder);
    let named = changed(with_weights(3, "ours"), |m| m.provenance.folder = Some(folder));
    join(&mut placement, &[with_weights(1, "other"), with_weights(2, "ours"), named]);
    assert_eq!(serving(&placement), [2, 3]);
}

#[test]
fn a_stray_does_not_take_over_while_the_only_worker_restarts_after_a_crash() {
    let mut placement = mesh(Local, &[with_weights(1, "ours"), with_weights(2, "other")]);
    placement.set_load(decode(1).peer, Some(Load { draining: true, failed: true, ..Load::default() }));
    join(&mut placement, &[with_weights(2, "other")]);
    let mismatched = Unplaced::Mismatched { worker: "decode-2".into(), fields: vec!["weights"] };
    assert_eq!(placement.readiness(), Err(mismatched.to_string()));
    join(&mut placement, &[with_weights(2, "other"), with_weights(3, "ours")]);
    assert_eq!(serving(&placement), [3]);
}

#[test]
fn new_weights_take_over_once_the_old_are_all_drained_but_dummy_ones_never() {
    for (weights, expected) in [("new", vec![3]), ("dummy", vec![])] {
        let mut placement = mesh(Local, &[with_weights(1, "old"), with_weights(2, "old"), with_weights(3, weights)]);
        drain(&mut placement, 1);
        assert_eq!(serving(&placement), [2]);
        drain(&mut placement, 2);
        assert_eq!(serving(&placement), expected);
    }
}

#[test]
fn a_new_version_serves_beside_the_old_and_a_second_set_of_weights_under_one_version_does_not() {
    let members = [(1, "old", "v1"), (2, "other", "v1"), (3, "new", "v2"), (4, "other", "v2")];
    let members = members.map(|(boot, weights, version)| versioned(with_weights(boot, weights), version));
    assert_eq!(serving(&mesh(Local, &members)), [1, 3]);
}

#[test]
fn an_answer_that_has_begun_may_finish_on_weights_that_get_no_new_work() {
    let (old, new) = (with_weights(1, "old"), with_weights(2, "new"));
    let mut placement = mesh(Local, &[old, new.clone()]);
    placement.enqueue(ticket(0), Need { model: Some(new.fingerprint.model), ..need(10) });
    assert_eq!(assign(&mut placement), [(0, 2, None)]);
}
