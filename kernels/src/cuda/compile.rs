//! Turning `.cu` files into machine code with NVRTC, and remembering the result on disk.

#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char},
    fmt::Display,
    fs, io,
    path::{Path, PathBuf},
    process, ptr, thread,
};

use cudarc::nvrtc::sys;

use crate::{Error, Result};

const NICENESS: i32 = 5;

/// A file's name and its text.
pub(super) type File = (&'static str, &'static str);

/// What any source may include.
const HEADERS: [File; 7] = [
    ("common.cuh", include_str!("include/common.cuh")),
    ("hopper.cuh", include_str!("include/hopper.cuh")),
    ("mma.cuh", include_str!("include/mma.cuh")),
    ("norm.cuh", include_str!("include/norm.cuh")),
    ("rope.cuh", include_str!("include/rope.cuh")),
    ("softmax.cuh", include_str!("include/softmax.cuh")),
    ("thin.cuh", include_str!("include/thin.cuh")),
];

/// The kind of card that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    capability: u32,
    /// Whether to use `wgmma`, bulk copies and overlapping launches.
    pub(super) hopper: bool,
    /// The most shared memory that a block may have.
    pub(super) shared_bytes: usize,
}

impl Target {
    /// The fastest kernels for a compute capability, such as 90 for 9.0.
    pub fn best(capability: u32) -> Self {
        let shared_kib = match capability {
            80 | 87 => 163,
            90 | 100 | 103 => 227,
            _ => return Self::portable(capability),
        };
        Self { capability, hopper: capability == 90, shared_bytes: shared_kib << 10 }
    }

    /// The kernels that the least of the supported cards would run.
    pub fn portable(capability: u32) -> Self {
        Self { capability, hopper: false, shared_bytes: 99 << 10 }
    }
}

/// One unit of compilation, specialised by macros.
pub(super) struct Source {
    file: File,
    headers: Vec<File>,
    defines: Vec<String>,
}

impl Source {
    pub(super) fn new(name: &'static str, text: &'static str) -> Self {
        Self { file: (name, text), headers: HEADERS.to_vec(), defines: Vec::new() }
    }

    /// Adds a header of its own.
    pub(super) fn header(mut self, name: &'static str, text: &'static str) -> Self {
        self.headers.push((name, text));
        self
    }

    pub(super) fn define(mut self, name: &str, value: impl Display) -> Self {
        self.defines.push(format!("-D{name}={value}"));
        self
    }

    pub(super) fn define_float(self, name: &str, value: f32) -> Self {
        self.define(name, format_args!("{value:e}f"))
    }

    fn options(&self, target: Target) -> Vec<String> {
        let architecture = format!("-arch=sm_{}{}", target.capability, if target.hopper { "a" } else { "" });
        let fixed = ["-std=c++17".into(), "-default-device".into(), format!("-DHOPPER={}", u8::from(target.hopper))];
        [architecture].into_iter().chain(fixed).chain(self.defines.iter().cloned()).collect()
    }
}

/// A cubin for each source. Those that are not cached yet are compiled side by side.
pub(super) fn compile(sources: &[Source], target: Target) -> Result<Vec<Vec<u8>>> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is probed before its first use.
    if !unsafe { sys::is_culib_present() && sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() } {
        return Err(Error::Unsupported("libnvrtc was not found: install CUDA and add it to LD_LIBRARY_PATH".into()));
    }
    let compiler = &format!("NVRTC {major}.{minor}");
    thread::scope(|scope| {
        let jobs: Vec<_> = sources.iter().map(|source| scope.spawn(move || cached(source, target, compiler))).collect();
        jobs.into_iter().map(|job| job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

fn cached(source: &Source, target: Target, compiler: &str) -> Result<Vec<u8>> {
    let options = source.options(target);
    let key = blake3::hash(format!("{:?}", (compiler, &options, source.file, &source.headers)).as_bytes());
    let path = cache_folder().map(|folder| folder.join(format!("{}-{}", source.file.0, &key.to_hex()[..32])));
    if let Some(cubin) = path.as_deref().and_then(recall) {
        return Ok(cubin);
    }
    // This thread is the source's own. A first start waits for the hashing of the weights, which needs its cores whole.
    rustix::process::nice(NICENESS).ok();
    let cubin = run_nvrtc(source, &options)
        .map_err(|log| Error::Unsupported(format!("{compiler} could not compile {}: {log}", source.file.0)))?;
    if let Some(path) = path
        && let Err(error) = remember(&path, &cubin)
    {
        tracing::warn!(%error, path = %path.display(), "cannot cache a compiled kernel, so the next start is slow too");
    }
    Ok(cubin)
}

fn cache_folder() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("baton/kernels"))
}

/// An entry is a cubin and then its digest, because the driver trusts the lengths inside a damaged one.
fn recall(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (cubin, digest) = entry.split_last_chunk()?;
    (blake3::hash(cubin) == *digest).then(|| cubin.to_vec())
}

/// Publishes by renaming, so workers that start together can share the folder.
fn remember(path: &Path, cubin: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_added_extension(format!("{}-{:?}", process::id(), thread::current().id()));
    fs::write(&draft, [cubin, blake3::hash(cubin).as_bytes()].concat())?;
    fs::rename(draft, path)
}

/// The cubin, or the compiler's log.
fn run_nvrtc(source: &Source, options: &[String]) -> Result<Vec<u8>, String> {
    let c = |text: &str| CString::new(text).unwrap_or_default();
    let pointers = |texts: &[CString]| -> Vec<*const c_char> { texts.iter().map(|text| text.as_ptr()).collect() };
    let (names, texts): (Vec<_>, Vec<_>) = source.headers.iter().map(|(name, text)| (c(name), c(text))).unzip();
    let options: Vec<_> = options.iter().map(|option| c(option)).collect();
    let (mut program, mut size) = (ptr::null_mut(), 0);
    // SAFETY: every string outlives its call, each output has the size that NVRTC named, and the program is freed once.
    unsafe {
        sys::nvrtcCreateProgram(
            &mut program,
            c(source.file.1).as_ptr(),
            c(source.file.0).as_ptr(),
            names.len() as i32,
            pointers(&texts).as_ptr(),
            pointers(&names).as_ptr(),
        )
        .result()
        .map_err(|error| error.to_string())?;
        let compiled = sys::nvrtcCompileProgram(program, options.len() as i32, pointers(&options).as_ptr()).result();
        sys::nvrtcGetProgramLogSize(program, &mut size);
        let mut log = vec![0u8; size];
        sys::nvrtcGetProgramLog(program, log.as_mut_ptr().cast());
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        let cubin = compiled.and_then(|()| {
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        sys::nvrtcDestroyProgram(&mut program);
        if cubin.is_ok() && !log.is_empty() {
            tracing::debug!(file = source.file.0, log, "the compiler had remarks");
        }
        cubin.map_err(|error| format!("{:?}\n{log}", error.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cached_kernel_comes_back_unless_it_was_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/rows.cu-0123");
        remember(&path, b"machine code").unwrap();
        assert_eq!(recall(&path).unwrap(), b"machine code");
        fs::write(&path, &fs::read(&path).unwrap()[1..]).unwrap();
        assert_eq!(recall(&path), None);
    }
}
