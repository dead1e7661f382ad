//! Structured output over real workers, whatever becomes of them.

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, Signal, Witness, merged};

const COMPLETIONS: &str = "/v1/completions";

#[test]
fn an_answer_fits_its_schema_split_or_colocated_and_however_it_is_cut() {
    let model = Model::small("deepseek_v3");
    let [split, colocated] = ["", "--prefill 0"].map(|flags| Mesh::up(&model, flags));
    let properties = json!({"a": {"type": "integer", "minimum": 3, "maximum": 99}, "b": {"enum": ["é", null]}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": false});
    for ignore_eos in [false, true] {
        let answer = |mesh: &Mesh, max_tokens: usize| {
            let fields = json!({"guided_json": schema, "max_tokens": max_tokens, "ignore_eos": ignore_eos});
            mesh.post(COMPLETIONS, &merged(&model.case(65).request(""), fields))["choices"][0].take()
        };
        let whole = answer(&split, 500);
        let object: Value = serde_json::from_str(whole["text"].as_str().unwrap()).unwrap();
        assert!((3..=99).contains(&object["a"].as_u64().unwrap()) && (object["b"] == "é" || object["b"].is_null()));
        assert_eq!(whole["finish_reason"], "stop");
        assert_eq!(answer(&colocated, 500)["token_ids"], whole["token_ids"]);
        for length in [1, 2] {
            let cut = answer(&split, length);
            assert_eq!(cut["token_ids"], json!(whole["token_ids"].as_array().unwrap()[..length]));
            assert_eq!(cut["finish_reason"], "length");
        }
    }
    split.wait_until_clean();
}

#[test]
fn a_grammar_keeps_its_place_across_a_drain_and_a_kill() {
    let flags = "--peer-timeout 10s";
    let mesh = Mesh::router(&Model::small("llama"), flags);
    let mut first = mesh.worker("decode", flags);
    let mut witness = Witness::start_with(&mesh, json!({"regex": "(?:[x-z]{50}[0-9]{51})*"}));

    first.signal(Signal::TERM);
    let second = mesh.worker("decode", flags);
    first.process.wait().success();
    witness.follow_to(&mesh, second.pid());

    second.signal(Signal::KILL);
    let third = mesh.worker("decode", flags);
    witness.follow_to(&mesh, third.pid());

    let tokens: Value = witness.seen.iter().map(|(token, _)| token.clone()).collect();
    let text = mesh.post("/detokenize", &json!({"tokens": tokens}))["prompt"].take();
    let mut letters = text.as_str().unwrap().chars().enumerate();
    assert!(letters.all(|(at, letter)| if at % 101 < 50 { "xyz".contains(letter) } else { letter.is_ascii_digit() }));
    witness.assert_undisturbed(&mesh);
}
