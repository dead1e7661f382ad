//! Who is in the mesh.

use std::fmt;
use std::net::SocketAddr;

use baton_pages::Fingerprint;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Prefill,
    Decode,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Names one run of one process. A worker that restarts at the same address is another peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BootId(pub u64);

/// Where a process listens, and which run of it is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Peer {
    pub boot: BootId,
    pub address: SocketAddr,
}

/// A worker's entry in the directory. Nothing in it changes with load.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// A name for people, such as `decode-3f2a`.
    pub id: String,
    pub role: Role,
    pub peer: Peer,
    pub fingerprint: Fingerprint,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The longest sequence, prompt and output together. The pool always holds one of this length.
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    pub pages: usize,
}
