//! Messages, QUIC links and the directory of workers.
//!
//! Every process binds one [`Endpoint`]. It opens a [`Stream`] to a [`Peer`] with a [`Request`], and both ends of
//! the link under it have proved the mesh [`Secret`]. Routers learn who the peers are from the [`directory`].

pub mod directory;
pub mod http;

mod endpoint;
mod error;
mod inbound;
mod liveness;
mod outbound;
mod quic;
mod secret;
mod stream;
mod tls;
mod unbatched;

pub use directory::Members;
pub use endpoint::{Endpoint, EndpointConfig, Path};
pub use error::{BindError, LinkError};
pub use secret::{Secret, SecretError};
pub use stream::{MESSAGE_BYTES_MAX, Receiver, Sender, Stream, decode};
