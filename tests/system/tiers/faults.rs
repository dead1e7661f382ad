//! A store that is damaged, unwritable, dead or set up wrongly.

use std::net::TcpListener;
use std::thread;

use super::*;
use crate::harness::{Home, Process};

#[test]
fn damage_is_a_counted_miss_and_intact_pages_still_hit() {
    let (model, folder) = (Model::small("deepseek_v32"), Folder::new());
    let (case, salts) = (model.longest_case(), ["truncated", "flipped", "deleted", "intact"]);
    folder.fill(&model, &salts);

    let pages = folder.pages();
    let page = |chain: usize, index: usize| &pages[(chain + 1) * PAGES - 1 - index];
    let (truncated, flipped, deleted) = (page(0, 5), page(1, 6), page(2, 7));
    fs::write(truncated, &fs::read(truncated).unwrap()[..1000]).unwrap();
    let mut bytes = fs::read(flipped).unwrap();
    bytes[1000] ^= 1;
    fs::write(flipped, bytes).unwrap();
    fs::remove_file(deleted).unwrap();

    let mesh = folder.serve(&model, "");
    assert_eq!(salts.map(|salt| ask(&mesh, case, salt)), [5 * 64, 6 * 64, 7 * 64, ALL]);
    assert_eq!(count(&mesh, "storage", "errors"), 2);
    mesh.process.wait_for("a warning", || mesh.process.log().contains("is damaged").then_some(()));
    folder.wait_for_pages(4 * PAGES);
    drop(mesh);

    // The repaired pages hit even though no other can be written. Modes would not stop root, but a file in each
    // folder's place does.
    let own = folder.own();
    (0..=255).for_each(|shard| drop(fs::File::create_new(own.join(format!("{shard:02x}")))));
    let mesh = folder.serve(&model, "");
    assert_eq!(ask(&mesh, case, "new"), 0);
    wait_until("a write to fail", || count(&mesh, "storage", "errors") > 0);
    assert_eq!(salts.map(|salt| ask(&mesh, case, salt)), [ALL; 4]);
}

#[test]
fn a_folder_that_goes_away_is_a_counted_miss_until_it_is_back() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    let (mesh, case) = (folder.serve(&model, ""), model.longest_case());
    let own = folder.own();
    fs::remove_dir(&own).and_then(|()| fs::write(&own, "")).unwrap();
    assert_eq!([ask(&mesh, case, ""), ask(&mesh, case, "")], [0, ALL]);
    assert!(count(&mesh, "storage", "errors") > 0);

    fs::remove_file(own).unwrap();
    wait_until("pages to be stored again", || ask(&mesh, case, "") == ALL && count(&mesh, "storage", "written") > 0);
    folder.wait_for_pages(PAGES);
}

#[test]
fn a_dead_server_is_no_error_but_missing_keys_are() {
    let (model, home, server) = (Model::small("llama"), Home::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = home.baton("up --prefill 0 --kv-store s3://pages");
    command.arg("--model").arg(&model.folder);
    command.env("AWS_ENDPOINT_URL_S3", format!("http://{}", server.local_addr().unwrap()));
    thread::spawn(move || server.incoming().for_each(drop));
    let error = Process::spawn(&mut command).wait().only_error();
    assert!(error.contains("AWS_ACCESS_KEY_ID"), "{error}");

    let secrets = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].map(|name| (name, "hunter2"));
    let mesh = Mesh::up_by(command.envs(secrets).args(["--log-level", "trace"]), home);
    assert_eq!(ask(&mesh, model.longest_case(), ""), 0);
    assert!(count(&mesh, "storage", "errors") > 0);
    mesh.process.wait_for("a warning", || mesh.process.log().contains("the store failed").then_some(()));
    assert!(!mesh.process.log().contains("hunter2"));
}
