//! Notices weights that are overwritten under a running worker.
//!
//! Pages are cached under the digest of the files as they were opened. A CPU goes on reading those files at every step,
//! so after a change it would cache the work of other weights under that digest, for good.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use super::mapping::Region;
use crate::Error;
use crate::sha256::{Sha256, Stamp};

/// The open files of some [`super::Weights`]. It does not keep them mapped.
#[derive(Clone, Default)]
pub struct WeightFiles(pub(super) Vec<Watched>);

#[derive(Clone)]
pub(super) struct Watched {
    pub(super) path: PathBuf,
    pub(super) file: Arc<File>,
    pub(super) region: &'static Region,
    /// From before the file was hashed or read.
    pub(super) stamp: Stamp,
    pub(super) hash: Sha256,
}

impl WeightFiles {
    /// Fails unless all that was read from the files so far is what their digest stands for. Call it after a step has
    /// run, and before its results are used. It takes a system call for each file that is still mapped, and a GPU has
    /// none once it has loaded.
    pub fn check(&mut self) -> Result<(), Error> {
        let mut index = 0;
        while let Some(watched) = self.0.get_mut(index) {
            let is_mapped = watched.region.is_mapped();
            watched.check()?;
            if is_mapped {
                index += 1;
            } else {
                self.0.swap_remove(index);
            }
        }
        Ok(())
    }
}

impl Watched {
    fn check(&mut self) -> Result<(), Error> {
        let (before, now) = (self.stamp, Stamp::of(&self.file).map_err(Error::io(&self.path))?);
        if (now.len, now.modified) != (before.len, before.modified) {
            return Err(Error::WeightsChanged(self.path.clone()));
        }
        if self.region.has_faulted() {
            return Err(Error::WeightsUnreadable(self.path.clone()));
        }
        // A new count of links explains a new ctime: the file was deleted, linked, or replaced by renaming another over
        // it. Otherwise it may be chmod, or a tool that wrote and then put mtime back, and only the content can tell.
        if now.changed != before.changed && now.links == before.links {
            tracing::info!("hashing {} again, since its attributes changed", self.path.display());
            if Sha256::of(&self.file).map_err(Error::io(&self.path))? != self.hash {
                return Err(Error::WeightsChanged(self.path.clone()));
            }
        }
        self.stamp = now;
        Ok(())
    }
}
