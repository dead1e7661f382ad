//! Loaded weights, as transfers see them.

use std::sync::Arc;

use crate::{Layout, Memory, Pool, PoolError, Span};

/// The bytes of a worker's weights, as its device holds them: some parts, laid end to end.
///
/// They cross to a peer through a *window* at each end, which is a small pool in the same kind of memory.
pub trait WeightImage: Send + Sync {
    fn memory(&self) -> Memory;

    /// The length of each part.
    fn parts(&self) -> &[usize];

    fn window(&self, layout: &Layout, pages: usize) -> Result<Arc<dyn Pool>, PoolError>;

    /// Copies bytes of a part, from `offset` on, to a span of a window that this made.
    fn read(&self, part: usize, offset: usize, window: &dyn Pool, into: Span) -> Result<(), PoolError>;

    /// The reverse. It is for weights that no step uses yet.
    fn write(&self, part: usize, offset: usize, window: &dyn Pool, from: Span) -> Result<(), PoolError>;
}
