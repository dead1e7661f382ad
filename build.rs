//! Tells the binary which commit it is built from.

use std::path::Path;
use std::process::Command;

fn main() {
    // For a build that has no repository, as in the Dockerfile.
    println!("cargo:rerun-if-env-changed=SOURCE_COMMIT");
    let given = std::env::var("SOURCE_COMMIT").ok().filter(|commit| !commit.is_empty());
    let version = env!("CARGO_PKG_VERSION");
    if let Some(commit) = given.or_else(checked_out) {
        println!("cargo:rustc-env=BUILT_FROM_COMMIT={commit:.12}");
        println!("cargo:rustc-env=VERSION_AND_COMMIT={version} ({commit:.12})");
    } else {
        println!("cargo:rustc-env=VERSION_AND_COMMIT={version}");
    }
}

fn checked_out() -> Option<String> {
    // Otherwise git would answer for any repository that the source was unpacked in.
    if !Path::new(".git").exists() {
        return None;
    }
    // The log of HEAD grows with every commit, checkout and reset.
    for file in ["HEAD", "logs/HEAD"] {
        let path = git(&["rev-parse", "--git-path", file])?;
        if Path::new(&path).exists() {
            println!("cargo:rerun-if-changed={path}");
        }
    }
    git(&["rev-parse", "HEAD"])
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
