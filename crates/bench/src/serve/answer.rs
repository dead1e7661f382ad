//! One request as its client saw it, read from a stream of server-sent events. It takes the time as an argument.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::printable;

const LINE_BYTES_MAX: usize = 1 << 20;
/// Some servers split a token's text, but one that sends more chunks than this for each token will never stop.
const CHUNKS_PER_TOKEN_MAX: usize = 32;
const MESSAGE_CHARS_MAX: usize = 300;

/// Times are in seconds.
#[derive(Debug, Default)]
pub(super) struct Answer {
    pub(super) due: f64,
    pub(super) sent: f64,
    /// When each chunk with tokens came. There is at least one, unless the request failed.
    pub(super) chunks: Vec<f64>,
    pub(super) ended: f64,
    pub(super) max_tokens: usize,
    /// The server's counts, or else the length of the prompt as it was made, and the number of chunks.
    pub(super) prompt_tokens: usize,
    pub(super) output_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) failure: Option<Failure>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Failure {
    /// One of a few, so that failures can be counted by it.
    pub(super) cause: String,
    pub(super) message: String,
}

impl Failure {
    /// `message` may be the server's, so it becomes one short and harmless line.
    pub(super) fn new(cause: impl Into<String>, message: &str) -> Self {
        let start: String = message.chars().take(MESSAGE_CHARS_MAX).collect();
        Self { cause: cause.into(), message: printable(&start).split_whitespace().collect::<Vec<_>>().join(" ") }
    }

    /// From an error in OpenAI's shape, or in any other.
    pub(super) fn told(cause: impl Into<String>, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = [&json["error"]["message"], &json["error"], &json["message"]].into_iter().find_map(Value::as_str);
        Self::new(cause, message.unwrap_or(&String::from_utf8_lossy(body)))
    }
}

impl Answer {
    pub(super) fn first_token(&self) -> Option<f64> {
        Some(self.chunks.first()? - self.due)
    }

    pub(super) fn end_to_end(&self) -> Option<f64> {
        Some(self.chunks.last()? - self.due)
    }

    pub(super) fn per_output_token(&self) -> Option<f64> {
        let decoding = self.chunks.last()? - self.chunks.first()?;
        (self.output_tokens > 1).then(|| decoding / (self.output_tokens - 1) as f64)
    }

    pub(super) fn gaps(&self) -> impl Iterator<Item = f64> {
        self.chunks.windows(2).map(|pair| pair[1] - pair[0])
    }

    pub(super) fn tokens_per_chunk(&self) -> f64 {
        self.output_tokens as f64 / self.chunks.len().max(1) as f64
    }

    /// Counts its times from `start`, and forgets the tokens that came earlier.
    pub(super) fn rebase(&mut self, start: f64) {
        let early = self.chunks.partition_point(|&time| time < start);
        self.output_tokens -= (early as f64 * self.tokens_per_chunk()).round() as usize;
        self.chunks.drain(..early);
        self.chunks.iter_mut().chain([&mut self.due, &mut self.sent, &mut self.ended]).for_each(|time| *time -= start);
    }
}

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    delta: Option<Delta>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta {
    role: Option<IgnoredAny>,
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
}

#[derive(Default, Deserialize)]
struct Usage {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u32>,
}

/// Fills in an answer as its bytes come.
#[derive(Default)]
pub(super) struct Reader {
    answer: Answer,
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    usage: Usage,
    is_whole: bool,
    /// When a chunk finished the answer and had no text. Only the usage tells whether it stood for a token.
    bare_finish: Option<f64>,
}

impl Reader {
    pub(super) fn new(answer: Answer) -> Self {
        Self { answer, ..Self::default() }
    }

    /// Returns how many chunks with tokens these bytes completed.
    pub(super) fn read(&mut self, now: f64, bytes: &[u8]) -> Result<usize, Failure> {
        let (before, mut line) = (self.answer.chunks.len(), std::mem::take(&mut self.line));
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(piece);
            if line.len() > LINE_BYTES_MAX {
                return Err(Failure::new("malformed stream", &format!("a line is over {LINE_BYTES_MAX} bytes")));
            }
            if piece.ends_with(b"\n") {
                line.strip_prefix(b"data:").map_or(Ok(()), |data| self.event(now, data.trim_ascii()))?;
                line.clear();
            }
        }
        self.line = line;
        if self.answer.chunks.len() > CHUNKS_PER_TOKEN_MAX * self.answer.max_tokens {
            return Err(Failure::new("malformed stream", "it goes on far beyond max_tokens"));
        }
        Ok(self.answer.chunks.len() - before)
    }

    fn event(&mut self, now: f64, data: &[u8]) -> Result<(), Failure> {
        if data.is_empty() || data == b"[DONE]" {
            self.is_whole |= !data.is_empty();
            return Ok(());
        }
        let Chunk { choices, usage, error } =
            serde_json::from_slice(data).map_err(|error| Failure::new("malformed stream", &error.to_string()))?;
        if error.is_some() {
            return Err(Failure::told("error in the stream", data));
        }
        if let Some(usage) = usage {
            self.usage = usage;
        }
        let Some(Choice { text, delta, finish_reason }) = choices.into_iter().flatten().next() else { return Ok(()) };
        if let Some(reason @ ("abort" | "error")) = finish_reason.as_deref() {
            return Err(Failure::new("error in the stream", &format!("finish_reason is {reason}")));
        }
        let Delta { role, content, reasoning, reasoning_content } = delta.unwrap_or_default();
        let has_text = [text, content, reasoning, reasoning_content].iter().flatten().any(|text| !text.is_empty());
        self.is_whole |= finish_reason.is_some();
        match (has_text, finish_reason, role) {
            (false, Some(_), _) => self.bare_finish = Some(now),
            (false, None, Some(_)) => {}
            // A token has no text if it is part of a character, or if the server has no tokenizer.
            _ => self.answer.chunks.push(now),
        }
        Ok(())
    }

    /// `outcome` is how reading ended.
    pub(super) fn finish(mut self, now: f64, outcome: Result<(), Failure>) -> Answer {
        let outcome = outcome.and_then(|()| self.read(now, b"\n").map(drop));
        let Self { mut answer, usage, is_whole, bare_finish, .. } = self;
        let counted = usage.completion_tokens.map(|tokens| tokens as usize);
        answer.chunks.extend(bare_finish.filter(|_| counted > Some(answer.chunks.len())));
        answer.output_tokens = counted.unwrap_or(answer.chunks.len());
        answer.prompt_tokens = usage.prompt_tokens.map_or(answer.prompt_tokens, |tokens| tokens as usize);
        answer.cached_tokens = usage.prompt_tokens_details.and_then(|details| details.cached_tokens).unwrap_or(0) as _;
        answer.ended = now;
        answer.failure = outcome.err().or_else(|| match (answer.chunks.is_empty(), is_whole) {
            (true, _) => Some(Failure::new("no tokens", "the response had no event with a token")),
            (false, false) => Some(Failure::new("cut off", "the stream ended with no finish_reason and no [DONE]")),
            (false, true) => None,
        });
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Event `i` comes at time `i`, a byte at a time.
    fn read(events: &[&str]) -> Answer {
        let mut reader = Reader::new(Answer { max_tokens: 3, prompt_tokens: 5, ..Answer::default() });
        let outcome = events.iter().enumerate().try_for_each(|(time, event)| {
            let text = format!(": comment\r\ndata:{event}\r\n\r\n");
            text.bytes().try_for_each(|byte| reader.read(time as f64, &[byte]).map(drop))
        });
        reader.finish(99.0, outcome)
    }

    const ROLE: &str = r#"{"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": null}"#;
    const WORD: &str = r#"{"choices": [{"delta": {"reasoning": "é"}, "finish_reason": null}]}"#;
    const EMPTY: &str = r#"{"choices": [{"text": ""}]}"#;
    const FINISH: &str = r#"{"choices": [{"text": "", "finish_reason": "length"}]}"#;

    #[test]
    fn a_role_is_no_token_and_a_bare_finish_is_one_only_if_the_usage_says_so() {
        for (tokens, chunks) in [(2, &[1.0, 2.0][..]), (3, &[1.0, 2.0, 3.0])] {
            let usage = format!(r#"{{"choices": [], "usage": {{"prompt_tokens": 8, "completion_tokens": {tokens}}}}}"#);
            let answer = read(&[ROLE, WORD, EMPTY, FINISH, &usage, "[DONE]"]);
            assert_eq!((&answer.chunks[..], answer.prompt_tokens, answer.output_tokens), (chunks, 8, tokens));
            assert_eq!((answer.first_token(), answer.per_output_token()), (Some(1.0), Some(1.0)));
            assert_eq!(answer.failure, None);
        }
    }

    #[test]
    fn without_usage_chunks_are_counted() {
        let answer = read(&[WORD, WORD, FINISH]);
        assert_eq!((answer.prompt_tokens, answer.output_tokens, answer.failure), (5, 2, None));
    }

    #[test]
    fn a_stream_that_does_not_end_well_is_a_failure() {
        for (events, cause) in [
            (&[WORD][..], "cut off"),
            (&[ROLE, "[DONE]"], "no tokens"),
            (&[WORD, "{"], "malformed stream"),
            (&[WORD; 100], "malformed stream"),
            (&[WORD, r#"{"error": {"message": "oh"}}"#, "[DONE]"], "error in the stream"),
            (&[WORD, r#"{"choices": [{"finish_reason": "abort"}]}"#, "[DONE]"], "error in the stream"),
        ] {
            assert_eq!(read(events).failure.unwrap().cause, cause);
        }
        assert!(Reader::default().read(0.0, &vec![b'x'; LINE_BYTES_MAX + 1]).is_err());
    }
}
