use std::path::PathBuf;
use std::sync::LazyLock;

use baton_checkpoint::Spec;
use proptest::prelude::*;
use serde_json::json;

use super::*;

pub(super) fn references() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/models")
}

fn open(folder: &Path) -> Result<Model, StartError> {
    let spec = Spec { model: folder.to_str().unwrap().into(), revision: None, max_model_len: None };
    Model::load(&Pretrained::open(&spec).unwrap(), &Config::default())
}

/// A reference checkpoint's config and tokenizer, with `files` added or in their place.
pub(super) fn variant(name: &str, files: &[(&str, String)]) -> Result<Model, StartError> {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "tokenizer.json"] {
        std::fs::copy(references().join(name).join(file), folder.path().join(file)).unwrap();
    }
    for (file, text) in files {
        let path = folder.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    open(folder.path())
}

fn render(model: &Model, variables: Value) -> Result<String, TextError> {
    model.template(false)?.render(serde_json::from_value(variables).unwrap())
}

fn render_source(source: &str, variables: Value) -> Result<String, TextError> {
    render(&variant("llama", &[("chat_template.jinja", source.into())]).unwrap(), variables)
}

fn stream(model: &Model, tokens: &[Token], skip_special_tokens: bool) -> Vec<String> {
    let mut detokenizer = Detokenizer::new(model.vocabulary.clone(), skip_special_tokens, &[]);
    let mut pieces = vec![String::new(); tokens.len() + 1];
    tokens.iter().zip(&mut pieces).for_each(|(&token, piece)| detokenizer.push(token, piece));
    detokenizer.flush(&mut pieces[tokens.len()]);
    pieces
}

static LLAMA: LazyLock<Model> = LazyLock::new(|| open(&references().join("llama")).unwrap());

#[test]
fn every_reference_chat_has_the_text_and_ids_of_transformers() {
    let folders: Vec<_> = references().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        let (model, chat) = (open(&folder).unwrap(), &read_object(&folder.join("expected.json")).unwrap()["chat"]);
        let text = render(&model, json!({"messages": chat["messages"], "add_generation_prompt": true})).unwrap();
        assert_eq!(text, chat["text"]);
        assert_eq!(json!(model.encode(&text, false).unwrap()), chat["ids"]);
    }
}

#[test]
fn the_jinja_file_wins_over_the_default_of_a_named_list() {
    let list = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    let settings = ("tokenizer_config.json", json!({"chat_template": list}).to_string());
    let files = [settings, ("chat_template.jinja", "file".into())];
    assert_eq!(render(&variant("llama", &files[..1]).unwrap(), json!({})).unwrap(), "listed");
    assert_eq!(variant("llama", &files[..1]).unwrap().template(true).unwrap().render(Map::new()).unwrap(), "tools");
    assert_eq!(render(&variant("llama", &files).unwrap(), json!({})).unwrap(), "file");
}

#[test]
fn further_template_files_are_read() {
    let files = [
        ("chat_template.json", json!({"chat_template": "processor"}).to_string()),
        ("additional_chat_templates/tool_use.jinja", "tools".into()),
    ];
    let model = variant("llama", &files).unwrap();
    assert_eq!(
        [false, true].map(|tools| model.template(tools).unwrap().render(Map::new()).unwrap()),
        ["processor", "tools"]
    );
}

#[test]
fn the_settings_place_leading_spaces_and_add_tokens() {
    let vocab = json!({"<s>": 0, "▁": 1, "a": 2, "▁a": 3});
    let bos = json!({"id": 0, "content": "<s>", "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false});
    let json = json!({
        "added_tokens": [bos],
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [["▁", "a"]], "byte_fallback": true},
    });
    let cases: [(_, &[Token]); 5] = [
        (json!({"legacy": true}), &[3, 0, 3, 2]),
        (json!({"legacy": false}), &[3, 0, 2, 2]),
        (json!({"add_prefix_space": false}), &[2, 0, 2, 2]),
        (json!({"add_bos_token": true}), &[0, 3, 0, 2, 2]),
        (json!({"added_tokens_decoder": {"4": {"content": "aa"}}}), &[3, 0, 4]),
    ];
    for (mut settings, ids) in cases {
        (settings["tokenizer_class"], settings["bos_token"]) = ("LlamaTokenizer".into(), "<s>".into());
        let files = [("tokenizer.json", json.to_string()), ("tokenizer_config.json", settings.to_string())];
        assert_eq!(variant("llama", &files).unwrap().encode("a<s>aa", true).unwrap(), ids, "{settings}");
    }
}

#[test]
fn templates_render_as_in_transformers() {
    let variables = json!({"x": {"b": [1, 2.5, null], "a": "<é>", "e": {}}, "y": 0.00001});
    let cases = [
        ("  {% if true %}\n<a>{{ '&' }}\n  {% endif %}\nb\n", "<a>&\nb"),
        ("a\n  {% generation %}\nb {%- endgeneration -%} c", "a\nbc"),
        ("{{ ' a,b '.strip().split(',')[-1].upper() }}{{ x.get('z', 3) }}", "B3"),
        ("{% for n in [1, 2, 3] %}{% if n == 3 %}{% break %}{% endif %}{{ n }}{% endfor %}", "12"),
        ("{{ tools is none }} {{ none }}", "True None"),
        ("{{ x | tojson }}", r#"{"b": [1, 2.5, null], "a": "<é>", "e": {}}"#),
        ("{{ x.a | tojson(ensure_ascii=true) }}", r#""<\u00e9>""#),
        ("{{ x | tojson(separators=(',', ':'), sort_keys=true) }}", r#"{"a":"<é>","b":[1,2.5,null],"e":{}}"#),
        ("{{ [x.b[:1], x.e] | tojson(indent=2) }}", "[\n  [\n    1\n  ],\n  {}\n]"),
        ("{{ [0.00001, 1e16, 100000.0] | tojson }} {{ 0.00001 }}", "[1e-05, 1e+16, 100000.0] 1e-05"),
        ("{{ x }} {{ x.b | string }}", "{'b': [1, 2.5, None], 'a': '<é>', 'e': {}} [1, 2.5, None]"),
        ("{{ 'a' ~ y }} {{ y is number }} {{ {'k': [y]} | tojson }}", r#"a1e-05 True {"k": [1e-05]}"#),
        ("{{ ('[7]' | from_json)[0] }}", "7"),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ];
    for (source, expected) in cases {
        assert_eq!(render_source(source, variables.clone()).unwrap(), expected, "{source}");
    }
}

#[test]
fn dates_are_written_as_python_writes_them() {
    let time = time::OffsetDateTime::from_unix_timestamp(1_720_051_629).unwrap();
    let text = python::strftime("%a %A %-d %d %b %B %y %F %T %I%p %%", time).unwrap();
    assert_eq!(text, "Thu Thursday 4 04 Jul July 24 2024-07-04 00:07:09 12AM %");
}

#[test]
fn a_template_that_raises_or_never_ends_is_an_error() {
    let error = |source| render_source(source, json!({})).unwrap_err().to_string();
    assert!(error("{{ raise_exception('roles must alternate') }}").contains("roles must alternate"));
    assert!(error("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}").contains("fuel"));
    assert!(error("{% set a = 'a' * 99999 %}{% for b in range(99999) %}{{ a }}{% endfor %}").contains("limit"));
    let deep = (0..100).fold(json!(vec![0; 20_000]), |inner, _| json!([inner]));
    assert!(
        render_source("{{ x | tojson(indent=16) }}", json!({"x": deep})).unwrap_err().to_string().contains("too long")
    );
}

#[test]
fn a_broken_file_stops_the_start_and_is_named() {
    for file in ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"] {
        let error = variant("llama", &[(file, "{% if".into())]).err().unwrap();
        assert!(error.to_string().contains(file), "{error}");
    }
}

#[test]
fn an_unknown_filter_or_test_stops_the_start_even_where_it_would_not_run() {
    for unknown in ["x | mystery(1)", "x is mystery"] {
        let source = format!("{{% macro rare(x) %}}{{{{ {unknown} }}}}{{% endmacro %}}");
        let error = variant("llama", &[("chat_template.jinja", source)]).err().unwrap().to_string();
        assert!(error.contains("mystery") && error.contains("chat_template.jinja"), "{error}");
    }
}

#[test]
fn a_given_template_wins_and_must_exist() {
    let checkpoint =
        Spec { model: references().join("llama").display().to_string(), revision: None, max_model_len: None };
    let checkpoint = Pretrained::open(&checkpoint).unwrap();
    let load =
        |given: &str| Model::load(&checkpoint, &Config { chat_template: Some(given.into()), ..Config::default() });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}{{ bos_token }}\r\nfile").unwrap();
    assert_eq!(render(&load(file.path().to_str().unwrap()).unwrap(), json!({})).unwrap(), "<|bos|>\nfile");
    assert!(load("absent.jinja").err().unwrap().to_string().contains("absent.jinja"));
}

#[test]
fn a_tiktoken_vocabulary_merges_by_rank_within_kimis_words() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(references().join("moonlight/config.json"), folder.path().join("config.json")).unwrap();
    // a, b, c, A, 1, the three bytes of 你, bc, ab, aA, 11, 1111, the start of 你, 你, and a你.
    let tokens = "YQ== Yg== Yw== QQ== MQ== 5A== vQ== oA== YmM= YWI= YUE= MTE= MTExMQ== 5L0= 5L2g YeS9oA==";
    let lines: Vec<_> = tokens.split(' ').enumerate().map(|(rank, token)| format!("{token} {rank}\n")).collect();
    std::fs::write(folder.path().join("tiktoken.model"), lines.concat()).unwrap();
    let named =
        json!({"17": {"content": "[EOS]"}, "18": {"content": "<|im_end|>"}, "20": {"content": "<|im_middle|>"}});
    std::fs::write(folder.path().join("tokenizer_config.json"), json!({"added_tokens_decoder": named}).to_string())
        .unwrap();

    let model = open(folder.path()).unwrap();
    let (text, ids) = ("abcaA1111a你<|im_end|><|reserved_token_19|>", [0, 8, 0, 3, 11, 4, 4, 0, 14, 18, 19]);
    assert_eq!(model.encode(text, true).unwrap(), ids);
    assert_eq!(
        (model.decode(&ids).unwrap(), stream(&model, &ids, true).concat()),
        (text.into(), "abcaA1111a你".into())
    );
    assert_eq!(model.eos_tokens, [1, 17, 18]);

    std::fs::write(folder.path().join("tiktoken.model"), "YQ== 0\nYg== 2").unwrap();
    assert!(open(folder.path()).err().unwrap().to_string().contains("tiktoken.model: entry 2"));
}

#[test]
fn deepseek_v32_needs_no_template() {
    let model = variant("deepseek_v32", &[]).unwrap();
    let messages = json!([
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "A", "reasoning_content": "dropped"},
        {"role": "user", "content": "R"},
    ]);
    let history =
        "<｜begin▁of▁sentence｜>S<｜User｜>Q<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜User｜>R<｜Assistant｜>";
    for (thinking, opening) in [(false, "</think>"), (true, "<think>")] {
        let text = render(&model, json!({"messages": messages, "add_generation_prompt": true, "thinking": thinking}));
        assert_eq!(text.unwrap(), format!("{history}{opening}"));
    }
    assert!(matches!(variant("llama", &[]).unwrap().template(false), Err(TextError::NoTemplate)));
}

#[test]
fn eos_is_found_by_name() {
    let named = json!({"eos_token": {"content": "<|end|>"}}).to_string();
    for file in ["tokenizer_config.json", "special_tokens_map.json"] {
        assert_eq!(variant("llama", &[(file, named.clone())]).unwrap().eos_tokens, [1, 5]);
    }
}

#[test]
fn special_tokens_are_added_on_request_and_stored_truncation_and_padding_never() {
    let mut json = read_object(&references().join("llama/tokenizer.json")).unwrap();
    json["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    json["padding"] =
        json!({"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "<|eos|>"});
    let single = json!([{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let special = json!({"bos": {"id": "bos", "ids": [0], "tokens": ["<|bos|>"]}});
    json["post_processor"] =
        json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special});
    let model = variant("llama", &[("tokenizer.json", json!(json).to_string())]).unwrap();
    assert_eq!(model.encode("ABC", false).unwrap(), [38, 39, 40]);
    assert_eq!(model.encode("ABC", true).unwrap(), [0, 38, 39, 40]);
}

#[test]
fn sentencepiece_keeps_its_spaces_and_joins_its_bytes() {
    let vocab = json!({"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3, "▁": 4});
    let steps = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]);
    let json = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": steps},
    });
    let model = variant("llama", &[("tokenizer.json", json.to_string())]).unwrap();
    assert_eq!(stream(&model, &[0, 1, 4, 2, 3, 200, 0], true), [" a", "b", " ", "", "é", "", " a", ""]);
}

proptest! {
    /// Most of these are broken UTF-8, and the last few ids are beyond the vocabulary.
    #[test]
    fn streamed_text_equals_the_whole_decode(tokens in prop::collection::vec(0..300u32, 0..60), skip: bool) {
        let whole = LLAMA.tokenizer().unwrap().decode(&tokens, skip).unwrap();
        prop_assert_eq!(stream(&LLAMA, &tokens, skip).concat(), whole);
    }

    #[test]
    fn a_text_is_cut_at_its_first_stop_however_it_is_split(
        text in "[aé你🙂]{0,24}",
        stops in prop::collection::vec("[aé你🙂]{1,4}", 0..4),
        group in 1..9usize,
        include_stop: bool,
    ) {
        let ends = text.char_indices().map(|(start, letter)| start + letter.len_utf8());
        let cut = ends.filter_map(|end| {
            let longest = stops.iter().filter(|stop| text[..end].ends_with(*stop)).map(String::len).max()?;
            Some(if include_stop { end } else { end - longest })
        }).next();

        let mut filter = StopFilter::new(stops.into(), include_stop);
        let mut shown = String::new();
        let stopped = stream(&LLAMA, &LLAMA.encode(&text, false).unwrap(), true).chunks(group).any(|pieces| {
            let (safe, stopped) = filter.push(&pieces.concat(), true);
            shown += &safe;
            stopped.is_some()
        });
        shown += &filter.flush();
        prop_assert_eq!((shown.as_str(), stopped), (&text[..cut.unwrap_or(text.len())], cut.is_some()));
    }
}
