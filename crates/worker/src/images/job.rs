//! Gets the images that the step loop asks for on behalf of one sequence or fill.

use std::convert::Infallible;
use std::future::pending;

use baton_pages::Digest;
use baton_protocol::{Blob, Content, Embed, Media, Peer, Refusal, Request};
use baton_scheduler::{Event, JobId};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::mpsc;

use crate::state::State;
use crate::step_loop::Message;

/// The encode workers that are tried for one image.
const ENCODERS_MAX: usize = 3;

pub(crate) struct Images {
    media: Media,
    salt: String,
    /// It has what it has just computed pages from, and may as well encode the rest.
    source: Option<Peer>,
    asked: mpsc::UnboundedReceiver<usize>,
}

impl Images {
    /// Tells the step loop where to ask, if the request has any media.
    pub(crate) async fn open(job: JobId, request: &Request, inbox: &mpsc::Sender<Message>) -> Option<Box<Self>> {
        let (media, namespace, source) = match request {
            Request::Generate(it) if !it.params.media.is_empty() => (&it.params.media, &it.namespace, it.source),
            Request::Fill(it) if !it.media.is_empty() && !it.cached_only => (&it.media, &it.namespace, None),
            _ => return None,
        };
        // A policy asks for only a few at a time.
        let (asks, asked) = mpsc::unbounded_channel();
        drop(inbox.send(Message::Images(job, asks)).await);
        Some(Box::new(Self { media: media.clone(), salt: namespace.private_salt().into_owned(), source, asked }))
    }

    /// Runs until it is dropped, which cancels what is under way.
    pub(crate) async fn supply(self, job: JobId, state: &State, inbox: &mpsc::Sender<Message>) -> Infallible {
        let Self { media, salt, source, mut asked } = self;
        let (media, salt, mut running) = (&media, &salt, FuturesUnordered::new());
        loop {
            tokio::select! {
                Some(index) = asked.recv() => running.push(async move {
                    Event::Embedded(job, index, get(state, media, index, salt, source).await)
                }),
                Some(event) = running.next() => drop(inbox.send(Message::Event(event)).await),
                else => return pending().await,
            }
        }
    }
}

async fn get(state: &State, media: &Media, index: usize, salt: &str, source: Option<Peer>) -> Result<Blob, Refusal> {
    let item = &media.items[index];
    let Content::Image(file) = &item.content else { unreachable!("only images are asked for") };
    // Every worker ranks them alike, so an image is always taken to the one that may have it.
    let mut peers = media.encoders.clone();
    peers.sort_by_cached_key(|peer| Digest::of([item.digest.as_bytes().as_slice(), &peer.boot.0.to_le_bytes()]));
    peers.truncate(ENCODERS_MAX);
    peers.extend(source);
    let model = state.context.fingerprint.model;
    let image = Embed { model, salt: salt.to_owned(), digest: item.digest, file: file.clone() };
    state.embedder.get(state.transfer.endpoint(), image, item.rows(), peers).await
}
