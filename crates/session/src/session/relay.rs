//! The fast path: a statement for one shard goes out as the client wrote it, and its replies come back undecoded.

mod held;

use std::future::poll_fn;
use std::task::{Poll, ready};

use bytes::BufMut;

pub(super) use self::held::{Held, PortalSource, Sent};
use super::Session;
use crate::portal::{BoundStatement, PortalState, Relayed};
use crate::prepared::Prepared;
use crate::socket::FULL_BYTES;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Format;
use shardwire_base::wire::frontend::Formats;
use shardwire_catalog::{Effects, OidMap};
use shardwire_cluster::connection::{ReplyAction, Request, StatementKey, StatementName};
use shardwire_txn::commit::unknown_outcome;
use shardwire_txn::participant::Participant;

impl Session {
    /// Joins this shard, or any, and makes it the one whose replies are relayed.
    #[inline]
    pub(super) async fn relay_to(&mut self, shard: Option<ShardId>, access: Access) -> Result<&mut Participant> {
        let shard = shard.or(self.batch.relaying);
        if shard != self.batch.relaying && self.is_owed_replies() {
            Box::pin(self.drain()).await?;
        }
        let shard = match shard {
            Some(shard) => self.socket.unless_gone(self.txn.join_one(shard, access)).await?.shard(),
            None => Box::pin(self.socket.unless_gone(self.txn.join_any(access))).await?,
        };
        self.batch.relaying = Some(shard);
        self.meter.relayed(shard);
        self.txn.participant(shard)
    }

    fn relay_participant(&self) -> Option<&Participant> {
        self.txn.participants().iter().find(|participant| Some(participant.shard()) == self.batch.relaying)
    }

    #[inline]
    pub(super) fn is_owed_replies(&self) -> bool {
        self.relay_participant().is_some_and(|participant| participant.is_busy())
    }

    pub(super) fn has_lost_relay(&self) -> bool {
        self.relay_participant().is_some_and(|participant| participant.loss().is_some())
    }

    /// Passes on all that the relayed shard owes the client, no faster than the client reads.
    #[inline]
    pub(super) async fn drain(&mut self) -> Result<()> {
        let Some(shard) = self.batch.relaying else { return Ok(()) };
        let (participant, socket) = (self.txn.participant(shard)?, &mut self.socket);
        poll_fn(|cx| {
            while participant.is_busy() {
                match participant.poll_relay(cx, socket.out(), FULL_BYTES)? {
                    Poll::Pending => return socket.poll_disconnect(cx).map(Err),
                    Poll::Ready(()) if participant.is_busy() => ready!(socket.poll_flush(cx))?,
                    Poll::Ready(()) => {}
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Sends a reply that the router made itself, after any replies that the relayed shard still owes.
    #[inline]
    pub(super) fn reply(&mut self, frame: &'static [u8]) -> Result<()> {
        match self.batch.relaying {
            Some(shard) if self.is_owed_replies() => self.txn.participant(shard)?.queue_fake_reply(frame),
            _ => self.socket.out().put_slice(frame),
        }
        Ok(())
    }

    /// Turns the error into "outcome unknown" if the shard was lost while it may have been committing a write.
    pub(super) fn mark_in_doubt(&self, error: Error) -> Error {
        match self.relay_participant() {
            Some(participant) if participant.may_have_written && participant.loss().is_some() => {
                unknown_outcome(participant.shard_name(), &error)
            }
            _ => error,
        }
    }

    /// Sends a simple query to the shard that is being relayed, and passes on its replies.
    #[inline]
    pub(super) async fn relay_query(&mut self, shard: ShardId, sql: &str) -> Result<()> {
        self.txn.participant(shard)?.autocommit(sql);
        self.hand_over_statement_timer().await;
        self.drain().await.map_err(|error| if self.txn.in_block() { error } else { self.mark_in_doubt(error) })
    }

    /// Relays a Bind, behind a Parse if the connection lacks the statement.
    #[inline]
    pub(super) async fn relay_bind(
        &mut self,
        shard: ShardId,
        portal: &[u8],
        bound: &BoundStatement,
        key: Option<StatementKey>,
        action: ReplyAction,
    ) -> Result<Relayed> {
        let prepared = &*bound.prepared;
        let request = Request {
            sql: prepared.statement().text,
            types: prepared.types(),
            parameters: &bound.parameters,
            result_formats: &bound.formats,
        };
        let source = match key {
            Some(key) => {
                if !self.txn.participant(shard)?.has_prepared(key) {
                    Box::pin(self.prepare_on(shard, key, prepared, &request)).await?;
                }
                StatementName::Shared(key)
            }
            None => {
                let participant = self.txn.participant(shard)?;
                let owed = std::mem::take(&mut self.batch.parse_owed);
                if owed || !participant.has_unnamed(prepared.serial) {
                    let action = if owed { ReplyAction::Keep } else { ReplyAction::Swallow };
                    participant.parse_unnamed(request.sql, request.types, Some(prepared.serial), action);
                }
                StatementName::Unnamed
            }
        };
        self.txn.participant(shard)?.bind(portal, source, &request, action);
        Ok(Relayed {
            shard,
            formats: self.formats_to_translate(shard, bound),
            session_effects: None,
            incidental: false,
            chosen_by: None,
        })
    }

    /// Prepares the statement on a shard, and waits for its description before anything runs. Rows with other columns
    /// than the client was told of must not reach it.
    async fn prepare_on(
        &mut self,
        shard: ShardId,
        key: StatementKey,
        prepared: &Prepared,
        request: &Request<'_>,
    ) -> Result<()> {
        self.drain().await?;
        let preparing = self.txn.participant(shard)?.prepare(key, request, |now| prepared.check_unchanged(now));
        self.socket.unless_gone(preparing).await
    }

    fn formats_to_translate(&self, shard: ShardId, bound: &BoundStatement) -> Formats {
        let may_embed = |oids: &OidMap| match bound.prepared.description() {
            Some(description) => description.columns.iter().flatten().any(|column| oids.embeds_oids(column.type_oid)),
            None => true,
        };
        let needed = bound.formats.contains(&Format::Binary) && self.txn.catalog().oids(shard).is_some_and(may_embed);
        if needed { bound.formats.clone() } else { Formats::new() }
    }

    /// A portal that has yet to run needs its connection, even if it will leave nothing there.
    pub(super) fn keep_participants_of_portals(&mut self) -> Result<()> {
        for portal in self.portals.all() {
            if let PortalState::Relayed(Relayed { shard, incidental: true, .. }) = portal.state {
                self.txn.participant(shard)?.expect(&Effects::default());
            }
        }
        Ok(())
    }
}
