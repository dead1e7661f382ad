use std::ffi::OsString;

use clap::FromArgMatches;

use super::*;

fn try_up(words: &str) -> Result<(Up, Vec<String>), String> {
    let words = ["baton"].into_iter().chain(words.split_whitespace()).map(OsString::from);
    let Parsed { matches, ignored } = parse(words).map_err(|error| error.to_string())?;
    let Command::Up(up) = Cli::from_arg_matches(&matches).unwrap().command else { panic!("another command") };
    Ok((*up, ignored))
}

fn with_config(yaml: &str, words: &str) -> Result<Up, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, yaml).unwrap();
    Ok(try_up(&format!("serve {words} --config {}", file.path().display()))?.0)
}

#[test]
fn up_takes_every_flag_of_the_roles() {
    command().debug_assert();
    let flags = |name| -> Vec<String> {
        let subcommand = command().find_subcommand(name).unwrap().clone();
        subcommand.get_arguments().filter(|arg| !arg.is_hide_set()).map(|arg| arg.get_id().to_string()).collect()
    };
    let up = flags("up");
    let mut others = [flags("router"), flags("prefill"), flags("decode")].concat();
    others.retain(|flag| !up.contains(flag));
    assert_eq!(others, [["join", "weight_version", "nnodes", "node_rank", "dist_init_addr"]; 2].concat());
}

#[test]
fn a_vllm_command_line_is_taken_as_it_is() {
    let words = "--log-level WARNING serve --trust-remote-code --cuda-graph-sizes 1 2 4 --dtype auto org/my_model \
        --max_model_len 32K -pp 1 --enable-prefix-caching --no-enforce-eager --compilation-config.level=3 \
        --served_model_name=a_b --api-key k1 k2";
    let (up, ignored) = try_up(words).unwrap();
    assert_eq!((up.model_operand.as_deref(), up.model.max_model_len), (Some("org/my_model"), Some(32_768)));
    assert_eq!((up.api.served_model_name, up.api.api_key), (vec!["a_b".into()], vec!["k1".into(), "k2".into()]));
    assert_eq!(ignored.len(), 6, "{ignored:?}");
    assert_eq!(try_up("up --max-model-len -1").unwrap().0.model.max_model_len, None);
}

#[test]
fn a_flag_that_would_change_something_says_what_to_use() {
    for (words, advice) in [
        ("serve m -dp 4", "--decode N"),
        ("serve m --dtype=float16", "--dtype auto"),
        ("serve m --speculative_config {}", "--num-speculative-tokens"),
        ("serve m --no-enable-chunked-prefill", "--max-num-batched-tokens"),
        ("serve m --max-model-lenn 1", "--max-model-len"),
        ("serve --api-key k org/model", "put the model before it"),
        ("serve a --model b", "give the model once"),
    ] {
        let message = try_up(words).err().unwrap();
        assert!(message.contains(advice), "{words}: {message}");
    }
}

#[test]
fn a_config_file_sets_what_the_command_line_does_not() {
    let yaml = "model: from/file\nport: 9\nmax_model_len: 4096\napi-key: [a, b]\ntrust-remote-code: true\n\
        enable-prefix-caching: false\nenforce-eager: false\ncompilation-config: {level: 3}\nrevision:\n";
    let up = with_config(yaml, "").unwrap();
    assert_eq!((up.model.model.as_str(), up.api.port, up.model.max_model_len), ("from/file", 9, Some(4096)));
    assert_eq!(up.api.api_key, ["a", "b"]);
    assert!(up.cache.config().unwrap().eviction.is_none());

    let up = with_config(yaml, "typed/model --context-length 64 --api-key c").unwrap();
    assert_eq!((up.model_operand.as_deref(), up.model.max_model_len), (Some("typed/model"), Some(64)));
    assert_eq!(up.api.api_key, ["c"]);

    assert!(with_config("# nothing yet\n", "").is_ok());
    for (yaml, cause) in [("prot: 1", "`prot`"), ("- port", "one map"), ("a: [", "--config"), ("dp: 2", "--decode")] {
        assert!(with_config(yaml, "").err().unwrap().contains(cause), "{yaml}");
    }
}
