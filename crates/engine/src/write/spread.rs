//! Runs one write on several shards.
//!
//! A write may wait for a lock on one shard only while it holds no rows on a later one. Two writes of the same rows then
//! queue, as they would in one Postgres, and cannot deadlock. So all shards first try at once, without waiting. From the
//! first shard that would have to wait, the attempts are rolled back, and those shards run one after the other.

use std::collections::VecDeque;

use bytes::Bytes;

use super::returned::{self, ReturningReader, Tally};
use super::{Surroundings, WriteParameters, row_count};
use crate::read::Gathered;
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::Format;
use shardwire_cluster::connection::{Connection, ReplyAction};
use shardwire_planner::write::{self, FoundKeys, Reach, Spread};
use shardwire_txn::transaction::Transaction;

/// Starts an attempt, and keeps the client's own `lock_timeout` in another setting meanwhile.
const BEFORE_ATTEMPT: [&str; 2] = [
    "SAVEPOINT shardwire_attempt",
    "SELECT pg_catalog.set_config('lock_timeout', '5ms', true) \
     WHERE pg_catalog.set_config('shardwire.lock_timeout', pg_catalog.current_setting('lock_timeout'), true) IS NOT NULL",
];
const KEEP_ATTEMPT: [&str; 2] = [
    "SELECT pg_catalog.set_config('lock_timeout', pg_catalog.current_setting('shardwire.lock_timeout'), true)",
    "RELEASE shardwire_attempt",
];
const UNDO_ATTEMPT: &str = "ROLLBACK TO shardwire_attempt; RELEASE shardwire_attempt";

pub struct SpreadRows {
    values: WriteParameters,
    reader: ReturningReader,
    /// In shard order. The first is being read.
    shards: VecDeque<ShardWrite>,
    gathered: Option<Gathered>,
}

struct ShardWrite {
    shard: ShardId,
    sql: String,
    rows: Option<ShardRows>,
    /// Set while it runs as an attempt: how many notices the connection had before.
    attempt: Option<usize>,
}

impl SpreadRows {
    pub(super) async fn open(
        spread: &Spread,
        around: Surroundings<'_>,
        txn: &mut Transaction,
        values: &WriteParameters,
        formats: Vec<Format>,
    ) -> Result<Self> {
        let (mut sql, values, gathered) = values.completed(&spread.statement, txn).await?;
        let mut shards = match (&spread.reach, around.cursor) {
            (Reach::Keys(found), _) => shards_of(found, &values, txn).await?,
            (Reach::Cursor, Some(cursor)) => {
                sql = if cursor.is_gone { write::without_cursor(&sql)? } else { sql };
                ShardSet::one(cursor.shard)
            }
            _ => match &gathered {
                Some(gathered) => gathered.shards.clone(),
                None => spread.statement.footprint().possible_shards(&values.arguments(), &txn.topology().map),
            },
        };
        // Where no row can match, one shard must still check privileges and fire statement triggers.
        if shards.is_empty() {
            shards.insert(txn.any_shard());
        }
        txn.join(&shards, Access::Write).await?;
        let each = |shard| Ok(ShardWrite { shard, sql: around.sql_for(shard, &sql)?, rows: None, attempt: None });
        let (shards, reader) =
            (shards.iter().map(each).collect::<Result<_>>()?, ReturningReader::new(&spread.returning, formats, txn));
        let mut this = Self { values, reader, shards, gathered };
        if spread.is_repeatable && this.shards.len() > 1 {
            this.attempt_all(txn).await?;
        }
        Ok(this)
    }

    /// Starts the write on all shards, with snapshots that agree.
    async fn attempt_all(&mut self, txn: &mut Transaction) -> Result<()> {
        let shards: ShardSet = self.shards.iter().map(|write| write.shard).collect();
        // A portal that holds a snapshot would hide when the write takes its own.
        txn.release_snapshots();
        for attempt in 0.. {
            txn.cancel_handle().check()?;
            let portal = txn.new_portal_name();
            for write in &mut self.shards {
                let connection = txn.connection(write.shard)?;
                write.attempt = Some(connection.notice_count());
                BEFORE_ATTEMPT.into_iter().for_each(|sql| connection.run(sql));
                connection
                    .open_portal(portal.as_bytes(), &self.values.statement(&write.sql)?.request(&self.reader.formats));
                write.rows = Some(ShardRows::executed(txn, write.shard, &portal));
            }
            let start = |_, connection: &mut Connection| {
                connection.execute(portal.as_bytes(), 0, &self.reader.formats, ReplyAction::Keep);
                Ok(())
            };
            match txn.start_together(&shards, attempt, start).await {
                Ok(true) => break,
                Ok(false) => self.undo_attempts(txn).await?,
                // A table is locked, and the shards will wait for it in turn.
                Err(error) if error.is_from_postgres() && error.code() == sqlstate::LOCK_NOT_AVAILABLE => {
                    return self.undo_attempts(txn).await;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Postgres ends a write before it sends any row, so the shards that are left have given none.
    async fn undo_attempts(&mut self, txn: &mut Transaction) -> Result<()> {
        for write in &mut self.shards {
            let connection = txn.connection(write.shard)?;
            // Any other error of a later shard comes again in its turn, unless a lock held now makes it go away.
            if let Err(error) = connection.settle().await
                && (connection.loss().is_some() || error.code() == sqlstate::QUERY_CANCELED)
            {
                return Err(error);
            }
            connection.query(UNDO_ATTEMPT, ReplyAction::Swallow);
            connection.settle().await?;
            connection.drop_notices_beyond(write.attempt.take().unwrap_or(usize::MAX));
            write.rows = None;
        }
        Ok(())
    }

    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        while let Some(write) = self.shards.front_mut() {
            let Some(rows) = &mut write.rows else {
                txn.cancel_handle().check()?;
                txn.turn_to(write.shard).await?;
                let statement = self.values.statement(&write.sql)?;
                write.rows =
                    Some(ShardRows::open(txn, write.shard, &statement.request(&self.reader.formats), false).await?);
                continue;
            };
            match rows.next(txn).await {
                Ok(Some(frame)) => {
                    if let Some(row) = self.reader.read(frame, write.shard, &txn.topology().map)?.shown {
                        return Ok(Some(row));
                    }
                }
                Ok(None) => self.end_shard(txn).await?,
                Err(error) if write.attempt.is_some() && error.code() == sqlstate::LOCK_NOT_AVAILABLE => {
                    self.undo_attempts(txn).await?;
                }
                Err(error) => return Err(self.reader.explain(error)),
            }
        }
        self.gathered.take().map_or(Ok(()), |gathered| gathered.finish(txn))?;
        Ok(None)
    }

    async fn end_shard(&mut self, txn: &mut Transaction) -> Result<()> {
        let Some(ShardWrite { shard, rows: Some(rows), attempt, .. }) = self.shards.pop_front() else { return Ok(()) };
        self.reader.tally.count += row_count(&rows.finish(txn).await?);
        let connection = txn.connection(shard)?;
        KEEP_ATTEMPT.into_iter().filter(|_| attempt.is_some()).for_each(|sql| connection.run(sql));
        Ok(())
    }

    /// What was written on the shards that are done.
    pub fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.reader.tally)
    }
}

async fn shards_of(found: &FoundKeys, values: &WriteParameters, txn: &mut Transaction) -> Result<ShardSet> {
    let (site, mut shards) = (txn.join_any(Access::Read).await?, ShardSet::default());
    let mut rows = ShardRows::open(txn, site, &values.statement(&found.sql)?.request(&[Format::Binary]), false).await?;
    while let Some(row) = rows.next(txn).await? {
        for value in returned::values(&row)?.into_iter().flatten() {
            let key = found.key.key_type.read_binary(value).ok_or_else(returned::other_columns)?;
            shards.insert(txn.topology().map.shard_of(found.key.colo, &key));
        }
    }
    rows.finish(txn).await.map(|_| shards)
}
