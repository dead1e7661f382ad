//! Timing work that starts from a cold cache, and the ceilings that it is compared with.

use std::sync::Arc;

use baton_weights::Values;
use half::bf16;

use crate::{
    Result,
    cuda::{
        blas::Blas,
        driver::{Buffer, Context, Gpu, Stream},
        product::{Product, Shape, Strides},
    },
};

/// Several times any L2. Overwriting it also keeps the card busy while the host queues the next run.
const FLUSH_BYTES: usize = 512 << 20;
const WARM_UP_RUNS: usize = 2;
const TIMED_RUNS: usize = 21;
/// The side of the square matrices of a large product.
const SIDE: usize = 8192;
/// They repeat a stretch of this many random values, which is quicker to make than all of them.
const RANDOM_VALUES: usize = 64 * SIDE;

/// What a large copy, read plus written, and a large bf16 product reach on a card.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    pub bytes_per_second: f64,
    pub flops: f64,
}

/// A card that is being measured. It stays open, which spares each device on it the time of opening it again.
pub struct Card(Arc<Context>);

impl Card {
    pub fn open(ordinal: usize) -> Result<Self> {
        Context::open(ordinal).map(Self)
    }

    pub fn describe(&self) -> Result<Gpu> {
        self.0.describe()
    }

    pub fn ceilings(&self) -> Result<Ceilings> {
        self.0.bind()?;
        let mut stream = Stream::for_steps(&self.0, false)?;
        let (stopwatch, mut blas) = (Stopwatch::new(&stream)?, Blas::new(&self.0, false)?);
        let memory = stream.zeroed("measuring the card", 4 * FLUSH_BYTES)?;
        let copying = stopwatch.time(&mut stream, |stream| stream, |stream| stream.copy_half(&memory))?;

        // A product of zeros draws less power, and runs faster than any real one.
        let value = |index| bf16::from_f32(Values::random(0, 0.0, 1.0, index)).to_le_bytes();
        let random = Vec::from_iter((0..RANDOM_VALUES as u64).flat_map(value));
        let [x, weights, out] = [0, 1, 2].map(|matrix| memory.address + (2 * SIDE * SIDE * matrix) as u64);
        (x..out).step_by(random.len()).try_for_each(|address| stream.upload(address, &random))?;
        let (side, rows) = (SIDE, Strides { row: SIDE, head: 0 });
        let shape = Shape {
            heads: 1,
            rows: side,
            inputs: side,
            outputs: side,
            x: rows,
            weights: rows,
            out: rows,
            float_out: false,
            transposed: false,
        };
        let product = Product { x, weights, out, shape };
        let multiplying = stopwatch.time(&mut stream, |stream| stream, |stream| blas.multiply(stream, &product))?;
        Ok(Ceilings { bytes_per_second: memory.bytes as f64 / copying, flops: 2.0 * SIDE.pow(3) as f64 / multiplying })
    }
}

pub(super) struct Stopwatch {
    flush: Buffer,
}

impl Stopwatch {
    pub(super) fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { flush: stream.zeroed("flushing the card's cache", FLUSH_BYTES)? })
    }

    /// The median time of what `work` queues on the `stream` of its `owner`.
    pub(super) fn time<T>(
        &self,
        owner: &mut T,
        stream: fn(&T) -> &Stream,
        mut work: impl FnMut(&mut T) -> Result<()>,
    ) -> Result<f64> {
        let mut run = || {
            stream(owner).overwrite(&self.flush)?;
            let start = stream(owner).mark()?;
            work(owner)?;
            Ok((start, stream(owner).mark()?))
        };
        let runs = (0..WARM_UP_RUNS + TIMED_RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
        stream(owner).finish()?;
        let times = runs[WARM_UP_RUNS..].iter().map(|(start, end)| end.seconds_since(start));
        let mut times = times.collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[TIMED_RUNS / 2])
    }
}
