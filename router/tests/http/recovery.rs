//! A sequence outlives its workers, and never outlives its client.

use baton_pages::Digest;
use baton_protocol::{Generate, Member, Progress, Refusal, Role};
use baton_router::WithoutPrefill;
use serde_json::json;

use crate::harness::*;

/// The start of a sound worker's replies: `Started` and then `tokens` tokens.
fn first(tokens: usize, generate: &Generate, answer: &str) -> Vec<Progress> {
    replies(generate, &ids(answer)).into_iter().take(1 + tokens).collect()
}

#[test]
fn a_sequence_goes_on_after_every_kind_of_setback() {
    let setbacks = [
        Some(Refusal::Busy),
        Some(Refusal::Preempted),
        Some(Refusal::Unread),
        Some(Refusal::FillFailed("cut".into())),
        Some(Refusal::Mismatch("other".into())),
        None,
    ];
    let mesh = Mesh::new();
    let worker = mesh.decode(move |generate, attempt| {
        let mut replies = first(1, generate, "ABCDEFGHIJKL");
        replies.extend(setbacks[attempt % setbacks.len()].clone().map(Progress::Refused));
        Script::End(replies)
    });
    let events: Vec<_> = mesh.stream(COMPLETIONS, json!({"prompt": "x", "max_tokens": 12})).collect();
    assert_eq!((text_of(&events).as_str(), &events[12]), ("ABCDEFGHIJKL", &json!("[DONE]")));

    // The last token ends the sequence, although no worker ever said `Finished`.
    let sent = worker.attempts();
    assert_eq!(sent.len(), 12);
    assert_eq!(sent[11], Generate { tokens: ids("xABCDEFGHIJK"), ..sent[0].clone() });
}

#[test]
fn a_stop_token_ends_the_sequence_even_if_its_worker_then_fails() {
    let mesh = Mesh::new();
    let worker = mesh.decode(|generate, _| Script::End(replies(generate, &[38, EOS, 39])[..3].to_vec()));
    let choice = &mesh.ok(COMPLETIONS, json!({"prompt": "x"}))["choices"][0];
    assert_eq!(json!([choice["text"], choice["finish_reason"], worker.attempts().len()]), json!(["A", "stop", 1]));
}

#[test]
fn a_repeated_position_is_skipped_and_a_gap_is_asked_for_again() {
    let mesh = Mesh::new();
    mesh.decode(|generate, attempt| {
        let sound = replies(generate, &ids("ABCD"));
        Script::End(if attempt == 0 { [0, 1, 1, 2, 4, 5].map(|index| sound[index].clone()).into() } else { sound })
    });
    assert_eq!(mesh.ok(COMPLETIONS, json!({"prompt": "x", "max_tokens": 4}))["choices"][0]["text"], "ABCD");
}

#[test]
fn a_stream_waits_for_the_worker_that_replaces_a_dead_one() {
    let mesh = Mesh::new();
    let doomed = mesh.decode(|generate, _| Script::Hold(first(2, generate, "ABCD")));
    let mut stream = mesh.stream(COMPLETIONS, json!({"prompt": "x", "max_tokens": 4}));
    let mut events: Vec<_> = stream.by_ref().take(2).collect();
    mesh.kill(&doomed);
    eventually("the router misses the worker", || mesh.get("/ready").0 == 503);

    let other_weights = |member: &mut Member| member.fingerprint.model.weights = Digest::of(["new"]);
    let stranger = mesh.worker(Role::Decode, other_weights, says(ids("WXYZ")));
    mesh.decode(says(ids("ABCD")));
    events.extend(stream);
    assert_eq!((text_of(&events).as_str(), stranger.attempts().len()), ("ABCD", 0));
}

#[test]
fn failures_without_progress_end_in_an_error_and_refusals_for_room_do_not() {
    let mesh = Mesh::new();
    let worker = mesh.decode(|generate, attempt| match attempt {
        0..9 => {
            let refusal = [Refusal::Busy, Refusal::Preempted, Refusal::Unread][attempt % 3].clone();
            Script::End(vec![Progress::Refused(refusal)])
        }
        9 => Script::End(first(1, generate, "AB")),
        _ => Script::End(Vec::new()),
    });
    let events: Vec<_> = mesh.stream(COMPLETIONS, json!({"prompt": "x"})).collect();
    assert_eq!(json!([text_of(&events), events.len(), events[1]["error"]["code"]]), json!(["A", 2, "worker_failed"]));
    assert_eq!(worker.attempts().len(), 9 + 4);
    assert_eq!(mesh.post(COMPLETIONS, json!({"prompt": "x", "stream": true})).0, 502);
}

#[test]
fn what_a_worker_calls_invalid_is_not_tried_again() {
    let mesh = Mesh::new();
    let worker = mesh.decode(|_, _| Script::End(vec![Progress::Refused(Refusal::Invalid("no such thing".into()))]));
    let (status, answer) = mesh.post(COMPLETIONS, json!({"prompt": "x"}));
    assert_eq!(json!([status, answer["error"]["message"], worker.attempts().len()]), json!([400, "no such thing", 1]));
}

#[test]
fn a_required_fill_that_fails_is_tried_from_another_source() {
    let mesh = Mesh::with(&llama(), |config| {
        (config.without_prefill, config.expected_prefill, config.expected_decode) = (WithoutPrefill::Wait, 2, 1);
    });
    let worker = mesh.decode(|generate, attempt| match attempt {
        0 => Script::End(vec![Progress::Refused(Refusal::FillFailed("cut".into()))]),
        _ => Script::End(replies(generate, &[EOS])),
    });
    assert_eq!(mesh.get("/ready").0, 503);
    let sources = [mesh.prefill(), mesh.prefill()];
    eventually("both sources are in use", || mesh.get("/ready").0 == 200);
    mesh.ok(COMPLETIONS, json!({"prompt": "x"}));
    let sent = worker.attempts();
    for source in sources {
        assert!(sent.iter().any(|generate| generate.source_required && generate.source == Some(source.member.peer)));
    }
}

#[test]
fn a_stop_string_or_a_hang_up_cancels_the_work() {
    let mesh = Mesh::new();
    let worker = mesh.worker(
        Role::Decode,
        |member| member.limits.max_num_seqs = 1,
        |generate, _| Script::Hold(first(2, generate, "ABC")),
    );
    mesh.ok(COMPLETIONS, json!({"prompt": "x", "stop": "B"}));
    eventually("the stop string cancels", || worker.cancelled() == 1);

    drop(mesh.stream(COMPLETIONS, json!({"prompt": "x"})));
    eventually("hanging up on a stream cancels", || worker.cancelled() == 2);

    let client = mesh.begin(&json!({"prompt": "x"}).to_string());
    eventually("the request arrives", || worker.attempts().len() == 3);
    drop(client);
    eventually("hanging up on a whole response cancels", || worker.cancelled() == 3);
}

#[test]
fn a_client_that_stops_reading_gives_up_its_slot_and_loses_nothing() {
    // With the model's name in every chunk, the answer is far more than the sockets hold.
    let mesh = Mesh::with(&llama(), |config| config.served_model_name = "m".repeat(10_000));
    let answer: String = ('A'..='Z').cycle().take(3000).collect();
    let limits = |member: &mut Member| (member.limits.max_num_seqs, member.limits.max_model_len) = (1, 4000);
    let worker = mesh.worker(Role::Decode, limits, says(ids(&answer)));

    let unread = mesh.stream(COMPLETIONS, json!({"prompt": "x", "max_tokens": 3000}));
    assert_eq!(mesh.ok(COMPLETIONS, json!({"prompt": "y", "max_tokens": 2}))["choices"][0]["text"], "AB");
    assert_eq!(text_of(&unread.collect::<Vec<_>>()), answer);
    assert!(worker.attempts().last().unwrap().tokens.len() > 1, "the sequence was never set aside");
}
