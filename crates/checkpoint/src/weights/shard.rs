//! Finds a checkpoint's safetensors files and maps them.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use baton_weights::{Dtype, Values};
use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};

use super::mapping::{Mapping, Region};
use crate::fields::{self, Fields};
use crate::sha256::Stamp;
use crate::{Error, files};

/// The format's own limit.
const HEADER_BYTES_MAX: u64 = 100_000_000;
const OTHER_FORMATS: [&str; 4] = ["bin", "pt", "pth", "gguf"];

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

/// The names of all tensors, as far as the files at hand tell. A model on the hub has its index before its weights.
pub(crate) fn tensor_names(folder: &Path) -> HashSet<String> {
    if let Ok(shard) = Shard::open(folder.join(files::WEIGHTS)) {
        return shard.header.offset_keys().into_iter().collect();
    }
    let index = fields::read_object(&folder.join(files::SHARD_INDEX)).ok().flatten().unwrap_or_default();
    let map = index.get("weight_map").and_then(|map| map.as_object());
    map.into_iter().flat_map(|map| map.keys().cloned()).collect()
}

fn no_weights(folder: &Path) -> Error {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let others = paths.filter(|path| OTHER_FORMATS.iter().any(|format| path.extension() == Some(format.as_ref())));
    match others.min().as_deref().and_then(Path::file_name) {
        Some(name) => Error::NotSafetensors(folder.to_owned(), name.to_string_lossy().into_owned()),
        None => Error::NoWeights(folder.display().to_string()),
    }
}

/// One mapped file, whose header agrees with its length.
pub(crate) struct Shard {
    pub(crate) path: PathBuf,
    pub(crate) file: Arc<File>,
    /// From before anything was read.
    pub(crate) stamp: Stamp,
    pub(super) region: &'static Region,
    pub(super) header: Metadata,
    /// What follows the header. Tensors' offsets count from here.
    data: Bytes,
}

impl Shard {
    pub(super) fn open(path: PathBuf) -> Result<Self, Error> {
        let damaged =
            |problem: String| Error::invalid(&path, format!("{problem}; delete it, and copy or download it again"));
        let file =
            files::open(&path)?.ok_or_else(|| Error::invalid(&path, "listed in the shard index, but missing"))?;
        let stamp = Stamp::of(&file).map_err(Error::io(&path))?;
        let mapping = Mapping::new(&file).map_err(Error::io(&path))?;
        let (region, content) = (mapping.region, Bytes::from_owner(mapping));
        files::refuse_lfs_pointer(&path, &content)?;
        let length = content.len();
        let truncated = || damaged(format!("truncated: its {length} bytes end inside the safetensors header"));

        let (header_bytes, rest) = content.split_first_chunk().ok_or_else(truncated)?;
        let header_bytes = u64::from_le_bytes(*header_bytes);
        if header_bytes > HEADER_BYTES_MAX {
            return Err(damaged("corrupt, or not in the safetensors format".into()));
        }
        let (header, data) = rest.split_at_checked(header_bytes as usize).ok_or_else(truncated)?;
        // A copy, since text that changed while it was parsed could be anything.
        let header = header.to_vec();
        // Parsing also checks that the tensors tile the data, and that each is as long as its shape says.
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|cause| damaged(format!("corrupt safetensors header: {cause}")))?;
        if data.len() != header.data_len() {
            let state = if data.len() < header.data_len() { "truncated" } else { "corrupt" };
            let (found, expected) = (data.len(), header.data_len());
            return Err(damaged(format!("{state}: it has {found} bytes of tensors, and its header lists {expected}")));
        }
        Ok(Self { data: content.slice_ref(data), header, path, file: Arc::new(file), stamp, region })
    }

    pub(super) fn tensor<'a>(&'a self, name: &'a str) -> Option<Tensor<'a>> {
        Some(Tensor { shard: self, name, info: self.header.info(name)? })
    }
}

/// A tensor whose type and shape are yet to be checked.
pub(super) struct Tensor<'a> {
    shard: &'a Shard,
    name: &'a str,
    info: &'a TensorInfo,
}

impl Tensor<'_> {
    pub(super) fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub(super) fn dtype(&self) -> safetensors::Dtype {
        self.info.dtype
    }

    /// The shape to expect of scales. Writers add and drop sides of 1, as in `[]`, `[1]` and `[1, 1]`.
    pub(super) fn loose_shape(&self, shape: &[usize]) -> Vec<usize> {
        let long_sides = |shape: &[usize]| shape.iter().copied().filter(|&side| side != 1).collect::<Vec<_>>();
        if long_sides(self.shape()) == long_sides(shape) { self.shape() } else { shape }.to_vec()
    }

    pub(super) fn is_float(&self) -> bool {
        self.float_type().is_some()
    }

    fn float_type(&self) -> Option<Dtype> {
        match self.info.dtype {
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::F32 => Some(Dtype::F32),
            _ => None,
        }
    }

    pub(super) fn floats(&self, shape: &[usize]) -> Result<(Dtype, Bytes), Error> {
        let dtype = self.float_type().ok_or_else(|| self.wrong_type("BF16, F16 or F32"))?;
        Ok((dtype, self.bytes(self.info.dtype, shape)?))
    }

    pub(super) fn values(&self, shape: &[usize]) -> Result<Values, Error> {
        let (dtype, bytes) = self.floats(shape)?;
        Ok(Values::Stored { dtype, bytes })
    }

    pub(super) fn bytes(&self, dtype: safetensors::Dtype, shape: &[usize]) -> Result<Bytes, Error> {
        if self.info.dtype != dtype {
            return Err(self.wrong_type(&dtype.to_string()));
        }
        if self.shape() != shape {
            let (found, expected) = (self.shape().to_vec(), shape.to_vec());
            return Err(Error::Shape { path: self.shard.path.clone(), name: self.name.to_owned(), found, expected });
        }
        let (start, end) = self.info.data_offsets;
        Ok(self.shard.data.slice(start..end))
    }

    fn wrong_type(&self, expected: &str) -> Error {
        self.error(&format!("is {}, but config.json calls for {expected}", self.info.dtype))
    }

    pub(super) fn error(&self, problem: &str) -> Error {
        Error::invalid(&self.shard.path, format!("tensor {} {problem}", self.name))
    }
}
