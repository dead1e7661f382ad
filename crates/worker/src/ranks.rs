//! The points of a worker's life at which it waits for the other ranks of its group. Without one, it never waits.

use std::future::pending;

use baton_group::{Group, Order};
use baton_protocol::{Role, Seat};

use crate::Error;

pub(crate) struct Ranks(pub Option<Group>);

impl Ranks {
    pub(crate) fn seat(&self) -> Option<Seat> {
        self.0.as_ref()?.seat()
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

    /// Serves until this rank is `asked` for another role or none, or any other rank is. Then it drains, and steps on
    /// until all have. Gives the role that they all take up.
    pub(crate) async fn serve(
        &self,
        asked: impl Future<Output = Option<Role>>,
        drain: impl Future<Output = ()>,
    ) -> Result<Option<Role>, Error> {
        let Some(group) = &self.0 else {
            let next = asked.await;
            drain.await;
            return Ok(next);
        };
        let drained = async {
            tokio::select! {
                biased;
                next = asked => group.order(next.map_or(Order::Exit, Order::Become)),
                () = group.ordered() => {}
            }
            drain.await;
        };
        tokio::select! {
            () = drained => {}
            error = self.failed() => return Err(error),
        }
        match group.settle().await.map_err(Error::Group)? {
            Order::Become(role) => Ok(Some(role)),
            Order::Exit => Ok(None),
        }
    }
}
