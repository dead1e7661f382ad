//! What may go wrong when a step is planned before the one before it has finished.

use baton_protocol::{Command, Finish};

use super::*;

/// It computes its prompt here.
fn local(tokens: Vec<Token>, max_tokens: usize) -> Generate {
    Generate { source: None, ..request(tokens, max_tokens) }
}

impl World {
    /// The tokens and positions of the decodes that are in flight.
    fn queued(&self) -> Vec<(Input, usize)> {
        let decodes = self.in_flight.iter().flat_map(|batch| &batch.step.sequences).filter(|it| it.is_decode());
        decodes.map(|decode| (decode.tokens[0], decode.start)).collect()
    }

    fn step_until(&mut self, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            assert!(self.step());
        }
    }

    fn pages_in_use(&self) -> usize {
        self.decode.load().pages_in_use
    }
}

#[test]
fn every_step_but_the_first_is_queued_behind_another_and_none_is_wasted_at_the_limit() {
    let mut world = World::overlapping(8, 4);
    world.submit(local(vec![7; 250], 20));
    world.settle();
    assert_eq!(world.requests[0].tokens, reference(vec![7; 250], 20));
    assert_eq!((world.tallies.len(), world.starts_on_an_idle_device), (3 + 20, 1));
}

#[test]
fn prompts_have_a_whole_step_beside_first_tokens_and_less_the_more_streams_there_are() {
    for (others, expected) in [(1, [99, 25]), (32, [68, 12])] {
        let mut world = World::overlapping(40, 33);
        (0..others).for_each(|_| world.submit(local(vec![1], 9)));
        world.submit(local(vec![7; 400], 9));
        let prompt_rows = [(); 2].map(|()| {
            world.step();
            world.in_flight[0].step.prompt_rows()
        });
        assert_eq!(prompt_rows, expected);
    }
}

#[test]
fn arrivals_and_closes_leave_the_device_busy_and_everyone_their_own_tokens() {
    let mut world = World::overlapping(8, 4);
    (0..2).for_each(|token| world.submit(local(vec![token], 30)));
    (0..3).for_each(|_| assert!(world.step()));
    // The first leaves and another comes, so that a carried token's row moves between steps.
    world.decode.handle(Event::Closed(0));
    world.step();
    assert_eq!(world.queued(), [(Input::Carried(1), 3)]);
    world.requests.push(local(vec![2], 30));
    world.decode.handle(Event::Generate(2, local(vec![2], 30).into()));
    world.step();
    assert_eq!(world.queued(), [(Input::Carried(0), 4), (Input::Known(2), 0)]);
    world.settle();
    assert_eq!(world.requests[0].tokens, reference(vec![0], 2));
    (1..3).for_each(|job| assert_eq!(world.requests[job].tokens, reference(vec![job as Token], 30)));
    assert_eq!(world.starts_on_an_idle_device, 1);
}

#[test]
fn the_row_after_a_stop_yields_nothing_and_keeps_its_page_until_it_has_run() {
    let (mut world, mut stopping) = (World::overlapping(1, 4), local(vec![1], 9));
    stopping.params.stop_tokens = reference(vec![1], 1).split_off(1);
    world.submit(stopping);
    world.submit(request(vec![7; 30], 5));
    world.step_until(|world| world.replies(&Progress::Finished(Finish::Stop)) == [0]);
    assert_eq!((world.queued(), world.pages_in_use()), (vec![(Input::Carried(0), 1)], 1));
    world.step();
    assert!(world.pulls.is_empty(), "a fill was given the page that the wasted row writes");
    world.settle();
    assert_eq!(world.requests[0].tokens, reference(vec![1], 1));
    assert_eq!(world.requests[1].tokens, reference(vec![7; 30], 5));
    assert_eq!(world.tallies.iter().map(|tally| tally.generated).sum::<u64>(), 6);
}

#[test]
fn a_closed_sequence_keeps_its_pages_until_its_last_step_has_run() {
    let mut world = World::overlapping(8, 4);
    world.submit(local(vec![7; 250], 20));
    (0..2).for_each(|_| assert!(world.step()));
    world.decode.handle(Event::Closed(0));
    assert_eq!(world.pages_in_use(), 4);
    world.step();
    // What the last chunk completed is not published: nobody is left to vouch for it.
    assert_eq!((world.pages_in_use(), world.decode.context.pages.usage().cached), (0, 1));
}

#[test]
fn a_page_that_gives_way_to_its_twin_is_kept_for_the_step_that_is_queued() {
    let mut world = World::overlapping(8, 4);
    (0..2).for_each(|_| world.submit(local(vec![7], 70)));
    world.step_until(|world| world.requests[1].tokens.len() == 65);
    assert_eq!(world.pages_in_use(), 4);
    world.step();
    assert_eq!(world.pages_in_use(), 3);
}

#[test]
fn a_page_is_not_shared_before_the_step_that_fills_it_has_finished() {
    let mut world = World::overlapping(8, 4);
    (0..2).for_each(|_| world.submit(local(vec![7; 70], 2)));
    let started = |world: &World| world.replies(&Progress::Started { cached_tokens: 64, pulled: false });
    (0..2).for_each(|_| assert!(world.step() && started(&world).is_empty()));
    world.step();
    assert_eq!(started(&world), [1]);
}

#[test]
fn no_token_follows_a_pause_and_none_is_lost_however_soon_it_is_lifted() {
    for paused_steps in 0..3 {
        let mut world = World::overlapping(8, 4);
        (0..2).for_each(|token| world.submit(local(vec![token], 20)));
        (0..5).for_each(|_| assert!(world.step()));
        world.decode.handle(Event::Command(0, Command::Pause));
        (0..paused_steps).for_each(|_| assert!(world.step()));
        assert_eq!(world.requests[0].tokens.len(), 5);
        world.decode.handle(Event::Command(0, Command::Resume));
        world.settle();
        (0..2).for_each(|job| assert_eq!(world.requests[job].tokens, reference(vec![job as Token], 20)));
    }
}

#[test]
fn a_shortage_of_one_page_preempts_one_sequence_and_only_once_nothing_is_in_flight() {
    let mut world = World::overlapping(3, 4);
    // As if each had been admitted when there was room.
    for (job, len) in [60, 1, 1].into_iter().enumerate() {
        world.requests.push(Generate { arrival_us: job as u64, ..local(vec![job as Token; len], 20) });
        let mut sequence = Sequence::new(&world.decode.context, world.requests[job].clone(), None);
        sequence.fill_locally(world.decode.context.pages.reserve(1).unwrap());
        world.decode.sequences.push_running(job as JobId, sequence);
    }
    world.settle();
    assert_eq!(world.replies(&Progress::Refused(Refusal::Preempted)), [2]);
    for (job, len) in [60, 1, 1].into_iter().enumerate() {
        assert_eq!(world.requests[job].tokens, reference(vec![job as Token; len], 20));
    }
}

#[test]
fn a_sequence_with_penalties_overlaps_too_and_draws_the_same() {
    let run = |mut world: World| {
        let mut penalised = local(vec![1], 10);
        penalised.params.frequency_penalty = 0.5;
        [local(vec![0], 30), penalised].into_iter().for_each(|request| world.submit(request));
        world.settle();
        world
    };
    let (overlapping, in_turn) = (run(World::overlapping(8, 4)), run(World::new(8, 4)));
    assert_ne!(in_turn.requests[1].tokens, reference(vec![1], 10), "the penalty had no effect");
    assert_eq!((overlapping.log, overlapping.tallies), (in_turn.log, in_turn.tallies));
    assert_eq!(overlapping.starts_on_an_idle_device, 1);
}

#[test]
fn drafts_are_awaited_even_if_a_step_could_be_queued() {
    let mut world = World::drafting(8, 4, 3);
    world.decode.context.capacity.max_in_flight = 2;
    world.submit(local(vec![1], 21));
    world.settle();
    assert_eq!((&world.requests[0].tokens, world.tallies.len()), (&reference(vec![1], 21), 1 + 5));
}

#[test]
fn a_scored_prompt_and_a_ban_that_ends_by_position_need_no_wait() {
    let run = |mut world: World| {
        let mut request = local((0..20).collect(), 12);
        request.params = Params { prompt_logprobs: Some(0), min_tokens: 5, stop_tokens: vec![3], ..request.params };
        world.submit(request);
        world.settle();
        world
    };
    let (overlapping, in_turn) = (run(World::overlapping(8, 4)), run(World::new(8, 4)));
    assert_eq!((overlapping.log, overlapping.starts_on_an_idle_device), (in_turn.log, 1));
}

#[test]
fn a_sequence_that_is_not_finite_is_refused_alone_and_shares_no_page_from_there_on() {
    let mut world = World::overlapping(8, 4);
    world.submit(local([vec![7; 110], vec![NAN_TOKEN; 140]].concat(), 5));
    world.submit(local(vec![1], 20));
    world.settle();
    assert_eq!(world.replies(&Progress::Refused(Refusal::NonFinite)), [0]);
    assert_eq!((world.requests[0].tokens.len(), world.decode.context.pages.usage().cached), (250, 1));
    assert_eq!(world.requests[1].tokens, reference(vec![1], 20));
}
