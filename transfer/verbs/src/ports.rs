//! The host's RDMA ports, as sysfs describes them.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub(crate) const SYSFS: &str = "/sys";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u8,
    /// In the kernel's words, such as `ACTIVE` or `DOWN`.
    pub state: String,
    /// The entries in use, by index.
    pub gids: Vec<Gid>,
    /// Where the device hangs in the tree of buses.
    pub place: Option<PathBuf>,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub fabric: Fabric,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    InfiniBand,
    RoceV1,
    RoceV2,
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}

impl Gid {
    /// Whether it reaches beyond one Ethernet segment. InfiniBand is switched by LID, whatever the GID looks like.
    pub fn is_routable(&self) -> bool {
        self.fabric == Fabric::InfiniBand || (self.fabric == Fabric::RoceV2 && !self.is_link_local())
    }

    pub(crate) fn is_link_local(&self) -> bool {
        self.address.to_ipv4_mapped().map_or(self.address.is_unicast_link_local(), |v4| v4.is_link_local())
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "GID {} ({}, {})", self.index, self.address.to_canonical(), self.fabric)
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// Every port of every device, in any state.
pub fn ports() -> Result<Vec<Port>> {
    ports_under(Path::new(SYSFS))
}

pub(crate) fn ports_under(sysfs: &Path) -> Result<Vec<Port>> {
    let mut ports = Vec::new();
    for (device, folder) in entries(&sysfs.join("class/infiniband"))? {
        for (number, _) in entries(&folder.join("ports"))? {
            let Ok(number) = number.parse() else { continue };
            ports.push(port_under(sysfs, &device, number)?);
        }
    }
    // Shorter names first, so that mlx5_2 precedes mlx5_10.
    ports.sort_by_key(|port| (port.device.len(), port.device.clone(), port.number));
    Ok(ports)
}

pub(crate) fn port_under(sysfs: &Path, device: &str, number: u8) -> Result<Port> {
    let folder = sysfs.join("class/infiniband").join(device);
    let (place, folder) = (folder.join("device").canonicalize().ok(), folder.join(format!("ports/{number}")));
    // The file reads "4: ACTIVE".
    let state = line(&folder.join("state")).and_then(|text| Some(text.split_once(": ")?.1.to_owned()));
    let state = state.unwrap_or_else(|| "in an unknown state".to_owned());
    Ok(Port { device: device.to_owned(), number, state, gids: gids(&folder)?, place })
}

/// Where a PCI device hangs in the tree of buses. CUDA writes addresses in capitals, and NVML with a longer domain.
pub(crate) fn place_of(sysfs: &Path, pci_address: &str) -> Option<PathBuf> {
    let (domain, rest) = pci_address.split_once(':')?;
    let name = format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase());
    sysfs.join("bus/pci/devices").join(name).canonicalize().ok()
}

fn gids(port: &Path) -> Result<Vec<Gid>> {
    let is_infiniband = line(&port.join("link_layer")).as_deref() == Some("InfiniBand");
    let read = |(name, file): (String, PathBuf)| {
        // An unused entry is unreadable, or all zeros after its subnet prefix.
        let address: Ipv6Addr = line(&file)?.parse().ok()?;
        let is_unused = address.is_unspecified() || address == Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);
        let fabric = match line(&port.join("gid_attrs/types").join(&name)).as_deref() {
            _ if is_infiniband => Fabric::InfiniBand,
            Some("RoCE v2") => Fabric::RoceV2,
            _ => Fabric::RoceV1,
        };
        (!is_unused).then_some(Gid { index: name.parse().ok()?, address, fabric })
    };
    // A queue pair names its GID in one byte, so later entries are of no use.
    let usable = entries(&port.join("gids"))?.into_iter().filter(|(name, _)| name.parse::<u8>().is_ok());
    let mut gids: Vec<Gid> = usable.filter_map(read).collect();
    gids.sort_by_key(|gid| gid.index);
    Ok(gids)
}

/// The names and paths in a folder. One that does not exist is empty.
fn entries(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    match fs::read_dir(folder).and_then(|entries| entries.map(|entry| entry.map(named)).collect()) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.map_err(|cause| Error::Sysfs { path: folder.to_owned(), cause }),
    }
}

fn line(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}
