//! The HTTP accept loop that every role uses.

mod connections;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::connections::Connections;
pub use self::connections::Overflow;
pub use self::tls::{Tls, TlsError};

/// A benchmark's clients all connect at once, and one that overflows the backlog waits a second to try again.
const BACKLOG: u32 = 4096;
/// Out of file descriptors, `accept` fails at once until some connection closes.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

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
    serve_with(listener, None, app, shutdown).await;
}

/// Like [`serve`], and over TLS if there is a certificate.
pub async fn serve_with(
    listener: TcpListener,
    tls: Option<Tls>,
    app: axum::Router,
    shutdown: impl Future<Output = ()>,
) {
    let _renewal: JoinSet<()> = tls.clone().map(Tls::follow_files).into_iter().collect();
    let (mut connections, mut shutdown) = (Connections::new(), pin!(shutdown));
    let (mut paused_until, mut last_warning) = (None, None::<Instant>);
    loop {
        if paused_until.is_none() && connections.is_full() {
            connections.evict_idle();
            paused_until = Some(Instant::now() + ACCEPT_PAUSE);
        }
        tokio::select! {
            () = &mut shutdown => break,
            () = connections.closed() => {}
            () = sleep_until(paused_until.unwrap_or_else(Instant::now)), if paused_until.is_some() => paused_until = None,
            accepted = listener.accept(), if paused_until.is_none() => match accepted {
                Ok((socket, _)) => connections.add(socket, tls.as_ref(), app.clone()),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if last_warning.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
                        tracing::warn!("cannot accept HTTP connections for now: {error}; check `ulimit -n`");
                        last_warning = Some(Instant::now());
                    }
                    connections.evict_idle();
                    paused_until = Some(Instant::now() + ACCEPT_PAUSE);
                }
            },
        }
    }
    drop(listener);
    connections.finish().await;
}
