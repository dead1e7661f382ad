//! What is cached of an image, and what becomes of its stream when workers go.

use serde_json::{Value, json};

use super::{CHAT, asking_about, chats, compare, encoded_by, image, request, with_tower};
use crate::harness::{Events, Mesh, Model, Signal, merged, wait_until};

fn cached_tokens(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn another_image_never_hits_and_a_second_turn_neither_encodes_nor_computes_the_first() {
    let model = with_tower("qwen3_5");
    let mesh = Mesh::up(&model, "");
    let encoded = || ["prefill", "decode"].map(|role| encoded_by(&mesh, role));
    let first = asking_about(image("scene.png"));
    let reply = mesh.post(CHAT, &first);
    assert_eq!(encoded(), [1, 0]);

    // The same picture upside down has the very same tokens.
    let other = mesh.post(CHAT, &asking_about(image("flipped.png")));
    assert_eq!((&other["prompt_token_ids"], cached_tokens(&other)), (&reply["prompt_token_ids"], 0));
    assert_ne!(other["choices"][0]["logprobs"], reply["choices"][0]["logprobs"]);

    let computed = || mesh.workers().iter().map(|worker| worker.tokens_prefilled).sum::<u64>();
    let (before, first_len) = (computed(), reply["usage"]["prompt_tokens"].as_u64().unwrap());
    let turns =
        json!([first["messages"][0], {"role": "assistant", "content": "Shapes."}, {"role": "user", "content": "Why?"}]);
    let second = mesh.post(CHAT, &request(turns));
    assert_eq!((encoded(), cached_tokens(&second)), ([2, 0], (first_len - 1) / 64 * 64));
    assert!(computed() - before < second["usage"]["prompt_tokens"].as_u64().unwrap() - cached_tokens(&second));
}

#[test]
fn an_images_pages_come_back_from_the_store_with_nothing_encoded() {
    let (model, store) = (with_tower("qwen3_5"), tempfile::TempDir::new().unwrap());
    let flags = format!(
        "--prefill 0 --kv-store {} --kv-store-prefetch wait-complete --kv-store-prefetch-min-tokens 1",
        store.path().display()
    );
    let about = |name| request(json!([{"role": "user", "content": [image(name), "q ".repeat(60)]}]));
    let mut mesh = Mesh::up(&model, &flags);
    let first = mesh.post(CHAT, &about("scene.png"));
    mesh.process.signal(Signal::TERM);
    mesh.process.wait().success();

    let mesh = Mesh::up(&model, &flags);
    let again = mesh.post(CHAT, &about("scene.png"));
    assert_eq!((&again["choices"][0]["logprobs"], encoded_by(&mesh, "decode")), (&first["choices"][0]["logprobs"], 0));
    assert!(cached_tokens(&again) > 0);
    assert_eq!(cached_tokens(&mesh.post(CHAT, &about("flipped.png"))), 0);
}

fn read_to(events: &mut Events, seen: &mut Vec<Value>, tokens: usize) {
    while seen.len() < tokens {
        let event = events.next().expect("the stream ended");
        assert!(event.get("error").is_none(), "{event}");
        seen.extend(event["choices"][0]["token_ids"].as_array().into_iter().flatten().cloned());
    }
}

#[test]
fn a_stream_with_images_outlives_a_drain_and_a_kill_of_each_role() {
    let model = with_tower("qwen3_5");
    let mesh = Mesh::router(&model, "--peer-timeout 5s");
    let start = |role| mesh.worker(role, "--peer-timeout 5s");
    let ([encode, prefill], mut decoders) = (["encode", "prefill"].map(start), Vec::from(["decode"; 3].map(start)));
    let (case, asked) = chats("qwen3_5").remove(2);
    let asked = merged(&asked, json!({"max_tokens": 7500, "temperature": 1, "seed": 5, "top_logprobs": 0}));
    let (mut events, mut seen) = (mesh.stream(CHAT, &asked), Vec::new());
    read_to(&mut events, &mut seen, 1);
    let mut follow_to = |pid| {
        let positions = mesh.positions_of_stream_at(pid);
        read_to(
            &mut events,
            &mut seen,
            positions.map_or(7500, |positions| 7500.min(positions + 10 - case.prompt.len())),
        );
    };

    let mut leaving = mesh.take_busy(&mut decoders);
    leaving.signal(Signal::TERM);
    let victim = mesh.take_busy(&mut decoders);
    follow_to(victim.pid());
    assert_eq!(mesh.metric("moves_total"), 1.0);

    [&encode, &prefill, &victim].into_iter().for_each(|worker| worker.signal(Signal::KILL));
    let heir = &decoders[0];
    follow_to(heir.pid());
    assert_eq!(heir.probes.metric("images_encoded_total{role=\"decode\"}"), 3.0);

    leaving.process.wait().success();
    drop(events);
    let mut undisturbed = Vec::new();
    read_to(&mut mesh.stream(CHAT, &merged(&asked, json!({"cache_salt": "apart"}))), &mut undisturbed, seen.len());
    assert_eq!(seen, undisturbed[..seen.len()]);
}

#[test]
fn text_goes_on_while_an_image_waits_and_the_image_outlives_its_encode_worker() {
    let model = with_tower("qwen3_5");
    let mesh = Mesh::router(&model, "");
    let [encode, _prefill, _decode] = ["encode", "prefill", "decode"].map(|role| mesh.worker(role, ""));
    let (case, asked) = chats("qwen3_5").remove(0);
    mesh.post(CHAT, &asking_about(image("grey.png")));
    let running = |role| mesh.status().iter().any(|worker| worker.role == role && worker.running > 0);
    encode.signal(Signal::STOP);
    std::thread::scope(|scope| {
        let reply = scope.spawn(|| mesh.post(CHAT, &asked));
        wait_until("the fill to wait for its image", || running("prefill"));
        model.longest_case().assert_answered_by(&mesh);
        assert!(!reply.is_finished());
        // It says goodbye to its peers, which a kill would leave to their long timeouts.
        encode.signal(Signal::INT);
        encode.signal(Signal::CONT);
        crate::harness::Errors(vec![case.chat_errors(&reply.join().unwrap())]).assert_exact();
    });
}

#[test]
fn encode_workers_scale_and_sleep_like_the_others() {
    let model = with_tower("qwen3_5");
    let mesh = Mesh::up(&model, "");
    assert!(mesh.run("scale encode 2").success().contains("encode workers: 2"));
    mesh.run("sleep").success();
    mesh.run("wake").success();
    compare("qwen3_5", &mesh).assert_exact();
    assert_eq!(["encode", "prefill", "decode"].map(|role| encoded_by(&mesh, role)), [12, 0, 0]);
    let encoder = mesh.workers().into_iter().find(|worker| worker.role == "encode").unwrap();
    assert!(mesh.run(&format!("role {} decode", encoder.id)).only_error().contains("only a vision tower"));
    assert!(mesh.run("scale encode 0").success().contains("encode workers: 0"));

    let text_only = format!("up --encode 1 --model {}", Model::small("llama").folder.display());
    assert!(mesh.home.run(&text_only).only_error().contains("needs a vision tower"));
}
