//! A child process that cannot outlive its test.

use std::process::{Child, Command, ExitStatus};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait_for;

/// How much of each output is shown when a test fails.
const LOG_LINES_SHOWN: usize = 60;

/// When dropped, it is killed along with its children. If the test is failing, its output is printed.
pub(crate) struct Process {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
        let name = words.join(" ".as_ref()).display().to_string();
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self { name, child, stdout, stderr }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    pub(crate) fn children(&self) -> Vec<u32> {
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| parent(pid) == Some(self.pid())).collect()
    }

    pub(crate) fn stdout(&self) -> String {
        text(&self.stdout)
    }

    /// Its standard error so far.
    pub(crate) fn log(&self) -> String {
        text(&self.stderr)
    }

    /// Polls until there is a value, and fails at once if the process ends first.
    #[track_caller]
    pub(crate) fn wait_for<T>(&self, what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
        let value = wait_for(what, || match (is_alive(self.pid()), poll()) {
            (true, None) => None,
            (_, value) => Some(value),
        });
        let Some(value) = value else { panic!("the process ended during the wait for {what}") };
        value
    }

    /// Waits for a whole line of output that begins with `prefix`, and returns the rest of it.
    #[track_caller]
    pub(crate) fn printed(&self, prefix: &str) -> String {
        let rest = |line: &str| Some(line.trim_start().strip_prefix(prefix)?.strip_suffix('\n')?.to_owned());
        self.wait_for(&format!("a line with {prefix:?}"), || self.stdout().split_inclusive('\n').find_map(rest))
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> Ended {
        let status = wait_for("the process to end", || self.child.try_wait().unwrap());
        Ended { status, stdout: self.stdout(), stderr: self.log() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            // Stopped first, so that a supervisor starts no child after the list is made.
            self.signal(Signal::STOP);
            for child in self.children().into_iter().filter_map(|pid| Pid::from_raw(pid as i32)) {
                _ = kill_process(child, Signal::KILL);
            }
            _ = self.child.kill().and_then(|()| self.child.wait());
        }
        let (stdout, log) = (self.stdout(), self.log());
        let panicked = log.contains(" panicked at ");
        if thread::panicking() || panicked {
            println!("---- {}\n{}\n{}", self.name, tail(&stdout), tail(&log));
        }
        assert!(thread::panicking() || !panicked, "{} panicked", self.name);
    }
}

impl Ended {
    /// The standard output of a command that had to succeed.
    #[track_caller]
    pub(crate) fn success(self) -> String {
        assert!(self.status.success(), "{self:#?}");
        self.stdout
    }

    /// The message of a command that had to fail with exactly one.
    #[track_caller]
    pub(crate) fn only_error(self) -> String {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:#?}");
        let lines = || self.stderr.lines().chain(self.stdout.lines());
        let errors: Vec<_> = lines().filter(|line| line.starts_with("error: ") || line.contains(" ERROR ")).collect();
        assert_eq!(errors.len(), 1, "{self:#?}");
        errors[0].into()
    }
}

/// Signals a process that the test started, or one of that process's children.
pub(crate) fn signal(pid: u32, which: Signal) {
    kill_process(Pid::from_raw(pid as i32).expect("a pid of 0 names a group"), which).unwrap();
}

/// A process that has ended but was not yet reaped counts as gone.
pub(crate) fn is_alive(pid: u32) -> bool {
    parent(pid).is_some()
}

fn parent(pid: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|state| !["Z", "X"].contains(state))?;
    fields.next()?.parse().ok()
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into()
}

fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
}
