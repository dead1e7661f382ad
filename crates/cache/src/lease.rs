//! Keeping a step's pages for as long as it runs.

use std::sync::{Arc, Mutex, Weak};

use baton_pages::Filled;

use crate::lock;

/// A step's hold on the tables that were lent to it. Whatever page one of them lets go of stays claimed until this is
/// dropped. That costs nothing for a table that keeps its pages, where a claim on each would cost every step a walk over
/// all of its contexts.
#[derive(Debug, Default)]
pub struct Lease(Arc<Mutex<Vec<Filled>>>);

/// A table's end of the lease that it was last lent under. Steps finish in order, so earlier ones need no thought.
#[derive(Default)]
pub(crate) struct Borrower(Weak<Mutex<Vec<Filled>>>);

impl Lease {
    pub(crate) fn borrower(&self) -> Borrower {
        Borrower(Arc::downgrade(&self.0))
    }
}

impl Borrower {
    /// Drops `pages` when the step has finished, which may be now.
    pub(crate) fn release(&self, pages: Vec<Filled>) {
        if let Some(kept) = self.0.upgrade() {
            lock(&kept).extend(pages);
        }
    }
}
