//! The claims of a statement's unique values at one moment, and a plan that runs only on the shards which they name.

use std::sync::Arc;

use super::claims::{self, Claim, Reader};
use crate::budget::Budget;
use crate::copy::{CopyStream, unless_gone};
use crate::rows::Rows;
use crate::write::row_count;
use crate::{Execution, start};
use shardwire_base::error::Result;
use shardwire_base::placement::{Key, ShardId, ShardSet};
use shardwire_planner::look_up::{LookUp, Work};
use shardwire_planner::{Plan, Route};
use shardwire_txn::transaction::Transaction;

pub struct Located {
    look_up: Arc<LookUp>,
    values: Vec<Key<'static>>,
    claims: Vec<Option<Claim>>,
    shards: ShardSet,
}

impl Located {
    /// `None` if the shards cannot tell.
    pub(super) async fn read(
        look_up: &Arc<LookUp>,
        values: Vec<Key<'static>>,
        txn: &mut Transaction,
    ) -> Result<Option<Self>> {
        let Some(claims) = read_claims(look_up, &values, txn).await? else { return Ok(None) };
        let shards = claims.iter().flatten().map(|claim| claim.holder).collect();
        Ok(Some(Self { look_up: Arc::clone(look_up), values, claims, shards }))
    }

    /// The shards that have the rows.
    pub fn shards(&self) -> &ShardSet {
        &self.shards
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = Option<ShardId>> {
        self.claims.iter().map(|claim| claim.map(|claim| claim.holder))
    }

    /// Whether the rows have stayed where they were since the claims were read.
    pub(super) async fn still_holds(&self, txn: &mut Transaction) -> Result<bool> {
        // That one value had no row was the whole answer at that moment.
        if txn.has_snapshots() || self.look_up.is_single_table && matches!(self.claims[..], [None]) {
            return Ok(true);
        }
        let Some(claims) = read_claims(&self.look_up, &self.values, txn).await? else { return Ok(false) };
        // A write passes over a row that is deleted while it runs, and may have deleted the row itself.
        let is_write = matches!(self.look_up.work, Work::Write { .. });
        Ok(claims.iter().zip(&self.claims).all(|(now, then)| now == then || is_write && now.is_none()))
    }

    /// Like [`start`], but asks the other shards only if a row has moved meanwhile.
    pub async fn start(
        &self,
        route: &Route,
        plan: &Plan,
        execution: &mut Execution<'_>,
        client: &mut dyn CopyStream,
    ) -> Result<Rows> {
        let is_write = matches!(self.look_up.work, Work::Write { .. });
        if is_write {
            execution.txn.begin_attempt();
        }
        execution.txn.confine(Some(self.shards.clone()));
        let started = start(route, plan, execution, client).await;
        execution.txn.confine(None);
        let checked = match started {
            Ok(rows) => unless_gone(client, self.check(rows, execution.txn)).await,
            Err(error) => Err(error),
        };
        match checked {
            Ok(Some(rows)) if is_write => return execution.txn.keep_attempt().map(|()| rows),
            Ok(Some(rows)) => return Ok(rows),
            Ok(None) if is_write => execution.txn.undo_attempt().await?,
            Ok(None) => {}
            Err(error) if is_write => return execution.txn.forget_attempt().and(Err(error)),
            Err(error) => return Err(error),
        }
        start(route, plan, execution, client).await
    }

    /// Reads the whole result, and returns it if it is exact.
    async fn check(&self, mut stream: Rows, txn: &mut Transaction) -> Result<Option<Rows>> {
        let (mut rows, budget) = (Vec::new(), Budget::new(txn));
        while let Some(row) = stream.next(txn).await? {
            // A result that is too large to hold can still be streamed from all shards.
            if !budget.charge_if_spare(row.len(), usize::MAX) {
                return stream.finish(txn).await.map(|_| None);
            }
            rows.push(row);
        }
        let tag = stream.finish(txn).await?.unwrap_or_else(|| format!("SELECT {}", rows.len()));
        let needed = self.look_up.unique.as_ref().and_then(|unique| unique.proving_rows(self.values.len()));
        let is_exact = needed.is_some_and(|needed| row_count(&tag) >= needed as u64) || self.still_holds(txn).await?;
        Ok(is_exact.then(|| Rows::Made(rows.into_iter(), tag)))
    }
}

async fn read_claims(
    look_up: &LookUp,
    values: &[Key<'_>],
    txn: &mut Transaction,
) -> Result<Option<Vec<Option<Claim>>>> {
    let Some(unique) = &look_up.unique else { return Ok(None) };
    claims::read(&unique.key, values, Reader::Client, txn).await
}
