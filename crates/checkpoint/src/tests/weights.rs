use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use baton_weights::Dtype;

use baton_pages::Digest;

use super::*;
use crate::weights::REMEMBERED_BYTES_MIN;

const SINGLE: &str = "model/model.safetensors";
const INDEX: &str = "model/model.safetensors.index.json";
const RECORDS: &str = ".cache/baton/sha256";

/// Its hash is worth a record.
fn home_with_a_large_file() -> (Home, Vec<u8>) {
    let home = Home::new();
    let content = safetensors(&[("a", "BF16", &[REMEMBERED_BYTES_MIN / 2], &vec![0; REMEMBERED_BYTES_MIN])]);
    home.write(SINGLE, &content);
    home.write("model/config.json", llama().to_string());
    (home, content)
}

fn unhashed(home: &Home) -> Weights {
    home.open(home.path("model"), None).unwrap().open_weights(LoadFormat::Auto).unwrap()
}

fn one(name: &str) -> Vec<u8> {
    safetensors(&[(name, "BF16", &[2], &[1, 2, 3, 4])])
}

#[test]
fn tensors_come_in_their_stored_type_and_outlive_the_weights() {
    let home = Home::new();
    let tensors: [(_, _, &[usize], &[u8]); 3] =
        [("a", "BF16", &[1, 2], &[1; 4]), ("b", "F16", &[2, 1], &[2; 4]), ("c", "F32", &[1, 1], &[3; 4])];
    home.write(SINGLE, safetensors(&tensors));
    for ((name, _, shape, content), expected) in tensors.into_iter().zip([Dtype::Bf16, Dtype::F16, Dtype::F32]) {
        let weight = home.weights().unwrap().matrix(name, shape[0], shape[1]).unwrap();
        assert!(matches!(weight.values, Values::Stored { dtype, .. } if dtype == expected));
        assert_eq!(stored(weight), content);
    }
}

#[test]
fn a_tensor_must_exist_with_the_right_shape_and_a_float_type() {
    let home = Home::new();
    home.write(SINGLE, safetensors(&[("a", "BF16", &[1, 2], &[0; 4]), ("q", "I8", &[2], &[0; 2])]));
    let weights = home.weights().unwrap();
    assert_refused(weights.vector("b", 2), "no tensor b");
    assert_refused(weights.matrix("a", 2, 1), "tensor a has shape [1, 2], but config.json calls for [2, 1]");
    assert_refused(weights.vector("a", 2), "calls for [2]");
    assert_refused(weights.vector("q", 2), "tensor q is I8");
}

#[test]
fn a_file_cut_at_any_byte_is_called_truncated() {
    let (home, whole) = (Home::new(), one("a"));
    for length in 0..whole.len() {
        home.write(SINGLE, &whole[..length]);
        assert_refused(home.weights(), "model.safetensors: truncated");
    }
}

#[test]
fn other_kinds_of_damage_are_named() {
    let home = Home::new();
    assert_refused(home.weights(), "--load-format dummy");
    home.write("model/pytorch_model.bin", "");
    assert_refused(home.weights(), "only as pytorch_model.bin");
    let cases = [
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "git lfs pull"),
        (b"<html>Not found</html>".to_vec(), "not in the safetensors format"),
        ([one("a"), vec![0]].concat(), "corrupt"),
        (safetensors(&[("a", "F32", &[2], &[0; 4])]), "corrupt safetensors header"),
        (safetensors(&[("a", "F32", &[usize::MAX, 2], &[0; 4])]), "corrupt safetensors header"),
    ];
    for (content, words) in cases {
        home.write(SINGLE, content);
        assert_refused(home.weights(), words);
    }
}

#[test]
fn shards_must_exist_inside_the_folder_and_not_overlap() {
    let home = Home::new();
    let with_second = |name: &str| {
        home.write(INDEX, json!({"weight_map": {"a": "1.safetensors", "b": name}}).to_string());
        home.weights()
    };
    home.write("model/1.safetensors", one("a"));
    assert_refused(with_second("2.safetensors"), "2.safetensors: listed in the shard index, but missing");
    home.write("model/2.safetensors", one("a"));
    assert_refused(with_second("2.safetensors"), "tensor a is in");
    home.write("model/2.safetensors", one("b"));
    assert_eq!(stored(with_second("2.safetensors").unwrap().vector("b", 2).unwrap()), [1, 2, 3, 4]);

    home.write("outside.safetensors", one("b"));
    for name in ["../outside.safetensors", home.path("outside.safetensors").to_str().unwrap(), ""] {
        assert_refused(with_second(name), "not a file inside the model's folder");
    }
}

#[test]
fn a_part_of_the_weights_is_not_taken_for_none() {
    let index = json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).to_string();
    let listing = |files: &[(&str, &str)]| {
        let home = Home::new();
        for (name, content) in files {
            home.write(name, content);
        }
        home.write("model/config.json", llama().to_string());
        home.open(home.path("model"), None).unwrap().listing()
    };
    let (index, first, second) = ((INDEX, &index[..]), ("model/1.safetensors", ""), ("model/2.safetensors", ""));
    assert_eq!(listing(&[]).unwrap(), None);
    assert_eq!(listing(&[index]).unwrap(), None);
    assert_eq!(listing(&[("model/training_args.bin", ""), ("model/rng_state_0.pth", "")]).unwrap(), None);
    for saved in ["model/global_step200/mp_rank_00_model_states.pt", "model/pytorch_model_fsdp_0/__0_0.distcp"] {
        assert!(listing(&[("model/training_args.bin", ""), (saved, "")]).is_err(), "{saved}");
    }
    assert!(listing(&[index, first, second]).unwrap().is_some());
    assert_refused(listing(&[index, first]), "2.safetensors: listed in the shard index, but missing");
    assert_refused(listing(&[index, ("model/.1.safetensors.part", "")]), "1.safetensors: listed in the shard index");
    assert_refused(listing(&[first, second]), "nor model.safetensors.index.json");
    assert_refused(listing(&[(INDEX, "{")]), "model.safetensors.index.json");
    assert_refused(listing(&[("model/pytorch_model.bin", "")]), "only as pytorch_model.bin");
}

#[test]
fn the_digest_follows_the_content_and_not_the_place() {
    let digest = |value| {
        let home = Home::new();
        home.write(SINGLE, safetensors(&[("a", "BF16", &[1], &[0, value])]));
        home.weights().unwrap().digest().unwrap()
    };
    assert_eq!(digest(1), digest(1));
    assert_ne!(digest(1), digest(2));
}

#[test]
fn work_gives_way_only_while_there_is_a_file_to_hash() {
    let (home, content) = home_with_a_large_file();
    let niceness = || rustix::process::getpriority_process(None).unwrap();
    let usual = niceness();
    // The second opening finds the first one's record.
    for expected in [(usual + 10).min(19), usual] {
        let found = unhashed(&home).digest_during(|| Ok::<_, Error>(niceness())).unwrap();
        assert_eq!(found, (expected, Digest::of([mock::sha256(&content)])));
    }
    assert_eq!(niceness(), usual);
}

#[test]
fn failed_work_does_not_wait_for_the_hashes() {
    let (home, _) = home_with_a_large_file();
    let weights = unhashed(&home);
    assert!(weights.can_record_hashes());
    // Another process seems to be hashing the file, and never ends.
    let turn = fs::File::open(fs::read_dir(home.path(RECORDS)).unwrap().next().unwrap().unwrap().path()).unwrap();
    turn.lock().unwrap();
    assert!(matches!(weights.digest_during(|| weights.vector("b", 1)), Err(Error::NoTensor { .. })));
}

#[test]
fn failed_work_is_put_down_to_a_file_that_was_overwritten_meanwhile() {
    let (home, _) = home_with_a_large_file();
    let (weights, path) = (home.weights().unwrap(), home.path(SINGLE));
    let failure = weights.digest_during(|| {
        fs::File::options().append(true).open(path).unwrap().write_all(&[1]).unwrap();
        weights.vector("b", 1)
    });
    assert!(matches!(failure, Err(Error::WeightsChanged(_))));
}

#[test]
fn a_hash_is_remembered_until_the_file_changes_even_if_its_mtime_is_put_back() {
    let (home, content) = home_with_a_large_file();
    let file = fs::File::options().write(true).open(home.path(SINGLE)).unwrap();
    let digest = || home.weights().unwrap().digest().unwrap();
    let hash = mock::sha256(&content);
    let zeros = Digest::of([&hash]);
    home.write(RECORDS, "a file, so that no record can be written");
    assert!(!unhashed(&home).can_record_hashes());
    assert_eq!(digest(), zeros);
    fs::remove_file(home.path(RECORDS)).unwrap();
    assert_eq!(digest(), zeros);

    // An altered record comes back, which shows that the file is not read again. A broken one is ignored.
    let mut files = fs::read_dir(home.path(RECORDS)).unwrap().map(|entry| entry.unwrap().path());
    let record = files.find(|path| path.extension() != Some("lock".as_ref())).unwrap();
    let line = fs::read_to_string(&record).unwrap();
    fs::write(&record, line.replace(&hash, &"a".repeat(64))).unwrap();
    assert_eq!(digest(), Digest::of(["a".repeat(64)]));
    fs::write(&record, &line[..line.len() - 1]).unwrap();
    assert_eq!(digest(), zeros);

    let before = file.metadata().unwrap();
    let ctime = |it: &fs::Metadata| (it.ctime(), it.ctime_nsec());
    file.write_all_at(&[1], 1000).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
    // Some file systems count whole seconds.
    while ctime(&file.metadata().unwrap()) == ctime(&before) {
        file.set_modified(before.modified().unwrap()).unwrap();
    }
    assert_ne!(digest(), zeros);
}

#[test]
fn a_plan_names_only_what_is_asked_for_and_a_stream_gives_its_bytes_in_any_order() {
    const LEN: usize = 3 << 20;
    let (home, content) = (Home::new(), Vec::from_iter((0..2 * LEN).map(|index| (index % 251) as u8)));
    let vectors = ["a", "b", "c"].into_iter().zip(0..);
    let mut tensors = Vec::from_iter(vectors.map(|(name, at)| (name, "BF16", &[LEN / 2][..], &content[at..at + LEN])));
    tensors.push(("stack", "BF16", &[2, LEN / 4, 2], &content));
    home.write(SINGLE, safetensors(&tensors));
    let weights = home.weights().unwrap();
    let read = |name| match name {
        "stack" => weights.stacked_matrix(name, [2, LEN / 4, 2], 1, 0..LEN / 4),
        _ => weights.vector(name, LEN / 2),
    };
    let plan = |names: &[&'static str]| weights.plan(|_| names.iter().try_for_each(|&name| read(name).map(drop)));
    assert_refused(plan(&["a", "d"]).map(drop), "no tensor d");
    let plan = plan(&["c", "stack", "a", "c"]).unwrap();
    assert_eq!(plan.bytes(), 3 * LEN);
    weights.stream(plan, || {
        for (name, at) in [("c", 2), ("b", 1), ("a", 0), ("stack", LEN), ("c", 2)] {
            assert!(stored(read(name).unwrap()) == content[at..at + LEN], "{name}");
        }
    });
}

#[test]
fn warming_keeps_the_bytes_and_does_not_keep_the_file_mapped() {
    const LEN: usize = 7 << 20;
    let (home, content) = (Home::new(), Vec::from_iter((0..LEN).map(|index| (index % 251) as u8)));
    home.write(SINGLE, safetensors(&[("a", "BF16", &[LEN / 2], &content)]));
    let weights = home.weights().unwrap();
    weights.warm(&weights.plan(|weights| weights.vector("a", LEN / 2).map(drop)).unwrap()).unwrap();
    assert!(stored(weights.vector("a", LEN / 2).unwrap()) == content);
    drop(weights);
    let is_mapped = || fs::read_to_string("/proc/self/maps").unwrap().contains(home.path(SINGLE).to_str().unwrap());
    let is_gone = |_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        !is_mapped()
    };
    assert!((0..60_000).any(is_gone));
}

#[test]
fn dummy_weights_need_only_a_config_and_depend_on_the_name() {
    let weights = open(llama()).weights(LoadFormat::Dummy).unwrap();
    let parts = |weight: Result<Weight, Error>| match weight.unwrap().values {
        Values::Random { seed, mean, deviation } => (seed, (mean, deviation)),
        other => panic!("{other:?}"),
    };
    assert_eq!(parts(weights.matrix("lm_head.weight", 4, 64)).1, (0.0, 0.125));
    assert_eq!(parts(weights.matrix("model.embed_tokens.weight", 4, 64)).1, (0.0, 1.0));
    assert_eq!(parts(weights.vector("model.norm.weight", 4)).1, (1.0, 0.0));
    assert_eq!(parts(weights.vector("model.layers.1.mlp.gate.e_score_correction_bias", 4)).1, (0.0, 0.0));

    let other = open(v3()).weights(LoadFormat::Dummy).unwrap();
    assert_eq!(weights.digest().unwrap(), other.digest().unwrap());
    assert_eq!(parts(weights.matrix("a", 1, 1)), parts(other.matrix("a", 1, 1)));
    assert_ne!(parts(weights.matrix("a", 1, 1)), parts(weights.matrix("b", 1, 1)));
}

#[test]
fn a_run_of_rows_of_a_stacked_tensor_is_a_matrix() {
    let (home, content) = (Home::new(), Vec::from_iter(0..24));
    home.write(SINGLE, safetensors(&[("a", "BF16", &[2, 3, 2], &content)]));
    let weights = home.weights().unwrap();
    assert!(weights.has("a") && !weights.has("b"));
    assert_eq!(stored(weights.stacked_matrix("a", [2, 3, 2], 1, 1..3).unwrap()), content[16..]);
    assert_refused(weights.stacked_matrix("a", [3, 2, 2], 0, 0..2), "has shape [2, 3, 2]");
}

#[test]
fn a_config_may_hold_numbers_that_are_not_finite_where_baton_does_not_read_them() {
    let home = Home::new();
    let open_with = |entry: &str| {
        home.write("model/config.json", format!(r#"{{"model_type": "llama", {entry}}}"#));
        home.open(home.path("model"), None)
    };
    open_with(r#""limit": [0.0, Infinity, -Infinity, NaN, 1000000000000000019884624838656]"#).unwrap();
    assert_refused(open_with(&format!(r#""deep": {}"#, "[".repeat(1 << 20))), "nested more than 128 deep");
}
