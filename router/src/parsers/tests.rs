use std::path::Path;
use std::sync::{Arc, LazyLock};

use baton_checkpoint::Spec;
use baton_models::Pretrained;
use baton_protocol::{Finish, Output};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use super::syntax::*;
use super::*;
use crate::Config;
use crate::choice::{Choice, TextOptions};
use crate::sequence::Update;
use crate::text::Model;

const EOS: Token = 1;

const OPEN: Reasoning = Reasoning::Open(&THINK);
const POSSIBLE: Reasoning = Reasoning::Possible(&THINK);

/// The syntax of each of the [`FAMILIES`].
const SYNTAXES: [&Syntax; 14] = [
    &HERMES,
    &DEEPSEEK_V31,
    &DEEPSEEK_V3,
    &DEEPSEEK_V32,
    &KIMI_K2,
    &GLM47,
    &GLM45,
    &DEEPSEEK_V4,
    &QWEN_XML,
    &LLAMA3,
    &MISTRAL,
    &MISTRAL_V11,
    &GRANITE,
    &GRANITE_31,
];

/// A family's name, its tags that are tokens, and how it writes the calls of [`calls`].
const FAMILIES: [(&str, &[&str], &str); 14] = [
    (
        "hermes",
        &["<tool_call>", "</tool_call>"],
        "<tool_call>\n{\"name\": \"get\", \"arguments\": {\"city\": \"北京 \\\"}</\\\\\", \"days\": [1, 2]}}\n</tool_call>\n\
         <tool_call>\n{\"name\": \"get_time\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        "deepseek_v31",
        &[
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            "<｜tool▁call▁begin｜>",
            "<｜tool▁call▁end｜>",
            "<｜tool▁sep｜>",
        ],
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>{\"city\": \"北京 \\\"}</\\\\\", \"days\": [1, 2]}\
         <｜tool▁call▁end｜><｜tool▁call▁begin｜>get_time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v3",
        &[
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁end｜>",
            "<｜tool▁call▁begin｜>",
            "<｜tool▁call▁end｜>",
            "<｜tool▁sep｜>",
        ],
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n\
         {\"city\": \"北京 \\\"}</\\\\\", \"days\": [1, 2]}\n```<｜tool▁call▁end｜>\n\
         <｜tool▁call▁begin｜>function<｜tool▁sep｜>get_time\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v32",
        &["｜DSML｜"],
        "\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"get\">\n\
         <｜DSML｜parameter name=\"city\" string=\"true\">北京 \"}</\\</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"days\" string=\"false\">[1, 2]</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
         <｜DSML｜invoke name=\"get_time\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    (
        "kimi_k2",
        &[
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            "<|tool_call_begin|>",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
        ],
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.get:3<|tool_call_argument_begin|>\
         {\"city\": \"北京 \\\"}</\\\\\", \"days\": [1, 2]}<|tool_call_end|>\
         <|tool_call_begin|>functions.get_time:4<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "glm47",
        &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        "<tool_call>get<arg_key>city</arg_key><arg_value>北京 \"}</\\</arg_value>\
         <arg_key>days</arg_key><arg_value>[1, 2]</arg_value></tool_call><tool_call>get_time</tool_call>",
    ),
    (
        "glm45",
        &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        "<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>北京 \"}</\\</arg_value>\n\
         <arg_key>days</arg_key>\n<arg_value>[1, 2]</arg_value>\n</tool_call>\n<tool_call>get_time\n</tool_call>",
    ),
    (
        "deepseek_v4",
        &["｜DSML｜"],
        "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"get\">\n\
         <｜DSML｜parameter name=\"city\" string=\"true\">北京 \"}</\\</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"days\" string=\"false\">[1, 2]</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
         <｜DSML｜invoke name=\"get_time\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    (
        "qwen3_coder",
        &["<tool_call>", "</tool_call>"],
        "<tool_call>\n<function=get>\n<parameter=city>\n北京 \"}</\\\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n\
         </function>\n</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    ),
    (
        "llama3_json",
        &["<|python_tag|>"],
        r#"{"name": "get", "parameters": {"city": "北京 \"}</\\", "days": [1, 2]}}; {"name": "get_time", "parameters": {}}"#,
    ),
    (
        "mistral",
        &["[TOOL_CALLS]"],
        r#"[TOOL_CALLS][{"name": "get", "arguments": {"city": "北京 \"}</\\", "days": [1, 2]}}, {"name": "get_time", "arguments": {}}]"#,
    ),
    (
        "mistral",
        &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        r#"[TOOL_CALLS]get[ARGS]{"city": "北京 \"}</\\", "days": [1, 2]}[TOOL_CALLS]get_time[ARGS]{}"#,
    ),
    (
        "granite",
        &["<|tool_call|>"],
        r#"<|tool_call|>[{"name": "get", "arguments": {"city": "北京 \"}</\\", "days": [1, 2]}}, {"name": "get_time", "arguments": {}}]"#,
    ),
    (
        "granite",
        &["<|tool_call|>"],
        r#"<tool_call>[{"arguments": {"city": "北京 \"}</\\", "days": [1, 2]}, "name": "get"}, {"arguments": {}, "name": "get_time"}]"#,
    ),
];

fn calls() -> Value {
    json!([["get", {"city": "北京 \"}</\\", "days": [1, 2]}], ["get_time", {}]])
}

fn tools() -> Vec<Tool> {
    let properties = json!({
        "city": {"type": "string"},
        "days": {"$ref": "#/$defs/days"},
        "unit": {"type": "string", "enum": ["c", "cm"]},
        "zip": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
    });
    let days = json!({"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 3.0});
    let parameters = json!({"properties": properties, "required": ["days"], "$defs": {"days": days}});
    let get = Tool { name: "get".into(), function: json!({"name": "get", "parameters": parameters, "strict": true}) };
    vec![get, Tool { name: "get_time".into(), function: json!({"name": "get_time", "strict": true}) }]
}

/// The reference tokenizer with `tags` as special tokens.
fn model(tags: &[&str], config: &Config) -> Model {
    let reference = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/models/llama");
    let read = |name| serde_json::from_slice::<Value>(&std::fs::read(reference.join(name)).unwrap()).unwrap();
    let (mut settings, mut tokenizer) = (read("config.json"), read("tokenizer.json"));
    settings["vocab_size"] = 300.into();
    for (tag, id) in tags.iter().zip(288..) {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"]) = (id.into(), (*tag).into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), settings.to_string()).unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let spec = Spec { model: folder.path().display().to_string(), revision: None, max_model_len: None };
    let model = Model::load(&Pretrained::open(&spec).unwrap(), config).unwrap();
    // It reads the vocabulary while the folder is still there.
    model.grammars.start(&Answer::Regex("a".into()).alone(), &[], &[]).unwrap();
    model
}

/// For each family, a model whose tags are special tokens and one that has to spell them.
static MODELS: LazyLock<Vec<(Model, &str)>> = LazyLock::new(|| {
    let both = |((_, tags, text), syntax): ((&str, &[&str], &'static str), &'static Syntax)| {
        let chat_template = Some("{{ '</think>' }}".to_owned());
        let config = Config { tool_call_parser: Some(ToolCallParser(syntax)), chat_template, ..Config::default() };
        [[tags, &[THINK.open, THINK.close]].concat(), Vec::new()].map(|tags| {
            let mut model = model(&tags, &config);
            // A vocabulary alone does not tell the syntaxes of one family apart.
            model.parsers.syntax = syntax;
            (model, text)
        })
    };
    FAMILIES.into_iter().zip(SYNTAXES).flat_map(both).collect()
});

fn expected(syntax: &'static Syntax, reasoning: Reasoning) -> Expected {
    Expected {
        reasoning,
        syntax,
        tools: tools(),
        parallel_calls: true,
        forced: true,
        earlier_calls: 3,
        constrained: false,
    }
}

/// The reasoning, the content, and each call's name and arguments.
fn summary(parts: &Parts) -> Value {
    let call = |call: &CallPart| {
        let arguments = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!(call.arguments));
        json!([call.head.as_ref().unwrap().1, arguments])
    };
    json!([parts.reasoning, parts.content, parts.calls.iter().map(call).collect::<Value>()])
}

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

/// Whether the grammar allows `text` and then an end token.
fn allows(model: &Model, grammar: &baton_protocol::Grammar, text: &str) -> bool {
    model.grammars.start(grammar, &[EOS], &[]).unwrap();
    model.grammars.start(grammar, &[EOS], &[model.encode(text, false).unwrap(), vec![EOS]].concat()).is_ok()
}

/// What a client gets of `tokens` and then an end token.
fn answer(model: &Model, expected: Expected, stop: &[String], tokens: &[Token]) -> Value {
    let options = TextOptions {
        stop: stop.into(),
        skip_special_tokens: true,
        kept_tokens: model.parsers.tokens_for(&expected),
        expected: Some(Arc::new(expected)),
        ..TextOptions::default()
    };
    let (mut choice, mut parts) = (Choice::new(model.vocabulary.clone(), Arc::new(options)), Parts::default());
    for &token in tokens.iter().chain([&EOS]) {
        let output = Some(Output { position: 0, token, logprob: 0.0, top: Vec::new() });
        let finish = (token == EOS).then_some(Finish::Stop);
        let delta = choice.push(Update { prompt: Vec::new(), output, finish, cached_tokens: 0, weights: None });
        parts.append(&delta.parts);
        if delta.step.finish.is_some() {
            break;
        }
    }
    summary(&parts)
}

/// Calls as they are written after other text.
fn announced(syntax: &Syntax, calls: &str) -> String {
    [if syntax.calls_unannounced() { syntax.markers[0] } else { "" }, calls].concat()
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
fn a_grammar_allows_what_the_family_writes_and_no_wrong_argument() {
    for (model, text) in MODELS.iter() {
        let takes = |reasoning, calls, answer, text: &str| {
            let grammar = grammar(&model.parsers, &expected(model.parsers.syntax, reasoning), answer, calls).unwrap();
            allows(model, &grammar, text)
        };
        let forced = |reasoning, text: &str| takes(reasoning, Calls::Required, None, text);
        assert!(forced(Reasoning::Never, text), "{text}");
        assert!(forced(POSSIBLE, text), "{text}");
        assert!(forced(POSSIBLE, &format!("<think></think>{text}")), "{text}");
        assert!(forced(OPEN, &format!("a </ b\n</think>{text}")), "{text}");
        assert!(!forced(OPEN, text), "{text}");
        assert!(!forced(Reasoning::Never, &format!("Hello{text}")), "{text}");

        let (wrong, strict) = (text.replace("2]", "22]"), |text: &str| takes(POSSIBLE, Calls::Allowed, None, text));
        assert!(!forced(Reasoning::Never, &wrong) && !strict(&wrong), "{text}");
        let announced = announced(model.parsers.syntax, text);
        assert!(strict("Hello <") && strict(text) && strict(&format!("<think>a</think>Hello{announced}")), "{text}");

        let object = |text: &str| takes(OPEN, Calls::Allowed, Some(Answer::Json(json!({"type": "object"}))), text);
        assert!(
            object("a</think>\n\n{}") && object(&format!("</think>{announced}")) && !object("a</think>[]"),
            "{text}"
        );
        let date = |text: &str| takes(OPEN, Calls::Allowed, Some(Answer::Regex(r"^\d/\d$".into())), text);
        assert!(date("a</think>1/2") && !date("a</think>1/"), "{text}");
    }
}

/// The grammar of a forced call of `get`, for each model that writes arguments one by one.
fn tagged_grammars(
    parameters: &Value,
) -> impl Iterator<Item = (&'static Model, Result<baton_protocol::Grammar, Unenforceable>)> {
    let tagged = MODELS.iter().filter(|(model, _)| matches!(model.parsers.syntax.arguments, Arguments::Tagged(_)));
    tagged.map(move |(model, _)| {
        let tools = vec![Tool { name: "get".into(), function: json!({"parameters": parameters, "strict": true}) }];
        let expected = Expected { tools, ..expected(model.parsers.syntax, Reasoning::Never) };
        (model, grammar(&model.parsers, &expected, None, Calls::Required))
    })
}

fn numbered(count: usize, each: impl Fn(usize) -> Value) -> Value {
    Value::Object((0..count).map(|number| (format!("p{number}"), each(number))).collect())
}

#[test]
fn parameters_carry_only_the_definitions_that_they_reach() {
    let list = |bytes| json!({"type": "array", "items": {"$ref": "#/definitions/digit"}, "title": "x".repeat(bytes)});
    let apart = (numbered(20, |n| json!({"$ref": format!("#/$defs/p{n}")})), numbered(20, |_| list(750)));
    let alike =
        (numbered(20, |n| json!({"$ref": "#/$defs/p0", "title": n.to_string()})), numbered(1, |_| list(15_000)));
    for (properties, lists) in [apart, alike] {
        let digit = json!({"anyOf": [{"enum": [1, 2]}, {"$ref": "#/$defs/p0"}], "examples": [{"$ref": "data"}]});
        let parameters = json!({"properties": properties, "$defs": lists, "definitions": {"digit": digit}});
        for (model, grammar) in tagged_grammars(&parameters) {
            let grammar = grammar.unwrap();
            let takes = |digit: u8| {
                let text = model.parsers.syntax.write(&[("get", &json!({"p3": [[1]], "p19": [digit]}))], 0);
                allows(model, &grammar, &text)
            };
            assert!(takes(2) && !takes(3));
        }
    }
}

#[test]
fn unions_and_references_at_the_top_are_enforced_one_argument_at_a_time() {
    let sized = json!({"properties": {"kind": {"const": "a"}, "n": {"type": "integer"}}, "required": ["kind", "n"]});
    let plain = json!({"properties": {"kind": {"const": "b"}}, "required": ["kind"]});
    let schemas = [
        json!({"oneOf": [sized, plain]}),
        json!({"$ref": "#/$defs/x", "$defs": {"x": {"anyOf": [{"$ref": "#/$defs/y"}, plain]}, "y": sized}}),
        json!({"properties": {"kind": {"type": "string"}}, "allOf": [{"anyOf": [sized, plain]}]}),
    ];
    for parameters in schemas {
        for (model, grammar) in tagged_grammars(&parameters) {
            let grammar = grammar.unwrap();
            let takes = |arguments| allows(model, &grammar, &model.parsers.syntax.write(&[("get", &arguments)], 0));
            assert!(takes(json!({"kind": "a", "n": 1})) && takes(json!({"kind": "b"})), "{parameters}");
            assert!(!takes(json!({"kind": "a"})) && !takes(json!({"kind": "b", "n": 1})), "{parameters}");
        }
    }
}

#[test]
fn strict_parameters_that_cannot_be_enforced_are_refused_while_the_grammar_is_written() {
    let copies = numbered(1000, |n| json!({"$ref": "#/$defs/a", "minLength": n}));
    let cases = [
        (json!({"properties": copies, "$defs": {"a": {"const": "x".repeat(200_000)}}}), "at least 400"),
        (json!({"enum": [{"a": 1}]}), "`get` has `enum` or `const` at the top"),
        (json!({"additionalProperties": {"type": "integer"}}), "`get` has rules for parameters that it does not list"),
        (json!({"properties": {"a": {"type": "array", "contains": {}}}}), "`get`, `contains` at #/properties/a"),
    ];
    for (parameters, cause) in cases {
        for (_, grammar) in tagged_grammars(&parameters) {
            let error = grammar.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_loose_tool_beside_a_strict_one_takes_any_arguments() {
    for (model, _) in MODELS.iter() {
        let syntax = model.parsers.syntax;
        let mut expected = expected(syntax, Reasoning::Never);
        expected.tools[1].function = json!({"parameters": {"properties": {"a": {"type": "array", "contains": {}}}}});
        let grammar = grammar(&model.parsers, &expected, None, Calls::Allowed).unwrap();
        let takes = |name| allows(model, &grammar, &syntax.write(&[(name, &json!({"a": "x", "b": [1]}))], 0));
        assert!(takes("get_time") && !takes("get"), "{syntax:?}");
    }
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

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn whatever_a_forced_grammar_allows_is_a_valid_call(model: Index, mut seed: u64) {
        let (model, _) = model.get(&MODELS);
        let expected = Expected { parallel_calls: false, constrained: true, ..expected(model.parsers.syntax, OPEN) };
        let grammar = grammar(&model.parsers, &expected, None, Calls::Required).unwrap();
        let mut matcher = model.grammars.start(&grammar, &[EOS], &[]).unwrap();
        let Expected { syntax, .. } = expected;
        let value_end = if let Arguments::Tagged(tags) = &syntax.arguments { tags.end } else { "\"" };
        let mut tokens = Vec::new();
        while !matcher.is_finished() {
            let words = matcher.allowed().unwrap();
            let allowed: Vec<_> = (0..300).filter(|token| words[*token as usize / 32] >> (token % 32) & 1 == 1).collect();
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let mut next = vec![allowed[(seed >> 33) as usize % allowed.len()]];
            // Chance alone would never spell the tag that ends free text.
            if allowed.len() > 150 && seed >> 62 == 0 {
                let text = model.decode(&tokens).unwrap();
                next = model.encode(if text.contains(THINK.close) { value_end } else { THINK.close }, false).unwrap();
            }
            tokens.extend(next.into_iter().take_while(|&token| matcher.accept(token).is_ok()));
        }
        let answer = answer(model, expected, &[], &tokens);
        let [call] = &answer[2].as_array().unwrap()[..] else { panic!("{answer}") };
        prop_assert_eq!(&answer[1], "");
        prop_assert!(*call == json!(["get_time", {}]) || (call[0] == "get" && call[1]["days"].is_array()), "{answer}");
        prop_assert!(call[1].get("zip").is_none_or(|zip| zip.is_null() || zip.as_str().unwrap().chars().count() <= 5));
    }
}
