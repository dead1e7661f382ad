//! The end that has pages, or is computing them.

use std::time::Duration;

use baton_kernels::Pool;
use baton_mesh::{Fill, Refusal, Sender};
use baton_pages::Filled;
use tokio::sync::{mpsc, watch};
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::manifest::{Manifest, total_len};
use crate::{Error, Frame};

/// A receiver has reserved its pages and has no reason to pause. One that takes this long over a range is dropped, so
/// that it cannot pin ours for ever. A dead one is noticed much sooner, by its link.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// What a source's scheduler has for one fill.
#[derive(Debug)]
pub enum Supply {
    /// The fill's next pages, whose rows are final. The claims are held until those rows have been read.
    Pages(Vec<Filled>),
    /// The fill's next pages, which the running step is computing. The watch counts the layers whose rows are final.
    Computing(Vec<Filled>, watch::Receiver<usize>),
    Done {
        cached_tokens: usize,
    },
    Refused(Refusal),
}

/// Answers `fill` with pages as they are supplied.
pub async fn serve(
    mut sender: Sender,
    fill: &Fill,
    pool: &dyn Pool,
    mut supplies: mpsc::Receiver<Supply>,
) -> Result<(), Error> {
    let mut manifest = Manifest::new(fill, pool.buffers());
    let mut ids = Vec::new();
    sender.yield_to_control();
    let last = loop {
        let pages = match supplies.recv().await.ok_or(Error::Incomplete)? {
            Supply::Pages(pages) => pages,
            Supply::Computing(pages, mut layers) => {
                let all = |&done: &usize| pool.buffers().iter().all(|buffer| buffer.layer < done);
                layers.wait_for(all).await.map_err(|_| Error::Incomplete)?;
                pages
            }
            Supply::Done { cached_tokens } => break Frame::Seal { checksums: manifest.checksums()?, cached_tokens },
            Supply::Refused(refusal) => break Frame::Refused(refusal),
        };
        let first = ids.len();
        ids.extend(pages.iter().map(Filled::id));
        for range in manifest.plan(first..ids.len()) {
            let spans = manifest.spans(&range, &ids)?;
            let mut bytes = vec![0; total_len(&spans)];
            let sums = block_in_place(|| pool.read(&spans, &mut bytes).and_then(|()| pool.checksums(&spans)))?;
            manifest.record(&range, &sums);
            send(&mut sender, &Frame::Range(range), bytes).await?;
        }
        drop(pages);
    };
    send(&mut sender, &last, Vec::new()).await?;
    sender.finish();
    Ok(())
}

async fn send(sender: &mut Sender, frame: &Frame, payload: Vec<u8>) -> Result<(), Error> {
    let sending = async {
        sender.send(frame).await?;
        sender.send_bytes(payload).await
    };
    Ok(timeout(STALL_TIMEOUT, sending).await.map_err(|_| Error::Stalled)??)
}
