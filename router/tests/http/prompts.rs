//! Answers that tell of their prompt, choices that share one, and `/generate`.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn an_echo_has_the_prompts_text_and_logprobs_before_the_answers() {
    let (mesh, _) = Mesh::saying(ids("CD"));
    let request = json!({"prompt": "AB", "echo": true, "logprobs": 1, "max_tokens": 2});
    let choice = mesh.ok(COMPLETIONS, request.clone())["choices"][0].take();
    assert_eq!(choice["text"], "ABCD");
    let logprobs = json!({
        "tokens": ["A", "B", "C", "D"],
        "token_logprobs": [null, -3.0, -2.0, -2.0],
        "top_logprobs": [null, {"Y": -0.25, "B": -3.0}, {"Y": -0.25, "C": -2.0}, {"Y": -0.25, "D": -2.0}],
        "text_offset": [0, 1, 2, 3],
    });
    assert_eq!(choice["logprobs"], logprobs);

    let events: Vec<_> = mesh.stream(COMPLETIONS, request).collect();
    assert_eq!(text_of(&events), "ABCD");
    for (column, whole) in logprobs.as_object().unwrap() {
        let parts = events.iter().filter_map(|event| event["choices"][0]["logprobs"][column].as_array());
        assert_eq!(parts.flatten().cloned().collect::<Value>(), *whole);
    }
}

#[test]
fn a_harness_can_score_prompts_and_generate_nothing() {
    let (mesh, _) = Mesh::saying(ids("C"));
    let answer =
        mesh.ok(COMPLETIONS, json!({"prompt": [ids("AB"), ids("D")], "echo": true, "logprobs": 0, "max_tokens": 0}));
    let summary =
        |choice: &Value| json!([choice["text"], choice["logprobs"]["token_logprobs"], choice["finish_reason"]]);
    let choices: Value = answer["choices"].as_array().unwrap().iter().map(summary).collect();
    assert_eq!(choices, json!([["AB", [null, -3.0], "length"], ["D", [null], "length"]]));
    assert_eq!(answer["usage"]["completion_tokens"], 0);
}

#[test]
fn a_prompt_is_scored_once_for_all_its_choices() {
    let (mesh, worker) = Mesh::saying(ids("C"));
    let answer = mesh.ok(COMPLETIONS, json!({"prompt": "AB", "prompt_logprobs": 1, "n": 3}));
    let position = json!({
        ids("B")[0].to_string(): {"logprob": -3.0, "rank": null, "decoded_token": "B"},
        ids("Y")[0].to_string(): {"logprob": -0.25, "rank": 1, "decoded_token": "Y"},
    });
    for index in 0..3 {
        assert_eq!(answer["choices"][index]["prompt_logprobs"], json!([null, position]));
    }
    let asked: Vec<_> = worker.attempts().iter().map(|attempt| attempt.params.prompt_logprobs).collect();
    assert_eq!(asked, [Some(1), None, None]);
}

#[test]
fn the_other_choices_start_once_the_first_has_its_pages() {
    let (mesh, failed) = (Mesh::new(), AtomicBool::new(false));
    // The first attempt breaks off, so choices that did not wait would get in ahead of the second.
    let worker = mesh.decode(move |generate, _| match failed.swap(true, Ordering::SeqCst) {
        false => Script::End(Vec::new()),
        true => Script::End(replies(generate, &ids("AB")[generate.params.choice as usize % 2..])),
    });
    let answer = mesh.ok(COMPLETIONS, json!({"prompt": vec![7; 70], "n": 3}));
    let texts: Vec<_> = answer["choices"].as_array().unwrap().iter().map(|choice| &choice["text"]).collect();
    assert_eq!(texts, ["AB", "B", "AB"]);
    assert_eq!(worker.attempts().iter().map(|attempt| attempt.params.choice).collect::<Vec<_>>()[..2], [0, 0]);
}

#[test]
fn generate_answers_as_sglang_does() {
    let (mesh, worker) = Mesh::saying([ids("CDE"), vec![EOS]].concat());
    let mut answer = mesh.ok("/generate", json!({"text": "AB", "sampling_params": {"stop": "E", "sampling_seed": 5}}));
    answer["meta_info"].as_object_mut().unwrap().remove("id").unwrap();
    let finish = json!({"type": "stop", "matched": "E"});
    let meta = json!({
        "finish_reason": finish, "prompt_tokens": 2, "completion_tokens": 3, "cached_tokens": 0,
        "weight_version": worker.attempts()[0].model.weights.to_string(),
    });
    assert_eq!(answer, json!({"text": "CD", "output_ids": ids("CDE"), "meta_info": meta}));
    assert_eq!(worker.attempts()[0].params.seed, 5);

    let [a, b, c, y] = ids("ABCY")[..] else { unreachable!() };
    let request = json!({
        "input_ids": [[a, b], [b]], "sampling_params": {"max_new_tokens": 1},
        "return_logprob": true, "logprob_start_len": 0, "top_logprobs_num": 1,
    });
    let answers = mesh.ok("/generate", request);
    let meta = &answers[0]["meta_info"];
    assert_eq!(meta["finish_reason"], json!({"type": "length", "length": 1}));
    assert_eq!(meta["input_token_logprobs"], json!([[null, a, null], [-3.0, b, null]]));
    assert_eq!(meta["input_top_logprobs"], json!([null, [[-0.25, y, null]]]));
    assert_eq!(meta["output_token_logprobs"], json!([[-2.0, c, null]]));
    assert_eq!(answers[1]["meta_info"]["prompt_tokens"], 1);

    let events: Vec<_> = mesh.stream("/generate", json!({"text": "AB"})).collect();
    let [earlier @ .., last, done] = &events[..] else { panic!("{events:?}") };
    assert!(earlier.iter().all(|event| "CDE".starts_with(event["text"].as_str().unwrap())));
    assert_eq!(
        json!([last["text"], last["meta_info"]["finish_reason"]["matched"], done]),
        json!(["CDE", EOS, "[DONE]"])
    );
}
