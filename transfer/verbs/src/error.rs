//! How choosing, registering, connecting and reading fail.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::choice::QUEUE_DEPTHS;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Sysfs { path: PathBuf, cause: io::Error },
    #[error("this host has no RDMA device")]
    NoDevice,
    #[error(
        "libibverbs cannot reach {0}; install the driver's library (ibverbs-providers), and give a container \
         /dev/infiniband"
    )]
    Unreachable(String),
    #[error("there is no RDMA device {wanted}; --rdma-device can name {known}")]
    UnknownDevice { wanted: String, known: String },
    #[error("no RDMA port is usable: {0}")]
    NoUsablePort(String),
    #[error("{device} has {entries} partitions, so --rdma-pkey-index cannot be {index}")]
    NoPartition { device: String, entries: u16, index: u16 },
    #[error("an RDMA queue must be {} to {} deep, not {found}", QUEUE_DEPTHS.start(), QUEUE_DEPTHS.end())]
    QueueDepth { found: u32 },
    #[error(
        "RDMA needs {needed} bytes of locked memory, but the memlock limit is {limit} bytes; raise it with \
         `ulimit -l unlimited` or LimitMEMLOCK=infinity, or give a container the capability IPC_LOCK"
    )]
    Memlock { limit: u64, needed: u64 },
    #[error("{device} cannot {action}: {cause}")]
    Verb { device: String, action: &'static str, cause: io::Error },
    #[error("this memory was registered {0}")]
    WrongMemory(&'static str),

    #[error("the peer's RDMA set-up is malformed: {0}")]
    Malformed(&'static str),
    #[error(
        "no RDMA port here ({ours}) can reach one of the peer's ({theirs}); check --rdma-device and --rdma-gid-index"
    )]
    NoCommonFabric { ours: String, theirs: String },

    #[error("no lane works: {0}")]
    NoLane(String),

    #[error("a read of {bytes} bytes at {address:#x} is outside the {side}'s registered memory")]
    Outside { side: &'static str, address: u64, bytes: u64 },
    #[error("an RDMA read on {device} failed: {cause}")]
    Read { device: String, cause: String },
    #[error("an RDMA read did not finish within {0:?}")]
    TimedOut(Duration),
    #[error("the RDMA link was closed by an earlier failure")]
    Closed,
}
