//! Which ports to use, and which of each one's addresses.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use crate::handshake::LANES_MAX;
use crate::ports::{SYSFS, place_of, port_under};
use crate::{Error, Fabric, Gid, Port, Result};

/// Deeper queues only cost locked memory: a NIC works on a few dozen reads at a time.
pub(crate) const QUEUE_DEPTHS: RangeInclusive<u32> = 1..=4096;
/// Two devices that share a host bridge and a root port are behind one PCIe switch.
const ONE_SWITCH_DEPTH: usize = 2;

#[derive(Clone, Debug)]
pub struct Options {
    /// Devices or ports, such as `mlx5_0,mlx5_1:2`. Otherwise all that are usable.
    pub devices: Option<String>,
    /// Otherwise each port's most routable address.
    pub gid_index: Option<u8>,
    /// Such as `0000:3b:00.0`.
    pub gpu_pci: Option<String>,
    /// Whether to use every one of those ports, and not just the nearest to the GPU.
    pub every_port: bool,
    /// For the global route header. On RoCE it becomes the IP header's DSCP and ECN bits.
    pub traffic_class: u8,
    pub service_level: u8,
    pub pkey_index: u16,
    /// The most reads outstanding on one lane.
    pub queue_depth: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            devices: None,
            gid_index: None,
            gpu_pci: None,
            every_port: false,
            traffic_class: 0,
            service_level: 0,
            pkey_index: 0,
            queue_depth: 256,
        }
    }
}

/// A port to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub device: String,
    pub port: u8,
    pub gid: Gid,
    /// Its place among the host's ports. Like hosts cable the same place to the same rail.
    pub rail: u8,
    /// Whether it is behind one PCIe switch with the GPU. Between others, direct reads are slow or do not work.
    pub is_beside_gpu: bool,
}

impl Choice {
    /// The same port as it is now. An interface that goes down or gets another address changes its table of GIDs.
    pub(crate) fn again(&self, gid_index: Option<u8>) -> Result<Self> {
        let port = port_under(Path::new(SYSFS), &self.device, self.port)?;
        Ok(Self { gid: usable([&port], gid_index)?[0].1, ..self.clone() })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{} {}", self.device, self.port, self.gid)
    }
}

/// At least one of `ports`, or the reason why none will do.
pub fn choose(ports: &[Port], options: &Options) -> Result<Vec<Choice>> {
    let gpu = options.gpu_pci.as_deref().and_then(|address| place_of(Path::new(SYSFS), address));
    choose_near(ports, options, gpu.as_deref())
}

pub(crate) fn choose_near(ports: &[Port], options: &Options, gpu: Option<&Path>) -> Result<Vec<Choice>> {
    if !QUEUE_DEPTHS.contains(&options.queue_depth) {
        return Err(Error::QueueDepth { found: options.queue_depth });
    }
    if ports.is_empty() {
        return Err(Error::NoDevice);
    }
    let names = options.devices.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty());
    let mut chosen = Vec::new();
    for name in names {
        let named: Vec<&Port> = ports.iter().filter(|port| port.device == name || port.to_string() == name).collect();
        if named.is_empty() {
            let known = ports.iter().map(Port::to_string).collect::<Vec<_>>().join(", ");
            return Err(Error::UnknownDevice { wanted: name.to_owned(), known });
        }
        for candidate in usable(named, options.gid_index)? {
            if !chosen.contains(&candidate) {
                chosen.push(candidate);
            }
        }
    }
    if chosen.is_empty() {
        chosen = usable(ports, options.gid_index)?;
        // A port with no routable address is seldom cabled for use, however near it is.
        let any_is_routable = chosen.iter().any(|(_, gid)| gid.is_routable());
        chosen.retain(|(_, gid)| gid.is_routable() == any_is_routable);
    }
    let depth = |port: &Port| shared_depth(port.place.as_deref(), gpu);
    let nearest = chosen.iter().map(|(port, _)| depth(port)).max();
    chosen.retain(|(port, _)| options.every_port || Some(depth(port)) == nearest);
    let choice = |(port, gid): (&Port, Gid)| Choice {
        device: port.device.clone(),
        port: port.number,
        gid,
        rail: ports.iter().take_while(|other| *other != port).count() as u8,
        is_beside_gpu: depth(port) >= ONE_SWITCH_DEPTH,
    };
    Ok(chosen.into_iter().take(LANES_MAX).map(choice).collect())
}

/// Those of the ports that are active and have an address, which must be one at least.
fn usable<'a>(ports: impl IntoIterator<Item = &'a Port>, gid_index: Option<u8>) -> Result<Vec<(&'a Port, Gid)>> {
    let (mut usable, mut faults) = (Vec::new(), Vec::new());
    for port in ports {
        match (gid_of(port, gid_index), gid_index) {
            _ if !port.is_active() => faults.push(format!("{port} is {}", port.state)),
            (Some(gid), _) => usable.push((port, gid)),
            (None, Some(index)) => faults.push(format!("{port} has no GID {index}, which --rdma-gid-index names")),
            (None, None) => faults.push(format!("{port} has no GID, so its interface needs an IP address")),
        }
    }
    if usable.is_empty() { Err(Error::NoUsablePort(faults.join("; "))) } else { Ok(usable) }
}

fn gid_of(port: &Port, index: Option<u8>) -> Option<Gid> {
    let demerit = |gid: &Gid| match gid.fabric {
        Fabric::InfiniBand => Default::default(),
        fabric => (gid.is_link_local(), fabric != Fabric::RoceV2, gid.address.to_ipv4_mapped().is_none()),
    };
    port.gids.iter().copied().filter(|gid| index.is_none_or(|index| gid.index == index)).min_by_key(demerit)
}

/// How far down the tree of buses two devices stay together. The further, the fewer bridges lie between them.
fn shared_depth(nic: Option<&Path>, gpu: Option<&Path>) -> usize {
    let (Some(nic), Some(gpu)) = (nic, gpu) else { return 0 };
    let shared = nic.iter().zip(gpu).take_while(|(ours, theirs)| ours == theirs);
    // Every path starts alike. Only a host bridge, such as pci0000:3a, and what lies below it count.
    shared.skip_while(|(name, _)| !name.as_encoded_bytes().starts_with(b"pci")).count()
}
