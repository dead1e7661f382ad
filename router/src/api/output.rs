//! What a choice has said, gathered in the two forms that dialects need: token by token, and block by block.

use std::sync::Arc;

use baton_pages::{Digest, Token};
use baton_protocol::{Finish, Output};
use serde_json::Value;

use crate::choice::Delta;
use crate::parsers::{CallPart, Parts};

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum StopReason {
    Length,
    /// It has called tools, and is not in the middle of a call.
    Calls,
    StopString(String),
    /// A stop token, or the end of its grammar.
    End,
}

/// A choice's counts, and how it ended.
#[derive(Clone, Default)]
pub(super) struct Tally {
    pub(super) steps: usize,
    pub(super) tokens: usize,
    /// Up to the last that added to the reasoning.
    pub(super) reasoning_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) stop_reason: Option<StopReason>,
    pub(super) weights: Option<Digest>,
}

impl Tally {
    pub(super) fn add(&mut self, delta: &Delta) {
        self.steps += 1;
        self.tokens += usize::from(delta.step.output.is_some());
        if !delta.parts.reasoning.is_empty() {
            self.reasoning_tokens = self.tokens;
        }
        self.cached_tokens = delta.step.cached_tokens;
        self.weights = delta.step.weights;
        self.stop_reason = match (delta.step.finish, &delta.stop_string) {
            (None, _) => None,
            (Some(Finish::Length), _) => Some(StopReason::Length),
            _ if delta.has_whole_calls => Some(StopReason::Calls),
            (_, Some(stop)) => Some(StopReason::StopString(stop.clone())),
            _ => Some(StopReason::End),
        };
    }
}

/// A run of one choice's steps. The lists are shared with the JSON that is being written from them.
#[derive(Default)]
pub(super) struct Tokens {
    pub(super) parts: Parts,
    pub(super) ids: Arc<Vec<Token>>,
    /// Empty unless logprobs are wanted, as are `offsets`: the characters before each token.
    pub(super) outputs: Arc<Vec<Output>>,
    pub(super) offsets: Arc<Vec<usize>>,
    /// The prompt's tokens from position 1, which come with a choice's first step.
    pub(super) scored: Arc<Vec<Output>>,
    pub(super) timing: Option<Value>,
}

impl Tokens {
    pub(super) fn add(&mut self, delta: Delta, keeps_logprobs: bool) {
        self.parts.append(&delta.parts);
        self.timing = delta.timing;
        if !delta.step.prompt.is_empty() {
            self.scored = Arc::new(delta.step.prompt);
        }
        let Some(output) = delta.step.output else { return };
        Arc::make_mut(&mut self.ids).push(output.token);
        if keeps_logprobs {
            Arc::make_mut(&mut self.outputs).push(output);
            Arc::make_mut(&mut self.offsets).push(delta.text_offset);
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum BlockKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(super) struct Block {
    pub(super) kind: BlockKind,
    /// For a call, its arguments.
    pub(super) text: String,
}

/// Each names a block by its index. One block stops before the next starts, and a delta is never empty.
#[derive(Debug, PartialEq)]
pub(super) enum BlockEvent {
    Start(usize),
    Delta(usize, String),
    Stop(usize),
}

/// An answer as Anthropic's Messages and OpenAI's Responses give it. Its events depend only on its tokens.
#[derive(Default)]
pub(super) struct Blocks {
    pub(super) blocks: Vec<Block>,
    pub(super) tally: Tally,
}

impl Blocks {
    pub(super) fn add(&mut self, delta: Delta) -> Vec<BlockEvent> {
        self.tally.add(&delta);
        let (Parts { reasoning, content, calls }, mut events) = (delta.parts, Vec::new());
        let mut calls = calls.into_iter().peekable();
        // One token may end a call and begin the text that follows it.
        if let Some(rest) = calls.next_if(|part| part.head.is_none()) {
            self.extend(rest.arguments, &mut events);
        }
        for (kind, text) in [(BlockKind::Reasoning, reasoning), (BlockKind::Text, content)] {
            if !text.is_empty() && self.blocks.last().is_none_or(|last| last.kind != kind) {
                self.start(kind, &mut events);
            }
            self.extend(text, &mut events);
        }
        for CallPart { head, arguments, .. } in calls {
            if let Some((id, name)) = head {
                self.start(BlockKind::Call { id, name }, &mut events);
            }
            self.extend(arguments, &mut events);
        }
        if self.tally.stop_reason.is_some() {
            // Clients expect an answer to have some content, if only an empty text.
            if self.blocks.is_empty() {
                self.start(BlockKind::Text, &mut events);
            }
            events.push(BlockEvent::Stop(self.blocks.len() - 1));
        }
        events
    }

    /// Whether the answer ended in the middle of this block.
    pub(super) fn is_cut(&self, index: usize) -> bool {
        let is_call = matches!(self.blocks[index].kind, BlockKind::Call { .. });
        match self.tally.stop_reason {
            _ if index + 1 < self.blocks.len() => false,
            Some(StopReason::Calls) => false,
            Some(StopReason::StopString(_) | StopReason::End) => is_call,
            Some(StopReason::Length) | None => true,
        }
    }

    fn start(&mut self, kind: BlockKind, events: &mut Vec<BlockEvent>) {
        if let Some(last) = self.blocks.len().checked_sub(1) {
            events.push(BlockEvent::Stop(last));
        }
        events.push(BlockEvent::Start(self.blocks.len()));
        self.blocks.push(Block { kind, text: String::new() });
    }

    fn extend(&mut self, text: String, events: &mut Vec<BlockEvent>) {
        if let Some(last) = self.blocks.last_mut().filter(|_| !text.is_empty()) {
            last.text += &text;
            events.push(BlockEvent::Delta(self.blocks.len() - 1, text));
        }
    }
}

/// 128 random bits in hex, for the id of an answer.
pub(super) fn random_id() -> String {
    format!("{:032x}", u128::from_le_bytes(baton_protocol::random_bytes()))
}
