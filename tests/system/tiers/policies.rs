//! What is stored and when, and how it goes again.

use super::*;
use crate::harness::Home;

#[test]
fn write_through_stores_a_prompt_at_once_and_a_short_one_is_not_fetched() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    let (mesh, cases) = (folder.serve(&model, ""), [model.case(200), model.case(600)]);
    assert_eq!(cases.map(|case| ask(&mesh, case, &case.prompt.len().to_string())), [0, 0]);
    folder.wait_for_pages(3 + PAGES);
    let other = folder.serve(&model, "");
    assert_eq!(cases.map(|case| ask(&other, case, &case.prompt.len().to_string())), [0, ALL]);
}

#[test]
fn write_back_stores_a_page_only_when_it_is_about_to_be_lost() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    let (mesh, case) =
        (folder.serve(&model, "--cache-write-policy write-back --kv-cache-tokens 3072"), model.case(600));
    let use_pages = |salts: &[&str]| salts.iter().for_each(|salt| drop(warm(&mesh, case, 600, salt)));
    use_pages(&["first", "second"]);
    assert_eq!(folder.pages().len(), 0);
    use_pages(&["third", "fourth"]);
    wait_until("the oldest pages to be stored", || count(&mesh, "storage", "written") >= PAGES as u64);
    use_pages(&["fifth", "sixth", "seventh"]);
    assert_eq!((ask(&mesh, case, "first"), count(&mesh, "storage", "hits")), (ALL, PAGES as u64));
}

#[test]
fn what_is_due_is_stored_when_baton_up_stops() {
    // In memory, since a worker that stops does not wait long for a slow disk.
    let (model, folder) = (Model::small("llama"), Folder(TempDir::new_in("/dev/shm").unwrap()));
    let mut mesh = folder.serve(&model, "--cache-write-policy write-back");
    ask(&mesh, model.case(65), "");
    mesh.wait_until_clean();
    assert_eq!(folder.pages().len(), 0);
    mesh.process.signal(Signal::INT);
    mesh.process.wait().success();
    assert_eq!(folder.pages().len(), 1);
}

#[test]
fn second_hit_stores_only_what_was_used_twice() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    let (mesh, case) = (folder.serve(&model, "--cache-write-policy second-hit"), model.case(600));
    assert_eq!(["once", "twice", "twice"].map(|salt| ask(&mesh, case, salt)), [0, 0, ALL]);
    folder.wait_for_pages(PAGES);
    let mesh = folder.serve(&model, "");
    assert_eq!(["once", "twice"].map(|salt| ask(&mesh, case, salt)), [0, ALL]);
}

#[test]
fn a_full_store_keeps_the_start_of_an_older_prompt() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    folder.fill(&model, &["older"]);
    let (case, page_bytes) = (model.case(600), folder.pages()[0].metadata().unwrap().len());

    let mesh = folder.serve(&model, &format!("--kv-store-max-size {}", 16 * page_bytes));
    warm(&mesh, case, 600, "newer");
    // One page's room is kept free.
    wait_until("the eviction", || count(&mesh, "storage", "written") == PAGES as u64 && folder.pages().len() == 15);
    let mesh = folder.serve(&model, "");
    assert_eq!(["older", "newer"].map(|salt| ask(&mesh, case, salt)), [6 * 64, ALL]);
}

#[test]
fn cache_clear_empties_every_tier_but_only_for_who_has_the_secret() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    let (mesh, case) = (folder.serve(&model, "--decode 2 --host-cache-tokens 1024"), model.case(600));
    ask(&mesh, case, "");
    folder.wait_for_pages(PAGES);

    let stranger = Home::new();
    let error = stranger.run(&format!("cache clear --url {}", mesh.url)).only_error();
    assert!(error.contains("2 of 2 workers") && folder.pages().len() == PAGES, "{error}");

    assert!(mesh.run("cache clear").success().contains("2 workers"));
    assert!(folder.pages().is_empty() && mesh.workers().iter().all(|worker| worker.pages_cached == 0));
    assert_eq!(ask(&mesh, case, ""), 0);
    folder.wait_for_pages(PAGES);
    drop(mesh);

    let report = stranger.run(&format!("cache clear --kv-store file://{}", folder.0.path().display())).success();
    assert!(report.starts_with("Removed 9 pages") && folder.pages().is_empty(), "{report}");
}
