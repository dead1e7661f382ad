//! Reasoning, content and calls, read from what a model writes.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

fn parse<'a>(expected: Expected, pieces: impl IntoIterator<Item = &'a str>) -> Parts {
    parse_until(End::Natural, expected, pieces)
}

fn parse_until<'a>(end: End, expected: Expected, pieces: impl IntoIterator<Item = &'a str>) -> Parts {
    let mut splitter = ReasoningSplitter::new(Some(&expected));
    let (mut parser, mut parts) = (AnswerParser::new(Arc::new(expected)), Parts::default());
    for (piece, end) in pieces.into_iter().map(|piece| (piece, None)).chain([("", Some(end))]) {
        let split = splitter.push(piece, end.is_some());
        parts.reasoning += &split.reasoning;
        parts.append(&parser.push(&split.answer, end));
    }
    parts
}

fn pieces<'a>(text: &'a str, cuts: &[Index]) -> Vec<&'a str> {
    let inner = cuts.iter().map(|cut| text.floor_char_boundary(cut.index(text.len() + 1)));
    let mut cuts: Vec<_> = inner.chain([0, text.len()]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
}

#[test]
fn calls_are_written_as_each_family_writes_them() {
    let calls = calls();
    let calls = [("get", &calls[0][1]), ("get_time", &calls[1][1])];
    for (model, text) in MODELS.iter() {
        assert_eq!(model.parsers.syntax.write(&calls, 3), *text);
    }
}

#[test]
fn the_parsers_are_chosen_from_the_template_or_else_the_vocabulary() {
    for ((name, tags, text), syntax) in FAMILIES.into_iter().zip(SYNTAXES) {
        // What else these families' templates have.
        let sign = match *syntax {
            LLAMA3 => "ipython",
            GRANITE => "thinking",
            _ => "",
        };
        let text = if *syntax == GRANITE_31 { tags[0] } else { text };
        let chat_template = Some(format!("{{{{ tools }}}}{sign}{text}</think>"));
        for tool_call_parser in [None, Some(name.parse().unwrap())] {
            let config = Config { chat_template: chat_template.clone(), tool_call_parser, ..Config::default() };
            let parsers = model(&["<tool_call>"], &config).parsers;
            assert_eq!((parsers.syntax, parsers.reads_calls, parsers.thought), (syntax, true, Some(&THINK)), "{name}");
        }
    }
    for index in [0, 1, 3, 4, 5, 10, 11, 13] {
        let parsers = model(FAMILIES[index].1, &Config::default()).parsers;
        assert_eq!((parsers.syntax, parsers.thought), (SYNTAXES[index], None));
    }
    let config = Config {
        chat_template: Some("{{ tools }}".into()),
        reasoning_parser: "none".parse().ok(),
        ..Config::default()
    };
    let parsers = model(&["</think>"], &config).parsers;
    assert!(!parsers.reads_calls && parsers.thought.is_none());
}

#[test]
fn what_models_write_besides_the_usual_form_is_understood() {
    let get = |arguments| json!(["", "", [["get", arguments]]]);
    let cases = [
        (&HERMES, r#"<tool_call>{"arguments":{"a":1},"name":"get"}</tool_call>"#, get(json!({"a": 1}))),
        (&HERMES, r#"<tool_call>{"name":"get","arguments":"{\"a\":1}"}"#, get(json!({"a": 1}))),
        (&HERMES, r#"<tool_call>{"name":"get","arguments":{"a":"</tool_call>"}}"#, get(json!({"a": "</tool_call>"}))),
        (&HERMES, "Use <tool_call> and </tool_call>. ", json!(["", "Use <tool_call> and </tool_call>. ", []])),
        (&HERMES, "\n<think>a <tool_call></think>\n\nb <tool_", json!(["a <tool_call>", "b <tool_", []])),
        (&HERMES, " a <think>b</think>", json!(["", " a <think>b</think>", []])),
        (
            &GLM47,
            "<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
            get(json!({"city": "7"})),
        ),
        (
            &GLM47,
            "<tool_call>get<arg_key>zip</arg_key><arg_value>1234</arg_value></tool_call>",
            get(json!({"zip": "1234"})),
        ),
        (
            &GLM47,
            "<tool_call>get<arg_key>zip</arg_key><arg_value>null</arg_value></tool_call>",
            get(json!({"zip": null})),
        ),
        (&DEEPSEEK_V32, "<｜DSML｜invoke name=\"get\">\n{\"a\": 1}\n</｜DSML｜invoke>", get(json!({"a": 1}))),
        (
            &DEEPSEEK_V32,
            "<｜DSML｜invoke name=\"get\"><｜DSML｜parameter name=\"a\" string=\"true\">cut</｜DSML｜par",
            get(json!("{\"a\": \"cut")),
        ),
        (
            &QWEN_XML,
            "<tool_call><function=get><parameter=city>\n\n a\n\n</parameter><parameter=on>True</parameter></function></tool_call>",
            get(json!({"city": "\n a\n", "on": true})),
        ),
        (&LLAMA3, r#"<|python_tag|>{"type": "function", "name": "get", "parameters": {"a": 1}}"#, get(json!({"a": 1}))),
        (&LLAMA3, r#" {"name": "Bob", "age": 7}"#, json!(["", r#" {"name": "Bob", "age": 7}"#, []])),
        (&LLAMA3, r#"{"a": {"name": "get"}}"#, json!(["", r#"{"a": {"name": "get"}}"#, []])),
        (&MISTRAL, r#"[TOOL_CALLS] [{"name": "get", "arguments": {"a": 1}, "id": "abcdefghi"}]"#, get(json!({"a": 1}))),
        (&MISTRAL_V11, r#"[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{"a": 1}"#, get(json!({"a": 1}))),
        (&GRANITE_31, "<|tool_call|> [\n {\"name\": \"get\"}\n]\nDone [1]", json!(["", "Done [1]", [["get", {}]]])),
        (&GRANITE, "The tag <tool_call> [is] that.", json!(["", "The tag <tool_call> [is] that.", []])),
        (&GLM47, "The tag <tool_call> is that.", json!(["", "The tag <tool_call> is that.", []])),
        (&HERMES, "The tag is <tool_call>", json!(["", "The tag is <tool_call>", []])),
    ];
    for (syntax, text, wanted) in cases {
        assert_eq!(summary(&parse(expected(syntax, POSSIBLE), [text])), wanted, "{text}");
    }
    let early = format!("Hm{}</think>", FAMILIES[1].2);
    assert_eq!(summary(&parse(expected(&DEEPSEEK_V31, OPEN), [&*early])), json!(["Hm", "", calls()]));
}

#[test]
fn kimi_numbers_its_calls_through_the_conversation() {
    let text = FAMILIES[4].2.replace(":3", ":0").replace(":4", ":0");
    let parts = parse(expected(&KIMI_K2, Reasoning::Never), [&*text]);
    let ids: Vec<_> = parts.calls.into_iter().map(|call| call.head.unwrap().0).collect();
    assert_eq!(ids, ["functions.get:3", "functions.get_time:4"]);
}

#[test]
fn no_markup_is_content_wherever_calls_are_cut() {
    for ((_, _, text), syntax) in FAMILIES.into_iter().zip(SYNTAXES) {
        for (end, _) in text.char_indices() {
            let expected = Expected { constrained: true, ..expected(syntax, Reasoning::Never) };
            let parts = parse_until(End::Cut, expected, [&text[..end]]);
            assert_eq!(parts.content.trim(), "", "{}", &text[..end]);
        }
    }
}

#[test]
fn stop_strings_apply_to_the_answer_and_to_special_tokens() {
    let model = &MODELS[0].0;
    let cases = [
        ("Q", "aQ</think>bQc", ["aQ", "b"]),
        ("\n\n", "a\n\n</think>\n\nb\n\nc", ["a\n\n", "b"]),
        ("<|end|>", "a</think>b<|user|>c<|end|>d", ["a", "bc"]),
        ("<|end|>", "a<|end|>b</think>c", ["a", ""]),
        ("</think>", "a</think>b", ["a", ""]),
        ("b<|end|>c", "</think>b<|end|>db<|end|>ce", ["", "bd"]),
        ("bc", "</think>ab<|end|>cd", ["", "a"]),
    ];
    for (stop, text, [reasoning, content]) in cases {
        let answer = answer(model, expected(&HERMES, OPEN), &[stop.into()], &model.encode(text, false).unwrap());
        assert_eq!(answer, json!([reasoning, content, []]), "{text}");
    }
}

#[test]
fn harmony_is_read_and_enforced_by_its_channels() {
    let tags = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"];
    let config = Config { tool_call_parser: "openai".parse().ok(), ..Config::default() };
    let thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant";
    let call = r#"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"days": [1]}"#;
    let called = json!([["get", {"days": [1]}]]);
    for model in [model(&tags, &config), model(&[], &config)] {
        let expected = || expected(&HARMONY, model.parsers.reasoning_after("<|start|>assistant", ""));
        let cases = [
            (format!("{thought}<|channel|>final<|message|>Hi <"), json!(["Hm", "Hi <", []])),
            (format!("{thought}{call}"), json!(["Hm", "", called])),
            (r#" to=functions.get<|channel|>commentary json<|message|>{"days": [1]}"#.into(), json!(["", "", called])),
            (format!("<|channel|>commentary<|message|>So<|end|><|start|>assistant{call}"), json!(["", "So", called])),
            (format!("{thought}<|channel|>commentary to=functions.ge"), json!(["Hm", "", []])),
            ("to be".into(), json!(["", "to be", []])),
        ];
        for (text, wanted) in cases {
            assert_eq!(answer(&model, expected(), &[], &model.encode(&text, false).unwrap()), wanted, "{text}");
        }
        let takes = |calls, answer, text: &str| {
            let grammar = grammar(&model.parsers, &expected(), answer, calls).unwrap();
            allows(&model, &grammar, text) && allows(&model, &grammar, &format!("{thought}{text}"))
        };
        let object = || Some(Answer::Json(json!({"type": "object"})));
        assert!(takes(Calls::Required, None, call) && !takes(Calls::Required, None, "<|channel|>final<|message|>a"));
        assert!(takes(Calls::Allowed, None, "<|channel|>final<|message|>a"));
        assert!(takes(Calls::Allowed, None, call) && !takes(Calls::Allowed, None, &call.replace('1', "11")));
        assert!(
            takes(Calls::Allowed, object(), "<|channel|>final<|message|>{}") && !takes(Calls::Allowed, object(), "{}")
        );
    }
    assert_eq!(model(&tags, &config).eos_tokens, [EOS, 292, 293]);
}

proptest! {
    /// Cutting a text and tokenizing the pieces makes tags of one token or of many. 北京 is always six.
    #[test]
    fn an_answer_is_the_same_however_its_tokens_fall(
        model: Index,
        opened: bool,
        stopped: bool,
        cuts in prop::collection::vec(any::<Index>(), 0..40),
    ) {
        let (model, text) = model.get(&MODELS);
        let (opening, reasoning) = if opened { ("", OPEN) } else { (THINK.open, POSSIBLE) };
        let text = announced(model.parsers.syntax, text);
        let text = format!("{opening}é </thin\n</think>\n\nOn it 🙂 <{text}{}", if stopped { "\nÉnd, never shown" } else { "" });
        let tokens: Vec<_> = pieces(&text, &cuts).iter().flat_map(|piece| model.encode(piece, false).unwrap()).collect();
        let answer = answer(model, expected(model.parsers.syntax, reasoning), &["Énd".into(), "北海".into()], &tokens);
        prop_assert_eq!(answer, json!(["é </thin\n", "On it 🙂 <", calls()]));
    }

    #[test]
    fn even_a_jumble_of_tags_is_the_same_however_it_is_split(
        model: Index,
        reasoning in select(&[Reasoning::Never, POSSIBLE, OPEN][..]),
        words in prop::collection::vec(any::<Index>(), 0..30),
        cuts in prop::collection::vec(any::<Index>(), 0..40),
    ) {
        let syntax = model.get(&MODELS).0.parsers.syntax;
        let jumble = [syntax.pieces(), vec![THINK.open, THINK.close, "get", "{", "}", "\"", "\\", "<", "\n", "é"]].concat();
        let text: String = words.iter().map(|word| *word.get(&jumble)).collect();
        let [whole, split] = [vec![&*text], pieces(&text, &cuts)].map(|text| parse(expected(syntax, reasoning), text));
        prop_assert_eq!(summary(&whole), summary(&split));
    }
}
