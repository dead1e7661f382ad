//! The same two calls, as each family writes them.

use crate::parsers::syntax::*;

/// The syntax of each of the [`FAMILIES`].
pub(super) const SYNTAXES: [&Syntax; 14] = [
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
pub(super) const FAMILIES: [(&str, &[&str], &str); 14] = [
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
