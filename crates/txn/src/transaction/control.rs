//! `BEGIN`, `SET TRANSACTION` and savepoints: run on the shards that have joined, and recorded for the others.

use super::Transaction;
use crate::block::{BlockState, BlockStep};
use crate::participant::Participant;
use crate::snapshot::Isolation;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Parameter;
use shardwire_sql::quote;

/// How the savepoints of attempts are named, before a number for their depth.
const ATTEMPT: &str = "shardwire_statement_";

/// What a transaction that follows by `AND CHAIN` inherits.
pub struct Modes(Vec<BlockStep>, Option<Isolation>);

impl Transaction {
    /// Makes the coming statements one transaction, as Postgres does with those of one message.
    pub fn begin_implicit(&mut self) {
        if !self.block.is_open() {
            self.block.state = BlockState::Implicit;
            self.participants.open_blocks();
        }
    }

    /// `sql` is the client's `BEGIN`, with its modes.
    pub async fn begin(&mut self, sql: &str, isolation: Option<Isolation>) -> Result<()> {
        if !self.participants.is_empty() {
            self.participants.iter_mut().for_each(|participant| participant.begin(sql));
            Box::pin(self.participants.settle()).await?;
        }
        self.block.record(BlockStep::Begin(sql.to_owned()));
        self.block.state = BlockState::Explicit;
        self.snapshot.isolation = isolation.or(self.snapshot.isolation);
        Ok(())
    }

    /// Runs a `SET TRANSACTION`.
    pub async fn set_mode(&mut self, sql: &str, isolation: Option<Isolation>) -> Result<()> {
        self.run_everywhere(sql).await?;
        self.block.record(BlockStep::Mode(sql.to_owned()));
        self.snapshot.isolation = isolation.or(self.snapshot.isolation);
        Ok(())
    }

    pub async fn set_constraints(&mut self, sql: &str) -> Result<()> {
        // A deferred trigger holds the notifications, and must go on holding them if this statement fires it.
        if self.participants.iter().any(|participant| participant.may_have_written) {
            let mode = "SET LOCAL shardwire.notifications";
            self.run_everywhere(&format!("{mode} = keep; {sql}; {mode} = ''")).await?;
        } else {
            self.run_everywhere(sql).await?;
        }
        self.block.record(BlockStep::Constraints(sql.to_owned()));
        Ok(())
    }

    pub fn constraint_modes(&self) -> impl Iterator<Item = &str> {
        self.block.constraint_modes()
    }

    /// Runs `sql` on every shard that has joined. If none has, a side query checks that the statement is valid.
    async fn run_everywhere(&mut self, sql: &str) -> Result<()> {
        if self.participants.is_empty() {
            // After a query, Postgres no longer lets a transaction change its isolation level.
            let statements = [self.client.has_run_query.then_some("SELECT"), Some(sql)];
            return self
                .try_out(|connection| statements.iter().flatten().for_each(|sql| connection.run(sql)))
                .await
                .map(drop);
        }
        self.participants.open_blocks();
        self.participants.broadcast(sql).await
    }

    pub async fn savepoint(&mut self, name: &str) -> Result<()> {
        self.require_block("SAVEPOINT")?;
        self.participants.broadcast(&format!("SAVEPOINT {}", quote::name(name))).await?;
        self.block.add_savepoint(name, self.client.save());
        Ok(())
    }

    pub async fn release_savepoint(&mut self, name: &str) -> Result<()> {
        self.require_block("RELEASE SAVEPOINT")?;
        self.block.find_savepoint(name)?;
        self.participants.broadcast(&format!("RELEASE {}", quote::name(name))).await?;
        self.block.release_savepoint(name)
    }

    /// Returns the savepoint's serial: portals with a greater one are gone.
    pub async fn roll_back_to(&mut self, name: &str) -> Result<u64> {
        self.require_block("ROLLBACK TO SAVEPOINT")?;
        self.block.find_savepoint(name)?;
        self.roll_back_shards(&format!("ROLLBACK TO {}", quote::name(name))).await?;
        let (serial, saved) = self.block.roll_back_to(name)?;
        self.client.restore(saved);
        Ok(serial)
    }

    /// Sends a rollback to a savepoint, which also undoes the settings that were replayed since.
    async fn roll_back_shards(&mut self, sql: &str) -> Result<()> {
        self.participants.broadcast(sql).await?;
        self.participants.iter_mut().filter(|it| it.settings.is_none()).for_each(Participant::forget_settings);
        Ok(())
    }

    /// Sets a savepoint of the router's own, on the shards that join later too.
    pub(super) fn set_own_savepoint(&mut self, name: &str) {
        self.begin_implicit();
        self.participants.iter_mut().for_each(|participant| participant.run(&format!("SAVEPOINT {name}")));
        self.block.add_savepoint(name, self.client.save());
    }

    /// Rolls back to such a savepoint and ends it, once `stop` has left the shards idle. Returns its serial.
    pub(super) async fn undo_own_savepoint(
        &mut self,
        name: &str,
        stop: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<u64> {
        let state = self.block.state;
        let (serial, saved) = self.block.roll_back_to(name)?;
        self.block.state = state;
        self.client.restore(saved);
        self.block.release_savepoint(name)?;
        stop(self).await?;
        self.roll_back_shards(&format!("ROLLBACK TO {name}; RELEASE {name}")).await.map(|()| serial)
    }

    /// Begins a statement that may have to run again. One of the three functions below must follow.
    pub fn begin_attempt(&mut self) {
        self.set_own_savepoint(&format!("{ATTEMPT}{}", self.attempts() + 1));
    }

    pub fn keep_attempt(&mut self) -> Result<()> {
        let name = self.attempt_name();
        self.forget_attempt()?;
        self.held().iter().try_for_each(|shard| self.release_own_savepoint(shard, &name))
    }

    /// For an attempt whose error fails the transaction.
    pub fn forget_attempt(&mut self) -> Result<()> {
        self.block.release_savepoint(&self.attempt_name())
    }

    pub async fn undo_attempt(&mut self) -> Result<()> {
        let stop = async |txn: &mut Self| txn.participants.settle().await.map(|()| txn.take_notices().for_each(drop));
        self.undo_own_savepoint(&self.attempt_name(), stop).await.map(drop)
    }

    /// Ends a savepoint that the router has set on a shard. Inside an attempt it stays, and ends with that.
    ///
    /// Whoever waits for a row of a released savepoint waits for the whole transaction, even if the row is then freed by a
    /// rollback. It also keeps its place in the row's queue, so the next attempt could deadlock with it.
    pub fn release_own_savepoint(&mut self, shard: ShardId, name: &str) -> Result<()> {
        if !self.block.savepoints().next().is_some_and(|latest| latest.starts_with(ATTEMPT)) {
            self.connection(shard)?.run(&format!("RELEASE {name}"));
        }
        Ok(())
    }

    /// Has each shard of the present attempt note how many rows have moved from it, before it runs anything else.
    /// `tables` is a JSON array of names.
    pub fn watch_moves(&mut self, tables: Parameter) {
        let step = BlockStep::WatchMoves(tables);
        self.participants.iter_mut().for_each(|participant| step.replay(participant));
        self.block.record(step);
    }

    pub fn watches_moves(&self) -> bool {
        self.block.watches_moves()
    }

    fn attempts(&self) -> usize {
        self.block.savepoints().filter(|name| name.starts_with(ATTEMPT)).count()
    }

    fn attempt_name(&self) -> String {
        format!("{ATTEMPT}{}", self.attempts())
    }

    pub fn has_savepoint(&self) -> bool {
        self.block.has_savepoint()
    }

    /// Gives Postgres's error for a statement that needs a `BEGIN` before it.
    pub fn require_block(&self, statement: &str) -> Result<()> {
        self.block.require_explicit(statement)
    }

    pub fn modes(&self) -> Modes {
        Modes(self.block.modes(), self.snapshot.isolation)
    }

    pub fn chain(&mut self, Modes(steps, isolation): Modes) {
        self.block.chain(steps);
        self.snapshot.isolation = isolation;
    }
}
