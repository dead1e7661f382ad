use super::mock::{CACHE, Fault, Hub, WEIGHTS, commit, open_in, sha256, weights_file};
use super::*;

fn faulty(faults: &[Fault]) -> (Hub, Home) {
    let hub = Hub::new();
    hub.state().faults.extend(faults);
    (hub, Home::new())
}

fn blob(ending: &str) -> String {
    format!("{CACHE}/blobs/{}{ending}", sha256(&weights_file("a")))
}

fn published(home: &Home) -> Option<Vec<u8>> {
    fs::read(home.path(&format!("{CACHE}/snapshots/{}/{WEIGHTS}", commit(0)))).ok()
}

#[track_caller]
fn assert_downloads(hub: &Hub, home: &Home, offsets: &[usize]) {
    hub.weights(home).unwrap();
    assert_eq!(published(home), Some(weights_file("a")));
    assert_eq!(hub.offsets(), offsets);
}

#[test]
fn cut_connections_resume_for_as_long_as_they_make_progress() {
    let (hub, home) = faulty(&[Fault::CutAfter(100); 9]);
    assert_downloads(&hub, &home, &[0, 100, 200, 300, 400, 500, 600, 700, 800, 900]);
}

#[test]
fn a_stalled_body_is_dropped_and_resumed() {
    let (hub, home) = faulty(&[Fault::StallAfter(100)]);
    let mut environment = hub.environment(&home, &[]);
    environment.patience.silence = Duration::from_secs(1);
    open_in(&environment, None).unwrap().download_weights().unwrap();
    assert_eq!(hub.offsets().last(), Some(&100));
    assert_eq!(published(&home), Some(weights_file("a")));
}

#[test]
fn retries_are_bounded_and_the_next_start_resumes() {
    let (hub, home) = faulty(&[&[Fault::CutAfter(100)][..], &[Fault::Status(503); 5]].concat());
    assert_refused(hub.weights(&home), "it answers 503");
    assert_eq!(published(&home), None);
    assert_downloads(&hub, &home, &[0, 100, 100, 100, 100, 100, 100]);
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_right_file() {
    let (hub, home) = faulty(&[Fault::CutAfter(100), Fault::IgnoreRange]);
    assert_downloads(&hub, &home, &[0, 100]);
}

#[test]
fn wrong_content_is_never_published() {
    for (fault, words) in [(Fault::FlipByte, "but the hub lists"), (Fault::AddByte, "longer than")] {
        let (hub, home) = faulty(&[fault]);
        assert_refused(hub.weights(&home), words);
        assert!(published(&home).is_none() && !home.path(&blob("")).exists());
        hub.weights(&home).unwrap();
    }
}

#[test]
fn leftovers_are_used_if_sound_and_replaced_if_not() {
    let cases: [(_, _, &[usize]); 4] = [
        (".incomplete", weights_file("a"), &[]),
        (".incomplete", vec![7; 100], &[100, 0]),
        (".incomplete", vec![7; 9000], &[0]),
        ("", vec![7; 100], &[0]),
    ];
    for (ending, content, offsets) in cases {
        let (hub, home) = faulty(&[]);
        home.write(&blob(ending), content);
        assert_downloads(&hub, &home, offsets);
    }
}

#[test]
fn three_that_start_together_look_up_and_download_once() {
    let (hub, home) = faulty(&[]);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| hub.weights(&home).unwrap());
        }
    });
    assert_eq!(hub.offsets(), [0]);
    assert_eq!(hub.state().seen.iter().filter(|seen| seen.method == "HEAD" && seen.path.ends_with(WEIGHTS)).count(), 1);
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_the_hub_says() {
    let (hub, home) = faulty(&[Fault::Status(429); 9]);
    hub.state().limits.extend(["ratelimit: \"resolvers\";r=0;t=1\r\n", "retry-after: 1\r\n", "", "", ""]);
    let (mut environment, started) = (hub.environment(&home, &[]), std::time::Instant::now());
    environment.patience.rate_limit = Duration::from_secs(600);
    open_in(&environment, None).unwrap().download_weights().unwrap();
    assert!(started.elapsed() >= Duration::from_secs(2));
    assert_eq!(published(&home), Some(weights_file("a")));
}

#[test]
fn pythons_lock_is_respected_but_not_for_ever() {
    let (hub, home) = faulty(&[]);
    let path = format!(".cache/huggingface/hub/.locks/models--owner--name/{}.lock", sha256(&weights_file("a")));
    home.write(&path, "");
    let lock = fs::File::open(home.path(&path)).unwrap();
    lock.lock().unwrap();
    let mut environment = hub.environment(&home, &[]);
    environment.patience.idle_lock = Duration::ZERO;
    assert_refused(open_in(&environment, None).unwrap().download_weights(), "has stopped downloading");
    drop(lock);
    assert_downloads(&hub, &home, &[0]);
}

#[test]
fn what_cannot_fit_the_disk_is_refused_before_it_is_fetched() {
    let (hub, home) = faulty(&[]);
    let checkpoint = hub.open(&home).unwrap();
    let headers = format!("x-repo-commit: {}\r\netag: abc\r\nx-linked-size: {}\r\n", commit(0), u64::MAX);
    hub.state().answer = Some((200, headers));
    assert_refused(checkpoint.download_weights(), "make room");
}
