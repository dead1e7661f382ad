//! Fills between real engines over loopback. One suite runs over every transport.

mod conformance;
mod faults;
mod links;
mod plans;
mod pool;
mod rig;
mod weights;
mod wire;

use baton_pages::Memory::{Device, Host};

use crate::Transport;
use rig::Setup;

macro_rules! suite {
    ($setup:expr) => {
        suite!($setup;
            conformance::random_layouts_and_page_lists_arrive_exactly_and_nothing_else_is_written,
            conformance::each_group_of_layers_is_read_while_the_next_is_computed,
            conformance::a_receiver_may_cancel_at_every_point,
            conformance::a_source_may_cancel_at_every_point,
            conformance::cancelling_waits_for_the_copy_in_flight,
            conformance::a_source_that_dies_fails_the_fill_and_loses_its_link,
            conformance::ten_thousand_scattered_pages_arrive,
            faults::no_fill_with_faulty_frames_is_committed,
            faults::no_fill_with_faulty_supplies_is_committed,
            faults::a_source_that_stalls_before_its_seal_is_never_committed,
            faults::a_page_that_is_reused_early_is_never_committed,
            faults::a_flipped_bit_in_any_buffer_is_never_committed
        );
    };
    ($setup:expr; $($module:ident::$claim:ident),+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $claim() {
            crate::tests::rig::soon(crate::tests::$module::$claim($setup)).await;
        }
    )+};
}

mod quic {
    use super::*;
    suite!(Setup { transport: Transport::Quic, source: Host, receiver: Host });
}

mod quic_between_gpus {
    use super::*;
    suite!(Setup { transport: Transport::Quic, source: Device, receiver: Device });
}

mod local {
    use super::*;
    suite!(Setup { transport: Transport::Local, source: Host, receiver: Host });
}

mod local_between_gpus {
    use super::*;
    suite!(Setup { transport: Transport::Local, source: Device, receiver: Device });
}

mod local_into_a_gpu {
    use super::*;
    suite!(Setup { transport: Transport::Local, source: Host, receiver: Device };
        conformance::random_layouts_and_page_lists_arrive_exactly_and_nothing_else_is_written);
}

/// These need an RDMA device. The test's GPU has no dma-buf, so its pages are staged.
#[cfg(feature = "rdma-tests")]
mod softroce {
    use super::*;
    suite!(Setup { transport: Transport::Rdma, source: Host, receiver: Host });

    mod rails;

    mod staged_at_the_source {
        use super::*;
        suite!(Setup { transport: Transport::Rdma, source: Device, receiver: Host };
            conformance::each_group_of_layers_is_read_while_the_next_is_computed,
            conformance::a_source_may_cancel_at_every_point);
    }

    mod staged_at_the_receiver {
        use super::*;
        suite!(Setup { transport: Transport::Rdma, source: Host, receiver: Device };
            conformance::each_group_of_layers_is_read_while_the_next_is_computed,
            conformance::a_receiver_may_cancel_at_every_point);
    }

    mod staged_at_both_ends {
        use super::*;
        suite!(Setup { transport: Transport::Rdma, source: Device, receiver: Device };
            conformance::random_layouts_and_page_lists_arrive_exactly_and_nothing_else_is_written);
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn auto_takes_rdma_where_local_cannot_work() {
        let (source, receiver) = links::automatic(Device, Host);
        rig::soon(rig::assert_fills(&source, &receiver, &rig::nsa_fill())).await;
        let [link] = &receiver.transfer.links()[..] else { panic!("one link") };
        assert_eq!(link.transport, "rdma", "{}", link.reason);
        assert!(link.reason.contains("staged at the source") && link.reason.contains("not local: only a GPU"));
    }
}
