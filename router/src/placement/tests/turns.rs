//! Fair turns in the queue, and claims on workers that are full.

use super::*;

/// A choice of the request that arrived at `age`.
fn choice(age: u64, serial: u64) -> Ticket {
    Ticket { serial, ..ticket(age) }
}

fn of_tenant(tenant: u64) -> Need {
    Need { tenant, ..need(10) }
}

fn ages(placement: &mut Placement) -> Vec<u64> {
    assign(placement).into_iter().map(|(age, ..)| age).collect()
}

/// The report of a worker whose four seats are taken by this many requests of one tenant.
fn full(requests: usize) -> Option<Load> {
    Some(Load { running: 4, beyond_first_of_tenant: 3, beyond_first_of_request: 4 - requests, ..Load::default() })
}

#[test]
fn seats_go_round_the_tenants_and_by_priority_inside_each() {
    let mut placement = mesh(Local, &[decode(1)]);
    (0..6).for_each(|age| placement.enqueue(ticket(age), Need { priority: -i64::from(age == 5), ..of_tenant(1) }));
    (6..9).for_each(|age| placement.enqueue(ticket(age), of_tenant(2)));
    assert_eq!(ages(&mut placement), [5, 6, 0, 7]);
}

#[test]
fn a_first_choice_is_sent_to_a_worker_that_another_requests_choices_fill() {
    let mut placement = mesh(Local, &[decode(1), prefill(2)]);
    (0..999).for_each(|serial| placement.enqueue(choice(0, serial), Need { priority: -1, ..need(10) }));
    assert_eq!(ages(&mut placement), [0; 4]);
    (1..6).for_each(|age| (0..2).for_each(|serial| placement.enqueue(choice(age, serial), need(10))));
    assert!(ages(&mut placement).is_empty(), "a worker that reports nothing to claim would only queue them");
    placement.set_load(decode(1).peer, full(1));
    assert_eq!(ages(&mut placement), [1, 2, 3]);
}

#[test]
fn a_tenant_without_a_seat_claims_one_even_from_another_routers_requests() {
    let mut placement = mesh(Local, &[decode(1)]);
    placement.set_load(decode(1).peer, full(4));
    (0..2).for_each(|age| placement.enqueue(ticket(age), of_tenant(2)));
    assert_eq!(ages(&mut placement), [0]);
}

#[test]
fn a_move_goes_before_the_queue() {
    let mut placement = mesh(Local, &[decode(1), changed(decode(2), |m| m.limits.max_num_seqs = 1)]);
    placement.set_load(decode(1).peer, Some(Load { draining: true, ..Load::default() }));
    placement.enqueue(ticket(0), need(10));
    placement.enqueue(ticket(1), moving_from(&decode(1)));
    assert_eq!(ages(&mut placement), [1]);
}

#[test]
fn promised_places_count_as_taken_and_one_tenant_cannot_take_them_all() {
    let mut placement = mesh(Local, &[]);
    placement.enqueue(ticket(0), of_tenant(1));
    assert!(!placement.promise(1, QUEUE_MAX) && placement.promise(1, QUEUE_MAX - 1) && !placement.promise(1, 1));
    assert_eq!((2..20).filter(|&tenant| placement.promise(tenant, 1024)).count(), QUEUE_MAX / 1024);
    assert!(!placement.promise(2, 1));
}
