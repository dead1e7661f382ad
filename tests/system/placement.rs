//! Requests go where their prefixes are cached, and `baton bench routing` shows what that is worth.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Client, Home, Mesh, Model, Process, Signal, Worker, free_address, wait_until};

const PAGE: usize = 64;
const ANSWER: usize = 70;

/// The tokens of a conversation, and the decode worker that gave the last answer.
struct Chat {
    theme: usize,
    tokens: Vec<usize>,
    decoder: Value,
}

impl Chat {
    fn begin(router: &Client, theme: usize) -> Self {
        let mut chat = Self { theme, tokens: Vec::new(), decoder: Value::Null };
        assert!(chat.say(router, 400) >= 399, "a new chat has nothing cached");
        chat
    }

    /// Adds a message of this length and its answer. Returns the positions that all workers computed for the prompt.
    fn say(&mut self, router: &Client, length: usize) -> usize {
        let computed = || router.workers().iter().map(|worker| worker.tokens_prefilled as usize).sum::<usize>();
        wait_until("the index to be up to date", || {
            let cached: u64 = router.workers().iter().map(|worker| worker.pages_cached).sum();
            router.metric("cache_index_workers") == 4.0
                && router.metric(r#"cache_index_pages{tier="device"}"#) == cached as f64
        });
        let before = computed();
        self.tokens.extend((0..length).map(|position| 10 + (self.theme + 7 * position) % 200));
        let request = json!({
            "prompt": self.tokens, "max_tokens": ANSWER, "ignore_eos": true, "temperature": 0,
            "return_token_ids": true, "return_timing": true,
        });
        let mut choice = router.post("/v1/completions", &request)["choices"][0].take();
        self.tokens.extend(serde_json::from_value::<Vec<usize>>(choice["token_ids"].take()).unwrap());
        self.decoder = choice["timing"]["decode_workers"][0].take();
        router.wait_until_clean();
        computed() - before
    }

    /// A short message is computed by the decode worker, which has the last answer too. A long one goes to the prefill
    /// worker, which may find it quicker to compute that answer than to fetch it.
    #[track_caller]
    fn assert_carries_on(&mut self, router: &Client, length: usize) {
        let (decoder, predicted) = (self.decoder.clone(), router.metric("prefix_cache_predicted_hits_total"));
        let cached = (self.tokens.len() - 1) / PAGE * PAGE;
        let computed = self.say(router, length);
        assert!(computed <= length + PAGE + if length > PAGE { ANSWER } else { 0 }, "{computed} for {length} new");
        assert!(decoder.is_string() && self.decoder == decoder, "it went from {decoder} to {}", self.decoder);
        assert_eq!(router.metric("prefix_cache_predicted_hits_total") - predicted, cached as f64);
    }
}

/// Two workers of each role, and a chat on each decode worker.
fn two_chats(mesh: &Mesh) -> ([Worker; 4], [Chat; 2]) {
    let workers = ["prefill", "prefill", "decode", "decode"].map(|role| mesh.worker(role, ""));
    let chats = [0, 1].map(|theme| Chat::begin(mesh, theme));
    assert_ne!(chats[0].decoder, chats[1].decoder);
    (workers, chats)
}

#[test]
fn a_chats_second_turn_computes_little_more_than_the_new_message() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let (_workers, [mut first, mut second]) = two_chats(&mesh);
    second.assert_carries_on(&mesh, 150);
    first.assert_carries_on(&mesh, 20);
}

#[test]
fn a_restarted_router_finds_the_caches_again() {
    let (model, flags) = (Model::small("llama"), format!("--mesh-bind {}", free_address()));
    let mut mesh = Mesh::router(&model, &flags);
    let (_workers, mut chats) = two_chats(&mesh);
    mesh.process.signal(Signal::TERM);
    mesh.process.wait();

    let process = Process::spawn(mesh.home.baton(&format!("router {flags}")).arg("--model").arg(&model.folder));
    let router = Client::new(&process.printed("http address: "));
    chats.iter_mut().rev().for_each(|chat| chat.assert_carries_on(&router, 20));
}

/// Four rounds of 21 chats behind one system prompt. Each turn adds a block of 512 tokens.
fn chat_trace() -> String {
    let request = |index: usize| {
        let (chat, turns) = (index % 21, index / 21 + 1);
        let hash_ids: Vec<usize> = [0].into_iter().chain((0..turns).map(|turn| 1 + 4 * chat + turn)).collect();
        let input_length = 512 * hash_ids.len() + 1;
        json!({"timestamp": 10 * index, "input_length": input_length, "output_length": 1, "hash_ids": hash_ids})
    };
    (0..4 * 21).map(|index| format!("{}\n", request(index))).collect()
}

#[test]
fn the_routing_benchmark_comes_close_to_one_pooled_cache_with_even_work() {
    let home = Home::new();
    fs::write(home.path().join("trace.jsonl"), chat_trace()).unwrap();
    let command = "bench routing --trace trace.jsonl --workers 4 --cache-tokens 16384 --json";
    // Workers fetch nothing over so slow a link, which leaves placement on its own.
    let [report, with_peers]: [Value; 2] = [" --peer-rate 1", ""]
        .map(|flags| serde_json::from_str(&home.run(&format!("{command}{flags}")).success()).unwrap());
    let figure = |pointer: &str| report.pointer(pointer).and_then(Value::as_f64).unwrap();

    // One cache computes each block once, and each prompt's last token.
    let computed = ((1 + 84) * 512 + 84) as f64;
    assert!((figure("/pooled/hit_rate") - (1.0 - computed / figure("/prompt_tokens"))).abs() < 1e-9, "{report}");
    assert!(figure("/hit_rate") > figure("/pooled/hit_rate") - 0.04, "{report}");
    assert!(figure("/round_robin/hit_rate") < 0.3, "{report}");
    assert!((1.0..=1.15).contains(&figure("/busiest_over_mean")), "{report}");
    assert!(figure("/placement_time/median_us") > 0.0, "{report}");

    // Peers add hits, and give the busiest worker no more to compute.
    let [alone, helped] = [&report, &with_peers].map(|report| {
        let [hit_rate, busiest] = ["hit_rate", "busiest_over_mean"].map(|name| report[name].as_f64().unwrap());
        (hit_rate, busiest * (1.0 - hit_rate))
    });
    assert!(helped.0 > alone.0 && helped.1 <= alone.1 + 1e-9, "{with_peers}");
}

#[test]
fn the_routing_benchmark_finds_in_host_tiers_what_small_pools_have_lost() {
    let home = Home::new();
    fs::write(home.path().join("trace.jsonl"), chat_trace()).unwrap();
    let report = |flags: &str| -> Value {
        let command = format!("bench routing --trace trace.jsonl --cache-tokens 8192 --json {flags}");
        serde_json::from_str(&home.run(&command).success()).unwrap()
    };
    let (without, with) = (report(""), report("--host-cache-tokens 32768"));
    let figure = |report: &Value, pointer: &str| report.pointer(pointer).and_then(Value::as_f64).unwrap();
    let most = 1.0 - ((1 + 84) * 512 + 84) as f64 / figure(&with, "/prompt_tokens");
    assert!(figure(&without, "/hit_rate") < most - 0.2 && figure(&without, "/host_hit_rate") == 0.0, "{without}");
    assert!((most - 0.02..=most + 1e-9).contains(&figure(&with, "/hit_rate")), "{with}");
    assert!(figure(&with, "/host_hit_rate") > 0.15, "{with}");
}

#[test]
fn the_routing_benchmark_reports_prompts_that_fit_nowhere_and_lines_that_it_cannot_read() {
    let (home, command) = (Home::new(), "bench routing --trace trace.jsonl --workers 1 --cache-tokens 1100");
    fs::write(home.path().join("trace.jsonl"), chat_trace()).unwrap();
    let table = home.run(command).success();
    assert!(table.contains("counted as misses: 63"), "{table}");
    fs::write(home.path().join("trace.jsonl"), chat_trace() + "{}").unwrap();
    let error = home.run(command).only_error();
    assert!(error.contains("trace.jsonl") && error.contains("line 85"), "{error}");
}
