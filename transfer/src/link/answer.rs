//! A source's side of its links.

use std::sync::Arc;

use baton_mesh::Stream;
use tokio::time::timeout;

use crate::node::Node;
use crate::wire::Ask;
use crate::{Error, Transport, local, quic, rdma};

/// Serves one `Request::Link` until it is done or the peer loses interest.
pub(crate) async fn answer(node: Arc<Node>, stream: Stream) {
    tokio::select! {
        () = stream.sender.closed() => {}
        // The peer sees the stream end, and it is the one to report a fill or a link that fails.
        outcome = dispatch(&node, stream) => if let Err(error) = outcome {
            tracing::debug!("a link's request ended: {error}");
        }
    }
}

async fn dispatch(node: &Arc<Node>, mut stream: Stream) -> Result<(), Error> {
    let ask = timeout(node.tuning.stall_timeout, stream.receiver.recv()).await.map_err(|_| Error::Stalled)??;
    let allow = |transport| match node.config.allows(transport) {
        true => Ok(()),
        false => Err(Transport::unavailable(transport, "--transport names another")),
    };
    match ask {
        Ask::Offer => {
            stream.sender.send(&node.offer()).await?;
            std::future::pending().await
        }
        Ask::Local => {
            allow(Transport::Local)?;
            local::admit(node, stream).await
        }
        Ask::Read(target) => {
            allow(Transport::Quic)?;
            quic::send(node, &target, stream).await
        }
        Ask::Rdma => {
            allow(Transport::Rdma)?;
            rdma::accept(node, stream).await
        }
        Ask::Stage(target) => {
            allow(Transport::Rdma)?;
            rdma::stage(node, &target, stream).await
        }
    }
}
