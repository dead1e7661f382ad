//! Messages, QUIC links and the directory of workers.
//!
//! Every process binds one [`Endpoint`]. It opens a [`Stream`] to a [`Peer`] with a [`Request`], and both ends of
//! the link under it have proved the mesh [`Secret`]. Routers learn who the peers are from the [`directory`].

pub mod directory;
pub mod http;

mod cache;
mod endpoint;
mod error;
mod inbound;
mod liveness;
mod member;
mod message;
mod outbound;
mod quic;
mod secret;
mod status;
mod stream;
mod system;
mod tls;
mod unbatched;

pub use cache::{CacheEvents, Holder, Tier, TierStatus};
pub use directory::Members;
pub use endpoint::{Endpoint, EndpointConfig, Path};
pub use error::{BindError, LinkError};
pub use member::{BootId, Limits, Member, Peer, Role};
pub use message::{
    Command, Fill, Finish, Generate, Grammar, Origin, Output, Params, Prefetch, Progress, Refusal, Request,
};
pub use secret::{Secret, SecretError};
pub use status::{BytesReceived, LinkStatus, Load, Seat, Status};
pub use stream::{MESSAGE_BYTES_MAX, Receiver, Sender, Stream, decode};
pub use system::{now_us, random_u64};
