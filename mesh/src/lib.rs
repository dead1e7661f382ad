//! Messages, QUIC links and the directory of workers.

mod member;
mod message;

pub use member::{BootId, Limits, Member, Peer, Role};
pub use message::{
    BytesReceived, Fill, Finish, Generate, Load, Output, Params, Progress, Refusal, Request, Status,
};
