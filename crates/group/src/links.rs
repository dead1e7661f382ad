//! The thread that carries a rank's notes. It does nothing else, so a busy worker still shows that it lives.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use baton_mesh::{BindError, Endpoint, LinkError, Receiver, Sender, Stream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::shared::{Letter, Note, Shared};
use crate::{Config, Error, rendezvous};

/// A step of 32,768 rows of 7,168 floats is just under this.
const PART_BYTES_MAX: usize = 1 << 30;
/// How long last words may wait for a rank that reads nothing.
const FAREWELL_PATIENCE: Duration = Duration::from_millis(500);
/// How often in one patience the watchdog looks.
const LOOKS: u32 = 20;

pub(crate) fn start(config: Config) -> Result<(Arc<Shared>, SocketAddr), Error> {
    let failed = |cause: &dyn fmt::Display| Error::Listen(cause.to_string());
    let (shared, letters) = Shared::new(&config);
    let shared = Arc::new(shared);
    let (bound, address) = std::sync::mpsc::sync_channel(1);
    let theirs = Arc::clone(&shared);
    let carry = move || -> Result<(), Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|e| failed(&e))?;
        runtime.block_on(async {
            let endpoint = Endpoint::bind(config.endpoint.clone()).map_err(|error| match error {
                BindError::InUse(address) => Error::InUse(address),
                other => failed(&other),
            })?;
            bound.send(endpoint.peer().address).ok();
            run(&theirs, &config, &endpoint, letters).await;
            Ok(())
        })
    };
    let thread = thread::Builder::new().name("group".into()).spawn(carry).map_err(|error| failed(&error))?;
    match address.recv() {
        Ok(address) => Ok((shared, address)),
        Err(ended) => Err(thread.join().ok().and_then(Result::err).unwrap_or_else(|| failed(&ended))),
    }
}

async fn run(
    shared: &Arc<Shared>,
    config: &Config,
    endpoint: &Endpoint,
    mut letters: BTreeMap<usize, mpsc::Receiver<Letter>>,
) {
    let mut writers = JoinSet::new();
    let serve = async {
        let (id, streams) = rendezvous::meet(config, endpoint).await?;
        shared.id.get_or_init(|| id);
        for (rank, Stream { sender, receiver }) in streams {
            writers.spawn(write(sender, letters.remove(&rank).expect("every other rank has an outbox")));
            tokio::spawn(read(Arc::clone(shared), rank, receiver));
        }
        while shared.inbox().watched.is_none_or(|since| since.elapsed() < shared.patience) {
            sleep(shared.patience / LOOKS).await;
        }
        Err(Error::Stalled { rank: shared.rank, patience: shared.patience })
    };
    let ending = shared.until(|progress| match &progress.failure {
        _ if progress.exiting && (progress.closing || progress.failure.is_some()) => Some(Ok(())),
        Some(failure) => Some(Err(failure.clone())),
        None => progress.closing.then(|| Err(Error::Lost { rank: shared.rank, cause: "it was stopped".into() })),
    });
    let outcome = tokio::select! { outcome = serve => outcome, outcome = ending => outcome };
    let farewell = outcome.clone().map_or_else(Note::Failed, |()| Note::Left);
    shared.send(&farewell);
    shared.fail(outcome.err().unwrap_or(Error::Left(shared.rank)));
    timeout(FAREWELL_PATIENCE, writers.join_all()).await.ok();
    endpoint.close().await;
    shared.progress.send_modify(|progress| progress.closed = true);
}

/// A failure here is one of the link, which its reader reports after whatever the other rank had to say.
async fn write(mut sender: Sender, mut letters: mpsc::Receiver<Letter>) -> Result<(), LinkError> {
    while let Some((note, bytes)) = letters.recv().await {
        sender.send(&note).await?;
        sender.send_bytes(bytes).await?;
        if matches!(note, Note::Left | Note::Failed(_)) {
            break;
        }
    }
    sender.finish();
    Ok(())
}

async fn read(shared: Arc<Shared>, rank: usize, mut receiver: Receiver) {
    loop {
        match next_letter(&mut receiver).await {
            Ok(last @ (Note::Left | Note::Failed(_), _)) => return shared.receive(rank, last),
            Ok(letter) => shared.receive(rank, letter),
            Err(error) => return shared.fail(Error::Lost { rank, cause: error.to_string() }),
        }
    }
}

async fn next_letter(receiver: &mut Receiver) -> Result<Letter, LinkError> {
    let note = receiver.recv().await?;
    let mut bytes = match note {
        Note::Message(_, len) if len > PART_BYTES_MAX => {
            return Err(LinkError::Malformed(format!("a part of {len} bytes is over the limit of {PART_BYTES_MAX}")));
        }
        Note::Message(_, len) => vec![0; len],
        _ => Vec::new(),
    };
    receiver.recv_bytes(&mut bytes).await?;
    Ok((note, bytes))
}
