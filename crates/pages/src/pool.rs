//! A pool's memory, as transfers see it.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use memmap2::MmapMut;

use crate::{BufferDescriptor, Span};

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("{0}")]
    Unsupported(String),
    #[error("out of memory: {bytes} bytes for {what}")]
    OutOfMemory { what: &'static str, bytes: usize },
    #[error("a copy reaches outside the page pool, or its buffer has the wrong length")]
    BadSpan,
    /// The device that holds the pool failed.
    #[error("{0}")]
    Device(String),
}

/// Bytes at the end of [`Pool::extent`] that belong to no page, so that a transport can be tried on the pool itself.
pub const SPARE_BYTES: usize = 256;

/// The memory that holds a device's pages.
///
/// Any thread may call these while a step runs, and none waits for the step. Each returns once its work is done, and
/// fails on a span outside the pool. Callers hold claims on the pages: any claim to read valid rows, the only one to
/// write.
pub trait Pool: Any + Send + Sync {
    fn buffers(&self) -> &[BufferDescriptor];

    /// The buffers of its state slots, if the model has state.
    fn state_buffers(&self) -> &[BufferDescriptor] {
        &[]
    }

    /// Copies the spans, one after another, into `bytes`, whose length is their sum.
    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), PoolError>;

    /// The reverse of [`Pool::read`].
    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<(), PoolError>;

    /// The [`checksum`](crate::checksum) of each span, computed where the pool lies.
    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError>;

    /// Host memory that [`Pool::read`] and [`Pool::write`] are fastest with. A GPU's is pinned.
    fn staging(&self, bytes: usize) -> Result<Box<dyn Staging>, PoolError> {
        // Aligned as pools are. The allocator's blocks start 16 bytes into a page, and a copy that shifts its bytes by
        // so little runs at a quarter of the speed on AMD's Zen 3.
        Ok(Box::new(MmapMut::map_anon(bytes).map_err(|_| PoolError::OutOfMemory { what: "staging", bytes })?))
    }

    /// The one allocation that holds every page, for as long as the pool lives. Without it, no peer reads in place.
    fn extent(&self) -> Option<Span> {
        None
    }

    /// A handle by which another process on this host can map the extent.
    fn export(&self) -> Result<OwnedFd, PoolError> {
        Err(PoolError::Unsupported("the pool cannot be shared".into()))
    }

    /// Maps, read-only, the `bytes` of a pool that another process exported from a GPU.
    fn import(&self, _handle: OwnedFd, _bytes: usize) -> Result<Box<dyn Mapping>, PoolError> {
        Err(PoolError::Unsupported("only a GPU can map a pool that is on a GPU".into()))
    }

    /// Likewise, but as a pool of its own, which has an extent and no buffers. Only a replica's leader may write one.
    fn attach(&self, _handle: OwnedFd, _bytes: usize, _writable: bool) -> Result<Arc<dyn Pool>, PoolError> {
        Err(PoolError::Unsupported("only a GPU can map a pool that is on a GPU".into()))
    }

    /// Copies from `source` without passing through the host, if one GPU reaches both. Says whether it has.
    fn copy_from(&self, _source: &dyn Pool, _runs: &[Run]) -> Result<bool, PoolError> {
        Ok(false)
    }

    /// The extent of a pool on a GPU, in the form that a network card can register.
    fn dma_buf(&self) -> Result<OwnedFd, PoolError> {
        Err(PoolError::Unsupported("the pool has no dma-buf".into()))
    }

    /// Where the pool's GPU is, such as `0000:3b:00.0`.
    fn pci_address(&self) -> Option<String> {
        None
    }

    /// Whether its pages lie on several ranks. Its extent is then only a way to name them, and cannot be exported.
    fn is_sharded(&self) -> bool {
        false
    }
}

/// Bytes that never move.
pub trait Staging: AsRef<[u8]> + AsMut<[u8]> + Send {}

impl Staging for MmapMut {}

/// Another process's pool, mapped for one of ours. It keeps that memory alive, even past its owner's death.
pub trait Mapping: Send + Sync {
    /// Returns once every run has been copied into our pool. It fails on a run outside either.
    fn copy(&self, runs: &[Run]) -> Result<(), PoolError>;
}

/// Bytes that are neighbours both in another process's pool and in ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Counted from the start of the other pool's extent.
    pub offset: u64,
    pub into: Span,
}
