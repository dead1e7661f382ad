//! The router as its clients see it, in front of scripted workers on real loopback links.

mod answers;
mod dialects;
mod harness;
mod histories;
mod memory;
mod messages;
mod openapi;
mod operations;
mod prompts;
mod recovery;
mod responses;
mod tools;
mod validation;
