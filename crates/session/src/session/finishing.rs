//! How a batch or a transaction ends: Sync, commit, rollback and errors.

use std::sync::Arc;
use std::task::{Context, Waker};

use bytes::BufMut;

use super::{Phase, Session};
use crate::portal::{Progress, State};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_sql::command::Command;
use shardwire_txn::transaction::{Block, Deferred};

impl Session {
    #[inline]
    pub(super) async fn sync(&mut self) -> Result<()> {
        let commits = self.txn.commits_by_sync();
        if let Some(shard) = self.relaying.filter(|_| commits || self.txn.block() == Block::Explicit) {
            // Behind the statement, so that the whole exchange is one round trip.
            let participant = self.txn.participant(shard)?;
            if participant.is_unsynced() {
                participant.sync();
            }
        }
        self.drain().await.map_err(|error| if commits { self.mark_in_doubt(error) } else { error })?;
        self.end_batch().await?;
        self.announce_ready()
    }

    #[inline]
    pub(super) async fn end_batch(&mut self) -> Result<()> {
        self.relaying = None;
        match self.txn.block() {
            Block::None | Block::Implicit => self.commit().await,
            Block::Explicit => {
                self.keep_participants_of_portals()?;
                self.txn.rest().await
            }
            Block::Failed => Ok(()),
        }
    }

    #[inline]
    pub(super) fn announce_ready(&mut self) -> Result<()> {
        if !Arc::ptr_eq(&self.told, self.txn.settings()) {
            let before = std::mem::replace(&mut self.told, Arc::clone(self.txn.settings()));
            for ((name, value), _) in self.told.reported().zip(before.reported()).filter(|(now, then)| now != then) {
                backend::parameter_status(self.socket.out(), name, value);
            }
        }
        (self.phase, self.turn) = (Phase::Ready, None);
        if self.is_idle() {
            self.queue_notifications(&mut Context::from_waker(Waker::noop()))?;
        }
        backend::ready(self.socket.out(), self.txn.status());
        self.meter.end_request(self.txn.status(), &self.socket);
        Ok(())
    }

    /// The commit itself goes on even if the client leaves.
    #[inline]
    pub(super) async fn commit(&mut self) -> Result<()> {
        self.relaying = None;
        self.meter.committing(self.txn.participants());
        let unfinished_write = |state: &State| {
            matches!(state, State::Distributed(run)
                if run.route.access == Access::Write && matches!(run.progress, Progress::Open(_)))
        };
        if self.portals.all().any(|portal| unfinished_write(&portal.state)) {
            Box::pin(self.finish_runs()).await?;
        }
        let may_listen = self.subscriber.is_some() || !self.txn.deferred().is_empty();
        let notified = may_listen.then(|| Box::new(self.notifying_shards()));
        let committed = match self.txn.deferred() {
            [] => self.txn.commit().await,
            _ => Box::pin(self.commit_with_listens()).await,
        };
        self.portals.end_transaction(committed.is_ok());
        committed?.iter().for_each(|notice| self.socket.out().put_slice(notice));
        // As in Postgres, a listener hears its own notifications before it is told that the server is ready.
        if let Some((subscriber, shards)) = self.subscriber.as_ref().zip(notified) {
            Box::pin(subscriber.catch_up(&shards)).await;
        }
        Ok(())
    }

    fn notifying_shards(&self) -> ShardSet {
        let deferred = self.txn.deferred().iter().any(|action| matches!(action, Deferred::Notify(_)));
        let participants = self
            .txn
            .participants()
            .iter()
            .filter(|participant| participant.may_have_written && (deferred || participant.unpreparable));
        let shards: ShardSet = participants.map(|participant| participant.shard).collect();
        if deferred && shards.is_empty() { ShardSet::one(ShardId::HOME) } else { shards }
    }

    /// Listening starts before the commit, so that nothing notified after it is missed.
    async fn commit_with_listens(&mut self) -> Result<Vec<bytes::Bytes>> {
        let actions = self.txn.deferred().to_vec();
        if actions.iter().all(|action| matches!(action, Deferred::Notify(_) | Deferred::Reconnect)) {
            return self.txn.commit().await;
        }
        let subscriber = self.subscriber.get_or_insert_with(|| self.service.listeners.subscriber());
        let before: Vec<_> = subscriber.channels().map(str::to_owned).collect();
        let mut after = std::collections::BTreeSet::from_iter(before.iter().cloned());
        for action in actions {
            match action {
                Deferred::Listen(channel) => _ = after.insert(channel),
                Deferred::Unlisten(Some(channel)) => _ = after.remove(&channel),
                Deferred::Unlisten(None) => after.clear(),
                Deferred::Notify(_) | Deferred::Reconnect => {}
            }
        }
        let mut listening = Ok(());
        for channel in &after {
            if listening.is_ok() {
                listening = subscriber.listen(channel).await;
            }
        }
        let committed = match listening {
            Ok(()) => self.txn.commit().await,
            Err(error) => self.txn.roll_back().await.and(Err(error)),
        };
        let before = std::collections::BTreeSet::from_iter(before);
        let unwanted = if committed.is_ok() { before.difference(&after) } else { after.difference(&before) };
        unwanted.for_each(|channel| subscriber.unlisten(channel));
        committed
    }

    pub(super) async fn roll_back(&mut self) -> Result<()> {
        self.relaying = None;
        self.portals.end_transaction(false);
        self.txn.roll_back().await
    }

    /// Tells the client of an error and fails its transaction. Returns the error if it is fatal.
    pub(super) async fn fail(&mut self, mut error: Error) -> Result<()> {
        if error.is_fatal() {
            return Err(error);
        }
        // Requests before the one that failed are answered first, and an error among them is the one that counts.
        // A shard's error may be the Parse's own, or one from before it. The router's verdict on a Bind comes after it.
        let is_own = error.field(b'R').is_none();
        self.parse_owed &= error.is_refusal()
            || (is_own
                && matches!(
                    &*error.code(),
                    sqlstate::PROTOCOL_VIOLATION | sqlstate::INVALID_PARAMETER_VALUE | sqlstate::DUPLICATE_CURSOR
                ));
        if let Err(earlier) = self.answer_batch().await
            && (earlier.is_fatal() || !self.has_lost_relay())
        {
            error = earlier;
        }
        if error.is_fatal() {
            return Err(error);
        }
        self.pass_notices();
        let error = self.txn.explain(error);
        self.relaying = None;
        self.txn.fail().await?;
        if self.txn.participants().is_empty() && !self.txn.has_savepoint() {
            match self.txn.block() {
                Block::Failed => self.portals.fail_transaction(),
                _ => self.portals.end_transaction(false),
            }
        }
        self.meter.failed(&error);
        backend::error(self.socket.out(), &error);
        Ok(())
    }

    pub(super) fn pass_notices(&mut self) {
        self.txn.take_notices().for_each(|notice| self.socket.out().put_slice(&notice));
    }

    /// In a failed block Postgres takes nothing but a way out of it.
    #[inline]
    pub(super) fn check_not_failed(&self, command: Option<&Command>) -> Result<()> {
        if self.txn.block() != Block::Failed || command.is_some_and(Command::leaves_failure) {
            return Ok(());
        }
        Err(Error::new(
            sqlstate::IN_FAILED_SQL_TRANSACTION,
            "current transaction is aborted, commands ignored until end of transaction block",
        ))
    }
}
