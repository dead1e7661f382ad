//! What the grammars for tool calls allow.

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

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
