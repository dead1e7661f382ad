//! Seats and steps between requests and tenants.

use baton_protocol::Finish;

use super::*;

fn local(token: Token, len: usize, max_tokens: usize) -> Generate {
    Generate { source: None, ..request(vec![token; len], max_tokens) }
}

#[test]
fn a_request_takes_a_seat_or_pages_from_anothers_last_choice_and_every_answer_is_unchanged() {
    for (pages, seats) in [(32, 3), (9, 8)] {
        let mut world = World::new(pages, seats);
        (0..3).for_each(|_| world.submit_choice_of(0, local(1, 5, 180)));
        (0..5).for_each(|_| assert!(world.step()));
        assert_eq!((world.decode.load().running, world.decode.load().beyond_first_of_request), (3, 2));
        world.submit(local(2, 5, 1));
        (0..3).for_each(|_| assert!(world.step()));
        assert_eq!(world.replies(&Progress::Finished(Finish::Length)), [3]);
        assert_eq!(world.replies(&Progress::Refused(Refusal::Preempted)), [2]);
        world.settle();
        (0..3).for_each(|job| assert_eq!(world.requests[job].tokens, reference(vec![1; 5], 180)));
    }
}

#[test]
fn a_tenant_takes_one_seat_from_another_that_has_them_all() {
    let mut world = World::new(32, 3);
    (0..3).for_each(|token| world.submit(local(token, 5, 60)));
    world.step();
    let namespace = Namespace { tenant: "other".into(), ..Namespace::default() };
    (0..2).for_each(|_| world.submit(Generate { namespace: namespace.clone(), ..local(7, 5, 20) }));
    world.settle();
    assert_eq!(world.replies(&Progress::Refused(Refusal::Preempted)), [2]);
    assert_eq!(world.replies(&Progress::Finished(Finish::Length))[..2], [3, 4]);
}

#[test]
fn without_a_source_a_short_prompt_passes_a_long_one() {
    let mut world = World::new(32, 4);
    world.submit(local(1, 1000, 1));
    world.step();
    world.submit(local(2, 5, 1));
    world.settle();
    assert_eq!(world.replies(&Progress::Finished(Finish::Length)), [1, 0]);
}

#[test]
fn a_queue_that_one_request_has_filled_still_takes_another() {
    let mut world = World::new(32, 2);
    (0..4).for_each(|_| world.submit_choice_of(0, local(1, 5, 60)));
    world.step();
    world.submit(local(2, 5, 1));
    (0..3).for_each(|_| assert!(world.step()));
    assert_eq!(world.replies(&Progress::Refused(Refusal::Busy)), [3]);
    assert_eq!(world.replies(&Progress::Finished(Finish::Length)), [4]);
}
