//! The rows of one statement on one shard, read only as fast as they are taken.
//!
//! A connection answers in order, so streams on the same shard must be read, paused or finished in the order in
//! which they were opened.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::placement::ShardId;
use crate::shard::connection::{Connection, Fate, Reply, Request};
use crate::txn::transaction::Transaction;
use crate::wire::Format;
use crate::wire::frontend::Subject;

/// The most rows that a paused stream holds.
const BATCH_ROWS: u32 = 256;

pub struct ShardRows {
    shard: ShardId,
    /// Set if the stream is paced: it then fetches in batches, and the connection is free between them.
    portal: Option<(String, Vec<Format>)>,
    buffered: VecDeque<Bytes>,
    state: State,
}

enum State {
    Fetching,
    Suspended,
    Complete(String),
}

impl ShardRows {
    /// Sends the request to a shard that the transaction has joined. The tag of a paced stream counts its last batch.
    pub async fn open(txn: &mut Transaction, shard: ShardId, request: &Request<'_>, paced: bool) -> Result<Self> {
        let portal = paced.then(|| (txn.new_portal_name(), request.result_formats.to_vec()));
        let connection = txn.connection(shard)?;
        let mut rows = Self { shard, portal, buffered: VecDeque::new(), state: State::Fetching };
        match &rows.portal {
            Some((name, _)) => connection.open_portal(name.as_bytes(), request),
            None => connection.send(request),
        }
        rows.fetch(connection);
        connection.flush().await?;
        Ok(rows)
    }

    /// The next whole `DataRow` frame.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_next(cx, txn)).await
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>, txn: &mut Transaction) -> Poll<Result<Option<Bytes>>> {
        if let Some(row) = self.buffered.pop_front() {
            return Poll::Ready(Ok(Some(row)));
        }
        loop {
            match self.state {
                State::Complete(_) => return Poll::Ready(Ok(None)),
                State::Suspended => self.fetch(txn.connection(self.shard)?),
                State::Fetching => {
                    if let Some(row) = self.note(ready!(txn.connection(self.shard)?.poll_reply(cx))?)? {
                        return Poll::Ready(Ok(Some(row)));
                    }
                }
            }
        }
    }

    /// Leaves no reply in flight, so that the connection can serve another statement.
    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        while matches!(self.state, State::Fetching) {
            let row = self.note(txn.connection(self.shard)?.reply().await?)?;
            self.buffered.extend(row);
        }
        Ok(())
    }

    /// Drops the rows that were not taken. Returns the command tag, which is empty if the statement did not end.
    pub async fn finish(mut self, txn: &mut Transaction) -> Result<String> {
        let connection = txn.connection(self.shard)?;
        while matches!(self.state, State::Fetching) {
            self.note(connection.reply().await?)?;
        }
        if let Some((name, _)) = &self.portal {
            connection.close(Subject::Portal, name.as_bytes(), Fate::Swallow);
        }
        Ok(if let State::Complete(tag) = self.state { tag } else { String::new() })
    }

    fn fetch(&mut self, connection: &mut Connection) {
        if let Some((name, formats)) = &self.portal {
            connection.execute(name.as_bytes(), BATCH_ROWS, formats, Fate::Keep);
        }
        self.state = State::Fetching;
    }

    fn note(&mut self, reply: Reply) -> Result<Option<Bytes>> {
        match reply {
            Reply::Row(row) => return Ok(Some(row)),
            Reply::Suspended => self.state = State::Suspended,
            Reply::Complete(tag) => self.state = State::Complete(tag),
            _ => return Err(Error::protocol(format!("shard {} sent something other than rows", self.shard))),
        }
        Ok(None)
    }
}
