use super::*;
use crate::backend::temporary_name;

#[test]
fn one_worker_never_passes_the_cap_and_uses_most_of_it() {
    let disk = Disk::new();
    let store = disk.open(Some(32));
    for salt in 0..20 {
        write_through(&store, &chain(&salt.to_string(), 7));
        assert!(disk.files().len() <= 32);
    }
    assert!(disk.files().len() >= 29 && store.errors() == 0);
}

#[test]
fn each_further_worker_adds_a_sixteenth_at_most() {
    let disk = Disk::new();
    let stores = [(); 3].map(|()| disk.open(Some(64)));
    for round in 0..6 {
        std::thread::scope(|scope| {
            for (worker, store) in stores.iter().enumerate() {
                scope.spawn(move || write_through(store, &chain(&format!("{round}/{worker}"), 12)));
            }
        });
        assert!(disk.files().len() <= 64 + 2 * 4);
    }
    assert!(disk.files().len() >= 48 && stores.iter().all(|store| store.errors() == 0));
}

#[test]
fn a_lower_cap_takes_chains_from_their_ends_and_spares_those_used_lately_by_any_worker() {
    let (disk, [read, idle, grown]) = (Disk::new(), ["read", "idle", "grown"].map(|salt| chain(salt, 12)));
    let writer = disk.open(None);
    for keys in [&read[..], &grown[..6], &idle, &grown] {
        write_through(&writer, keys);
    }
    assert_eq!(get(&disk.open(None), &read), 12);

    // Any model's worker evicts. It keeps one page's room free.
    let left = |max_pages: u64| {
        let _store = Store::open(&disk.config(Some(max_pages)), &fingerprint("theirs"), PAGE_BYTES).unwrap();
        wait_until(|| disk.files().len() as u64 == max_pages - 1);
        [&read, &grown, &idle].map(|keys| writer.leading(keys))
    };
    assert_eq!(left(30), [12, 12, 5]);
    assert_eq!(left(21), [12, 8, 0]);
    assert_eq!(left(4), [3, 0, 0]);
}

#[test]
fn a_temporary_file_goes_once_it_can_have_no_writer() {
    let (disk, keys) = (Disk::new(), chain("", 1));
    put(&disk.open(None), &keys);
    let [fresh, abandoned] = [0, 3600].map(|age| {
        let path = disk.own().join(temporary_name(&page_name(&keys[0]), age));
        fs::File::create(&path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        path
    });
    let store = disk.open(None);
    put(&store, &chain("after the first sweep", 1));
    assert!(fresh.exists() && !abandoned.exists());
    assert_eq!((store.clear().unwrap().pages, disk.files().len()), (2, 0));
}
