//! One supervised process.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::ArgMatches;
use clap::parser::ValueSource;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader, Split};
use tokio::process::{self, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use super::{ERROR_LINE, HEARTBEAT_INTERVAL, HEARTBEAT_LINE, REPORT_LINES};
use crate::flags;

/// A child that has not stopped by then is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// A child that misses its heartbeats for this much longer than `--peer-timeout` is frozen, and is killed. By then its
/// peers have long moved on, and a mere pause would have cost less than loading the weights again.
const FROZEN_TIMEOUT: Duration = Duration::from_secs(20);

/// How to start a child.
#[derive(Clone)]
pub(crate) struct Launch {
    program: PathBuf,
    /// The supervisor's own flags. As variables, each reaches just the roles that take it, and a key stays out of `ps`.
    variables: Vec<(String, OsString)>,
    arguments: Vec<String>,
    frozen_after: Duration,
}

pub(super) struct Child {
    /// Its role, and its rank if it has one.
    name: String,
    process: process::Child,
    /// The child stops when this closes, so it cannot outlive us however we end.
    lifeline: Option<ChildStdin>,
    output: Split<BufReader<ChildStdout>>,
    /// How long we have listened to it in vain. Time in which we were suspended ourselves does not count.
    silence: Duration,
    frozen_after: Duration,
    /// The error that it has reported so far.
    last_words: Option<String>,
}

impl Launch {
    pub(crate) fn forwarding(matches: &ArgMatches, peer_timeout: Duration) -> Result<Self> {
        let (name, given) = matches.subcommand().context("there is no command")?;
        let mut parser = flags::command();
        parser.build();
        let mut variables = Vec::new();
        for arg in parser.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments) {
            let id = arg.get_id().as_str();
            // `--help` has no value. A key goes along even from the environment, where it may have vLLM's name.
            if let (Some(flag), Ok(Some(values))) = (arg.get_long(), given.try_get_raw(id))
                && (given.value_source(id) == Some(ValueSource::CommandLine) || id == "api_key")
            {
                let separator = OsString::from(arg.get_value_delimiter().unwrap_or('\n').to_string());
                variables.push((flags::variable(flag), values.collect::<Vec<_>>().join(&separator)));
            }
        }
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        Ok(Self { program, variables, arguments: Vec::new(), frozen_after: peer_timeout + FROZEN_TIMEOUT })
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
        let output = BufReader::new(process.stdout.take().context("a child has no output")?).split(b'\n');
        Ok(Child {
            name: role.into(),
            lifeline: process.stdin.take(),
            process,
            output,
            silence: Duration::ZERO,
            frozen_after: self.frozen_after,
            last_words: None,
        })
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

    /// `None` once it has closed its output, or has been killed for being frozen.
    async fn next_line(&mut self) -> Option<String> {
        loop {
            let Ok(line) = timeout(HEARTBEAT_INTERVAL, self.output.next_segment()).await else {
                self.silence += HEARTBEAT_INTERVAL;
                if self.silence >= self.frozen_after {
                    self.last_words = Some(format!("it was frozen for {} s, and was killed", self.silence.as_secs()));
                    drop(self.process.start_kill());
                    return None;
                }
                continue;
            };
            self.silence = Duration::ZERO;
            let line = String::from_utf8_lossy(&line.ok()??).into_owned();
            if line == HEARTBEAT_LINE {
                continue;
            }
            if let Some(words) = &mut self.last_words {
                words.extend(["\n", &line]);
            } else if let Some(error) = line.strip_prefix(ERROR_LINE) {
                self.last_words = Some(error.into());
            } else if REPORT_LINES.iter().any(|start| line.starts_with(start)) {
                return Some(line);
            } else if line.contains("NCCL WARN") {
                tracing::warn!("{}: {line}", self.name);
            } else if !line.trim().is_empty() {
                // Libraries such as NCCL log to standard output.
                tracing::info!("{}: {line}", self.name);
            }
        }
    }

    /// Sends it SIGTERM, and says whether it was there to get it.
    pub(super) fn terminate(&self) -> bool {
        let pid = self.process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        pid.is_some_and(|pid| kill_process(pid, Signal::TERM).is_ok())
    }

    /// Asks it to finish its work, and waits until it has. One that overruns its own `drain_timeout` is frozen.
    pub(super) async fn drain(&mut self, drain_timeout: Duration) {
        if self.terminate() {
            drop(timeout(drain_timeout + STOP_TIMEOUT, self.died()).await);
        }
    }

    pub(super) async fn stop(&mut self) {
        self.lifeline.take();
        if timeout(STOP_TIMEOUT, self.process.wait()).await.is_err() {
            drop(self.process.kill().await);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[tokio::test]
    async fn a_librarys_output_reaches_the_log_and_hides_no_report() {
        let folder = tempfile::tempdir().unwrap();
        let (program, log) = (folder.path().join("child"), folder.path().join("log"));
        let script = "#!/bin/sh\nprintf 'host NCCL WARN no route \\377\\nalive\\nhttp address: here\\n'\n";
        std::fs::write(&program, script).unwrap();
        std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o700)).unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(std::fs::File::create(&log).unwrap()).finish();
        let _logging = tracing::subscriber::set_default(subscriber);

        let launch = Launch { program, variables: Vec::new(), arguments: Vec::new(), frozen_after: Duration::MAX };
        assert_eq!(launch.spawn("decode").unwrap().reported(crate::up::HTTP_LINE).await.unwrap(), "here");
        let log = std::fs::read_to_string(log).unwrap();
        assert!(log.contains("decode: host NCCL WARN no route") && log.lines().count() == 1, "{log}");
    }
}
