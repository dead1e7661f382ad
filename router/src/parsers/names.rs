//! Chooses a model's parsers: by vLLM's and SGLang's names for them, or by what its checkpoint holds.

use std::str::FromStr;

use super::harmony::ANALYSIS;
use super::reasoning::{MISTRAL_THINK, THINK, Thought};
use super::syntax::*;

/// How a model writes tool calls. It is parsed from vLLM's or SGLang's name.
#[derive(Clone, Copy, Debug)]
pub struct ToolCallParser(pub(super) &'static Syntax);

impl FromStr for ToolCallParser {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Ok(Self(match plain(name).as_str() {
            "deepseekv3" => &DEEPSEEK_V3,
            "deepseekv31" => &DEEPSEEK_V31,
            "deepseekv32" => &DEEPSEEK_V32,
            "deepseekv4" => &DEEPSEEK_V4,
            "kimik2" => &KIMI_K2,
            "glm45" | "glm" => &GLM45,
            "glm47" => &GLM47,
            "hermes" | "qwen25" | "qwen" | "granite4" => &HERMES,
            "qwen3xml" | "qwen3coder" => &QWEN_XML,
            "llama3json" | "llama4json" | "llama3" => &LLAMA3,
            "mistral" => &MISTRAL,
            "granite" => &GRANITE,
            "openai" | "gptoss" | "harmony" => &HARMONY,
            _ => {
                return Err("choose deepseek_v3, deepseek_v31, deepseek_v32, deepseek_v4, glm45, glm47, granite, \
                            hermes, kimi_k2, llama3_json, mistral, openai or qwen3_xml");
            }
        }))
    }
}

/// How a model marks its reasoning. It is parsed from vLLM's or SGLang's name, and `none` leaves it in the content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningParser(pub(super) Option<&'static Thought>);

impl FromStr for ReasoningParser {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Ok(Self(match plain(name).as_str() {
            // These differ only in who writes the opening tag, and the prompt tells that.
            "deepseekr1" | "deepseekv3" | "deepseekv31" | "deepseekv32" | "deepseekv4" | "kimik2" | "glm45"
            | "glm47" | "qwen3" | "qwen3thinking" => Some(&THINK),
            "mistral" => Some(&MISTRAL_THINK),
            "openaigptoss" | "gptoss" | "harmony" => Some(&ANALYSIS),
            "none" => None,
            _ => {
                return Err(
                    "choose deepseek_r1, deepseek_v3, deepseek_v4, glm45, kimi_k2, mistral, openai_gptoss, qwen3 or none",
                );
            }
        }))
    }
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace(['_', '-', '.'], "")
}

/// `has` tells whether a text is in the chat template, or in the vocabulary. The more particular signs come first.
pub(super) fn recognize_calls(has: impl Fn(&str) -> bool) -> Option<&'static Syntax> {
    let signs: [(&[&str], _); 16] = [
        (&["｜DSML｜", "function_calls"], &DEEPSEEK_V32),
        (&["｜DSML｜", "tool_calls>"], &DEEPSEEK_V4),
        (&["｜DSML｜"], &DEEPSEEK_V32),
        (&[DEEPSEEK_V31.name.1, "```json"], &DEEPSEEK_V3),
        (&[DEEPSEEK_V31.name.1], &DEEPSEEK_V31),
        (&[KIMI_K2.call.0], &KIMI_K2),
        (&["</arg_key>\n<arg_value>"], &GLM45),
        (&["<arg_key>"], &GLM47),
        (&["<|channel|>", "<|message|>"], &HARMONY),
        (&["[TOOL_CALLS]", "[ARGS]"], &MISTRAL_V11),
        (&["[TOOL_CALLS]"], &MISTRAL),
        (&[QWEN_XML.call.0, "<function="], &QWEN_XML),
        (&[HERMES.call.0], &HERMES),
        // Granite 3.2 added reasoning.
        (&["<|tool_call|>", "thinking"], &GRANITE),
        (&["<|tool_call|>"], &GRANITE_31),
        (&["ipython", "\"parameters\""], &LLAMA3),
    ];
    signs.into_iter().find(|(tags, _)| tags.iter().all(|tag| has(tag))).map(|(_, syntax)| syntax)
}

pub(super) fn recognize_reasoning(has: impl Fn(&str) -> bool) -> Option<&'static Thought> {
    [&THINK, &MISTRAL_THINK].into_iter().find(|thought| has(thought.close))
}
