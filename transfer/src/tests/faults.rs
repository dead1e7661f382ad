//! What every transport must do when a source, or the memory at either end, is faulty.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use baton_mesh::{LinkError, Stream};
use baton_pages::{Pool, Span};
use baton_protocol::{Refusal, Request};
use tokio::sync::{mpsc, watch};

use super::pool::Call;
use super::rig::*;
use crate::wire::{Frame, Ready, Receipt};
use crate::{Error, Range, Supply};

/// Pulls from a source that serves honestly, but whose frames `relay` passes on as it likes. `relay` gets the stream to
/// the source and the one to the receiver.
async fn pull_through(
    source: &Worker,
    receiver: &Worker,
    relay: impl AsyncFnOnce(&mut Stream, Stream) -> Result<(), LinkError>,
) -> Error {
    let case = nsa_fill();
    let relaying = async {
        let near = source.asked(&case.fill).await;
        let mut far = source.endpoint.open(source.endpoint.peer(), &Request::Fill(case.fill.clone())).await.unwrap();
        // Both fail whenever the receiver hangs up first.
        drop(tokio::join!(source.serve(&case), async move { relay(&mut far, near).await }));
    };
    failure(tokio::join!(receiver.pull(source, &case), relaying).0, &case)
}

/// The source's two announcements, cut into one for each buffer of each page.
async fn cells(far: &mut Stream) -> Result<Vec<Ready>, LinkError> {
    let mut cells = Vec::new();
    for _ in 0..2 {
        let Frame::Ready(Ready { ticket, range, ids }) = far.receiver.recv().await? else { panic!("not a range") };
        for (page, id) in range.pages.zip(ids) {
            let cell = |buffer| Range { pages: page..page + 1, buffers: buffer..buffer + 1 };
            cells.extend(range.buffers.clone().map(|buffer| Ready { ticket, range: cell(buffer), ids: vec![id] }));
        }
    }
    Ok(cells)
}

async fn announce(near: &mut Stream, cells: Vec<Ready>) -> Result<(), LinkError> {
    for cell in cells {
        near.sender.send(&Frame::Ready(cell)).await?;
    }
    Ok(())
}

async fn pass_on_seal(far: &mut Stream, mut near: Stream) -> Result<(), LinkError> {
    far.sender.send(&Receipt::All).await?;
    near.sender.send(&far.receiver.recv::<Frame>().await?).await?;
    near.sender.finish();
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LeavesOutScales,
    LeavesOutKeys,
    LeavesOutLastPage,
    RepeatsRange,
    ReachesOutside,
    EndsWithoutSeal,
}

pub(super) async fn no_fill_with_faulty_frames_is_committed(setup: Setup) {
    let (source, receiver) = setup.nsa_workers();
    for (fault, expected) in [
        (Fault::LeavesOutScales, "Incomplete"),
        (Fault::LeavesOutKeys, "BadRange"),
        (Fault::LeavesOutLastPage, "Incomplete"),
        (Fault::RepeatsRange, "BadRange"),
        (Fault::ReachesOutside, "BadRange"),
        (Fault::EndsWithoutSeal, "Link(Ended)"),
    ] {
        let relay = async |far: &mut Stream, mut near: Stream| {
            let (mut cells, before) = (cells(far).await?, receiver.bytes_received());
            match fault {
                Fault::LeavesOutScales => cells.truncate(17),
                Fault::LeavesOutKeys => drop(cells.remove(16)),
                Fault::LeavesOutLastPage => cells.truncate(12),
                Fault::RepeatsRange => cells[6].range.pages = 0..1,
                Fault::ReachesOutside => cells[12].range.pages = usize::MAX - 1..usize::MAX,
                Fault::EndsWithoutSeal => {}
            }
            let len = |cell: &Ready| {
                source.pool.buffers()[cell.range.buffers.start].row_bytes * nsa_fill().rows(cell.range.pages.start)
            };
            let bytes = (expected == "Incomplete").then(|| cells.iter().map(len).sum::<usize>());
            announce(&mut near, cells).await?;
            match bytes {
                // The seal is the source's own, and right for every byte that was read.
                Some(bytes) => {
                    until(|| receiver.bytes_received() == before + bytes).await;
                    pass_on_seal(far, near).await
                }
                None => near.receiver.recv::<Receipt>().await.map(|_| near.sender.finish()),
            }
        };
        assert_eq!(format!("{:?}", pull_through(&source, &receiver, relay).await), expected, "{fault:?}");
    }
    assert_fills(&source, &receiver, &nsa_fill()).await;
}

pub(super) async fn no_fill_with_faulty_supplies_is_committed(setup: Setup) {
    let ((source, receiver), case) = (setup.nsa_workers(), nsa_fill());
    let (pages, done) = (|ids: &[_]| Supply::Pages(source.compute(ids)), || Supply::Done { cached_tokens: 0 });
    let mut other_tokens = case.fill.clone();
    other_tokens.tokens[150] += 1;
    let failed_step = || Supply::Computing(source.compute(&case.from), watch::channel(1).1);
    let faults: [(_, &dyn Fn() -> [Supply; 2], _); 5] = [
        (&case.fill, &|| [pages(&case.from[..2]), done()], "Link(Abandoned)"),
        (&case.fill, &|| [pages(&[0, 1, 2, 3]), done()], "Link(Abandoned)"),
        (&case.fill, &|| [failed_step(), done()], "Link(Abandoned)"),
        (&case.fill, &|| [Supply::Refused(Refusal::Busy), done()], "Refused(Busy)"),
        (&other_tokens, &|| [pages(&case.from), done()], "Corrupt(1)"),
    ];
    for (fill, supplied, expected) in faults {
        let serving = async { source.transfer.serve(source.asked(fill).await, fill, supplies(supplied())).await };
        let error = failure(tokio::join!(receiver.pull(&source, &case), serving).0, &case);
        assert_eq!(format!("{error:?}"), expected);
    }
    assert_fills(&source, &receiver, &case).await;
}

pub(super) async fn a_source_that_stalls_before_its_seal_is_never_committed(setup: Setup) {
    let ((source, receiver), case, (supply, supplies)) = (setup.nsa_workers(), nsa_fill(), mpsc::channel(1));
    supply.try_send(Supply::Pages(source.compute(&case.from))).unwrap();
    let serving = async { source.transfer.serve(source.asked(&case.fill).await, &case.fill, supplies).await };
    let giving_up = async {
        let patience = async {
            until(|| receiver.bytes_received() == case.bytes(&source.pool)).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        tokio::select! {
            outcome = receiver.pull(&source, &case) => panic!("it ended without a seal: {outcome:?}"),
            () = patience => receiver.pool.assert_clean(),
        }
    };
    assert!(matches!(tokio::join!(serving, giving_up).0, Err(Error::Link(LinkError::Abandoned))));
    assert_fills(&source, &receiver, &case).await;
}

pub(super) async fn a_page_that_is_reused_early_is_never_committed(setup: Setup) {
    let ((source, receiver), case) = (setup.nsa_workers(), nsa_fill());

    // Overwritten after it was summed, by a source that believes that it still holds it.
    let overwritten = async |far: &mut Stream, mut near: Stream| {
        let cells = cells(far).await?;
        until(|| source.pool.bytes_summed.load(Ordering::SeqCst) == case.bytes(&source.pool)).await;
        source.pool.host.write(&source.pool.spans(case.from[1], 1)[..1], &[1; 40]).unwrap();
        announce(&mut near, cells).await?;
        near.receiver.recv::<Receipt>().await?;
        pass_on_seal(far, near).await
    };
    assert!(matches!(pull_through(&source, &receiver, overwritten).await, Error::Corrupt(1)));

    // Let go before the receiver reads, which a transport that reads in place cannot notice.
    let released = async |far: &mut Stream, mut near: Stream| {
        let cells = cells(far).await?;
        far.sender.send(&"not a receipt").await?;
        until(|| source.pool.in_use() == 0).await;
        announce(&mut near, cells).await?;
        near.receiver.recv::<Receipt>().await?;
        pass_on_seal(far, near).await
    };
    assert!(matches!(pull_through(&source, &receiver, released).await, Error::Link(LinkError::Abandoned)));
    assert_fills(&source, &receiver, &case).await;
}

pub(super) async fn a_flipped_bit_in_any_buffer_is_never_committed(setup: Setup) {
    let ((source, receiver), case) = (setup.nsa_workers(), nsa_fill());
    // The last valid byte of the latent, the index keys and their scales, in the page that is partly filled.
    for span in receiver.pool.spans(case.into[2], 5).into_iter().skip(3) {
        let (byte, flipped) = ([Span { address: span.address + span.len as u64 - 1, len: 1 }], AtomicBool::new(false));
        receiver.pool.intercept(move |pool, call, spans| {
            if call == Call::Checksums && spans.contains(&span) && !flipped.swap(true, Ordering::SeqCst) {
                pool.host.write(&byte, &[pool.bytes(&byte)[0] ^ 0x10]).unwrap();
            }
        });
        let error = failure(tokio::join!(receiver.pull(&source, &case), source.serve(&case)).0, &case);
        assert!(matches!(error, Error::Corrupt(2)), "{error}");
    }
    assert_fills(&source, &receiver, &case).await;
}
