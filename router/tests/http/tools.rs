//! Tools, reasoning and structured output, from the request to the worker and back.

use baton_pages::Token;
use baton_protocol::Grammar;
use serde_json::{Value, json};

use crate::harness::*;

const CALLS: &str = r#"<tool_call>{"name":"add","arguments":{"a":1}}</tool_call><tool_call>{"name":"add"}</tool_call>"#;

fn question() -> Value {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    let tools = json!([{"type": "function", "function": {"name": "add", "parameters": parameters}}]);
    json!({"messages": [{"role": "user", "content": "Q"}], "tools": tools})
}

fn prompt(mesh: &Mesh, request: Value) -> String {
    let tokens: Vec<Token> = serde_json::from_value(mesh.ok("/tokenize", request)["tokens"].take()).unwrap();
    mesh.ok("/detokenize", json!({"tokens": tokens}))["prompt"].as_str().unwrap().into()
}

fn follow_up() -> Value {
    let call =
        |a| json!({"id": "x", "type": "function", "function": {"name": "add", "arguments": format!("{{\"a\":{a}}}")}});
    let messages = json!([
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": null, "reasoning": "R", "tool_calls": [call("1"), call("\"é\"")]},
        {"role": "tool", "tool_call_id": "x", "content": "T"},
        {"role": "tool", "tool_call_id": "x", "content": [{"type": "text", "text": "U"}]},
    ]);
    with(question(), json!({"messages": messages}))
}

#[test]
fn reasoning_and_calls_are_the_same_whole_and_streamed() {
    let (mesh, _) = Mesh::speaking("{{ '</think>' }}<think>", &format!("Hm</think>{CALLS}"));
    let choice = mesh.ok(CHAT, question())["choices"][0].take();
    let call = |index: usize, arguments| {
        let id = &choice["message"]["tool_calls"][index]["id"];
        json!({"id": id, "type": "function", "function": {"name": "add", "arguments": arguments}})
    };
    let message = json!({
        "role": "assistant", "content": null, "refusal": null, "reasoning_content": "Hm", "reasoning": "Hm",
        "tool_calls": [call(0, r#"{"a":1}"#), call(1, "{}")],
    });
    assert_eq!((&choice["message"], &choice["finish_reason"]), (&message, &json!("tool_calls")));
    assert_ne!(message["tool_calls"][0]["id"], message["tool_calls"][1]["id"]);

    let chunks: Vec<_> =
        mesh.stream(CHAT, question()).filter_map(|event| event.pointer("/choices/0").cloned()).collect();
    let joined = |pointer| chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect::<String>();
    assert_eq!(
        [joined("/delta/reasoning_content"), joined("/delta/content"), joined("/finish_reason")],
        ["Hm", "", "tool_calls"]
    );
    assert_eq!(joined("/delta/tool_calls/0/function/arguments"), r#"{"a":1}{}"#);
    let parts: Vec<_> = chunks.iter().filter_map(|chunk| chunk.pointer("/delta/tool_calls/0")).collect();
    assert_eq!(parts[0]["function"]["name"], "add");
    assert_eq!(*parts[1], json!({"function": {"arguments": "{"}, "index": 0}));
    assert_eq!(parts.last().unwrap()["index"], 1);
}

#[test]
fn calls_are_read_only_as_far_as_they_are_wanted() {
    let (mesh, _) = Mesh::speaking("{{ messages | length }}", CALLS);
    let choice = |fields| mesh.ok(CHAT, with(question(), fields))["choices"][0].take();
    let one = choice(json!({"parallel_tool_calls": false}));
    assert_eq!(
        (one["message"]["tool_calls"].as_array().unwrap().len(), &one["finish_reason"]),
        (1, &json!("tool_calls"))
    );
    assert_eq!(choice(json!({"tool_choice": "none"}))["message"]["content"], CALLS);
    assert_eq!(choice(json!({"max_tokens": 40}))["finish_reason"], "length");
}

#[test]
fn a_template_gets_tools_and_calls_in_the_form_that_it_takes() {
    let each = "{% for call in messages[2].tool_calls %}";
    let cases =
        [("{{ call.function.arguments.a }}", "1é"), ("{{ ' ' + call.function.arguments }}", r#" {"a":1} {"a":"é"}"#)];
    for (body, calls) in cases {
        let template = format!(
            "{{{{ tools[0].function.name }}}}{{{{ messages[2].reasoning_content }}}}{each}{body}{{% endfor %}}"
        );
        let (mesh, _) = Mesh::speaking(&template, "");
        assert_eq!(prompt(&mesh, follow_up()), format!("addR{calls}"));
        assert_eq!(mesh.post(CHAT, follow_up()).1["error"]["param"], "tool_choice");
        mesh.ok(CHAT, with(follow_up(), json!({"tool_choice": "required"})));
    }
}

#[test]
fn a_template_that_knows_no_tools_gets_them_as_text() {
    let text = prompt(&Mesh::new(), follow_up());
    assert!(text.starts_with("<|bos|><|system|>S\n\n## Tools") && text.contains(r#"{"name": "add", "parameters": {"#));
    let ending = "<|assistant|><tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>\n\
                  <tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": \"é\"}}\n</tool_call><|end|>\
                  <|user|><tool_response>\nT\n</tool_response><|end|>\
                  <|user|><tool_response>\nU\n</tool_response><|end|><|assistant|>";
    assert!(text.ends_with(ending), "{text}");
}

#[test]
fn deepseek_v32_has_calls_and_results_without_a_template() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "tokenizer.json"] {
        std::fs::copy(llama().join("../deepseek_v32").join(file), folder.path().join(file)).unwrap();
    }
    let text = prompt(&Mesh::with(folder.path(), |_| {}), with(follow_up(), json!({"reasoning_effort": "high"})));
    assert!(
        text.starts_with("<｜begin▁of▁sentence｜>S\n\n## Tools\n\n")
            && text.contains("<functions>\n{\"name\": \"add\"")
    );
    let ending = "<｜User｜>Q<｜Assistant｜><think>R</think>\n\n<｜DSML｜function_calls>\n\
        <｜DSML｜invoke name=\"add\">\n<｜DSML｜parameter name=\"a\" string=\"false\">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
        <｜DSML｜invoke name=\"add\">\n<｜DSML｜parameter name=\"a\" string=\"true\">é</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
        </｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n\
        <function_results>\n<result>T</result>\n<result>U</result>\n</function_results>\n\n<think>";
    assert!(text.ends_with(ending), "{text}");
}

fn continuing(last: &str) -> Value {
    let messages = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": last}]);
    json!({"messages": messages, "continue_final_message": true})
}

#[test]
fn the_last_message_can_be_continued_even_if_it_is_part_of_the_closing_tag() {
    let mesh = Mesh::new();
    for last in ["A ", "|", "end", ">", ""] {
        assert_eq!(prompt(&mesh, continuing(last)), format!("<|bos|><|user|>Q<|end|><|assistant|>{last}"));
    }
    let (trimming, _) = Mesh::speaking("A:\n{{ messages[-1].content | trim }}<|end|>", "");
    assert_eq!(["end \n", ""].map(|last| prompt(&trimming, continuing(last))), ["A:\nend", "A:\n"]);
    let (deaf, _) = Mesh::speaking("{{ messages[0].content }}", "");
    assert_eq!(deaf.post(CHAT, continuing("Q")).1["error"]["param"], "continue_final_message");
}

#[test]
fn a_continued_message_goes_on_with_the_reasoning_that_it_left_open() {
    let (open, closed) = (json!(["b", "c"]), json!([null, "b</think>c"]));
    let cases = [
        ("", "<think>a", &open),
        ("<think>", "a ", &open),
        ("", "<think>a</think>d", &closed),
        ("", "a <think> tag", &closed),
    ];
    for (opening, last, wanted) in cases {
        let (mesh, _) = Mesh::speaking(&[opening, "{{ messages[-1].content }}{# </think> #}"].concat(), "b</think>c");
        let message = mesh.ok(CHAT, continuing(last))["choices"][0]["message"].take();
        assert_eq!(json!([message["reasoning"], message["content"]]), *wanted, "{last}");
    }
}

#[test]
fn an_answer_that_stops_inside_a_calls_arguments_does_not_end_with_tool_calls() {
    let (mesh, _) = Mesh::speaking("{{ messages | length }}", CALLS);
    let cases = [
        (json!({"stop": "1"}), r#"{"a":"#, "stop"),
        (json!({"stop_token_ids": ids("1")}), r#"{"a":"#, "stop"),
        (json!({"stop": "</tool_call>"}), r#"{"a":1}"#, "tool_calls"),
    ];
    for (fields, arguments, reason) in cases {
        let choice = mesh.ok(CHAT, with(question(), fields))["choices"][0].take();
        assert_eq!(
            [&choice["message"]["tool_calls"][0]["function"]["arguments"], &choice["finish_reason"]],
            [arguments, reason]
        );
    }
}

#[test]
fn every_spelling_of_a_form_gives_the_worker_the_same_grammar() {
    let (mesh, worker) = Mesh::saying(vec![EOS]);
    let grammar = |fields: &Value| {
        mesh.ok(COMPLETIONS, with(json!({"prompt": "x"}), fields.clone()));
        mesh.ok(CHAT, with(json!({"messages": [{"role": "user", "content": "x"}]}), fields.clone()));
        mesh.ok("/generate", json!({"text": "x", "sampling_params": fields}));
        worker.attempts().into_iter().rev().take(3).map(|attempt| attempt.params.grammar.unwrap()).collect::<Vec<_>>()
    };
    let schema = json!({"type": "object"});
    let objects = [
        json!({"response_format": {"type": "json_object"}}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}),
        json!({"structured_outputs": {"json": schema}, "response_format": {"type": "text"}}),
        json!({"structured_outputs": {"json_object": true}}),
        json!({"guided_json": schema}),
        json!({"json_schema": schema.to_string()}),
    ];
    let all: Vec<_> = objects.iter().flat_map(grammar).collect();
    assert!(matches!(&all[0], Grammar::JsonSchema(json) if json.starts_with(r#"{"type":"object""#)));
    assert!(all.iter().all(|grammar| *grammar == all[0]));

    let pattern = r"(?:a\x{2e}|b)";
    let patterns = [
        json!({"regex": pattern}),
        json!({"guided_regex": pattern}),
        json!({"structured_outputs": {"regex": pattern}}),
        json!({"guided_choice": ["a.", "b"]}),
        json!({"structured_outputs": {"choice": ["a.", "b"]}}),
    ];
    assert!(patterns.iter().flat_map(grammar).all(|grammar| grammar == Grammar::Regex(pattern.into())));
}

#[test]
fn a_bad_form_or_tool_is_named_and_never_reaches_a_worker() {
    let (mesh, worker) = Mesh::speaking("{{ messages | length }}", "");
    let format = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let function = |function| json!([{"type": "function", "function": function}]);
    let cases = [
        (format(json!({"type": "strin"})), "response_format"),
        (format(json!({"type": "integer", "minimum": 2, "maximum": 1})), "response_format"),
        (format(json!({"const": "x".repeat(300_000)})), "response_format"),
        (format(json!([])), "response_format.json_schema.schema"),
        (json!({"response_format": {"type": "structural_tag"}}), "response_format"),
        (json!({"json_schema": "[".repeat(100_000)}), "json_schema"),
        (json!({"regex": "(a"}), "regex"),
        (json!({"regex": "a?".repeat(5000)}), "regex"),
        (json!({"regex": "a", "guided_choice": ["b"]}), "regex"),
        (json!({"structured_outputs": {"grammar": "root ::= \"a\""}}), "structured_outputs.grammar"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0]"),
        (json!({"tools": function(json!({"name": "a b"}))}), "tools[0].function.name"),
        (json!({"tools": function(json!({"name": "a", "strict": true, "parameters": {"not": {}}}))}), "tools"),
        (json!({"tools": [], "tool_choice": "required"}), "tool_choice"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "other"}}}), "tool_choice"),
        (json!({"messages": [{"role": "assistant", "tool_calls": [{}]}]}), "messages[0].tool_calls[0].function"),
    ];
    for (fields, param) in cases {
        let (status, answer) = mesh.post(CHAT, with(question(), fields));
        assert_eq!((status, answer["error"]["param"].as_str()), (400, Some(param)), "{answer}");
    }
    assert_eq!(worker.attempts(), []);
}
