use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

use super::*;

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn refusal(config: &Config) -> String {
    Store::open(config, &fingerprint("ours"), PAGE_BYTES).err().unwrap().to_string()
}

#[test]
fn the_leading_pages_come_back_after_a_restart() {
    let (disk, keys) = (Disk::new(), chain("", 30));
    assert_eq!(put(&disk.open(None), &[&keys[..20], &keys[21..29]].concat()), 28);
    let store = disk.open(None);
    assert_eq!((store.leading(&keys), get(&store, &keys), get(&store, &keys[21..])), (20, 20, 8));
    assert_eq!((store.missing(&keys), store.leading(&chain("other", 3)), store.errors()), (vec![20, 29], 0, 0));
}

#[test]
fn a_page_that_is_there_is_not_written_again() {
    let (disk, keys) = (Disk::new(), chain("", 2));
    let store = disk.open(None);
    put(&store, &keys[..1]);
    assert_eq!(store.put(&[(keys[0], &[0; PAGE_BYTES]), (keys[1], &content(&keys[1]))]), 2);
    assert_eq!(get(&store, &keys), 2);
}

#[test]
fn a_page_of_the_wrong_size_is_refused() {
    let (disk, keys) = (Disk::new(), chain("", 1));
    let store = disk.open(None);
    assert_eq!((store.put(&[(keys[0], &[0; 7])]), store.errors(), store.leading(&keys)), (0, 1, 0));
}

#[test]
fn readers_never_see_part_of_a_page_while_many_write_it() {
    let (disk, keys) = (Disk::new(), chain("", 40));
    let writers = [(); 4].map(|()| disk.open(None));
    std::thread::scope(|scope| {
        for store in &writers {
            scope.spawn(|| assert_eq!((put(store, &keys), store.errors()), (40, 0)));
        }
        let reader = disk.open(None);
        wait_until(|| get(&reader, &keys) == 40);
        assert_eq!(reader.errors(), 0);
    });
    assert_eq!(disk.files().len(), 40);
}

#[test]
fn damage_is_a_counted_miss_and_one_write_repairs_all_of_it() {
    let (disk, keys) = (Disk::new(), chain("", 30));
    let store = disk.open(None);
    put(&store, &keys);
    disk.edit(&keys[2], |bytes| bytes.truncate(1000));
    disk.edit(&keys[3], Vec::clear);
    disk.edit(&keys[4], |bytes| bytes[2000] ^= 1);
    disk.edit(&keys[15], |bytes| bytes.push(0));
    disk.edit(&keys[16], |bytes| *bytes = fs::read(disk.file(&keys[0])).unwrap());
    fs::File::create(disk.file(&keys[17])).unwrap().set_len(1 << 34).unwrap();
    chmod(&disk.file(&keys[27]), 0o606);
    let elsewhere = disk.0.path().join("elsewhere");
    fs::rename(disk.file(&keys[28]), &elsewhere).and_then(|()| symlink(&elsewhere, disk.file(&keys[28]))).unwrap();

    assert_eq!((get(&store, &keys), store.errors()), (2, 8));
    assert_eq!(store.missing(&keys), [2, 3, 4, 15, 16, 17, 27, 28]);
    assert_eq!((put(&store, &keys), get(&store, &keys), store.errors()), (30, 30, 8));
    assert!(elsewhere.exists());
}

#[test]
fn a_page_of_a_newer_format_is_a_miss_that_is_left_alone() {
    let (disk, keys) = (Disk::new(), chain("", 2));
    let store = disk.open(None);
    put(&store, &keys);
    let newer = [&b"BATONKV\n"[..], &2u32.to_le_bytes(), &(!2u32).to_le_bytes(), &[7; 3 * PAGE_BYTES]].concat();
    fs::write(disk.file(&keys[1]), &newer).unwrap();
    assert_eq!((get(&store, &keys), put(&store, &keys), store.errors()), (1, 2, 0));
    assert_eq!(fs::read(disk.file(&keys[1])).unwrap(), newer);
}

#[test]
fn pages_are_private_in_a_folder_that_is_open_to_all() {
    let (disk, keys) = (Disk::new(), chain("", 1));
    fs::create_dir(disk.own()).unwrap();
    chmod(disk.0.path(), 0o777);
    chmod(&disk.own(), 0o755);
    put(&disk.open(None), &keys);
    let modes: Vec<_> = disk.file(&keys[0]).ancestors().take(4).map(|path| path.metadata().unwrap().mode()).collect();
    assert_eq!(modes, [0o100600, 0o40700, 0o40700, 0o40777]);
}

#[test]
fn a_folder_that_others_control_is_not_trusted() {
    let (disk, keys) = (Disk::new(), chain("", 1));
    let store = disk.open(None);
    put(&store, &keys);
    chmod(&disk.own(), 0o770);
    assert_eq!((get(&store, &keys), store.errors()), (0, 1));
    assert!(refusal(&disk.config(None)).contains("other users can write to it"));

    chmod(&disk.own(), 0o700);
    // Only root can give a file away.
    if chown(disk.file(&keys[0]), Some(1234), None).is_ok() {
        assert_eq!(get(&disk.open(None), &keys), 0);
        chown(disk.own(), Some(1234), None).unwrap();
        assert!(refusal(&disk.config(None)).contains("belongs to user 1234"));
    }

    let linked = Disk::new();
    symlink(disk.0.path(), linked.own()).unwrap();
    assert!(refusal(&linked.config(None)).contains("baton-pages-"));
}

#[test]
fn a_mistake_in_the_configuration_is_named() {
    let disk = Disk::new();
    assert!(refusal(&disk.config(Some(1))).contains("too small"));
    let file = disk.0.path().join("file");
    fs::write(&file, "").unwrap();
    assert!(refusal(&Config { location: Location::Folder(file), max_bytes: None }).contains("Not a directory"));
    let absent = Location::Folder(disk.0.path().join("absent"));
    assert!(absent.clear().unwrap_err().to_string().contains("No such file"));
}

#[test]
fn a_folder_that_is_deleted_under_a_worker_is_made_again() {
    let (disk, keys) = (Disk::new(), chain("", 3));
    let store = disk.open(None);
    put(&store, &keys);
    fs::remove_dir_all(disk.0.path()).unwrap();
    assert_eq!((get(&store, &keys), put(&store, &keys), get(&store, &keys), store.errors()), (0, 3, 3, 0));
}

#[test]
fn clearing_says_so_if_another_accounts_pages_remain() {
    let named = tempfile::tempdir().unwrap();
    std::fs::create_dir(named.path().join("baton-pages-4000000000")).unwrap();
    let error = Location::Folder(named.path().into()).clear().unwrap_err().to_string();
    assert!(error.contains("baton-pages-4000000000 is another's"), "{error}");
}

#[test]
fn clearing_removes_only_what_is_ours_by_name_and_place() {
    let (disk, keys) = (Disk::new(), chain("", 3));
    put(&disk.open(None), &keys);
    let (page, outside) = (disk.file(&keys[0]), TempDir::new().unwrap());
    let free_shard = (0..4).map(|n| format!("0{n}")).find(|shard| !disk.own().join(shard).exists()).unwrap();
    symlink(outside.path(), disk.own().join(&free_shard)).unwrap();
    let others = [
        page.with_extension("page.bak"),
        page.with_file_name("notes.page"),
        page.with_file_name(format!("{}.page", chain("other", 1)[0])),
        disk.own().join(page.file_name().unwrap()),
        disk.0.path().join(page.file_name().unwrap()),
        outside.path().join(format!("{}.page", free_shard.repeat(32))),
    ];
    others.iter().for_each(|path| fs::write(path, "theirs").unwrap());

    assert_eq!(disk.config(None).location.clear().unwrap(), Cleared { pages: 3, bytes: 3 * STORED_BYTES });
    assert!(others.iter().all(|path| path.exists()) && keys.iter().all(|key| !disk.file(key).exists()));
}
