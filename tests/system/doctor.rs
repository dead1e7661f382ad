//! `baton doctor`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Ended, Home, Mesh, Model, Process};

/// Runs it with any GPU hidden, so that the host's CUDA has no say in the exit status.
fn doctor(home: &Home, flags: &str) -> Ended {
    Process::spawn(home.baton(&format!("doctor {flags}")).env("CUDA_VISIBLE_DEVICES", "")).wait()
}

#[track_caller]
fn assert_line(report: &str, verdict: &str, subject: &str, words: &str) {
    let matches = |line: &str| line.split_whitespace().take(2).eq([verdict, subject]) && line.contains(words);
    assert!(report.lines().any(matches), "no line says {verdict}, {subject} and {words:?}:\n{report}");
}

fn write_secret(home: &Home, text: &str) {
    let path = home.path().join("key");
    fs::write(&path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
}

#[test]
fn warnings_leave_the_exit_status_at_zero() {
    let home = Home::new();
    write_secret(&home, "0123456789abcdef");
    let report = doctor(&home, "--secret-file key").success();
    assert_line(&report, "warning", "secret", "chmod");
    assert_line(&report, "ok", "MTU", "loopback");
    for subject in ["GPU", "RDMA", "UDP"] {
        assert!(report.lines().any(|line| line.split_whitespace().nth(1) == Some(subject)), "{report}");
    }
}

#[test]
fn every_failure_is_reported_with_its_remedy() {
    let home = Home::new();
    write_secret(&home, "short");
    let ended = doctor(&home, "--secret-file key --mesh-bind 0.0.0.0 --transport rdma --rdma-device absent");
    assert_line(&ended.stdout, "FAILED", "secret", "openssl rand");
    assert_line(&ended.stdout, "FAILED", "address", "--advertise-address");
    assert_line(&ended.stdout, "FAILED", "RDMA", "device");
    assert!(ended.only_error().ends_with("checks failed"));
}

#[cfg(feature = "etcd-tests")]
#[test]
fn etcd_is_asked_for_its_workers_and_fails_the_check_when_silent() {
    use crate::harness::{Etcd, Signal};

    let etcd = Etcd::start();
    let mesh = Mesh::router(&Model::small("llama"), &etcd.flag());
    let _decode = mesh.worker("decode", "");
    assert_line(&doctor(&mesh.home, &etcd.flag()).success(), "ok", "etcd", "workers under /baton: 1");

    etcd.process.signal(Signal::STOP);
    let ended = doctor(&mesh.home, &etcd.flag());
    assert_line(&ended.stdout, "FAILED", "etcd", "unreachable");
    assert_eq!(ended.only_error(), "error: 1 check failed");
}

#[test]
fn the_link_to_a_worker_is_proved_with_the_mesh_secret() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let _prefill = mesh.worker("prefill", "");
    let id = mesh.status().remove(0).id;
    let probe = |flags: &str| doctor(&mesh.home, &format!("--url {} --peer {flags}", mesh.url));
    assert_line(&probe(&id).success(), "ok", "pages", "quic passed a test read");

    write_secret(&mesh.home, "not the secret of this mesh");
    for (flags, words) in [(format!("{id} --secret-file key"), "different mesh secret"), ("nobody".into(), &*id)] {
        let ended = probe(&flags);
        assert_line(&ended.stdout, "FAILED", "link", words);
        assert_eq!(ended.only_error(), "error: 1 check failed");
    }
}

#[cfg(feature = "rdma-tests")]
mod softroce {
    use super::*;

    #[test]
    fn real_devices_and_interfaces_are_described() {
        let home = Home::new();
        write_secret(&home, "0123456789abcdef");
        let report = doctor(&home, "--transport rdma --rdma-device rxe1 --mesh-bind 198.51.100.1 --secret-file key");
        let report = report.success();
        assert_line(&report, "ok", "RDMA", "rxe0:1 is ACTIVE, and not used");
        assert_line(&report, "ok", "RDMA", "(198.51.100.1, RoCE v2)");
        assert_line(&report, "ok", "memlock", "unlimited");
        assert_line(&report, "warning", "MTU", "1500 on roce1");
    }
}
