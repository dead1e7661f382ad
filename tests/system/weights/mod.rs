//! Weights that move: from peers and buckets, by `baton update`, and through a sleep.

#[cfg(feature = "s3-tests")]
mod bucket;
mod peers;
mod sleep;
mod update;

use crate::harness::{Mesh, Model, Worker};

/// Two checkpoints with one config and one tokenizer, each with its own reference.
fn two_versions() -> [Model; 2] {
    ["deepseek_v3", "deepseek_v3_mtp"].map(Model::small)
}

fn worker_of(mesh: &Mesh, model: &Model, role: &str, flags: &str) -> Worker {
    mesh.worker_by(mesh.worker_command(role, flags).arg("--model").arg(&model.folder))
}

/// `weights_from` of the process `pid`.
fn source_of(mesh: &Mesh, pid: u32) -> String {
    let status = crate::harness::wait_for("the worker's status", || {
        mesh.status().into_iter().find(|worker| worker.pid == pid && worker.state != "unreachable")
    });
    status.rest["weights_from"].as_str().unwrap().into()
}

fn update(mesh: &Mesh, model: &Model) -> crate::harness::Ended {
    mesh.run(&format!("update --model {}", model.folder.display()))
}
