//! Side queries: the router's own queries under the client's settings, which join no new shard to the transaction.

use super::Transaction;
use super::joining::is_connection_failure;
use crate::participant::Participant;
use crate::settings::SettingsSync;
use crate::snapshot::Stamps;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::Description;
use shardwire_cluster::connection::{Connection, Reply, ReplyAction};
use shardwire_cluster::pool::Lane;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SideQuery {
    ReadOnly,
    /// It changes the connection, so it is asked in a block that is rolled back.
    RolledBack,
    /// Like `RolledBack`, but the query applies the settings that it needs by itself.
    OwnSettings,
}

impl Transaction {
    pub async fn describe(&mut self, sql: &str, types: &[u32]) -> Result<Description> {
        let (_, replies) = self.ask(|connection| connection.ask_description(sql, types)).await?;
        description_in(replies)
    }

    /// Like [`Self::describe`], and then takes over any migration that the description had to wait for.
    pub async fn describe_for_plan(&mut self, sql: &str, types: &[u32]) -> Result<Description> {
        let ask = |connection: &mut Connection| {
            connection.ask_description(sql, types);
            Stamps::ask(connection);
        };
        let (shard, replies) = self.ask(ask).await?;
        self.is_schema_current(Some(&Stamps::in_replies(shard, &replies)?)).await?;
        description_in(replies)
    }

    /// Like [`Self::describe`], but text that Postgres rejects gives `None` and does not fail the transaction.
    pub async fn try_describe(&mut self, sql: &str, types: &[u32]) -> Result<Option<Description>> {
        let mut guarded = None;
        if !self.participants.is_empty() {
            self.participants.open_blocks();
            guarded = Some(self.ask(|connection| connection.run("SAVEPOINT shardwire_describe")).await?.0);
        }
        let described = self.describe(sql, types).await;
        if let Some(shard) = guarded {
            let connection = self.connection(shard)?;
            connection.query("ROLLBACK TO shardwire_describe; RELEASE shardwire_describe", ReplyAction::Swallow);
            connection.settle().await?;
        }
        match described {
            Err(error) if error.code().starts_with("42") => Ok(None),
            described => described.map(Some),
        }
    }

    /// Returns the replies to the requests that `ask` queues. Their effects are rolled back, unless they ran on a
    /// connection that has joined the transaction.
    pub async fn try_out(&mut self, ask: impl Fn(&mut Connection)) -> Result<Vec<Reply>> {
        self.side_query(SideQuery::RolledBack, ask).await.map(|(_, replies)| replies)
    }

    /// Like [`Self::try_out`] between transactions, but the client's settings are not applied to the connection first.
    pub(super) async fn try_on_any_settings(&mut self, ask: impl Fn(&mut Connection)) -> Result<Vec<Reply>> {
        self.side_query(SideQuery::OwnSettings, ask).await.map(|(_, replies)| replies)
    }

    /// The replies to what `ask` queues, which must change nothing, and the shard that gave them.
    pub async fn ask(&mut self, ask: impl Fn(&mut Connection)) -> Result<(ShardId, Vec<Reply>)> {
        self.side_query(SideQuery::ReadOnly, ask).await
    }

    /// Like [`Self::ask`], for a question that any shard can answer. `shard` does, unless the transaction holds only
    /// others.
    pub async fn ask_near(&mut self, shard: ShardId, ask: impl Fn(&mut Connection)) -> Result<Vec<Reply>> {
        let held = self.participants.iter().map(Participant::shard).min_by_key(|&held| held != shard);
        let Some(held) = held else { return Ok(self.borrow(shard, SideQuery::ReadOnly, &ask).await?.1) };
        let participant = self.join_one(held, Access::Read).await?;
        ask(participant);
        participant.replies().await
    }

    /// Like [`Self::ask`], for a question that only this shard can answer.
    pub async fn ask_shard(&mut self, shard: ShardId, ask: impl Fn(&mut Connection)) -> Result<Vec<Reply>> {
        if self.held().contains(shard) {
            return self.ask_near(shard, ask).await;
        }
        Ok(self.borrow(shard, SideQuery::ReadOnly, &ask).await?.1)
    }

    async fn side_query(&mut self, kind: SideQuery, ask: impl Fn(&mut Connection)) -> Result<(ShardId, Vec<Reply>)> {
        // Only the home shard knows the client's temporary tables.
        if !self.participants.is_empty() && self.client.has_private_catalog() {
            self.join_one(ShardId::HOME, Access::Read).await?;
        }
        if let Some(shard) = self.participants.first().map(Participant::shard) {
            let participant = self.join_one(shard, Access::Read).await?;
            ask(participant);
            return Ok((shard, participant.replies().await?));
        }
        let mut attempts = self.topology().shards.len();
        loop {
            let shard = self.any_shard();
            attempts = attempts.saturating_sub(1);
            match self.borrow(shard, kind, &ask).await {
                Err(error) if attempts > 0 && is_connection_failure(&error) => {}
                // What was installed on the home shard alone, such as an extension, can still be used there.
                Err(error)
                    if shard != ShardId::HOME
                        && matches!(
                            &*error.code(),
                            sqlstate::UNDEFINED_TABLE | sqlstate::UNDEFINED_FUNCTION | sqlstate::UNDEFINED_OBJECT
                        ) =>
                {
                    let at_home = self.borrow(ShardId::HOME, kind, &ask).await;
                    return at_home.map_err(|other| if is_connection_failure(&other) { error } else { other });
                }
                outcome => return outcome,
            }
        }
    }

    /// Runs a side query in one round trip, on a connection that is released right afterwards.
    async fn borrow(
        &mut self,
        shard: ShardId,
        kind: SideQuery,
        ask: &impl Fn(&mut Connection),
    ) -> Result<(ShardId, Vec<Reply>)> {
        let exhausted = self
            .participants
            .pool(&self.cluster, shard.into(), Lane::Main)?
            .is_exhausted(self.database().config().pool_size);
        let (sync, begin) = match kind {
            SideQuery::ReadOnly => (SettingsSync::Current, None),
            SideQuery::RolledBack => (SettingsSync::Current, Some("BEGIN")),
            SideQuery::OwnSettings => (SettingsSync::Any, Some("BEGIN ISOLATION LEVEL READ COMMITTED")),
        };
        let mut participant =
            self.take_connection(shard.into(), if exhausted { Lane::Spare } else { Lane::Main }, sync).await?;
        self.client.prepare_sequences(&mut participant, self.cluster.catalog());
        if begin.is_some() {
            self.participants.replay_block(&mut participant, &self.block, begin);
            ask(&mut participant);
            participant.query("ROLLBACK", ReplyAction::Swallow);
        } else {
            ask(&mut participant);
            participant.sync();
        }
        let replies = participant.replies().await;
        participant.roll_back().await;
        self.participants.park_or_release(participant).and(replies).map(|replies| (shard, replies))
    }
}

fn description_in(replies: Vec<Reply>) -> Result<Description> {
    let mut replies = replies.into_iter();
    match (replies.next(), replies.next()) {
        (Some(Reply::ParameterTypes(parameter_types)), Some(Reply::Columns(columns))) => {
            Ok(Description { parameter_types, columns })
        }
        _ => Err(Error::protocol("a shard sent an unexpected description")),
    }
}
