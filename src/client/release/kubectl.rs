//! Runs the user's own `kubectl`, so that their context, credentials and plugins apply.

use std::io::{self, BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use crate::client::printable;

/// For one call. It leaves time for a credential plugin to have somebody log in.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// Of either output. A list of a thousand pods is well under it.
const OUTPUT_BYTES_MAX: u64 = 64 << 20;

pub(super) struct Kubectl {
    /// Without one, that of the user's context.
    pub namespace: Option<String>,
}

/// A running `kubectl`, which ends when this is dropped.
pub(in crate::client) struct Running(Child);

/// All of an output, once it has ended.
type Whole = Receiver<io::Result<Vec<u8>>>;

impl Kubectl {
    /// Returns what the command printed.
    pub(super) fn run(&self, arguments: &[&str], timeout: Duration) -> Result<String> {
        let (mut running, output, complaints) = self.start(arguments)?;
        let Ok(output) = read_all(output).recv_timeout(timeout) else {
            bail!("`kubectl {}` did not finish within {} s", arguments[0], timeout.as_secs());
        };
        let output = output?;
        if !running.0.wait()?.success() {
            return Err(failure(&complaints));
        }
        Ok(String::from_utf8_lossy(&output).into())
    }

    /// Makes a port of one of a workload's pods reachable on this host's loopback.
    pub(super) fn forward(&self, workload: &str, port: u16) -> Result<(SocketAddr, Running)> {
        let (running, output, complaints) =
            self.start(&["port-forward", "--address=127.0.0.1", workload, &format!(":{port}")])?;
        let (found, address) = mpsc::sync_channel(1);
        // It goes on to print a line for each connection, and would stall if nobody read them.
        thread::spawn(move || {
            let lines = BufReader::new(output).lines().map_while(Result::ok);
            for address in
                lines.filter_map(|line| line.strip_prefix("Forwarding from ")?.split(' ').next()?.parse().ok())
            {
                _ = found.try_send(address);
            }
        });
        match address.recv_timeout(CALL_TIMEOUT) {
            Ok(address) => Ok((address, running)),
            Err(RecvTimeoutError::Disconnected) => Err(failure(&complaints)),
            Err(RecvTimeoutError::Timeout) => {
                bail!("`kubectl port-forward` did not start within {} s", CALL_TIMEOUT.as_secs())
            }
        }
    }

    fn start(&self, arguments: &[&str]) -> Result<(Running, ChildStdout, Whole)> {
        let mut child = Command::new("kubectl")
            .args(self.namespace.iter().map(|namespace| format!("--namespace={namespace}")))
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("--release needs kubectl on the PATH")?;
        let (output, complaints) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        Ok((Running(child), output, read_all(complaints)))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn read_all(output: impl Read + Send + 'static) -> Whole {
    let (done, bytes) = mpsc::sync_channel(1);
    thread::spawn(move || {
        let mut bytes = Vec::new();
        done.send(output.take(OUTPUT_BYTES_MAX).read_to_end(&mut bytes).map(|_| bytes))
    });
    bytes
}

fn failure(complaints: &Whole) -> anyhow::Error {
    let complaints = complaints.recv_timeout(CALL_TIMEOUT).ok().and_then(Result::ok).unwrap_or_default();
    anyhow!(cause(&String::from_utf8_lossy(&complaints)))
}

/// The line that says what went wrong. Logs and warnings come before it, and `kubectl exec` adds one after it.
fn cause(complaints: &str) -> String {
    let mut lines = complaints.lines().map(str::trim).filter(|line| !line.is_empty());
    let (speaker, line) = match lines.next_back() {
        Some(last) if last.starts_with("command terminated") => ("", lines.next_back().unwrap_or(last)),
        last => ("kubectl: ", last.unwrap_or("it failed without a message")),
    };
    printable(&format!("{speaker}{}", line.trim_start_matches("error: ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_picked_out_of_what_kubectl_prints() {
        assert_eq!(cause("E0101 memcache.go:265] retrying\nerror: no route\n"), "kubectl: no route");
        assert_eq!(cause("error: no such worker\ncommand terminated with exit code 1\n"), "no such worker");
        assert_eq!(cause(""), "kubectl: it failed without a message");
    }
}
