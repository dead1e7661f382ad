//! Passing one file descriptor over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

const SPACE_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

pub(super) async fn send(socket: &UnixStream, handle: &OwnedFd) -> io::Result<()> {
    let attempt = || {
        let (mut space, handles) = ([MaybeUninit::uninit(); SPACE_BYTES], [handle.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&handles));
        // A descriptor cannot travel without a byte.
        rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    };
    socket.async_io(Interest::WRITABLE, attempt).await
}

pub(super) async fn receive(socket: &UnixStream) -> io::Result<OwnedFd> {
    let attempt = || {
        let mut space = [MaybeUninit::uninit(); SPACE_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let handle = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut handles) => handles.next(),
            _ => None,
        });
        handle.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    };
    socket.async_io(Interest::READABLE, attempt).await
}
