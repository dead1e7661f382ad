//! Arbitrary bytes from a peer. `tests/README.md` says how to run it.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| baton_transfer::exercise(bytes));
