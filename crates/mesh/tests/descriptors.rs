//! In a file of its own, because it lowers a limit of the whole process.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use baton_mesh::http::{listen, serve};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[tokio::test]
async fn out_of_file_descriptors_the_http_server_closes_idle_connections_for_new_clients() {
    let listener = listen("127.0.0.1", 0).await.unwrap();
    let connect = || TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (_idle, mut client) = ([connect(), connect()], connect());
    // Less than the time after which they would be closed anyway.
    client.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
    client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();

    setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) }).unwrap();
    let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    tokio::spawn(serve(listener, Router::new().route("/", get("served")), std::future::pending()));
    tokio::time::sleep(Duration::from_millis(200)).await;
    // Room for the idle ones alone.
    hoard.truncate(hoard.len() - 2);

    let mut reply = String::new();
    let reply = tokio::task::spawn_blocking(move || client.read_to_string(&mut reply).map(|_| reply));
    assert!(reply.await.unwrap().unwrap().ends_with("served"));
}
