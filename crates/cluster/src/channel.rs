//! A socket with a read and a write buffer. They grow with the traffic and shrink afterwards, so an idle peer costs
//! little.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::workers::WorkerId;

const SMALLEST_READ: usize = 2 << 10;
const LARGEST_READ: usize = 128 << 10;
/// A buffer that grew past this is freed by [`Channel::rest`].
const KEPT_AT_REST: usize = 4 << 10;

pub struct Channel<S> {
    pub stream: S,
    pub inbox: BytesMut,
    pub outbox: BytesMut,
    read_size: usize,
    largest_write: usize,
    /// TLS may still hold bytes that it accepted.
    unflushed: bool,
    /// The worker whose runtime receives the socket's readiness events.
    pub worker_id: WorkerId,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    pub fn new(stream: S, unread: &[u8]) -> Self {
        let (inbox, outbox) = (BytesMut::from(unread), BytesMut::new());
        Self {
            stream,
            inbox,
            outbox,
            read_size: SMALLEST_READ,
            largest_write: 0,
            unflushed: false,
            worker_id: WorkerId::current(),
        }
    }

    /// Writes the whole outbox.
    pub fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.largest_write = self.largest_write.max(self.outbox.len());
        while !self.outbox.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.outbox))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                all if all == self.outbox.len() => self.outbox.clear(),
                some => self.outbox.advance(some),
            }
            self.unflushed = true;
        }
        if self.unflushed {
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Adds at least one byte to the inbox. The end of the stream is an error.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.inbox.capacity() - self.inbox.len() < self.read_size / 2 {
            self.inbox.reserve(self.read_size);
        }
        let room = self.inbox.capacity() - self.inbox.len();
        match ready!(pin!(self.stream.read_buf(&mut self.inbox)).poll(cx))? {
            0 => return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"))),
            read if read == room => self.read_size = (self.read_size * 4).min(LARGEST_READ),
            _ => {}
        }
        Poll::Ready(Ok(()))
    }

    /// Registers the socket with the current worker. If that fails, the former worker goes on receiving its events.
    #[inline]
    pub fn migrate(&mut self, register: impl FnOnce(&mut S) -> io::Result<()>) {
        let here = WorkerId::current();
        if here != self.worker_id && here != WorkerId::Shared && register(&mut self.stream).is_ok() {
            self.worker_id = here;
        }
    }

    /// Gives back the memory of a large exchange.
    pub fn shrink_buffers(&mut self) {
        if self.read_size > KEPT_AT_REST && self.inbox.is_empty() {
            (self.inbox, self.read_size) = (BytesMut::new(), SMALLEST_READ);
        }
        if self.largest_write > KEPT_AT_REST && self.outbox.is_empty() {
            (self.outbox, self.largest_write) = (BytesMut::new(), 0);
        }
    }
}
