//! A router and its workers: all at once by `baton up`, or one by one.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use super::{Client, Ended, Home, Model, Process};

/// Dereferences to a client of its router. Flags are split at spaces, and [`Home::baton`] adds the defaults.
pub(crate) struct Mesh {
    /// `baton up`, or the router.
    pub process: Process,
    pub home: Home,
    client: Client,
    model: PathBuf,
    /// The flags that lead a worker to the directory.
    directory: String,
}

/// Dereferences to its process.
pub(crate) struct Worker {
    pub process: Process,
    /// A client of its own HTTP port.
    pub probes: Client,
}

impl Mesh {
    /// Runs `baton up` until it says that it serves.
    pub(crate) fn up(model: &Model, flags: &str) -> Self {
        let home = Home::new();
        let mut command = home.baton(&format!("up {flags}"));
        let mesh = Self::up_by(command.arg("--model").arg(&model.folder), home);
        Self { model: model.folder.clone(), ..mesh }
    }

    /// Like [`Self::up`], for a command that the test has put together.
    pub(crate) fn up_by(command: &mut Command, home: Home) -> Self {
        let process = Process::spawn(command);
        let line = process.printed("Baton is serving at http://");
        let client = Client::new(line.split_whitespace().next().unwrap().trim_end_matches('.'));
        Self { process, home, client, model: PathBuf::new(), directory: String::new() }
    }

    /// Runs a router with no workers. Those added later use the `--etcd` in its flags, or else `--join` it.
    pub(crate) fn router(model: &Model, flags: &str) -> Self {
        let home = Home::new();
        let process = Process::spawn(home.baton(&format!("router {flags}")).arg("--model").arg(&model.folder));
        let client = Client::new(&process.printed("http address: "));
        let words: Vec<_> = flags.split_whitespace().collect();
        let etcd: Vec<_> = words.windows(2).filter(|pair| pair[0].starts_with("--etcd")).flatten().copied().collect();
        let directory = match etcd.is_empty() {
            true => format!("--join {}", process.printed("mesh address: ")),
            false => etcd.join(" "),
        };
        Self { process, home, client, model: model.folder.clone(), directory }
    }

    /// Adds a worker to [`Self::router`], and waits until the router lists it.
    pub(crate) fn worker(&self, role: &str, flags: &str) -> Worker {
        self.worker_by(self.worker_command(role, flags).arg("--model").arg(&self.model))
    }

    /// The command of a worker for this mesh, still without `--model`.
    pub(crate) fn worker_command(&self, role: &str, flags: &str) -> Command {
        self.home.baton(&format!("{role} {} {flags}", self.directory))
    }

    /// Like [`Self::worker`], for a command that the test has put together.
    pub(crate) fn worker_by(&self, command: &mut Command) -> Worker {
        let process = Process::spawn(command);
        let probes = Client::new(&process.printed("http address: "));
        let listed = || self.status().into_iter().find(|worker| worker.pid == process.pid());
        process.wait_for("the router to list the worker", listed);
        Worker { process, probes }
    }

    /// Runs a client command, such as `status`, against the router.
    pub(crate) fn run(&self, words: &str) -> Ended {
        self.home.run(&format!("{words} --url {}", self.url))
    }
}

impl Deref for Mesh {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Deref for Worker {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
