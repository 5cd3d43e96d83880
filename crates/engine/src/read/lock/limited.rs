//! A read with `LIMIT` that locks its rows, as a job queue's worker sends it. Each shard would lock as many rows as the
//! limit allows, and other workers would skip them or wait for them; here only the rows that are returned stay locked.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::attempts::{self, Share};
use super::{Keyed, Locker, RowLocks, Taken};
use crate::read::arrays::Arrays;
use crate::read::fan_out::{FanOut, ShardQuery};
use crate::shard_rows::{Pace, ShardRows};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::backend::{self, Status};
use shardwire_planner::read::{Fragment, Locking, Ranking};
use shardwire_txn::transaction::Transaction;

/// How many times to try locking no surplus rows. An attempt fails if other transactions take or change rows in
/// between, and after the last the surplus stays locked.
const ATTEMPTS: usize = 3;
/// How many more attempts may fail because they waited for a row that then changed.
const MOST_WAITS: usize = 20;

impl Locker<'_> {
    /// Locks and returns the first `wanted` rows.
    pub async fn lock_first(&self, wanted: u64, shards: &ShardSet, txn: &mut Transaction) -> Result<Vec<Bytes>> {
        let wanted = usize::try_from(wanted).unwrap_or(usize::MAX);
        let skips_locked = self.locking().is_some_and(|locking| locking.skips_locked);
        let rows = if self.fragment.merge.as_ref().is_none_or(|merge| merge.hidden == 0) {
            // With SKIP LOCKED there is no wait, and so no deadlock. A random first shard keeps any shard's rows from
            // always coming last.
            let first = if skips_locked { rand::random_range(0..shards.len()) } else { 0 };
            let mut rows = Vec::new();
            for shard in shards.iter().skip(first).chain(shards.iter().take(first)) {
                if rows.len() < wanted {
                    rows.extend(self.take(self.fragment, &ShardSet::one(shard), wanted - rows.len(), txn).await?);
                }
            }
            rows
        } else {
            match RowLocks::of(self.fragment).filter(|_| !skips_locked) {
                Some(locks) => self.first_in_order(&locks, shards, wanted, txn).await?,
                None => self.first_unlocked(shards, wanted, txn).await?,
            }
        };
        let rows: Vec<Bytes> = rows.into_iter().map(|(.., row)| row).collect();
        self.run.budget.charge(rows.iter().map(Bytes::len).sum())?;
        Ok(rows)
    }

    fn locking(&self) -> Option<&Locking> {
        self.fragment.merge.as_ref()?.locking.as_ref()
    }

    /// Postgres neither waits nor fails for a row beyond the limit. So this looks which rows come first, locks as many
    /// on each shard, and starts again if it finds others there.
    async fn first_in_order(
        &self,
        locks: &RowLocks,
        shards: &ShardSet,
        wanted: usize,
        txn: &mut Transaction,
    ) -> Result<Vec<Keyed>> {
        attempts::begin(shards, txn).await?;
        let (mut failures, mut waits) = (0, 0);
        let rows = loop {
            // An order that differs each time, such as `random()`, is settled by locking the first rows of every shard.
            let mut first = match failures < ATTEMPTS {
                true => self.take(&locks.unlocked, shards, wanted, txn).await?,
                false => self.take_shares(&[(shards.clone(), wanted.to_string())], txn).await?.0,
            };
            if failures == 2 * ATTEMPTS || (failures >= ATTEMPTS && first.len() <= wanted) {
                break first;
            }
            if failures >= ATTEMPTS {
                attempts::undo(shards, txn).await?;
            }
            first.truncate(wanted);
            let (rows, has_waited) = self.take_shares(&shares_of(&first, shards), txn).await?;
            let are_same = || rows.iter().zip(&first).all(|(row, seen)| row.0 == seen.0);
            if rows.len() == first.len() && (failures >= ATTEMPTS || are_same()) {
                break rows;
            }
            // A row that was waited for has often changed, which says little about the next attempt.
            waits += usize::from(has_waited);
            failures += usize::from(!has_waited || waits > MOST_WAITS);
            attempts::undo(shards, txn).await?;
        };
        attempts::end(shards, txn)?;
        Ok(rows)
    }

    /// The rows in order, and whether it had to wait.
    async fn take_shares(&self, shares: &[Share], txn: &mut Transaction) -> Result<(Vec<Keyed>, bool)> {
        let mut taken = Taken::new(txn);
        let has_waited = self.take_without_deadlock(shares, &mut taken, txn).await?;
        Ok((self.sorted(taken.rows, txn).await?, has_waited))
    }

    /// With `SKIP LOCKED`. Unless the rows can be searched for, only locking one tells whether it counts. The surplus
    /// is released afterwards.
    async fn first_unlocked(&self, shards: &ShardSet, wanted: usize, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        if let Some(queries) = self.locking().and_then(|locking| locking.candidates.as_ref())
            && (shards.len() > 1 && self.run.trace.is_none())
            && let Some(rows) = Box::pin(self.first_free(queries, shards, wanted, txn)).await?
        {
            return Ok(rows);
        }
        // Outside a block, every lock ends with the statement.
        let keeps_locks = shards
            .iter()
            .all(|shard| txn.participant(shard).is_ok_and(|participant| participant.status() == Status::InBlock));
        if !keeps_locks {
            return self.take(self.fragment, shards, wanted, txn).await;
        }
        attempts::begin(shards, txn).await?;
        let mut rows = self.take(self.fragment, shards, wanted, txn).await?;
        for _ in 0..ATTEMPTS {
            let surplus: ShardSet = rows.iter().skip(wanted).map(|row| row.1).collect();
            rows.truncate(wanted);
            let found = rows.len();
            for shard in surplus.iter() {
                let share = rows.extract_if(.., |row| row.1 == shard).count();
                txn.connection(shard)?.run("ROLLBACK TO shardwire_locks");
                rows.extend(self.take(self.fragment, &ShardSet::one(shard), share, txn).await?);
            }
            if rows.len() == found {
                break;
            }
            rows = self.take(self.fragment, shards, wanted, txn).await?;
        }
        attempts::end(shards, txn)?;
        self.sorted(rows, txn).await
    }

    pub(super) async fn sorted(&self, mut rows: Vec<Keyed>, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        let (Some(Ranking { sql, transport }), [(_, shard, _), _, ..]) =
            (&self.locking().and_then(|locking| locking.ranking.as_ref()), &rows[..])
        else {
            rows.sort_by(|a, b| a.0.cmp(&b.0));
            return Ok(rows);
        };
        let mut arrays = Arrays::charged_to(self.run.budget.clone(), transport, txn).await?;
        let mut ranking = self.run.plain(sql)?;
        rows.iter().try_for_each(|row| arrays.push(&row.0))?;
        ranking.parameters.extend(arrays.take());
        ranking.types.extend(transport.array_types());
        let mut numbers = ShardRows::open(txn, *shard, &ranking.request(&[]), false).await?;
        let mut sorted = Vec::with_capacity(rows.len());
        while let Some(number) = numbers.next(txn).await? {
            let number = backend::row_text(&number)?.pop().flatten().and_then(|number| number.parse::<usize>().ok());
            let row = number.and_then(|number| rows.get(number.checked_sub(1)?));
            sorted.push(row.cloned().ok_or_else(|| Error::protocol("a shard ranked a row that it was not given"))?);
        }
        numbers.finish(txn).await.map(|_| sorted)
    }

    /// Up to `each` rows of every shard, in order. All shards run at once, so the query must not wait on several.
    pub(super) async fn take(
        &self,
        fragment: &Fragment,
        shards: &ShardSet,
        each: usize,
        txn: &mut Transaction,
    ) -> Result<Vec<Keyed>> {
        let query = ShardQuery::Fragment(fragment, &each.to_string());
        let mut streams = FanOut::open(txn, shards, self.run, query, self.formats, Pace::AtOnce).await?;
        let mut taken = Taken::new(txn);
        while let Some(row) = streams.next(txn).await? {
            self.keep(streams.origin().ok_or_else(|| Error::internal("a row came from no shard"))?, row, &mut taken)?;
        }
        streams.finish(txn).await?;
        taken.rows.sort_by_key(|row| row.1);
        self.sorted(taken.rows, txn).await
    }
}

/// How many of these rows each shard has. Without any, one shard must still check that the client may lock rows.
fn shares_of(rows: &[Keyed], shards: &ShardSet) -> Vec<Share> {
    let mut counts: BTreeMap<ShardId, usize> = shards.iter().take(rows.is_empty().into()).map(|it| (it, 0)).collect();
    rows.iter().for_each(|row| *counts.entry(row.1).or_default() += 1);
    counts.into_iter().map(|(shard, count)| (ShardSet::one(shard), count.to_string())).collect()
}
