//! Who is in the mesh.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;

use baton_pages::{Digest, Fingerprint};
use serde::{Deserialize, Serialize};

use crate::WeightUpdate;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Prefill,
    Decode,
    Encode,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Prefill, Self::Decode, Self::Encode];

    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Encode => "encode",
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

impl BootId {
    /// What people call that process.
    pub fn name(self, role: Role) -> String {
        format!("{role}-{:06x}", self.0 >> 40)
    }
}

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
    #[serde(default, skip_serializing_if = "Provenance::is_unknown")]
    pub provenance: Provenance,
    /// The other ranks of its replica. They take no requests, but tell their status and lend their weights.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub followers: Vec<Peer>,
}

/// Where a worker's weights came from. Routers judge by it whether they are the mesh's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    /// When the worker started, in microseconds since the Unix epoch. Release 59e794a does not say, and counts as oldest.
    pub started_us: u64,
    /// A hash of its model folder's path.
    pub folder: Option<Digest>,
    pub dummy: bool,
    /// `--weight-version`, by which an operator says that these weights are meant to serve.
    pub version: Option<String>,
    /// Names the weights' files by their places and times, which a worker can compare without reading them.
    #[serde(default)]
    pub files: Option<Digest>,
    /// Names the weights that it was started with. Workers that start with those later take this one's instead.
    #[serde(default)]
    pub origins: Vec<Digest>,
    /// The update that brought these weights.
    #[serde(default)]
    pub update: Option<WeightUpdate>,
}

impl Provenance {
    fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    /// When its weights came by an update.
    pub fn updated_us(&self) -> Option<u64> {
        self.update.as_ref().map(|update| update.at_us)
    }

    /// The same for every spelling of one folder's path.
    pub fn hash_folder(folder: &Path) -> Digest {
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
        Digest::of([folder.as_os_str().as_encoded_bytes()])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The longest sequence, prompt and output together. The pool always holds one of this length.
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    pub pages: usize,
    /// If it has any, its cached pages are of use only up to a snapshot.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub state_slots: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}
