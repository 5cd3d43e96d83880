//! Joins shards to a transaction: in shard order, and with a limit on every wait.

use super::{Transaction, Upcoming};
use crate::participant::Participant;
use crate::settings::SettingsSync;
use crate::snapshot::BeforeSnapshot;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::pool::Lane;
use shardwire_cluster::target::Target;

impl Transaction {
    /// Readies one connection. Outside a block no `BEGIN` is sent, so a lone statement commits with its own Sync.
    #[inline]
    pub async fn join_one(&mut self, target: impl Into<Target>, access: Access) -> Result<&mut Participant> {
        let target = target.into();
        if self.owes_snapshots() {
            Box::pin(self.use_shards(&ShardSet::default(), Upcoming::default())).await?;
        }
        self.join_for(target, access).await?;
        if !self.seen.is_current(target.shard) {
            self.turn_to(target.shard).await?;
        }
        self.participants.get(target)
    }

    /// Like [`Self::join_one`], for requests that read no rows and so need not wait for commits.
    #[inline]
    pub(super) async fn join_for(&mut self, target: impl Into<Target>, access: Access) -> Result<&mut Participant> {
        let target = target.into();
        self.cancel_handle().check()?;
        match self.snapshot.before {
            BeforeSnapshot::None => {}
            BeforeSnapshot::Running => return self.participants.get(target),
            BeforeSnapshot::Ended => {
                self.snapshot.before = BeforeSnapshot::None;
                self.participants.tag_all();
            }
        }
        let at = match self.participants.position(target) {
            Ok(at) => at,
            Err(_) if self.snapshot.is_on_standbys => {
                return Err(Error::internal("a read on standbys needs a further shard"));
            }
            Err(_) => {
                let mut participant = self.take_connection(target, Lane::Main, SettingsSync::ToBegin).await?;
                self.client.prepare_sequences(&mut participant, self.cluster.catalog());
                self.participants.replay_block(&mut participant, &self.block, self.snapshot.begin);
                self.participants.insert(participant)
            }
        };
        self.check_fence(target.shard)?;
        let participant = &mut self.participants[at];
        participant.translate_by(self.client.catalog(self.cluster.catalog()));
        if participant.applied != Some(self.client.settings().fingerprint) {
            participant.catch_up(self.client.settings());
            // That has reset the settings in which the shard keeps its count.
            self.block.move_watch().into_iter().for_each(|watch| watch.replay(participant));
        }
        self.client.prepare_sequences(participant, self.cluster.catalog());
        participant.may_have_written |= access == Access::Write;
        Ok(participant)
    }

    /// Readies these shards for the router's own requests. Writing opens a block, so that all of it commits or none.
    pub async fn join(&mut self, shards: &ShardSet, access: Access) -> Result<()> {
        for shard in shards.iter() {
            let participant = self.join_for(shard, access).await?;
            participant.keep_for_transaction();
            if access == Access::Write && participant.status() == Status::Idle {
                participant.begin("BEGIN");
            }
        }
        self.turn_to_all(shards).await
    }

    /// Joins these shards without sending them a query, which would take their snapshots.
    pub async fn join_before_snapshot(&mut self, shards: &ShardSet) -> Result<()> {
        if self.can_restart() {
            self.restart_participants().await?;
        }
        for target in shards.iter().map(Target::from) {
            if self.participants.position(target).is_err() {
                let mut participant = self.take_connection(target, Lane::Main, SettingsSync::ToBegin).await?;
                self.block.replay_opening(&mut participant, None);
                self.block.replay_savepoints(&mut participant);
                participant.keep_for_transaction();
                self.participants.insert(participant);
            }
        }
        self.snapshot.before = BeforeSnapshot::Running;
        Ok(())
    }

    /// Takes these shards with no transaction open on them, for statements like `VACUUM`. Use simple queries on them.
    pub async fn join_outside(&mut self, shards: &ShardSet) -> Result<()> {
        if self.in_block() || self.participants.iter().any(|participant| !participant.is_idle()) {
            return Err(Error::new(
                sqlstate::ACTIVE_SQL_TRANSACTION,
                "this statement cannot run inside a transaction block",
            ));
        }
        for target in shards.iter().map(Target::from) {
            if self.participants.position(target).is_err() {
                let participant = self.take_connection(target, Lane::Main, SettingsSync::Current).await?;
                self.participants.insert(participant);
            }
        }
        Ok(())
    }

    /// Joins some shard for a statement that any shard can answer, skipping those that are down.
    pub async fn join_any(&mut self, access: Access) -> Result<ShardId> {
        let mut attempts = self.topology().shards.len();
        loop {
            let shard = self.any_shard();
            attempts = attempts.saturating_sub(1);
            match self.join_one(shard, access).await.map(|_| shard) {
                Err(error) if attempts > 0 && self.participants.is_empty() && is_connection_failure(&error) => {}
                joined => return joined,
            }
        }
    }

    /// A shard that the transaction has used or has a connection to, or else a random one, preferring those that are
    /// reachable and have a free connection.
    pub fn any_shard(&self) -> ShardId {
        self.snapshot.used.iter().next().unwrap_or_else(|| self.participants.any_shard(&self.cluster))
    }

    /// A connection with no transaction open, which has not joined this one.
    #[inline]
    pub(super) fn take_connection(
        &mut self,
        target: Target,
        lane: Lane,
        sync: SettingsSync,
    ) -> impl Future<Output = Result<Participant>> {
        self.participants.take(&self.cluster, &self.client, target, lane, sync)
    }
}

/// Whether the shard, not the statement, was at fault.
pub(super) fn is_connection_failure(error: &Error) -> bool {
    matches!(
        &*error.code(),
        sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION
            | sqlstate::CONNECTION_FAILURE
            | sqlstate::ADMIN_SHUTDOWN
            | sqlstate::CRASH_SHUTDOWN
            | sqlstate::CANNOT_CONNECT_NOW
    ) && !error.is_fatal()
}
