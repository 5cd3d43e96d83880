//! Relays a write that may change a key which holds across shards. Its replies are held back until the other shards
//! agree, so that a violation takes their place as it does in Postgres.

use std::future::poll_fn;
use std::task::Poll;

use bytes::{BufMut, Bytes, BytesMut};

use crate::session::Session;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend::Status;
use shardwire_base::wire::{HEADER_BYTES, Reader, backend, frame_length, utf8};
use shardwire_catalog::Effects;
use shardwire_cluster::connection::ReplyAction;
use shardwire_engine::keys::Pending;

/// Beyond this, returned rows go on to the client, and an error would follow them.
const MOST_HELD_BYTES: usize = 1 << 20;

impl Session {
    pub(in crate::session) async fn relay_checked_query(
        &mut self,
        shard: ShardId,
        sql: &str,
        effects: &Effects,
    ) -> Result<Option<String>> {
        let connection = self.txn.connection(shard)?;
        if connection.status() == Status::Idle {
            connection.begin("BEGIN");
        }
        connection.query(sql, ReplyAction::Keep);
        self.relay_checked(shard, effects).await
    }

    /// Takes the replies to the statement that was queued last on `shard`, which must not commit by itself. Returns its
    /// command tag, unless its portal is suspended.
    pub(in crate::session) async fn relay_checked(
        &mut self,
        shard: ShardId,
        effects: &Effects,
    ) -> Result<Option<String>> {
        Pending::ask(self.txn.connection(shard)?);
        let mut held = Vec::new();
        let read = self.hold_replies(shard, &mut held).await;
        if read.as_ref().is_err_and(|error| !error.is_fatal()) {
            // After an error the question about the outbox fails too, which the client must not hear of.
            _ = self.txn.connection(shard)?.settle().await;
        }
        let outcome = match read {
            Ok(()) => self.check_held(shard, effects, &mut held).await,
            Err(error) => Err(error),
        };
        held.iter().for_each(|frame| self.socket.out().put_slice(frame));
        self.socket.pass(self.txn.take_notices());
        outcome
    }

    async fn hold_replies(&mut self, shard: ShardId, held: &mut Vec<Bytes>) -> Result<()> {
        let (connection, socket) = (self.txn.connection(shard)?, &mut self.socket);
        let mut buffer = BytesMut::new();
        loop {
            let read = poll_fn(|cx| match connection.poll_relay(cx, &mut buffer, MOST_HELD_BYTES) {
                Poll::Pending => socket.poll_disconnect(cx).map(Err),
                ready => ready,
            });
            let read = read.await;
            while let Some(length) = frame_length(&buffer)?.filter(|&length| length <= buffer.len()) {
                held.push(buffer.split_to(length).freeze());
            }
            if read.is_err() || !connection.is_busy() {
                return read;
            }
            // The last three may be the statement's tag and the answer about the outbox.
            let kept = held.iter().enumerate().rev().filter(|(_, frame)| frame[0] != b'N').nth(2);
            held.drain(..kept.map_or(0, |(at, _)| at)).for_each(|frame| socket.out().put_slice(&frame));
            socket.flush().await?;
        }
    }

    /// Leaves in `held` what the client is to get before the tag or the error.
    async fn check_held(&mut self, shard: ShardId, effects: &Effects, held: &mut Vec<Bytes>) -> Result<Option<String>> {
        let mut take_last = || held.iter().rposition(|frame| frame[0] != b'N').map(|at| held.remove(at));
        let (Some(_), Some(row), Some(ending)) = (take_last(), take_last(), take_last()) else {
            return Err(Error::protocol(format!("shard {shard} did not answer a write in full")));
        };
        let pending = Pending::read(shard, &backend::row_text(&row)?)?;
        if let Err(error) = self.socket.unless_gone(pending.settle(effects, &mut self.txn)).await {
            let own = held.iter().rposition(|frame| !matches!(frame[0], b'D' | b'N')).map_or(0, |at| at + 1);
            let notices: Vec<_> = held.drain(own..).filter(|frame| frame[0] == b'N').collect();
            held.extend(notices);
            return Err(error);
        }
        if ending[0] != b'C' {
            held.push(ending);
            return Ok(None);
        }
        Ok(Some(utf8(Reader(&ending[HEADER_BYTES..]).cstr()?)?.to_owned()))
    }
}
