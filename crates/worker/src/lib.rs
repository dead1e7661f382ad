//! The step loop and the servers that both worker roles share.
//!
//! A role is a [`Policy`]: a state machine without I/O that decides what each step computes. One thread drives it and
//! the engine, and never waits for a peer. Each stream has an async task, which talks to that thread over channels.

mod accept;
mod cache;
mod check;
mod control;
#[cfg(test)]
mod fixture;
mod images;
mod jobs;
mod life;
mod lifecycle;
mod metrics;
mod orders;
mod pace;
mod probes;
mod ranks;
mod reachability;
mod report;
mod responses;
mod running;
mod state;
mod step_loop;
mod weights;
mod worker;

pub use baton_scheduler::Policy;
pub use cache::{CacheConfig, Prefetching, Saver, StoreWait};
pub use images::Encode;
pub use lifecycle::{Config, Error, run};
