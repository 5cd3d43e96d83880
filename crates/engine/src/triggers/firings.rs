//! Takes the firings that the shards have noted, and makes of them those that one Postgres would have had.
//!
//! A statement's trigger has fired on each shard, perhaps for each of several batches, so those firings become one. A
//! reference table's has fired for each copy, so only the home shard's count.

use std::collections::BTreeMap;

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
    /// The role that it was noted by, unless the router runs it ahead of the shards.
    pub role: Option<String>,
    pub old: Option<String>,
    pub new: Option<String>,
    /// The old rows and the new rows of a statement.
    pub transition_rows: [Vec<String>; 2],
}

pub struct Firings<'a> {
    catalog: &'a Catalog,
    of_statements: Vec<Option<Firing<'a>>>,
    /// Each has the firings of one shard.
    of_rows: Vec<RowStore>,
    /// Those that are left, with the next one last.
    turns: Vec<Turn>,
    budget: Budget,
}

/// A firing's place in Postgres's order: `BEFORE` ahead of `AFTER`, with those of a statement around those of its rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    BeforeStatement(usize),
    BeforeRow(Stored),
    /// A cascade is a statement of its own, whose rows follow the firings of this many statements.
    After(usize, After),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum After {
    /// With its row's position in the `INSERT`, if that is known.
    Row(usize, Stored),
    Statement,
}

/// Which store has a row's firing, and where.
type Stored = (usize, usize);

impl<'a> Firing<'a> {
    pub fn new(table: &'a Relation, trigger: &'a Trigger, command: WriteCommand) -> Self {
        Self { table, trigger, command, role: None, old: None, new: None, transition_rows: Default::default() }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (self.table.oid, &self.trigger.name, self.command) == (other.table.oid, &other.trigger.name, other.command)
    }

    fn read(frame: &[u8], catalog: &'a Catalog) -> Result<Self> {
        let known = || {
            let [schema, table, name, operation, role, old, new] =
                <[_; 7]>::try_from(backend::row_text(frame).ok()?).ok()?;
            let table = catalog.relation(Some(&schema?), &table?, &[])?;
            let command = WriteCommand::ALL.into_iter().find(|it| Some(it.name()) == operation.as_deref())?;
            Some(Self {
                role: Some(role?),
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
    /// `dealt` has the shard of each row of an `INSERT`, in order, if that is known.
    pub async fn take(catalog: &'a Catalog, dealt: &[ShardId], txn: &mut Transaction) -> Result<Self> {
        let (turns, budget) = (Vec::new(), Budget::new(txn));
        let mut all = Self { catalog, of_statements: Vec::new(), of_rows: Vec::new(), turns, budget };
        let written: ShardSet =
            txn.participants().iter().filter(|it| it.may_have_written).map(|it| it.shard()).collect();
        for shard in written.iter() {
            let after = all.take_from(shard, txn).await?;
            let positions: Vec<_> = (0..dealt.len()).filter(|&at| dealt[at] == shard).collect();
            // Only if each row has fired equally often can its firings be told from the next row's.
            let each = after.len().checked_div(positions.len()).filter(|each| each * positions.len() == after.len());
            for (at, (statements, stored)) in after.into_iter().enumerate() {
                let position = each.and_then(|each| positions.get(at / each)).copied().unwrap_or(usize::MAX);
                all.turns.push(Turn::After(statements, After::Row(position, stored)));
            }
        }
        all.turns.sort_unstable_by(|one, other| other.cmp(one));
        Ok(all)
    }

    /// Returns the shard's `AFTER` firings of rows, each with how many statements' firings it follows.
    async fn take_from(&mut self, shard: ShardId, txn: &mut Transaction) -> Result<Vec<(usize, Stored)>> {
        let (sql, parameters) = (calls::sql("take_firings", 0), calls::prepare(txn, shard, &[]).await?);
        let (mut store, mut after, mut ends) = (RowStore::new(txn), Vec::new(), BTreeMap::new());
        let mut rows =
            ShardRows::open(txn, shard, &Request { parameters: &parameters, ..Request::new(&sql) }, false).await?;
        while let Some(frame) = rows.next(txn).await.map_err(without_origin)? {
            let firing = Firing::read(&frame, self.catalog)?;
            let (is_after, stored) =
                (firing.trigger.timing() == Timing::After, (self.of_rows.len(), store.row_count()));
            if firing.table.distribution == Distribution::Reference && shard != ShardId::HOME {
                continue;
            } else if !firing.trigger.is_for_each_row() {
                self.budget.charge(frame.len())?;
                let statement = self.add_statement(firing, shard)?;
                // It has fired for each batch of rows, and the last time counts.
                ends.extend(is_after.then_some((statement, after.len())));
                continue;
            }
            store.push(&frame).await?;
            if is_after { after.push(stored) } else { self.turns.push(Turn::BeforeRow(stored)) }
        }
        rows.finish(txn).await?;
        store.seal().await?;
        self.of_rows.push(store);
        let follows = |at| ends.iter().rev().find(|(_, end)| **end <= at).map_or(0, |(statement, _)| statement + 1);
        Ok(after.into_iter().enumerate().map(|(at, stored)| (follows(at), stored)).collect())
    }

    /// Returns the position of the one firing that it is a part of.
    fn add_statement(&mut self, mut firing: Firing<'a>, shard: ShardId) -> Result<usize> {
        let rows = [firing.old.take(), firing.new.take()];
        // Rows that another role has noted must not get into the transition tables.
        let known = self.of_statements.iter().flatten().position(|it| it.is_same(&firing) && it.role == firing.role);
        let at = known.unwrap_or(self.of_statements.len());
        if known.is_none() {
            let is_after = firing.trigger.timing() == Timing::After;
            self.turns.push(if is_after { Turn::After(at, After::Statement) } else { Turn::BeforeStatement(at) });
            self.of_statements.push(Some(firing));
        }
        for (all, json) in self.of_statements[at].iter_mut().flat_map(|it| &mut it.transition_rows).zip(rows) {
            let more = serde_json::from_str::<Vec<String>>(json.as_deref().unwrap_or("[]"));
            all.extend(
                more.map_err(|_| Error::protocol(format!("shard {shard} sent an unreadable transition table")))?,
            );
        }
        Ok(at)
    }

    pub async fn next(&mut self) -> Result<Option<Firing<'a>>> {
        match self.turns.pop() {
            None => Ok(None),
            Some(Turn::BeforeStatement(at) | Turn::After(at, After::Statement)) => Ok(self.of_statements[at].take()),
            Some(Turn::BeforeRow((store, at)) | Turn::After(_, After::Row(_, (store, at)))) => {
                self.of_rows[store].get(at).await?.map(|frame| Firing::read(&frame, self.catalog)).transpose()
            }
        }
    }
}
