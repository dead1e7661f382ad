//! The emulated machine's two devices as two rails, between which nothing routes.

use std::process::Command;

use baton_pages::Memory::{self, Device, Host};
use baton_protocol::LinkStatus;

use crate::tests::pool::TestPool;
use crate::tests::rig::*;
use crate::{Config, Transport};

/// A change to the machine, and the script that undoes it.
struct Change(&'static str);

impl Change {
    fn make(script: &str, undo: &'static str) -> Self {
        let change = Self(undo);
        assert!(run(script), "{script}");
        change
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        run(self.0);
    }
}

fn run(script: &str) -> bool {
    Command::new("sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").status().unwrap().success()
}

/// Has sysfs show each device behind one PCIe switch with the GPU of its number.
fn a_gpu_beside_each_device() -> Change {
    let script = "mount -t tmpfs nics /sys/class/infiniband; mount -t tmpfs gpus /sys/bus/pci/devices
        for n in 0 1; do
            switch=/run/buses/pci0000:${n}0/port/switch
            mkdir -p $switch/nic $switch/gpu /sys/class/infiniband/rxe$n
            ln -s /sys/devices/virtual/infiniband/rxe$n/* /sys/class/infiniband/rxe$n
            ln -s $switch/nic /sys/class/infiniband/rxe$n/device
            ln -s $switch/gpu /sys/bus/pci/devices/0000:0$n:00.0
        done";
    Change::make(script, "umount /sys/class/infiniband /sys/bus/pci/devices")
}

/// A third NIC, with an address on the second rail's subnet and no cable to it.
fn a_loose_nic() -> Change {
    let script = "ip link add loose type dummy; ip link set loose up; ip addr add 198.51.100.2/24 dev loose
        rdma link add rxe2 type rxe netdev loose
        until grep -qs ^0000:0000:0000:0000:0000:ffff: /sys/class/infiniband/rxe2/ports/1/gids/[0-3]; do sleep 0.1; done";
    Change::make(script, "rdma link delete rxe2; ip link delete loose")
}

fn worker(transport: Option<Transport>, devices: &str, memory: Memory, gpu: usize) -> Worker {
    let pool = TestPool::new(&nsa(), POOL_PAGES, memory);
    if memory == Device {
        pool.pci_address.set(format!("0000:0{gpu}:00.0")).unwrap();
    }
    Worker::with(Config { transport, rdma_device: Some(devices.into()), ..Config::default() }, TUNING, pool)
}

/// Fills once.
async fn link(source: &Worker, receiver: &Worker) -> LinkStatus {
    soon(assert_fills(source, receiver, &nsa_fill())).await;
    receiver.transfer.links().into_iter().find(|link| link.peer == source.endpoint.peer().address).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_pair_of_ranks_uses_rdma_on_the_receivers_rail() {
    let _buses = a_gpu_beside_each_device();
    let ranks = || [0, 1].map(|gpu| worker(Some(Transport::Rdma), "", Device, gpu));
    let (sources, receivers) = (ranks(), ranks());
    for (rail, receiver) in receivers.iter().enumerate() {
        for (nearest, source) in sources.iter().enumerate() {
            let LinkStatus { transport, reason, degraded, .. } = link(source, receiver).await;
            assert!(transport == "rdma" && !degraded && reason.contains(&format!("over rxe{rail}:1")), "{reason}");
            assert_eq!(reason.contains("the nearest ports do not reach each other"), nearest != rail, "{reason}");
            // Only the test's GPU keeps the nearest NIC from reaching it.
            assert!(!reason.contains("shares no PCIe switch"), "{reason}");
        }
    }

    let (source, receiver) = (worker(Some(Transport::Rdma), "rxe1", Device, 1), &receivers[0]);
    let LinkStatus { reason, degraded, .. } = link(&source, receiver).await;
    assert!(!degraded && reason.contains("over rxe1:1") && reason.contains("shares no PCIe switch"), "{reason}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_test_read_finds_a_dead_lane_and_the_link_goes_on_without_it() {
    let _nic = a_loose_nic();
    let [source, receiver] = ["rxe0,rxe1", "rxe0,rxe2"].map(|devices| worker(Some(Transport::Rdma), devices, Host, 0));
    let LinkStatus { reason, degraded, .. } = link(&source, &receiver).await;
    let (live, dead) = reason.split_once("without the dead lane").expect(&reason);
    assert!(degraded && live.contains("over rxe0:1") && dead.contains("198.51.100.2"), "{reason}");

    // A port that has gone down is offered to nobody, and its link must still be tried again.
    assert!(run("ip link set loose down"));
    let LinkStatus { reason, degraded, .. } =
        link(&worker(Some(Transport::Rdma), "rxe0,rxe1", Host, 0), &receiver).await;
    assert!(degraded && reason.contains("without the dead lane of a port") && reason.contains("rxe2"), "{reason}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn separate_rails_with_one_prefix_do_not_mark_a_link() {
    let _nic = a_loose_nic();
    let [source, receiver] = ["rxe1", "rxe1,rxe2"].map(|devices| worker(Some(Transport::Rdma), devices, Host, 0));
    let LinkStatus { reason, degraded, .. } = link(&source, &receiver).await;
    assert!(!degraded && reason.contains("over rxe1:1") && !reason.contains("rxe2"), "{reason}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_pair_with_no_rail_in_common_falls_to_quic_and_is_marked() {
    let (source, receiver) = (worker(None, "rxe0", Device, 0), worker(None, "rxe1", Host, 0));
    let LinkStatus { transport, reason, degraded, .. } = link(&source, &receiver).await;
    assert!(transport == "quic" && degraded && reason.contains("not rdma: no lane works"), "{reason}");
}
