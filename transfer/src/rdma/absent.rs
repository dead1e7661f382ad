//! Stands in for the RDMA transport in a build without it.

use std::fmt;
use std::sync::Arc;

use baton_mesh::Stream;
use baton_protocol::Peer;

use crate::node::Node;
use crate::piece::{Appetite, Piece, Sums};
use crate::wire::{Declined, Target};
use crate::{Error, Transport};

const ABSENT: &str = "baton was built without `--features rdma`";

#[derive(Default)]
pub(crate) struct Cards {}

pub(crate) fn check(node: &Node) -> Result<(), Error> {
    let Cards {} = node.cards;
    Err(Transport::Rdma.unavailable(ABSENT))
}

pub(crate) async fn accept(_: &Arc<Node>, Stream { mut sender, .. }: Stream) -> Result<(), Error> {
    sender.send(&Err::<(), _>(Declined::from(&Transport::Rdma.unavailable(ABSENT)))).await?;
    sender.finish();
    Ok(())
}

pub(crate) async fn stage(node: &Arc<Node>, _: &Target, _: Stream) -> Result<(), Error> {
    check(node)
}

pub(crate) enum Reader {}

impl Reader {
    pub(crate) async fn connect(_: &Arc<Node>, _: Peer) -> Result<Self, Error> {
        Err(Transport::Rdma.unavailable(ABSENT))
    }

    pub(crate) fn is_partial(&self) -> bool {
        match *self {}
    }

    pub(crate) fn appetite(&self) -> Appetite {
        match *self {}
    }

    pub(crate) async fn read(&self, _: Piece) -> Result<Sums, Error> {
        match *self {}
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {}
    }
}
