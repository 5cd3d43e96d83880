//! A cursor that locks rows on several shards. As in Postgres, a row is locked when it is fetched, and no sooner.
//!
//! A merge must know each shard's next row, and fetching that would lock it. So the same query runs a second time
//! without its locking clauses, only to tell which shard comes next.

use std::future::poll_fn;

use bytes::{Bytes, BytesMut};

use super::{Locker, RowLocks};
use crate::read::fan_out::{FanOut, ShardQuery};
use crate::read::sort_key;
use crate::shard_rows::Pace;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;
use shardwire_planner::read::SortKey;
use shardwire_txn::transaction::Transaction;

pub struct LockingCursor {
    locking: FanOut,
    /// Set if the rows are sorted.
    preview: Option<Preview>,
    /// What is known of each shard's next row.
    heads: Vec<Head>,
}

struct Preview {
    streams: FanOut,
    keys: Vec<SortKey>,
    width: usize,
}

enum Head {
    Unknown,
    /// Its sort key is at least this. The locking query may skip rows, but has no others.
    Seen(Vec<u8>),
    /// It has no more, unless a row has changed since the query began.
    Unseen,
    Locked(Vec<u8>, Bytes),
    Ended,
}

impl Locker<'_> {
    pub async fn cursor(
        &self,
        locks: &RowLocks,
        shards: &ShardSet,
        row_count: &str,
        txn: &mut Transaction,
    ) -> Result<LockingCursor> {
        let query = |fragment| ShardQuery::Fragment(fragment, row_count);
        let locking = FanOut::open(txn, shards, self.run, query(self.fragment), self.formats, Pace::Row).await?;
        let mut preview = None;
        if let Some(merge) = self.fragment.merge.as_ref().filter(|merge| !merge.keys.is_empty()) {
            let streams =
                FanOut::open(txn, shards, self.run, query(&locks.unlocked), self.formats, Pace::Client).await?;
            preview = Some(Preview { streams, keys: merge.keys.clone(), width: merge.width });
        }
        Ok(LockingCursor { locking, preview, heads: shards.iter().map(|_| Head::Unknown).collect() })
    }
}

impl LockingCursor {
    /// No reply is in flight when this returns.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        loop {
            for (at, head) in self.heads.iter_mut().enumerate().filter(|(_, head)| matches!(head, Head::Unknown)) {
                *head = Head::Unseen;
                if let Some(preview) = &mut self.preview
                    && let Some(row) = next_of(&mut preview.streams, at, txn).await?
                {
                    *head = Head::Seen(preview.split(&row)?.0);
                }
            }
            let Some(at) = self.least() else { return Ok(None) };
            if let Head::Locked(_, row) = std::mem::replace(&mut self.heads[at], Head::Unknown) {
                return Ok(Some(row));
            }
            self.heads[at] = match (next_of(&mut self.locking, at, txn).await?, &self.preview) {
                (Some(row), Some(preview)) => preview.split(&row).map(|(key, row)| Head::Locked(key, row))?,
                (Some(row), None) => Head::Locked(Vec::new(), row),
                (None, _) => Head::Ended,
            };
        }
    }

    fn least(&self) -> Option<usize> {
        let ranks = self.heads.iter().enumerate().filter_map(|(at, head)| match head {
            Head::Locked(key, _) => Some((false, &key[..], false, at)),
            Head::Seen(key) => Some((false, &key[..], true, at)),
            Head::Unknown | Head::Unseen => Some((true, &[][..], true, at)),
            Head::Ended => None,
        });
        ranks.min().map(|(.., at)| at)
    }

    pub async fn finish(self, txn: &mut Transaction) -> Result<()> {
        if let Some(preview) = self.preview {
            preview.streams.finish(txn).await?;
        }
        self.locking.finish(txn).await
    }
}

impl Preview {
    /// A row's sort key, and the row without its hidden columns.
    fn split(&self, row: &[u8]) -> Result<(Vec<u8>, Bytes)> {
        let mut key = Vec::new();
        let row = sort_key::split(row, self.width, &self.keys, &mut key, &mut BytesMut::new())?;
        Ok((key, row))
    }
}

/// Leaves the shard's connection free for the other query.
async fn next_of(streams: &mut FanOut, at: usize, txn: &mut Transaction) -> Result<Option<Bytes>> {
    let row = poll_fn(|cx| streams.poll(at, cx, txn)).await?;
    streams.pause(txn).await.map(|()| row)
}
