//! How each family of models writes a tool call. The parser, the grammar and the prompt all follow this one table.

use serde_json::{Map, Value, json};

use super::Tool;
use crate::text::spaced_json;

/// Calls are written `section.0 call.0 name.0 NAME name.1 ARGUMENTS tail call.1 ... section.1`.
#[derive(Debug, PartialEq)]
pub(crate) struct Syntax {
    /// Between a message's text and its calls.
    pub(super) lead: &'static str,
    /// Around all the calls of a message. Empty if there is no such thing.
    pub(super) section: (&'static str, &'static str),
    /// Between calls, and between them and the section's tags.
    pub(super) gap: &'static str,
    pub(super) call: (&'static str, &'static str),
    pub(super) name: (&'static str, &'static str),
    /// The name is followed by `:` and the call's number in the conversation, and together they are its id.
    pub(super) numbered: bool,
    pub(super) arguments: Arguments,
    pub(super) tail: &'static str,
}

#[derive(Debug, PartialEq)]
pub(super) enum Arguments {
    Json,
    /// The whole call is a JSON object, so its spacing and order may vary.
    JsonMember,
    Tagged(Tags),
}

/// An argument is written `key.0 KEY key.1`, then `text` and a bare string or `json` and any value, then `end`.
#[derive(Debug, PartialEq)]
pub(super) struct Tags {
    pub(super) key: (&'static str, &'static str),
    pub(super) text: &'static str,
    pub(super) json: &'static str,
    pub(super) end: &'static str,
}

pub(super) const HERMES: Syntax = Syntax {
    lead: "",
    section: ("", ""),
    gap: "\n",
    call: ("<tool_call>", "</tool_call>"),
    name: ("\n{\"name\": \"", "\", \"arguments\": "),
    numbered: false,
    arguments: Arguments::JsonMember,
    tail: "}\n",
};

pub(super) const DEEPSEEK_V31: Syntax = Syntax {
    lead: "",
    section: ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    gap: "",
    call: ("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    name: ("", "<｜tool▁sep｜>"),
    numbered: false,
    arguments: Arguments::Json,
    tail: "",
};

pub(super) const DEEPSEEK_V3: Syntax =
    Syntax { name: ("function<｜tool▁sep｜>", "\n```json\n"), tail: "\n```", ..DEEPSEEK_V31 };

pub(super) const DEEPSEEK_V32: Syntax = Syntax {
    lead: "\n\n",
    section: ("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    gap: "\n",
    call: ("<｜DSML｜invoke name=\"", "</｜DSML｜invoke>"),
    name: ("", "\">"),
    numbered: false,
    arguments: Arguments::Tagged(Tags {
        key: ("\n<｜DSML｜parameter name=\"", "\" "),
        text: "string=\"true\">",
        json: "string=\"false\">",
        end: "</｜DSML｜parameter>",
    }),
    tail: "\n",
};

pub(super) const KIMI_K2: Syntax = Syntax {
    section: ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call: ("<|tool_call_begin|>", "<|tool_call_end|>"),
    name: ("functions.", "<|tool_call_argument_begin|>"),
    numbered: true,
    ..DEEPSEEK_V31
};

pub(super) const GLM47: Syntax = Syntax {
    gap: "",
    name: ("", ""),
    arguments: Arguments::Tagged(Tags {
        key: ("<arg_key>", "</arg_key>"),
        text: "<arg_value>",
        json: "<arg_value>",
        end: "</arg_value>",
    }),
    tail: "",
    ..HERMES
};

impl Syntax {
    /// Every fixed piece of it.
    pub(super) fn pieces(&self) -> Vec<&'static str> {
        let mut pieces = vec![self.section.0, self.section.1, self.call.0, self.call.1, self.name.0, self.name.1];
        if let Arguments::Tagged(tags) = &self.arguments {
            pieces.extend([tags.key.0, tags.key.1, tags.text, tags.json, tags.end]);
        }
        pieces
    }

    /// What comes before the first call's name, and after the last call.
    pub(super) fn frame(&self) -> (String, String) {
        match self.section {
            ("", _) => (self.call.0.into(), String::new()),
            (open, close) => ([open, self.gap, self.call.0].concat(), [self.gap, close].concat()),
        }
    }

    /// Writes a message's calls, each a name and its arguments. The first has this `number` in the conversation.
    pub(crate) fn write(&self, calls: &[(&str, &Value)], number: usize) -> String {
        let call = |(&(name, arguments), number): (&(&str, &Value), usize)| {
            let number = if self.numbered { format!(":{number}") } else { String::new() };
            let arguments = match &self.arguments {
                Arguments::Tagged(tags) => tags.write(arguments.as_object().unwrap_or(&Map::new())),
                _ => arguments.as_str().map_or_else(|| spaced_json(arguments), str::to_owned),
            };
            [self.name.0, name, &number, self.name.1, &arguments, self.tail, self.call.1].concat()
        };
        let calls: Vec<_> = calls.iter().zip(number..).map(call).collect();
        let (open, close) = self.frame();
        [self.lead, &open, &calls.join(&[self.gap, self.call.0].concat()), &close].concat()
    }

    /// Tells a model of its tools, for a chat template that does not.
    pub(crate) fn instructions(&self, tools: &[Tool]) -> String {
        let declarations: Vec<_> = tools.iter().map(|tool| spaced_json(&tool.function)).collect();
        let example =
            self.write(&[("FUNCTION_NAME", &json!({"TEXT_PARAMETER": "some text", "LIST_PARAMETER": [1, 2]}))], 0);
        format!(
            "## Tools\n\nThese functions can help you answer. Each comes with the JSON schema of its parameters.\n\
             <functions>\n{}\n</functions>\n\nTo use one or more, end your reply with calls in exactly this form. \
             Their results will follow.\n{}\n",
            declarations.join("\n"),
            example.trim_start(),
        )
    }
}

impl Tags {
    fn write(&self, arguments: &Map<String, Value>) -> String {
        let argument = |(key, value): (&String, &Value)| match value {
            Value::String(text) => [self.key.0, key, self.key.1, self.text, text, self.end].concat(),
            value => [self.key.0, key, self.key.1, self.json, &spaced_json(value), self.end].concat(),
        };
        arguments.iter().map(argument).collect()
    }
}
