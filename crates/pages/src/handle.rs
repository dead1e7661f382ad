//! Claims on pages. A page returns to its pool when the last claim is dropped, and in no other way.
//!
//! Whoever starts a copy or a kernel on a page keeps a claim until that work has finished.

use std::fmt;
use std::sync::Arc;

/// A page's index in its pool.
pub type PageId = u32;

/// The pool's side of a claim: it counts them.
pub trait PageOwner: Send + Sync {
    fn retain(&self, page: PageId);
    fn release(&self, page: PageId);
}

struct Claim {
    id: PageId,
    owner: Arc<dyn PageOwner>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.owner.release(self.id);
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

/// The only claim on a page that holds nothing yet, or another request's leftovers. It cannot be read or shared.
#[derive(Debug)]
pub struct Reserved(Claim);

/// A claim on a page whose valid rows stand for its holder's tokens.
#[derive(Debug)]
pub struct Filled(Claim);

impl Reserved {
    /// Takes over a claim that `owner` has already counted.
    pub fn new(id: PageId, owner: Arc<dyn PageOwner>) -> Self {
        Self(Claim { id, owner })
    }

    pub fn id(&self) -> PageId {
        self.0.id
    }

    /// Declares the page readable: a fill was verified, or this worker's own kernels write each row before reading it.
    pub fn commit(self) -> Filled {
        Filled(self.0)
    }
}

impl Filled {
    /// Takes over a claim that `owner` has already counted.
    pub fn new(id: PageId, owner: Arc<dyn PageOwner>) -> Self {
        Self(Claim { id, owner })
    }

    pub fn id(&self) -> PageId {
        self.0.id
    }

    /// Makes one more claim on the page. Rows that are valid now must not be written again.
    pub fn pin(&self) -> Self {
        self.0.owner.retain(self.0.id);
        Self::new(self.0.id, Arc::clone(&self.0.owner))
    }
}
