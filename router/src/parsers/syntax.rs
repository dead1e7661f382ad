//! How each family of models writes a tool call. The parser, the grammar and the prompt all follow this one table.

/// Calls are written `section.0 call.0 name.0 NAME name.1 ARGUMENTS tail call.1 ... section.1`.
#[derive(Debug, PartialEq)]
pub(crate) struct Syntax {
    /// Syntaxes of one family go by one parser's name, and the checkpoint tells them apart.
    pub(super) family: &'static str,
    /// Between a message's text and its calls.
    pub(super) lead: &'static str,
    /// Around all the calls of a message. Empty if there is no such thing.
    pub(super) section: (&'static str, &'static str),
    /// Between the section's tags and its calls.
    pub(super) gap: &'static str,
    /// Between calls.
    pub(super) separator: &'static str,
    pub(super) call: (&'static str, &'static str),
    /// Where calls have no tags of their own: any of these is followed by JSON objects, in a list or not.
    pub(super) markers: &'static [&'static str],
    pub(super) name: (&'static str, &'static str),
    pub(crate) ids: Ids,
    pub(super) arguments: Arguments,
    pub(super) tail: &'static str,
}

/// The call ids that a model was trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ids {
    Any,
    /// `functions.NAME:NUMBER`, counted through the conversation. The model writes the id in place of the name.
    Numbered,
    /// Nine letters or digits.
    Nine,
}

#[derive(Debug, PartialEq)]
pub(super) enum Arguments {
    Json,
    /// The whole call is a JSON object, so its spacing and order may vary.
    JsonMember,
    /// The same, from a model that writes the name after the arguments.
    JsonMemberFirst,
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

/// Some Mistral models write an id after this, between the name and the arguments.
pub(super) const MISTRAL_CALL_ID: &str = "[CALL_ID]";

/// What the others start from.
const BARE: Syntax = Syntax {
    family: "",
    lead: "",
    section: ("", ""),
    gap: "",
    separator: "",
    call: ("", ""),
    markers: &[],
    name: ("", ""),
    ids: Ids::Any,
    arguments: Arguments::Json,
    tail: "",
};

pub(super) const HERMES: Syntax = Syntax {
    family: "hermes",
    separator: "\n",
    call: ("<tool_call>", "</tool_call>"),
    name: ("\n{\"name\": \"", "\", \"arguments\": "),
    arguments: Arguments::JsonMember,
    tail: "}\n",
    ..BARE
};

pub(super) const QWEN_XML: Syntax = Syntax {
    family: "qwen3_xml",
    name: ("\n<function=", ">"),
    arguments: Arguments::Tagged(Tags { key: ("\n<parameter=", ""), text: ">\n", json: ">\n", end: "\n</parameter>" }),
    tail: "\n</function>\n",
    ..HERMES
};

pub(super) const LLAMA3: Syntax = Syntax {
    family: "llama3_json",
    separator: "; ",
    markers: &["<|python_tag|>"],
    name: ("{\"name\": \"", "\", \"parameters\": "),
    arguments: Arguments::JsonMember,
    tail: "}",
    ..BARE
};

pub(super) const MISTRAL: Syntax = Syntax {
    family: "mistral",
    section: ("[TOOL_CALLS][", "]"),
    separator: ", ",
    markers: &["[TOOL_CALLS]"],
    name: ("{\"name\": \"", "\", \"arguments\": "),
    ids: Ids::Nine,
    ..LLAMA3
};

/// From version 11 of Mistral's tokenizer on.
pub(super) const MISTRAL_V11: Syntax =
    Syntax { family: "mistral", call: ("[TOOL_CALLS]", ""), name: ("", "[ARGS]"), ids: Ids::Nine, ..BARE };

pub(super) const GRANITE: Syntax = Syntax {
    family: "granite",
    section: ("<|tool_call|>[", "]"),
    markers: &["<|tool_call|>", "<tool_call>"],
    ids: Ids::Any,
    ..MISTRAL
};

/// Its template asks for the token `<|tool_call|>`, but the model spells out another tag.
pub(super) const GRANITE_31: Syntax = Syntax {
    section: ("<tool_call>[", "]"),
    name: (", \"name\": \"", "\""),
    arguments: Arguments::JsonMemberFirst,
    ..GRANITE
};

/// A call is a whole message, and `harmony.rs` brings any header to this form. Its closing tag is an end token.
pub(super) const HARMONY: Syntax = Syntax {
    family: "harmony",
    separator: "<|start|>assistant",
    call: ("<|channel|>commentary to=functions.", "<|call|>"),
    name: ("", " <|constrain|>json<|message|>"),
    ..BARE
};

pub(super) const DEEPSEEK_V31: Syntax = Syntax {
    family: "deepseek_v31",
    section: ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    call: ("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    name: ("", "<｜tool▁sep｜>"),
    ..BARE
};

pub(super) const DEEPSEEK_V3: Syntax = Syntax {
    family: "deepseek_v3",
    separator: "\n",
    name: ("function<｜tool▁sep｜>", "\n```json\n"),
    tail: "\n```",
    ..DEEPSEEK_V31
};

pub(super) const DEEPSEEK_V32: Syntax = Syntax {
    family: "deepseek_v32",
    lead: "\n\n",
    section: ("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    gap: "\n",
    separator: "\n",
    call: ("<｜DSML｜invoke name=\"", "</｜DSML｜invoke>"),
    name: ("", "\">"),
    arguments: Arguments::Tagged(Tags {
        key: ("\n<｜DSML｜parameter name=\"", "\" "),
        text: "string=\"true\">",
        json: "string=\"false\">",
        end: "</｜DSML｜parameter>",
    }),
    tail: "\n",
    ..BARE
};

pub(super) const DEEPSEEK_V4: Syntax =
    Syntax { family: "deepseek_v4", section: ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"), ..DEEPSEEK_V32 };

pub(super) const KIMI_K2: Syntax = Syntax {
    family: "kimi_k2",
    section: ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call: ("<|tool_call_begin|>", "<|tool_call_end|>"),
    name: ("functions.", "<|tool_call_argument_begin|>"),
    ids: Ids::Numbered,
    ..BARE
};

pub(super) const GLM47: Syntax = Syntax {
    family: "glm",
    call: HERMES.call,
    arguments: Arguments::Tagged(Tags {
        key: ("<arg_key>", "</arg_key>"),
        text: "<arg_value>",
        json: "<arg_value>",
        end: "</arg_value>",
    }),
    ..BARE
};

pub(super) const GLM45: Syntax = Syntax {
    separator: "\n",
    arguments: Arguments::Tagged(Tags {
        key: ("\n<arg_key>", "</arg_key>\n"),
        text: "<arg_value>",
        json: "<arg_value>",
        end: "</arg_value>",
    }),
    tail: "\n",
    ..GLM47
};

impl Syntax {
    /// Every fixed piece of it.
    pub(super) fn pieces(&self) -> Vec<&'static str> {
        let mut pieces = vec![self.section.0, self.section.1, self.call.0, self.call.1, self.name.0, self.name.1];
        pieces.extend(self.markers);
        if let Arguments::Tagged(tags) = &self.arguments {
            pieces.extend([tags.key.0, tags.key.1, tags.text, tags.json, tags.end]);
        }
        if self.ids == Ids::Nine {
            pieces.push(MISTRAL_CALL_ID);
        }
        pieces
    }

    /// What comes before the first call's name, and after the last call.
    pub(super) fn frame(&self) -> (String, String) {
        ([self.section.0, self.gap, self.call.0].concat(), [self.gap, self.section.1].concat())
    }

    /// Whether an answer may begin with a call that nothing announces.
    pub(super) fn calls_unannounced(&self) -> bool {
        self.section.0.is_empty() && self.call.0.is_empty()
    }

    pub(super) fn calls_are_objects(&self) -> bool {
        matches!(self.arguments, Arguments::JsonMember | Arguments::JsonMemberFirst)
    }

    pub(crate) fn is_harmony(&self) -> bool {
        self.family == HARMONY.family
    }
}
