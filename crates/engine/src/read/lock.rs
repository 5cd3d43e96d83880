//! A read with `LIMIT` that locks its rows, as a job queue's worker sends it. Each shard would lock as many rows as the
//! limit allows, and other workers would skip them; here only the rows that are returned stay locked.

use bytes::{Bytes, BytesMut};

use super::arrays::Arrays;
use super::fan_out::{FanOut, ShardQuery};
use super::run::Run;
use super::sort_key;
use crate::shard_rows::{Pace, ShardRows};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Format;
use shardwire_base::wire::backend::{self, Status};
use shardwire_planner::read::{Fragment, Locking, Merge, Ranking};
use shardwire_txn::transaction::Transaction;

/// How many times to try releasing the locks on surplus rows. An attempt fails if other transactions take rows in
/// between, and after the last the surplus stays locked.
const ATTEMPTS: usize = 3;

/// A row's sort key (or its hidden columns, if Postgres does the sorting), its shard, and the row.
type Keyed = (Vec<u8>, ShardId, Bytes);

pub(super) struct Locker<'l> {
    pub run: &'l Run<'l>,
    pub fragment: &'l Fragment,
    pub merge: &'l Merge,
    pub locking: &'l Locking,
    pub formats: &'l [Format],
}

impl Locker<'_> {
    pub async fn lock(&self, wanted: u64, shards: &ShardSet, txn: &mut Transaction) -> Result<Vec<Bytes>> {
        let wanted = usize::try_from(wanted).unwrap_or(usize::MAX);
        let rows = if self.merge.hidden == 0 {
            // With SKIP LOCKED there is no wait, and so no deadlock. A random first shard keeps any shard's rows from
            // always coming last.
            let first = if self.locking.skips_locked { rand::random_range(0..shards.len()) } else { 0 };
            let mut rows = Vec::new();
            for shard in shards.iter().skip(first).chain(shards.iter().take(first)) {
                if rows.len() < wanted {
                    rows.extend(self.take(shard, wanted - rows.len(), txn).await?);
                }
            }
            rows
        } else {
            self.first_in_order(shards, wanted, txn).await?
        };
        Ok(rows.into_iter().map(|(.., row)| row).collect())
    }

    async fn first_in_order(&self, shards: &ShardSet, wanted: usize, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        // Outside a block, every lock ends with the statement.
        let keeps_locks = shards
            .iter()
            .all(|shard| txn.participant(shard).is_ok_and(|participant| participant.status() == Status::InBlock));
        if !keeps_locks {
            return self.take_from_all(shards, wanted, txn).await;
        }
        queue(shards, "SAVEPOINT shardwire_locks", txn)?;
        let mut rows = self.take_from_all(shards, wanted, txn).await?;
        for _ in 0..ATTEMPTS {
            let surplus: ShardSet = rows.iter().skip(wanted).map(|row| row.1).collect();
            rows.truncate(wanted);
            let found = rows.len();
            for shard in surplus.iter() {
                let share = rows.extract_if(.., |row| row.1 == shard).count();
                txn.connection(shard)?.run("ROLLBACK TO shardwire_locks");
                rows.extend(self.take(shard, share, txn).await?);
            }
            if rows.len() == found {
                break;
            }
            rows = self.take_from_all(shards, wanted, txn).await?;
        }
        queue(shards, "RELEASE shardwire_locks", txn)?;
        self.sorted(rows, txn).await
    }

    /// Locks up to `each` rows on every shard. It goes in shard order, so that two such readers do not deadlock.
    async fn take_from_all(&self, shards: &ShardSet, each: usize, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        let mut rows = Vec::new();
        for shard in shards.iter() {
            rows.extend(self.take(shard, each, txn).await?);
        }
        self.sorted(rows, txn).await
    }

    async fn sorted(&self, mut rows: Vec<Keyed>, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        let (Some(Ranking { sql, transport }), [(_, shard, _), _, ..]) = (&self.locking.ranking, &rows[..]) else {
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

    async fn take(&self, shard: ShardId, count: usize, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        let query = ShardQuery::Fragment(self.fragment, &count.to_string());
        let mut stream = FanOut::open(txn, &ShardSet::one(shard), self.run, query, self.formats, Pace::AtOnce).await?;
        let (mut rows, mut out) = (Vec::new(), BytesMut::new());
        while let Some(mut row) = stream.next(txn).await? {
            self.run.budget.charge(row.len())?;
            let mut key = Vec::new();
            if self.locking.ranking.is_some() {
                let values: Vec<Option<&[u8]>> = backend::row_values(&row)?.collect::<Result<_>>()?;
                backend::data_row(&mut out, values.iter().copied().skip(self.merge.width));
                key = out.split().to_vec();
                backend::data_row(&mut out, values.into_iter().take(self.merge.width));
                row = out.split().freeze();
            } else if !self.merge.keys.is_empty() {
                row = sort_key::split(&row, self.merge.width, &self.merge.keys, &mut key, &mut out)?;
            }
            rows.push((key, shard, row));
        }
        stream.finish(txn).await?;
        Ok(rows)
    }
}

fn queue(shards: &ShardSet, sql: &str, txn: &mut Transaction) -> Result<()> {
    shards.iter().try_for_each(|shard| txn.connection(shard).map(|connection| connection.run(sql)))
}
