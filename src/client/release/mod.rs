//! `--release`: a mesh that the Helm chart installed.
//!
//! A user's text reaches `kubectl` only after `--option=` or `--`, and never through a shell.

mod kubectl;
mod scale;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::Value;

pub(super) use kubectl::Running;
use kubectl::{CALL_TIMEOUT, Kubectl};

use super::printable;

/// Where the chart's routers serve HTTP.
const ROUTER_PORT: u16 = 8000;
/// The longest value of a label, and the longest namespace.
const NAME_BYTES_MAX: usize = 63;

#[derive(Args)]
pub(super) struct ReleaseFlags {
    /// A Helm release to reach through kubectl, instead of --url
    #[arg(long, value_name = "NAME", value_parser = name, conflicts_with = "url")]
    release: Option<String>,
    /// The release's namespace [default: that of kubectl's context]
    #[arg(long, short, value_parser = name, requires = "release")]
    namespace: Option<String>,
}

pub(super) struct Release {
    name: String,
    kubectl: Kubectl,
}

impl ReleaseFlags {
    pub(super) fn release(&self) -> Option<Release> {
        Some(Release { name: self.release.clone()?, kubectl: Kubectl { namespace: self.namespace.clone() } })
    }
}

impl Release {
    /// A URL on loopback that leads to one of the routers for as long as the second value lives.
    pub(super) fn forward(&self) -> Result<(String, Running)> {
        let routers = self.workload("router")?;
        let probe = &routers["spec"]["template"]["spec"]["containers"][0]["readinessProbe"];
        let scheme = if probe["httpGet"]["scheme"] == "HTTPS" { "https" } else { "http" };
        let (address, running) = self.kubectl.forward(&reference(&routers), ROUTER_PORT)?;
        Ok((format!("{scheme}://{address}"), running))
    }

    /// Runs `baton COMMAND OPERANDS` in a router's pod, which has the mesh secret and a route to the workers.
    pub(super) fn order(&self, command: &str, operands: &[&str]) -> Result<()> {
        let routers = self.workload("router")?;
        // An order may take as long as a drain, which the chart's grace period covers.
        let grace = routers["spec"]["template"]["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(0);
        let words = command.split(' ').chain(["--"]).chain(operands.iter().copied());
        self.exec(&routers, &Vec::from_iter(words), Duration::from_secs(grace))
    }

    /// Likewise, with options of the form `--NAME=VALUE`, for a command that has its own limit on its time.
    pub(super) fn order_within(
        &self,
        command: &str,
        options: impl Iterator<Item = String>,
        limit: Duration,
    ) -> Result<()> {
        let options = Vec::from_iter(options);
        let words = [command].into_iter().chain(options.iter().map(String::as_str));
        self.exec(&self.workload("router")?, &Vec::from_iter(words), limit)
    }

    fn exec(&self, routers: &Value, words: &[&str], limit: Duration) -> Result<()> {
        let routers = reference(routers);
        let arguments = [&["exec", &routers, "--container=baton", "--", "baton"], words].concat();
        let report = self.kubectl.run(&arguments, CALL_TIMEOUT.saturating_add(limit))?;
        Ok(io::stdout().write_all(printable(&report).as_bytes())?)
    }

    /// What runs a role: a Deployment or, for groups that span nodes, a LeaderWorkerSet. Few clusters know that kind.
    fn workload(&self, role: &str) -> Result<Value> {
        let selector = self.selector(role);
        match self.list(&["deployments", &selector])?.pop() {
            Some(deployment) => Some(deployment),
            None => match self.list(&["leaderworkersets", &selector]) {
                Err(error) if error.to_string().contains("doesn't have a resource type") => None,
                sets => sets?.pop(),
            },
        }
        .with_context(|| self.missing())
    }

    fn missing(&self) -> String {
        let place = self
            .kubectl
            .namespace
            .as_ref()
            .map_or("kubectl's current namespace".into(), |name| format!("namespace {name}"));
        format!(
            "there is no Baton release named {} in {place}; `helm list --all-namespaces` shows those there are",
            self.name
        )
    }

    fn selector(&self, role: &str) -> String {
        let labels = [("name", "baton"), ("instance", &self.name), ("component", role)];
        format!("--selector={}", labels.map(|(label, value)| format!("app.kubernetes.io/{label}={value}")).join(","))
    }

    fn list(&self, what: &[&str]) -> Result<Vec<Value>> {
        let list = self.kubectl.run(&[&["get", "--output=json"], what].concat(), CALL_TIMEOUT)?;
        let items = serde_json::from_str(&list).and_then(|mut list: serde_json::Map<_, _>| {
            serde_json::from_value(list.remove("items").unwrap_or_default())
        });
        items.context("`kubectl get` printed no list")
    }
}

fn kind(workload: &Value) -> String {
    text(&workload["kind"]).to_lowercase()
}

fn reference(workload: &Value) -> String {
    format!("{}/{}", kind(workload), text(&workload["metadata"]["name"]))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Refuses what Kubernetes would, and with it anything that could add to a label selector.
fn name(text: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_name = text.len() <= NAME_BYTES_MAX
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || c == '-' || c == '.');
    let expected =
        || format!("expected up to {NAME_BYTES_MAX} lower-case letters and digits, with - or . between them");
    is_name.then(|| text.into()).ok_or_else(expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_can_be_neither_an_option_nor_a_selector() {
        for good in ["a", "llm-v2.1", "7b"] {
            assert_eq!(name(good).as_deref(), Ok(good));
        }
        for bad in ["", "--all", "a-", "a,b=c", "a b", "Llm", &"a".repeat(64)] {
            assert!(name(bad).is_err(), "{bad}");
        }
    }
}
