//! How ranks become ready, drain, change role and exit as one.
//!
//! A group serves in terms. An order to any rank ends the term on all: each drains and then settles, which is a barrier.
//! A rank's orders precede its arrival there on every link, so all ranks weigh the same orders and reach one decision.

use baton_protocol::Role;
use serde::{Deserialize, Serialize};

use crate::shared::{Note, Progress};
use crate::{Error, Group};

/// What to do after a drain. Of several orders in one term, the greatest holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Order {
    Wake,
    Become(Role),
    Update,
    Sleep,
    Exit,
}

impl Group {
    /// Gives every rank an order.
    pub fn order(&self, order: Order) {
        let term = self.shared.progress.borrow().term;
        self.shared.announce(Note::Order(term, order));
    }

    /// Resolves once any rank has been given an order in this term. A greater one may still follow. Cancel-safe.
    pub async fn ordered(&self) -> Order {
        self.shared.until(|progress| progress.orders.get(&progress.term).copied()).await
    }

    /// Waits until every rank has called this as often, for as long as they all live.
    pub async fn meet(&self) -> Result<(), Error> {
        self.shared.announce(Note::Arrived);
        let outcome = |Progress { arrivals, failure, .. }: &Progress| {
            let met = arrivals.iter().all(|&count| count >= arrivals[self.rank()]);
            failure.clone().map(Err).or(met.then_some(Ok(())))
        };
        self.shared.until(outcome).await
    }

    /// Says that this rank has drained, and waits until all have. Gives the order that they all follow.
    pub async fn settle(&self) -> Result<Order, Error> {
        self.shared.progress.send_modify(|progress| progress.term += 1);
        self.meet().await?;
        let mut order = Order::Exit;
        self.shared.progress.send_modify(|progress| {
            order = progress.orders.remove(&(progress.term - 1)).unwrap_or(order);
            progress.exiting = order == Order::Exit;
        });
        Ok(order)
    }

    /// Resolves when the group fails. Cancel-safe.
    pub async fn failed(&self) -> Error {
        self.shared.until(|progress| progress.failure.clone()).await
    }

    /// Tells the others that this rank is gone, which fails them unless all have settled on an exit.
    pub async fn close(&self) {
        self.shared.close();
        self.shared.until(|progress| progress.closed.then_some(())).await;
    }
}
