//! What QUIC needs of the host: an address of its own, large socket buffers and large packets.

use std::cmp::Reverse;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use baton_engine::Bytes;

use super::{Finding, Verdict};
use crate::flags::MeshFlags;

/// What a mesh socket asks for in each direction.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// QUIC's smallest packet, with IPv6's and UDP's headers.
const MTU_MIN: usize = 1248;
/// The mesh's largest packet, likewise.
const MTU_WANTED: usize = 6548;

pub(super) fn check(mesh: &MeshFlags) -> Vec<Finding> {
    let limit = |name| (name, number(&format!("/proc/sys/net/core/{name}")));
    vec![judge_buffers(["rmem_max", "wmem_max"].map(limit)), check_address(mesh)]
}

fn judge_buffers(limits: [(&str, Option<usize>); 2]) -> Finding {
    let wanted = Bytes(SOCKET_BUFFER_BYTES);
    let (mut found, mut settings) = (Vec::new(), Vec::new());
    for (name, limit) in limits.into_iter().filter(|(_, limit)| *limit < Some(SOCKET_BUFFER_BYTES)) {
        // Older kernels show these only outside containers.
        found.push(format!("{name} is {}", limit.map_or("hidden here".into(), |bytes| Bytes(bytes).to_string())));
        settings.push(format!("net.core.{name}={SOCKET_BUFFER_BYTES}"));
    }
    if found.is_empty() {
        return Verdict::Ok.on("UDP", format!("sockets can have buffers of {wanted}"));
    }
    let (found, settings) = (found.join(" and "), settings.join(" "));
    let text = format!("{found}, and below {wanted} bursts of pages lose packets; on the host, `sysctl -w {settings}`");
    Verdict::Warning.on("UDP", text)
}

fn check_address(mesh: &MeshFlags) -> Finding {
    let bind = mesh.mesh_bind.ip().to_canonical();
    // Any port will do: the one in the flag may belong to a worker that is running.
    if let Err(cause) = UdpSocket::bind((bind, 0)) {
        return Verdict::Failure.on("address", format!("cannot bind {bind}: {cause}; check --mesh-bind"));
    }
    let address = if bind.is_unspecified() { mesh.advertise_address.unwrap_or(bind).to_canonical() } else { bind };
    let table = |name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    let interface = match address {
        IpAddr::V4(address) => ipv4_interface(&table("route"), address),
        IpAddr::V6(address) => ipv6_interface(&table("if_inet6"), address),
    };
    let with_mtu = |name: String| number(&format!("/sys/class/net/{name}/mtu")).map(|mtu| (name, mtu));
    judge_address(address, interface.and_then(with_mtu))
}

fn judge_address(address: IpAddr, interface: Option<(String, usize)>) -> Finding {
    if address.is_unspecified() {
        return Verdict::Failure.on("address", baton_mesh::BindError::Wildcard(address));
    }
    if address.is_loopback() {
        return Verdict::Ok.on("MTU", "the mesh is on loopback; give --mesh-bind to check a network between hosts");
    }
    let Some((name, mtu)) = interface else {
        return Verdict::Warning.on("MTU", format!("no interface was found for {address}; check `ip address`"));
    };
    let found = format!("{mtu} on {name}, for {address}");
    let mend = format!("if the network carries jumbo frames, `ip link set {name} mtu 9000`");
    match mtu {
        ..MTU_MIN => {
            Verdict::Failure.on("MTU", format!("{found}, is too small for QUIC; raise it to {MTU_MIN} or more"))
        }
        MTU_MIN..MTU_WANTED => Verdict::Warning.on("MTU", format!("{found}, slows QUIC down; {mend}")),
        _ => Verdict::Ok.on("MTU", found),
    }
}

/// The interface of the narrowest route that covers the address, given `/proc/net/route`.
fn ipv4_interface(routes: &str, address: Ipv4Addr) -> Option<String> {
    // The table shows each address as the number that its bytes make in this host's order.
    let address = u32::from_ne_bytes(address.octets());
    let covering = routes.lines().filter_map(|line| {
        let [name, network, _, _, _, _, metric, mask, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (network, mask) = (u32::from_str_radix(network, 16).ok()?, u32::from_str_radix(mask, 16).ok()?);
        (address & mask == network).then_some((mask.count_ones(), Reverse(metric.parse::<u32>().ok()?), name))
    });
    covering.max().map(|(_, _, name)| name.into())
}

/// The interface that has the address, given `/proc/net/if_inet6`.
fn ipv6_interface(addresses: &str, address: Ipv6Addr) -> Option<String> {
    let digits = format!("{:032x}", address.to_bits());
    Some(addresses.lines().find(|line| line.starts_with(&digits))?.split_whitespace().last()?.into())
}

fn number(file: &str) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_for_small_buffers_names_only_those_that_are_small() {
        let judge = |receive, send| judge_buffers([("rmem_max", receive), ("wmem_max", send)]);
        judge(Some(8 << 20), Some(1 << 30)).assert(Verdict::Ok, "8");
        judge(Some(1 << 30), Some(212_992)).assert(Verdict::Warning, "`sysctl -w net.core.wmem_max=8388608`");
        judge(None, None).assert(Verdict::Warning, "rmem_max is hidden here and wmem_max");
    }

    #[test]
    fn an_mtu_is_too_small_slow_or_fine() {
        let judge = |address: &str, mtu| judge_address(address.parse().unwrap(), Some(("eth1".into(), mtu)));
        judge("10.0.0.1", 1200).assert(Verdict::Failure, "too small");
        judge("10.0.0.1", 1500).assert(Verdict::Warning, "ip link set eth1 mtu 9000");
        judge("10.0.0.1", 9000).assert(Verdict::Ok, "9000 on eth1");
        judge("127.0.0.1", 1500).assert(Verdict::Ok, "loopback");
        judge("0.0.0.0", 9000).assert(Verdict::Failure, "--advertise-address");
    }

    #[test]
    fn an_address_is_traced_to_its_interface() {
        let route = |name: &str, network: [u8; 4], mask: [u8; 4], metric: u32| {
            let [network, mask] = [network, mask].map(u32::from_ne_bytes);
            format!("{name}\t{network:08X}\t00000000\t0001\t0\t0\t{metric}\t{mask:08X}\t0\t0\t0\n")
        };
        let routes = [
            "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n".into(),
            route("eth0", [0; 4], [0; 4], 100),
            route("wlan0", [0; 4], [0; 4], 600),
            route("eth1", [10, 1, 0, 0], [255, 255, 0, 0], 700),
        ];
        assert_eq!(ipv4_interface(&routes.concat(), [10, 1, 2, 3].into()).unwrap(), "eth1");
        assert_eq!(ipv4_interface(&routes.concat(), [10, 2, 2, 3].into()).unwrap(), "eth0");

        let addresses = "00000000000000000000000000000001 01 80 10 80       lo\n\
                         20010db8000000000000000000000007 02 40 00 80     eth1\n";
        assert_eq!(ipv6_interface(addresses, "2001:db8::7".parse().unwrap()).unwrap(), "eth1");
        assert_eq!(ipv6_interface(addresses, "2001:db8::8".parse().unwrap()), None);
    }
}
