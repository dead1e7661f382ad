use super::*;
use crate::SamplingDefaults;

#[test]
fn generation_config_adds_end_tokens_and_sampling_defaults() {
    let home = Home::new();
    home.write("config.json", with(llama(), json!({"eos_token_id": 7})).to_string());
    let open = || home.open(home.path(""), None);
    assert_eq!(open().unwrap().sampling_defaults(), SamplingDefaults::default());

    home.write("generation_config.json", r#"{"eos_token_id": [9.0, 7, 32000, -1], "temperature": 0.5, "top_k": 0}"#);
    assert_eq!(open().unwrap().eos_tokens_below(32000), [7, 9]);
    assert_eq!(open().unwrap().sampling_defaults(), SamplingDefaults { temperature: Some(0.5), ..Default::default() });

    home.write("generation_config.json", r#"{"top_p": 0}"#);
    assert_refused(open(), "generation_config.json: top_p is 0");
}

#[test]
fn the_tokenizer_digest_follows_the_vocabulary() {
    let home = Home::new();
    home.write("config.json", llama().to_string());
    let digest = || home.open(home.path(""), None).unwrap().tokenizer_digest();
    let none = digest();
    assert_eq!(none, open(v3()).tokenizer_digest());
    home.write("tokenizer.json", "one");
    let one = digest();
    home.write("tokenizer.json", "two");
    assert!(none != one && one != digest());
}

#[test]
fn a_wrong_path_is_named_as_one_and_never_taken_to_the_hub() {
    let home = Home::new();
    for path in ["/no/such", "./no-such", "../no-such", "~/no-such", "no/such/model", "no-such", "no-such/", ""] {
        assert_refused(home.open(path, None), "does not exist");
    }
    assert_refused(home.open(home.path(""), None), "has no config.json");
    home.write("config.json", "{");
    assert_refused(home.open(home.path(""), None), "config.json: not valid JSON");
    assert_refused(home.open(home.path("config.json"), None), "is a file");
}
