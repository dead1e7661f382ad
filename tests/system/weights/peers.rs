//! A worker takes its weights from others.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::*;
use crate::harness::{Process, Signal, wait_for, wait_until};

const PADDING_BYTES: usize = 64 << 20;
/// A death is noticed after this long.
const FLAGS: &str = "--transport quic --peer-timeout 5s";

/// A copy with a large tensor that no model reads, so that there is time to interrupt its transfer.
fn padded(model: &Model) -> Model {
    let (copy, padding) = (model.copy(), vec![0x5a; PADDING_BYTES]);
    let (path, bytes) =
        (copy.folder.join("model.safetensors"), fs::read(model.folder.join("model.safetensors")).unwrap());
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.push(("padding".into(), TensorView::new(Dtype::U8, vec![PADDING_BYTES], &padding).unwrap()));
    safetensors::serialize_to_file(tensors, None, &path).unwrap();
    copy
}

/// Starts a decode worker, and kills `source` once some of the weights have come. `None` if all had come by then.
fn interrupt(mesh: &Mesh, model: &Model, source: &Worker) -> Option<Process> {
    let worker = Process::spawn(mesh.worker_command("decode", FLAGS).arg("--model").arg(&model.folder));
    let resident_bytes = || {
        let status = fs::read_to_string(format!("/proc/{}/status", worker.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    };
    let has_joined = || worker.stdout().contains("joined as");
    worker.wait_for("the copy to begin", || worker.log().contains("weights from 127").then_some(()));
    let before = resident_bytes();
    worker.wait_for("a part of it", || (resident_bytes() > before + PADDING_BYTES / 3 || has_joined()).then_some(()));
    source.signal(Signal::KILL);
    worker.wait_for("the worker to join", || worker.log().contains("is ready").then_some(()));
    worker.log().contains("no more weights are taken from").then_some(worker)
}

#[test]
fn a_worker_with_no_weights_is_exact_with_a_peers_by_each_transport() {
    for (name, transport) in [("deepseek_v32", "quic"), ("llama_awq", "local")] {
        let (model, flags) = (Model::small(name), format!("--transport {transport}"));
        let (mesh, bare) = (Mesh::router(&model, ""), model.without_weights());
        let (source, worker) = (mesh.worker("prefill", &flags), worker_of(&mesh, &bare, "decode", &flags));
        assert_eq!([source_of(&mesh, source.pid()), source_of(&mesh, worker.pid())], ["folder", "peer"]);
        let is_the_choice = |line: &str| line.contains("weights from") && line.contains(&format!("by {transport}"));
        wait_until("the transport to be logged", || worker.log().lines().any(is_the_choice));
        assert!(worker.log().contains("has no weights, so this worker takes the mesh's"));
        model.longest_case().assert_answered_by(&mesh);

        let mut refuser = mesh.worker_command("decode", "--weights-from files");
        let error = Process::spawn(refuser.arg("--model").arg(&bare.folder)).wait().only_error();
        assert!(error.contains("safetensors"), "{error}");
    }
}

#[test]
fn when_a_source_is_killed_halfway_the_rest_comes_from_another() {
    let model = padded(&Model::small("deepseek_v3"));
    let (mesh, bare) = (Mesh::router(&model, "--peer-timeout 5s"), model.without_weights());
    let _survivor = mesh.worker("prefill", FLAGS);
    let worker = wait_for("a kill in time", || interrupt(&mesh, &bare, &mesh.worker("prefill", FLAGS)));
    assert_eq!(source_of(&mesh, worker.pid()), "peer");
    assert!(!worker.log().contains("cannot take the weights"), "the copy was begun again");
    model.longest_case().assert_answered_by(&mesh);
}

#[test]
fn when_the_only_source_is_killed_halfway_the_files_are_read() {
    let [old, new] = two_versions();
    let (mesh, new) = (Mesh::router(&old, "--peer-timeout 5s"), padded(&new));
    // A CPU maps its own files if it has them, and prefers a peer only for those of an update.
    let worker = wait_for("a kill in time", || {
        let source = mesh.worker("decode", FLAGS);
        update(&mesh, &new).success();
        interrupt(&mesh, &old, &source)
    });
    assert_eq!(source_of(&mesh, worker.pid()), "folder");
    new.longest_case().assert_answered_by(&mesh);
}

#[test]
fn a_flipped_bit_at_a_source_is_never_served() {
    let model = Model::small("llama");
    let (mesh, damaged, bare) = (Mesh::router(&model, ""), model.copy(), model.without_weights());
    // An idle worker does not look at the file that it has mapped, so it lends the damage with sound checksums.
    let _source = worker_of(&mesh, &damaged, "prefill", "");
    let file = File::options().read(true).write(true).open(damaged.folder.join("model.safetensors")).unwrap();
    let (at, mut byte) = (file.metadata().unwrap().len() / 2, [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 1], at).unwrap();

    let ended = Process::spawn(mesh.worker_command("decode", "").arg("--model").arg(&bare.folder)).wait();
    assert!(!ended.status.success() && ended.stderr.contains("does not match their checksum"), "{ended:?}");

    let _sound = mesh.worker("prefill", "");
    let worker = worker_of(&mesh, &bare, "decode", "");
    assert_eq!(source_of(&mesh, worker.pid()), "peer");
    model.case(63).assert_answered_by(&mesh);
}
