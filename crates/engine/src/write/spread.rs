//! Runs one write on several shards.
//!
//! A write may wait for a lock on one shard only while it holds no rows on a later one. Two writes of the same rows then
//! queue, as they would in one Postgres, and cannot deadlock. So all shards first try at once, without waiting. If one
//! would have to wait, the attempts are rolled back, and the shards run one after the other. They still start together,
//! for the sake of their snapshots, and each then waits at a gate for its turn.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::as_of::ChosenRows;
use super::moves::Moves;
use super::returned::{self, ReturningReader, Tally};
use super::{Surroundings, WriteParameters, row_count};
use crate::read::Gathered;
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::Format;
use shardwire_cluster::connection::{Connection, ReplyAction};
use shardwire_cluster::shard::Gate;
use shardwire_planner::write::{self, FoundKeys, Reach, Spread};
use shardwire_txn::transaction::Transaction;

/// Keeps the client's own `lock_timeout` in another setting meanwhile.
const STOP_WAITING: &str = "SELECT pg_catalog.set_config('lock_timeout', '5ms', true) \
    WHERE pg_catalog.set_config('shardwire.lock_timeout', pg_catalog.current_setting('lock_timeout'), true) IS NOT NULL";
const WAIT_AGAIN: &str =
    "SELECT pg_catalog.set_config('lock_timeout', pg_catalog.current_setting('shardwire.lock_timeout'), true)";
const UNDO_ATTEMPT: &str = "ROLLBACK TO shardwire_attempt; RELEASE shardwire_attempt";

pub struct SpreadRows {
    values: WriteParameters,
    reader: ReturningReader,
    /// In shard order. The first is being read.
    shards: VecDeque<ShardWrite>,
    gathered: Option<Gathered>,
    /// Set if the shards keep to an earlier snapshot, and so need not start together.
    chosen: Option<ChosenRows>,
    order: Order,
}

struct ShardWrite {
    shard: ShardId,
    sql: String,
    rows: Option<ShardRows>,
    /// Set while it runs as an attempt: how many notices the connection had before.
    attempt: Option<usize>,
    gate: Option<Gate>,
}

/// How the shards run once they have started.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    /// A shard that would have to wait for a lock fails.
    AtOnce,
    /// Each waits at its gate.
    InTurn,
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
        let each =
            |shard| Ok(ShardWrite { shard, sql: around.sql_for(shard, &sql)?, rows: None, attempt: None, gate: None });
        let mut shards: VecDeque<ShardWrite> = shards.iter().map(each).collect::<Result<_>>()?;
        let mut chosen = None;
        // The rows that a locking query has returned may be newer than the snapshot.
        if let Some(as_of) = spread.as_of.as_ref().filter(|_| !around.locks_rows) {
            let mut writes: Vec<_> = shards.iter_mut().map(|write| (write.shard, &mut write.sql)).collect();
            chosen = Box::pin(ChosenRows::open(as_of, &mut writes, &values, txn)).await?;
        }
        let reader = ReturningReader::new(&spread.returning, formats, txn);
        let mut this = Self { values, reader, shards, gathered, chosen, order: Order::AtOnce };
        if this.shards.len() > 1 && !(spread.is_repeatable && this.run_at_once(txn).await?) {
            this.start_in_turn(txn).await?;
        }
        Ok(this)
    }

    /// Returns false, having undone all, if a shard would have to wait for a lock.
    async fn run_at_once(&mut self, txn: &mut Transaction) -> Result<bool> {
        let attempt = async {
            self.start_all(txn).await?;
            for rows in self.shards.iter_mut().filter_map(|write| write.rows.as_mut()) {
                rows.await_first(txn).await?;
            }
            Ok::<_, Error>(())
        };
        match attempt.await {
            Ok(()) => Ok(true),
            Err(error) if error.is_from_postgres() && error.code() == sqlstate::LOCK_NOT_AVAILABLE => {
                self.undo_attempts(txn).await.map(|()| false)
            }
            Err(error) => Err(self.reader.explain(error)),
        }
    }

    /// Where the snapshots need no care, each shard starts only when [`Self::next`] comes to it.
    async fn start_in_turn(&mut self, txn: &mut Transaction) -> Result<()> {
        if self.chosen.is_some() || !txn.needs_statement_snapshot() {
            return Ok(());
        }
        let key = rand::random_range(1 << 62..i64::MAX);
        let gated: Option<Vec<String>> =
            self.shards.iter().map(|write| write::gated(&write.sql, key)).collect::<Result<_>>()?;
        let (Some(gated), topology) = (gated, txn.topology().clone()) else { return Ok(()) };
        let closing = self.shards.iter_mut().zip(gated).map(async |(write, sql)| {
            (write.sql, write.gate) = (sql, Some(topology.shard(write.shard)?.close_gate(key).await?));
            Ok::<_, Error>(())
        });
        try_join_all(closing.collect::<Vec<_>>()).await?;
        self.order = Order::InTurn;
        self.start_all(txn).await
    }

    /// Starts the write on all shards, under a savepoint and with snapshots that agree.
    async fn start_all(&mut self, txn: &mut Transaction) -> Result<()> {
        let shards: ShardSet = self.shards.iter().map(|write| write.shard).collect();
        if self.chosen.is_none() {
            // A portal that holds a snapshot would hide when the write takes its own.
            txn.release_snapshots();
        }
        for attempt in 0.. {
            txn.cancel_handle().check()?;
            let portal = txn.new_portal_name();
            for write in &mut self.shards {
                let (connection, statement) = (txn.connection(write.shard)?, self.values.statement(&write.sql)?);
                write.attempt = Some(connection.notice_count());
                connection.run("SAVEPOINT shardwire_attempt");
                if self.order == Order::AtOnce {
                    connection.run(STOP_WAITING);
                }
                connection.open_portal(portal.as_bytes(), &statement.request(&self.reader.formats));
                write.rows = Some(ShardRows::executed(txn, write.shard, &portal));
            }
            let start = |_, connection: &mut Connection| {
                connection.execute(portal.as_bytes(), 0, &self.reader.formats, ReplyAction::Keep);
                Ok(())
            };
            if self.chosen.is_some() {
                return txn.start_on(&shards, start).await;
            }
            if txn.start_together(&shards, attempt, start).await? {
                break;
            }
            self.undo_attempts(txn).await?;
        }
        Ok(())
    }

    /// Any other error of a shard comes again in the next attempt, unless a lock held by then makes it go away.
    async fn undo_attempts(&mut self, txn: &mut Transaction) -> Result<()> {
        for write in &mut self.shards {
            let participant = txn.participant(write.shard)?;
            match self.order {
                Order::InTurn => participant.interrupt().await,
                Order::AtOnce => _ = participant.settle().await,
            }
            participant.query(UNDO_ATTEMPT, ReplyAction::Swallow);
            participant.settle().await?;
            participant.drop_notices_beyond(write.attempt.take().unwrap_or(usize::MAX));
            write.rows = None;
        }
        txn.cancel_handle().check()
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
            write.gate = None;
            match rows.next(txn).await {
                Ok(Some(frame)) => {
                    if let Some(row) = self.reader.read(frame, write.shard, &txn.topology().map)?.shown {
                        return Ok(Some(row));
                    }
                }
                Ok(None) => self.end_shard(txn).await?,
                Err(error) => return Err(self.reader.explain(error)),
            }
        }
        if let Some(chosen) = self.chosen.take() {
            chosen.close(txn).await?;
        }
        self.gathered.take().map_or(Ok(()), |gathered| gathered.finish(txn))?;
        Ok(None)
    }

    async fn end_shard(&mut self, txn: &mut Transaction) -> Result<()> {
        let Some(ShardWrite { shard, rows: Some(rows), attempt, .. }) = self.shards.pop_front() else { return Ok(()) };
        self.reader.tally.count += row_count(&rows.finish(txn).await?);
        let connection = txn.connection(shard)?;
        if attempt.is_some() {
            if self.order == Order::AtOnce {
                connection.run(WAIT_AGAIN);
            }
            connection.run("RELEASE shardwire_attempt");
        }
        Ok(())
    }

    pub fn allow_moves(&mut self) {
        self.reader.tally.moves = Some(Moves::default());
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
