use super::mock::{CACHE, Hub, WEIGHTS, commit, open_in, sha256, weights_file};
use super::*;

fn shards() -> [(&'static str, Vec<u8>); 3] {
    let index = json!({"weight_map": {"a": "1.safetensors", "b": "more/2.safetensors"}});
    [
        ("model.safetensors.index.json", index.to_string().into_bytes()),
        ("1.safetensors", weights_file("a")),
        ("more/2.safetensors", weights_file("b")),
    ]
}

#[test]
fn opening_fetches_no_weights_and_the_cache_has_pythons_layout() {
    let (hub, home) = (Hub::new(), Home::new());
    let checkpoint = hub.open(&home).unwrap();
    checkpoint.weights(LoadFormat::Dummy).unwrap();
    assert!(hub.state().seen.iter().all(|seen| !seen.path.ends_with(WEIGHTS)));

    checkpoint.download_weights().unwrap();
    let cache = home.path(CACHE);
    assert_eq!(checkpoint.folder(), cache.join("snapshots").join(commit(0)));
    assert_eq!(fs::read(checkpoint.folder().join("tokenizer.json")).unwrap(), b"{}");
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), commit(0));
    let blob = Path::new("../../blobs").join(sha256(&weights_file("a")));
    assert_eq!(checkpoint.folder().join(WEIGHTS).read_link().unwrap(), blob);
    assert!(cache.join(".no_exist").join(commit(0)).join("chat_template.jinja").exists());
}

#[test]
fn a_warm_start_asks_one_question() {
    let (hub, home) = (Hub::new(), Home::new());
    hub.weights(&home).unwrap();
    hub.state().seen.clear();
    hub.weights(&home).unwrap();
    assert!(hub.state().seen.iter().all(|seen| seen.method == "HEAD" && seen.path.ends_with("/config.json")));
}

#[test]
fn shards_from_the_hub_and_from_a_folder_have_one_digest() {
    let (hub, home) = (Hub::new(), Home::new());
    hub.push(&shards());
    for (name, content) in shards() {
        home.write(&format!("model/{name}"), content);
    }
    let weights = hub.weights(&home).unwrap();
    assert_eq!(stored(weights.vector("b", 2048).unwrap())[..3], [0, 1, 2]);
    assert_eq!(weights.digest().unwrap(), home.weights().unwrap().digest().unwrap());

    hub.push(&[&shards()[..], &[(WEIGHTS, weights_file("c"))]].concat());
    home.write("model/model.safetensors", weights_file("c"));
    assert_eq!(hub.weights(&home).unwrap().digest().unwrap(), home.weights().unwrap().digest().unwrap());
}

#[test]
fn a_blob_that_was_overwritten_in_the_cache_is_not_trusted_by_its_name() {
    let (hub, home) = (Hub::new(), Home::new());
    let digest = hub.weights(&home).unwrap().digest().unwrap();
    let blob = hub.open(&home).unwrap().folder().join(WEIGHTS);
    let linked = blob.symlink_metadata().unwrap().modified().unwrap();
    while blob.metadata().unwrap().modified().unwrap() <= linked {
        fs::write(&blob, weights_file("b")).unwrap();
    }
    assert_ne!(hub.weights(&home).unwrap().digest().unwrap(), digest);
}

#[test]
fn missing_weights_are_named() {
    let (hub, home) = (Hub::new(), Home::new());
    hub.push(&shards()[..2]);
    assert_refused(hub.weights(&home), "no file more/2.safetensors");
    hub.push(&[]);
    assert_refused(hub.weights(&home), "owner/name has neither model.safetensors");
    assert_eq!(hub.offsets(), [0; 0]);
}

#[test]
fn all_files_come_from_the_commit_that_was_opened() {
    let (hub, home) = (Hub::new(), Home::new());
    let before = hub.open(&home).unwrap();
    hub.push(&[(WEIGHTS, weights_file("b"))]);
    before.weights(LoadFormat::Auto).unwrap().vector("a", 2048).unwrap();
    hub.weights(&home).unwrap().vector("b", 2048).unwrap();
    assert_eq!(fs::read_to_string(home.path(CACHE).join("refs/main")).unwrap(), commit(1));
}

#[test]
fn a_revision_is_a_commit_or_a_ref_and_either_is_found_offline() {
    let (hub, home) = (Hub::new(), Home::new());
    hub.push(&[]);
    for offline in ["0", "1"] {
        let environment = hub.environment(&home, &[("HF_HUB_OFFLINE", offline)]);
        assert!(open_in(&environment, Some(&commit(0))).unwrap().folder().ends_with(commit(0)));
        assert!(open_in(&environment, Some("refs/pr/1")).unwrap().folder().ends_with(commit(1)));
        assert_refused(open_in(&environment, Some("../main")), "--revision is not usable");
    }
    assert_refused(open_in(&hub.environment(&home, &[]), Some("v9")), "no revision v9");
}

#[test]
fn offline_uses_the_cache_alone_and_says_what_it_lacks() {
    let (hub, home) = (Hub::new(), Home::new());
    let offline = || {
        hub.state().seen.clear();
        let checkpoint = open_in(&hub.environment(&home, &[("HF_HUB_OFFLINE", "True")]), None);
        let weights = checkpoint.and_then(|checkpoint| checkpoint.weights(LoadFormat::Auto));
        assert!(hub.state().seen.is_empty());
        weights
    };
    assert_refused(offline(), "HF_HUB_OFFLINE is set, and owner/name at main is not in the cache");
    hub.open(&home).unwrap();
    assert_refused(offline(), "model.safetensors of owner/name is not in the cache");
    assert_eq!(hub.weights(&home).unwrap().digest().unwrap(), offline().unwrap().digest().unwrap());
}

#[test]
fn the_cache_stands_in_for_a_hub_that_fails_or_says_nothing() {
    let (hub, home) = (Hub::new(), Home::new());
    let digest = hub.weights(&home).unwrap().digest().unwrap();
    hub.state().answer = Some((502, String::new()));
    hub.state().seen.clear();
    assert_eq!(hub.weights(&home).unwrap().digest().unwrap(), digest);
    assert_eq!(hub.state().seen.len(), 1);

    hub.state().silent = true;
    let mut environment = hub.environment(&home, &[]);
    environment.patience.with_cache = Duration::from_millis(50);
    assert_eq!(open_in(&environment, None).unwrap().weights(LoadFormat::Auto).unwrap().digest().unwrap(), digest);
}

#[test]
fn each_refusal_says_what_to_do() {
    let (hub, home) = (Hub::new(), Home::new());
    let cases = [
        (401, String::new(), "or set HF_TOKEN"),
        (403, String::new(), "ask for access"),
        (404, String::new(), "no such model"),
        (429, String::new(), "keeps answering 429"),
        (200, String::new(), "is it a hub?"),
        (200, format!("x-repo-commit: {}\r\netag: ../up\r\n", commit(0)), "is it a hub?"),
        (200, "x-repo-commit: ..\r\netag: abc\r\n".into(), "is it a hub?"),
        (302, "location: /again\r\n".into(), "too many redirects"),
    ];
    for (status, headers, words) in cases {
        hub.state().answer = Some((status, headers));
        assert_refused(hub.open(&home), words);
    }
    assert!(!home.path(CACHE).exists());
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    for (variables, token) in [(&[("HF_TOKEN", "hf_set")][..], "hf_set"), (&[("HF_TOKEN", "")], "hf_saved")] {
        let (hub, home) = (Hub::new(), Home::new());
        home.write(".cache/huggingface/token", "hf_saved\n");
        let checkpoint = open_in(&hub.environment(&home, variables), None).unwrap();
        checkpoint.download_weights().unwrap();
        assert_eq!(hub.offsets(), [0]);
        for seen in &hub.state().seen {
            assert_eq!(seen.headers.get("authorization"), (!seen.at_cdn).then_some(&format!("Bearer {token}")));
        }
        assert!(!format!("{checkpoint:?}").contains(token));
    }
}

#[test]
fn a_proxy_is_used_unless_the_host_is_excepted() {
    let (hub, proxy) = (Hub::new(), Hub::new());
    let through = |exceptions| {
        let variables = [("http_proxy", &proxy.url[..]), ("NO_PROXY", exceptions)];
        open_in(&hub.environment(&Home::new(), &variables), None).unwrap();
        [&proxy, &hub].map(|server| !std::mem::take(&mut server.state().seen).is_empty())
    };
    assert_eq!(through("localhost"), [true, false]);
    assert_eq!(through("localhost, 127.0.0.1"), [false, true]);
}

#[test]
fn unusable_settings_are_named_without_being_repeated() {
    let (hub, home) = (Hub::new(), Home::new());
    let address = hub.url.trim_start_matches("http://");
    let cases = [
        ("HF_ENDPOINT", address.to_owned(), "HF_ENDPOINT"),
        ("HF_ENDPOINT", format!("http://me:secret@{address}"), "HF_ENDPOINT"),
        ("HF_TOKEN", "secret\nline".to_owned(), "HF_TOKEN"),
        ("ALL_PROXY", format!("socks5://me:secret@{address}"), "proxy"),
    ];
    for (name, value, words) in cases {
        let message = open_in(&hub.environment(&home, &[(name, &value)]), None).unwrap_err().to_string();
        assert!(message.contains(words) && message.contains("not usable") && !message.contains("secret"), "{message}");
    }
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let home = Home::new();
    let variables = [("HF_HUB_CACHE", "/hub"), ("HF_HOME", "~/hf"), ("XDG_CACHE_HOME", "/xdg")];
    let caches = [0, 1, 2, 3].map(|first| home.environment(&variables[first..]).hub_cache);
    assert_eq!(caches, ["/hub", "hf/hub", "/xdg/huggingface/hub", ".cache/huggingface/hub"].map(|it| home.path(it)));
}
