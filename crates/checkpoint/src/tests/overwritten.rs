use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::time::UNIX_EPOCH;

use super::*;
use crate::WeightFiles;

const FILE: &str = "model/model.safetensors";
const OVERWRITTEN: &str = "model.safetensors was overwritten while Baton was using it";
/// Several pages of any size.
const VALUES: usize = 1 << 17;

fn content(byte: u8) -> Vec<u8> {
    safetensors(&[("a", "BF16", &[VALUES], &vec![byte; 2 * VALUES])])
}

/// Writes the weights with an mtime that any later write changes, however coarse the file system's clock.
fn write(home: &Home) -> File {
    home.write(FILE, content(1));
    let file = File::options().write(true).open(home.path(FILE)).unwrap();
    file.set_modified(UNIX_EPOCH).unwrap();
    file
}

fn load(home: &Home) -> (Weight, WeightFiles) {
    let weights = home.weights().unwrap();
    (weights.vector("a", VALUES).unwrap(), weights.files())
}

/// Repeats a change until the file's ctime shows it.
fn until_ctime_moves(file: &File, change: impl Fn()) {
    let ctime = || file.metadata().map(|it| (it.ctime(), it.ctime_nsec())).unwrap();
    let before = ctime();
    while ctime() == before {
        change();
    }
}

#[test]
fn a_write_in_place_fails_every_later_check_even_if_it_is_undone() {
    let home = Home::new();
    write(&home);
    let (_weight, mut files) = load(&home);
    files.check().unwrap();
    home.write(FILE, content(2));
    assert_refused(files.check(), OVERWRITTEN);
    home.write(FILE, content(1));
    assert_refused(files.check(), OVERWRITTEN);
}

#[test]
fn a_write_is_found_even_if_mtime_is_put_back() {
    let home = Home::new();
    let file = write(&home);
    let (_weight, mut files) = load(&home);
    until_ctime_moves(&file, || {
        file.write_all_at(&[2], 1000).unwrap();
        file.set_modified(UNIX_EPOCH).unwrap();
    });
    assert_refused(files.check(), OVERWRITTEN);
}

#[test]
fn reading_a_file_that_was_cut_short_fails_the_check_and_not_the_process() {
    let home = Home::new();
    let file = write(&home);
    let (weight, mut files) = load(&home);
    file.set_len(0).unwrap();
    assert_eq!(weight.value(VALUES - 1), 0.0);
    assert_refused(files.check(), OVERWRITTEN);

    // With the file as it was, the fault is the only trace.
    home.write(FILE, content(1));
    file.set_modified(UNIX_EPOCH).unwrap();
    assert_refused(files.check(), "model.safetensors could not be read");
}

#[test]
fn a_file_that_is_cut_short_before_it_is_read_ahead_is_named() {
    let home = Home::new();
    let (file, weights) = (write(&home), home.weights().unwrap());
    let read = |weights: &Weights| weights.vector("a", VALUES).map(drop);
    let plan = weights.plan(read).unwrap();
    file.set_len(100).unwrap();
    assert!(matches!(weights.stream(plan, || read(&weights)), Err(Error::WeightsChanged(_))));
}

#[test]
fn a_new_mode_a_link_and_a_rename_over_the_file_change_nothing() {
    let home = Home::new();
    let file = write(&home);
    let (weight, mut files) = load(&home);
    until_ctime_moves(&file, || file.set_permissions(Permissions::from_mode(0o444)).unwrap());
    files.check().unwrap();
    fs::hard_link(home.path(FILE), home.path("link")).unwrap();
    files.check().unwrap();
    home.write("new", content(2));
    fs::rename(home.path("new"), home.path(FILE)).unwrap();
    files.check().unwrap();
    assert_eq!(stored(weight), vec![1; 2 * VALUES]);
}

#[test]
fn a_file_that_is_no_longer_mapped_is_checked_once_more_and_then_may_change() {
    let home = Home::new();
    write(&home);
    let ((_, mut checked), (_, mut unchecked)) = (load(&home), load(&home));
    checked.check().unwrap();
    home.write(FILE, content(2));
    checked.check().unwrap();
    assert_refused(unchecked.check(), OVERWRITTEN);
}

#[test]
fn a_file_that_changes_while_it_is_hashed_is_refused() {
    let home = Home::new();
    write(&home);
    home.write("model/config.json", llama().to_string());
    let weights = home.open(home.path("model"), None).unwrap().open_weights(LoadFormat::Auto).unwrap();
    home.write(FILE, content(2));
    assert_refused(weights.digest(), OVERWRITTEN);
}
