//! How a transport is chosen, given up and tried again, and what a source allows its peers.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, mpsc as blocking};
use std::time::Duration;

use baton_mesh::LinkError;
use baton_pages::Memory::{self, Device, Host};
use baton_pages::Pool;
use baton_protocol::Request;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

use super::pool::{Call, TestPool};
use super::rig::*;
use crate::link::ask;
use crate::wire::{Ask, Declined, Door, Frame, Target};
use crate::{Config, Error, Range, Supply, Transfer, Transport, Tuning, probe};

const BRIEF: Duration = Duration::from_millis(300);

fn worker(transport: Option<Transport>, tuning: Tuning, memory: Memory) -> Worker {
    Worker::new(transport, tuning, TestPool::new(&nsa(), POOL_PAGES, memory))
}

pub(super) fn automatic(source: Memory, receiver: Memory) -> (Worker, Worker) {
    (worker(None, TUNING, source), worker(None, TUNING, receiver))
}

/// Fills once, and returns the link's transport and its reason.
async fn choice(source: &Worker, receiver: &Worker) -> String {
    soon(assert_fills(source, receiver, &nsa_fill())).await;
    let [link] = &receiver.transfer.links()[..] else { panic!("one link") };
    assert_eq!(link.peer, source.endpoint.peer().address);
    format!("{}: {}", link.transport, link.reason)
}

#[tokio::test(flavor = "multi_thread")]
async fn auto_takes_the_fastest_that_both_ends_prove_and_says_why() {
    let (source, receiver) = automatic(Host, Host);
    assert_eq!(
        choice(&source, &receiver).await,
        "local: the fastest that passed a test read, mapping the source's memory"
    );

    let (source, receiver) = automatic(Device, Host);
    let why = choice(&source, &receiver).await;
    assert!(
        why.starts_with("quic: the fastest that passed a test read, over 2 connections; not local: only a GPU"),
        "{why}"
    );
    assert!(why.contains("; not rdma: "), "{why}");

    let (source, receiver) = (worker(Some(Transport::Quic), TUNING, Host), worker(None, TUNING, Host));
    assert_eq!(choice(&source, &receiver).await, "quic: named by the source's --transport, over 2 connections");
}

#[tokio::test(flavor = "multi_thread")]
async fn auto_passes_over_a_transport_whose_test_read_is_wrong() {
    let (source, receiver) = automatic(Host, Host);
    let [proof, _] = crate::node::spare(source.pool.host.extent().unwrap());
    source.pool.host.write(&[proof], &vec![0; proof.len]).unwrap();
    let why = choice(&source, &receiver).await;
    assert!(why.starts_with("quic") && why.contains("not local: a test read gave the wrong bytes"), "{why}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_transport_never_falls_back() {
    let case = nsa_fill();
    for (source, expected) in [
        (worker(Some(Transport::Quic), TUNING, Host), "the source runs with --transport quic"),
        (worker(None, TUNING, Device), "only a GPU can map a pool that is on a GPU"),
    ] {
        let receiver = worker(Some(Transport::Local), TUNING, Host);
        let error = failure(soon(receiver.pull(&source, &case)).await, &case);
        assert_eq!(error.to_string(), format!("the local transport cannot be used: {expected}"));
    }
    let config = Config { transport: Some(Transport::Rdma), rdma_device: Some("absent".into()), ..Config::default() };
    let refused = Transfer::new(config, endpoint(0), TestPool::new(&nsa(), 1, Host));
    assert!(matches!(refused, Err(Error::Unavailable { transport: Transport::Rdma, .. })));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transport_that_fails_is_left_and_later_tried_again() {
    let after_a_failure = async |retry_after| {
        let (source, receiver) = (worker(None, TUNING, Host), worker(None, Tuning { retry_after, ..TUNING }, Host));
        let case = nsa_fill();
        receiver.pool.intercept(|pool, call, spans| {
            if call == Call::Checksums {
                pool.host.write(&spans[..1], &vec![0; spans[0].len]).unwrap();
            }
        });
        failure(soon(async { tokio::join!(receiver.pull(&source, &case), source.serve(&case)).0 }).await, &case);
        receiver.pool.intercept(|_, _, _| {});
        (source, receiver)
    };
    let (source, receiver) = after_a_failure(TUNING.retry_after).await;
    let why = choice(&source, &receiver).await;
    assert!(why.starts_with("quic") && why.contains("not local: page 0 of the fill does not match"), "{why}");

    let (source, receiver) = after_a_failure(BRIEF).await;
    soon(async { while !choice(&source, &receiver).await.starts_with("local") {} }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn quic_does_without_lanes_that_do_not_answer() {
    for (closed, expected) in
        [(1, "over 1 connection (no answer on UDP port"), (2, "sharing the control connection (no")]
    {
        let (source, receiver) = Setup { transport: Transport::Quic, source: Host, receiver: Host }.nsa_workers();
        for lane in &source.transfer.node.lanes[..closed] {
            lane.endpoint.close().await;
        }
        let why = choice(&source, &receiver).await;
        assert!(why.contains(expected), "{why}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn lanes_take_the_ports_after_a_given_one_unless_they_are_taken() {
    // Below the range from which the system picks, so that no other test is given one of these.
    let bound =
        |port: u16| (0..3).map(|next| UdpSocket::bind(("127.0.0.1", port + next)).ok()).collect::<Option<Vec<_>>>();
    let start = 20_000 + (std::process::id() % 2000) as u16 * 4;
    let (port, mut sockets) = (start..).step_by(4).find_map(|port| Some((port, bound(port)?))).unwrap();
    let _taken = sockets.pop();
    drop(sockets);
    let transfer = Transfer::tuned(Config::default(), TUNING, endpoint(port), TestPool::new(&nsa(), 1, Host)).unwrap();
    let ports: Vec<_> = transfer.node.offer().lanes.iter().map(|lane| lane.address.port()).collect();
    assert!(ports[0] == port + 1 && ports[1] != port + 2, "{ports:?} after {port}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_sources_pool_is_unmapped() {
    let (source, receiver) = automatic(Host, Host);
    let inode = File::from(source.pool.export().unwrap()).metadata().unwrap().ino().to_string();
    let mappings = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_ours = |line: &&str| line.contains("baton-pool") && line.split_whitespace().nth(4) == Some(&inode);
        let mut modes: Vec<_> =
            maps.lines().filter(is_ours).map(|line| line.split(' ').nth(1).unwrap().to_owned()).collect();
        modes.sort();
        modes
    };
    choice(&source, &receiver).await;
    assert_eq!(mappings(), ["r--s", "rw-s"]);
    source.endpoint.close().await;
    soon(until(|| mappings() == ["rw-s"])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pool_goes_only_to_whoever_has_the_key() {
    let source = worker(None, TUNING, Host);
    for (wrong_bits, handed) in [(0, true), (1, false)] {
        let mut stream = ask(&source.endpoint, source.endpoint.peer(), &Ask::Local).await.unwrap();
        let Door { name, key, .. } = stream.receiver.recv::<Result<Door, Declined>>().await.unwrap().unwrap();
        let address = std::os::unix::net::SocketAddr::from_abstract_name(format!("baton-{name:016x}")).unwrap();
        let mut socket = UnixStream::connect_addr(&address.into()).await.unwrap();
        socket.write_all([key[0], key[1] ^ wrong_bits].map(u64::to_be_bytes).as_flattened()).await.unwrap();
        assert_eq!(soon(socket.read_u8()).await.is_ok(), handed);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_sends_only_what_it_has_announced_and_still_holds() {
    let (source, case, (supply, supplies)) = (worker(None, TUNING, Host), nsa_fill(), mpsc::channel(1));
    let (_step, layers) = watch::channel(1);
    supply.try_send(Supply::Computing(source.compute(&case.from), layers)).unwrap();
    let peer = source.endpoint.peer();
    let is_sent = async |ticket, buffers| {
        let read = Ask::Read(Target::Range(ticket, Range { pages: 0..3, buffers }));
        ask(&source.endpoint, peer, &read).await.unwrap().receiver.recv_chunk(1).await.is_ok()
    };
    let mut stream = source.endpoint.open(peer, &Request::Fill(case.fill.clone())).await.unwrap();
    let asking = async {
        let Frame::Ready(ready) = stream.receiver.recv().await.unwrap() else { panic!("not a range") };
        assert!(is_sent(ready.ticket, 0..3).await);
        assert!(!is_sent(ready.ticket, 3..4).await && !is_sent(ready.ticket ^ 1, 0..3).await);
        drop(stream);
        ready.ticket
    };
    let serving = async { source.transfer.serve(source.asked(&case.fill).await, &case.fill, supplies).await };
    let (ticket, served) = soon(async { tokio::join!(asking, serving) }).await;
    assert!(matches!(served, Err(Error::Link(LinkError::Abandoned))) && !is_sent(ticket, 0..3).await);
    source.pool.assert_clean();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_receiver_that_stalls_is_dropped_without_a_seal() {
    let (source, case) = (worker(None, Tuning { stall_timeout: BRIEF, ..TUNING }, Host), nsa_fill());
    let mut stream = source.endpoint.open(source.endpoint.peer(), &Request::Fill(case.fill.clone())).await.unwrap();
    assert!(matches!(soon(source.serve(&case)).await, Err(Error::Stalled)));
    source.pool.assert_clean();
    while let Ok(frame) = stream.receiver.recv().await {
        assert!(matches!(frame, Frame::Ready(_)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_that_stalls_in_a_read_is_given_up_but_one_that_is_computing_is_not() {
    let (source, case) = (worker(Some(Transport::Quic), TUNING, Device), nsa_fill());
    let receiver = worker(None, Tuning { stall_timeout: BRIEF, ..TUNING }, Host);
    // On a busy machine even an honest peer can take this long, so each half is tried until it gets to its point.
    soon(async {
        while receiver.transfer.links.get(&receiver.transfer.node, source.endpoint.peer()).await.is_err() {}
    })
    .await;
    let slow = async || {
        let stream = source.asked(&case.fill).await;
        tokio::time::sleep(2 * BRIEF).await;
        source.transfer.serve(stream, &case.fill, source.supplies(&case)).await
    };
    soon(async { while tokio::join!(receiver.pull(&source, &case), slow()).0.is_err() {} }).await;

    let (release, released) = blocking::channel::<()>();
    let released = Mutex::new(released);
    source.pool.intercept(move |_, call, _| {
        if call == Call::Read {
            released.lock().unwrap().recv().ok();
        }
    });
    let (transfer, fill, supplies) = (source.transfer.clone(), case.fill.clone(), source.supplies(&case));
    let serving = async {
        let stream = source.asked(&case.fill).await;
        Some(tokio::spawn(async move { transfer.serve(stream, &fill, supplies).await }))
    };
    let (outcome, serving) = soon(async { tokio::join!(receiver.pull(&source, &case), serving) }).await;
    assert!(matches!(failure(outcome, &case), Error::Stalled));
    drop(release);
    serving.unwrap().await.unwrap().unwrap_err();
    source.pool.assert_clean();
    receiver.pool.assert_clean();
}

#[tokio::test(flavor = "multi_thread")]
async fn five_hundred_fills_at_once_in_both_directions_all_finish() {
    const EACH_WAY: u32 = 250;
    for (transport, memory) in [(Transport::Quic, Device), (Transport::Quic, Host), (Transport::Local, Host)] {
        let (a, b) = Setup { transport, source: memory, receiver: memory }.workers(&nsa(), 2 * EACH_WAY as usize);
        let case = |page: u32| {
            let fill = baton_protocol::Fill { arrival_us: page.into(), ..fill(64, 0) };
            Case { fill, from: vec![page], into: vec![EACH_WAY + page] }
        };
        let one_way = async |source: &Worker, receiver: &Worker| {
            let pull =
                async |page| receiver.assert_holds(&case(page), &receiver.pull(source, &case(page)).await.unwrap());
            let serve = async |_| {
                let (fill, stream) = source.asked_anything().await;
                source.transfer.serve(stream, &fill, source.supplies(&case(fill.arrival_us as u32))).await.unwrap();
            };
            tokio::join!(join_all((0..EACH_WAY).map(pull)), join_all((0..EACH_WAY).map(serve)));
        };
        soon(async { tokio::join!(one_way(&a, &b), one_way(&b, &a)) }).await;
        a.pool.assert_clean();
        b.pool.assert_clean();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_probe_reports_the_path_and_each_transport() {
    let source = worker(None, TUNING, Host);
    let config = Config { rdma_device: Some("absent".into()), ..Config::default() };
    let found = soon(probe(config, endpoint(0), source.endpoint.peer())).await.unwrap();
    let works: Vec<_> = found.transports.iter().map(|(transport, outcome)| (*transport, outcome.is_ok())).collect();
    assert_eq!(works, [(Transport::Local, true), (Transport::Rdma, false), (Transport::Quic, true)]);
    assert!(found.path.packet_bytes > 1500, "loopback carries more than {}", found.path.packet_bytes);
}
