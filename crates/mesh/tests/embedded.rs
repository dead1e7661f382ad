//! Workers joining a router that holds the directory.

mod common;

use baton_mesh::directory::{self, DirectoryError, Embedded, Location};
use baton_mesh::{Endpoint, EndpointConfig, Members};
use baton_protocol::{Member, Request, Role};

use common::{Mortal, config, endpoint, ids, impatient_endpoint, member, soon, stranger, until_listed};

async fn hold_directory(router: Endpoint, directory: Embedded) {
    while let Some((Request::Join(member), stream)) = router.accept().await {
        let directory = directory.clone();
        tokio::spawn(async move { directory.serve(member, stream).await });
    }
}

fn start(router: Endpoint) -> (Location, Members) {
    let directory = Embedded::default();
    let started = (Location::Router(router.peer().address), directory.members());
    tokio::spawn(hold_directory(router, directory));
    started
}

#[tokio::test]
async fn workers_are_listed_in_order_from_joining_until_they_leave_drop_out_or_close() {
    let (location, mut members) = start(endpoint());
    let workers = [endpoint(), endpoint(), endpoint()];
    directory::reach(&location, &workers[0]).await.unwrap();
    assert!(members.borrow().is_empty());

    let c = directory::register(&location, &workers[2], member("c", &workers[2])).await.unwrap();
    let a = directory::register(&location, &workers[0], member("a", &workers[0])).await.unwrap();
    let _b = directory::register(&location, &workers[1], member("b", &workers[1])).await.unwrap();
    assert_eq!(ids(&members), ["a", "b", "c"]);
    assert_eq!(members.borrow()[0], member("a", &workers[0]));

    a.leave().await;
    until_listed(&mut members, &["b", "c"]).await;
    drop(c);
    until_listed(&mut members, &["b"]).await;
    workers[1].close().await;
    until_listed(&mut members, &[]).await;
}

#[tokio::test]
async fn a_killed_worker_drops_off_the_list() {
    let (location, mut members) = start(impatient_endpoint());
    let worker = Mortal::new(config());
    let endpoint = worker.endpoint.clone();
    let join = async move { directory::register(&location, &endpoint, member("a", &endpoint)).await };
    let _registration = worker.spawn(join).await.unwrap().unwrap();
    assert_eq!(ids(&members), ["a"]);
    worker.kill().await;
    until_listed(&mut members, &[]).await;
}

#[tokio::test]
async fn a_worker_that_joins_twice_is_listed_once_and_outlives_its_first_stream() {
    let (location, mut members) = start(endpoint());
    let (worker, other) = (endpoint(), endpoint());
    let first = directory::register(&location, &worker, member("a", &worker)).await.unwrap();
    let changed = Member { role: Role::Prefill, ..member("a", &worker) };
    let _second = directory::register(&location, &worker, changed.clone()).await.unwrap();
    assert_eq!(**members.borrow(), [changed]);

    first.leave().await;
    let _other = directory::register(&location, &other, member("b", &other)).await.unwrap();
    until_listed(&mut members, &["a", "b"]).await;
}

#[tokio::test]
async fn a_worker_rejoins_a_restarted_router_by_itself() {
    let router = Mortal::new(config());
    router.spawn(hold_directory(router.endpoint.clone(), Embedded::default()));
    let (location, worker) = (Location::Router(router.endpoint.peer().address), impatient_endpoint());
    let _registration = directory::register(&location, &worker, member("a", &worker)).await.unwrap();

    let (_, mut members) = start(Endpoint::bind(EndpointConfig { bind: router.kill().await, ..config() }).unwrap());
    until_listed(&mut members, &["a"]).await;
}

#[tokio::test]
async fn an_absent_router_is_reported_after_a_short_wait() {
    let silent = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = silent.local_addr().unwrap();
    let message = soon(directory::reach(&Location::Router(address), &endpoint())).await.unwrap_err().to_string();
    assert!(message.contains(&format!("{address} is still unreachable")) && message.contains("--join"), "{message}");
}

#[tokio::test]
async fn a_wrong_secret_is_not_mistaken_for_an_absent_router() {
    let (location, members) = start(endpoint());
    let worker = stranger();
    let error = directory::register(&location, &worker, member("a", &worker)).await.unwrap_err();
    assert!(matches!(error, DirectoryError::Link(_)) && error.to_string().contains("--secret-file"), "{error}");
    assert!(members.borrow().is_empty());
}

#[tokio::test]
async fn a_router_without_a_directory_turns_workers_away() {
    let (router, worker) = (endpoint(), endpoint());
    let location = Location::Router(router.peer().address);
    tokio::spawn(async move { while router.accept().await.is_some() {} });
    let error = directory::register(&location, &worker, member("a", &worker)).await.unwrap_err();
    assert!(matches!(error, DirectoryError::TurnedAway(_)), "{error}");
}

#[cfg(not(feature = "etcd"))]
#[tokio::test]
async fn a_build_without_etcd_says_so() {
    let location = Location::Etcd(Default::default());
    assert!(matches!(directory::reach(&location, &endpoint()).await, Err(DirectoryError::BuiltWithoutEtcd)));
    assert!(matches!(directory::Etcd::default().watch().await, Err(DirectoryError::BuiltWithoutEtcd)));
}
