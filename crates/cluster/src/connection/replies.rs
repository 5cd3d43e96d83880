//! Matches a shard's frames to the requests that await them. `examine` alone decides what becomes of a frame.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::{Awaited, BatchState, Connection, CopyState, ReplyAction, Sent, SequenceOwner, TransactionMarks};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::{self, Status};
use shardwire_base::wire::{Column, Description, HEADER_BYTES, Reader, frame_length, frontend, utf8};

/// Notices past this many in one statement are dropped, since the router holds them until it can send them.
const MOST_NOTICES: usize = 100_000;
/// How much a flush reads ahead so that a shard which is itself blocked on writing goes on reading.
const READ_AHEAD_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub enum Reply {
    ParameterTypes(Vec<u32>),
    /// `None` for a statement that returns no rows.
    Columns(Option<Vec<Column>>),
    /// A whole `DataRow` frame.
    Row(Bytes),
    Complete(String),
    Suspended,
    /// A whole `CopyInResponse` frame.
    CopyIn(Bytes),
    /// A whole `CopyOutResponse`, `CopyData` or `CopyDone` frame.
    CopyOut(Bytes),
}

impl Reply {
    /// The rows among `replies`, which are in text format.
    pub fn text_rows(replies: &[Self]) -> Result<Vec<Vec<Option<String>>>> {
        let rows = replies.iter().filter_map(|reply| if let Self::Row(row) = reply { Some(row) } else { None });
        rows.map(|row| backend::row_text(row)).collect()
    }
}

/// The result of one statement, as text.
#[derive(Debug, Default)]
pub struct Answer {
    pub rows: Vec<Vec<Option<String>>>,
    pub tag: String,
}

impl Answer {
    /// The first column of the first row.
    pub fn value(&self) -> Option<&str> {
        self.rows.first()?.first()?.as_deref()
    }
}

enum Next {
    /// Nothing is awaited.
    Idle,
    /// The inbox holds no whole frame.
    Incomplete,
    MadeUp(&'static [u8]),
    /// This many bytes at the front of the inbox are a frame to keep.
    Frame(usize),
}

/// Whether this is the tag of an `INSERT`, `UPDATE`, `DELETE` or `MERGE` that found a row.
fn counts_changed_rows(tag: &[u8]) -> bool {
    matches!(tag, [b'I' | b'U' | b'D' | b'M', .., b'0'..=b'9', 0])
        && !tag.starts_with(b"MOVE")
        && !tag.ends_with(b" 0\0")
}

impl Connection {
    /// The next reply that is kept. After an error, the later requests up to the next Sync are dropped, as Postgres
    /// drops them, and a Sync is queued if there is none.
    pub async fn reply(&mut self) -> Result<Reply> {
        poll_fn(|cx| self.poll_reply(cx)).await
    }

    pub fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Reply>> {
        let reply = ready!(self.poll_next(cx))?;
        Poll::Ready(reply.ok_or_else(|| Error::internal("a reply is awaited for nothing that was sent")))
    }

    /// Reads the rows and the tag of the next statement.
    pub async fn answer(&mut self) -> Result<Answer> {
        let mut rows = Vec::new();
        loop {
            match self.reply().await? {
                Reply::Row(row) => rows.push(backend::row_text(&row)?),
                Reply::Complete(tag) => return Ok(Answer { rows, tag }),
                Reply::Columns(_) => {}
                _ => return Err(self.lose("it sent an unexpected reply")),
            }
        }
    }

    /// Reads the answer to [`Self::ask_description`].
    pub async fn description(&mut self) -> Result<Description> {
        match (self.reply().await?, self.reply().await?) {
            (Reply::ParameterTypes(parameter_types), Reply::Columns(columns)) => {
                Ok(Description { parameter_types, columns })
            }
            _ => Err(self.lose("it sent an unexpected description")),
        }
    }

    /// How many kept notices have not been taken yet.
    pub fn notice_count(&self) -> usize {
        self.notices.len()
    }

    /// Whether a kept notice may have come since [`Self::notice_count`] gave `count`.
    pub fn has_notices_beyond(&self, count: usize) -> bool {
        self.notices.len() > count || count == MOST_NOTICES
    }

    /// Drops the notices that have come since [`Self::notice_count`] gave `count`.
    pub fn drop_notices_beyond(&mut self, count: usize) {
        self.notices.truncate(count);
    }

    /// Reads all outstanding replies, and returns those that are kept.
    pub async fn replies(&mut self) -> Result<Vec<Reply>> {
        let mut replies = Vec::new();
        while let Some(reply) = poll_fn(|cx| self.poll_next(cx)).await? {
            replies.push(reply);
        }
        Ok(replies)
    }

    /// Reads and drops all outstanding replies, failing any COPY. Returns the first error among them.
    pub async fn settle(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        loop {
            if self.copy == CopyState::In {
                self.copy_fail("the statement failed");
            }
            match poll_fn(|cx| self.poll_next(cx)).await {
                Ok(Some(_)) => {}
                Ok(None) => return outcome,
                Err(error) if self.loss().is_some() => return outcome.and(Err(error)),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
    }

    /// Writes what is queued, and has the shard answer it without waiting for a Sync.
    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|cx| {
            while self.poll_push(cx)?.is_pending() {
                if self.channel.inbox.len() > READ_AHEAD_BYTES {
                    return Poll::Pending;
                }
                ready!(self.poll_read(cx))?;
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Waits until the shard has sent something, and leaves that unread.
    pub async fn has_answered(&mut self) -> Result<()> {
        while !self.drop_unread()? || self.channel.inbox.is_empty() {
            poll_fn(|cx| self.poll_exchange(cx)).await?;
        }
        Ok(())
    }

    /// Moves kept frames to `out` as they are, until none is awaited or `out` holds `enough` bytes.
    pub fn poll_relay(&mut self, cx: &mut Context<'_>, out: &mut BytesMut, enough: usize) -> Poll<Result<()>> {
        while out.len() < enough {
            match self.next_kept()? {
                Next::Idle => break,
                Next::Incomplete => ready!(self.poll_exchange(cx))?,
                Next::MadeUp(reply) => out.put_slice(reply),
                Next::Frame(length) => {
                    let length = self.run_of_rows(length);
                    out.put_slice(&self.channel.inbox[..length]);
                    self.channel.inbox.advance(length);
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Extends `length` over the complete `DataRow` frames that follow a kept row, so that they are relayed in one
    /// copy.
    fn run_of_rows(&self, mut length: usize) -> usize {
        let inbox = &self.channel.inbox[..];
        if inbox[0] == b'D' && !self.translation.rewrites_rows() {
            while let rest @ [b'D', ..] = &inbox[length..]
                && let Ok(Some(row)) = frame_length(rest)
                && row <= rest.len()
            {
                length += row;
            }
        }
        length
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Reply>>> {
        loop {
            let frame = match self.next_kept()? {
                Next::Idle => return Poll::Ready(Ok(None)),
                Next::Incomplete => {
                    ready!(self.poll_exchange(cx))?;
                    continue;
                }
                Next::MadeUp(_) => continue,
                Next::Frame(length) => self.channel.inbox.split_to(length).freeze(),
            };
            let mut body = Reader(&frame[HEADER_BYTES..]);
            return Poll::Ready(Ok(Some(match frame[0] {
                b'D' => Reply::Row(frame),
                b'C' => Reply::Complete(utf8(body.cstr()?)?.to_owned()),
                b'I' => Reply::Complete(String::new()),
                b's' => Reply::Suspended,
                b't' => Reply::ParameterTypes(body.oids()?),
                b'T' => Reply::Columns(Some(backend::columns(body.0)?)),
                b'n' => Reply::Columns(None),
                b'G' => Reply::CopyIn(frame),
                b'H' | b'd' | b'c' => Reply::CopyOut(frame),
                b'N' if self.notices.len() < MOST_NOTICES => {
                    self.notices.push(Bytes::copy_from_slice(&frame));
                    continue;
                }
                _ => continue,
            })));
        }
    }

    fn next_kept(&mut self) -> Result<Next> {
        loop {
            let Some(&awaited) = self.awaited.front() else {
                return self.loss().map_or(Ok(Next::Idle), |error| Err(error.clone()));
            };
            if let Sent::Nothing(reply) = awaited.sent {
                self.awaited.pop_front();
                return Ok(Next::MadeUp(reply));
            }
            if !self.drop_unread()? {
                return Ok(Next::Incomplete);
            }
            let length = match frame_length(&self.channel.inbox) {
                Ok(Some(length)) if length <= self.channel.inbox.len() => length,
                Ok(_) => return Ok(Next::Incomplete),
                Err(error) => return Err(self.lose(error)),
            };
            match self.examine(awaited, length)? {
                ReplyAction::Keep => return Ok(Next::Frame(length)),
                ReplyAction::Swallow => self.channel.inbox.advance(length),
            }
        }
    }

    /// Updates the connection's state for the first frame of the inbox, which answers `awaited`, and decides whether to
    /// keep it.
    fn examine(&mut self, awaited: Awaited, length: usize) -> Result<ReplyAction> {
        if self.follows_sequences() && !self.sequences.follow(&self.channel.inbox[..length], awaited.action) {
            self.sequence_owner = SequenceOwner::Unknown;
        }
        let frame = &mut self.channel.inbox[..length];
        let tag = frame[0];
        match tag {
            b'Z' if awaited.sent == Sent::Preface => _ = self.awaited.pop_front(),
            b'E' if awaited.sent == Sent::Preface && !Error::from_body(&frame[HEADER_BYTES..]).is_fatal() => {}
            b'D' if !self.translation.rewrites_rows() => {}
            b'D' | b'T' | b't' => _ = self.translation.rewrite(frame),
            b'C' => {
                self.marks.has_changed_rows |= counts_changed_rows(&frame[HEADER_BYTES..]);
                self.translation.forget_columns();
            }
            b's' | b'n' | b'2' => self.translation.forget_columns(),
            b'G' => self.copy = CopyState::In,
            b'E' => {
                let error = Error::from_body(&frame[HEADER_BYTES..]);
                if awaited.sent == Sent::Committed && !error.is_fatal() {
                    return Ok(ReplyAction::Swallow);
                }
                self.channel.inbox.advance(length);
                return Err(self.fail(awaited, error));
            }
            b'Z' => {
                self.status = Status::decode(&frame[HEADER_BYTES..]).map_err(|error| self.lose(error))?;
                self.finish_sync(awaited)?;
                return Ok(ReplyAction::Swallow);
            }
            // The router reports settings to clients itself. It may not have expected this change, so the settings are
            // now unknown.
            b'S' => {
                self.settings = None;
                return Ok(ReplyAction::Swallow);
            }
            // Only a LISTEN inside a function can cause a notification here, and the next client must not inherit that
            // LISTEN.
            b'A' => {
                self.close_after_use();
                return Ok(ReplyAction::Swallow);
            }
            _ => {}
        }
        if let (Sent::Step | Sent::Close | Sent::SharedBind, b'1' | b'2' | b'3')
        | (Sent::Describe, b'T' | b'n')
        | (Sent::Execute, b'C' | b'I' | b's') = (awaited.sent, tag)
        {
            self.awaited.pop_front();
        } else if let (Sent::Autocommit, b'C', Some(front)) = (awaited.sent, tag, self.awaited.front_mut()) {
            front.sent = Sent::Committed;
        }
        Ok(awaited.action)
    }

    fn finish_sync(&mut self, awaited: Awaited) -> Result<()> {
        if !awaited.sent.ends_with_ready() {
            return Err(self.lose("it was ready before it had answered"));
        }
        self.awaited.pop_front();
        if self.status == Status::Idle {
            self.own_portal_open &= !self.awaited.is_empty();
            self.marks = TransactionMarks::default();
        }
        Ok(())
    }

    fn fail(&mut self, awaited: Awaited, error: Error) -> Error {
        if error.is_fatal() {
            let lost = self.lose(error.message());
            // The server's own code tells a shutdown from a timeout.
            return lost.with_field(b'C', error.code());
        }
        // A demoted server also raises the read-only error, and only a new connection finds the writable server. A
        // shared statement whose result type has changed would go on failing for clients that prepare it afresh.
        // Other errors of a Bind have that code too, and for them the new connection is merely wasted.
        if error.code() == sqlstate::READ_ONLY_SQL_TRANSACTION
            || (awaited.sent == Sent::SharedBind && error.code() == sqlstate::FEATURE_NOT_SUPPORTED)
        {
            self.close_after_use();
        }
        self.copy = CopyState::Off;
        self.prepared.unnamed = None;
        self.prepared.own.clear();
        self.own_portal_open = true;
        self.translation.forget_columns();
        if !awaited.sent.ends_with_ready() {
            // Postgres now skips every message up to a Sync.
            let skipped = self.awaited.iter().take_while(|later| later.sent != Sent::Sync).count();
            self.awaited.drain(..skipped);
            if self.awaited.is_empty() {
                self.sync();
            }
        }
        error
    }

    /// Reads more, writing meanwhile: either side may be blocked until the other reads.
    fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        _ = self.poll_push(cx)?;
        self.poll_read(cx)
    }

    fn poll_push(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(error) = self.loss() {
            return Poll::Ready(Err(error.clone()));
        }
        if self.batch == BatchState::Unflushed {
            self.channel.outbox.put_slice(frontend::FLUSH);
            self.batch = BatchState::Flushed;
        }
        self.channel.poll_write(cx).map_err(|error| self.lose(error))
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self.channel.poll_read(cx) {
            Poll::Pending if self.remote.poll_severed(cx) => Poll::Ready(Err(self.lose("it stopped answering"))),
            read => read.map_err(|error| self.lose(error)),
        }
    }
}
