//! One engine at work, from the start of its step loop until its memory is free.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use baton_engine::{Engine, Resident};
use baton_grammar::Grammars;
use baton_pages::Pool;
use baton_pages::{BufferDescriptor, PAGE_TOKENS};
use baton_protocol::{Load, Role, Status};
use baton_scheduler::{Context, Event, Policy};
use tokio::sync::mpsc;
use tokio::task::{JoinError, JoinHandle, block_in_place, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::cache::{Fetcher, Saver};
use crate::images::Embedder;
use crate::jobs::DELIVERY_TIMEOUT;
use crate::state::{STEP_TIME_MAX, State};
use crate::step_loop::{Message, StepLoop, Waker};
use crate::weights::{Lender, Loader};
use crate::worker::{Serving, Worker};
use crate::{CacheConfig, Error};

/// Messages that may wait for the step loop. Beyond this, the streams' tasks wait instead.
const INBOX_LEN: usize = 1024;
/// How long a worker that has drained goes on storing pages.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the copies that are under way may keep a pool after its engine has stopped.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const RELEASE_POLL: Duration = Duration::from_millis(2);

/// What each engine of a worker is started with.
pub(crate) struct Setup<'a> {
    pub worker: Arc<Worker>,
    pub loader: Arc<Loader>,
    pub cache: CacheConfig,
    pub saver: Saver,
    pub policy: &'a dyn Fn(Role, Context) -> Box<dyn Policy>,
}

pub(crate) struct Running {
    pub state: Arc<State>,
    inbox: mpsc::Sender<Message>,
    stepping: JoinHandle<Result<(), baton_engine::Error>>,
    resident: Resident,
    pool: Weak<dyn Pool>,
}

impl Running {
    /// `fixed` has the fields of a status that the engine does not know.
    pub(crate) fn start(setup: &Setup, engine: Engine, fixed: Status) -> Result<Self, Error> {
        let Setup { worker, loader, cache, saver, policy } = setup;
        let (pages, tiers) = block_in_place(|| cache.open(&engine))?;
        let (capacity, fingerprint, resident) = (engine.capacity(), engine.fingerprint(), engine.resident());
        let context = Context { pages, tiers, capacity, fingerprint, here: loader.endpoint.peer() };
        let transfer = loader.ports.transfer(engine.pool()).map_err(Error::Transfer)?;
        let lender = Lender::new(&transfer, &resident, fingerprint.model).map(Arc::new);
        let fixed = Status {
            device: engine.device().to_string(),
            max_num_seqs: capacity.max_num_seqs,
            pages_total: capacity.pages,
            bytes_per_token: engine.pool().buffers().iter().map(BufferDescriptor::page_bytes).sum::<usize>()
                / PAGE_TOKENS,
            ..fixed
        };
        worker.resting.send_replace(fixed.clone());
        let (fetcher, grammars) = (Fetcher::new(cache.prefetch), Grammars::new(&loader.checkpoint, capacity.vocab));
        let embedder = Embedder::new(engine.encoder(), loader.checkpoint.config().hidden);
        let mut state = State::new(worker, context.clone(), transfer, fetcher, grammars, embedder, fixed);
        state.experts = engine.expert_counters();
        let state = Arc::new(state);

        let ((inbox, messages), pool) = (mpsc::channel(INBOX_LEN), Arc::downgrade(&engine.pool()));
        let (waker, role) = (Waker::new(&inbox), *worker.role.borrow());
        saver.start(&context, cache.write, waker.clone());
        engine.group().inspect(|group| group.on_call(move || waker.wake()));
        let step_loop = StepLoop::new(engine, policy(role, context), Arc::clone(&state));
        worker.load.send_modify(|load| *load = Load { pause: load.pause, ..Load::default() });
        let stepping = spawn_blocking(move || step_loop.run(messages));
        worker.serving.send_replace(Some(Serving { state: Arc::clone(&state), inbox: inbox.clone(), lender }));
        Ok(Self { state, inbox, stepping, resident, pool })
    }

    pub(crate) async fn take_up(&self, setup: &Setup<'_>, role: Role) {
        drop(self.inbox.send(Message::Become((setup.policy)(role, self.state.context.clone()))).await);
    }

    /// The worker stays in the directory meanwhile, so that routers see its load and `status` shows it.
    pub(crate) fn drain(&self, drain_timeout: Duration) -> impl Future<Output = ()> + use<> {
        let (mut load, inbox) = (self.state.load.subscribe(), self.inbox.clone());
        async move {
            tracing::info!("draining");
            let is_empty = |load: &Load| load.draining && load.running + load.waiting + load.pages_in_use == 0;
            drop(inbox.send(Message::Event(Event::Drain)).await);
            if timeout(drain_timeout, load.wait_for(is_empty)).await.is_err() {
                tracing::warn!("work was still running after --drain-timeout, and is left to other workers");
            }
        }
    }

    /// Resolves only if the device fails or hangs.
    pub(crate) async fn failed(&mut self) -> Error {
        let until_hung = async {
            while self.state.is_healthy() {
                sleep(STEP_TIME_MAX / 30).await;
            }
        };
        tokio::select! {
            stepped = &mut self.stepping => from_engine_thread(stepped).expect_err("nothing has stopped the loop"),
            () = until_hung => Error::Hung,
        }
    }

    /// Ends the step loop, once what is due has been stored and delivered.
    pub(crate) async fn stop(&mut self, setup: &Setup<'_>) -> Result<(), Error> {
        setup.saver.finish(SAVE_TIMEOUT).await;
        drop(timeout(DELIVERY_TIMEOUT, self.state.deliveries.closed()).await);
        drop(self.inbox.send(Message::Stop).await);
        from_engine_thread((&mut self.stepping).await)
    }

    /// Stops, and frees all of the device's memory but the weights'. Ending its streams makes peers unmap the pool.
    pub(crate) async fn free(mut self, setup: &Setup<'_>) -> Result<Resident, Error> {
        self.stop(setup).await?;
        setup.worker.serving.send_replace(None);
        setup.worker.load.send_modify(|load| *load = Load { pause: load.pause, draining: true, ..Load::default() });
        let (Self { state, inbox, resident, pool, .. }, since) = (self, Instant::now());
        block_in_place(|| drop((state, inbox)));
        while pool.strong_count() > 0 {
            if since.elapsed() > RELEASE_TIMEOUT {
                tracing::warn!("the KV pool is still in use, and will be freed when its last copy ends");
                break;
            }
            sleep(RELEASE_POLL).await;
        }
        Ok(resident)
    }
}

fn from_engine_thread(result: Result<Result<(), baton_engine::Error>, JoinError>) -> Result<(), Error> {
    result.map_err(Error::Crashed)?.map_err(Error::Engine)
}
