//! The messages that routers, workers and devices exchange, as plain types. Sending them is the `mesh` crate's job.

mod cache;
mod media;
mod member;
mod message;
mod namespace;
mod responses;
mod status;
mod step;
mod system;
mod version;
mod weights;

pub use cache::{CacheEvents, Holder, Tier, TierStatus};
pub use media::{Blob, Content, Embed, Embedded, MEDIA_BYTES_MAX, Media, MediaItem, MediaRows};
pub use member::{BootId, Limits, Member, Peer, Provenance, Role};
pub use message::{
    Command, Fill, Finish, Generate, Grammar, Origin, Output, Params, Prefetch, Progress, Received, Refusal, Request,
    SCORES_PER_MESSAGE,
};
pub use namespace::Namespace;
pub use responses::{ResponseCommand, ResponseKey, StoredResponse};
pub use status::{BytesReceived, ExpertStatus, LinkStatus, Load, LoadReport, Seat, SnapshotStatus, Status};
pub use step::{
    Accepted, Adjustment, Capacity, Computed, Drafting, Input, MAX_TOP_LOGPROBS, Outcome, Sample, Sampling, Scheduled,
    StateSlots, Step, Work,
};
pub use system::{now_us, random_bytes, random_u64};
pub use version::{COMMIT, VERSION};
pub use weights::{Listing, ModelSource, Pause, UpdateOrder, WeightUpdate, WeightsFrom, update_turn};
