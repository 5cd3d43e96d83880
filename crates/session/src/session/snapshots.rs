//! Before a statement runs: gives it its transaction's snapshots, and checks that it was planned for the present schema.

use super::Session;
use crate::portal::PlanRun;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_engine::read::available_shards;
use shardwire_planner::{Arguments, Destination, Node, Route};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Upcoming;

impl Session {
    /// Whether the statement at hand is known to be the only one of its transaction.
    fn is_alone(&self) -> bool {
        !self.txn.in_block()
            && self.txn.participants().is_empty()
            && (self.batch.is_simple_query || self.socket.sync_follows())
    }

    /// For a statement that one shard can run. Returns false if its route is out of date.
    pub(super) async fn prepare_relay(
        &mut self,
        route: &Route,
        arguments: &Arguments<'_>,
        destination: Destination,
    ) -> Result<bool> {
        let (statement, shard) = match destination {
            Destination::Shard(shard) => (arguments.statement, Some(shard)),
            _ => (arguments.statement, None),
        };
        if self.txn.keeps_snapshots() && !route.only_settings {
            self.use_shards(&ShardSet::from_iter(shard), statement, Some(statement.shape)).await?;
            if route.effects.exports_snapshot && self.txn.in_block() {
                self.drain().await?;
                self.socket.unless_gone(self.txn.export_snapshots()).await?;
            }
        }
        if !route.uses_view {
            return Ok(true);
        }
        self.drain().await?;
        let shard = shard.unwrap_or_else(|| self.txn.any_shard());
        self.socket.unless_gone(self.txn.lock_schema(statement.sql(), arguments.types, shard)).await
    }

    /// For a statement that has a plan. Returns false if that is out of date.
    pub(super) async fn prepare_plan(&mut self, run: &PlanRun, route: &Route, is_retry: bool) -> Result<bool> {
        let (statement, types) = (run.bound.prepared.statement(), run.bound.prepared.types());
        let shards = run.with_arguments(|plan, arguments| plan.shards(arguments, &self.txn.topology().map));
        let shards = match (&run.plan().root, self.txn.confined(shards)) {
            (Node::Read(read), shards) => available_shards(read, shards, &self.txn).0,
            (_, shards) => shards,
        };
        let (is_read, needs_check) = match &run.plan().root {
            Node::Read(_) => (route.access == Access::Read, true),
            Node::CopyOut(unload) => (unload.access == Access::Read, true),
            // Plain values are stored under the columns' names, and go only to their keys' shards.
            Node::Write(write) => (false, !write.stores_plain_values()),
            _ => (false, false),
        };
        if self.txn.keeps_snapshots() {
            // Outside a block, other statements have one step on each shard, and some cannot run in a transaction.
            if needs_check || self.txn.in_block() {
                self.use_shards(&shards, &statement, Some(statement.shape)).await?;
            }
        } else if is_read
            && !is_retry
            && shards.len() > 1
            && self.is_alone()
            && self.txn.settings().wants_consistent_reads()
            && !statement.locks_rows()
            // It would see the level that the router chose.
            && !statement.sql().contains("transaction_isolation")
        {
            return self.socket.unless_gone(self.txn.read_alone(statement.sql(), types, &shards)).await;
        }
        if !needs_check {
            return Ok(true);
        }
        let shard: ShardId = shards.iter().next().unwrap_or_else(|| self.txn.any_shard());
        self.socket.unless_gone(self.txn.lock_schema(statement.sql(), types, shard)).await
    }

    pub(super) async fn use_shards(
        &mut self,
        shards: &ShardSet,
        statement: &Statement<'_>,
        shape: Option<u128>,
    ) -> Result<()> {
        let upcoming = Upcoming { shape, is_alone: self.is_alone() };
        if !self.txn.has_snapshots() {
            self.drain().await?;
            self.batch.relaying = None;
            self.keep_participants_of_portals()?;
            if statement.is_word(0, "lock") {
                return self.socket.unless_gone(self.txn.join_before_snapshot(shards)).await;
            }
        }
        self.socket.unless_gone(self.txn.use_shards(shards, upcoming)).await
    }
}
