//! A model's weights as the card holds them, to be copied to a peer or to the host and back.
//!
//! The buffers hold no addresses. So a device that has loaded dummy weights of the same formats can take another's bytes.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use baton_pages::{Digest, Layout, Memory, Pool, PoolError, Span, WeightImage};
use bytes::Bytes;
use memmap2::{Advice, MmapMut};

use super::{
    Cuda, Experts, Matrix, Vector,
    driver::{Address, Buffer, Context, Stream},
    pool,
    stager::{self, PIECE_BYTES_MAX, THREADS, Upload},
};
use crate::{Error, Result};

/// One block sums this much, so that the whole card works on a model.
const SUMMED_BYTES: usize = 1 << 20;

/// The sources that decide where a weight's bytes lie.
const LAYOUT_SOURCES: [&str; 4] = [
    include_str!("experts/bands.cu"),
    include_str!("experts/bands.cuh"),
    include_str!("quantised/pack.cu"),
    include_str!("quantised/strips.cuh"),
];

/// It keeps the weights' memory, even after their device is gone.
pub struct Image {
    context: Arc<Context>,
    buffers: Vec<Buffer>,
    parts: Vec<usize>,
}

impl Cuda {
    pub fn image(&self, (matrices, vectors, experts): (&[Matrix], &[Vector], &[Experts])) -> Image {
        let vectors = vectors.iter().map(|vector| &vector.buffer);
        let all =
            vectors.chain(matrices.iter().flat_map(Matrix::buffers)).chain(experts.iter().flat_map(Experts::buffers));
        let buffers = Vec::from_iter(all.cloned());
        let parts = buffers.iter().map(|buffer| buffer.bytes).collect();
        Image { context: self.core.stream.context.clone(), buffers, parts }
    }

    /// The same for devices that lay the same weights out alike.
    pub fn image_layout(&self) -> Digest {
        let target = format!("{} {:?}", env!("CARGO_PKG_VERSION"), self.core.target);
        Digest::of(LAYOUT_SOURCES.into_iter().chain([target.as_str()]))
    }

    /// Sums every byte on the card. It is for a device that has no pool yet.
    pub fn image_checksum(&self, image: &Image) -> Result<Digest> {
        let cut = |buffer: &Buffer| {
            let (address, bytes) = (buffer.address, buffer.bytes);
            let span = move |at: usize| Span { address: address + at as u64, len: SUMMED_BYTES.min(bytes - at) };
            (0..bytes).step_by(SUMMED_BYTES).map(span)
        };
        let copier = self.copier.as_ref().ok_or_else(|| Error::Unsupported("the device has a pool".into()))?;
        let sums = copier.checksums(&Vec::from_iter(image.buffers.iter().flat_map(cut)))?;
        Ok(Digest::of(sums.into_iter().map(u64::to_le_bytes)))
    }

    /// Overwrites an image with what [`Image::download`] gave of one with the same parts.
    pub fn restore(&mut self, image: &Image, parts: &[Bytes]) -> Result<()> {
        if !parts.iter().map(Bytes::len).eq(image.parts.iter().copied()) {
            return Err(Error::BadSpan);
        }
        let uploads = image.buffers.iter().zip(parts).map(|(to, bytes)| Upload::verbatim(to.address, bytes.clone()));
        self.core.stager.upload(uploads.collect())
    }
}

impl Image {
    /// Each part, in ordinary host memory. Pinning so much would take longer than it saves.
    pub fn download(&self) -> Result<Vec<Bytes>> {
        let allocate = |&bytes: &usize| {
            let memory =
                MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory { what: "sleeping weights", bytes })?;
            drop(memory.advise(Advice::HugePage));
            Ok(memory)
        };
        let mut parts = self.parts.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let mut pieces = Vec::new();
        for (buffer, part) in self.buffers.iter().zip(&mut parts) {
            pieces.extend((buffer.address..).step_by(PIECE_BYTES_MAX).zip(part.chunks_mut(PIECE_BYTES_MAX)));
        }
        let pieces = Mutex::new(pieces);
        let work = || {
            let (stream, mut staging) = stager::lane(&self.context)?;
            let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).pop();
            while let Some((from, into)) = next() {
                let staged = &mut staging.bytes()[..into.len()];
                stream.download(from, staged)?;
                into.copy_from_slice(staged);
            }
            Ok(())
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(work)));
            threads.into_iter().try_for_each(|thread| -> Result<()> { thread.join().expect("a download panicked") })
        })?;
        Ok(parts.into_iter().map(Bytes::from_owner).collect())
    }

    /// The address of bytes of a part, if they are inside it and `span` is inside the window.
    fn locate(&self, part: usize, offset: usize, window: &dyn Pool, span: Span) -> Result<Address> {
        pool::measure(window.extent().ok_or(Error::BadSpan)?, [span])?;
        let buffer = self.buffers.get(part).filter(|buffer| offset + span.len <= buffer.bytes);
        buffer.map(|buffer| buffer.address + offset as u64).ok_or(Error::BadSpan)
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.context.bind()?;
        Stream::for_steps(&self.context, false)?.copy(to, from, bytes)
    }
}

impl WeightImage for Image {
    fn memory(&self) -> Memory {
        Memory::Device
    }

    fn parts(&self) -> &[usize] {
        &self.parts
    }

    fn window(&self, layout: &Layout, pages: usize) -> Result<Arc<dyn Pool>, PoolError> {
        Ok(pool::pool_in(&self.context, layout, pages)?)
    }

    fn read(&self, part: usize, offset: usize, window: &dyn Pool, into: Span) -> Result<(), PoolError> {
        Ok(self.copy(into.address, self.locate(part, offset, window, into)?, into.len)?)
    }

    fn write(&self, part: usize, offset: usize, window: &dyn Pool, from: Span) -> Result<(), PoolError> {
        Ok(self.copy(self.locate(part, offset, window, from)?, from.address, from.len)?)
    }
}
