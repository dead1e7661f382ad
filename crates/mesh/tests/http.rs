//! The accept loop, seen from a client's socket.

mod common;

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use baton_mesh::http::{listen, serve};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use common::soon;

/// A server whose responses the test writes, piece by piece.
struct Server {
    address: SocketAddr,
    responses: mpsc::Receiver<mpsc::Sender<&'static str>>,
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Server {
    async fn start() -> Self {
        let (started, responses) = mpsc::channel(1);
        // The first piece releases the handler, and the rest are the body.
        let handler = async move || {
            let (response, mut pieces) = mpsc::channel::<&'static str>(1);
            started.send(response).await.unwrap();
            pieces.recv().await;
            let body = move |cx: &mut std::task::Context| pieces.poll_recv(cx).map(|it| it.map(Ok::<_, Infallible>));
            Body::from_stream(futures_util::stream::poll_fn(body))
        };
        let listener = listen("127.0.0.1", 0).await.unwrap();
        let address = listener.local_addr().unwrap();
        let (shutdown, asked) = oneshot::channel();
        let task =
            tokio::spawn(serve(listener, Router::new().route("/", get(handler)), async { asked.await.unwrap() }));
        Self { address, responses, shutdown, task }
    }

    async fn request(&mut self) -> (TcpStream, mpsc::Sender<&'static str>) {
        let mut client = TcpStream::connect(self.address).await.unwrap();
        client.write_all(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
        (client, soon(self.responses.recv()).await.unwrap())
    }
}

async fn read_to_end(mut client: TcpStream) -> String {
    let mut text = String::new();
    soon(client.read_to_string(&mut text)).await.unwrap();
    text
}

#[tokio::test]
async fn a_port_in_use_is_named_with_its_flag() {
    let taken = listen("127.0.0.1", 0).await.unwrap();
    let port = taken.local_addr().unwrap().port();
    let message = listen("127.0.0.1", port).await.unwrap_err().to_string();
    assert!(message.contains(&format!("port {port} is already in use")) && message.contains("--port"), "{message}");
}

#[tokio::test]
async fn a_host_is_a_name_or_an_address_with_or_without_brackets() {
    for host in ["localhost", "::1", "[::1]"] {
        assert!(listen(host, 0).await.unwrap().local_addr().unwrap().ip().is_loopback());
    }
    assert!(listen("", 0).await.unwrap_err().to_string().contains("--host"));
}

#[tokio::test]
async fn hanging_up_drops_a_waiting_handler_and_an_idle_body() {
    let mut server = Server::start().await;
    let (client, response) = server.request().await;
    drop(client);
    soon(response.closed()).await;

    let (mut client, response) = server.request().await;
    response.send("head").await.unwrap();
    assert_ne!(soon(client.read(&mut [0; 1024])).await.unwrap(), 0);
    assert!(!response.is_closed());
    drop(client);
    soon(response.closed()).await;
}

#[tokio::test]
async fn shutdown_closes_idle_connections_and_waits_for_open_responses() {
    let mut server = Server::start().await;
    let idle = TcpStream::connect(server.address).await.unwrap();
    let (client, response) = server.request().await;
    server.shutdown.send(()).unwrap();

    assert_eq!(read_to_end(idle).await, "");
    assert!(TcpStream::connect(server.address).await.is_err());
    assert!(!server.task.is_finished());
    response.send("head").await.unwrap();
    response.send("last words").await.unwrap();
    drop(response);
    assert!(read_to_end(client).await.ends_with("last words\r\n0\r\n\r\n"));
    soon(server.task).await.unwrap();
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped() {
    let mut server = Server::start().await;
    let (_client, response) = server.request().await;
    let piece: &str = "x".repeat(1 << 16).leak();
    soon(async { while response.send(piece).await.is_ok() {} }).await;
}
