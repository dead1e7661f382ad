//! A real engine and a worker's state around it, for tests.

use std::sync::Arc;
use std::time::Duration;

use baton_cache::{PagePool, Tiers};
use baton_checkpoint::Spec;
use baton_engine::{DeviceChoice, Engine, Settings};
use baton_grammar::Grammars;
use baton_mesh::{Endpoint, EndpointConfig, Secret};
use baton_models::Pretrained;
use baton_protocol::{Role, Status};
use baton_scheduler::Context;
use baton_transfer::Transfer;
use tokio::sync::mpsc;

use crate::cache::Fetcher;
use crate::images::Embedder;
use crate::state::State;
use crate::worker::Worker;
use crate::{Prefetching, StoreWait};

pub(crate) fn checkpoint() -> Pretrained {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/models/llama").into();
    Pretrained::open(&Spec { model, revision: None, max_model_len: None }).unwrap()
}

pub(crate) fn worker(checkpoint: &Pretrained, overlap: bool) -> (Engine, State) {
    let settings = Settings { device: DeviceChoice::Cpu, kv_cache_tokens: Some(64), ..Settings::default() };
    let engine = Engine::load(checkpoint, &Settings { overlap_steps: Some(overlap), ..settings }).unwrap();
    let secret = Secret::from_bytes(b"a secret for the step loop").unwrap();
    let (bind, peer_timeout) = (([127, 0, 0, 1], 0).into(), Duration::from_secs(30));
    let endpoint = Endpoint::bind(EndpointConfig { bind, advertise: None, secret, peer_timeout }).unwrap();
    let (pages, capacity, fingerprint) = (PagePool::new(1, None), engine.capacity(), engine.fingerprint());
    let tiers = Arc::new(Tiers::new(pages.clone(), engine.pool(), None));
    let context = Context { pages, tiers, capacity, fingerprint, here: endpoint.peer() };
    let fetcher = Fetcher::new(Prefetching { wait: StoreWait::BestEffort, min_tokens: 0 });
    let transfer = Transfer::new(baton_transfer::Config::default(), endpoint, engine.pool()).unwrap();
    let (grammars, worker) = (Grammars::new(checkpoint, capacity.vocab), Worker::new(Role::Decode, mpsc::channel(1).0));
    let embedder = Embedder::new(engine.encoder(), checkpoint.config().hidden);
    let state = State::new(&worker, context, transfer, fetcher, grammars, embedder, Status::default());
    (engine, state)
}
