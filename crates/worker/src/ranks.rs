//! The points of a worker's life at which it waits for the other ranks of its group. Without one, it never waits.

use std::future::pending;

use baton_engine::Rank;
use baton_group::{Group, Order};
use baton_protocol::Seat;

use crate::Error;

pub(crate) struct Ranks(pub Option<Group>, pub Rank);

impl Ranks {
    pub(crate) fn seat(&self) -> Option<Seat> {
        let (group, rank @ Rank { sizes, index }) = (self.0.as_ref()?.id()?, self.1);
        let replicas = (sizes.replicas() < sizes.ranks()).then_some(sizes.replicas());
        Some(Seat {
            group,
            rank: index,
            size: sizes.ranks(),
            replicas,
            follows: (!rank.is_leader()).then_some(rank.leader()),
        })
    }

    /// Waits until every rank has come this far.
    pub(crate) async fn meet(&self) -> Result<(), Error> {
        let Some(group) = &self.0 else { return Ok(()) };
        group.meet().await.map_err(Error::Group)
    }

    pub(crate) async fn failed(&self) -> Error {
        let Some(group) = &self.0 else { return pending().await };
        Error::Group(group.failed().await)
    }

    pub(crate) fn order_exit(&self) {
        self.0.iter().for_each(|group| group.order(Order::Exit));
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.0.as_ref().is_some_and(|group| group.check().is_err())
    }

    /// Serves until this rank is `asked` for a change, or any other rank is. Then it drains, and steps on until all
    /// have. Gives the order that they all follow.
    pub(crate) async fn serve(
        &self,
        asked: impl Future<Output = Order>,
        drain: impl AsyncFnOnce(Order),
    ) -> Result<Order, Error> {
        let Some(group) = &self.0 else {
            let order = asked.await;
            drain(order).await;
            return Ok(order);
        };
        let drained = async {
            tokio::select! {
                biased;
                order = asked => group.order(order),
                _ = group.ordered() => {}
            }
            drain(group.ordered().await).await;
        };
        tokio::select! {
            () = drained => {}
            error = self.failed() => return Err(error),
        }
        group.settle().await.map_err(Error::Group)
    }
}
