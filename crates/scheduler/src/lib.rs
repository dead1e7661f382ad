//! Whose turn it is. There is no I/O here.

mod fair;

pub use fair::{Claim, Cursor, FairQueue, Owner};
