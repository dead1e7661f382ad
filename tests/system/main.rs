//! Tests of the real `baton` binary, as its users run it. They share one test binary because linking is slow.
//!
//! `docs/testing.md` says how to run them, and `tests/README.md` how to add one.

#[allow(dead_code, unused_imports, reason = "which parts are used depends on the suites that are switched on")]
mod harness;

#[cfg(feature = "client-tests")]
mod agent_clients;
mod agents;
mod api;
mod api_grammars;
mod api_prompts;
mod bad_input;
mod bench_serve;
#[cfg(feature = "etcd-tests")]
mod chaos;
mod checkpoints;
mod commands;
#[cfg(feature = "converter-tests")]
mod converted;
#[cfg(feature = "hub-tests")]
mod default_model;
mod doctor;
mod drain;
mod edge;
mod failover;
#[cfg(feature = "gpu-tests")]
mod gpu;
mod groups;
mod hang_up;
#[cfg(feature = "namespace-tests")]
mod hosts;
mod hybrids;
mod images;
#[cfg(feature = "kubernetes-tests")]
mod kubernetes;
mod layouts;
mod non_finite;
#[cfg(feature = "client-tests")]
mod openai;
mod overlap;
#[cfg(feature = "browser-tests")]
mod page;
mod pairing;
mod placement;
mod plan;
mod pools;
mod quantised;
mod reference;
mod released;
mod scaling;
#[cfg(feature = "client-tests")]
mod schemas;
mod secrets;
mod speculation;
mod streams;
mod supervisor;
mod telemetry;
mod telemetry_traces;
mod tiers;
#[cfg(feature = "hub-tests")]
mod trained_experts;
mod transport;
mod turns;
mod weights;
