//! Runs one write on several shards.
//!
//! A write may wait long for a lock on one shard only while it holds no rows on another, so that it deadlocks only where
//! it would in one Postgres. All shards first try at once, without waiting. If one would have to wait, the attempts are
//! rolled back, and the shards run one after the other, as [`lock_wait::turn`] says. They still start together, for the
//! sake of their snapshots, and each then waits at a gate for its turn. A write that cannot be repeated goes in shard
//! order.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::try_join_all;

use super::as_of::ChosenRows;
use super::moves::Moves;
use super::returned::{self, ReturningReader, Tally};
use super::{Surroundings, WriteParameters, row_count};
use crate::lock_wait;
use crate::read::Gathered;
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Format;
use shardwire_cluster::connection::{Connection, ReplyAction};
use shardwire_cluster::shard::Gate;
use shardwire_planner::write::{self, FoundKeys, Reach, Spread};
use shardwire_txn::transaction::Transaction;

const UNDO_ATTEMPT: &str = "ROLLBACK TO shardwire_attempt; RELEASE shardwire_attempt";

pub struct SpreadRows {
    values: WriteParameters,
    reader: ReturningReader,
    /// In shard order. The first is being read.
    shards: VecDeque<ShardWrite>,
    gathered: Option<Gathered>,
    /// Set if the shards keep to an earlier snapshot, and so need not start together.
    chosen: Option<ChosenRows>,
}

struct ShardWrite {
    shard: ShardId,
    sql: String,
    rows: Option<ShardRows>,
    /// Set while it runs as an attempt: how many notices the connection had before.
    attempt: Option<usize>,
    /// How many milliseconds its attempt may wait for a lock, if not for as long as the client allows.
    patience: Option<u64>,
    gate: Option<Gate>,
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
        shards = txn.confined(shards);
        // Where no row can match, one shard must still check privileges and fire statement triggers.
        if shards.is_empty() {
            shards.insert(txn.any_shard());
        }
        txn.join(&shards, Access::Write).await?;
        for shard in shards.iter().filter(|_| around.may_swap && shards.len() > 1) {
            // The shards then post each row's old and new value together.
            txn.connection(shard)?.run("SET LOCAL shardwire.may_swap = on");
        }
        let each = |shard| {
            Ok(ShardWrite {
                shard,
                sql: around.sql_for(shard, &sql)?,
                rows: None,
                attempt: None,
                patience: None,
                gate: None,
            })
        };
        let mut shards: VecDeque<ShardWrite> = shards.iter().map(each).collect::<Result<_>>()?;
        let mut chosen = None;
        // The rows that a locking query has returned may be newer than the snapshot.
        if let Some(as_of) = spread.as_of.as_ref().filter(|_| !around.locks_rows) {
            let mut writes: Vec<_> = shards.iter_mut().map(|write| (write.shard, &mut write.sql)).collect();
            chosen = Box::pin(ChosenRows::open(as_of, &mut writes, &values, txn)).await?;
        }
        let mut reader = ReturningReader::new(&spread.returning, formats, txn);
        reader.tally.moves = around.may_move.then(Moves::default);
        let mut this = Self { values, reader, shards, gathered, chosen };
        if this.shards.len() > 1 && spread.is_repeatable {
            this.run_without_deadlock(txn).await?;
        } else if this.shards.len() > 1 {
            this.start_in_turn(txn).await?;
        }
        Ok(this)
    }

    async fn run_without_deadlock(&mut self, txn: &mut Transaction) -> Result<()> {
        let (lowest, mut contended) = (self.shards.front().map(|write| write.shard), None);
        for round in 0.. {
            let (first, patience) = lock_wait::turn(round, lowest, contended);
            self.shards.make_contiguous().sort_by_key(|write| (Some(write.shard) != first, write.shard));
            self.shards.iter_mut().for_each(|it| it.patience = (Some(it.shard) != first).then_some(patience));
            let started = if first.is_some() { self.start_in_turn(txn).await } else { self.start_all(None, txn).await };
            contended = match started {
                Err(error) if first.is_none() && lock_wait::gave_up(&error) => lowest,
                Err(error) => return Err(self.reader.explain(error)),
                Ok(()) => match self.await_all(txn).await? {
                    None => break,
                    contended => contended,
                },
            };
            self.undo_attempts(txn).await?;
        }
        Ok(())
    }

    /// Lets each shard run in its turn. Returns the first that gave up a wait.
    async fn await_all(&mut self, txn: &mut Transaction) -> Result<Option<ShardId>> {
        for write in &mut self.shards {
            write.gate = None;
            if write.rows.is_none() {
                txn.turn_to(write.shard).await?;
                let portal = txn.new_portal_name();
                write.bind(&portal, None, &self.values, &self.reader.formats, txn)?;
                let execute = ShardRows::executor(txn, &portal, &self.reader.formats);
                execute(txn.connection(write.shard)?);
            }
            let Some(rows) = &mut write.rows else { continue };
            match rows.await_first(txn).await {
                Err(error) if write.patience.is_some() && lock_wait::gave_up(&error) => return Ok(Some(write.shard)),
                outcome => outcome.map_err(|error| self.reader.explain(error))?,
            }
        }
        Ok(None)
    }

    /// Where the snapshots need no care, each shard starts only when its turn comes.
    async fn start_in_turn(&mut self, txn: &mut Transaction) -> Result<()> {
        if self.chosen.is_some() || !txn.needs_statement_snapshot() {
            return Ok(());
        }
        let key = rand::random_range(1 << 62..i64::MAX);
        let gated: Option<Vec<String>> =
            self.shards.iter().map(|write| write::gated(&write.sql, key)).collect::<Result<_>>()?;
        let (Some(gated), topology) = (gated, txn.topology().clone()) else { return Ok(()) };
        let closing = self.shards.iter_mut().map(async |write| {
            write.gate = Some(topology.shard(write.shard)?.close_gate(key).await?);
            Ok::<_, Error>(())
        });
        // Boxed, since the type of a future that may dial a shard is too deep for the compiler.
        try_join_all(closing.map(FutureExt::boxed).collect::<Vec<_>>()).await?;
        self.start_all(Some(&gated), txn).await
    }

    /// Starts the write on all shards, under a savepoint and with snapshots that agree. `gated` has each one's SQL.
    async fn start_all(&mut self, gated: Option<&[String]>, txn: &mut Transaction) -> Result<()> {
        let shards: ShardSet = self.shards.iter().map(|write| write.shard).collect();
        if self.chosen.is_none() {
            // A portal that holds a snapshot would hide when the write takes its own.
            txn.release_snapshots();
        }
        for attempt in 0.. {
            txn.cancel_handle().check()?;
            let portal = txn.new_portal_name();
            for (at, write) in self.shards.iter_mut().enumerate() {
                let sql = gated.and_then(|gated| gated.get(at));
                write.bind(&portal, sql.map(String::as_str), &self.values, &self.reader.formats, txn)?;
            }
            let execute = ShardRows::executor(txn, &portal, &self.reader.formats);
            let start = move |_, connection: &mut Connection| {
                execute(connection);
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
            let Some(notices) = write.attempt.take() else { continue };
            let participant = txn.participant(write.shard)?;
            match write.gate {
                Some(_) => participant.interrupt().await,
                None => _ = participant.settle().await,
            }
            participant.query(UNDO_ATTEMPT, ReplyAction::Swallow);
            participant.settle().await?;
            participant.drop_notices_beyond(notices);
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
        let Some(ShardWrite { shard, rows: Some(rows), attempt, patience, .. }) = self.shards.pop_front() else {
            return Ok(());
        };
        self.reader.tally.count += row_count(&rows.finish(txn).await?);
        if attempt.is_some() {
            if patience.is_some() {
                lock_wait::restore(txn.connection(shard)?);
            }
            txn.release_own_savepoint(shard, "shardwire_attempt")?;
        }
        Ok(())
    }

    /// What was written on the shards that are done.
    pub fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.reader.tally)
    }
}

impl ShardWrite {
    /// Queues an attempt into a portal that has yet to be run.
    fn bind(
        &mut self,
        portal: &str,
        gated: Option<&str>,
        values: &WriteParameters,
        formats: &[Format],
        txn: &mut Transaction,
    ) -> Result<()> {
        let (connection, statement) = (txn.connection(self.shard)?, values.statement(gated.unwrap_or(&self.sql))?);
        self.attempt = Some(connection.notice_count());
        connection.run("SAVEPOINT shardwire_attempt");
        if let Some(patience) = self.patience {
            if gated.is_some() {
                // A table's lock is waited for without a limit, since the shards start together.
                connection.parse_unnamed(&statement.sql, &statement.types, None, ReplyAction::Swallow);
            }
            lock_wait::limit(connection, patience);
        }
        connection.open_portal(portal.as_bytes(), &statement.request(formats));
        self.rows = Some(ShardRows::executed(txn, self.shard, portal));
        Ok(())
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
