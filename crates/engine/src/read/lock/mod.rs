//! Reads that lock rows on several shards. They wait only where one Postgres could wait, so that clients which lock
//! rows in one order, by whatever statements, do not deadlock.

mod attempts;
mod candidates;
mod clauses;
mod cursor;
mod limited;

use bytes::{Bytes, BytesMut};

pub(super) use self::clauses::RowLocks;
pub(super) use self::cursor::LockingCursor;
use super::run::Run;
use super::sort_key;
use super::staging::KEPT_BYTES;
use crate::budget::Budget;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::{Format, backend};
use shardwire_planner::read::Fragment;
use shardwire_txn::transaction::Transaction;

/// A row's sort key (or its hidden columns, if Postgres does the sorting), its shard, and the row.
type Keyed = (Vec<u8>, ShardId, Bytes);

pub(super) struct Locker<'l> {
    pub run: &'l Run<'l>,
    pub fragment: &'l Fragment,
    pub formats: &'l [Format],
}

/// The rows of one attempt.
struct Taken {
    rows: Vec<Keyed>,
    budget: Budget,
    /// Rows that do not fit in memory are dropped, and not an error.
    may_drop: bool,
    has_dropped: bool,
}

impl Locker<'_> {
    /// Locks all rows of a fragment, and returns them in order unless they are too many to hold.
    pub async fn lock_all(&self, shards: &ShardSet, txn: &mut Transaction) -> Result<Option<(Vec<Bytes>, Budget)>> {
        attempts::begin(shards, txn).await?;
        let mut taken = Taken { may_drop: true, ..Taken::new(txn) };
        self.take_without_deadlock(&[(shards.clone(), "ALL".into())], &mut taken, txn).await?;
        attempts::end(shards, txn)?;
        taken.rows.sort_by(|a, b| a.0.cmp(&b.0));
        Ok((!taken.has_dropped).then(|| (taken.rows.into_iter().map(|(.., row)| row).collect(), taken.budget)))
    }

    /// Adds a row that a shard sent, without its hidden columns.
    fn keep(&self, shard: ShardId, mut row: Bytes, taken: &mut Taken) -> Result<()> {
        if !taken.may_drop {
            taken.budget.charge(row.len())?;
        } else if taken.has_dropped || !taken.budget.charge_if_spare(row.len() + size_of::<Keyed>(), KEPT_BYTES) {
            (taken.rows, taken.has_dropped) = (Vec::new(), true);
            return Ok(());
        }
        let (mut key, mut out) = (Vec::new(), BytesMut::new());
        match &self.fragment.merge {
            Some(merge) if merge.locking.as_ref().is_some_and(|locking| locking.ranking.is_some()) => {
                let values: Vec<Option<&[u8]>> = backend::row_values(&row)?.collect::<Result<_>>()?;
                backend::data_row(&mut out, values.iter().copied().skip(merge.width));
                key = out.split().to_vec();
                backend::data_row(&mut out, values.into_iter().take(merge.width));
                row = out.freeze();
            }
            Some(merge) if !merge.keys.is_empty() => {
                row = sort_key::split(&row, merge.width, &merge.keys, &mut key, &mut out)?;
            }
            _ => {}
        }
        taken.rows.push((key, shard, row));
        Ok(())
    }
}

impl Taken {
    fn new(txn: &Transaction) -> Self {
        Self { rows: Vec::new(), budget: Budget::new(txn), may_drop: false, has_dropped: false }
    }
}
