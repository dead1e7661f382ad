//! Whole groups in one process, over loopback.

use std::net::{SocketAddr, UdpSocket};
use std::sync::mpsc;
use std::thread;

use baton_protocol::Role;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::*;

const LONG: Duration = Duration::from_secs(120);
const SHORT: Duration = Duration::from_millis(100);

fn config(rank: usize, size: usize, leader: impl ToString) -> Config {
    let (bind, secret) = ((Ipv4Addr::LOCALHOST, 0).into(), Secret::from_bytes(b"the secret of this mesh").unwrap());
    let endpoint = EndpointConfig { bind, advertise: None, secret, peer_timeout: LONG };
    Config { rank, size, leader: leader.to_string(), endpoint, terms: "the role decode".into(), patience: LONG }
}

/// Runs `work` on every rank at once.
fn on_each<T: Send>(ranks: &[Group], work: impl Fn(&Group) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(|| work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A group whose ranks have met.
fn whole(size: usize) -> Vec<Group> {
    let ranks = Group::on_loopback(size).unwrap();
    on_each(&ranks, |rank| rank.exchange(()).unwrap());
    ranks
}

/// Two ranks that have met, of which the second has little patience.
fn impatient_pair() -> [Group; 2] {
    loop {
        let leader = Group::start(config(0, 2, "")).unwrap();
        let second = Group::start(Config { patience: 5 * SHORT, ..config(1, 2, leader.address()) }).unwrap();
        let pair = [leader, second];
        // A busy machine may take longer than that to introduce them.
        if on_each(&pair, |rank| rank.exchange(()).inspect_err(|_| pair[0].fail("")).is_ok()) == [true; 2] {
            return pair;
        }
    }
}

#[test]
fn messages_keep_their_order_within_a_channel_whatever_their_sizes() {
    // The first is more than a stream's window, and the second is empty.
    let lens = [2_400_000, 0, 1, 2];
    on_each(&whole(4), |group| {
        let (rank, next, last) = (group.rank(), (group.rank() + 1) % 4, (group.rank() + 3) % 4);
        lens.iter().for_each(|&len| group.send_bytes(Channel::Device, next, vec![rank as u8; len]));
        for round in 0..20 {
            assert_eq!(group.exchange((round, rank)).unwrap(), [0, 1, 2, 3].map(|rank| (round, rank)));
        }
        assert!(lens.iter().all(|&len| group.receive_bytes(Channel::Device, last).unwrap() == vec![last as u8; len]));
    });
}

#[test]
fn an_idle_rank_is_woken_by_a_call_and_by_nothing_else() {
    let (ranks, (wake, woken)) = (whole(2), mpsc::channel());
    ranks[1].on_call(move || wake.send(()).unwrap_or(()));
    ranks[0].send(Channel::Reports, &[1], &());
    assert!(ranks[1].is_ready(Channel::Reports, 0, LONG) && !ranks[1].is_called());
    ranks[0].send(Channel::Calls, &[1], &7);
    woken.recv_timeout(LONG).unwrap();
    assert!(ranks[1].is_called());
    assert_eq!(ranks[1].receive(Channel::Calls, 0), Ok(7));
    assert!(!ranks[1].is_called());
}

#[test]
fn a_failure_ends_every_wait_with_its_cause_and_runs_the_abort() {
    let (ranks, (abort, aborted)) = (whole(3), mpsc::channel());
    ranks[0].on_failure(move || abort.send(()).unwrap());
    let errors = on_each(&ranks, |group| {
        if group.rank() == 2 {
            group.fail("its device is on fire");
        }
        group.exchange(()).and_then(|_| group.exchange(())).unwrap_err().to_string()
    });
    assert_eq!(errors, ["rank 2 failed: its device is on fire"; 3]);
    aborted.recv_timeout(LONG).unwrap();
    assert!(ranks[0].check().is_err() && ranks[0].is_called());
}

#[tokio::test]
async fn a_rank_that_goes_unagreed_fails_an_idle_group() {
    let mut ranks = whole(3);
    ranks.remove(1);
    for error in join_all(ranks.iter().map(Group::failed)).await {
        assert_eq!(error.to_string(), "rank 1 is lost: it was stopped");
    }
}

#[tokio::test]
async fn a_stall_fails_the_group_but_a_long_load_does_not() {
    let stalled = Error::Stalled { rank: 1, patience: 5 * SHORT };
    let pair = impatient_pair();
    on_each(&pair, |group| {
        drop(group.watch());
        thread::sleep(if group.rank() == 0 { 8 * SHORT } else { Duration::ZERO });
        group.exchange(()).unwrap()
    });
    assert_eq!(pair[1].receive_bytes(Channel::Device, 0), Err(stalled.clone()));
    assert_eq!(pair[0].failed().await, stalled);

    let [leader, second] = impatient_pair();
    let _on_the_device = second.watch();
    assert_eq!(leader.failed().await, stalled);
}

#[test]
fn ranks_that_make_different_calls_are_told_so() {
    let call =
        |group: &Group| if group.rank() == 0 { group.exchange([1, 2]).err() } else { group.exchange(true).err() };
    assert!(on_each(&whole(2), call).iter().all(|error| matches!(error, Some(Error::OutOfStep(_)))));
}

#[tokio::test]
async fn orders_reach_every_rank_and_all_settle_on_the_greatest() {
    let ranks = whole(3);
    let prefill = Order::Become(Role::Prefill);
    ranks[2].order(prefill);
    join_all(ranks.iter().map(Group::ordered)).await;
    let mut early = Box::pin(join_all(ranks[..2].iter().map(Group::settle)));
    assert!(tokio::time::timeout(SHORT, &mut early).await.is_err(), "rank 2 has not drained");
    assert_eq!(tokio::join!(early, ranks[2].settle()), (vec![Ok(prefill); 2], Ok(prefill)));
    assert_eq!(ranks[0].ordered().now_or_never(), None);

    ranks[0].order(prefill);
    ranks[1].order(Order::Exit);
    // Each hangs up as soon as it may, which is no failure for those that are slower.
    let exit = async |group: &Group| (group.settle().await, group.close().await).0;
    assert_eq!(join_all(ranks.iter().map(exit)).await, [const { Ok(Order::Exit) }; 3]);
}

#[tokio::test]
async fn a_rank_waits_for_a_leader_that_starts_later_under_a_name() {
    // Nobody answers on this socket until the leader takes its place.
    let placeholder = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let bind: SocketAddr = placeholder.local_addr().unwrap();
    let second = Group::start(config(1, 2, format!("localhost:{}", bind.port()))).unwrap();
    placeholder.recv(&mut [0]).unwrap();
    let mut first = config(0, 2, "");
    first.endpoint.bind = bind;
    assert_eq!(Group::start(first.clone()).err(), Some(Error::InUse(bind)));
    drop(placeholder);
    let first = Group::start(first).unwrap();
    assert_eq!(tokio::join!(first.meet(), second.meet()), (Ok(()), Ok(())));
    assert_eq!(first.id(), Some(second.id().unwrap()));
}

#[tokio::test]
async fn a_rank_that_does_not_belong_is_refused_by_cause() {
    let leader = Group::start(config(0, 3, "")).unwrap();
    let ours = || config(1, 3, leader.address());
    let mut stranger = ours();
    stranger.endpoint.secret = Secret::from_bytes(b"the secret of another mesh").unwrap();
    for (config, cause) in [
        (stranger, "different mesh secret"),
        (Config { size: 2, ..ours() }, "rank 1 is one of 2 ranks, and rank 0 one of 3"),
        (Config { terms: "the role prefill".into(), ..ours() }, "the role prefill, and rank 0 has the role decode"),
    ] {
        let error = Group::start(config).unwrap().failed().await.to_string();
        assert!(error.contains(cause), "{error}");
    }
    let twins = [(); 2].map(|()| Group::start(ours()).unwrap());
    let error = tokio::select! { error = twins[0].failed() => error, error = twins[1].failed() => error };
    assert!(error.to_string().contains("--node-rank"), "{error}");
    assert_eq!(leader.check(), Ok(()));
}

#[tokio::test]
async fn the_wait_for_other_ranks_is_bounded() {
    let alone = Group::start(Config { patience: SHORT, ..config(0, 3, "") }).unwrap();
    assert_eq!(alone.meet().await, Err(Error::Missing { ranks: vec![1, 2], patience: SHORT }));

    let silent = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let alone = Group::start(Config { patience: SHORT, ..config(1, 2, silent.local_addr().unwrap()) }).unwrap();
    assert!(matches!(alone.meet().await, Err(Error::NoLeader { .. })));
}
