//! Relays a statement whose replies are held back, because they may not be the last word.
//!
//! A write may change a key that holds across shards. The other shards must agree first, and a violation takes the
//! place of its replies, as it does in Postgres. A look-up by a unique value may have gone to the wrong shard.

use std::future::poll_fn;
use std::task::Poll;

use bytes::{Bytes, BytesMut};

use crate::portal::BoundStatement;
use crate::session::Session;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_base::wire::{Format, HEADER_BYTES, Reader, backend, frame_length, utf8};
use shardwire_catalog::Effects;
use shardwire_cluster::connection::{ReplyAction, StatementKey};
use shardwire_engine::keys::Pending;
use shardwire_engine::local_writes::LocalWrites;
use shardwire_planner::look_up::ROW_IS_ELSEWHERE;
use shardwire_txn::block::BlockState;

const MOST_HELD_BYTES: usize = 1 << 20;

/// How a statement is run on its shard.
#[derive(Clone, Copy)]
pub(in crate::session) enum Sent<'a> {
    Query {
        sql: &'a str,
        shape: u128,
    },
    /// With `source`, the unnamed portal can be bound again.
    Portal {
        name: &'a [u8],
        max_rows: u32,
        formats: &'a [Format],
        source: Option<&'a PortalSource>,
    },
}

/// What a shard's unnamed portal was bound from.
pub(in crate::session) struct PortalSource {
    pub bound: BoundStatement,
    pub key: Option<StatementKey>,
}

/// The frames that the client has yet to get.
#[derive(Default)]
pub(in crate::session) struct Held {
    pub frames: Vec<Bytes>,
    /// The start of a frame that has not been read to its end.
    rest: BytesMut,
    /// Some frames were too many to hold, and have gone to the client.
    has_overflowed: bool,
}

impl Held {
    /// Drops the replies to the statement's run, and keeps those to its Parse, Bind and Describe.
    pub fn retract(&mut self, sent: Sent<'_>) {
        let is_portal = matches!(sent, Sent::Portal { .. });
        self.frames.retain(|frame| is_portal && !matches!(frame[0], b'D' | b'N' | b'C' | b's'));
    }

    /// Whether the statement has said that it needs other shards, which it does before its first row.
    pub fn has_failed_guard(&self) -> bool {
        let mut notices = self.frames.iter().filter(|frame| frame[0] == b'N');
        notices.any(|frame| Error::from_body(&frame[HEADER_BYTES..]).code() == ROW_IS_ELSEWHERE)
    }

    fn take_last(&mut self) -> Option<Bytes> {
        self.frames.iter().rposition(|frame| frame[0] != b'N').map(|at| self.frames.remove(at))
    }

    /// Takes out the command tag, unless the portal is suspended.
    fn take_tag(&mut self) -> Result<Option<String>> {
        let last = self.frames.iter().rposition(|frame| frame[0] != b'N').filter(|&at| self.frames[at][0] == b'C');
        last.map(|at| Ok(utf8(Reader(&self.frames.remove(at)[HEADER_BYTES..]).cstr()?)?.to_owned())).transpose()
    }
}

impl Session {
    /// Runs a write that may change keys across shards. Returns its command tag, unless its portal is suspended.
    pub(in crate::session) async fn relay_checked(
        &mut self,
        shard: ShardId,
        sent: Sent<'_>,
        effects: &Effects,
    ) -> Result<Option<String>> {
        let mut held = Held::default();
        let tag = self.hold_checked(shard, sent, effects, &mut held).await;
        self.release(&mut held);
        tag
    }

    pub(in crate::session) fn release(&mut self, held: &mut Held) {
        self.socket.pass(held.frames.drain(..));
        self.socket.pass(self.txn.take_notices());
    }

    /// Runs a statement that changes no such key, until it ends or `held` is full. In that case the shard is still busy.
    pub(in crate::session) async fn hold_unchecked(
        &mut self,
        shard: ShardId,
        sent: Sent<'_>,
        held: &mut Held,
    ) -> Result<Option<String>> {
        let (commits, syncs) = (self.txn.commits_by_sync(), self.is_sync_next());
        let is_in_block = self.txn.block() == BlockState::Explicit;
        let connection = self.txn.connection(shard)?;
        match sent {
            Sent::Query { sql, .. } => connection.autocommit(sql),
            Sent::Portal { name, max_rows, formats, .. } => {
                connection.execute(name, max_rows, formats, ReplyAction::Keep);
                if syncs && (commits || is_in_block) {
                    connection.sync();
                }
            }
        }
        match self.read_held(shard, held).await {
            Ok(true) => held.take_tag(),
            Ok(false) => Ok(None),
            Err(error) => Err(if self.txn.in_block() { error } else { self.mark_in_doubt(error) }),
        }
    }

    /// Like [`Self::relay_checked`], but leaves in `held` what the client is to get before the tag or the error.
    pub(in crate::session) async fn hold_checked(
        &mut self,
        shard: ShardId,
        sent: Sent<'_>,
        effects: &Effects,
        held: &mut Held,
    ) -> Result<Option<String>> {
        let shape = self.shape_if_repeatable(sent, effects);
        if let Some(shape) = shape.filter(|&shape| self.service.local_writes.stays_local(shape)) {
            match self.commit_unchecked(shard, sent, held).await {
                Err(error) if LocalWrites::needs_other_shards(&error) => {
                    self.service.local_writes.learn(shape, false);
                    self.prepare_second_run(shard, sent, held).await?;
                }
                outcome => return outcome,
            }
        }
        let pending = self.run_with_probe(shard, sent, held).await?;
        shape
            .iter()
            .for_each(|&shape| self.service.local_writes.learn(shape, pending.is_empty() && !held.has_overflowed));
        if let Err(error) = self.socket.unless_gone(pending.settle(effects, &mut self.txn)).await {
            held.frames.retain(|frame| !matches!(frame[0], b'D' | b'C' | b's'));
            return Err(error);
        }
        held.take_tag()
    }

    /// The statement's shape, if it is a transaction by itself and can be run again once that is rolled back.
    fn shape_if_repeatable(&self, sent: Sent<'_>, effects: &Effects) -> Option<u128> {
        let shape = match sent {
            Sent::Query { shape, .. } => shape,
            Sent::Portal { max_rows: 0, source: Some(source), .. }
                if !self.batch.is_pipeline && self.is_sync_next() =>
            {
                source.bound.prepared.statement().shape
            }
            Sent::Portal { .. } => return None,
        };
        (self.txn.commits_by_sync() && effects.clone().left_on_connection().is_empty()).then_some(shape)
    }

    fn is_sync_next(&self) -> bool {
        !self.batch.is_simple_query && self.socket.is_sync_next()
    }

    /// Lets the write commit by itself, which its shard refuses if it has left work for others.
    async fn commit_unchecked(&mut self, shard: ShardId, sent: Sent<'_>, held: &mut Held) -> Result<Option<String>> {
        let tag = self.hold_unchecked(shard, sent, held).await?;
        if !self.is_owed_replies() {
            return Ok(tag);
        }
        self.read_to_end(shard, held).await.map_err(|error| self.mark_in_doubt(error))?;
        held.take_tag()
    }

    async fn prepare_second_run(&mut self, shard: ShardId, sent: Sent<'_>, held: &mut Held) -> Result<()> {
        if held.has_overflowed {
            let message = "the write needs other shards after all, and some of its rows have been returned";
            return Err(Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, message).with_hint("Run it again."));
        }
        held.retract(sent);
        self.txn.connection(shard)?.settle().await?;
        if let Sent::Portal { source: Some(PortalSource { bound, key }), .. } = sent {
            self.relay_bind(shard, b"", bound, *key, ReplyAction::Swallow).await?;
        }
        Ok(())
    }

    /// Runs the write without committing it, and asks what it has left in the outbox.
    async fn run_with_probe(&mut self, shard: ShardId, sent: Sent<'_>, held: &mut Held) -> Result<Pending> {
        let ends_batch =
            self.txn.block() == BlockState::Explicit && (self.batch.is_simple_query || self.is_sync_next());
        let connection = self.txn.connection(shard)?;
        match sent {
            Sent::Query { sql, .. } => {
                if connection.status() == Status::Idle {
                    connection.begin("BEGIN");
                }
                connection.query(sql, ReplyAction::Keep);
            }
            Sent::Portal { name, max_rows, formats, .. } => {
                connection.execute(name, max_rows, formats, ReplyAction::Keep)
            }
        }
        Pending::ask(connection);
        if ends_batch {
            connection.sync();
        }
        if let Err(error) = self.read_to_end(shard, held).await {
            if !error.is_fatal() {
                // After an error the question about the outbox fails too, which the client must not hear of.
                _ = self.txn.connection(shard)?.settle().await;
            }
            return Err(error);
        }
        let (Some(_), Some(row)) = (held.take_last(), held.take_last()) else {
            return Err(Error::protocol(format!("shard {shard} did not answer a write in full")));
        };
        Pending::read(shard, &backend::row_text(&row)?)
    }

    /// Passes on the rows that are too many to hold, so an error may follow them.
    async fn read_to_end(&mut self, shard: ShardId, held: &mut Held) -> Result<()> {
        while !self.read_held(shard, held).await? {
            // The last three may be the statement's tag and the answer about the outbox.
            let kept = held.frames.iter().enumerate().rev().filter(|(_, frame)| frame[0] != b'N').nth(2);
            let kept = kept.map_or(0, |(at, _)| at);
            if held.has_failed_guard() {
                held.frames.extract_if(..kept, |frame| frame[0] == b'D').for_each(drop);
                continue;
            }
            self.socket.pass(held.frames.drain(..kept));
            held.has_overflowed = true;
            self.socket.flush().await?;
        }
        Ok(())
    }

    /// Returns whether the shard has sent all that it owes.
    async fn read_held(&mut self, shard: ShardId, held: &mut Held) -> Result<bool> {
        let (connection, socket) = (self.txn.connection(shard)?, &mut self.socket);
        let read = poll_fn(|cx| match connection.poll_relay(cx, &mut held.rest, MOST_HELD_BYTES) {
            Poll::Pending => socket.poll_disconnect(cx).map(Err),
            ready => ready,
        });
        let read = read.await;
        while let Some(length) = frame_length(&held.rest)?.filter(|&length| length <= held.rest.len()) {
            held.frames.push(held.rest.split_to(length).freeze());
        }
        read.map(|()| !connection.is_busy())
    }
}
