//! Enforces unique indexes and foreign keys across shards.
//!
//! Triggers on a key's tables do what they can on their own shard, and post the rest to that shard's outbox. Before a
//! statement is reported complete, the router drains the outboxes and does that work on the other shards, in the
//! client's transaction. A shard refuses to commit while its outbox has a row, so a write that misses this is refused.

pub(crate) mod calls;
mod drain;
mod foreign;
pub(crate) mod install;
mod modes;
mod parents;
mod swaps;
mod unique;
pub(crate) mod upsert;

use self::drain::Drain;
use self::modes::ConstraintModes;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_catalog::Effects;
use shardwire_cluster::connection::{Connection, ReplyAction};
use shardwire_txn::block::Deferred;
use shardwire_txn::transaction::Transaction;

const PROBE: &str = "SELECT pg_catalog.current_setting('shardwire.outbox_actions', true), \
    pg_catalog.current_setting('shardwire.outbox_checks', true), \
    pg_catalog.current_setting('shardwire.outbox_deferrable', true), \
    pg_catalog.current_setting('transaction_isolation')";

/// What one shard's outbox holds.
#[derive(Clone, Copy)]
pub struct Pending {
    shard: ShardId,
    /// Cascades and the other actions of foreign keys, which may post more.
    has_actions: bool,
    has_checks: bool,
    /// It has had checks that `SET CONSTRAINTS` may defer.
    has_deferrable: bool,
    /// The transaction keeps its first snapshot.
    has_fixed_snapshot: bool,
}

impl Pending {
    /// Queues the query whose row [`Self::read`] takes.
    pub fn ask(connection: &mut Connection) {
        connection.send_prepared(PROBE, &[], ReplyAction::Keep);
    }

    pub fn read(shard: ShardId, row: &[Option<String>]) -> Result<Self> {
        let [actions, checks, deferrable, Some(isolation)] = row else {
            return Err(Error::protocol(format!("shard {shard} did not say what its outbox holds")));
        };
        let [has_actions, has_checks, has_deferrable] =
            [actions, checks, deferrable].map(|flag| flag.as_deref() == Some("on"));
        Ok(Self { shard, has_actions, has_checks, has_deferrable, has_fixed_snapshot: !isolation.starts_with("read") })
    }

    async fn of(shards: &ShardSet, txn: &mut Transaction) -> Result<Vec<Self>> {
        for shard in shards.iter() {
            let connection = txn.connection(shard)?;
            Self::ask(connection);
            connection.flush().await?;
        }
        let mut all = Vec::new();
        for shard in shards.iter() {
            all.push(Self::read(shard, &txn.connection(shard)?.answer().await?.rows.pop().unwrap_or_default())?);
        }
        Ok(all)
    }

    pub fn is_empty(&self) -> bool {
        !(self.has_actions || self.has_checks || self.has_deferrable)
    }

    /// Does the work that a statement with these effects left on its one shard.
    pub async fn settle(self, effects: &Effects, txn: &mut Transaction) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        Box::pin(Drain::new(ConstraintModes::of(txn), effects).run(vec![self], txn)).await.map(drop)
    }
}

/// Does the work that a statement left on any of the transaction's shards.
pub(crate) async fn settle(effects: &Effects, txn: &mut Transaction) -> Result<()> {
    let pending = Pending::of(&written_shards(txn), txn).await?;
    Drain::new(ConstraintModes::of(txn), effects).run(pending, txn).await.map(drop)
}

#[inline]
pub fn has_deferred(txn: &Transaction) -> bool {
    txn.deferred().iter().any(|action| matches!(action, Deferred::CheckKeys(_)))
}

/// Makes the deferred checks that are due: all of them before a commit, or else those that the statement
/// `set_constraints` is about to make immediate.
pub async fn check_deferred(set_constraints: Option<&str>, txn: &mut Transaction) -> Result<()> {
    let marked = |action: &Deferred| if let Deferred::CheckKeys(shard) = action { Some(*shard) } else { None };
    let shards: ShardSet = txn.deferred().iter().filter_map(marked).collect();
    let modes = match set_constraints {
        Some(sql) => ConstraintModes::of(txn).after(sql),
        None => ConstraintModes::all_immediate(),
    };
    let pending = Pending::of(&shards, txn).await?;
    Drain::new(modes, &Effects::default()).whole(shards).run(pending, txn).await.map(drop)
}

pub(crate) fn written_shards(txn: &Transaction) -> ShardSet {
    txn.participants().iter().filter(|it| it.may_have_written).map(|it| it.shard()).collect()
}
