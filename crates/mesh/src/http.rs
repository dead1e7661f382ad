//! The HTTP accept loop that every role uses.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::task::JoinSet;

/// Open connections. Further clients wait in the backlog.
const CONNECTIONS_MAX: usize = 16_384;
/// A benchmark's clients all connect at once, and one that overflows the backlog waits a second to try again.
const BACKLOG: u32 = 4096;
/// How long a client may take over a request's head, and so how long an idle connection is kept.
const HEADER_WAIT: Duration = Duration::from_secs(30);
/// Out of file descriptors, `accept` fails at once until some connection closes.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("port {} is already in use on {}; stop what holds it or choose another with --port", .0.port(), .0.ip())]
    InUse(SocketAddr),
    #[error("cannot listen on {address}: {cause}; check --host and --port")]
    Socket { address: SocketAddr, cause: io::Error },
    #[error("--host {0:?} is neither an IP address nor a name that resolves to one")]
    UnknownHost(String),
}

/// Listens on the first of `host`'s addresses that this machine has. An IPv6 address may be in brackets.
pub async fn listen(host: &str, port: u16) -> Result<TcpListener, ListenError> {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let mut failure = ListenError::UnknownHost(host.into());
    for address in lookup_host((bare, port)).await.into_iter().flatten() {
        match listen_at(address) {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Err(ListenError::InUse(address)),
            Err(cause) => failure = ListenError::Socket { address, cause },
        }
    }
    Err(failure)
}

fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves until `shutdown`, then stops accepting and returns when the open responses have finished.
///
/// A client that hangs up drops its handler and its response body at once. Dropping this future drops them all.
pub async fn serve(listener: TcpListener, app: axum::Router, shutdown: impl Future<Output = ()>) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_WAIT).half_close(false);
    let graceful = GracefulShutdown::new();
    let mut connections = JoinSet::new();
    let mut shutdown = pin!(shutdown);
    loop {
        tokio::select! {
            () = &mut shutdown => break,
            Some(_) = connections.join_next() => {}
            socket = accept(&listener), if connections.len() < CONNECTIONS_MAX => {
                let connection = http.serve_connection(TokioIo::new(socket), TowerToHyperService::new(app.clone()));
                connections.spawn(graceful.watch(connection));
            }
        }
    }
    drop(listener);
    graceful.shutdown().await;
}

async fn accept(listener: &TcpListener) -> TcpStream {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                // A token is a small write that must not wait for the next. This fails only if the client has gone.
                socket.set_nodelay(true).ok();
                return socket;
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!("cannot accept HTTP connections for now: {error}; check `ulimit -n`");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
