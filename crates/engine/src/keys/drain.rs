//! Empties the outboxes: first the actions of foreign keys, until they post no more, and then the checks.
//!
//! The checks of all shards are taken in one order, so a value that one shard releases is free before another claims
//! it. They stream, a batch at a time.

use std::collections::BTreeMap;

use super::calls::{self, without_origin};
use super::modes::ConstraintModes;
use super::swaps::Swaps;
use super::unique::{self, Conflicts};
use super::{Pending, foreign};
use crate::budget::Budget;
use crate::shard_rows::ShardRows;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::backend;
use shardwire_catalog::Effects;
use shardwire_cluster::connection::Request;
use shardwire_txn::block::Deferred;
use shardwire_txn::transaction::Transaction;

/// In the order in which `shardwire.drain` returns them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// A parent was deleted or updated, and its children must follow.
    Deleted,
    Updated,
    Release,
    Claim,
    /// A child needs its parent.
    Reference,
    /// A parent's value is gone, so it must have no children, unless another parent has it now.
    Removed,
    /// The same, but no other parent may take its place.
    Restricted,
    /// A row has changed its value of a unique index, while other shards changed theirs.
    Changed,
}

const STEPS: [(Step, &str); 8] = [
    (Step::Deleted, "deleted"),
    (Step::Updated, "updated"),
    (Step::Release, "release"),
    (Step::Claim, "claim"),
    (Step::Reference, "reference"),
    (Step::Removed, "removed"),
    (Step::Restricted, "restricted"),
    (Step::Changed, "changed"),
];

impl Step {
    pub fn name(self) -> &'static str {
        STEPS[self as usize].1
    }
}

/// Values of one key that one shard has posted for the same step.
pub struct Batch {
    pub step: Step,
    pub key: String,
    pub source: ShardId,
    /// The shard that keeps their claims.
    pub owner: Option<ShardId>,
    pub entries: Vec<String>,
}

pub struct Drain<'a> {
    modes: ConstraintModes,
    /// What the statement's triggers may do, on the shards that its cascades reach too.
    effects: &'a Effects,
    /// The shards whose checks of earlier statements may be due as well.
    whole: ShardSet,
    conflicts: Conflicts,
}

/// One shard's batches, and the next of them.
struct Outbox {
    rows: ShardRows,
    next: Option<Batch>,
}

impl<'a> Drain<'a> {
    pub fn new(modes: ConstraintModes, effects: &'a Effects) -> Self {
        Self { modes, effects, whole: ShardSet::default(), conflicts: Conflicts::default() }
    }

    pub fn whole(self, whole: ShardSet) -> Self {
        Self { whole, ..self }
    }

    /// Has the duplicates of these unique keys returned, rather than raised.
    pub fn tolerating(self, keys: &[String]) -> Self {
        Self { conflicts: keys.iter().map(|id| (id.clone(), Vec::new())).collect(), ..self }
    }

    pub async fn run(mut self, pending: Vec<Pending>, txn: &mut Transaction) -> Result<Conflicts> {
        let has_fixed_snapshot = pending.iter().any(|it| it.has_fixed_snapshot);
        let mut pending: BTreeMap<_, _> = pending.into_iter().map(|it| (it.shard, it)).collect();
        loop {
            let acting: ShardSet = pending.values().filter(|it| it.has_actions).map(|it| it.shard).collect();
            if acting.is_empty() {
                break;
            }
            let reached = self.act(acting, has_fixed_snapshot, txn).await?;
            pending.extend(Pending::of(&reached, txn).await?.into_iter().map(|it| (it.shard, it)));
        }
        for Pending { shard, .. } in pending.values().filter(|it| it.has_deferrable) {
            if !txn.deferred().iter().any(|action| matches!(action, Deferred::CheckKeys(marked) if marked == shard)) {
                txn.defer(Deferred::CheckKeys(*shard));
            }
        }
        let is_due = |it: &&Pending| {
            it.has_checks || self.whole.contains(it.shard) || it.has_deferrable && self.modes.makes_any_immediate()
        };
        let checking = pending.values().filter(is_due).map(|it| it.shard).collect();
        let (mut outboxes, budget) = (self.open(&checking, false, txn).await?, Budget::new(txn));
        let mut swaps = Swaps::default();
        while let Some(batch) = next_batch(&mut outboxes, txn).await? {
            match batch.step {
                Step::Release | Step::Claim => unique::apply(&batch, &mut self.conflicts, &budget, txn).await?,
                Step::Reference => foreign::find_parents(batch, txn).await?,
                Step::Changed => swaps.check(&batch, &budget, txn).await?,
                _ => foreign::forbid_children(&batch, has_fixed_snapshot, txn).await?,
            }
            // The statement will be undone, and a row that it should have skipped may fail the later checks.
            let has_claims = outboxes.iter().flat_map(|it| &it.next).any(|next| next.step <= Step::Claim);
            if !has_claims && self.conflicts.values().any(|entries| !entries.is_empty()) {
                break;
            }
        }
        close(outboxes, txn).await?;
        self.conflicts.retain(|_, entries| !entries.is_empty());
        Ok(self.conflicts)
    }

    /// Runs the actions that these shards have posted, and returns the shards whose outboxes have changed.
    async fn act(&self, mut shards: ShardSet, has_fixed_snapshot: bool, txn: &mut Transaction) -> Result<ShardSet> {
        let mut outboxes = self.open(&shards, true, txn).await?;
        let (mut deletes, mut updates, budget) = (Vec::new(), BTreeMap::<String, Batch>::new(), Budget::new(txn));
        while let Some(mut batch) = next_batch(&mut outboxes, txn).await? {
            if batch.step == Step::Deleted && !foreign::may_wait_for_others(&batch.key, txn.catalog()) {
                foreign::act(&batch, self.effects, has_fixed_snapshot, &mut shards, txn).await?;
                continue;
            }
            budget.charge(batch.entries.iter().map(String::len).sum())?;
            // One parent may get the old value of another, so all updates of a key must be made at once.
            match updates.get_mut(&batch.key) {
                _ if batch.step == Step::Deleted => deletes.push(batch),
                Some(all) => all.entries.append(&mut batch.entries),
                None => _ = updates.insert(batch.key.clone(), batch),
            }
        }
        close(outboxes, txn).await?;
        while let Some(batch) = foreign::next_delete(&mut deletes, txn.catalog()) {
            foreign::act(&batch, self.effects, has_fixed_snapshot, &mut shards, txn).await?;
        }
        for batch in updates.values() {
            foreign::act(batch, self.effects, has_fixed_snapshot, &mut shards, txn).await?;
        }
        Ok(shards)
    }

    async fn open(&self, shards: &ShardSet, wants_actions: bool, txn: &mut Transaction) -> Result<Vec<Outbox>> {
        let (sql, mut outboxes) = (calls::sql("drain", 3), Vec::new());
        for shard in shards.iter() {
            let values = [wants_actions.to_string(), self.whole.contains(shard).to_string(), self.modes.json()];
            let parameters = calls::prepare(txn, shard, &values.each_ref().map(String::as_str)).await?;
            let request = Request { parameters: &parameters, ..Request::new(&sql) };
            let mut outbox = Outbox { rows: ShardRows::open_own(txn, shard, &request)?, next: None };
            outbox.advance(shard, txn).await?;
            outboxes.push(outbox);
        }
        Ok(outboxes)
    }
}

impl Outbox {
    /// Reads the next batch, and leaves the connection free.
    async fn advance(&mut self, source: ShardId, txn: &mut Transaction) -> Result<()> {
        let row = self.rows.next(txn).await.map_err(without_origin)?;
        self.rows.pause(txn).await?;
        let unreadable = || Error::protocol(format!("shard {source} has an unknown kind of work in its outbox"));
        self.next = match row {
            Some(row) => Some(Batch::read(source, backend::row_text(&row)?).ok_or_else(unreadable)?),
            None => None,
        };
        Ok(())
    }
}

impl Batch {
    fn read(source: ShardId, row: calls::TextRow) -> Option<Self> {
        let [Some(step), Some(key), owner, Some(entries)] = <[_; 4]>::try_from(row).ok()? else { return None };
        Some(Self {
            step: STEPS.iter().find(|(_, name)| *name == step)?.0,
            key,
            source,
            owner: owner.map(|owner| owner.parse().map(ShardId)).transpose().ok()?,
            entries: serde_json::from_str(&entries).ok()?,
        })
    }
}

async fn next_batch(outboxes: &mut [Outbox], txn: &mut Transaction) -> Result<Option<Batch>> {
    txn.cancel_handle().check()?;
    let waiting = outboxes.iter_mut().filter(|outbox| outbox.next.is_some());
    let first = waiting.min_by_key(|outbox| outbox.next.as_ref().map(|batch| (batch.step, batch.owner)));
    let Some((batch, outbox)) = first.and_then(|outbox| Some((outbox.next.take()?, outbox))) else { return Ok(None) };
    outbox.advance(batch.source, txn).await?;
    Ok(Some(batch))
}

async fn close(outboxes: Vec<Outbox>, txn: &mut Transaction) -> Result<()> {
    for outbox in outboxes {
        outbox.rows.finish(txn).await?;
    }
    Ok(())
}
