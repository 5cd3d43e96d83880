//! A routine that is not volatile reads with the snapshot of the statement that calls it, and so must all parts of that.
//!
//! A lone read runs as a `REPEATABLE READ` transaction for this. Any other statement keeps a portal open on each shard,
//! whose snapshot its queries borrow, and by which its data changes choose their rows.

use super::calls::{Calls, functions, relation};
use crate::copy::unless_gone;
use crate::keys::calls::json;
use crate::routine::BoundSql;
use crate::routine::machine::Machine;
use crate::routine::value::Table;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;
use shardwire_catalog::Volatility;
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{self, Action, Part};
use shardwire_txn::transaction::Transaction;

impl Machine<'_> {
    /// For a statement that is alone in its transaction.
    pub async fn fix_snapshot(&mut self, query: &BoundSql) -> Result<()> {
        let (text, catalog) = (OwnedStatement::new(&query.sql)?, self.catalog());
        let Ok(tree) = parse::parse(&text.statement()) else { return Ok(()) };
        let txn = &*self.txn();
        let called = Part::Query(&tree).exprs().flat_map(|expr| functions(expr, txn));
        let is_stable = called.filter(|it| catalog.needs_steps(it)).all(|it| it.volatility != Volatility::Volatile);
        if is_stable && !text.statement().locks_rows() && !self.host.routing(query).await?.may_write {
            let (txn, client) = self.host.parts();
            unless_gone(client, txn.keep_one_snapshot(&query.sql, &query.arguments.types)).await?;
        }
        Ok(())
    }

    /// Runs the statement in parts, which share one snapshot if a call needs that.
    pub(super) async fn run_with_one_snapshot(&mut self, calls: &Calls, max_rows: u32) -> Result<Table> {
        let catalog = self.catalog();
        let stable = || calls.sites.iter().map(|site| site.definition()).filter(|it| !it.is_volatile);
        // A query that locks rows cannot borrow a snapshot, and a call must not have an older one than its row.
        if stable().next().is_none() || calls.statement().locks_rows() {
            return Box::pin(self.run_in_parts(calls, max_rows)).await;
        }
        let hides_writes = stable().any(|definition| definition.may_write(&catalog));
        let (txn, client) = self.host.parts();
        let moves = unless_gone(client, Box::pin(Moves::count(calls, txn))).await?;
        let outer = unless_gone(client, Box::pin(txn.keep_caller_snapshot(hides_writes))).await?;
        let outcome = Box::pin(self.run_in_parts(calls, max_rows)).await;
        let (txn, client) = self.host.parts();
        txn.leave_caller_snapshot(outer, outcome.is_ok());
        let table = outcome?;
        if moves.is_some() && unless_gone(client, Box::pin(Moves::count(calls, txn))).await? != moves {
            let message = "a row to be changed may have been moved to another shard";
            let error = Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, message);
            return Err(error.with_hint("The transaction might succeed if retried."));
        }
        Ok(table)
    }
}

/// How many rows of a statement's targets have moved from each shard. One that moves after the snapshot is gone from
/// its old shard, and too new on the other.
#[derive(PartialEq)]
struct Moves(Vec<Option<String>>);

impl Moves {
    /// `None` if the statement cannot miss a row in this way.
    async fn count(calls: &Calls, txn: &mut Transaction) -> Result<Option<Self>> {
        let changes = calls.root().changes().filter(|change| !matches!(change.action, Action::Insert { .. }));
        let tables = changes.filter_map(|change| relation(&change.target, txn)).filter(|table| table.key().is_some());
        let names: Vec<_> = tables.map(|table| format!("{}.{}", table.schema, table.name)).collect();
        if names.is_empty() || txn.keeps_snapshots() {
            return Ok(None);
        }
        let (shards, mut counts) = (txn.reachable_shards(&ShardSet::default()), Vec::new());
        txn.join(&shards, Access::Read).await?;
        for shard in shards.iter() {
            counts.extend(txn.query(shard, "SELECT shardwire.count_moves($1)", &[&json(&names)]).await?.rows.concat());
        }
        Ok(Some(Self(counts)))
    }
}
