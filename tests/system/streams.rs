//! How many streams one router holds, and in how much memory. The router and `bench serve` are the real binary, and
//! the workers are simulated in this process.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use baton_checkpoint::Spec;
use baton_mesh::directory::{Location, register};
use baton_mesh::{Endpoint, EndpointConfig, LinkError, Secret, Stream};
use baton_models::Pretrained;
use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId};
use baton_protocol::{Finish, Generate, Limits, Load, Member, Output, Progress, Request, Role, Status};
use tokio::sync::Barrier;
use tokio::time::interval;

use crate::harness::{Client, Home, Model, PATIENCE, Process, binary};

const WORKERS: usize = 40;
const LIMITS: Limits = Limits { max_model_len: 8192, max_num_seqs: 256, pages: 1 << 15, state_slots: 0 };
/// 10,000 streams at this pace make over 15,000 tokens a second.
const TOKEN_EVERY: Duration = Duration::from_millis(640);
/// Far below the number of streams, as the usual soft limit is.
const OPEN_FILES: usize = 128;

#[test]
fn the_soft_limit_on_open_files_does_not_limit_streams() {
    let model = Model::small("llama");
    hold(model.folder.to_str().unwrap(), 3 * OPEN_FILES, "--random-input-len 8 --random-output-len 2");
}

#[test]
#[ignore = "a measurement, for a release build; see docs/benchmarks.md"]
fn the_router_holds_10_000_streams_within_500_mb() {
    let flags = "--request-rate 500 --random-input-len 1024 --random-output-len 48 --vocab-size 49152 --timeout 60s";
    let peak_mb = hold("HuggingFaceTB/SmolLM2-135M-Instruct", 10_000, flags);
    assert!(peak_mb <= 500.0, "the router took {peak_mb:.0} MB");
}

/// Runs streams of which none ends until all have begun, and returns the router's peak memory in MB.
fn hold(model: &str, streams: usize, workload: &str) -> f64 {
    let home = Home::new();
    let limited = |words: &str| {
        let mut command = home.command("sh");
        command.args(["-c", &format!(r#"ulimit -S -n {OPEN_FILES} && exec "$0" "$@""#)]);
        command.arg(binary()).args(words.split_whitespace());
        command
    };
    let router = Process::spawn(limited("router --port 0 --peer-timeout 120s --model").arg(model));
    let client = Client::new(&router.printed("http address: "));
    let directory = Location::Router(router.printed("mesh address: ").parse().unwrap());

    let checkpoint = Pretrained::open(&Spec { model: model.into(), revision: None, max_model_len: None }).unwrap();
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: checkpoint.tokenizer_digest(), config: checkpoint.config_digest() };
    let fingerprint = Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false };
    let (runtime, all_begun) = (tokio::runtime::Runtime::new().unwrap(), Arc::new(Barrier::new(streams)));
    for number in 0..WORKERS {
        let secret = Secret::read(&home.path().join("config/baton/secret")).unwrap();
        let config =
            EndpointConfig { bind: ([127, 0, 0, 1], 0).into(), advertise: None, secret, peer_timeout: PATIENCE };
        let (directory, all_begun) = (directory.clone(), all_begun.clone());
        runtime.spawn(async move {
            let (endpoint, id) = (Endpoint::bind(config).unwrap(), format!("decode-{number}"));
            let member = Member {
                id,
                followers: Vec::new(),
                role: Role::Decode,
                peer: endpoint.peer(),
                fingerprint,
                limits: LIMITS,
                provenance: Default::default(),
            };
            let _listed = register(&directory, &endpoint, member).await.unwrap();
            while let Some((request, stream)) = endpoint.accept().await {
                tokio::spawn(answer(request, stream, all_begun.clone()));
            }
        });
    }
    router.wait_for("the workers", || (client.workers().len() == WORKERS && client.passes("/ready")).then_some(()));

    let idle_mb = peak_mb(&router);
    let mut bench = limited(&format!("bench serve --url {} --num-prompts {streams} {workload}", client.url));
    println!("{}", Process::spawn(&mut bench).wait().success());
    let peak_mb = peak_mb(&router);
    let each_kb = 1e3 * (peak_mb - idle_mb) / streams as f64;
    println!(
        "the router's peak memory: {peak_mb:.0} MB, of which {idle_mb:.0} MB when idle and {each_kb:.1} kB a stream"
    );
    peak_mb
}

async fn answer(request: Request, Stream { mut sender, .. }: Stream, all_begun: Arc<Barrier>) -> Result<(), LinkError> {
    match request {
        Request::Status => sender.send(&Status::default()).await?,
        Request::WatchLoad => {
            sender.send(&Load::default()).await?;
            sender.closed().await;
        }
        Request::Generate(Generate { tokens, params, .. }) => {
            sender.send(&Progress::Started { cached_tokens: 0, pulled: false }).await?;
            let mut pace = interval(TOKEN_EVERY);
            for (index, &token) in tokens.iter().cycle().take(params.max_tokens).enumerate() {
                if index + 1 == params.max_tokens {
                    all_begun.wait().await;
                }
                pace.tick().await;
                let output = Output { position: tokens.len() + index, token, logprob: -1.0, top: Vec::new() };
                sender.send(&Progress::Token(output)).await?;
            }
            sender.send(&Progress::Finished(Finish::Length)).await?;
        }
        _ => sender.closed().await,
    }
    sender.finish();
    Ok(())
}

/// The most that the process has ever had resident.
fn peak_mb(process: &Process) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok());
    kib.map(|kib: f64| kib * 1024.0 / 1e6).unwrap()
}
