//! Pages as files, on a local disk or a shared mount.
//!
//! They are in a folder of this account's own, inside the one that the user names. That one may be open to others, who
//! could swap ours for theirs, so each call opens ours, checks it, and works from the handle.

use std::fs::{DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, RenameFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use crate::backend::{is_hex, temporary_name};
use crate::{Backend, Entry};

const OWN_PREFIX: &str = "baton-pages-";
const FOLDER_MODE: Mode = Mode::RWXU;
const FILE_MODE: Mode = Mode::RUSR.union(Mode::WUSR);
/// Links are not followed, and a pipe in a page's place does not block.
const OPEN: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

pub(crate) struct Folder {
    named: PathBuf,
    own: PathBuf,
    uid: u32,
}

impl Folder {
    pub(crate) fn new(named: &Path) -> Self {
        let uid = rustix::process::geteuid().as_raw();
        Self { named: named.into(), own: named.join(format!("{OWN_PREFIX}{uid}")), uid }
    }

    /// A folder like ours, beside it.
    pub(crate) fn another_accounts(&self) -> Option<PathBuf> {
        let uid = |path: &Path| path.file_name()?.to_str()?.strip_prefix(OWN_PREFIX)?.parse::<u32>().ok();
        let mut all = std::fs::read_dir(&self.named).ok()?.flatten().map(|entry| entry.path());
        all.find(|path| uid(path).is_some_and(|uid| uid != self.uid))
    }

    /// Our folder, if it exists.
    fn open(&self) -> io::Result<Option<OwnedFd>> {
        let explain = |kind, why| io::Error::new(kind, format!("{}: {why}", self.own.display()));
        let folder = match open_folder(CWD, &self.own) {
            Err(Errno::NOENT) => return Ok(None),
            opened => opened.map_err(|errno| explain(errno.kind(), errno.to_string()))?,
        };
        let stat = fs::fstat(&folder)?;
        self.check_private(&stat).map_err(|why| explain(ErrorKind::PermissionDenied, why))?;
        if Mode::from_raw_mode(stat.st_mode).intersects(Mode::RWXG | Mode::RWXO) {
            fs::fchmod(&folder, FOLDER_MODE)?;
        }
        Ok(Some(folder))
    }

    fn open_or_create(&self) -> io::Result<OwnedFd> {
        if let Some(folder) = self.open()? {
            return Ok(folder);
        }
        DirBuilder::new().recursive(true).mode(FOLDER_MODE.as_raw_mode()).create(&self.named)?;
        create_folder(CWD, &self.own)?;
        self.open()?.ok_or(ErrorKind::NotFound.into())
    }

    fn check_private(&self, stat: &Stat) -> Result<(), String> {
        if stat.st_uid != self.uid {
            Err(format!("it belongs to user {}, and this is user {}", stat.st_uid, self.uid))
        } else if Mode::from_raw_mode(stat.st_mode).intersects(Mode::WGRP | Mode::WOTH) {
            Err(format!("other users can write to it (mode {:o}), so it has to be deleted", stat.st_mode & 0o777))
        } else {
            Ok(())
        }
    }
}

impl Backend for Folder {
    fn has(&self, name: &str) -> io::Result<bool> {
        let Some(folder) = self.open()? else { return Ok(false) };
        Ok(found(fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW))?.is_some())
    }

    fn read(&self, name: &str, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let damaged = |why: String| io::Error::new(ErrorKind::InvalidData, why);
        let Some(folder) = self.open()? else { return Ok(None) };
        let file = match fs::openat(folder, name, OPEN, Mode::empty()) {
            Err(errno @ (Errno::LOOP | Errno::ACCESS | Errno::NXIO)) => return Err(damaged(errno.to_string())),
            opened => found(opened)?,
        };
        let Some(file) = file else { return Ok(None) };
        self.check_private(&fs::fstat(&file)?).map_err(damaged)?;
        let mut bytes = Vec::with_capacity(limit);
        match File::from(file).take(limit as u64).read_to_end(&mut bytes) {
            Ok(_) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => Ok(None),
            Err(error) => Err(damaged(error.to_string())),
        }
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let folder = self.open_or_create()?;
        let (shard, name) = name.split_once('/').ok_or(ErrorKind::InvalidInput)?;
        create_folder(&folder, Path::new(shard))?;
        let shard = open_folder(folder, Path::new(shard))?;
        let temporary = temporary_name(name, RandomState::new().hash_one(name));
        let file = fs::openat(&shard, &temporary, OPEN | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, FILE_MODE)?;
        let moved = fill(file.into(), bytes).and_then(|()| publish(&shard, &temporary, name));
        if !matches!(moved, Ok(true)) {
            fs::unlinkat(&shard, &temporary, AtFlags::empty()).ok();
        }
        moved.map(drop)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let (Some(folder), Some((shard, name))) = (self.open()?, name.split_once('/')) else { return Ok(()) };
        let removed =
            open_folder(folder, Path::new(shard)).and_then(|shard| fs::unlinkat(shard, name, AtFlags::empty()));
        found(removed).map(drop)
    }

    fn list(&self) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let Some(folder) = self.open()? else { return Ok(entries) };
        for shard in names(&folder)?.iter().filter(|name| is_hex(name, 2)) {
            let Some(files) = found(open_folder(&folder, Path::new(shard)))? else { continue };
            for name in names(&files)? {
                let stat = found(fs::statat(&files, &name, AtFlags::SYMLINK_NOFOLLOW))?;
                if let Some(stat) = stat.filter(|stat| FileType::from_raw_mode(stat.st_mode).is_file()) {
                    let used = UNIX_EPOCH + Duration::new(stat.st_mtime.max(0) as u64, stat.st_mtime_nsec as u32);
                    entries.push(Entry { name: format!("{shard}/{name}"), bytes: stat.st_size as u64, used });
                }
            }
        }
        Ok(entries)
    }

    fn prepare(&self) -> io::Result<()> {
        self.open_or_create().map(drop)
    }

    /// The time of modification holds it, since mounts differ in what they do with the time of access.
    fn touch(&self, name: &str, used: SystemTime) {
        let time = used.duration_since(UNIX_EPOCH).ok().and_then(|time| Timespec::try_from(time).ok());
        if let (Ok(Some(folder)), Some(time)) = (self.open(), time) {
            let times = Timestamps { last_access: time, last_modification: time };
            fs::utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW).ok();
        }
    }

    fn free_bytes(&self) -> io::Result<Option<u64>> {
        let disk = fs::statvfs(&self.named)?;
        // Some FUSE mounts give no size.
        Ok((disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize)))
    }
}

/// What another worker has just evicted is absent too. NFS calls it stale.
fn found<T>(outcome: Result<T, Errno>) -> io::Result<Option<T>> {
    match outcome {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::STALE) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

fn open_folder(parent: impl AsFd, path: &Path) -> Result<OwnedFd, Errno> {
    fs::openat(parent, path, OPEN | OFlags::DIRECTORY, Mode::empty())
}

fn create_folder(parent: impl AsFd, path: &Path) -> Result<(), Errno> {
    match fs::mkdirat(&parent, path, FOLDER_MODE) {
        Err(Errno::EXIST) => Ok(()),
        // The umask may have taken the owner's own rights.
        created => created.and_then(|()| fs::fchmod(open_folder(parent, path)?, FOLDER_MODE)),
    }
}

fn names(folder: &OwnedFd) -> io::Result<Vec<String>> {
    Dir::read_from(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// The bytes reach the disk before the name does. Syncing is also how NFS reports that it is full.
fn fill(mut file: File, bytes: &[u8]) -> io::Result<()> {
    fs::fchmod(&file, FILE_MODE)?;
    file.write_all(bytes)?;
    file.sync_data()
}

/// Whether the file was moved, which it is not if another writer came first.
fn publish(shard: &OwnedFd, temporary: &str, name: &str) -> io::Result<bool> {
    match fs::renameat_with(shard, temporary, shard, name, RenameFlags::NOREPLACE) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST) => Ok(false),
        // NFS and FUSE mounts lack the flag. There the later of two racing writers wins, with a page that is as good.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
            Ok(fs::renameat(shard, temporary, shard, name).map(|()| true)?)
        }
        Err(errno) => Err(errno.into()),
    }
}
