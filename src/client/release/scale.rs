//! Scaling a role of a release. Kubernetes picks the pods that go, and its SIGTERM drains them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{CALL_TIMEOUT, Release, kind, reference, text};
use crate::client::printable;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The list of a workload's owners is reordered when its controller writes, which can spoil an attempt.
const DISOWN_ATTEMPTS: usize = 3;

impl Release {
    /// Returns once exactly `count` replicas are left, and all of their pods are ready.
    pub(in crate::client) fn scale(&self, role: &str, count: usize, patience: Duration) -> Result<()> {
        let workload = self.workload(role)?;
        let kind = kind(&workload);
        if let Some(autoscaler) = self.autoscaler(&workload) {
            writeln!(io::stderr(), "warning: {}", printable(&autoscaler))?;
        }
        self.kubectl.run(&["scale", &reference(&workload), &format!("--replicas={count}")], CALL_TIMEOUT)?;
        let disown = || self.disown_count(&kind, role);
        if let Err(error) = (1..DISOWN_ATTEMPTS).fold(disown(), |outcome, _| outcome.or_else(|_| disown())) {
            writeln!(io::stderr(), "warning: a later change of {role}.replicas will need --force-conflicts: {error}")?;
        }
        self.wait(&kind, role, count, patience)?;

        let pods = if role == "router" { "routers".into() } else { format!("{role} workers") };
        let effect = if count == 0 && !["prefill", "encode"].contains(&role) {
            ". The release answers no request without one"
        } else {
            ""
        };
        Ok(writeln!(io::stdout(), "{pods}: {count}{effect}")?)
    }

    /// Says what will undo a change of the count, if anything.
    fn autoscaler(&self, workload: &Value) -> Option<String> {
        let (metadata, undo) = (&workload["metadata"], "sets this count, and will undo the change");
        if let Some(name) = metadata["annotations"]["baton/scaled-object"].as_str() {
            return Some(format!("KEDA's ScaledObject {name} {undo}. Set the role's autoscaling.minReplicas instead"));
        }
        let targets_it = |autoscaler: &Value| {
            let target = &autoscaler["spec"]["scaleTargetRef"];
            target["kind"] == workload["kind"] && target["name"] == metadata["name"]
        };
        match self.list(&["horizontalpodautoscalers"]) {
            Ok(all) => {
                let name = all.into_iter().find(targets_it)?["metadata"]["name"].take();
                Some(format!("the HorizontalPodAutoscaler {} {undo}. Set its minReplicas instead", text(&name)))
            }
            Err(error) => Some(format!("cannot tell whether an autoscaler will undo the change: {error}")),
        }
    }

    /// Kubernetes records who set `replicas`, and would then refuse Helm another number, as in a rollback.
    fn disown_count(&self, kind: &str, role: &str) -> Result<()> {
        let workload = self.list(&[kind, &self.selector(role), "--show-managed-fields"])?.pop();
        let workload = workload.with_context(|| self.missing())?;
        let mut owners = items(&workload["metadata"]["managedFields"]).enumerate();
        let is_ours = |owner: &Value| owner["manager"] == "kubectl" && owner["subresource"] == "scale";
        let Some((index, owner)) = owners.find(|(_, owner)| is_ours(owner)) else { return Ok(()) };
        let path = format!("/metadata/managedFields/{index}");
        let patch = json!([{"op": "test", "path": path, "value": owner}, {"op": "remove", "path": path}]);
        let arguments = ["patch", &reference(&workload), "--type=json", &format!("--patch={patch}")];
        self.kubectl.run(&arguments, CALL_TIMEOUT).map(drop)
    }

    fn wait(&self, kind: &str, role: &str, count: usize, patience: Duration) -> Result<()> {
        let (started, mut shown) = (Instant::now(), String::new());
        loop {
            let objects = self.list(&[&format!("{kind},pods"), &self.selector(role)])?;
            let workload = objects.iter().find(|object| object["kind"] != "Pod");
            let workload = workload.with_context(|| self.missing())?;
            let wanted = &workload["spec"]["replicas"];
            ensure!(*wanted == count, "an autoscaler or another person has since set the count to {wanted}");

            let pods = objects.iter().filter(|object| object["kind"] == "Pod");
            let pods_each = workload["spec"]["leaderWorkerTemplate"]["size"].as_u64().unwrap_or(1) as usize;
            let Some(progress) = progress(workload, pods, count * pods_each) else { return Ok(()) };
            ensure!(started.elapsed() < patience, "the count is set, but --timeout has passed with {progress}");
            if progress != shown {
                writeln!(io::stderr(), "{progress}")?;
                shown = progress;
            }
            sleep(POLL_INTERVAL);
        }
    }
}

/// What is still to happen, or nothing.
fn progress<'a>(workload: &Value, pods: impl Iterator<Item = &'a Value>, count: usize) -> Option<String> {
    let (mut ready, mut others) = (0, BTreeMap::<String, usize>::new());
    // An evicted pod stays listed, but has no process.
    for pod in pods.filter(|pod| !matches!(text(&pod["status"]["phase"]), "Failed" | "Succeeded")) {
        match hindrance(pod) {
            None => ready += 1,
            Some(hindrance) => *others.entry(hindrance).or_default() += 1,
        }
    }
    if ready == count && others.is_empty() {
        return None;
    }
    let mut parts = vec![format!("{ready} of {count} ready")];
    parts.extend(others.iter().map(|(hindrance, pods)| format!("{pods} {hindrance}")));
    parts.extend(condition(workload, "ReplicaFailure", "True").map(|failure| text(&failure["message"]).into()));
    Some(printable(&parts.join(", ")))
}

/// Why a pod does not count as ready.
fn hindrance(pod: &Value) -> Option<String> {
    if !pod["metadata"]["deletionTimestamp"].is_null() {
        return Some("draining".into());
    }
    if condition(pod, "Ready", "True").is_some() {
        return None;
    }
    if let Some(unscheduled) = condition(pod, "PodScheduled", "False") {
        return Some(format!("without a node ({})", text(&unscheduled["message"])));
    }
    let status = &pod["status"];
    let containers = items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
    let mut reasons = containers.filter_map(|container| container["state"]["waiting"]["reason"].as_str());
    Some(reasons.next().map_or("starting".into(), |reason| format!("in {reason}")))
}

fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == kind && condition["status"] == status)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_names_what_holds_each_pod_up() {
        let status = |status| json!({"status": status});
        let ready = status(json!({"conditions": [{"type": "Ready", "status": "True"}]}));
        let evicted = status(json!({"phase": "Failed"}));
        assert_eq!(progress(&Value::Null, [&ready, &evicted].into_iter(), 1), None);

        let homeless =
            status(json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "no GPU"}]}));
        let crashing = status(json!({"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}));
        let refused = status(json!({"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "quota"}]}));
        assert_eq!(
            progress(&refused, [&ready, &homeless, &homeless, &crashing].into_iter(), 5).unwrap(),
            "1 of 5 ready, 1 in CrashLoopBackOff, 2 without a node (no GPU), quota"
        );
    }
}
