//! The mesh secret.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Finding, Verdict};
use crate::flags::MeshFlags;

/// The permissions of those who are neither a file's owner nor in its group.
const OTHERS_READ_WRITE: u32 = 0o006;

pub(super) fn check(mesh: &MeshFlags) -> Finding {
    match (mesh.secret(), &mesh.secret_file) {
        (Err(error), _) => Verdict::Failure.on("secret", error),
        (Ok(_), Some(path)) => judge_file(path, fs::metadata(path).map_or(0, |file| file.mode())),
        (Ok(_), None) => Verdict::Ok.on("secret", "the one in your config folder, which serves on this host alone"),
    }
}

fn judge_file(path: &Path, mode: u32) -> Finding {
    let path = path.display();
    if mode & OTHERS_READ_WRITE == 0 {
        return Verdict::Ok.on("secret", path);
    }
    Verdict::Warning.on("secret", format!("{path} is open to every user, and lets them join the mesh; `chmod o-rw` it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_may_be_shared_with_a_group_but_not_with_everyone() {
        judge_file(Path::new("key"), 0o100_640).assert(Verdict::Ok, "key");
        judge_file(Path::new("key"), 0o100_644).assert(Verdict::Warning, "chmod");
    }
}
