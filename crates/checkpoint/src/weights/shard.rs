//! Finds a checkpoint's safetensors files and reads their headers.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use baton_bucket::{Bucket, Object};
use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};

use super::mapping::{Mapping, Shared};
use crate::fields::{self, Fields};
use crate::sha256::{Sha256, Stamp};
use crate::{Error, files};

/// The format's own limit.
const HEADER_BYTES_MAX: u64 = 100_000_000;
/// Enough to tell what kind of file it is.
const OPENING_BYTES: usize = 64;
pub(crate) const MISSING: &str = "listed in the shard index, but missing";
const OTHER_FORMATS: [&str; 4] = ["bin", "pt", "pth", "gguf"];
/// How the names begin of what trainers save beside the weights, in those formats.
const TRAINING_STATE: [&str; 5] = ["training_args", "optimizer", "scheduler", "rng_state", "scaler"];
/// How the names begin of the folders in which DeepSpeed and FSDP save the weights themselves.
const TRAINERS_FOLDERS: [&str; 2] = ["global_step", "pytorch_model_fsdp"];

/// The files that hold the weights. As in transformers, a single file wins over an index.
pub(crate) fn names(folder: &Path) -> Result<BTreeSet<String>, Error> {
    if files::open(&folder.join(files::WEIGHTS))?.is_some() {
        return Ok([files::WEIGHTS.to_owned()].into());
    }
    let path = folder.join(files::SHARD_INDEX);
    let Some(object) = fields::read_object(&path)? else { return Err(no_weights(folder)) };
    let index = Fields { path: &path, object: &object };
    let map = index.nested("weight_map")?.ok_or_else(|| index.error("weight_map is missing or empty"))?;
    let name = |file: &serde_json::Value| match file.as_str() {
        Some(name) if files::stays_inside(name) => Ok(name.to_owned()),
        _ => Err(index.error(format!("the shard {file} is not a file inside the model's folder"))),
    };
    map.object.values().map(name).collect()
}

/// Whether a file of this name holds weights in any format, or is one that a copy has yet to finish.
pub(crate) fn looks_like_weights(name: &str) -> bool {
    is_other_format(name)
        || TRAINERS_FOLDERS.iter().any(|start| name.starts_with(start))
        || (name.contains(".safetensors") && name != files::SHARD_INDEX)
}

fn is_other_format(name: &str) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    OTHER_FORMATS.contains(&extension) && !TRAINING_STATE.iter().any(|start| name.starts_with(start))
}

/// Whether the folder has no part of any weights. It may have a sound index.
pub(crate) fn are_all_absent(folder: &Path) -> Result<bool, Error> {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    if entries.any(|entry| looks_like_weights(&entry.file_name().to_string_lossy())) {
        return Ok(false);
    }
    match names(folder) {
        Err(Error::NoWeights(_)) => Ok(true),
        names => Ok(names?.iter().all(|name| folder.join(name).symlink_metadata().is_err())),
    }
}

/// The names of all tensors, as far as the files at hand tell. A model on the hub has its index before its weights.
pub(crate) fn tensor_names(folder: &Path) -> HashSet<String> {
    let single = folder.join(files::WEIGHTS);
    if let Ok(shard) = Content::map(&single).and_then(|content| Shard::open(single, content)) {
        return shard.header.offset_keys().into_iter().collect();
    }
    let index = fields::read_object(&folder.join(files::SHARD_INDEX)).ok().flatten().unwrap_or_default();
    let map = index.get("weight_map").and_then(|map| map.as_object());
    map.into_iter().flat_map(|map| map.keys().cloned()).collect()
}

fn no_weights(folder: &Path) -> Error {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    match names.filter(|name| is_other_format(name)).min() {
        Some(name) => Error::NotSafetensors(folder.to_owned(), name),
        None => Error::NoWeights(folder.display().to_string()),
    }
}

/// Where a file's bytes are.
#[derive(Clone)]
pub(crate) enum Content {
    File(MappedFile),
    Memory(Bytes),
    Object(Bucket, Object),
}

#[derive(Clone)]
pub(crate) struct MappedFile {
    pub(super) file: Arc<File>,
    /// From before anything was read.
    pub(crate) stamp: Stamp,
    pub(super) mapping: Arc<Mapping>,
    bytes: Bytes,
}

impl Content {
    pub(crate) fn map(path: &Path) -> Result<Self, Error> {
        let file = files::open(path)?.ok_or_else(|| Error::invalid(path, MISSING))?;
        let stamp = Stamp::of(&file).map_err(Error::io(path))?;
        let mapping = Arc::new(Mapping::new(&file).map_err(Error::io(path))?);
        let bytes = Bytes::from_owner(Shared(mapping.clone()));
        Ok(Self::File(MappedFile { file: Arc::new(file), stamp, mapping, bytes }))
    }

    /// All of them, unless they are in a bucket.
    pub(super) fn bytes(&self) -> Option<&Bytes> {
        match self {
            Self::File(MappedFile { bytes, .. }) | Self::Memory(bytes) => Some(bytes),
            Self::Object(..) => None,
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::File(MappedFile { bytes, .. }) | Self::Memory(bytes) => bytes.len(),
            Self::Object(_, object) => object.bytes as usize,
        }
    }

    fn read_at(&self, path: &Path, start: usize, into: &mut [u8]) -> Result<(), Error> {
        match self {
            _ if into.is_empty() => {}
            Self::File(MappedFile { file, .. }) => match file.read_exact_at(into, start as u64) {
                Err(cut) if cut.kind() == ErrorKind::UnexpectedEof => return Err(Error::WeightsChanged(path.into())),
                outcome => outcome.map_err(Error::io(path))?,
            },
            Self::Memory(bytes) => into.copy_from_slice(&bytes[start..start + into.len()]),
            Self::Object(bucket, object) => {
                let range = start as u64..(start + into.len()) as u64;
                into.copy_from_slice(&bucket.read_range(object, range).map_err(Error::io(path))?);
            }
        }
        Ok(())
    }
}

/// One file, whose header agrees with its length.
pub(crate) struct Shard {
    pub(super) path: PathBuf,
    pub(super) content: Content,
    pub(super) header: Metadata,
    /// Where the header ends. Tensors' offsets count from here.
    data_start: usize,
    pub(super) hash: OnceLock<Sha256>,
    /// Whether all of it has been read into memory, ours or the system's.
    pub(super) is_warm: AtomicBool,
}

impl Shard {
    pub(super) fn open(path: PathBuf, content: Content) -> Result<Self, Error> {
        let damaged =
            |problem: String| Error::invalid(&path, format!("{problem}; delete it, and copy or download it again"));
        let length = content.len();
        let truncated = || damaged(format!("truncated: its {length} bytes end inside the safetensors header"));
        let mut opening = vec![0; length.min(OPENING_BYTES)];
        content.read_at(&path, 0, &mut opening)?;
        files::refuse_lfs_pointer(&path, &opening)?;

        let header_bytes = u64::from_le_bytes(*opening.first_chunk().ok_or_else(truncated)?);
        if header_bytes > HEADER_BYTES_MAX {
            return Err(damaged("corrupt, or not in the safetensors format".into()));
        }
        let mut header = vec![0; header_bytes as usize];
        let data_start = size_of::<u64>() + header.len();
        let found = length.checked_sub(data_start).ok_or_else(truncated)?;
        content.read_at(&path, size_of::<u64>(), &mut header)?;
        // Parsing also checks that the tensors tile the data, and that each is as long as its shape says.
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|cause| damaged(format!("corrupt safetensors header: {cause}")))?;
        let expected = header.data_len();
        if found != expected {
            let state = if found < expected { "truncated" } else { "corrupt" };
            return Err(damaged(format!("{state}: it has {found} bytes of tensors, and its header lists {expected}")));
        }
        let is_warm = matches!(content, Content::Memory(_)).into();
        Ok(Self { path, content, header, data_start, hash: OnceLock::new(), is_warm })
    }

    pub(super) fn len(&self) -> usize {
        self.content.len()
    }

    /// The size of one read. A request to S3 costs tens of milliseconds before its first byte.
    pub(super) fn read_bytes(&self) -> usize {
        if matches!(self.content, Content::Object(..)) { 8 << 20 } else { 1 << 20 }
    }

    pub(super) fn read_at(&self, start: usize, into: &mut [u8]) -> Result<(), Error> {
        self.content.read_at(&self.path, start, into)
    }

    /// Makes bytes that lie in memory quick to read there. What the system has not cached is read into `scratch` first,
    /// since many file systems serve one large read far sooner than its pages' faults.
    pub(super) fn bring_in(&self, range: Range<usize>, scratch: &mut Vec<u8>) -> Result<(), Error> {
        let Content::File(MappedFile { mapping, .. }) = &self.content else { return Ok(()) };
        // The pages at either end may have come with a neighbour's.
        if !mapping.was_cached(range.start.midpoint(range.end)) {
            scratch.resize(range.len(), 0);
            self.read_at(range.start, scratch)?;
        }
        mapping.enter(range);
        Ok(())
    }

    pub(super) fn range_of(&self, tensor: &TensorInfo) -> Range<usize> {
        self.data_start + tensor.data_offsets.0..self.data_start + tensor.data_offsets.1
    }
}
