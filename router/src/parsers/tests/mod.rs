mod enforcing;
mod families;
mod reading;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use baton_checkpoint::Spec;
use baton_models::Pretrained;
use baton_protocol::{Finish, Output};
use serde_json::{Value, json};

use self::families::{FAMILIES, SYNTAXES};
use super::syntax::*;
use super::*;
use crate::Config;
use crate::choice::{Choice, TextOptions};
use crate::sequence::Update;
use crate::text::Model;

const EOS: Token = 1;

const OPEN: Reasoning = Reasoning::Open(&THINK);
const POSSIBLE: Reasoning = Reasoning::Possible(&THINK);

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
