use super::*;
use crate::tests::{END, spell, start_schema};

/// Whether the grammar for `schema` lets a model write `value`.
fn writes(schema: &Value, strict: bool, value: &Value) -> bool {
    let mut matcher = start_schema(&prepare_schema(schema, strict).unwrap()).unwrap();
    spell(&value.to_string()).into_iter().chain([END]).all(|token| matcher.accept(token).is_ok())
}

fn tagged(tag: &str) -> Value {
    json!({"type": "object", "properties": {"kind": {"const": tag}, "next": {"$ref": "#"}}})
}

#[test]
fn a_strict_schema_allows_the_first_value_and_none_of_the_others() {
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer"}));
    let cases = json!([
        [{"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": true, "minItems": 2}, [3, 1], [1, 1], [1]],
        [{"type": "array", "items": {"enum": [1, 2, 3, 4, 5, 6, 7, 8]}, "uniqueItems": true}, [1, 5, 8], [5, 5]],
        [{"type": "object", "propertyNames": text, "additionalProperties": number}, {"a": 1}, {"a": "b"}],
        [
            {"propertyNames": {"$ref": "#/$defs/E"}, "additionalProperties": number, "$defs": {"E": {"enum": ["a"]}}},
            {"a": 1}, {"b": 1}, {"a": "b"},
        ],
        [{"patternProperties": {"^a": number}, "propertyNames": {"maxLength": 2}}, {"ab": 1}, {"abc": 1}, {"b": 1}],
        [{"properties": {"a": {}, "B": {}}, "propertyNames": {"pattern": "^[a-z]$"}}, {"a": 1, "b": 2}, {"B": 1}],
        [{"type": "string", "format": "date"}, "2024-02-29", "2023-02-29", "1900-02-29", "0000-01-01", "2023-04-31"],
        [{"type": "string", "format": "uuid4"}, "00000000-0000-4000-8000-000000000000", "00000000-0000-1000-8000-000000000000"],
        [{"type": "string", "format": "file-path", "title": "Path"}, "a/b", 1],
        [{"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, -1.5, "a"],
        [{"type": "integer", "minimum": 1.0, "exclusiveMinimum": true, "maximum": i64::MAX}, 1_u64 << 62, 1, 1_u64 << 63],
        [{"items": [text, {"$ref": "#/items/0"}], "additionalItems": false}, ["a", "b"], ["a", 1], ["a", "b", "c"]],
        [{"$ref": "#/definitions/a~1b%3C", "definitions": {"a/b<": number}}, 1, "a"],
        [{"$ref": "#x", "$defs": {"a": {"$anchor": "x", "const": 20.0}}}, 20, 21],
        [{"properties": {"a": {"type": "object", "$ref": "#"}}, "type": "object"}, {"a": {"a": {}}}, {"a": 1}],
        [{"properties": {"a": {"not": {}}, "b": {"anyOf": [{"not": {}}, text]}}}, {"b": "c"}, {"a": 1}, {"b": 1}],
        [{"not": {"type": ["null", "number"]}}, "a", null, 1],
        [{"type": "string", "not": {"enum": ["a.", "b"]}}, "ab", "a.", "b"],
        [{"properties": {"a": {}}, "unevaluatedProperties": false, "minProperties": 1}, {"a": 1}, {"b": 1}, {}],
        [
            {
                "oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}],
                "discriminator": {"propertyName": "kind"},
                "$defs": {"A": tagged("a"), "B": tagged("b")},
            },
            {"kind": "a", "next": {"kind": "b"}}, {}, {"kind": "c"},
        ],
    ]);
    for case in cases.as_array().unwrap() {
        let [schema, valid, invalid @ ..] = &case.as_array().unwrap()[..] else { unreachable!() };
        assert!(writes(schema, true, valid), "{schema} does not allow {valid}");
        for value in invalid {
            assert!(!writes(schema, true, value), "{schema} allows {value}");
        }
    }
}

#[test]
fn what_cannot_be_enforced_refuses_a_strict_schema_by_its_path_and_leaves_the_rest_of_another_in_force() {
    let cases = json!([
        ["uniqueItems", {"type": "array", "items": {"type": "string"}, "uniqueItems": true}, ["a"], [1]],
        ["contains", {"type": "array", "contains": {"const": 1}}, [1], 1],
        ["oneOf", {"oneOf": [{"type": "string"}, {"type": "string", "minLength": 3}]}, "a", 1],
        ["oneOf", {"oneOf": [tagged("a"), tagged("b")]}, {"kind": "a"}, {"kind": "c"}],
        ["pattern", {"type": "string", "pattern": r"^(a)\1$", "maxLength": 2}, "aa", "aaa"],
        ["then", {"type": "integer", "if": {"minimum": 1}, "then": {"maximum": 5}}, 3, "a"],
        ["not", {"type": "integer", "not": {"multipleOf": 2}}, 3, "a"],
        ["not", {"type": "string", "not": {"format": "date"}}, "a", 1],
        ["minimum", {"type": "integer", "minimum": 1e30}, 1, "a"],
        ["$ref", {"type": "integer", "$ref": "other.json"}, 1, "a"],
        ["patternProperties", {"type": "object", "patternProperties": {"a": {"type": "null"}, "b": {}}}, {"b": 1}, {"a": 1}],
        ["maxProperties", {"type": "object", "properties": {"a": {}}, "maxProperties": 2}, {"a": 1}, 1],
    ]);
    for case in cases.as_array().unwrap() {
        let schema = json!({"properties": {"v": {"$ref": "#/$defs/V"}}, "$defs": {"V": {"items": case[1]}}});
        let error = prepare_schema(&schema, true).unwrap_err().to_string();
        let expected = format!("`{}` at #/$defs/V/items cannot be enforced", case[0].as_str().unwrap());
        assert!(error.starts_with(&expected), "{error}");
        assert!(writes(&schema, false, &json!({"v": [case[2]]})), "{case}");
        assert!(!writes(&schema, false, &json!({"v": [case[3]]})), "{case}");
    }
}

#[test]
fn a_mistake_is_refused_strict_or_not() {
    for (schema, cause) in [
        (json!({"properties": {"a": {"type": "strin"}}}), "`type` at #/properties/a must be one of JSON's types"),
        (json!({"$ref": "#/$defs/gone"}), "which #/$defs/gone is not"),
        (json!({"items": 3}), "at #/items must be an object, true or false"),
        (json!({"minItems": -1}), "a whole number"),
        (json!({"const": "x".repeat(300_000)}), "256 KiB"),
    ] {
        let error = prepare_schema(&schema, false).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn prose_is_no_part_of_the_grammar() {
    let prepared = prepare_schema(&json!({"type": "string", "description": "d".repeat(300_000)}), true);
    assert_eq!(prepared.unwrap(), with_json_options(json!({"type": "string"})));
}
