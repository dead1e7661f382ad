//! A model's state outlives a preemption, a drain and a kill. `tiers::snapshots` has its caching.

use crate::harness::{Mesh, Model, Signal, Witness};
use crate::pools::assert_preemption_changes_nothing;

/// A kill is noticed only after this.
const QUICK: &str = "--peer-timeout 5s";

/// A drain moves the pages and a snapshot, so only the last page's tokens are computed again.
fn assert_outlives_a_drain_and_a_kill(model: &Model) {
    let mesh = Mesh::router(model, QUICK);
    let _prefill = mesh.worker("prefill", QUICK);
    let mut decoders = Vec::from([(); 3].map(|()| mesh.worker("decode", &format!("{QUICK} --transport quic"))));
    let mut witness = Witness::start(&mesh);
    let (prefilled, mut leaving) = (mesh.the("prefill").tokens_prefilled, mesh.take_busy(&mut decoders));
    leaving.signal(Signal::TERM);
    let victim = mesh.take_busy(&mut decoders);
    witness.follow_to(&mesh, victim.pid());
    let target = mesh.workers().into_iter().find(|worker| worker.pid == victim.pid()).unwrap();
    assert!(target.tokens_prefilled <= 64, "{} tokens were computed again", target.tokens_prefilled);
    assert_eq!(mesh.the("prefill").tokens_prefilled, prefilled);

    victim.signal(Signal::KILL);
    witness.follow_to(&mesh, decoders[0].pid());
    witness.assert_undisturbed(&mesh);
    leaving.process.wait().success();
    assert!(mesh.metric("moves_total") == 1.0 && mesh.metric("failovers_total") >= 1.0);
}

/// One module for each checkpoint, so that a failure names it.
macro_rules! for_hybrids {
    ($($name:ident),+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn preemption_changes_no_answer() {
                assert_preemption_changes_nothing(&Model::small(stringify!($name)));
            }

            #[test]
            fn a_seeded_stream_is_identical_across_a_drain_and_a_kill() {
                assert_outlives_a_drain_and_a_kill(&Model::small(stringify!($name)));
            }
        }
    )+};
}

for_hybrids!(gpt_oss, qwen3_next, qwen3_5, qwen3_5_moe, deepseek_v4);
