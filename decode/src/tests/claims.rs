use baton_protocol::{Adjustment, Command, Fill, Finish, Prefetch};
use proptest::prelude::*;

use super::*;

#[test]
fn a_source_is_asked_for_all_but_the_last_position_unless_the_tail_is_short() {
    let mut world = World::new(16, 4);
    let mut asked = |len| {
        world.submit(request(vec![7; len], 1));
        world.step();
        let asked =
            world.pulls.front().map(|(_, pull)| (pull.fill.tokens.len(), pull.fill.skip_pages, pull.pages.len()));
        world.settle();
        asked
    };
    assert_eq!(asked(1), None);
    assert_eq!(asked(2), Some((1, 0, 1)));
    assert_eq!(asked(65), Some((64, 0, 1)));
    assert_eq!(asked(64 + 129), None);
    assert_eq!(asked(192 + 130), Some((321, 3, 3)));
}

#[test]
fn a_failed_fill_goes_back_to_the_router_when_a_source_is_required() {
    let mut world = World::new(4, 4);
    world.submit(Generate { source_required: true, ..request(vec![7; 100], 5) });
    world.step();
    world.land(false);
    world.settle();
    assert!(matches!(world.log[..], [(0, Progress::Refused(Refusal::FillFailed(_)))]), "{:?}", world.log);
    assert_eq!(world.decode.load(), Load::default());
}

#[test]
fn a_stop_token_wins_over_the_length_even_as_the_first_token() {
    let mut world = World::new(4, 4);
    let mut first = request(vec![1, 2, 3], 1);
    first.params.stop_tokens = reference(vec![1, 2, 3], 1).split_off(3);
    world.submit(first);
    world.settle();
    assert_eq!(world.replies(&Progress::Finished(Finish::Stop)), [0]);
}

#[test]
fn the_younger_sequence_is_preempted_and_both_finish() {
    let mut world = World::new(7, 4);
    (0..2).for_each(|token| world.submit(request(vec![token; 10], 400)));
    world.settle();
    assert_eq!(world.replies(&Progress::Refused(Refusal::Preempted))[..1], [1]);
    assert_eq!(world.replies(&Progress::Finished(Finish::Length)), [0, 1]);
}

#[test]
fn a_draining_worker_hands_back_nothing_that_it_has_started() {
    let mut world = World::new(7, 4);
    (0..2).for_each(|token| world.submit(request(vec![token; 10], 400)));
    world.step();
    world.decode.handle(Event::Drain);
    world.settle();
    assert!(world.replies(&Progress::Refused(Refusal::Preempted)).is_empty());
    (0..2).for_each(|job| assert_eq!(world.requests[job].tokens, reference(vec![job as Token; 10], 400)));
}

#[test]
fn a_stop_or_the_limit_ends_a_run_of_accepted_drafts_wherever_it_falls() {
    let all = reference(vec![1, 2], 9);
    for (max_tokens, stop) in (2..=6).flat_map(|max_tokens| (1..=6).map(move |stop| (max_tokens, stop))) {
        let (mut world, mut request) = (World::drafting(2, 1, 3), request(vec![1, 2], max_tokens));
        request.params.stop_tokens = vec![all[2 + stop]];
        let stops_at = all[2..].iter().position(|&token| token == all[2 + stop]).unwrap() + 1;
        world.submit(request);
        world.settle();
        assert_eq!(world.requests[0].tokens, all[..2 + stops_at.min(max_tokens)]);
        let finish = if stops_at <= max_tokens { Finish::Stop } else { Finish::Length };
        assert_eq!(world.replies(&Progress::Finished(finish)), [0]);
        assert!(world.tallies.len() <= 3);
    }
}

#[test]
fn prompts_that_fill_the_pool_exactly_leave_no_room_for_drafts_and_still_finish() {
    let mut world = World::drafting(7, 4, 3);
    [(0, 256), (1, 192)].into_iter().for_each(|(token, len)| world.submit(request(vec![token; len], 70)));
    world.settle();
    assert_eq!(world.requests[0].tokens, reference(vec![0; 256], 70));
    assert_eq!(world.requests[1].tokens, reference(vec![1; 192], 70));
    assert_eq!(world.tallies[1], Tally { generated: 4, drafted: 3, accepted: 3 });
}

#[test]
fn without_a_source_sequences_that_arrive_together_compute_their_prefix_once() {
    let mut world = World::new(16, 4);
    (0..3).for_each(|_| world.submit(Generate { source: None, ..request(vec![7; 200], 2) }));
    world.settle();
    assert_eq!(world.replies(&Progress::Started { cached_tokens: 192, pulled: false }), [1, 2]);
}

#[test]
fn a_full_queue_refuses() {
    let mut world = World::new(4, 1);
    (0..3).for_each(|_| world.submit(request(vec![7], 5)));
    world.settle();
    assert_eq!(world.replies(&Progress::Refused(Refusal::Busy)), [2]);
}

#[test]
fn penalties_bias_and_min_tokens_follow_from_the_tokens_alone() {
    let params = Params {
        min_tokens: 4,
        stop_tokens: vec![9, VOCAB as Token],
        presence_penalty: 0.5,
        frequency_penalty: 0.25,
        repetition_penalty: 2.0,
        logit_bias: vec![(3, 10.0)],
        ..Params::default()
    };
    let resumed = Generate { prompt_len: 2, params, ..request(vec![1, 2, 2, 3, 3], 9) };
    let expected = [(1, 2.0, 0.0), (2, 2.0, -0.75), (3, 2.0, 9.0), (9, 1.0, -1e30)];
    let adjustments =
        sampler::Sampler::new(&resumed, None).samplings(&resumed, VOCAB, Duration::ZERO).remove(0).adjustments;
    assert_eq!(adjustments, expected.map(|(token, penalty, bias)| Adjustment { token, penalty, bias }));
}

#[test]
fn a_scored_prompt_reports_each_of_its_tokens_once_even_when_it_is_cached() {
    for (has_source, source_scores) in [(true, true), (true, false), (false, false)] {
        let mut world = World { source_scores, ..World::new(8, 4) };
        let prompt: Vec<Token> = (0..130).map(|position| position % 7).collect();
        world.submit(request(prompt.clone(), 1));
        world.settle();
        let mut scored = Generate { source: has_source.then(|| peer(1)), ..request(prompt.clone(), 2) };
        scored.params.prompt_logprobs = Some(0);
        world.submit(scored);
        world.tallies.clear();
        world.settle();
        let outputs = world
            .log
            .iter()
            .flat_map(|(_, progress)| if let Progress::Prompt(all) = progress { &all[..] } else { &[] });
        let reported: Vec<_> = outputs.map(|output| (output.position, output.token)).collect();
        assert_eq!(reported, Vec::from_iter(prompt.iter().copied().enumerate().skip(1)));
        assert_eq!(world.requests[1].tokens, reference(prompt, 2));
        assert_eq!(world.tallies.len(), if source_scores { 2 } else { 4 }, "steps here");
    }
}

#[test]
fn a_leaving_worker_offers_pauses_and_supplies_only_its_own_tenants_pages() {
    let mut world = World::new(8, 1);
    (0..2).for_each(|_| world.submit(request(vec![7; 100], 50)));
    world.step();
    world.land(true);
    world.decode.handle(Event::Drain);
    (0..3).for_each(|_| assert!(world.step()));
    world.decode.handle(Event::Command(0, Command::Pause));
    world.settle();
    assert_eq!(world.replies(&Progress::Refused(Refusal::Busy)), [1]);
    assert_eq!(
        [world.replies(&Progress::Leaving), world.replies(&Progress::Paused { drafts: Vec::new() })],
        [[0], [0]]
    );
    assert_eq!(world.requests[0].tokens.len(), 103);

    for (len, salt) in [(102, ""), (103, ""), (102, "other")] {
        let (tokens, namespace) = (world.requests[0].tokens[..len].to_vec(), Namespace::salted(salt));
        let fill =
            Fill { skip_pages: 1, namespace, next: world.requests[0].tokens[102], ..Fill::new(fingerprint(), tokens) };
        world.decode.handle(Event::Fill(9, fill.into()));
    }
    world.decode.handle(Event::Command(0, Command::Resume));
    world.settle();
    let [Supply::Pages(pages), Supply::Done { .. }, Supply::Refused(_), Supply::Refused(_)] = &world.supplies[..]
    else {
        panic!("{:?}", world.supplies);
    };
    assert_eq!(pages.len(), 1);
    assert_eq!(world.requests[0].tokens, reference(vec![7; 100], 50));
}

#[test]
fn a_moved_sequence_copies_what_was_not_prefetched_and_computes_nothing() {
    let mut world = World::new(8, 4);
    world.decode.context.pages = PagePool::new(8, None);
    let so_far = reference(vec![7; 130], 5);
    let moved = Generate { prompt_len: 130, moved: true, ..request(so_far.clone(), 20) };
    let (tokens, source) = (so_far[..131].to_vec(), moved.source.unwrap());
    let prefetch = Prefetch {
        fingerprint: fingerprint(),
        tokens,
        namespace: Namespace::default(),
        media: Default::default(),
        source,
    };
    world.requests.push(moved.clone());
    world.decode.handle(Event::Prefetch(0, prefetch.into()));
    world.settle();
    assert_eq!((world.log.len(), world.decode.load().pages_in_use), (1, 2));

    world.submit(moved);
    world.step();
    assert!(matches!(&world.pulls[0], (1, Pull { fill, .. }) if (fill.skip_pages, fill.tokens.len()) == (2, 134)));
    world.decode.handle(Event::Closed(0));
    world.settle();
    assert_eq!(world.requests[1].tokens, reference(vec![7; 130], 20));
    assert_eq!(world.decode.load(), Load::default());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn in_a_tiny_pool_every_survivor_gets_its_own_tokens_and_every_page_comes_back(
        prompts in prop::collection::vec((0..2 as Token, prop_oneof![1..200usize, 63..66usize, 127..130usize], 1..120usize), 1..7),
        turns in prop::collection::vec(0..40u8, 0..300),
        (drafts, max_in_flight) in (0..=3usize, 1..=2usize),
    ) {
        let mut world = World::drafting(5, 4, drafts);
        world.decode.context.capacity.max_in_flight = max_in_flight;
        prompts.iter().for_each(|&(token, len, more)| world.submit(request(vec![token; len], more)));
        let mut closed = None;
        for turn in turns {
            match turn {
                0 if closed.is_none() => {
                    closed = Some(world.log.len() % prompts.len());
                    world.pulls.retain(|(job, _)| Some(*job as usize) != closed);
                    closed.into_iter().for_each(|job| world.decode.handle(Event::Closed(job as JobId)));
                }
                1..6 => drop(world.land(turn > 2)),
                6..8 => {
                    let job = (world.log.len() % prompts.len()) as JobId;
                    [Command::Pause, Command::Resume].into_iter().for_each(|command| world.decode.handle(Event::Command(job, command)));
                }
                _ => drop(world.step()),
            }
        }
        world.settle();
        for (job, &(token, len, more)) in prompts.iter().enumerate().filter(|(job, _)| Some(*job) != closed) {
            prop_assert_eq!(&world.requests[job].tokens, &reference(vec![token; len], more));
        }
        prop_assert_eq!(world.decode.load(), Load::default());
    }
}
