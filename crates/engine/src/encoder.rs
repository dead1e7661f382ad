//! A loaded vision tower. Any thread may use it, while the engine's own goes on with its steps.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_checkpoint::WeightFiles;
use baton_kernels::Device;
use baton_media::Pixels;
use baton_models::{Loaded, Tower, TowerRunner, VisionConfig};

use crate::Error;

type EncodeFrame = Box<dyn FnMut(&Pixels, &AtomicBool, &mut Vec<u8>) -> baton_kernels::Result<()> + Send>;

pub struct Encoder {
    config: VisionConfig,
    tower: Mutex<(EncodeFrame, WeightFiles)>,
}

/// An image's embeddings, in little-endian float32, and how long the tower took over them.
pub struct Encoded {
    pub rows: Vec<u8>,
    pub took: Duration,
}

impl Encoder {
    pub(crate) fn new<D: Device>(
        tower: Tower,
        device: &mut D,
        weights: &mut Loaded<D>,
        files: WeightFiles,
    ) -> Result<Self, Error> {
        let (config, mut runner) = (tower.config.clone(), TowerRunner::new(tower, device, weights)?);
        let encode: EncodeFrame = Box::new(move |frame, wanted, into| runner.encode(frame, wanted, into));
        let encoder = Self { config, tower: Mutex::new((encode, files)) };
        // What the device cannot do is then found out at the start, and not by the first image.
        let side = encoder.config.processor.patch * encoder.config.processor.merge;
        let black = Pixels { width: side, height: side, rgb: vec![0; 3 * side * side] };
        encoder.encode_frames(&[black], &AtomicBool::new(true))?;
        Ok(encoder)
    }

    pub fn config(&self) -> &VisionConfig {
        &self.config
    }

    /// Blocks until it is done, or until it is no longer `wanted`.
    pub fn encode(&self, file: &[u8], wanted: &AtomicBool) -> Result<Option<Encoded>, Error> {
        self.encode_frames(&self.config.processor.frames(baton_media::decode(file)?), wanted)
    }

    fn encode_frames(&self, frames: &[Pixels], wanted: &AtomicBool) -> Result<Option<Encoded>, Error> {
        let (encode, files) = &mut *self.tower.lock().unwrap_or_else(PoisonError::into_inner);
        let (started, mut rows) = (Instant::now(), Vec::new());
        for frame in frames {
            encode(frame, wanted, &mut rows)?;
            if !wanted.load(Relaxed) {
                return Ok(None);
            }
        }
        // They count only if they came from the weights that the model's id stands for.
        files.check()?;
        Ok(Some(Encoded { rows, took: started.elapsed() }))
    }
}
