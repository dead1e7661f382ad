//! Drafts change how fast tokens come and never which. Right text proves nothing about them, so they are counted too.

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, Signal, Witness, merged, together, wait_until};

const COMPLETIONS: &str = "/v1/completions";
const ONE_DRAFT: &str = "--num-speculative-tokens 1";
/// A GPU does this unasked.
const OVERLAP: &str = "--overlap-steps on";

/// Drafted and accepted, by all workers together.
fn counts(mesh: &Mesh) -> [u64; 2] {
    let workers = mesh.workers();
    ["tokens_drafted", "drafts_accepted"].map(|name| workers.iter().map(|w| w.rest[name].as_u64().unwrap()).sum())
}

/// The same for the reference's cases, each run `times`.
fn expected_counts(model: &Model, times: u64) -> [u64; 2] {
    let cases = model.json("expected.json")["cases"].take();
    let count = |name| cases.as_array().unwrap().iter().map(move |case| case["mtp_counts"][name].as_u64().unwrap());
    ["drafted", "accepted"].map(|name| times * count(name).sum::<u64>())
}

#[test]
fn drafts_are_the_references_through_a_handoff_a_warm_prefix_and_the_store() {
    let (model, store) = (Model::small("deepseek_v3_mtp"), tempfile::tempdir().unwrap());
    let flags = format!("{ONE_DRAFT} --max-num-batched-tokens 100 --kv-store {}/pages", store.path().display());
    let flags = format!("{flags} --kv-store-prefetch wait-complete");
    let mesh = Mesh::up(&model, &flags);
    for round in 1..=2 {
        model.cases.iter().for_each(|case| case.assert_answered_by(&mesh));
        assert_eq!(counts(&mesh), expected_counts(&model, round));
    }
    assert_eq!(mesh.the("decode").tokens_generated, 2 * 24 * model.cases.len() as u64);
    mesh.run(&format!("drain {}", mesh.the("prefill").id)).success();

    let restarted = Mesh::up(&model, &flags);
    let replies = Vec::from_iter(model.cases.iter().map(|case| restarted.post(COMPLETIONS, &case.request(""))));
    assert_eq!(replies[6]["usage"]["prompt_tokens_details"]["cached_tokens"], 576);
    assert_eq!(counts(&restarted), expected_counts(&model, 1));
}

#[test]
fn glms_drafts_are_the_references_through_a_handoff_and_a_warm_prefix() {
    for name in ["glm4_moe_mtp", "glm_moe_dsa_mtp"] {
        let model = Model::small(name);
        let mesh = Mesh::up(&model, &format!("{ONE_DRAFT} {OVERLAP} --max-num-batched-tokens 100"));
        for round in 1..=2 {
            model.cases.iter().for_each(|case| case.assert_answered_by(&mesh));
            assert_eq!(counts(&mesh), expected_counts(&model, round), "{name}");
        }
    }
}

#[test]
fn drafts_are_the_references_through_a_drain() {
    const COPIES: u64 = 8;
    let (model, flags) = (Model::small("deepseek_v3_mtp"), format!("{ONE_DRAFT} --peer-timeout 200s"));
    let mesh = Mesh::router(&model, "--peer-timeout 200s");
    let [prefill, _leaving] = ["prefill", "decode"].map(|role| mesh.worker(role, &flags));
    let leaving = mesh.the("decode").id;
    // The answers are short, so the drain begins while their prompts are held back. One prompt needs no prefill.
    prefill.signal(Signal::STOP);
    let state_is = |state| mesh.status().iter().any(|worker| worker.id == leaving && worker.state == state);
    let copies = (0..COPIES).flat_map(|copy| model.cases.iter().map(move |case| (case, copy.to_string())));
    let _target = std::thread::scope(|scope| {
        scope.spawn(|| {
            together(copies, |(case, salt)| case.assert_answer([mesh.post(COMPLETIONS, &case.request(&salt))]))
        });
        let waiting = COPIES * (model.cases.len() as u64 - 1);
        wait_until("the prompts to wait", || mesh.status().iter().any(|worker| worker.running == waiting));
        let target = mesh.worker("decode", &flags);
        // A change of role is a drain after which the counters can still be read.
        scope.spawn(|| mesh.run(&format!("role {leaving} prefill")).success());
        wait_until("the drain to begin", || state_is("draining"));
        prefill.signal(Signal::CONT);
        target
    });
    assert!(mesh.metric("moves_total") > 0.0 && mesh.metric("failovers_total") == 0.0);
    assert_eq!(counts(&mesh), expected_counts(&model, COPIES));
    mesh.wait_until_clean();
}

#[test]
fn sparse_attention_with_drafts_is_exact_and_drafts_alike_after_a_handoff() {
    let model = Model::small("deepseek_v32");
    let [split, colocated] = ["", &format!("--prefill 0 {OVERLAP}")]
        .map(|flags| Mesh::up(&model, &format!("--num-speculative-tokens 3 {flags}")));
    // Its draft layer is random, and is right only by the noise that it shares with the model.
    let sampled =
        merged(&model.longest_case().request("sampled"), json!({"temperature": 2, "seed": 1, "max_tokens": 100}));
    for mesh in [&split, &colocated] {
        mesh.post(COMPLETIONS, &sampled);
    }
    assert!(
        counts(&split) == counts(&colocated) && counts(&split)[1] > 10,
        "{:?}",
        [counts(&split), counts(&colocated)]
    );
    model.compare(&split).assert_exact();
}

#[test]
fn preemption_with_sparse_attention_and_drafts_changes_no_answer() {
    let (model, flags) = (Model::small("deepseek_v32"), "--num-speculative-tokens 1 --host-cache-tokens 2048");
    let mesh = Mesh::up(&model, &format!("{flags} {OVERLAP} --kv-cache-tokens 448"));
    let answer = |seed: u32| {
        let fields = json!({"temperature": 1, "seed": seed, "max_tokens": 300, "logprobs": null});
        mesh.post(COMPLETIONS, &merged(&model.case(5).request(""), fields))["choices"][0]["token_ids"].take()
    };
    let alone = [1, 2].map(answer);
    wait_until("a preemption", || {
        assert_eq!(together([1, 2], answer), alone);
        mesh.the("decode").preemptions > 0
    });
}

#[test]
fn a_seeded_answer_is_the_same_with_any_number_of_drafts() {
    let model = Model::small("deepseek_v3_mtp");
    let base = merged(&model.case(63).request(""), json!({"seed": 5, "max_tokens": 80, "logprobs": 2}));
    let stop = &model.case(63).tokens[9];
    let requests = [
        json!({"temperature": 0.7, "top_k": 20, "n": 2}),
        json!({"frequency_penalty": 0.3, "repetition_penalty": 1.1}),
        json!({"stop_token_ids": [stop], "ignore_eos": false}),
        json!({"stop_token_ids": [stop], "ignore_eos": false, "min_tokens": 11}),
        json!({"stop": "Qz"}),
        json!({"regex": "(?:[^0-9]{1,7}[0-9]){6}", "temperature": 0.5}),
        json!({"echo": true, "max_tokens": 2}),
    ];
    let answers = |drafts: usize, flags: &str| {
        let mesh = Mesh::up(&model, &format!("--num-speculative-tokens {drafts} {flags}"));
        let answer = |fields: &Value| {
            let mut reply = mesh.post(COMPLETIONS, &merged(&base, fields.clone()));
            (reply["choices"].take(), reply["usage"]["completion_tokens"].take())
        };
        let answers = Vec::from_iter(requests.iter().map(answer));
        assert_eq!(counts(&mesh)[1] > 0, drafts > 0);
        answers
    };
    let plain = answers(0, "");
    for (drafts, flags) in [(1, OVERLAP), (2, ""), (3, OVERLAP)] {
        assert_eq!(answers(drafts, flags), plain, "with {drafts} drafts");
    }
}

#[test]
fn a_stream_goes_on_unchanged_where_there_are_no_drafts() {
    let mesh = Mesh::router(&Model::small("deepseek_v3_mtp"), "");
    let mut drafting = mesh.worker("decode", "--num-speculative-tokens 2");
    let mut witness = Witness::start(&mesh);
    drafting.signal(Signal::TERM);
    let plain = mesh.worker("decode", "");
    drafting.process.wait().success();
    witness.follow_to(&mesh, plain.pid());
    witness.assert_within(&mesh, 0.001);
}
