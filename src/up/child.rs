//! One supervised process.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::ArgMatches;
use clap::parser::ValueSource;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{self, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use super::ERROR_LINE;
use crate::flags;

/// A child that has not stopped by then is killed.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

/// How to start a child.
#[derive(Clone)]
pub(crate) struct Launch {
    program: PathBuf,
    /// The supervisor's own flags. As variables, each reaches just the roles that take it, and a key stays out of `ps`.
    variables: Vec<(String, OsString)>,
    arguments: Vec<String>,
}

pub(super) struct Child {
    /// Its role, and its rank if it has one.
    name: String,
    process: process::Child,
    /// The child stops when this closes, so it cannot outlive us however we end.
    lifeline: Option<ChildStdin>,
    output: Lines<BufReader<ChildStdout>>,
    /// The error that it has reported so far.
    last_words: Option<String>,
}

impl Launch {
    pub(crate) fn forwarding(matches: &ArgMatches) -> Result<Self> {
        let (_, up) = matches.subcommand().context("there is no command")?;
        let typed = up.ids().map(clap::Id::as_str).filter(|id| up.value_source(id) == Some(ValueSource::CommandLine));
        // Groups of flags have ids too, which are the names of their types.
        let variables = typed
            .filter(|id| id.starts_with(char::is_lowercase))
            .filter_map(|id| Some((flags::variable(id), up.get_raw(id)?.collect::<Vec<_>>().join(",".as_ref()))));
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        Ok(Self { program, variables: variables.collect(), arguments: Vec::new() })
    }

    pub(super) fn with(&self, flags: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let mut launch = self.clone();
        launch.arguments.extend(flags.into_iter().map(|(flag, value)| format!("--{flag}={value}")));
        launch
    }

    /// Sets a variable, unless the user has.
    pub(super) fn default_variable(&mut self, name: &str, value: &str) {
        if std::env::var_os(name).is_none() {
            self.variables.push((name.into(), value.into()));
        }
    }

    pub(super) fn spawn(&self, role: &str) -> Result<Child> {
        let mut process = Command::new(&self.program)
            .args([role, "--supervised"])
            .args(&self.arguments)
            .envs(self.variables.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Ctrl-C then reaches the supervisor alone, which never mistakes it for a crash.
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {} {role}", self.program.display()))?;
        let output = BufReader::new(process.stdout.take().context("a child has no output")?).lines();
        Ok(Child { name: role.into(), lifeline: process.stdin.take(), process, output, last_words: None })
    }
}

impl Child {
    pub(super) fn with_rank(mut self, rank: Option<usize>) -> Self {
        self.name.extend(rank.map(|rank| format!(" rank {rank}")));
        self
    }

    /// The rest of the next line that begins with `prefix`, or why it exited first.
    pub(super) async fn reported(&mut self, prefix: &str) -> Result<String> {
        while let Some(line) = self.next_line().await {
            if let Some(rest) = line.strip_prefix(prefix) {
                return Ok(rest.into());
            }
        }
        bail!(self.died().await)
    }

    /// Waits for it to exit, and says why it did.
    pub(super) async fn died(&mut self) -> String {
        while self.next_line().await.is_some() {}
        let status = self.process.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        let name = &self.name;
        self.last_words
            .take()
            .map_or_else(|| format!("the {name} process ended ({status})"), |why| format!("{name}: {why}"))
    }

    pub(super) fn exited_cleanly(&mut self) -> bool {
        self.process.try_wait().is_ok_and(|status| status.is_some_and(|status| status.success()))
    }

    async fn next_line(&mut self) -> Option<String> {
        let line = self.output.next_line().await.ok()??;
        match &mut self.last_words {
            Some(words) => words.extend(["\n", &line]),
            None => self.last_words = line.strip_prefix(ERROR_LINE).map(String::from),
        }
        Some(line)
    }

    /// Sends it SIGTERM, and says whether it was there to get it.
    pub(super) fn terminate(&self) -> bool {
        let pid = self.process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        pid.is_some_and(|pid| kill_process(pid, Signal::TERM).is_ok())
    }

    /// Asks it to finish its work, and waits until it has. One that overruns its own `drain_timeout` is frozen.
    pub(super) async fn drain(&mut self, drain_timeout: Duration) {
        if self.terminate() {
            drop(timeout(drain_timeout + STOP_PATIENCE, self.died()).await);
        }
    }

    pub(super) async fn stop(&mut self) {
        self.lifeline.take();
        if timeout(STOP_PATIENCE, self.process.wait()).await.is_err() {
            drop(self.process.kill().await);
        }
    }
}
