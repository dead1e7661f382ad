//! A CPU uses weights where their files lie in memory, so those files are its image.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_checkpoint::Weights;
use baton_kernels::cpu::Cpu;
use baton_pages::{Digest, HostPool, Layout, Memory, Pool, PoolError, Span, WeightImage};
use bytes::Bytes;

use super::{Copy, FillImage, Held, HoldsWeights, Outline, Parked, Place, Recipe, Resident, damaged};
use crate::{Error, host_bytes_available};

impl HoldsWeights for Cpu {
    const MAPS_FILES: bool = true;

    fn layout(&self, _: Recipe) -> Digest {
        Digest::of(["safetensors files"])
    }

    fn read(&mut self, recipe: Recipe, weights: Weights) -> Result<Held<Self>, Error> {
        load(self, recipe, Arc::new(weights.into_memory()?))
    }

    fn receive(&mut self, recipe: Recipe, outline: &Outline, fill: FillImage) -> Result<Held<Self>, Error> {
        let bytes = outline.parts.iter().copied().fold(0, usize::saturating_add);
        if let Some(free) = host_bytes_available().filter(|&free| free < bytes) {
            let [bytes, free] = [bytes, free].map(crate::Bytes);
            return Err(Error::WillNotFit(format!("{bytes} of weights will not fit the {free} of free memory")));
        }
        let contents = outline.parts.iter().map(|&len| Mutex::new(vec![0; len])).collect();
        let files = Arc::new(Files { parts: outline.parts.clone(), contents: Contents::Arriving(contents) });
        fill(files.clone()).map_err(Error::Weights)?;
        let contents = (0..files.parts.len()).map(|part| files.arriving(part).map(|mut it| std::mem::take(&mut *it)));
        let contents = contents.flatten().map(Bytes::from).collect();
        let weights = recipe.checkpoint.weights_in(contents)?.with_activation_scales(recipe.settings.activation_scales);
        if weights.digest()? != outline.weights {
            return Err(damaged());
        }
        load(self, recipe, Arc::new(weights))
    }

    fn restore(&mut self, recipe: Recipe, Parked(copy): &Parked) -> Result<Held<Self>, Error> {
        match copy {
            Copy::Files(weights) => load(self, recipe, weights.clone()),
            #[cfg(feature = "cuda")]
            Copy::Image(..) => unreachable!("a worker keeps its device"),
        }
    }
}

fn load(cpu: &mut Cpu, recipe: Recipe, weights: Arc<Weights>) -> Result<Held<Cpu>, Error> {
    let (network, untied_head, plan) = recipe.plan(&weights)?;
    let digest = weights.digest()?;
    weights.warm(&plan)?;
    let (loaded, mut files) = (network.parameters.load(cpu, &weights), weights.files());
    files.check()?;
    let parts = weights.contents().iter().flatten().map(Bytes::len).collect();
    let outline = Arc::new(Outline { weights: digest, layout: cpu.layout(recipe), parts, device: None });
    Ok(Held {
        network,
        untied_head,
        loaded: loaded?,
        files,
        resident: Resident { outline, place: Place::Host(weights) },
    })
}

pub(super) struct Files {
    parts: Vec<usize>,
    contents: Contents,
}

enum Contents {
    Loaded(Vec<Bytes>),
    Arriving(Vec<Mutex<Vec<u8>>>),
}

impl Files {
    pub(super) fn new(contents: Vec<Bytes>) -> Self {
        Self { parts: contents.iter().map(Bytes::len).collect(), contents: Contents::Loaded(contents) }
    }

    fn arriving(&self, part: usize) -> Option<MutexGuard<'_, Vec<u8>>> {
        let Contents::Arriving(contents) = &self.contents else { return None };
        Some(contents.get(part)?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl WeightImage for Files {
    fn memory(&self) -> Memory {
        Memory::Host
    }

    fn parts(&self) -> &[usize] {
        &self.parts
    }

    fn window(&self, layout: &Layout, pages: usize) -> Result<Arc<dyn Pool>, PoolError> {
        Ok(Arc::new(HostPool::new(layout, pages)?))
    }

    fn read(&self, part: usize, offset: usize, window: &dyn Pool, into: Span) -> Result<(), PoolError> {
        let Contents::Loaded(contents) = &self.contents else { return Err(PoolError::BadSpan) };
        let bytes = contents.get(part).and_then(|content| content.get(offset..offset + into.len));
        window.write(&[into], bytes.ok_or(PoolError::BadSpan)?)
    }

    fn write(&self, part: usize, offset: usize, window: &dyn Pool, from: Span) -> Result<(), PoolError> {
        let mut content = self.arriving(part).ok_or(PoolError::BadSpan)?;
        window.read(&[from], content.get_mut(offset..offset + from.len).ok_or(PoolError::BadSpan)?)
    }
}
