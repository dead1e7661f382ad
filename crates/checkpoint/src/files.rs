//! The names of a checkpoint's files, and careful ways to read and replace small ones.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Error;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
/// Where ModelOpt says how it quantised the weights.
pub(crate) const MODEL_OPT_CONFIG: &str = "hf_quant_config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const SHARD_INDEX: &str = "model.safetensors.index.json";
/// Files that hold a vocabulary. The first that exists counts.
pub(crate) const VOCABULARIES: [&str; 2] = ["tokenizer.json", "tiktoken.model"];
/// Fetched along with config.json, where the model has them.
pub(crate) const SMALL_FILES: [&str; 15] = [
    GENERATION_CONFIG,
    MODEL_OPT_CONFIG,
    SHARD_INDEX,
    VOCABULARIES[0],
    VOCABULARIES[1],
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "encoding/encoding_dsv32.py",
    "encoding/encoding_dsv4.py",
];

/// The most that is read into memory. The largest tokenizers and shard indexes are under 50 MB.
pub(crate) const SMALL_FILE_BYTES_MAX: u64 = 256 << 20;

/// Opens a regular file, or returns `None` if there is none.
pub(crate) fn open(path: &Path) -> Result<Option<File>, Error> {
    match fs::metadata(path) {
        // Checked before opening, which on a pipe would wait for ever.
        Ok(metadata) if !metadata.is_file() => Err(Error::invalid(path, "not a regular file")),
        Ok(_) => File::open(path).map(Some).map_err(Error::io(path)),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io(path)(cause)),
        Err(_) if path.is_symlink() => Err(Error::invalid(path, "a link to a file that does not exist")),
        Err(_) => Ok(None),
    }
}

/// The content of a small file, or `None` if there is none.
pub(crate) fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    let Some(mut file) = open(path)? else { return Ok(None) };
    if file.metadata().map_err(Error::io(path))?.len() > SMALL_FILE_BYTES_MAX {
        return Err(Error::invalid(path, format!("larger than the limit of {} MiB", SMALL_FILE_BYTES_MAX >> 20)));
    }
    let mut content = Vec::new();
    file.read_to_end(&mut content).map_err(Error::io(path))?;
    refuse_lfs_pointer(path, &content)?;
    Ok(Some(content))
}

pub(crate) fn refuse_lfs_pointer(path: &Path, content: &[u8]) -> Result<(), Error> {
    if content.starts_with(b"version https://git-lfs") {
        return Err(Error::invalid(path, "a git-lfs pointer, not the file itself; run `git lfs pull` in its folder"));
    }
    Ok(())
}

/// Puts what `create` makes at `path` in one step, so that other processes see all of it or none.
pub(crate) fn publish(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    // Containers that share a volume often have the same process id, hence the clock.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!(".{}-{now}-{}.tmp", std::process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed));
    let draft: PathBuf = path.with_file_name(name);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    create(&draft).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Whether joining `name` to a folder gives a path inside that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
