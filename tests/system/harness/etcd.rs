//! A real etcd, from the `PATH`.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use super::{Client, Home, Process};

pub(crate) struct Etcd {
    pub process: Process,
    address: SocketAddr,
    home: Home,
}

impl Etcd {
    pub(crate) fn start() -> Self {
        Self::start_at(free_address())
    }

    pub(crate) fn start_at(address: SocketAddr) -> Self {
        Self::start_in(Home::new(), address)
    }

    /// Kills it if it still runs, and starts it again with its data.
    pub(crate) fn restart(self) -> Self {
        drop(self.process);
        Self::start_in(self.home, self.address)
    }

    /// Likewise, but with none of its data.
    pub(crate) fn wipe(self) -> Self {
        drop(self.process);
        Self::start_at(self.address)
    }

    /// What to add to a router's flags.
    pub(crate) fn flag(&self) -> String {
        format!("--etcd http://{}", self.address)
    }

    fn start_in(home: Home, address: SocketAddr) -> Self {
        let (client, peer) = (Client::new(&address.to_string()), format!("http://{}", free_address()));
        let process = Process::spawn(
            home.command("etcd")
                .args(["--listen-client-urls", &client.url, "--advertise-client-urls", &client.url])
                .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
                .args(["--initial-cluster", &format!("default={peer}"), "--data-dir", "data"]),
        );
        process.wait_for("etcd to be healthy", || client.passes("/health").then_some(()));
        Self { process, address, home }
    }
}

/// On a loopback address of its own, where nothing else takes the port before a server does.
pub(crate) fn free_address() -> SocketAddr {
    let [a, b, c, ..] = RandomState::new().hash_one(()).to_le_bytes();
    TcpListener::bind((Ipv4Addr::new(127, a | 1, b, c % 254 + 1), 0)).unwrap().local_addr().unwrap()
}
