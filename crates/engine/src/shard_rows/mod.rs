//! The rows of one statement on one shard, read only as fast as they are taken.
//!
//! A connection answers in order, so streams on the same shard must be read, paused or finished in the order in
//! which they were opened.

mod together;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use crate::budget::Budget;
use crate::write::moving_rows;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Format;
use shardwire_base::wire::frontend::Subject;
use shardwire_cluster::connection::{Connection, Reply, ReplyAction, Request};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// The size of the first batch, which is small because the size of the rows is not known yet. A paused stream holds one
/// batch in memory.
const FIRST_BATCH_ROWS: usize = 16;
const BATCH_BYTES: usize = 1 << 20;

/// How a statement's rows are fetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    AtOnce,
    /// In batches, since the client may stop or run other statements in between.
    Client,
    /// One at a time, since fetching a row locks it.
    Row,
    /// In large batches, between which the shard is sent rows.
    Exchange,
}

pub struct ShardRows {
    shard: ShardId,
    /// Set if the rows are fetched apart from opening the statement. The connection is free between batches.
    portal: Option<Portal>,
    buffered: VecDeque<Bytes>,
    /// The budget that `buffered` is charged to, until it is empty.
    budget: Option<Budget>,
    batch_bytes: usize,
    pace: Pace,
    /// How many rows the last fetch asked for; 0 is all.
    asked: u32,
    widest_row: usize,
    state: FetchState,
    /// Each request for rows is followed by a question about [moved rows](moving_rows).
    watches_moves: bool,
    /// The state that follows, while the answer to that question is read.
    fetched: Option<FetchState>,
}

struct Portal {
    name: String,
    formats: Vec<Format>,
    /// A function opened it, so only `FETCH` can choose its formats.
    is_cursor: bool,
}

enum FetchState {
    Fetching,
    Suspended,
    Complete(String),
}

impl ShardRows {
    /// Sends the request to a shard that the transaction has joined. With `paced`, the statement takes its snapshot now
    /// but runs only as batches of rows are asked for, and the command tag counts only the last batch.
    pub async fn open(txn: &mut Transaction, shard: ShardId, request: &Request<'_>, paced: bool) -> Result<Self> {
        Self::open_as(None, txn, shard, request, if paced { Pace::Client } else { Pace::AtOnce }).await
    }

    /// Postgres checks rights and picks policies when it opens a portal, so those are `role`'s. The statement then runs
    /// as the client, as the query of a view does.
    pub async fn open_as(
        role: Option<&str>,
        txn: &mut Transaction,
        shard: ShardId,
        request: &Request<'_>,
        pace: Pace,
    ) -> Result<Self> {
        if pace == Pace::AtOnce && role.is_none() {
            txn.connection(shard)?.send(request);
            let rows = Self::new(txn, shard, None, pace);
            return txn.connection(shard)?.flush().await.map(|()| rows);
        }
        let name = txn.new_portal_name();
        as_role(role, txn.connection(shard)?, |connection| connection.open_portal(name.as_bytes(), request));
        Self::of_portal(txn, shard, Portal { name, formats: request.result_formats.to_vec(), is_cursor: false }, pace)
            .await
    }

    /// What tells a portal to run to its end.
    pub fn executor<'a>(txn: &Transaction, name: &'a str, formats: &'a [Format]) -> impl Fn(&mut Connection) + use<'a> {
        let watches_moves = txn.watches_moves();
        move |connection| {
            connection.execute(name.as_bytes(), 0, formats, ReplyAction::Keep);
            if watches_moves {
                moving_rows::ask_about_moves(connection);
            }
        }
    }

    /// The rows of a portal that an [`Self::executor`] runs.
    pub fn executed(txn: &mut Transaction, shard: ShardId, name: &str) -> Self {
        let portal = Portal { name: name.to_owned(), formats: Vec::new(), is_cursor: false };
        Self::new(txn, shard, Some(portal), Pace::AtOnce)
    }

    async fn of_portal(txn: &mut Transaction, shard: ShardId, portal: Portal, pace: Pace) -> Result<Self> {
        let mut rows = Self { state: FetchState::Suspended, ..Self::new(txn, shard, Some(portal), pace) };
        if pace == Pace::AtOnce {
            rows.fetch(txn.connection(shard)?);
        }
        txn.connection(shard)?.flush().await?;
        Ok(rows)
    }

    /// Without a portal, the statement must be the last thing that was queued.
    fn new(txn: &mut Transaction, shard: ShardId, portal: Option<Portal>, pace: Pace) -> Self {
        let watches_moves = txn.watches_moves();
        if watches_moves
            && portal.is_none()
            && let Ok(connection) = txn.connection(shard)
        {
            moving_rows::ask_about_moves(connection);
        }
        Self {
            shard,
            portal,
            buffered: VecDeque::new(),
            budget: None,
            batch_bytes: BATCH_BYTES.min(txn.database().server().gather_bytes_per_statement / 4),
            pace,
            asked: 0,
            widest_row: 0,
            state: FetchState::Fetching,
            watches_moves,
            fetched: None,
        }
    }

    /// Empty if the rows come straight from the statement.
    pub fn portal_name(&self) -> &str {
        self.portal.as_ref().map_or("", |portal| &portal.name)
    }

    /// The next whole `DataRow` frame.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        poll_fn(|cx| self.poll_next(cx, txn)).await
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>, txn: &mut Transaction) -> Poll<Result<Option<Bytes>>> {
        if let Some(row) = self.buffered.pop_front() {
            return Poll::Ready(Ok(Some(row)));
        }
        self.budget = None;
        loop {
            match self.state {
                FetchState::Complete(_) => return Poll::Ready(Ok(None)),
                FetchState::Suspended => self.fetch(txn.connection(self.shard)?),
                FetchState::Fetching => {
                    if let Some(row) = self.note(ready!(txn.connection(self.shard)?.poll_reply(cx))?)? {
                        return Poll::Ready(Ok(Some(row)));
                    }
                }
            }
        }
    }

    /// Waits for the first row or the end. Postgres finishes a write before it sends either.
    pub async fn await_first(&mut self, txn: &mut Transaction) -> Result<()> {
        let first = self.next(txn).await?;
        self.buffered.extend(first);
        Ok(())
    }

    /// Leaves no reply in flight, so that the connection can serve another statement.
    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        while matches!(self.state, FetchState::Fetching) {
            if let Some(row) = self.note(txn.connection(self.shard)?.reply().await?)? {
                self.budget.get_or_insert_with(|| Budget::new(txn)).charge(row.len())?;
                self.buffered.push_back(row);
            }
        }
        Ok(())
    }

    /// Drops the rows that were not taken. Returns the command tag, which is empty if the statement did not end.
    pub async fn finish(mut self, txn: &mut Transaction) -> Result<String> {
        let connection = txn.connection(self.shard)?;
        while matches!(self.state, FetchState::Fetching) {
            self.note(connection.reply().await?)?;
        }
        if let Some(Portal { name, .. }) = &self.portal {
            connection.close(Subject::Portal, name.as_bytes(), ReplyAction::Swallow);
        }
        Ok(if let FetchState::Complete(tag) = self.state { tag } else { String::new() })
    }

    fn fetch(&mut self, connection: &mut Connection) {
        let fitting = self.batch_bytes.checked_div(self.widest_row).unwrap_or(FIRST_BATCH_ROWS);
        self.asked = match self.pace {
            Pace::AtOnce => 0,
            Pace::Row => 1,
            Pace::Client => fitting.clamp(1, 256) as u32,
            Pace::Exchange => fitting.clamp(1, 4096) as u32,
        };
        match &self.portal {
            Some(Portal { name, formats, is_cursor: true }) => {
                let count = if self.asked == 0 { "ALL".into() } else { self.asked.to_string() };
                let sql = format!("FETCH {count} FROM {}", quote::name(name));
                connection.send(&Request { result_formats: formats, ..Request::new(&sql) });
            }
            Some(Portal { name, formats, .. }) => {
                connection.execute(name.as_bytes(), self.asked, formats, ReplyAction::Keep)
            }
            None => {}
        }
        if self.watches_moves {
            moving_rows::ask_about_moves(connection);
        }
        self.state = FetchState::Fetching;
    }

    fn note(&mut self, reply: Reply) -> Result<Option<Bytes>> {
        if let Some(state) = self.fetched.take() {
            self.state = state;
            return if let Reply::Row(_) = reply { Err(moving_rows::moved()) } else { Ok(None) };
        }
        let state = match reply {
            Reply::Row(row) => {
                self.widest_row = self.widest_row.max(row.len());
                return Ok(Some(row));
            }
            Reply::Suspended => FetchState::Suspended,
            Reply::Complete(tag) if self.asked > 0 && tag == format!("FETCH {}", self.asked) => FetchState::Suspended,
            Reply::Complete(tag) => FetchState::Complete(tag),
            _ => return Err(Error::protocol(format!("shard {} sent something other than rows", self.shard))),
        };
        if self.watches_moves {
            self.fetched = Some(state);
        } else {
            self.state = state;
        }
        Ok(None)
    }
}

/// Queues requests that are made under another role, if one is given.
pub fn as_role(role: Option<&str>, connection: &mut Connection, queue: impl FnOnce(&mut Connection)) {
    let Some(role) = role else { return queue(connection) };
    let remember = "pg_catalog.set_config('shardwire.role', pg_catalog.current_setting('role'), true)";
    connection.run(&format!("SELECT {remember}, pg_catalog.set_config('role', {}, true)", quote::literal(role)));
    queue(connection);
    connection.run("SELECT pg_catalog.set_config('role', pg_catalog.current_setting('shardwire.role'), true)");
}
