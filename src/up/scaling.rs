//! What changes the number of workers once the mesh is up: `baton scale`, and the router's own estimate.

use std::future::pending;
use std::time::Duration;

use baton_mesh::{Endpoint, Stream};
use baton_protocol::{Request, Role};
use baton_router::{Demand, MeshStatus, Needed};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::supervisor::{Supervisor, WorkerSpec};
use crate::client::Client;
use crate::flags::WORKERS_MAX;

/// As often as the router renews its estimate.
const AUTOSCALE_INTERVAL: Duration = Duration::from_secs(1);
/// After a worker could not be added, such as for want of GPU memory.
const AUTOSCALE_BACKOFF: Duration = Duration::from_secs(30);

pub(super) struct Autoscale {
    pub router: Client,
    /// The counts that the mesh started with are also its least.
    pub least_prefill: usize,
    pub least_decode: usize,
    pub least_encode: usize,
    pub most: usize,
}

/// Makes one change at a time, until the endpoint closes.
pub(super) async fn follow(
    endpoint: &Endpoint,
    autoscale: Option<Autoscale>,
    supervisor: &mut Supervisor,
    spec: &WorkerSpec,
) {
    let mut pause = AUTOSCALE_INTERVAL;
    loop {
        let wanted = async {
            let Some(autoscale) = &autoscale else { return pending().await };
            sleep(pause).await;
            autoscale.wanted().await
        };
        tokio::select! {
            accepted = endpoint.accept() => {
                let Some((request, Stream { mut sender, .. })) = accepted else { return };
                let Request::Scale { role, count } = request else { continue };
                let result = supervisor.scale(spec, role, count.min(WORKERS_MAX as usize)).await;
                let answer = result.map(|()| autoscale.is_some()).map_err(|error| format!("{error:#}"));
                if sender.send(&answer).await.is_ok() {
                    sender.finish();
                }
            }
            wanted = wanted => pause = apply(wanted, supervisor, spec).await,
        }
    }
}

/// Returns how long to wait before looking again.
async fn apply(wanted: Option<[(Role, usize); 3]>, supervisor: &mut Supervisor, spec: &WorkerSpec) -> Duration {
    let mut pause = AUTOSCALE_INTERVAL;
    for (role, count) in wanted.into_iter().flatten() {
        if supervisor.count(role) != count {
            tracing::info!("scaling {role} from {} to {count}", supervisor.count(role));
            if let Err(error) = supervisor.scale(spec, role, count).await {
                tracing::warn!("cannot scale {role}: {error:#}");
                pause = AUTOSCALE_BACKOFF;
            }
        }
    }
    pause
}

impl Autoscale {
    async fn wanted(&self) -> Option<[(Role, usize); 3]> {
        let router = self.router.clone();
        let MeshStatus { needed: Demand { prefill, decode, encode }, .. } =
            spawn_blocking(move || router.status()).await.ok()?.ok()?;
        let count =
            |Needed { workers, for_queue }, least| ((workers + for_queue).ceil() as usize).min(self.most).max(least);
        Some([
            (Role::Prefill, count(prefill, self.least_prefill)),
            (Role::Decode, count(decode, self.least_decode)),
            (Role::Encode, count(encode, self.least_encode)),
        ])
    }
}
