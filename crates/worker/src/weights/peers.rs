//! Lending weights to peers, and taking them from peers.

use std::time::Duration;

use baton_checkpoint::Progress;
use baton_engine::{Outline, Resident, WeightSink};
use baton_mesh::{LinkError, Stream};
use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId};
use baton_protocol::{Fill, Member, Peer, Request, random_u64};
use baton_transfer::{Transfer, WeightLender};
use futures_util::stream::{self, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::Loader;
use crate::control::answer;

/// More would not fill one receiver's link any faster.
const SOURCES_MAX: usize = 4;
/// How long the first peer may take to offer its weights, and then how long the others may.
const FIRST_OFFER_TIMEOUT: Duration = Duration::from_secs(10);
const MORE_OFFERS_TIMEOUT: Duration = Duration::from_millis(200);

/// What the fills of one image carry. A source refuses those of any other.
fn fingerprint(model: ModelId, outline: &Outline) -> Fingerprint {
    let parts = Vec::from_iter(outline.parts.iter().flat_map(|&len| (len as u64).to_le_bytes()));
    let layout = Digest::of([outline.layout.as_bytes(), &parts[..]]);
    Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout, draft_layer: false }
}

pub(crate) struct Lender {
    model: ModelId,
    resident: Resident,
    weights: WeightLender,
}

impl Lender {
    pub(crate) fn new(pages: &Transfer, resident: &Resident, model: ModelId) -> Option<Self> {
        let weights = WeightLender::new(pages.clone(), resident.image()?, fingerprint(model, resident.outline()));
        Some(Self { model, resident: resident.clone(), weights })
    }

    pub(crate) async fn offer(&self, model: ModelId, layout: Digest, stream: Stream) -> Result<(), LinkError> {
        let outline = self.resident.outline();
        let offer = if model != self.model {
            Err("it has other weights".into())
        } else if layout != outline.layout {
            Err("it has another kind of device, rank, version or setting".into())
        } else {
            self.weights.open().await.map(|()| outline).map_err(|error| error.to_string())
        };
        answer(stream, &offer).await
    }

    pub(crate) async fn serve(&self, fill: &Fill, stream: Stream) {
        // The receiver is the one to report it, and to turn to another source.
        if let Err(error) = self.weights.serve(stream, fill).await {
            tracing::debug!("weights could not be served: {error}");
        }
    }
}

impl Loader {
    /// Says whether the sink now has the weights of `model`, from those of `members` that have them.
    pub(super) fn take_from_peers(&self, sink: &mut dyn WeightSink, model: ModelId, members: &[Member]) -> bool {
        let alike = members.iter().filter(|member| member.fingerprint.model == model);
        let ranks = alike.flat_map(|member| member.followers.iter().copied().chain([member.peer]));
        let mut members = Vec::from_iter(ranks.filter(|&peer| peer != self.endpoint.peer()));
        // Workers that start together spread over the sources.
        members.sort_by_cached_key(|_| random_u64());
        let offers = self.runtime.block_on(self.offers(&members, model, sink.layout()));
        let Some((_, first)) = offers.first() else { return false };
        let alike = offers.iter().filter(|(_, outline)| outline.parts == first.parts).map(|(peer, _)| *peer);
        let mut attempts = vec![(first, Vec::from_iter(alike))];
        // If the copy turns out wrong, any one of its sources may be the damaged one.
        if offers.len() > 1 {
            attempts.extend(offers.iter().map(|(peer, outline)| (outline, vec![*peer])));
        }
        for (outline, sources) in attempts {
            let addresses = Vec::from_iter(sources.iter().map(|source| source.address.to_string())).join(" and ");
            let bytes = outline.parts.iter().map(|&len| len as u64).fold(0, u64::saturating_add);
            let received = sink.receive(outline, &mut |image| {
                let progress = Progress::new(format!("copying the weights from {addresses}"), bytes);
                let arrived = |bytes| progress.advance(bytes as u64);
                let fetching = self.ports.fetch_weights(image, fingerprint(model, outline), &sources, arrived);
                self.runtime.block_on(fetching).map_err(|error| error.to_string())
            });
            match received {
                Ok(()) => return true,
                Err(error) => tracing::warn!("cannot take the weights from {addresses}: {error}"),
            }
        }
        false
    }

    async fn offers(&self, members: &[Peer], model: ModelId, layout: Digest) -> Vec<(Peer, Outline)> {
        let request = &Request::Weights { model, layout };
        let ask = async |&peer: &Peer| {
            let offer = async { self.endpoint.open(peer, request).await?.receiver.recv().await }.await;
            let offer: Result<Outline, String> = offer.unwrap_or_else(|error: LinkError| Err(error.to_string()));
            match offer {
                Ok(outline) => Some((peer, outline)),
                Err(why) => {
                    tracing::debug!("{} cannot lend its weights: {why}", peer.address);
                    None
                }
            }
        };
        let mut answers = std::pin::pin!(stream::iter(members).map(&ask).buffer_unordered(SOURCES_MAX));
        let (mut offers, mut deadline) = (Vec::new(), Instant::now() + FIRST_OFFER_TIMEOUT);
        while offers.len() < SOURCES_MAX
            && let Ok(Some(offer)) = timeout_at(deadline, answers.next()).await
        {
            if offer.is_some() {
                deadline = deadline.min(Instant::now() + MORE_OFFERS_TIMEOUT);
            }
            offers.extend(offer);
        }
        if offers.is_empty() && !members.is_empty() {
            tracing::info!("no peer can lend its weights to this worker; --log-level debug says why");
        }
        offers
    }
}
