//! A router's view of the records: a snapshot, then the changes since. After any doubt it starts again.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::Member;
use etcd_client::{Client, EventType, GetOptions, GetResponse, KeyValue, WatchOptions, WatchResponse};
use tokio::time::{MissedTickBehavior, interval};

use super::{call, connect, probe, record};
use crate::directory::retry::{self, Failure};
use crate::directory::{DirectoryError, Etcd, Location, Members, publish};

/// A watch on a frozen or unplugged server is as quiet as one with nothing to report. A read tells them apart.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// Over 100,000 records. The client's own limit would stop at about 7,000.
pub(super) const SNAPSHOT_BYTES_MAX: usize = 64 << 20;

pub(in crate::directory) async fn watch(cluster: Etcd) -> Result<Members, DirectoryError> {
    let location = Location::Etcd(cluster.clone());
    let (mut client, first) = retry::briefly(&location, || snapshot(&cluster)).await?;

    let (publisher, members) = tokio::sync::watch::channel(Arc::default());
    let mut view = View { publisher: publisher.clone(), records: BTreeMap::new(), revision: 0 };
    view.replace(&first);
    tokio::spawn(async move {
        let stay_current = async {
            loop {
                let Err(cause) = view.follow(&mut client, &record::folder(&cluster.prefix)).await;
                tracing::warn!("lost touch with {location}: {cause}; serving on with the workers last seen");
                let fresh;
                (client, fresh) = retry::for_ever(|| snapshot(&cluster)).await;
                view.replace(&fresh);
                tracing::info!("back in touch with {location}");
            }
        };
        tokio::select! {
            () = publisher.closed() => {}
            () = stay_current => {}
        }
    });
    Ok(members)
}

async fn snapshot(cluster: &Etcd) -> Result<(Client, GetResponse), Failure> {
    let client = connect(cluster).await?;
    let mut store = client.kv_client().max_decoding_message_size(SNAPSHOT_BYTES_MAX);
    let records = call(store.get(record::folder(&cluster.prefix), Some(GetOptions::new().with_prefix()))).await?;
    Ok((client, records))
}

/// A key's member, or why it has none. The reason is kept so that it is logged only once.
type Records = BTreeMap<Vec<u8>, Result<Member, String>>;

struct View {
    publisher: tokio::sync::watch::Sender<Arc<Vec<Member>>>,
    records: Records,
    /// The store's revision at the last snapshot or probe.
    revision: i64,
}

impl View {
    async fn follow(&mut self, client: &mut Client, folder: &str) -> Result<Infallible, Failure> {
        let options = WatchOptions::new().with_prefix().with_start_revision(self.revision + 1);
        let mut changes = call(client.watch(folder, Some(options))).await?;
        let mut probes = interval(PROBE_INTERVAL);
        probes.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                reply = changes.message() => match reply? {
                    Some(reply) if !reply.canceled() && reply.compact_revision() == 0 => self.apply(&reply),
                    _ => return Err(Failure::Passing("it ended the watch".into())),
                },
                _ = probes.tick() => {
                    // Behind a proxy the store can be replaced while the connection stays up.
                    let revision = probe(client, folder).await?.revision;
                    if revision < std::mem::replace(&mut self.revision, revision) {
                        return Err(Failure::Passing("its store went back in time".into()));
                    }
                }
            }
        }
    }

    fn replace(&mut self, snapshot: &GetResponse) {
        self.records = snapshot.kvs().iter().map(|stored| (stored.key().to_vec(), self.read(stored))).collect();
        self.revision = snapshot.header().map_or(0, |header| header.revision());
        self.publish();
    }

    fn apply(&mut self, changes: &WatchResponse) {
        for event in changes.events() {
            let Some(stored) = event.kv() else { continue };
            match event.event_type() {
                EventType::Put => self.records.insert(stored.key().to_vec(), self.read(stored)),
                EventType::Delete => self.records.remove(stored.key()),
            };
        }
        self.publish();
    }

    fn read(&self, stored: &KeyValue) -> Result<Member, String> {
        let record = record::decode(stored.value());
        if let Err(cause) = &record
            && self.records.get(stored.key()) != Some(&record)
        {
            tracing::warn!("skipping {:?} in etcd: {cause}", String::from_utf8_lossy(stored.key()));
        }
        record
    }

    fn publish(&self) {
        publish(&self.publisher, self.records.values().flatten().cloned());
    }
}
