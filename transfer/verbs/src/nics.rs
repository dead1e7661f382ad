//! The NICs that a process uses, and the memory that it registers with them.

// Registration is `unsafe` to call, and hands its caller's promise on to `sys`.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::regions::{Region, cover};
use crate::sys::{self, Address, Device, Registration};
use crate::{Error, Options, Result, choose, memlock, ports};

/// Memory is locked in whole pages, which are no smaller than this.
const PAGE_BYTES: u64 = 4096;

/// Open NICs. They close once every clone, [`Memory`] and link is gone.
#[derive(Clone)]
pub struct Nics {
    pub(crate) devices: Arc<[Arc<Device>]>,
    pub(crate) queue_depth: u32,
    has_farther_ports: bool,
}

/// What may be done to registered memory. Peers can never write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Peers may read it.
    Export,
    /// This process's reads may land in it.
    Land,
    Both,
}

/// Memory that is registered with every NIC, until each clone and each link that was given one is gone.
#[derive(Clone)]
pub struct Memory(Arc<Registered>);

struct Registered {
    /// Each range has a registration for each NIC. They are dropped first, while the owner still holds the memory.
    ranges: Vec<(Range<u64>, Vec<Registration>)>,
    access: Access,
    nics: Nics,
    _owner: Arc<dyn Send + Sync>,
}

impl Nics {
    pub fn open(options: &Options) -> Result<Self> {
        memlock::raise_soft_limit();
        // A container's sysfs also lists the devices that it was not given.
        let reachable = sys::device_names();
        let (ports, hidden): (Vec<_>, Vec<_>) = ports()?.into_iter().partition(|port| reachable.contains(&port.device));
        if let ([], [port, ..]) = (&ports[..], &hidden[..]) {
            return Err(Error::Unreachable(port.device.clone()));
        }
        let devices = choose(&ports, options)?.into_iter().map(|choice| Device::open(choice, options).map(Arc::new));
        let devices: Arc<[_]> = devices.collect::<Result<_>>()?;
        let queue_depth = devices.iter().map(|device| device.queue_depth_max).fold(options.queue_depth, u32::min);
        let every = choose(&ports, &Options { every_port: true, ..options.clone() })?;
        Ok(Self { has_farther_ports: every.len() > devices.len(), devices, queue_depth })
    }

    /// Whether [`Options::every_port`] would open more.
    pub fn has_farther_ports(&self) -> bool {
        self.has_farther_ports
    }

    /// Whether each is behind one PCIe switch with the GPU.
    pub fn are_beside_gpu(&self) -> bool {
        self.devices.iter().all(|device| device.choice.is_beside_gpu)
    }

    /// The ports that are usable now, each with its NIC, which must be one at least.
    pub(crate) fn addresses(&self) -> Result<Vec<(usize, Address)>> {
        let (mut addresses, mut fault) = (Vec::new(), Error::NoDevice);
        for (nic, device) in self.devices.iter().enumerate() {
            match device.address() {
                Ok(address) => addresses.push((nic, address)),
                Err(error) => fault = error,
            }
        }
        if addresses.is_empty() { Err(fault) } else { Ok(addresses) }
    }

    /// What is wrong with each port that was opened and is not usable now.
    pub(crate) fn faults(&self) -> Vec<String> {
        self.devices.iter().filter_map(|device| Some(format!("of a port ({})", device.address().err()?))).collect()
    }

    /// Memory that reads can land in, and that nobody looks at.
    pub(crate) fn scratch(&self, bytes: usize) -> Result<Memory> {
        let mut owner = vec![0u8; bytes];
        let Range { start, end } = owner.as_mut_ptr_range();
        let range = start as u64..end as u64;
        // SAFETY: the owner is the allocation, which nothing else can reach.
        unsafe { self.register(&[range], Access::Land, Arc::new(owner)) }
    }

    /// Registers ranges of host addresses, which may overlap. Give all of a pool at once, so that an error can say how
    /// much locked memory it needs.
    ///
    /// # Safety
    ///
    /// The ranges must stay mapped while `owner` lives. Peers may read them at any time if they are exported. If reads
    /// may land in them, nothing else may touch the target of a [`Reader::read`](crate::Reader::read) during the call.
    pub unsafe fn register(
        &self,
        ranges: &[Range<u64>],
        access: Access,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Memory> {
        let ranges = cover(ranges, self.region_bytes_max());
        let locked = |range: &Range<u64>| (range.end.div_ceil(PAGE_BYTES) - range.start / PAGE_BYTES) * PAGE_BYTES;
        let needed = ranges.iter().map(locked).sum::<u64>() * self.devices.len() as u64;
        // SAFETY: the caller vouches for the ranges, and the owner outlives the registrations.
        self.register_each(ranges, access, owner, |device, range| unsafe { Registration::host(device, range, access) })
            .map_err(|error| memlock::explain(error, needed))
    }

    /// Registers a dma-buf from `offset` on, to be known by the addresses in `range`. The descriptor may then be closed.
    ///
    /// # Safety
    ///
    /// As for [`Nics::register`].
    pub unsafe fn register_dmabuf(
        &self,
        dmabuf: BorrowedFd,
        offset: u64,
        range: Range<u64>,
        access: Access,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Memory> {
        let start = range.start;
        self.register_each(cover(&[range], self.region_bytes_max()), access, owner, |device, part| {
            // SAFETY: the caller vouches for the buffer, and the owner outlives the registrations.
            unsafe { Registration::dmabuf(device, dmabuf, offset + (part.start - start), part, access) }
        })
    }

    fn register_each(
        &self,
        ranges: Vec<Range<u64>>,
        access: Access,
        owner: Arc<dyn Send + Sync>,
        register: impl Fn(&Arc<Device>, &Range<u64>) -> Result<Registration>,
    ) -> Result<Memory> {
        let everywhere = |range: Range<u64>| {
            let registrations = self.devices.iter().map(|device| register(device, &range)).collect::<Result<_>>()?;
            Ok((range, registrations))
        };
        let ranges = ranges.into_iter().map(everywhere).collect::<Result<_>>()?;
        Ok(Memory(Arc::new(Registered { ranges, access, nics: self.clone(), _owner: owner })))
    }

    fn region_bytes_max(&self) -> u64 {
        self.devices.iter().map(|device| device.region_bytes_max).fold(u64::MAX, u64::min).max(PAGE_BYTES)
    }

    /// The regions of `memory` with the keys for `access`, given the NIC of each lane.
    pub(crate) fn regions(&self, memory: &[Memory], access: Access, lanes: &[usize]) -> Result<Vec<Region>> {
        let mut regions = Vec::new();
        for Memory(memory) in memory {
            if !Arc::ptr_eq(&memory.nics.devices, &self.devices) {
                return Err(Error::WrongMemory("with other NICs"));
            }
            if ![access, Access::Both].contains(&memory.access) {
                return Err(Error::WrongMemory("for the opposite direction"));
            }
            regions.extend(memory.ranges.iter().map(|(range, registrations)| {
                let key = |&nic: &usize| match access {
                    Access::Land => registrations[nic].local_key,
                    Access::Export | Access::Both => registrations[nic].remote_key,
                };
                Region { range: range.clone(), keys: lanes.iter().map(key).collect() }
            }));
        }
        Ok(regions)
    }
}

impl fmt::Display for Nics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let choices: Vec<_> = self.devices.iter().map(|device| device.choice.to_string()).collect();
        f.write_str(&choices.join(", "))
    }
}
