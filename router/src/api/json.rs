//! Answers as JSON text that is written only as the client reads it.
//!
//! A token's logprobs take 200 bytes in memory, 1,300 as text and 15,000 as a `Value`. So the long lists of an answer
//! stay iterators until their turn comes.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde_json::Value;

use crate::budget::Charge;

/// About a millisecond's work, after which other clients' tokens get their turn.
const WRITE_BYTES: usize = 32 << 10;

/// A JSON value, or a run of server-sent events that hold some.
#[derive(Default)]
pub(super) struct Json(VecDeque<Piece>);

enum Piece {
    Text(String),
    Items { items: Box<dyn Iterator<Item = Json> + Send>, has_begun: bool },
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self::raw(value.to_string())
    }
}

impl Json {
    /// `text` is JSON already.
    pub(super) fn raw(text: String) -> Self {
        Self([Piece::Text(text)].into())
    }

    pub(super) fn list<T: Into<Self> + 'static>(items: impl Iterator<Item = T> + Send + 'static) -> Self {
        let items = Piece::Items { items: Box::new(items.map(Into::into)), has_begun: false };
        Self([Piece::Text("[".into()), items, Piece::Text("]".into())].into())
    }

    /// Adds a field to an object. `name` needs no escapes.
    pub(super) fn with(mut self, name: &str, value: impl Into<Self>) -> Self {
        let Some(Piece::Text(text)) = self.0.back_mut() else { unreachable!("an object ends with a brace") };
        text.pop();
        text.extend([if text.ends_with('{') { "\"" } else { ",\"" }, name, "\":"]);
        self.append(value);
        self.push_str("}");
        self
    }

    /// Adds a server-sent event.
    pub(super) fn event(&mut self, name: Option<&str>, data: impl Into<Self>) {
        if let Some(name) = name {
            self.push_str(&format!("event: {name}\n"));
        }
        self.push_str("data: ");
        self.append(data);
        self.push_str("\n\n");
    }

    pub(super) fn append(&mut self, more: impl Into<Self>) {
        for piece in more.into().0 {
            match (self.0.back_mut(), piece) {
                (Some(Piece::Text(last)), Piece::Text(text)) => last.push_str(&text),
                (_, piece) => self.0.push_back(piece),
            }
        }
    }

    pub(super) fn push_str(&mut self, text: &str) {
        match self.0.back_mut() {
            Some(Piece::Text(last)) => last.push_str(text),
            _ => self.0.push_back(Piece::Text(text.into())),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes and returns the text for one write.
    pub(super) fn take_text(&mut self) -> String {
        let mut text = String::new();
        while text.len() < WRITE_BYTES {
            match self.0.pop_front() {
                None => break,
                Some(Piece::Text(piece)) if text.is_empty() => text = piece,
                Some(Piece::Text(piece)) => text.push_str(&piece),
                Some(Piece::Items { mut items, has_begun }) => {
                    let Some(item) = items.next() else { continue };
                    if has_begun {
                        text.push(',');
                    }
                    self.0.push_front(Piece::Items { items, has_begun: true });
                    for piece in item.0.into_iter().rev() {
                        self.0.push_front(piece);
                    }
                }
            }
        }
        text
    }

    /// `charge` pays for what the lists are made from, and is held until the client has read the answer or gone.
    pub(super) fn into_response(mut self, charge: Charge) -> Response {
        let (content_type, first) = ([(header::CONTENT_TYPE, "application/json")], self.take_text());
        if self.is_empty() {
            return (content_type, charge.attach(first.into())).into_response();
        }
        let rest = stream::unfold((self, charge), |(mut json, charge)| async move {
            tokio::task::yield_now().await;
            if json.is_empty() { None } else { Some((json.take_text(), (json, charge))) }
        });
        let writes = stream::iter([first]).chain(rest).map(Ok::<_, std::convert::Infallible>);
        (content_type, Body::from_stream(writes)).into_response()
    }
}

/// Maps a shared list without borrowing it, as [`Json::list`] needs.
pub(super) fn each<List, T, U, F>(list: &Arc<List>, map: F) -> impl Iterator<Item = U> + Send + use<List, T, U, F>
where
    List: AsRef<[T]> + Send + Sync + ?Sized,
    F: Fn(&T) -> U + Send,
{
    let list = list.clone();
    (0..(*list).as_ref().len()).map(move |index| map(&(*list).as_ref()[index]))
}

/// A list of token ids.
pub(super) fn ids<List: AsRef<[u32]> + Send + Sync + ?Sized + 'static>(tokens: &Arc<List>) -> Json {
    Json::list(each(tokens, |token: &u32| Json::raw(token.to_string())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_lists_come_out_whole_and_in_bounded_writes() {
        let row = |length| Json::from(json!({})).with("row", Json::list((0..length).map(Value::from)));
        let rows = Json::list([0, 50_000, 1].into_iter().map(row));
        let mut json = Json::from(json!({"a": "{"})).with("rows", rows).with("b", json!({}));
        let mut whole = String::new();
        while !json.is_empty() {
            let text = json.take_text();
            assert!(text.len() < WRITE_BYTES + 100);
            whole += &text;
        }
        let rows = json!([{"row": []}, {"row": (0..50_000).collect::<Vec<_>>()}, {"row": [0]}]);
        assert_eq!(whole, json!({"a": "{", "rows": rows, "b": {}}).to_string());
    }
}
