//! Binding, dialling, and what becomes of a link when its peer goes away.

mod common;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use baton_mesh::{Endpoint, EndpointConfig, LinkError, Stream};
use baton_protocol::{BootId, Peer, Request, random_u64};
use tokio::net::UdpSocket;

use common::{Mortal, SHORT_TIMEOUT, config, endpoint, impatient_endpoint, soon, stranger};

/// Opens a stream and sees one message come back on it. Returns the client's end and the server's.
async fn exchange(client: &Endpoint, server: &Endpoint) -> (Stream, Stream) {
    let mut near = client.open(server.peer(), &Request::Status).await.unwrap();
    let (_, mut far) = soon(server.accept()).await.unwrap();
    far.sender.send(&1).await.unwrap();
    assert_eq!(soon(near.receiver.recv()).await, Ok(1));
    (near, far)
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused_with_the_flag_to_change() {
    let refusal = |config| Endpoint::bind(config).unwrap_err().to_string();
    let taken = endpoint();
    let message = refusal(EndpointConfig { bind: taken.peer().address, ..config() });
    assert!(message.contains(&format!("{} is already in use", taken.peer().address)), "{message}");

    for wildcard in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()] {
        assert!(refusal(EndpointConfig { bind: (wildcard, 0).into(), ..config() }).contains("--advertise-address"));
        assert!(refusal(EndpointConfig { advertise: Some(wildcard), ..config() }).contains("wildcard"));
    }
    assert!(refusal(EndpointConfig { advertise: Some(Ipv6Addr::LOCALHOST.into()), ..config() }).contains("IPv6"));
    for peer_timeout in [Duration::ZERO, Duration::MAX] {
        assert!(refusal(EndpointConfig { peer_timeout, ..config() }).contains("--peer-timeout"));
    }
}

#[tokio::test]
async fn the_advertised_address_takes_the_bound_port() {
    let advertise = Ipv4Addr::new(127, 0, 0, 2).into();
    let address = Endpoint::bind(EndpointConfig { advertise: Some(advertise), ..config() }).unwrap().peer().address;
    assert_eq!(address.ip(), advertise);
    assert_ne!(address.port(), 0);
}

#[tokio::test]
async fn ipv6_works() {
    let on_ipv6 = || Endpoint::bind(EndpointConfig { bind: (Ipv6Addr::LOCALHOST, 0).into(), ..config() }).unwrap();
    let server = on_ipv6();
    exchange(&on_ipv6(), &server).await;
    let from_ipv4 = endpoint().open(server.peer(), &Request::Status).await.unwrap_err();
    assert_eq!(from_ipv4, LinkError::Undialable(server.peer().address));
}

#[tokio::test]
async fn a_wrong_secret_is_named_and_serving_goes_on() {
    let server = endpoint();
    let error = stranger().open(server.peer(), &Request::WatchLoad).await.unwrap_err();
    assert_eq!(error, LinkError::WrongSecret(server.peer().address));
    assert!(error.to_string().contains("--secret-file"));
    exchange(&endpoint(), &server).await;
}

#[tokio::test]
async fn junk_datagrams_disturb_neither_old_links_nor_new_ones() {
    let (client, server) = (endpoint(), endpoint());
    let (mut near, mut far) = exchange(&client, &server).await;

    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    for length in (0..1400).step_by(7) {
        let junk: Vec<u8> = (0..length).map(|_| random_u64() as u8).collect();
        let like_a_handshake = [&[0xc0, 0, 0, 0, 1, 8], &junk[..]].concat();
        socket.send_to(&junk, server.peer().address).await.unwrap();
        socket.send_to(&like_a_handshake, server.peer().address).await.unwrap();
    }
    far.sender.send(&2).await.unwrap();
    assert_eq!(soon(near.receiver.recv()).await, Ok(2));
    exchange(&endpoint(), &server).await;
}

#[tokio::test]
async fn dialling_a_silent_address_fails() {
    let silent = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let peer = Peer { boot: BootId(1), address: silent.local_addr().unwrap() };
    let error = soon(impatient_endpoint().open(peer, &Request::Status)).await.unwrap_err();
    assert_eq!(error, LinkError::Silent(peer.address));
}

#[tokio::test]
async fn a_request_may_wait_far_longer_than_the_peer_timeout() {
    let (client, server) = (impatient_endpoint(), impatient_endpoint());
    let mut near = client.open(server.peer(), &Request::Status).await.unwrap();
    tokio::time::sleep(SHORT_TIMEOUT * 5 / 2).await;
    let (_, mut far) = server.accept().await.unwrap();
    far.sender.send(&1).await.unwrap();
    assert_eq!(near.receiver.recv().await, Ok(1));
}

/// A stream to `server`, which holds its own end open until it dies.
async fn held_open(client: &Endpoint, server: &Mortal) -> Stream {
    let endpoint = server.endpoint.clone();
    server.spawn(async move {
        let (_, mut far) = endpoint.accept().await.unwrap();
        far.sender.send(&1).await.unwrap();
        std::future::pending::<()>().await;
    });
    let mut near = client.open(server.endpoint.peer(), &Request::Status).await.unwrap();
    assert_eq!(soon(near.receiver.recv()).await, Ok(1));
    near
}

#[tokio::test]
async fn a_killed_peer_fails_its_streams() {
    let (client, server) = (impatient_endpoint(), Mortal::new(config()));
    let mut near = held_open(&client, &server).await;
    let address = server.kill().await;
    soon(near.sender.closed()).await;
    assert_eq!(near.receiver.recv::<u8>().await, Err(LinkError::Silent(address)));
}

#[tokio::test]
async fn a_restart_at_the_same_address_resets_old_links_and_is_another_peer() {
    let (client, first) = (endpoint(), Mortal::new(config()));
    let old = first.endpoint.peer();
    let mut near = held_open(&client, &first).await;
    let second = Endpoint::bind(EndpointConfig { bind: first.kill().await, ..config() }).unwrap();

    near.sender.send(&1).await.unwrap();
    assert_eq!(soon(near.receiver.recv::<u8>()).await, Err(LinkError::Restarted(old.address)));
    assert_eq!(client.open(old, &Request::Status).await.unwrap_err(), LinkError::Restarted(old.address));
    exchange(&client, &second).await;
}

#[tokio::test]
async fn closing_tells_peers_and_ends_accepting() {
    let (client, server) = (endpoint(), endpoint());
    let (mut near, _far) = exchange(&client, &server).await;
    let (accepted, ()) = tokio::join!(server.accept(), server.close());

    assert!(accepted.is_none());
    assert_eq!(soon(near.receiver.recv::<u8>()).await, Err(LinkError::ShutDown(server.peer().address)));
    assert_eq!(server.open(client.peer(), &Request::Status).await.unwrap_err(), LinkError::Closed);
}

#[tokio::test]
async fn a_peer_that_ends_on_an_error_is_not_taken_for_one_that_was_stopped() {
    let (client, server) = (endpoint(), endpoint());
    let (mut near, _far) = exchange(&client, &server).await;
    server.close_as_failed().await;

    let error = soon(near.receiver.recv::<u8>()).await.unwrap_err();
    assert_eq!(error, LinkError::Failed(server.peer().address));
    assert!(!error.is_shutdown());
}

#[tokio::test]
async fn closing_does_not_cut_off_a_finished_stream() {
    let (client, server) = (endpoint(), endpoint());
    let (mut near, mut far) = exchange(&client, &server).await;
    far.sender.send(&2).await.unwrap();
    far.sender.finish();
    server.close().await;
    assert_eq!(near.receiver.recv().await, Ok(2));
    assert_eq!(near.receiver.recv::<u8>().await, Err(LinkError::Ended));
}

#[tokio::test]
async fn dropping_an_endpoint_frees_its_port() {
    let (client, server) = (endpoint(), endpoint());
    drop(exchange(&client, &server).await);
    drop(exchange(&server, &client).await);
    let address: SocketAddr = server.peer().address;
    drop(server);
    soon(async {
        while UdpSocket::bind(address).await.is_err() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}
