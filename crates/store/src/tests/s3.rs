#[allow(dead_code, reason = "the system tests use the rest")]
#[path = "../../../../tests/system/harness/s3.rs"]
mod server;

use super::*;
use server::S3;

/// Opens a store with the server's variables, or with others in their place.
fn open(s3: &S3, url: &str, max_pages: Option<u64>, others: &[(&str, &str)]) -> Result<Store, Error> {
    let config = Config { location: url.parse()?, max_bytes: max_pages.map(|pages| pages * STORED_BYTES) };
    let variables = s3.variables();
    let all = || others.iter().copied().chain(variables.iter().map(|(name, value)| (*name, value.as_str())));
    let backend = config.location.backend(|name| all().find(|(known, _)| *known == name).map(|pair| pair.1.into()))?;
    Store::start(Access::threaded(backend, access::PATIENCE), &config, format())
}

/// The claims share a server, since it takes seconds to start.
#[test]
fn a_real_server_is_a_store() {
    let s3 = S3::start();
    pages_come_back_and_are_private(&s3);
    damage_is_a_counted_miss(&s3);
    a_second_writer_replaces_nothing_and_a_page_just_seen_costs_no_call(&s3);
    a_mistake_is_named_without_the_secret(&s3);
    eviction_takes_a_chain_from_its_end(&s3);
    clearing_follows_a_listing_to_its_end_and_keeps_to_its_prefix(&s3);

    let (store, keys) = (open(&s3, "s3://pages", None, &[]).unwrap(), chain("", 3));
    drop(s3);
    assert_eq!((get(&store, &keys), put(&store, &keys)), (0, 0));
    assert!(store.errors() >= 2);
}

fn pages_come_back_and_are_private(s3: &S3) {
    let keys = chain("", 20);
    for url in ["s3://pages", "s3://pages/a b/é+&=%"] {
        assert_eq!(put(&open(s3, url, None, &[]).unwrap(), &keys[..18]), 18);
        let store = open(s3, url, None, &[("AWS_REGION", "eu-west-1")]).unwrap();
        assert_eq!(store.put(&[(keys[0], &[0; PAGE_BYTES])]), 1);
        assert_eq!((store.leading(&keys), get(&store, &keys), store.missing(&keys)), (18, 18, vec![18, 19]));
        assert_eq!(s3.unsigned_get(&format!("baton-pages/{}", page_name(&keys[0]))), Some(403));
        assert_eq!((store.errors(), store.access.list().unwrap().len()), (0, 18));
    }
}

fn damage_is_a_counted_miss(s3: &S3) {
    let (store, keys) = (open(s3, "s3://pages/damage", None, &[]).unwrap(), chain("", 5));
    put(&store, &keys);
    let whole = format().seal(&keys[3], &content(&keys[3])).unwrap();
    for (key, bytes) in [(1, whole.clone()), (2, Vec::new()), (3, whole.repeat(100))] {
        let name = page_name(&keys[key]);
        store.access.call(move |backend| backend.remove(&name).and_then(|()| backend.write(&name, &bytes))).unwrap();
    }
    assert_eq!((get(&store, &keys), store.errors(), store.missing(&keys)), (1, 3, vec![1, 2, 3]));
}

fn a_second_writer_replaces_nothing_and_a_page_just_seen_costs_no_call(s3: &S3) {
    let variable =
        |name: &str| s3.variables().into_iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
    let [first, second] = [(); 2].map(|()| crate::s3::Bucket::new("pages", "racing", variable).unwrap());
    first.write("page", b"first").unwrap();
    second.write("page", b"second").unwrap();
    assert_eq!(second.read("page", 9).unwrap().unwrap(), b"first");

    second.remove("page").unwrap();
    let reused = |bucket: &crate::s3::Bucket| bucket.had_lately("page").unwrap();
    assert_eq!(
        [reused(&first), reused(&second), first.has("page").unwrap(), reused(&first)],
        [true, false, false, false]
    );
}

fn a_mistake_is_named_without_the_secret(s3: &S3) {
    for (url, others, named) in [
        ("s3://absent", &[][..], "NoSuchBucket"),
        ("s3://pages", &[("AWS_SECRET_ACCESS_KEY", "hunter2")], "SignatureDoesNotMatch"),
        ("s3://pages", &[("AWS_ACCESS_KEY_ID", "nobody")], "InvalidAccessKeyId"),
        ("s3://pages", &[("AWS_ACCESS_KEY_ID", "")], "needs AWS_ACCESS_KEY_ID"),
    ] {
        let error = open(s3, url, None, others).err().unwrap().to_string();
        assert!(error.contains(named) && !error.contains("hunter2") && !error.contains(S3::SECRET), "{error}");
    }
}

fn eviction_takes_a_chain_from_its_end(s3: &S3) {
    let (store, [old, new]) =
        (open(s3, "s3://pages/cap", Some(16), &[]).unwrap(), ["old", "new"].map(|s| chain(s, 10)));
    write_through(&store, &old);
    write_through(&store, &new);
    wait_until(|| store.access.list().unwrap().len() == 15);
    assert_eq!((store.leading(&old), store.leading(&new)), (5, 10));

    let ages = open(s3, "s3://pages/cap", None, &[]).unwrap().access.list().unwrap();
    assert!(ages.len() == 15 && ages.iter().all(|entry| entry.used.elapsed().unwrap() < Duration::from_secs(600)));
}

fn clearing_follows_a_listing_to_its_end_and_keeps_to_its_prefix(s3: &S3) {
    let [store, neighbour] = ["s3://pages/many", "s3://pages/many/more"].map(|url| open(s3, url, None, &[]).unwrap());
    let keys = chain("", 1010);
    assert_eq!((put(&store, &keys), put(&neighbour, &keys[..2])), (1010, 2));
    store.access.call(|backend| backend.write("00/notes.page", b"theirs")).unwrap();
    assert_eq!(store.clear().unwrap(), Cleared { pages: 1010, bytes: 1010 * STORED_BYTES });
    assert_eq!((store.leading(&keys), neighbour.leading(&keys)), (0, 2));
    assert!(store.access.call(|backend| backend.has("00/notes.page")).unwrap());
}
