//! A client's socket and its buffers. Every error from here is fatal to that client alone.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use pgwire::tokio::server::MaybeTls;
use tokio_util::either::Either;

use super::capture::Captures;
use super::client_handle::{Activity, ClientHandle};
use super::encoding::Converter;
use super::reservation::MemoryReservation;
use super::timer::Timer;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::{backend, frame_length, frontend};
use shardwire_catalog::Catalog;
use shardwire_cluster::channel::Channel;
use shardwire_cluster::workers::{BatchedTcp, Migrate};
use shardwire_engine::budget::Budget;
use shardwire_engine::copy::{self, CopyStream};
use shardwire_txn::settings::Settings;
use shardwire_txn::settings::encoding::Encoding;

/// Replies are gathered up to this size before the client must take them.
pub const FULL_BYTES: usize = 64 << 10;
/// How far the router reads ahead of a busy client, to notice that it has left.
const READ_AHEAD_BYTES: usize = 64 << 10;
const LONG_STATEMENT_BYTES: usize = 32 << 10;
/// How long a client that is being closed has to read why.
const CLOSE_GRACE: Duration = Duration::from_secs(1);
const TERMINATE: &[u8] = b"X\0\0\0\x04";

pub struct Socket {
    channel: Channel<ClientStream>,
    reservation: MemoryReservation,
    client_handle: Arc<ClientHandle>,
    /// It is polled with the socket, whenever the router waits for shards.
    pub statement_timer: Timer,
    captures: Captures,
    /// Set if the client's encoding is not UTF-8.
    converter: Option<Box<Converter>>,
    stalled_at: Option<usize>,
    received: u64,
    written: u64,
}

/// Only plain TCP uses batched I/O, because the stream under an established TLS session cannot be replaced.
type ClientStream = Either<BatchedTcp, MaybeTls>;

fn migrate_stream(stream: &mut ClientStream) -> std::io::Result<()> {
    match stream {
        ClientStream::Left(stream) => stream.migrate(),
        ClientStream::Right(MaybeTls::Tls(stream)) => stream.get_mut().0.migrate(),
        ClientStream::Right(_) => Ok(()),
    }
}

#[cold]
fn gone(cause: std::io::Error) -> Error {
    Error::new(sqlstate::CONNECTION_FAILURE, format!("lost the connection to the client: {cause}"))
        .with_severity("FATAL")
}

impl Socket {
    pub fn new(
        stream: MaybeTls,
        unread: &[u8],
        reservation: MemoryReservation,
        client_handle: Arc<ClientHandle>,
    ) -> Self {
        let stream = match stream {
            MaybeTls::Plain(stream) => ClientStream::Left(BatchedTcp::new(stream)),
            other => ClientStream::Right(other),
        };
        Self {
            channel: Channel::new(stream, unread),
            reservation,
            client_handle,
            statement_timer: Timer::default(),
            captures: Captures::default(),
            converter: None,
            stalled_at: None,
            received: 0,
            written: 0,
        }
    }

    pub fn client_handle(&self) -> &Arc<ClientHandle> {
        &self.client_handle
    }

    #[inline]
    pub(crate) fn converts(&self) -> bool {
        self.converter.is_some()
    }

    pub(crate) fn converter(&mut self) -> Option<&mut Converter> {
        self.converter.as_deref_mut()
    }

    /// Converts the queued replies to the client's encoding. Fails if their statement must.
    pub(crate) fn convert_replies(&mut self) -> Result<()> {
        self.converter.as_mut().map_or(Ok(()), |converter| converter.replies(&mut self.channel.outbox))
    }

    /// Applies to what is queued from now on. `None` is UTF-8.
    pub(crate) fn set_encoding(&mut self, encoding: Option<Arc<Encoding>>, catalog: &Arc<Catalog>) {
        if self.converter.as_ref().map(|it| it.encoding.name()) != encoding.as_ref().map(|it| it.name()) {
            _ = self.convert_replies();
            let queued = self.channel.outbox.len();
            self.converter = encoding.map(|encoding| Box::new(Converter::new(encoding, Arc::clone(catalog), queued)));
        }
    }

    /// The bytes of all frames taken so far, and of all replies queued.
    #[inline]
    pub fn traffic(&self) -> (u64, u64) {
        (self.received, self.written + self.channel.outbox.len() as u64)
    }

    /// Where replies are queued.
    #[inline]
    pub fn out(&mut self) -> &mut BytesMut {
        self.captures.out().unwrap_or(&mut self.channel.outbox)
    }

    /// Keeps the replies that are queued from now on from the client. Notices still reach it, unless they are held too.
    pub fn begin_capture(&mut self, holds_notices: bool, budget: Budget) {
        self.captures.open(holds_notices, budget);
    }

    /// Returns the frames and the held notices, and whether they were all within the budget.
    pub fn end_capture(&mut self) -> (Vec<Bytes>, Vec<Bytes>, Result<()>) {
        let sorted = self.captures.sort(&mut self.channel.outbox);
        let (frames, notices) = self.captures.close().map(|it| (it.frames, it.notices)).unwrap_or_default();
        (frames, notices.unwrap_or_default(), sorted)
    }

    pub fn abandon_captures(&mut self) {
        self.captures = Captures::default();
    }

    /// Queues a warning, unless the client's `client_min_messages` hides it.
    pub fn warn(&mut self, warning: Error, settings: &Settings) {
        if !settings.given_or_reported("client_min_messages").is_some_and(|level| level.eq_ignore_ascii_case("error")) {
            backend::notice(self.out(), &warning.with_severity("WARNING"));
        }
    }

    /// Queues frames that a shard sent.
    pub fn pass(&mut self, frames: impl IntoIterator<Item = Bytes>) {
        frames.into_iter().for_each(|frame| self.out().extend_from_slice(&frame));
    }

    /// The next whole frame, if it has arrived.
    #[inline]
    pub fn buffered_frame(&mut self) -> Result<Option<Bytes>> {
        let inbox = &mut self.channel.inbox;
        // A frame that is taken stays counted while it is handled, until the next call.
        self.reservation.hold(inbox.len())?;
        if let Some(&tag) = inbox.first().filter(|&&tag| !frontend::is_known_tag(tag)) {
            return Err(Error::protocol(format!("invalid frontend message type {tag}")).with_severity("FATAL"));
        }
        match frame_length(inbox).map_err(|error| error.with_severity("FATAL"))? {
            Some(length) if length > self.reservation.largest_frame => {
                let limit = self.reservation.largest_frame;
                let message = format!("a message of {length} bytes is longer than max_message_bytes ({limit})");
                Err(Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, message).with_severity("FATAL"))
            }
            Some(length) if length <= inbox.len() => {
                self.received += length as u64;
                Ok(Some(inbox.split_to(length).freeze()))
            }
            _ => Ok(None),
        }
    }

    /// Whether the frames that have arrived only run the unnamed portal to its end, and then Sync.
    pub fn sync_follows(&self) -> bool {
        let mut rest = &self.channel.inbox[..];
        while let Some((frame, after)) = frame_length(rest).ok().flatten().and_then(|end| rest.split_at_checked(end)) {
            match frame {
                [b'S', ..] => return true,
                [b'D' | b'H', ..] | [b'E', _, _, _, _, 0, 0, 0, 0, 0] => rest = after,
                _ => break,
            }
        }
        false
    }

    /// Like [`Self::sync_follows`], if the portal does get run.
    pub fn run_and_sync_follow(&self) -> bool {
        const DESCRIBE: &[u8] = b"D\0\0\0\x06P\0";
        const EXECUTE: &[u8] = b"E\0\0\0\x09\0\0\0\0\0";
        let rest = self.unread().strip_prefix(DESCRIBE).unwrap_or(self.unread());
        rest.strip_prefix(EXECUTE).is_some_and(|rest| rest.starts_with(frontend::SYNC))
    }

    /// Whether the next message is a Sync that may be sent ahead. Rows that are converted may yet fail the statement.
    pub fn is_sync_next(&self) -> bool {
        self.channel.inbox.starts_with(frontend::SYNC) && !self.converts()
    }

    /// What the client has sent after the message at hand.
    pub fn unread(&self) -> &[u8] {
        &self.channel.inbox
    }

    /// The next whole frame. Nothing is lost if the future is dropped.
    pub async fn frame(&mut self) -> Result<Bytes> {
        poll_fn(|cx| self.poll_frame(cx)).await
    }

    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let read = self.channel.poll_read(cx).map_err(gone);
        if read.is_pending() {
            self.client_handle.poll_dismissal(cx)?;
        }
        read
    }

    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Gives the client a moment to take what is queued, before the socket is dropped.
    pub async fn close(&mut self) {
        let sent = poll_fn(|cx| match ready!(self.poll_flush(cx)) {
            Ok(()) => self.poll_sent(cx),
            Err(_) => Poll::Ready(()),
        });
        _ = tokio::time::timeout(CLOSE_GRACE, sent).await;
    }

    /// Fails if the client is to be disconnected between transactions, and all its replies have been sent.
    #[inline]
    pub fn check_idle_termination(&self, cx: &Context<'_>) -> Result<()> {
        if !self.client_handle.leaves_when_idle() || self.poll_sent(cx).is_pending() {
            return Ok(());
        }
        self.client_handle.terminate();
        self.client_handle.poll_dismissal(cx)
    }

    fn poll_sent(&self, cx: &Context<'_>) -> Poll<()> {
        match &self.channel.stream {
            ClientStream::Left(stream) => stream.poll_sent(cx).map(drop),
            ClientStream::Right(_) => Poll::Ready(()),
        }
    }

    pub async fn flush_if_full(&mut self) -> Result<()> {
        if self.is_full() { self.flush().await } else { Ok(()) }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.captures.sort(&mut self.channel.outbox)?;
        // The session asks for the error at the end of the statement.
        _ = self.convert_replies();
        let queued = self.channel.outbox.len();
        let written = self.channel.poll_write(cx).map_err(gone);
        if let Some(converter) = &mut self.converter {
            converter.converted = self.channel.outbox.len();
        }
        self.written += (queued - self.channel.outbox.len()) as u64;
        let left = written.is_pending().then_some(self.channel.outbox.len());
        // Any progress restarts the timer for a stalled client.
        if std::mem::replace(&mut self.stalled_at, left) != left {
            self.client_handle.set_activity(if left.is_some() { Activity::Stalled } else { Activity::Active });
        }
        if left.is_some() {
            self.client_handle.poll_dismissal(cx)?;
        }
        written
    }

    /// Sends what is queued, and is ready only once the client is gone. It is polled while the router waits for shards.
    pub fn poll_disconnect(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        if self.statement_timer.poll_expired(cx) {
            let reason = Error::new(sqlstate::QUERY_CANCELED, "canceling statement due to statement timeout");
            // The requests are sent by a task of their own.
            self.client_handle.cancel.cancel_as(reason).now_or_never();
        }
        if let Poll::Ready(Err(error)) = self.poll_flush(cx) {
            return Poll::Ready(error);
        }
        // As in Postgres, what a client sent before a Terminate still runs, so reading stops before the end of the
        // stream.
        while self.channel.inbox.len() < READ_AHEAD_BYTES && !self.channel.inbox.ends_with(TERMINATE) {
            if let Err(error) = ready!(self.poll_read(cx)) {
                return Poll::Ready(error);
            }
        }
        self.client_handle.poll_dismissal(cx).map_or_else(Poll::Ready, |()| Poll::Pending)
    }

    /// Runs `work`, and drops it if the client leaves.
    #[inline]
    pub fn unless_gone<T>(&mut self, work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
        copy::unless_gone(self, work)
    }

    /// Whether the next frame holds SQL that may take long enough to plan to hold up a thread's other clients.
    #[inline]
    pub fn has_long_statement(&self) -> bool {
        let inbox = &self.channel.inbox;
        inbox.len() > LONG_STATEMENT_BYTES
            && matches!(inbox[0], b'Q' | b'P')
            && frame_length(inbox).is_ok_and(|length| length > Some(LONG_STATEMENT_BYTES))
    }

    pub fn migrate(&mut self) {
        self.channel.migrate(migrate_stream);
    }

    pub fn shrink_buffers(&mut self) {
        self.channel.shrink_buffers();
    }
}

impl CopyStream for Socket {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes>> {
        loop {
            if let Some(frame) = self.buffered_frame()? {
                self.client_handle.set_activity(Activity::Active);
                return Poll::Ready(match &mut self.converter {
                    Some(converter) => converter.copy_request(frame),
                    None => Ok(frame),
                });
            }
            self.client_handle.set_activity(Activity::IdleInTransaction);
            ready!(self.poll_read(cx))?;
        }
    }

    fn out(&mut self) -> &mut BytesMut {
        Self::out(self)
    }

    fn is_full(&self) -> bool {
        self.channel.outbox.len() >= FULL_BYTES
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Self::poll_flush(self, cx)
    }

    fn poll_disconnect(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        Self::poll_disconnect(self, cx)
    }
}
