//! Settings, roles and retries, against scripted servers on loopback. The store's tests use a real one.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;

use super::*;

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "hunter2\n")];
const MINUTE: Duration = Duration::from_secs(60);

fn lookup<'a>(variables: &'a [(&str, &str)]) -> impl Fn(&str) -> Option<String> + 'a {
    |name| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
}

fn open(variables: &[(&str, &str)]) -> Result<Bucket, String> {
    Bucket::new("kv", Timeouts { connect: MINUTE, silence: MINUTE, retries: MINUTE }, lookup(variables))
}

/// Answers its nth request as `answer` says. Gives its URL, and the head of each request so far.
fn server(answer: impl Fn(usize, &str) -> (u16, String) + Send + 'static) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, seen) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let heads = seen.clone();
    thread::spawn(move || {
        for (nth, mut stream) in listener.incoming().flatten().enumerate() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
            let (status, body) = answer(nth, &head);
            heads.lock().unwrap().push(head);
            let length = body.len();
            drop(write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"));
        }
    });
    (url, seen)
}

fn credentials(id: &str, year: u32) -> (u16, String) {
    let expiry = format!("{year}-01-01T00:00:00Z");
    (200, format!(r#"{{"AccessKeyId": "{id}", "SecretAccessKey": "s", "Token": "t", "Expiration": "{expiry}"}}"#))
}

#[test]
fn the_variables_name_the_bucket_as_they_do_for_other_clients() {
    let url = |bucket, region, variables: &[_]| settings::bucket_url(bucket, region, lookup(variables)).unwrap();
    assert_eq!(url("kv", "us-east-1", &[]).as_str(), "https://kv.s3.us-east-1.amazonaws.com/");
    assert_eq!(url("k.v", "eu-west-1", &[]).as_str(), "https://s3.eu-west-1.amazonaws.com/k.v");
    let named = [("AWS_ENDPOINT_URL", "https://s3.test:443/base/"), ("AWS_ENDPOINT_URL_S3", "http://[::1]:9000")];
    assert_eq!(url("kv", "any", &named[..1]).as_str(), "https://s3.test/base/kv");
    assert_eq!(url("kv", "any", &named).as_str(), "http://[::1]:9000/kv");
}

#[test]
fn a_bad_variable_is_named_and_no_secret_is_repeated() {
    for (name, value) in [
        ("AWS_ACCESS_KEY_ID", ""),
        ("AWS_SECRET_ACCESS_KEY", " "),
        ("AWS_SESSION_TOKEN", "hunter2\nhunter2"),
        ("AWS_REGION", "other.test/"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:9000"),
        ("AWS_ENDPOINT_URL_S3", "http://id:hunter2@127.0.0.1"),
    ] {
        let error = open(&[&[(name, value)], &KEYS[..]].concat()).err().unwrap();
        assert!(error.contains(name) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn an_instances_role_is_taken_only_when_it_is_asked_for() {
    let (s3, requests) = server(|_, _| (404, String::new()));
    let (metadata, _) = server(|_, head| match head.lines().next().unwrap() {
        line if line.contains("security-credentials/role") => credentials("instance", 2999),
        _ => (200, "role".into()),
    });
    let variables = [
        ("AWS_ENDPOINT_URL", s3.as_str()),
        ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata),
        ("AWS_EC2_METADATA_DISABLED", "false"),
    ];
    assert!(open(&variables[..2]).err().unwrap().contains("AWS_EC2_METADATA_DISABLED=false"));
    assert!(!open(&variables).unwrap().has("page").unwrap());
    assert!(requests.lock().unwrap()[0].contains("Credential=instance/"));
}

#[test]
fn a_pods_credentials_are_renewed_once_they_expire() {
    let (s3, requests) = server(|_, _| (404, String::new()));
    let (agent, asked) = server(|nth, _| credentials(&format!("pod{nth}"), if nth == 0 { 2001 } else { 2999 }));
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "the pod's token").unwrap();
    let bucket = open(&[
        ("AWS_ENDPOINT_URL", &s3),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", token.path().to_str().unwrap()),
    ])
    .unwrap();
    for (nth, id) in ["pod0", "pod1", "pod1"].into_iter().enumerate() {
        bucket.has("page").unwrap();
        assert!(requests.lock().unwrap()[nth].contains(&format!("Credential={id}/")), "{requests:?}");
    }
    assert!(asked.lock().unwrap()[0].contains("the pod's token"));
}

#[test]
fn a_busy_server_is_asked_again_and_a_refusal_is_not_quoted() {
    let (s3, requests) = server(|nth, head| match nth {
        0 => (503, String::new()),
        1 => (429, String::new()),
        2 => (404, String::new()),
        _ => (403, format!("<Error><Code>SignatureDoesNotMatch</Code><Request>{head}</Request></Error>")),
    });
    let bucket = open(&[&KEYS[..], &[("AWS_ENDPOINT_URL", &s3), ("AWS_SESSION_TOKEN", "hunter3")]].concat()).unwrap();
    assert_eq!((bucket.read("page", 1).unwrap(), requests.lock().unwrap().len()), (None, 3));
    let error = bucket.read("page", 1).unwrap_err().to_string();
    assert!(error.contains("403 SignatureDoesNotMatch") && !error.contains("hunter"), "{error}");
}
