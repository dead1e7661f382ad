//! RDMA ports, their addresses, and the limit on locked memory.

use baton_engine::Bytes;
use baton_transfer::{Config, Transport};
use baton_verbs::{Choice, Memlock, Options, Port, choose};

use super::{Finding, Verdict};

const REBUILD: &str = "build with --features rdma, as docs/rdma.md describes";

struct Facts {
    ports: Vec<Port>,
    /// What opening the chosen ports gave, in a build that can.
    opened: Option<Result<(), String>>,
    memlock: Memlock,
}

pub(super) fn check(config: &Config) -> Vec<Finding> {
    let is_required = config.transport == Some(Transport::Rdma);
    let options = Options {
        devices: config.rdma_device.clone(),
        gid_index: config.rdma_gid_index,
        pkey_index: config.rdma_pkey_index,
        ..Options::default()
    };
    #[cfg(feature = "rdma")]
    let opened = Some(baton_verbs::Nics::open(&options).map(drop).map_err(|error| error.to_string()));
    #[cfg(not(feature = "rdma"))]
    let opened = None;
    match baton_verbs::ports() {
        Ok(ports) => judge(&Facts { ports, opened, memlock: Memlock::of_this_process() }, &options, is_required),
        Err(error) => vec![Verdict::for_missing(is_required).on("RDMA", error)],
    }
}

fn judge(Facts { ports, opened, memlock }: &Facts, options: &Options, is_required: bool) -> Vec<Finding> {
    let missing = Verdict::for_missing(is_required);
    let is_wanted = is_required || options.devices.is_some() || options.gid_index.is_some();
    if ports.is_empty() {
        let build = if opened.is_some() { "supports" } else { "leaves out" };
        let none = format!("no device, and this build {build} RDMA");
        return vec![match is_wanted {
            true => missing.on("RDMA", format!("{none}; load the NIC's driver, or leave out the RDMA flags")),
            false => Verdict::Ok.on("RDMA", format!("{none}; pages travel between hosts over QUIC")),
        }];
    }
    let choices = choose(ports, options);
    let mut findings = match &choices {
        Ok(choices) => ports.iter().map(|port| judge_port(port, choices)).collect(),
        Err(error) => vec![missing.on("RDMA", error)],
    };
    match opened {
        None => findings.push(missing.on("RDMA", format!("this build cannot use the host's devices; {REBUILD}"))),
        Some(Err(reason)) if choices.is_ok() => findings.push(missing.on("RDMA", reason)),
        Some(_) => {}
    }
    findings.push(judge_memlock(*memlock));
    findings
}

fn judge_port(port: &Port, choices: &[Choice]) -> Finding {
    let (verdict, text) = match choices.iter().find(|choice| choice.device == port.device && choice.port == port.number)
    {
        None => (Verdict::Ok, "and not used".into()),
        Some(Choice { gid, .. }) if gid.is_routable() => (Verdict::Ok, format!("with {gid}")),
        Some(Choice { gid, .. }) => (
            Verdict::Warning,
            format!(
                "but {gid} crosses no router; give its interface an IP address, and leave out --rdma-gid-index or \
                 name a RoCE v2 entry"
            ),
        ),
    };
    verdict.on("RDMA", format!("{port} is {}, {text}", port.state))
}

/// Whether a limit is enough depends on the pool, so a limit is never a failure here.
fn judge_memlock(memlock: Memlock) -> Finding {
    match memlock {
        Memlock::Unlimited => Verdict::Ok.on("memlock", "unlimited"),
        Memlock::Bytes(bytes) => Verdict::Warning.on(
            "memlock",
            format!(
                "{}, and RDMA locks a host pool once for each NIC; raise it with `ulimit -l unlimited` or \
                 LimitMEMLOCK=infinity, or give a container the capability IPC_LOCK",
                Bytes(bytes as usize)
            ),
        ),
    }
}

#[cfg(test)]
mod tests {
    use baton_verbs::{Fabric, Gid};

    use super::*;

    fn port(device: &str, state: &str, address: &str) -> Port {
        let gid = Gid { index: 3, address: address.parse().unwrap(), fabric: Fabric::RoceV2 };
        Port { device: device.into(), number: 1, state: state.into(), gids: vec![gid], place: None }
    }

    fn healthy() -> Facts {
        let ports = vec![port("a", "ACTIVE", "::ffff:10.0.0.1"), port("b", "DOWN", "fe80::1")];
        Facts { ports, opened: Some(Ok(())), memlock: Memlock::Unlimited }
    }

    #[test]
    fn each_port_is_listed_with_the_gid_that_would_be_used() {
        let findings = judge(&healthy(), &Options::default(), true);
        assert_eq!(findings.len(), 3);
        findings[0].assert(Verdict::Ok, "a:1 is ACTIVE, with GID 3 (10.0.0.1, RoCE v2)");
        findings[1].assert(Verdict::Ok, "b:1 is DOWN, and not used");
        findings[2].assert(Verdict::Ok, "unlimited");
    }

    #[test]
    fn unusable_rdma_fails_only_if_it_is_the_named_transport() {
        let no_device = Facts { ports: vec![], ..healthy() };
        judge(&no_device, &Options::default(), false)[0].assert(Verdict::Ok, "over QUIC");
        for (is_required, verdict) in [(false, Verdict::Warning), (true, Verdict::Failure)] {
            let judge = |facts: &Facts, device: &str| {
                judge(facts, &Options { devices: Some(device.into()), ..Options::default() }, is_required)
            };
            judge(&no_device, "a")[0].assert(verdict, "no device");
            judge(&healthy(), "b")[0].assert(verdict, "b:1 is DOWN");
            judge(&Facts { opened: None, ..healthy() }, "a")[2].assert(verdict, "--features rdma");
            judge(&Facts { opened: Some(Err("no driver".into())), ..healthy() }, "a")[2].assert(verdict, "no driver");
        }
    }

    #[test]
    fn a_link_local_gid_and_a_memlock_limit_get_warnings() {
        let facts = Facts { ports: vec![port("a", "ACTIVE", "fe80::1")], memlock: Memlock::Bytes(65_536), ..healthy() };
        let findings = judge(&facts, &Options::default(), true);
        findings[0].assert(Verdict::Warning, "crosses no router");
        findings[1].assert(Verdict::Warning, "ulimit -l unlimited");
    }
}
