//! The OpenAPI document says what the router does.

use serde_json::{Map, Value, json};

use crate::harness::*;

struct Document(Value);

impl Document {
    fn served() -> (Self, Mesh) {
        let (mesh, _) = Mesh::saying([ids("AB"), vec![EOS]].concat());
        (Self(mesh.get("/openapi.json").1), mesh)
    }

    fn operations(&self, method: &'static str) -> impl Iterator<Item = (&String, &Value)> {
        self.0["paths"].as_object().unwrap().iter().filter_map(move |(path, item)| Some((path, item.get(method)?)))
    }

    /// A schema with its reference followed and the properties of its `allOf` gathered.
    fn flat(&self, schema: &Value) -> Value {
        let target = schema["$ref"].as_str().map(|target| self.0.pointer(&target[1..]).unwrap());
        let mut flat = target.unwrap_or(schema).clone();
        for part in flat["allOf"].take().as_array().into_iter().flatten() {
            let part = self.flat(part);
            flat["properties"].as_object_mut().unwrap().extend(part["properties"].as_object().unwrap().clone());
        }
        flat
    }

    /// Stricter than JSON Schema: an object with `properties` may have no others.
    fn check(&self, schema: &Value, value: &Value, path: &str) {
        let schema = self.flat(schema);
        let kinds: &[&str] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(number) if number.is_f64() => &["number"],
            Value::Number(_) => &["number", "integer"],
            Value::String(_) => &["string"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        let typed = kinds.iter().any(|kind| schema["type"].to_string().contains(kind));
        assert!(schema["enum"].as_array().map_or(typed, |values| values.contains(value)), "{path} is {value}");
        for name in schema["required"].as_array().into_iter().flatten() {
            assert!(value.get(name.as_str().unwrap()).is_some(), "{path} lacks {name}");
        }
        if let (Some(properties), Value::Object(fields)) = (schema.get("properties"), value) {
            fields.iter().for_each(|(name, field)| self.check(&properties[name], field, &format!("{path}.{name}")));
        }
        if let (Some(each), Value::Array(items)) = (schema.get("items"), value) {
            items.iter().for_each(|item| self.check(each, item, &format!("{path}[]")));
        }
    }
}

#[test]
fn every_route_answers_in_its_stated_shape() {
    let (document, mesh) = Document::served();
    assert_eq!(document.0["info"]["version"], env!("CARGO_PKG_VERSION"));
    let stored = mesh.ok(RESPONSES, json!({"input": "Hi"}));
    for (path, operation) in document.operations("get") {
        let (status, answer) =
            mesh.get(&path.replace("{name}", "org/tiny").replace("{id}", stored["id"].as_str().unwrap()));
        assert_eq!(status, 200, "{path}");
        document.check(&operation["responses"]["200"]["content"]["application/json"]["schema"], &answer, path);
    }
    for (path, operation) in document.operations("post") {
        let (request, answers) =
            (&operation["requestBody"]["content"]["application/json"], &operation["responses"]["200"]["content"]);
        document.check(&request["schema"], &request["example"], path);
        document.check(&answers["application/json"]["schema"], &mesh.ok(path, request["example"].clone()), path);
        if let Some(events) = answers.get("text/event-stream") {
            let each = mesh.stream(path, request["example"].clone()).filter(|event| event != "[DONE]");
            each.for_each(|event| document.check(&events["schema"], &event, path));
        }
        let error = document.flat(&operation["responses"]["default"]);
        document.check(&error["content"]["application/json"]["schema"], &mesh.post(path, json!({})).1, path);
    }
}

#[test]
fn every_field_is_read_and_every_range_is_the_routers() {
    let (document, mesh) = Document::served();
    let mut bounds = 0;
    for (path, operation) in document.operations("post") {
        let request = &operation["requestBody"]["content"]["application/json"];
        let mut fields: Map<_, _> = document.flat(&request["schema"])["properties"].as_object().unwrap().clone();
        if let Some(sampling) = fields.get("sampling_params").map(|schema| document.flat(schema)) {
            let nested = sampling["properties"].as_object().unwrap().iter();
            fields.extend(nested.map(|(name, schema)| (format!("sampling_params.{name}"), schema.clone())));
        }
        for (name, schema) in &fields {
            let refusal = |value: Value| {
                let mut body = request["example"].clone();
                // These stand in for other fields, or widen their range.
                let rivals = [("input_ids", "text"), ("input_embeds", "text"), ("messages", "prompt")]
                    .map(|(field, rival)| (field == name).then_some(rival));
                for rival in rivals.into_iter().flatten().chain(["echo", "prompt_logprobs", "max_tokens"]) {
                    body.as_object_mut().unwrap().remove(rival);
                }
                if path == MESSAGES {
                    body["max_tokens"] = 8.into();
                }
                *name.split('.').fold(&mut body, |object, key| &mut object[key]) = value;
                let response = mesh.send(path, &body.to_string());
                (response.status() != 200).then(|| read(response).1["error"].take())
            };
            let is_out_of_range = |value: Value| {
                let message = refusal(value).map(|error| error["message"].to_string()).unwrap_or_default();
                message.contains(&format!("`{name}` must be a")) && !message.contains("must be at most")
            };
            let wrong = match schema["type"].to_string() {
                _ if name == "metadata" => json!({"user_id": true}),
                kinds if kinds.contains("boolean") => json!(7),
                kinds if kinds.contains("integer") => json!("a"),
                _ => json!(true),
            };
            // An error begins with the name of its field, which is all that Anthropic's shape has of it.
            let error = refusal(wrong).unwrap_or_default();
            let named = error["message"].as_str().and_then(|message| message.split('`').nth(1));
            assert!(
                named.is_some_and(|named| name.ends_with(named) || named == format!("{name}.user_id")),
                "{path} {name}: {error}"
            );
            assert!(error.get("param").is_none_or(|param| param.as_str() == named), "{path} {name}: {error}");

            let step = if schema["type"] == "integer" { 1.0 } else { 0.001 };
            for (keyword, inside, outside) in
                [("minimum", 0.0, -step), ("maximum", 0.0, step), ("exclusiveMinimum", step, 0.0)]
            {
                let Some(bound) = schema[keyword].as_f64() else { continue };
                assert!(!is_out_of_range(json!(bound + inside)), "{path} {name} {keyword}");
                assert!(is_out_of_range(json!(bound + outside)), "{path} {name} {keyword}");
                bounds += 1;
            }
        }
    }
    assert!(bounds > 60, "{bounds}");
}
