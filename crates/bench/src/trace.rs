//! Reads traces in Mooncake's format: one JSON object a line, whose `hash_ids` name the blocks of its prompt.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use baton_pages::Token;
use serde::Deserialize;

/// The tokens that one of `hash_ids` stands for.
pub(crate) const BLOCK_TOKENS: usize = 512;
const TOKENS_MAX: usize = 1 << 24;
const LINE_BYTES_MAX: usize = 1 << 20;
/// Leaves room for milliseconds since the Unix epoch.
const TIMESTAMP_MAX: f64 = 1e13;

#[derive(Debug, PartialEq)]
pub(crate) struct Record {
    /// Counted from the trace's first request.
    pub(crate) arrival: Duration,
    pub(crate) input_length: usize,
    pub(crate) output_length: usize,
    hash_ids: Vec<u64>,
    line: usize,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with timestamp, input_length, output_length and hash_ids")]
struct Line {
    /// In milliseconds.
    timestamp: f64,
    input_length: usize,
    output_length: usize,
    hash_ids: Vec<u64>,
}

impl Record {
    /// A prompt of tokens in `ids`. Equal blocks get equal tokens, and a block that has no id is like no other.
    pub(crate) fn prompt(&self, ids: Range<Token>) -> Vec<Token> {
        let mut tokens = Vec::with_capacity(self.input_length);
        for block in 0..self.input_length.div_ceil(BLOCK_TOKENS) {
            let mut state = self.hash_ids.get(block).map_or(!(self.line as u64), |&id| id);
            tokens.resize_with(self.input_length.min((block + 1) * BLOCK_TOKENS), || {
                // Knuth's MMIX generator, whose high bits are the good ones.
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                ids.start + (state >> 32) as Token % (ids.end - ids.start)
            });
        }
        tokens
    }
}

/// The requests in order of arrival. There is at least one.
pub(crate) fn read(path: &Path) -> Result<Vec<Record>> {
    let records = File::open(path).map_err(Into::into).and_then(|file| parse(BufReader::new(file)));
    records.with_context(|| format!("cannot read the trace {}", path.display()))
}

fn parse(mut reader: impl BufRead) -> Result<Vec<Record>> {
    let (mut records, mut bytes) = (Vec::new(), Vec::new());
    for line in 1.. {
        bytes.clear();
        if reader.by_ref().take(LINE_BYTES_MAX as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        ensure!(bytes.len() <= LINE_BYTES_MAX, "line {line} is longer than {LINE_BYTES_MAX} bytes");
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if !text.is_empty() {
            records.push(record(text, line).with_context(|| format!("line {line}"))?);
        }
    }
    records.sort_by_key(|record| record.arrival);
    let start = records.first().context("it has no requests")?.arrival;
    records.iter_mut().for_each(|record| record.arrival -= start);
    Ok(records)
}

fn record(text: &[u8], line: usize) -> Result<Record> {
    let Line { timestamp, input_length, output_length, hash_ids } =
        serde_json::from_slice(text).map_err(|error| anyhow!(error.to_string().replace(" at line 1 ", " at ")))?;
    ensure!(
        (0.0..=TIMESTAMP_MAX).contains(&timestamp),
        "timestamp is {timestamp}, and must be 0 to {TIMESTAMP_MAX} ms"
    );
    for (field, tokens, least) in [("input_length", input_length, 1), ("output_length", output_length, 0)] {
        ensure!((least..=TOKENS_MAX).contains(&tokens), "{field} is {tokens}, and must be {least} to {TOKENS_MAX}");
    }
    let blocks = hash_ids.len();
    ensure!(
        blocks <= input_length / BLOCK_TOKENS + 1,
        "{blocks} hash_ids are too many for {input_length} tokens: each must stand for {BLOCK_TOKENS}"
    );
    Ok(Record { arrival: Duration::from_micros((timestamp * 1e3) as u64), input_length, output_length, hash_ids, line })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(timestamp: &str, input_length: i64, hash_ids: &str) -> String {
        format!(
            r#"{{"timestamp": {timestamp}, "input_length": {input_length}, "output_length": 1, "hash_ids": {hash_ids}}}"#
        )
    }

    #[test]
    fn a_byte_order_mark_crlf_blank_lines_and_any_order_are_fine() {
        let text = format!("\u{feff}{}\r\n\r\n  \n{}", line("1002.5", 7, "[1]"), line("1000", 9, "[2]"));
        let records = parse(text.as_bytes()).unwrap();
        let brief: Vec<_> = records.iter().map(|record| (record.arrival.as_micros(), record.input_length)).collect();
        assert_eq!(brief, [(0, 9), (2500, 7)]);
    }

    #[test]
    fn an_error_names_the_line_and_the_cause() {
        for (bad, cause) in [
            ("{".into(), "EOF while parsing an object at column 1"),
            ("7".into(), "expected an object with timestamp"),
            (r#"{"timestamp": 0}"#.into(), "missing field `input_length`"),
            (line("-1", 7, "[]"), "timestamp is -1"),
            (line("0", 0, "[]"), "input_length is 0"),
            (line("0", 1 << 40, "[]"), "input_length is 1099511627776"),
            (line("0", 32, "[1, 2]"), "2 hash_ids are too many"),
            (" ".repeat(2 * LINE_BYTES_MAX), "is longer than"),
        ] {
            let error = format!("{:#}", parse(format!("{}\n\n{bad}", line("0", 7, "[1]")).as_bytes()).unwrap_err());
            assert!(error.starts_with("line 3") && error.contains(cause), "{error}");
        }
        assert_eq!(parse(&b"\n"[..]).unwrap_err().to_string(), "it has no requests");
    }

    #[test]
    fn prompts_agree_exactly_where_their_ids_do() {
        let text = ["[5, 6]", "[5, 7]", "[5]", "[5]"].map(|ids| line("0", 600, ids)).join("\n");
        let prompts: Vec<_> = parse(text.as_bytes()).unwrap().iter().map(|record| record.prompt(10..1000)).collect();
        for (index, prompt) in prompts.iter().enumerate() {
            assert!(prompt.len() == 600 && prompt.iter().all(|token| (10..1000).contains(token)));
            for other in &prompts[..index] {
                assert!(prompt[..512] == other[..512] && prompt[512..516] != other[512..516]);
            }
        }
    }
}
