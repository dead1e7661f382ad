//! Ranks that meet in NCCL. On a host with one card they share it, and `baton up` has NCCL take them for separate hosts.

use std::thread;
use std::time::{Duration, Instant};

use super::*;
use crate::harness::{is_alive, together, wait_until};

const SMALL_POOL: &str = "--kv-cache-tokens 16384 --kv-cache-dtype bf16";

/// Ranks on one card take turns at every collective, which is slow. So the prompts go only once, all together.
fn errors(model: &Model, mesh: &Mesh) -> Errors {
    Errors(together(&model.cases, |case| case.errors(mesh, "")))
}

macro_rules! ranks_stay_close {
    ($claim:ident, $flags:literal: $($name:ident),+) => {
        mod $claim {
            use super::*;
            $(
                #[test]
                fn $name() {
                    let model = small(stringify!($name));
                    on_the_card(&model, &format!("{SMALL_POOL} {}", $flags), |mesh| errors(&model, mesh).assert_close());
                }
            )+
        }
    };
}

ranks_stay_close!(experts, "--expert-parallel-size 2": deepseek_v3, granitemoe, deepseek_v4_all_rows);
ranks_stay_close!(experts_with_drafts, "--prefill 0 --expert-parallel-size 2 --num-speculative-tokens 1":
    deepseek_v3_mtp);
ranks_stay_close!(tensor, "--prefill 0 --tensor-parallel-size 2": qwen3_5_moe, gpt_oss, deepseek_v4_all_rows);
ranks_stay_close!(stages_with_drafts, "--prefill 0 --pipeline-parallel-size 2 --num-speculative-tokens 1":
    deepseek_v3_mtp);
ranks_stay_close!(one_rank_fills_tensor_ranks, "--decode-tensor-parallel-size 2": deepseek_v32_aligned);
ranks_stay_close!(tensor_ranks_fill_stages, "--prefill-tensor-parallel-size 2 --decode-pipeline-parallel-size 2":
    llama, mistral_window, qwen3_5);
ranks_stay_close!(stages_fill_tensor_ranks_with_whole_experts,
    "--max-num-batched-tokens 200 --prefill-pipeline-parallel-size 2 --num-speculative-tokens 1 \
     --decode-tensor-parallel-size 2 --decode-expert-parallel-size 2": deepseek_v3_mtp);
ranks_stay_close!(replicas_of_tensor_ranks, "--prefill 0 --tensor-parallel-size 2 --expert-parallel-size 4":
    deepseek_v3);

#[test]
fn fp8_experts_move_and_stay_close() {
    let model = small("deepseek_v3_fp8");
    let flags = format!("{SMALL_POOL} --prefill 0 --expert-parallel-size 2 --enable-eplb --eplb-step-interval 4");
    on_the_card(&model, &flags, |mesh| {
        mesh.post("/v1/completions", &json!({"prompt": vec![7; 600], "max_tokens": 8, "ignore_eos": true}));
        errors(&model, mesh).assert_median_within(0.8);
        assert!(mesh.workers().iter().all(|rank| rank.rest["experts"]["moves"].as_u64() > Some(0)));
    });
}

#[test]
fn a_stream_outlives_a_rank_that_is_killed_while_the_other_waits_for_it_in_nccl() {
    let flags = format!("{SMALL_POOL} --prefill 0 --expert-parallel-size 2 --peer-timeout 15s");
    on_the_card(&small("deepseek_v3"), &flags, |mesh| {
        let (mut witness, old) = (Witness::start(mesh), mesh.workers());
        signal(old.iter().find(|rank| rank.running == 0).unwrap().pid, Signal::KILL);
        let took_over = |rank: &WorkerStatus| rank.running > 0 && old.iter().all(|old| old.pid != rank.pid);
        let new = wait_for("a new group to take over", || mesh.status().into_iter().find(took_over));
        witness.follow_to(mesh, new.pid);
    });
}

/// Has every process cut its TCP connections on `SIGUSR2`. A rank's only ones are NCCL's.
fn preload_the_cutter(home: &Home, command: &mut Command) {
    let library = home.path().join("cut_tcp.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(&library).arg(repository("tests/system/gpu/cut_tcp.c"));
    assert!(compiler.status().unwrap().success());
    // Ranks on separate cards would not use those.
    command.env("LD_PRELOAD", library).envs(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"].map(|name| (name, "1")));
}

#[test]
fn a_pause_ends_no_group_and_a_reset_connection_fails_a_stream_over() {
    let flags = format!("{SMALL_POOL} --prefill 0 --decode 2 --tensor-parallel-size 2");
    on_the_card_with(&small("llama"), &flags, preload_the_cutter, |mesh| {
        let (mut witness, ranks) = (Witness::start(mesh), mesh.workers());
        let group = |rank: &WorkerStatus| rank.rest["group"]["group"].as_u64();
        let leader = ranks.iter().find(|rank| rank.running > 0).unwrap();
        let follower = ranks.iter().find(|rank| group(rank) == group(leader) && rank.pid != leader.pid).unwrap();
        signal(follower.pid, Signal::STOP);
        thread::sleep(Duration::from_secs(5));
        signal(follower.pid, Signal::CONT);
        witness.read_more(5);
        assert!(ranks.iter().all(|rank| is_alive(rank.pid)) && mesh.metric("failovers_total") == 0.0);

        let cut = Instant::now();
        signal(follower.pid, Signal::USR2);
        wait_until("the stream to fail over", || mesh.metric("failovers_total") == 1.0);
        println!("the stream failed over {:.1?} after the reset", cut.elapsed());
        let other = ranks.iter().find(|rank| group(rank) != group(leader) && rank.rest["group"]["rank"] == 0).unwrap();
        witness.follow_to(mesh, other.pid);
        assert!(mesh.process.log().contains("NCCL"), "{}", mesh.process.log());
    });
}
