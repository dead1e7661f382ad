//! A new user's first minutes, with the default model from the hub. It is kept in the user's own Hugging Face cache.

use std::path::Path;

use serde_json::Value;

use crate::harness::{Home, Mesh, Process, wait_until};

/// Runs a `curl` line in a shell, and returns the answer that it streamed.
fn answer_to(line: &str, home: &Home) -> String {
    let output = Process::spawn(home.command("sh").args(["-c", line]).env("no_proxy", "127.0.0.1")).wait().success();
    let data: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
    let [events @ .., "[DONE]"] = &data[..] else { panic!("{output}") };
    let events = events.iter().map(|event| serde_json::from_str::<Value>(event).unwrap());
    events.filter_map(|event| event["choices"][0]["delta"]["content"].as_str().map(String::from)).collect()
}

#[test]
fn up_prints_a_curl_line_that_answers_and_chat_and_status_work() {
    let home = Home::new();
    // The line sets no limit on its answer, so the mesh does.
    let mesh = Mesh::up_by(&mut home.baton("up --kv-cache-dtype auto --max-model-len 128"), home);
    assert_eq!(mesh.process.children().len(), 3);

    let line = format!("curl {}", mesh.process.printed("curl "));
    answer_to(&line, &mesh.home);
    // As printed it samples at random, so only a greedy twin can be held to the facts.
    let answer = answer_to(&line.replacen("-d '{", r#"-d '{"temperature": 0, "#, 1), &mesh.home);
    assert!(answer.contains("Paris"), "{answer}");

    let answer = mesh.run("chat --temperature 0 --max-tokens 24 What is the capital of Italy?").success();
    assert!(answer.contains("Rome"), "{answer}");

    // 30 layers, each with a key and a value for three heads of 64 bf16 values.
    assert_eq!(mesh.the("decode").bytes_per_token, 30 * 2 * 3 * 64 * 2);
    wait_until("the table to show the KV bytes", || mesh.run("status").success().contains("MiB by "));
}

#[test]
fn download_prints_a_folder_that_is_then_found_offline() {
    let home = Home::new();
    let printed = home.run("download").success();
    let folder = Path::new(printed.trim_end());
    assert!(printed.contains("SmolLM2-135M-Instruct"), "{printed}");
    assert!(folder.join("model.safetensors").metadata().unwrap().len() > 2 * 134_000_000);
    assert!(folder.join("config.json").is_file() && folder.join("tokenizer.json").is_file());
    assert_eq!(Process::spawn(home.baton("download").env("HF_HUB_OFFLINE", "1")).wait().success(), printed);
}
