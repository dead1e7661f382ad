//! Uploads from ordinary memory at the speed of the bus.
//!
//! The driver would copy such memory to a pinned buffer on one thread. Here several do, each with a buffer and a stream.

use std::{
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle},
};

use baton_weights::Dtype;
use bytes::Bytes;
use half::{bf16, f16};

use super::driver::{Address, Context, Pinned, Stream};
use crate::{Error, Result};

/// A core copies at about an eighth of the speed of PCIe 5, and waits for its own uploads too.
pub(super) const THREADS: usize = 12;
/// Small enough to stay in a core's cache until the card has read it.
pub(super) const PIECE_BYTES_MAX: usize = 2 << 20;
const PIECE_BYTES_MIN: usize = 256 << 10;

/// Bytes for the device. Floats of another type become bf16 on their way.
pub(super) struct Upload {
    pub(super) to: Address,
    pub(super) bytes: Bytes,
    pub(super) dtype: Dtype,
}

impl Upload {
    pub(super) fn verbatim(to: Address, bytes: Bytes) -> Self {
        Self { to, bytes, dtype: Dtype::Bf16 }
    }

    /// What its first `bytes` become.
    fn landed(&self, bytes: usize) -> usize {
        if self.dtype == Dtype::F32 { bytes / 2 } else { bytes }
    }
}

type Job = (Upload, mpsc::Sender<Result<()>>);

/// Its threads start with the first upload, and have ended once it is dropped.
pub(super) struct Stager {
    context: Arc<Context>,
    jobs: Option<mpsc::Sender<Job>>,
    threads: Vec<JoinHandle<()>>,
}

impl Stager {
    pub(super) fn new(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), jobs: None, threads: Vec::new() }
    }

    /// Returns once no copy is under way, even if one failed. No queued kernel may be using the targets.
    pub(super) fn upload(&mut self, uploads: Vec<Upload>) -> Result<()> {
        let total: usize = uploads.iter().map(|upload| upload.bytes.len()).sum();
        if total == 0 {
            return Ok(());
        }
        let jobs = match &self.jobs {
            Some(jobs) => jobs,
            None => self.jobs.insert(start(&self.context, &mut self.threads)?),
        };
        let step = (total / THREADS).next_power_of_two().clamp(PIECE_BYTES_MIN, PIECE_BYTES_MAX);
        let ((done, outcomes), mut pieces) = (mpsc::channel(), 0);
        for upload in uploads {
            for at in (0..upload.bytes.len()).step_by(step) {
                let bytes = upload.bytes.slice(at..upload.bytes.len().min(at + step));
                let piece = Upload { to: upload.to + upload.landed(at) as u64, bytes, dtype: upload.dtype };
                drop(jobs.send((piece, done.clone())));
                pieces += 1;
            }
        }
        drop(done);
        let outcomes = Vec::from_iter(outcomes);
        if outcomes.len() < pieces {
            return Err(Error::Driver("a thread that uploads weights has died".into()));
        }
        outcomes.into_iter().collect()
    }
}

impl Drop for Stager {
    fn drop(&mut self) {
        // Each thread frees its lane as it ends, which must not race with the driver's unloading at exit.
        self.jobs = None;
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}

/// A stream, and pinned memory for one piece.
pub(super) fn lane(context: &Arc<Context>) -> Result<(Stream, Pinned)> {
    let buffer = Pinned::new(context, "moving weights", PIECE_BYTES_MAX / 4)?;
    Ok((Stream::for_steps(context, false)?, buffer))
}

fn start(context: &Arc<Context>, threads: &mut Vec<JoinHandle<()>>) -> Result<mpsc::Sender<Job>> {
    let (jobs, queue) = mpsc::channel::<Job>();
    let queue = Arc::new(Mutex::new(queue));
    for _ in 0..THREADS.min(thread::available_parallelism().map_or(1, usize::from)) {
        let ((stream, mut buffer), queue) = (lane(context)?, queue.clone());
        threads.push(thread::spawn(move || {
            let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
            while let Ok((piece, done)) = next() {
                drop(done.send(send(&stream, buffer.bytes(), piece)));
            }
        }));
    }
    Ok(jobs)
}

fn send(stream: &Stream, buffer: &mut [u8], piece: Upload) -> Result<()> {
    let staged = &mut buffer[..piece.landed(piece.bytes.len())];
    convert(piece.dtype, &piece.bytes, staged);
    stream.context.bind()?;
    stream.upload(piece.to, staged).and_then(|()| stream.finish())
}

fn convert(dtype: Dtype, from: &[u8], to: &mut [u8]) {
    fn each<const N: usize>(from: &[u8], to: &mut [u8], value: impl Fn([u8; N]) -> f32) {
        for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
            *to = bf16::from_f32(value(*from)).to_le_bytes();
        }
    }
    match dtype {
        Dtype::Bf16 => to.copy_from_slice(from),
        Dtype::F16 => each(from, to, |bytes| f16::from_le_bytes(bytes).into()),
        Dtype::F32 => each(from, to, f32::from_le_bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_of_every_type_land_as_bf16() {
        let values = [1.5f32, -0.25, 96.0];
        let expected = values.map(|value| bf16::from_f32(value).to_le_bytes()).concat();
        let halves = values.map(|value| f16::from_f32(value).to_le_bytes()).concat();
        let singles = values.map(f32::to_le_bytes).concat();
        for (dtype, bytes) in [(Dtype::Bf16, expected.clone()), (Dtype::F16, halves), (Dtype::F32, singles)] {
            let upload = Upload { to: 0, bytes: bytes.into(), dtype };
            let mut landed = vec![0; upload.landed(upload.bytes.len())];
            convert(dtype, &upload.bytes, &mut landed);
            assert_eq!(landed, expected, "{dtype:?}");
        }
    }
}
