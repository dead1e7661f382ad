//! Which build of Baton this process is.

use std::sync::OnceLock;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The binary sets it as it starts, if it was built from a repository. As a constant here, it would have every commit
/// compile every crate again.
pub static COMMIT: OnceLock<&str> = OnceLock::new();
