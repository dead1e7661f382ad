//! The open connections of one port.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{Instant, timeout};
use tokio_io_timeout::TimeoutStream;
use tokio_rustls::TlsAcceptor;

use super::Tls;

/// At this many, a new connection takes the place of idle ones, or else is an [`Overflow`].
const CONNECTIONS_MAX: usize = 16_384;
/// Room beyond the limit, for overflowing connections and the process's other files. Further clients wait in the backlog.
const SPARE_MAX: usize = 256;
const OVERFLOW_HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an idle connection is kept, and how long a request's head may take. It is longer than proxies keep theirs,
/// so that they never send a request on a connection that is just closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A client that takes no byte of a waiting response for this long is dropped, and its request with it.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// What a connection buffers in each direction, and so the longest head of a request.
const BUFFER_BYTES: usize = 16 << 10;
/// A connection that has been idle for less may be about to send its request.
const IDLE_BEFORE_EVICTION: Duration = Duration::from_secs(1);

/// In a request's extensions: its connection is beyond the limit, and will be closed after it. Only a request that is
/// answered at once should be served, so that there is always room for a health check.
#[derive(Clone, Copy)]
pub struct Overflow;

/// Dropping this drops them all.
pub(super) struct Connections {
    limit: usize,
    tasks: JoinSet<()>,
    open: HashMap<Id, (AbortHandle, IdleSince)>,
    graceful: GracefulShutdown,
}

/// Since when a connection has had no request in hand. It is `None` while it has one.
#[derive(Clone)]
struct IdleSince(Arc<Mutex<Option<Instant>>>);

/// Lives from a request's head to the end of its response.
struct Busy(IdleSince);

impl Connections {
    pub(super) fn new() -> Self {
        let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize);
        let limit = CONNECTIONS_MAX.min(files - SPARE_MAX.min(files / 3));
        Self { limit, tasks: JoinSet::new(), open: HashMap::new(), graceful: GracefulShutdown::new() }
    }

    pub(super) fn is_full(&self) -> bool {
        self.open.len() >= self.limit + SPARE_MAX
    }

    pub(super) fn add(&mut self, socket: TcpStream, tls: Option<&Tls>, app: axum::Router) {
        let is_overflow = self.open.len() >= self.limit && !self.evict_idle();
        // A token is a small write that must not wait for the next. This fails only if the client has gone.
        socket.set_nodelay(true).ok();
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(WRITE_TIMEOUT));
        let (socket, watcher) = (Box::pin(socket), self.graceful.watcher());
        let idle_since = IdleSince(Arc::new(Mutex::new(Some(Instant::now()))));
        let shared = idle_since.clone();
        let task = match tls {
            None => self.tasks.spawn(serve(socket, app, is_overflow, shared, watcher)),
            Some(tls) => {
                let acceptor = TlsAcceptor::from(tls.current.borrow().clone());
                self.tasks.spawn(async move {
                    let handshake = acceptor.accept_with(socket, |tls| tls.set_buffer_limit(Some(BUFFER_BYTES)));
                    if let Ok(Ok(socket)) = timeout(HANDSHAKE_TIMEOUT, handshake).await {
                        serve(socket, app, is_overflow, shared, watcher).await;
                    }
                })
            }
        };
        self.open.insert(task.id(), (task, idle_since));
    }

    /// Waits for one to close. With none open, that is for ever.
    pub(super) async fn closed(&mut self) {
        let Some(ended) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        self.open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
    }

    /// Makes room for new clients by closing up to a sixteenth of the connections, the longest idle first. Says
    /// whether any was idle.
    pub(super) fn evict_idle(&self) -> bool {
        let mut idle = Vec::new();
        for (task, idle_since) in self.open.values() {
            if let Some(since) = *idle_since.lock()
                && since.elapsed() >= IDLE_BEFORE_EVICTION
            {
                idle.push((since, task));
            }
        }
        idle.sort_unstable_by_key(|(since, _)| *since);
        for (_, task) in idle.iter().take(self.open.len().div_ceil(16)) {
            task.abort();
        }
        !idle.is_empty()
    }

    /// Closes the idle ones, and waits for the open responses.
    pub(super) async fn finish(self) {
        self.graceful.shutdown().await;
    }
}

async fn serve<Socket>(socket: Socket, app: axum::Router, is_overflow: bool, idle_since: IdleSince, watcher: Watcher)
where
    Socket: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let app = TowerToHyperService::new(app);
    let service = service_fn(move |mut request: Request<Incoming>| {
        if is_overflow {
            request.extensions_mut().insert(Overflow);
        }
        *idle_since.lock() = None;
        let (busy, response) = (Busy(idle_since.clone()), app.call(request));
        async move {
            // The closure is only a place in the body to keep the guard.
            let hold = move |error| {
                let _held = &busy;
                error
            };
            Ok::<_, Infallible>(response.await?.map(|body| body.map_err(hold)))
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES).half_close(false);
    if is_overflow {
        http.keep_alive(false).header_read_timeout(OVERFLOW_HEAD_TIMEOUT);
    }
    // Whatever goes wrong with a connection concerns its client alone.
    watcher.watch(http.serve_connection(TokioIo::new(socket), service)).await.ok();
}

impl IdleSince {
    fn lock(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        *self.0.lock() = Some(Instant::now());
    }
}
