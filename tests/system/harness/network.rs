//! Several hosts on one machine: network namespaces joined by a bridge. It needs root and iproute2.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::Command;
use std::{panic, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::Process;

/// The bridge has a namespace of its own, so the machine's network is never touched.
const SWITCH: &str = "switch";

/// Its namespaces are deleted when it is dropped.
pub(crate) struct Network {
    prefix: String,
    hosts: Vec<&'static str>,
}

impl Network {
    /// Each host gets an `eth0`. The switch's end of that link has the host's name.
    pub(crate) fn new(hosts: &[&'static str]) -> Self {
        let prefix = format!("baton-test-{:08x}", RandomState::new().hash_one(()) as u32);
        let network = Self { prefix, hosts: hosts.into() };
        ip(&format!("netns add {}", network.namespace(SWITCH)));
        network.ip(SWITCH, "link add name lan up type bridge");
        for host in hosts {
            let namespace = network.namespace(host);
            ip(&format!("netns add {namespace}"));
            network.ip(SWITCH, &format!("link add name {host} type veth peer name eth0 netns {namespace}"));
            network.ip(SWITCH, &format!("link set dev {host} master lan up"));
            network.ip(host, &format!("address add {}/24 dev eth0", network.address(host)));
            network.ip(host, "link set dev eth0 up");
            network.ip(host, "link set dev lo up");
        }
        network
    }

    /// From the range that is reserved for documentation.
    pub(crate) fn address(&self, host: &str) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, 1 + self.hosts.iter().position(|name| *name == host).unwrap() as u8)
    }

    /// Runs `ip` on a host, such as `link set dev eth0 down`.
    pub(crate) fn ip(&self, host: &str, words: &str) {
        ip(&format!("-n {} {words}", self.namespace(host)));
    }

    /// The sockets, threads and processes that `work` makes belong to this host.
    pub(crate) fn on<T: Send>(&self, host: &str, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/var/run/netns/{}", self.namespace(host))).unwrap();
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    fn namespace(&self, host: &str) -> String {
        format!("{}-{host}", self.prefix)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for host in self.hosts.iter().chain([&SWITCH]) {
            _ = Command::new("ip").args(["netns", "delete", &self.namespace(host)]).output();
        }
    }
}

fn ip(words: &str) {
    Process::spawn(Command::new("ip").args(words.split_whitespace())).wait().success();
}
