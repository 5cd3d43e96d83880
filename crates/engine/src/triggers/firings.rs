//! Takes the firings that the shards have noted, and makes of them those that one Postgres would have had.
//!
//! A statement's trigger has fired on each shard, perhaps for each of several batches, so those firings become one. A
//! reference table's has fired for each copy, so only the home shard's count.

use std::collections::VecDeque;

use crate::budget::Budget;
use crate::keys::calls::{self, without_origin};
use crate::row_store::RowStore;
use crate::shard_rows::ShardRows;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_catalog::{Catalog, Relation, Timing, Trigger, WriteCommand};
use shardwire_cluster::connection::Request;
use shardwire_txn::transaction::Transaction;

pub struct Firing<'a> {
    pub table: &'a Relation,
    pub trigger: &'a Trigger,
    pub command: WriteCommand,
    pub old: Option<String>,
    pub new: Option<String>,
    /// The old rows and the new rows of a statement.
    pub transition_rows: [Vec<String>; 2],
}

/// In the order in which they are to run: `BEFORE` ahead of `AFTER`, with those of statements around those of rows.
pub struct Firings<'a> {
    catalog: &'a Catalog,
    /// Each has the `BEFORE` and the `AFTER` firings.
    of_statements: [VecDeque<Firing<'a>>; 2],
    of_rows: [RowStore; 2],
    budget: Budget,
}

impl<'a> Firing<'a> {
    pub fn new(table: &'a Relation, trigger: &'a Trigger, command: WriteCommand) -> Self {
        Self { table, trigger, command, old: None, new: None, transition_rows: Default::default() }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (self.table.oid, &self.trigger.name, self.command) == (other.table.oid, &other.trigger.name, other.command)
    }

    fn read(frame: &[u8], catalog: &'a Catalog) -> Result<Self> {
        let known = || {
            let [schema, table, name, operation, old, new] = <[_; 6]>::try_from(backend::row_text(frame).ok()?).ok()?;
            let table = catalog.relation(Some(&schema?), &table?, &[])?;
            let command = WriteCommand::ALL.into_iter().find(|it| Some(it.name()) == operation.as_deref())?;
            Some(Self {
                old: old.filter(|_| command != WriteCommand::Insert),
                new: new.filter(|_| command != WriteCommand::Delete),
                ..Self::new(table, catalog.trigger(table.oid, &name?)?, command)
            })
        };
        known().ok_or_else(|| {
            Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, "a trigger was added or renamed while the statement ran")
        })
    }
}

impl<'a> Firings<'a> {
    pub async fn take(catalog: &'a Catalog, txn: &mut Transaction) -> Result<Self> {
        let (of_rows, budget) = ([RowStore::new(txn), RowStore::new(txn)], Budget::new(txn));
        let mut all = Self { catalog, of_statements: Default::default(), of_rows, budget };
        let written: ShardSet =
            txn.participants().iter().filter(|it| it.may_have_written).map(|it| it.shard()).collect();
        let sql = calls::sql("take_firings", 0);
        for shard in written.iter() {
            let parameters = calls::prepare(txn, shard, &[]).await?;
            let request = Request { parameters: &parameters, ..Request::new(&sql) };
            let mut rows = ShardRows::open(txn, shard, &request, false).await?;
            while let Some(frame) = rows.next(txn).await.map_err(without_origin)? {
                all.add(shard, &frame).await?;
            }
            rows.finish(txn).await?;
        }
        for store in &mut all.of_rows {
            store.seal().await?;
        }
        Ok(all)
    }

    async fn add(&mut self, shard: ShardId, frame: &[u8]) -> Result<()> {
        let mut firing = Firing::read(frame, self.catalog)?;
        let is_after = usize::from(firing.trigger.timing() == Timing::After);
        if firing.table.distribution == Distribution::Reference && shard != ShardId::HOME {
            return Ok(());
        } else if firing.trigger.is_for_each_row() {
            return self.of_rows[is_after].push(frame).await;
        }
        self.budget.charge(frame.len())?;
        let rows = [firing.old.take(), firing.new.take()];
        let statements = &mut self.of_statements[is_after];
        let at = statements.iter().position(|known| known.is_same(&firing)).unwrap_or(statements.len());
        if at == statements.len() {
            statements.push_back(firing);
        }
        for (all, json) in statements[at].transition_rows.iter_mut().zip(rows) {
            let more = serde_json::from_str::<Vec<String>>(json.as_deref().unwrap_or("[]"));
            all.extend(
                more.map_err(|_| Error::protocol(format!("shard {shard} sent an unreadable transition table")))?,
            );
        }
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Option<Firing<'a>>> {
        if let Some(firing) = self.of_statements[0].pop_front() {
            return Ok(Some(firing));
        }
        for store in &mut self.of_rows {
            if let Some(frame) = store.next().await? {
                return Firing::read(&frame, self.catalog).map(Some);
            }
        }
        Ok(self.of_statements[1].pop_front())
    }
}
