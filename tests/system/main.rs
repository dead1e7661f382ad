//! Tests of the real `baton` binary, as its users run it. They share one test binary because linking is slow.
//!
//! `docs/testing.md` says how to run them and how to add one.

#[allow(dead_code, unused_imports, reason = "which parts are used depends on the suites that are switched on")]
mod harness;

mod reference;
