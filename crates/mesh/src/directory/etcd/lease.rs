//! A worker's record, and the lease that removes it when the worker dies.

use std::convert::Infallible;
use std::time::Duration;

use baton_protocol::Member;
use etcd_client::{Client, PutOptions};
use tokio::time::sleep;

use super::{call, connect, probe, record, remember};
use crate::directory::Etcd;
use crate::directory::retry::Failure;

/// Long enough to notice a silent server and move to another. Routers notice a dead worker sooner, by its link.
const LEASE_SECONDS: i64 = 8;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

pub(in crate::directory) struct Leased {
    client: Client,
    lease: i64,
    key: String,
    cluster: Etcd,
}

impl Leased {
    /// Moves a record that is still there to the new lease, so routers see no gap.
    pub(in crate::directory) async fn new(cluster: &Etcd, member: &Member) -> Result<Self, Failure> {
        let mut client = connect(cluster).await?;
        remember(&mut client, cluster, member).await?;
        let lease = call(client.lease_grant(LEASE_SECONDS, None)).await?.id();
        let key = record::key(&cluster.prefix, member);
        call(client.put(key.as_str(), record::encode(member), Some(PutOptions::new().with_lease(lease)))).await?;
        Ok(Self { client, lease, key, cluster: cluster.clone() })
    }

    pub(in crate::directory) async fn lost(&mut self) -> Failure {
        let Err(failure) = self.renew().await;
        failure
    }

    async fn renew(&mut self) -> Result<Infallible, Failure> {
        let (mut keeper, mut replies) = call(self.client.lease_keep_alive(self.lease)).await?;
        loop {
            sleep(RENEWAL_INTERVAL).await;
            call(keeper.keep_alive()).await?;
            if call(replies.message()).await?.is_none_or(|reply| reply.ttl() <= 0) {
                return Err(Failure::Passing("the lease is gone".into()));
            }
            if !probe(&mut self.client, &self.key).await?.exists {
                return Err(Failure::Passing("the record was deleted".into()));
            }
        }
    }

    /// Connects anew, because the server in use may be the one that is down.
    pub(in crate::directory) async fn leave(self) {
        let delete = async { call(connect(&self.cluster).await?.delete(self.key, None)).await };
        if let Err(cause) = delete.await {
            tracing::warn!("cannot remove this worker from etcd: {cause}; its record will expire by itself");
        }
    }
}
