//! Logprobs that come through the whole mesh equal those of transformers.

use crate::harness::{Mesh, Model};

/// One test for each checkpoint, so that a failure names it.
macro_rules! for_checkpoints {
    ($claim:ident, $flags:literal: $($name:ident),+) => {
        mod $claim {
            use super::*;
            $(
                #[test]
                fn $name() {
                    let model = Model::small(stringify!($name));
                    model.compare(&Mesh::up(&model, $flags)).assert_exact();
                }
            )+
        }
    };
}

for_checkpoints!(float32_is_exact, "":
    llama, llama3, deepseek_v2_lite, deepseek_v2_grouped, deepseek_v3, moonlight, glm4_moe_lite,
    deepseek_v32, deepseek_v32_aligned);

// 48 divides neither a page nor the indexer's 32 keys.
for_checkpoints!(chunks_smaller_than_the_prompt_are_exact, "--max-num-batched-tokens 48":
    llama, deepseek_v3, deepseek_v32, deepseek_v32_aligned);

#[test]
fn workers_started_one_by_one_are_exact() {
    let model = Model::small("deepseek_v32");
    let mesh = Mesh::router(&model, "");
    let _workers = ["prefill", "decode"].map(|role| mesh.worker(role, "--transport quic --threads 2"));
    model.compare(&mesh).assert_exact();
    assert_eq!(mesh.the("decode").bytes_received["quic"], mesh.bytes_received());
}
