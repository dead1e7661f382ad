use std::path::PathBuf;
use std::time::Duration;

/// Why the hub, or its cache, could not supply a model.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("{name} is not usable: {problem}")]
    Setting { name: &'static str, problem: &'static str },
    #[error(
        "cannot get {what} from {endpoint}: {cause}; check the network, HTTPS_PROXY and HF_ENDPOINT, \
         or give --model a folder"
    )]
    Unreachable { what: String, endpoint: String, cause: String },
    #[error("{endpoint} keeps answering 429, too many requests; HF_TOKEN raises its limit, or give --model a folder")]
    RateLimited { endpoint: String, wait: Option<Duration> },
    #[error("cannot trust {endpoint}: {cause}; if a proxy or mirror has its own authority, name it in SSL_CERT_FILE")]
    Untrusted { endpoint: String, cause: String },
    #[error(
        "{model} is not a folder here, and {endpoint} answers 401: the model does not exist, or is private or gated; {}",
        if *.token_sent { "check its name, and that HF_TOKEN is valid" } else { "check its name, or set HF_TOKEN" }
    )]
    Unauthorised { model: String, endpoint: String, token_sent: bool },
    #[error(
        "{endpoint} answers 403 for {model}: if the model is gated, ask for access at {endpoint}/{model} \
         and set HF_TOKEN to a token that may read it"
    )]
    Forbidden { model: String, endpoint: String },
    #[error("{model} is not a folder here, and {endpoint} has no such model with a config.json at {revision} (404)")]
    NoModel { model: String, endpoint: String, revision: String },
    #[error("{model} has no revision {revision} (404); --revision takes a branch, a tag or a commit")]
    NoRevision { model: String, revision: String },
    #[error("{model} has no file {name} (404), though its shard index lists it")]
    NoShard { model: String, name: String },
    #[error("cannot get {what} from {endpoint}: {problem}")]
    Protocol { what: String, endpoint: String, problem: String },
    #[error("HF_HUB_OFFLINE is set, and {what} is not in the cache at {cache}; unset it and run `baton download`")]
    Offline { what: String, cache: PathBuf },
    #[error("{name} arrived with sha256 {found}, but the hub lists {expected}; it was discarded")]
    Hash { name: String, found: String, expected: String },
    #[error("the download needs {needed}, but {cache} has {free} free; make room, or move it with HF_HUB_CACHE")]
    NoRoom { cache: PathBuf, needed: String, free: String },
    #[error("another process holds {0} but has stopped downloading; end that process and try again")]
    Locked(PathBuf),
}
