//! One run of a plan: its parameters, the rows that its exchanges have delivered, and the statements that read those.

use std::collections::BTreeMap;
use std::sync::Arc;

use rand::seq::IteratorRandom;

use super::carried::Staged;
use super::search::searched;
use super::staging::{Input, Spools};
use super::trace::Trace;
use super::{Binding, ReadRows, RowSource};
use crate::budget::Budget;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardMap, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, Parameter};
use shardwire_cluster::connection::Request;
use shardwire_planner::read::{Fragment, Steps};
use shardwire_planner::{self as planner, Arguments};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;

pub const MOST_PARAMETERS: usize = u16::MAX as usize;

pub(super) struct Run<'s> {
    pub steps: &'s Steps,
    /// The client's, and then the clock's.
    pub parameters: Vec<Parameter>,
    pub types: Vec<u32>,
    staged: Vec<Staged>,
    pub budget: Budget,
    pub trace: Option<Arc<Trace>>,
    /// The shard that runs the fragments which run once.
    pub site: ShardId,
    /// The only shards that have rows for it, if claims have told.
    confinement: Option<ShardSet>,
    pub inputs: BTreeMap<usize, Input>,
    pub spools: Spools,
}

/// A fragment as one shard is sent it.
#[derive(Clone)]
pub struct ShardStatement {
    pub sql: String,
    pub parameters: Vec<Parameter>,
    pub types: Vec<u32>,
}

impl ShardStatement {
    /// Makes it read the rows that were staged, and checks that it can be sent.
    pub fn finished(mut self, staged: &[Staged]) -> Result<Self> {
        staged.iter().try_for_each(|staged| staged.apply(&mut self))?;
        if self.parameters.len() > MOST_PARAMETERS {
            let message =
                format!("with those that the router adds, the statement has over {MOST_PARAMETERS} parameters");
            return Err(Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, message).with_hint("Pass lists as arrays."));
        }
        Ok(self)
    }

    pub fn request<'r>(&'r self, result_formats: &'r [Format]) -> Request<'r> {
        Request { sql: &self.sql, types: &self.types, parameters: &self.parameters, result_formats }
    }
}

impl<'s> Run<'s> {
    pub fn new(steps: &'s Steps, txn: &Transaction, binding: Binding) -> Self {
        Self {
            steps,
            parameters: binding.parameters.to_vec(),
            types: binding.types.to_vec(),
            staged: binding.staged.to_vec(),
            budget: Budget::new(txn),
            trace: binding.trace.cloned(),
            site: ShardId::HOME,
            confinement: txn.confinement().cloned(),
            inputs: BTreeMap::new(),
            spools: Spools::default(),
        }
    }

    /// A plan holds the values of its literals, so it needs no statement.
    pub fn arguments(&self) -> Arguments<'_> {
        const NO_STATEMENT: Statement = Statement { text: "", tokens: &[], shape: 0 };
        Arguments { statement: &NO_STATEMENT, parameters: &self.parameters, types: &self.types }
    }

    /// Joins the plan's shards, and runs all that comes before its root.
    pub async fn exchanges(&mut self, shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
        txn.join(shards, Access::Read).await?;
        if !self.steps.exchanges.is_empty() {
            txn.hold_snapshots(shards).await?;
        }
        let at_home = self.steps.finishes_at_home && shards.contains(ShardId::HOME);
        self.site = shards.iter().choose(&mut rand::rng()).filter(|_| !at_home).unwrap_or(ShardId::HOME);
        for check in &self.steps.checks {
            txn.query(self.site, check, &[]).await?;
        }
        if self.steps.reads_clock {
            self.parameters.extend(txn.clock_parameters().await?);
            self.types.extend(planner::clock::TYPES);
        }
        for (&number, exchange) in &self.steps.exchanges {
            let input = match exchange.is_on_demand {
                true => Box::pin(self.exchange_on_demand(exchange, txn)).await?,
                false => Box::pin(self.exchange(exchange, txn)).await?,
            };
            self.inputs.insert(number, input);
            txn.cancel_handle().check()?;
        }
        Ok(())
    }

    /// The shards that may have rows of a fragment, as far as the exchanges so far tell.
    pub fn possible_shards(&self, fragment: &Fragment, map: &ShardMap) -> ShardSet {
        let owners = |exchange: usize, key: usize| Some(self.inputs.get(&exchange)?.owners.get(key)?.clone());
        let Some(extent) = &fragment.extent else { return ShardSet::one(self.site) };
        let may_have_rows = |shard: &ShardId| self.confinement.as_ref().is_none_or(|only| only.contains(*shard));
        extent.shards(&self.arguments(), map, &owners).iter().filter(may_have_rows).collect()
    }

    /// Never none: if no row can match, one shard still runs the fragment, to check rights and give the empty result.
    pub fn shards(&self, fragment: &Fragment, map: &ShardMap) -> ShardSet {
        let shards = self.possible_shards(fragment, map);
        if shards.is_empty() { ShardSet::one(self.site) } else { shards }
    }

    /// A statement that reads no exchange.
    pub fn plain(&self, sql: &str) -> Result<ShardStatement> {
        let (parameters, types) = (self.parameters.clone(), self.types.clone());
        ShardStatement { sql: sql.to_owned(), parameters, types }.finished(&self.staged)
    }

    pub fn statement(&self, fragment: &Fragment, shard: ShardId, row_count: &str) -> Result<ShardStatement> {
        let (mut parameters, mut types, mut printed) = (self.parameters.clone(), self.types.clone(), BTreeMap::new());
        let sql = fragment.sql.print(row_count, |number, search| {
            let (Some(input), Some(exchange)) = (self.inputs.get(&number), self.steps.exchanges.get(&number)) else {
                return String::new();
            };
            let print = || input.read(&exchange.transport, shard, &mut parameters, &mut types);
            let rows = printed.entry(number).or_insert_with(print).clone();
            match search {
                Some(search) => searched(rows, input, &exchange.transport, search),
                None => rows,
            }
        });
        ShardStatement { sql, parameters, types }.finished(&self.staged)
    }

    pub fn rows(&self, source: RowSource) -> ReadRows {
        let (spools, _budget) = (Spools::default(), self.budget.clone());
        ReadRows { source, skip: 0, take: u64::MAX, shortfall: None, spools, _budget }
    }

    pub fn into_spools(self) -> Spools {
        self.spools
    }
}
