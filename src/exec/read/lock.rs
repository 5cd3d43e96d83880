//! A limited read that locks its rows, as a queue's worker sends it. Each shard would lock as many rows as the limit
//! allows, and other workers would skip them; here only the rows that are returned stay locked.

use bytes::{Bytes, BytesMut};

use super::fan_out::FanOut;
use super::{Run, sort_key};
use crate::error::Result;
use crate::placement::{ShardId, ShardSet};
use crate::plan::read::{Locking, Merge};
use crate::txn::transaction::Transaction;
use crate::wire::backend::Status;
use crate::wire::{Format, Parameter};

const INT8: u32 = 20;
/// How often the surplus is let go before it is kept, when other transactions take rows in between.
const ATTEMPTS: usize = 3;

/// A row under its sort key.
type Keyed = (Vec<u8>, ShardId, Bytes);

struct Locker<'l> {
    run: Run,
    merge: &'l Merge,
    sql: &'l str,
    formats: &'l [Format],
}

impl Run {
    pub(super) async fn lock(
        &self,
        merge: &Merge,
        locking: &Locking,
        wanted: u64,
        shards: &ShardSet,
        txn: &mut Transaction,
        formats: &[Format],
    ) -> Result<Vec<Bytes>> {
        let wanted = usize::try_from(wanted.min(i64::MAX as u64)).unwrap_or(usize::MAX);
        let mut locker = Locker { run: self.clone(), merge, sql: &locking.sql, formats };
        locker.run.types.push(INT8);
        let rows = if merge.keys.is_empty() {
            // A worker that cannot wait may start anywhere, so that no shard's rows are always last.
            let first = if locking.skips_locked { rand::random_range(0..shards.len()) } else { 0 };
            let mut rows = Vec::new();
            for shard in shards.iter().skip(first).chain(shards.iter().take(first)) {
                if rows.len() < wanted {
                    rows.extend(locker.take(shard, wanted - rows.len(), txn).await?);
                }
            }
            rows
        } else {
            locker.first_in_order(shards, wanted, txn).await?
        };
        Ok(rows.into_iter().map(|(.., row)| row).collect())
    }
}

impl Locker<'_> {
    async fn first_in_order(&mut self, shards: &ShardSet, wanted: usize, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        // Outside a block, every lock ends with the statement.
        let keeps_locks = shards.iter().all(|shard| txn.link(shard).is_ok_and(|link| link.status() == Status::InBlock));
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
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(rows)
    }

    /// In shard order, so that two readers that wait for locks do not deadlock.
    async fn take_from_all(&mut self, shards: &ShardSet, each: usize, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        let mut rows = Vec::new();
        for shard in shards.iter() {
            rows.extend(self.take(shard, each, txn).await?);
        }
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(rows)
    }

    async fn take(&mut self, shard: ShardId, count: usize, txn: &mut Transaction) -> Result<Vec<Keyed>> {
        self.run.parameters.push(Parameter::text(count.to_string()));
        let mut stream = FanOut::open(txn, &ShardSet::one(shard), &self.run, self.sql, self.formats, false).await?;
        self.run.parameters.pop();
        let (mut rows, mut out) = (Vec::new(), BytesMut::new());
        while let Some(mut row) = stream.next(txn).await? {
            self.run.budget.charge(row.len())?;
            let mut key = Vec::new();
            if !self.merge.keys.is_empty() {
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
