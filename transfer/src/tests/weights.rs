//! Copies of weights.

use std::sync::Arc;
use std::time::Duration;

use baton_pages::{HostPool, Layout, Memory, Pool, PoolError, Span, WeightImage};
use baton_protocol::Request;
use tokio::task::JoinSet;

use super::rig::{TUNING, endpoint, fill, soon};
use crate::ports::small_pool;
use crate::{Config, Error, Ports, Transport, Tuning, WeightLender};

struct NeverCopied;

impl WeightImage for NeverCopied {
    fn memory(&self) -> Memory {
        Memory::Host
    }

    fn parts(&self) -> &[usize] {
        &[100]
    }

    fn window(&self, layout: &Layout, pages: usize) -> Result<Arc<dyn Pool>, PoolError> {
        Ok(Arc::new(HostPool::new(layout, pages)?))
    }

    fn read(&self, _: usize, _: usize, _: &dyn Pool, _: Span) -> Result<(), PoolError> {
        Err(PoolError::BadSpan)
    }

    fn write(&self, _: usize, _: usize, _: &dyn Pool, _: Span) -> Result<(), PoolError> {
        Err(PoolError::BadSpan)
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_source_of_weights_that_hangs_on_a_live_link_is_given_up() {
    let config = Config { transport: Some(Transport::Quic), ..Config::default() };
    let open = |tuning| Ports::open(config.clone(), tuning, endpoint(0)).unwrap();
    let (source, receiver) = (open(TUNING), open(Tuning { stall_timeout: Duration::from_secs(1), ..TUNING }));
    let (pages, fingerprint) = (source.transfer(small_pool().unwrap()).unwrap(), fill(1, 0).fingerprint);
    let lender = WeightLender::new(pages.clone(), Arc::new(NeverCopied), fingerprint);
    lender.open().await.unwrap();
    let hanging = async {
        let (mut links, mut unanswered) = (JoinSet::new(), Vec::new());
        while let Some((request, stream)) = source.endpoint.accept().await {
            let pages = pages.clone();
            match request {
                Request::ReadWeights(_) => unanswered.push(stream),
                _ => drop(links.spawn(async move { pages.serve_link(stream).await })),
            }
        }
        unanswered
    };
    let sources = [source.endpoint.peer()];
    tokio::select! {
        outcome = soon(receiver.fetch_weights(Arc::new(NeverCopied), fingerprint, &sources, drop)) => {
            assert!(matches!(outcome, Err(Error::Stalled)), "{outcome:?}");
        }
        _ = hanging => panic!("the source has closed"),
    }
}
