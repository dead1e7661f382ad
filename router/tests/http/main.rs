//! The router as its clients see it, in front of scripted workers on real loopback links.

mod answers;
mod harness;
mod openapi;
mod operations;
mod prompts;
mod recovery;
mod tools;
mod validation;
