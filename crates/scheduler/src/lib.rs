//! Whose turn it is, and what the scheduling policies of both worker roles share. There is no I/O here.
//!
//! `fair` orders every queue, the router's too. `policy` is what a role is told and may ask for, `admission` decides
//! which job starts, `prefix_load` looks for its prefix outside the pool, and `chunks` divides a step among prompts.

mod admission;
mod chunks;
mod embeddings;
mod fair;
mod policy;
mod prefix_load;

pub use admission::{Admissible, Admission, Jobs};
pub use baton_protocol::Received;
pub use chunks::divide_rows;
pub use embeddings::Embeddings;
pub use fair::{Claim, Cursor, FairQueue, Owner};
pub use policy::{Action, Batch, Context, Event, Failed, JobId, Policy, Pull, Supply, Tally};
pub use prefix_load::{PrefixLoad, Wanted};
