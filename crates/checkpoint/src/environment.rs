//! Everything that this crate takes from environment variables, under the names that Python's hub client uses.
//!
//! `SSL_CERT_FILE` and `SSL_CERT_DIR` are the exception: the platform's certificate verifier reads them itself.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// Not `Debug`, because it holds secrets.
pub(crate) struct Environment {
    pub(crate) endpoint: String,
    pub(crate) token: Option<String>,
    /// Read when there is no `token`.
    pub(crate) token_file: PathBuf,
    pub(crate) hub_cache: PathBuf,
    pub(crate) offline: bool,
    pub(crate) proxy: Option<String>,
    pub(crate) no_proxy: String,
    /// Where the hashes of weight files are remembered.
    pub(crate) hash_records: PathBuf,
    /// Where the small files of checkpoints in buckets are kept.
    pub(crate) bucket_cache: PathBuf,
    pub(crate) patience: Patience,
}

#[derive(Clone, Copy)]
pub(crate) struct Patience {
    /// How long the hub has to name the newest commit when the cache holds one that would do.
    pub(crate) with_cache: Duration,
    /// To resolve a name, and again to connect.
    pub(crate) connect: Duration,
    /// How long a connection may stay silent. A mirror can take a while over a file that it has not seen.
    pub(crate) silence: Duration,
    /// The pause before the first retry. Each further one is twice as long.
    pub(crate) pause: Duration,
    /// How long a request waits out the hub's rate limit, which counts over five minutes.
    pub(crate) rate_limit: Duration,
    /// How long another process may hold a file's lock without adding to the file. Longer than all of its retries.
    pub(crate) idle_lock: Duration,
}

const PATIENCE: Patience = Patience {
    with_cache: Duration::from_secs(3),
    connect: Duration::from_secs(10),
    silence: Duration::from_secs(30),
    pause: Duration::from_secs(1),
    rate_limit: Duration::from_secs(660),
    idle_lock: Duration::from_secs(1800),
};

impl Environment {
    pub(crate) fn of_process() -> Self {
        Self::read(std::env::home_dir().unwrap_or_else(std::env::temp_dir), |name| std::env::var_os(name))
    }

    pub(crate) fn read(home: PathBuf, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let first = |names: &[&str]| names.iter().find_map(|name| variable(name).filter(|value| !value.is_empty()));
        let text = |names: &[&str]| first(names).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |names: &[&str]| {
            let path = PathBuf::from(first(names)?);
            Some(path.strip_prefix("~").map(|rest| home.join(rest)).unwrap_or(path))
        };
        let cache = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| home.join(".cache"));
        let hf_home = path(&["HF_HOME"]).unwrap_or_else(|| cache.join("huggingface"));
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let proxy =
            if endpoint.starts_with("http:") { ["http_proxy", "HTTP_PROXY"] } else { ["https_proxy", "HTTPS_PROXY"] };
        let offline = text(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).unwrap_or_default();
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]),
            token_file: path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| hf_home.join("token")),
            hub_cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| hf_home.join("hub")),
            offline: ["1", "on", "yes", "true"].iter().any(|yes| offline.eq_ignore_ascii_case(yes)),
            proxy: text(&proxy).or_else(|| text(&["all_proxy", "ALL_PROXY"])),
            no_proxy: text(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
            hash_records: cache.join("baton/sha256"),
            bucket_cache: cache.join("baton/s3"),
            patience: PATIENCE,
        }
    }
}
