//! Where a test's processes live: a folder of their own, and none of the user's settings.

use std::env;
use std::ffi::OsStr;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Ended, Process};

const SERVERS: &[&str] = &["up", "router", "prefill", "decode", "encode"];
const ENGINES: &[&str] = &["up", "prefill", "decode", "encode"];

/// The flags that a command gets unless the test gives them, and the commands that take each.
const DEFAULTS: [(&str, &str, &[&str]); 5] = [
    ("--port", "0", SERVERS),
    // A busy machine can keep a process waiting for longer than the shipped timeout.
    ("--peer-timeout", "120s", SERVERS),
    ("--device", "cpu", ENGINES),
    ("--threads", "1", ENGINES),
    ("--kv-cache-dtype", "float32", ENGINES),
];

/// The working folder of its processes, with their config and caches. They share a mesh secret because of it.
pub(crate) struct Home(TempDir);

impl Home {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path()).stdin(Stdio::null());
        let is_setting =
            |name: &[u8]| ["BATON_", "OTEL_", "AWS_"].iter().any(|start| name.starts_with(start.as_bytes()));
        for (name, _) in env::vars_os().filter(|(name, _)| is_setting(name.as_encoded_bytes())) {
            command.env_remove(name);
        }
        // The hub's cache stays the user's, so that a model is downloaded once.
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
        if let (None, Some(cache)) = (env::var_os("HF_HOME"), cache) {
            command.env("HF_HOME", cache.join("huggingface"));
        }
        command.env("XDG_CONFIG_HOME", self.path().join("config")).env("XDG_CACHE_HOME", self.path().join("cache"));
        command
    }

    /// `baton` with these words, split at spaces, and with the [`DEFAULTS`] that are not among them.
    pub(crate) fn baton(&self, words: &str) -> Command {
        let words: Vec<_> = words.split_whitespace().collect();
        let defaults = DEFAULTS.iter().filter(|(flag, _, takers)| takers.contains(&words[0]) && !words.contains(flag));
        let mut command = self.command(binary());
        command.args(&words).args(defaults.flat_map(|(flag, value, _)| [flag, value]));
        command
    }

    /// Runs [`Self::baton`] to its end.
    pub(crate) fn run(&self, words: &str) -> Ended {
        Process::spawn(&mut self.baton(words)).wait()
    }
}

/// `$BATON`, or else the binary that cargo built with these tests.
pub(crate) fn binary() -> PathBuf {
    path::absolute(env::var_os("BATON").unwrap_or_else(|| env!("CARGO_BIN_EXE_baton").into())).unwrap()
}

/// A path in the repository. A test binary that was built elsewhere finds it from the working folder.
pub(crate) fn repository(path: &str) -> PathBuf {
    let here = env::current_dir().unwrap();
    let root = if here.join("tests/reference").is_dir() { here } else { env!("CARGO_MANIFEST_DIR").into() };
    root.join(path)
}
