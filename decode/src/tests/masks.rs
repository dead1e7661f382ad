//! Sequences whose masks are made on another thread.

use std::sync::{Mutex, mpsc};

use baton_checkpoint::{Checkpoint, Spec};
use baton_grammar::Grammars;
use baton_protocol::{Finish, Grammar};

use super::*;

#[test]
fn a_late_mask_holds_up_only_its_own_sequence_and_changes_no_token() {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/reference/models/llama").into();
    let grammars = Grammars::new(&Checkpoint::open(&Spec { model, revision: None, max_model_len: None }).unwrap(), 288);
    let grammar = Grammar::Regex("[a-m]{3}[n-z]{3}".into());
    let mut answers = Vec::new();
    for (drafts, max_in_flight) in [(0, 1), (0, 2), (2, 1), (2, 2)] {
        let mut world = World::drafting(8, 4, drafts);
        world.decode.context.capacity.max_in_flight = max_in_flight;
        // The grammar's thread stops after each answer, until `release` is dropped.
        let ((release, released), (wake, woken)) = (mpsc::channel::<()>(), mpsc::channel());
        let released = Mutex::new(released);
        let hold = move || {
            wake.send(()).ok();
            released.lock().unwrap().recv().ok();
        };
        let masks = Masks::new(grammars.start(&grammar, &[], &[]).unwrap(), &[], hold).unwrap();
        woken.recv().unwrap();

        world.requests.push(request(vec![7], 20));
        world.decode.handle(Event::Constrained(0, world.requests[0].clone().into(), masks.into()));
        world.submit(request(vec![8], 30));
        world.settle();
        assert_eq!(world.requests[1].tokens, reference(vec![8], 30));
        assert_eq!(world.requests[0].tokens.len(), 2);

        drop(release);
        while world.replies(&Progress::Finished(Finish::Stop)).is_empty() {
            woken.recv_timeout(Duration::from_secs(240)).unwrap();
            world.settle();
        }
        let tokens = world.requests.swap_remove(0).tokens;
        assert!(grammars.start(&grammar, &[], &tokens[1..]).unwrap().is_finished());
        answers.push(tokens);
    }
    assert!(answers.iter().all(|tokens| *tokens == answers[0]), "{answers:?}");
}
