//! A TCP stream whose small reads and writes a busy worker does together with those of its other streams.
//!
//! To its owner it is a plain stream with slightly larger kernel buffers: bytes keep their order, and those that a
//! write accepted are sent without another call. Only before closing it must the owner wait for
//! [`BatchedTcp::poll_sent`].

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker, ready};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::Migrate;
use super::pump::Pump;

/// More than this is worth a system call of its own.
pub(super) const SMALL_BYTES: usize = 2 << 10;

/// A larger buffer is freed once it is empty, so that an idle client costs little.
const KEPT_BYTES: usize = 256;

pub struct BatchedTcp {
    shared: Arc<Shared>,
    /// Sends the socket's events to the pump.
    through_pump: Waker,
}

pub(super) struct Shared {
    /// `None` once the owner has closed it.
    pub socket: Mutex<Option<TcpBuffers>>,
    /// The pump of the worker whose runtime receives the socket's events.
    pump: Option<Arc<Pump>>,
    /// Why the stream is in the pump's queue: `WRITTEN`, `WOKEN` or both. It is queued at most once.
    reasons: AtomicU8,
}

const WRITTEN: u8 = 1;
const WOKEN: u8 = 2;

pub(super) struct TcpBuffers {
    stream: TcpStream,
    received: Vec<u8>,
    pub unsent: Vec<u8>,
    /// Why `unsent` cannot be sent.
    failure: Option<io::ErrorKind>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl BatchedTcp {
    /// `stream` must have been opened on this thread's runtime.
    pub fn new(stream: TcpStream) -> Self {
        Self::with_received(stream, Vec::new())
    }

    fn with_received(stream: TcpStream, received: Vec<u8>) -> Self {
        let socket = TcpBuffers { stream, received, unsent: Vec::new(), failure: None, reader: None, writer: None };
        let shared =
            Arc::new(Shared { socket: Mutex::new(Some(socket)), pump: Pump::current(), reasons: AtomicU8::new(0) });
        Self { through_pump: Waker::from(Arc::clone(&shared)), shared }
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.shared.socket.lock().as_ref().ok_or(io::ErrorKind::NotConnected)?.stream.peer_addr()
    }

    /// Ready once the kernel has all that was written.
    pub fn poll_sent(&self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        self.poll_catch_up(self.shared.socket.lock().as_mut().ok_or(io::ErrorKind::NotConnected)?, cx)
    }

    fn poll_catch_up(&self, socket: &mut TcpBuffers, cx: &Context<'_>) -> Poll<io::Result<()>> {
        let sent = socket.poll_send(&self.through_pump);
        if sent.is_pending() {
            socket.writer = Some(cx.waker().clone());
        }
        sent
    }
}

impl AsyncRead for BatchedTcp {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut socket = self.shared.socket.lock();
        let socket = socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        if !socket.received.is_empty() {
            let count = socket.received.len().min(buffer.remaining());
            buffer.put_slice(&socket.received[..count]);
            consume(&mut socket.received, count);
            return Poll::Ready(Ok(()));
        }
        let batches = self.shared.pump.as_ref().is_some_and(|pump| pump.should_batch());
        let waker = if batches { &self.through_pump } else { cx.waker() };
        let read = Pin::new(&mut socket.stream).poll_read(&mut Context::from_waker(waker), buffer);
        if read.is_pending() {
            socket.check()?;
            // A write that the pump has yet to make may fail, and then no reply will come.
            socket.reader = (batches || !socket.unsent.is_empty()).then(|| cx.waker().clone());
        }
        read
    }
}

impl AsyncWrite for BatchedTcp {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut socket = self.shared.socket.lock();
        let socket = socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        socket.check()?;
        if self.shared.pump.as_ref().is_some_and(|pump| pump.count_write())
            && socket.unsent.len() + bytes.len() <= SMALL_BYTES
        {
            socket.unsent.extend_from_slice(bytes);
            self.shared.enqueue(WRITTEN);
            return Poll::Ready(Ok(bytes.len()));
        }
        if !socket.unsent.is_empty() {
            ready!(self.poll_catch_up(socket, cx))?;
        }
        Pin::new(&mut socket.stream).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_sent(cx))?;
        Pin::new(&mut self.shared.socket.lock().as_mut().ok_or(io::ErrorKind::NotConnected)?.stream).poll_shutdown(cx)
    }
}

impl Migrate for BatchedTcp {
    fn migrate(&mut self) -> io::Result<()> {
        let mut guard = self.shared.socket.lock();
        let socket = guard.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        socket.send_now()?;
        let moved = Self::with_received(super::register_here(&socket.stream)?, std::mem::take(&mut socket.received));
        // Cleared under the same lock, or the former worker's pump could read bytes into the old buffer, where they
        // would be lost.
        *guard = None;
        drop(guard);
        *self = moved;
        Ok(())
    }
}

impl Drop for BatchedTcp {
    /// The socket's wakers point back at `shared`, so the socket has to be taken out to break the reference cycle.
    fn drop(&mut self) {
        if let Some(mut socket) = self.shared.socket.lock().take() {
            _ = socket.send_now();
        }
    }
}

impl Shared {
    #[inline]
    fn enqueue(self: &Arc<Self>, reason: u8) {
        if self.reasons.fetch_or(reason, Ordering::AcqRel) == 0
            && let Some(pump) = &self.pump
        {
            pump.enqueue(Arc::clone(self));
        }
    }

    /// Marks the stream as no longer queued. Returns whether the socket had an event, for which its owner must be
    /// woken.
    pub fn dequeue(&self) -> bool {
        self.reasons.swap(0, Ordering::AcqRel) & WOKEN != 0
    }
}

/// Tokio may call this while the socket is locked.
impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.enqueue(WOKEN);
    }
}

impl TcpBuffers {
    pub fn fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }

    pub fn is_awaited(&self) -> bool {
        self.reader.is_some() && self.received.is_empty()
    }

    /// Keeps what the pump read into a buffer of [`SMALL_BYTES`].
    pub fn receive(&mut self, bytes: &[u8]) {
        self.received.extend_from_slice(bytes);
        if (1..SMALL_BYTES).contains(&bytes.len()) {
            // A short read means that the socket is drained. Returning `WouldBlock` clears Tokio's readiness flag.
            _ = self.stream.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
    }

    /// Sends what the pump's batch left unsent, and wakes the owner if it can make progress or the send failed.
    pub fn finish_turn(&mut self, shared: &Arc<Shared>, was_woken: bool) {
        let failed =
            !self.unsent.is_empty() && matches!(self.poll_send(&Arc::clone(shared).into()), Poll::Ready(Err(_)));
        if was_woken || failed {
            self.reader.take().into_iter().for_each(Waker::wake);
        }
        self.writer.take_if(|_| was_woken || failed || self.unsent.is_empty()).into_iter().for_each(Waker::wake);
    }

    #[inline]
    fn check(&self) -> io::Result<()> {
        self.failure.map_or(Ok(()), |kind| Err(kind.into()))
    }

    fn poll_send(&mut self, waker: &Waker) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() && self.failure.is_none() {
            match ready!(Pin::new(&mut self.stream).poll_write(&mut Context::from_waker(waker), &self.unsent)) {
                Ok(0) => self.failure = Some(io::ErrorKind::WriteZero),
                Ok(count) => consume(&mut self.unsent, count),
                Err(error) => self.failure = Some(error.kind()),
            }
        }
        Poll::Ready(self.check())
    }

    fn send_now(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let count = SockRef::from(&self.stream).send(&self.unsent)?;
            consume(&mut self.unsent, count);
        }
        Ok(())
    }
}

#[inline]
pub(super) fn consume(buffer: &mut Vec<u8>, count: usize) {
    if count == buffer.len() && buffer.capacity() > KEPT_BYTES {
        *buffer = Vec::new();
    } else {
        buffer.drain(..count);
    }
}
