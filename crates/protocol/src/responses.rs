//! The responses that workers hold for the routers, so that `previous_response_id` works behind any number of them.

use baton_pages::Digest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ResponseCommand {
    /// Answered with a `bool`: whether the worker took it.
    Put(ResponseKey, StoredResponse),
    /// Answered with an `Option<usize>`: the bytes that `Get` would bring.
    Find { key: ResponseKey, with_input: bool },
    /// Answered with an `Option<StoredResponse>`.
    Get { key: ResponseKey, with_input: bool },
    /// Answered with a `bool`: whether the worker held it.
    Delete(ResponseKey),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResponseKey {
    /// No other tenant can read or delete it.
    pub tenant: String,
    pub id: Digest,
}

/// Two JSON texts, which only routers read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredResponse {
    pub response: String,
    /// All of the conversation before it, so it does not depend on an earlier response still being held.
    pub input: String,
}

impl StoredResponse {
    /// It has to fit one message.
    pub const BYTES_MAX: usize = 15 << 20;

    pub fn bytes(&self) -> usize {
        self.response.len() + self.input.len()
    }
}
