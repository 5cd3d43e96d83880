//! `ORDER BY .. LIMIT .. FOR UPDATE SKIP LOCKED` without ever locking a row that is not returned. Other workers would
//! skip such a row, and take one that comes later in the order.
//!
//! All shards are first read without locks. Then only the rows that come first are locked, by their `ctid`. If another
//! worker was faster, the next ones are tried.

use std::collections::{BTreeMap, HashSet, VecDeque};

use super::{Keyed, Locker, Taken, attempts};
use crate::read::fan_out::{FanOut, ShardQuery};
use crate::shard_rows::Pace;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_planner::read::{Candidates, Fragment, Sql};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// Rows can look free although they cannot be locked, as under a policy for `UPDATE`. This bounds the search among them.
const MOST_ROUNDS: usize = 64;

/// A row's shard and `ctid`.
type RowId = (ShardId, String);

impl Locker<'_> {
    /// `None` if the rows must be found by locking them.
    pub(super) async fn first_free(
        &self,
        queries: &Candidates,
        shards: &ShardSet,
        wanted: usize,
        txn: &mut Transaction,
    ) -> Result<Option<Vec<Keyed>>> {
        let (mut taken, mut tried, mut waiting) = (Taken::new(txn), HashSet::new(), VecDeque::new());
        let (mut is_complete, search) = (false, self.variant(queries.search.clone()));
        for _ in 0..MOST_ROUNDS {
            let missing = wanted.saturating_sub(taken.rows.len());
            if waiting.is_empty() {
                let count = missing.saturating_add(tried.len()).min(i64::MAX as usize);
                let Some(rows) = self.search(&search, shards, count, txn).await? else { return Ok(None) };
                (waiting, is_complete) = known_order(rows, count)?;
                waiting.retain(|row| !tried.contains(row));
            }
            let chosen: Vec<RowId> = waiting.drain(..missing.min(waiting.len())).collect();
            let expected = taken.rows.len() + chosen.len();
            // Even without a row, one shard must check that the client may lock rows.
            if tried.is_empty() || !chosen.is_empty() {
                self.lock_chosen(&queries.lock, &chosen, shards, &mut taken, txn).await?;
            }
            // A row that was missed may only have been updated, and is then found again under another `ctid`.
            is_complete &= taken.rows.len() == expected;
            if taken.rows.len() >= wanted || (is_complete && waiting.is_empty()) {
                return self.sorted(taken.rows, txn).await.map(Some);
            }
            tried.extend(chosen);
        }
        Ok(None)
    }

    /// `None` if the client may read only some columns of the table, and so not its `ctid`.
    async fn search(
        &self,
        search: &Fragment,
        shards: &ShardSet,
        count: usize,
        txn: &mut Transaction,
    ) -> Result<Option<Vec<Keyed>>> {
        attempts::begin(shards, txn).await?;
        let rows = match self.take(search, shards, count, txn).await {
            Err(error) if error.code() == sqlstate::INSUFFICIENT_PRIVILEGE => {
                attempts::undo(shards, txn).await.map(|()| None)?
            }
            rows => Some(rows?),
        };
        attempts::end(shards, txn).map(|()| rows)
    }

    async fn lock_chosen(
        &self,
        lock: &Sql,
        chosen: &[RowId],
        shards: &ShardSet,
        taken: &mut Taken,
        txn: &mut Transaction,
    ) -> Result<()> {
        let mut by_shard: BTreeMap<ShardId, Vec<String>> =
            shards.iter().take(chosen.is_empty().into()).map(|shard| (shard, Vec::new())).collect();
        chosen.iter().for_each(|(shard, ctid)| by_shard.entry(*shard).or_default().push(format!("\"{ctid}\"")));
        let mut opened = Vec::new();
        for (shard, ctids) in by_shard {
            let array = format!("{}::pg_catalog.tid[]", quote::literal(&format!("{{{}}}", ctids.join(","))));
            let fragment = self.variant(lock.with_row_ids(&array));
            let (only, query) = (ShardSet::one(shard), ShardQuery::Fragment(&fragment, "ALL"));
            opened.push((shard, FanOut::open(txn, &only, self.run, query, self.formats, Pace::AtOnce).await?));
        }
        for (shard, mut rows) in opened {
            while let Some(row) = rows.next(txn).await? {
                self.keep(shard, row, taken)?;
            }
            rows.finish(txn).await?;
        }
        Ok(())
    }

    fn variant(&self, sql: Sql) -> Fragment {
        Fragment { sql, extent: None, merge: None, role: self.fragment.role.clone(), ..*self.fragment }
    }
}

/// The sorted rows as far as no unread row can come between them, and whether every shard gave all that it has.
fn known_order(rows: Vec<Keyed>, count: usize) -> Result<(VecDeque<RowId>, bool)> {
    let (mut known, mut counts) = (VecDeque::new(), BTreeMap::<ShardId, usize>::new());
    for (_, shard, row) in rows {
        let ctid = backend::row_text(&row)?.into_iter().next().flatten();
        known.push_back((shard, ctid.ok_or_else(|| Error::protocol("a shard sent a row without its ctid"))?));
        let of_shard = counts.entry(shard).or_default();
        *of_shard += 1;
        if *of_shard == count {
            return Ok((known, false));
        }
    }
    Ok((known, true))
}
