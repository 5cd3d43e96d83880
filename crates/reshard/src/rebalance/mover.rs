//! Moves rows from one shard to others, a batch at a time.
//!
//! A batch is deleted on its source and stored on its target in the transaction that changes the map. So no shard ever
//! shows a row that it does not own, to scans, constraints or routines, and a kill loses the work of one batch at most.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::places::{self, Place, Places};
use super::plan::Transfer;
use super::routers::{self, Readiness, Routers, Waiting};
use super::sessions::Sessions;
use super::table::{ShardedTable, pipe};
use crate::copy::first_field;
use crate::monitor::Monitor;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Layout, ShardId, Unit};
use shardwire_base::{fail_point, sqlstate};
use shardwire_cluster::moves::{Batch, Users};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::Stored;
use shardwire_cluster::topology::Topology;

/// Batches are sized so that copying one takes this long.
const COPY_TIME: Duration = Duration::from_millis(60);
const FIRST_BATCH_ROWS: usize = 500;
const FEWEST_BATCH_ROWS: usize = 100;
const ROWS_PER_STATEMENT: usize = 100_000;
/// How long a hold waits for the transactions that use the batch. It doubles after every few failures, or else a steady
/// stream of longer transactions would stop the move for good.
const PATIENCE: Duration = Duration::from_millis(80);
const FAILURES_PER_DOUBLING: u32 = 3;
const MOST_DOUBLINGS: u32 = 8;
const RETRY_AFTER: Duration = Duration::from_millis(50);

pub struct Mover<'a> {
    topology: &'a Topology,
    monitor: &'a Monitor,
    sessions: Sessions<'a>,
    routers: Routers,
    /// The map as it was last stored.
    stored: Stored,
    batch_rows: usize,
    /// Recent holds that timed out, indexed by [`Users`].
    failures: [u32; 2],
    pub longest_hold: Duration,
}

/// One colo's rows on one shard.
struct Source<'a> {
    colo: ColoId,
    shard: &'a Shard,
    tables: &'a [ShardedTable],
    places: Places<'a>,
    /// The units that are still to move, each with its target.
    pending: Vec<(Unit, ShardId)>,
}

enum Attempt {
    Moved,
    /// Holds what was in the way.
    GivenUp(&'static str),
}

impl<'a> Mover<'a> {
    /// `stored` may set keys apart that the stored map does not.
    pub fn new(topology: &'a Topology, stored: Stored, sessions: Sessions<'a>, monitor: &'a Monitor) -> Self {
        Self {
            topology,
            monitor,
            sessions,
            routers: Routers::default(),
            stored,
            batch_rows: FIRST_BATCH_ROWS,
            failures: [0; 2],
            longest_hold: Duration::ZERO,
        }
    }

    /// Carries out transfers that have the same colo and source.
    pub async fn run(&mut self, transfers: &[Transfer], tables: &[ShardedTable]) -> Result<()> {
        let Some(&Transfer { colo, from, .. }) = transfers.first() else { return Ok(()) };
        let (shard, session) = (&**self.topology.shard(from)?, self.sessions.on(from)?);
        let pending: Vec<_> = transfers.iter().flat_map(|it| it.units.iter().map(|&unit| (unit, it.to))).collect();
        places::start_noting(&session, tables).await.map_err(|error| shard.tag_error(error))?;
        let places = self.scan(shard, colo, tables, &pending).await?;
        fail_point::reach("rebalance.scanned").await;
        let mut source = Source { colo, shard, tables, places, pending };
        self.batch_rows = FIRST_BATCH_ROWS;
        self.announce(&source).await?;
        self.sessions.release().await?;
        let (mut waiting, mut is_retry) = (Waiting::new(self.monitor), false);
        while let Some((batch, &(_, target))) = self.stored.document.batch.clone().zip(source.pending.first()) {
            fail_point::reach("rebalance.announced").await;
            if let Some(reason) = self.await_routers(&source, is_retry).await? {
                waiting.pause(&reason).await;
                continue;
            }
            fail_point::reach("rebalance.ready").await;
            if source.places.are_outdated(&session).await? {
                source.places = self.scan(shard, colo, tables, &source.pending).await?;
            }
            source.places.catch_up(&session).await.map_err(|error| shard.tag_error(error))?;
            let started = Instant::now();
            let attempt = self.attempt(&mut source, &batch.units, target).await?;
            // After a failure, the new revision lets the transactions that were in the way end while nobody is held.
            self.announce(&source).await?;
            self.sessions.release().await?;
            self.longest_hold = self.longest_hold.max(started.elapsed());
            is_retry = matches!(attempt, Attempt::GivenUp(_));
            match attempt {
                Attempt::Moved => {
                    waiting = Waiting::new(self.monitor);
                    fail_point::reach("rebalance.moved").await;
                }
                Attempt::GivenUp(obstacle) => _ = tokio::join!(waiting.pause(obstacle), sleep(RETRY_AFTER)),
            }
        }
        source.places.catch_up(&session).await.map_err(|error| shard.tag_error(error))?;
        places::stop_noting(&session).await.map_err(|error| shard.tag_error(error))
    }

    fn layout(&self, colo: ColoId) -> Result<&Layout> {
        self.stored.document.colos.get(usize::from(colo.0)).ok_or_else(|| Error::internal("a colo has vanished"))
    }

    async fn scan<'t>(
        &self,
        shard: &Shard,
        colo: ColoId,
        tables: &'t [ShardedTable],
        pending: &[(Unit, ShardId)],
    ) -> Result<Places<'t>> {
        let (session, units) = (self.sessions.on(shard.id)?, pending.iter().map(|(unit, _)| *unit).collect::<Vec<_>>());
        Places::scan(&session, tables, self.layout(colo)?, &units).await.map_err(|error| shard.tag_error(error))
    }

    /// Stores a new revision of the map with the next batch, or with none if the source has nothing left to move.
    async fn announce(&mut self, source: &Source<'_>) -> Result<()> {
        let (mut units, mut rows) = (Vec::new(), 0);
        for &(unit, target) in &source.pending {
            let count = source.places.count(unit);
            if target != source.pending[0].1 || rows > 0 && rows + count > self.batch_rows {
                break;
            }
            rows += count;
            units.push(unit);
        }
        units.sort_unstable();
        self.stored.document.batch = (!units.is_empty()).then_some(Batch { colo: source.colo, units, commit: None });
        self.stored.revision += 1;
        self.stored.write(&**self.sessions.home()?).await
    }

    /// Fences the source once every router is ready for the batch. Otherwise it returns what to wait for.
    async fn await_routers(&mut self, source: &Source<'_>, is_retry: bool) -> Result<Option<String>> {
        match self.routers.readiness(self.topology.home()?, source.shard, self.stored.revision).await? {
            Readiness::Waiting(reason) => return Ok(Some(reason)),
            Readiness::Ready if !is_retry => {}
            Readiness::Ready => self.await_writers(source.shard).await?,
            Readiness::MustAnnounceAgain => {
                self.await_writers(source.shard).await?;
                return self.announce(source).await.map(|()| Some("routers that come and go".into()));
            }
        }
        routers::raise_fence(source.shard, self.stored.revision).await.map(|()| None)
    }

    async fn await_writers(&self, shard: &Shard) -> Result<()> {
        while !routers::writers_end(shard, Duration::from_secs(15)).await? {
            self.monitor.say(&format!("waiting for a transaction that has written on {shard}"));
        }
        Ok(())
    }

    async fn attempt(&mut self, source: &mut Source<'_>, units: &[Unit], target: ShardId) -> Result<Attempt> {
        let obstacle = match self.stage(source, units, target).await {
            Ok(Ok(rows)) => return self.commit(source, units, target, rows).await.map(|()| Attempt::Moved),
            Ok(Err(obstacle)) => obstacle,
            Err(error) if [sqlstate::LOCK_NOT_AVAILABLE, sqlstate::T_R_DEADLOCK_DETECTED].contains(&&*error.code()) => {
                "a lock on the moving rows"
            }
            Err(error) => return Err(error),
        };
        self.sessions.roll_back().await.map(|()| Attempt::GivenUp(obstacle))
    }

    /// Does all but commit. Returns the number of rows, or else what is in the way.
    async fn stage(
        &mut self,
        source: &mut Source<'_>,
        units: &[Unit],
        target: ShardId,
    ) -> Result<Result<u64, &'static str>> {
        const LONG_TRANSACTIONS: &str = "a break between the transactions that use the moving rows";
        // A single key or partition can be of any size. Lone reads then go on while it is copied, unless that has failed.
        let is_large = units.iter().map(|&unit| source.places.count(unit)).sum::<usize>() > 2 * self.batch_rows;
        let holds_readers_last = is_large && self.failures[Users::Readers as usize] == 0;
        if !(holds_readers_last || self.hold(Users::Readers, Duration::ZERO).await?)
            || !self.hold(Users::Writers, Duration::ZERO).await?
        {
            return Ok(Err(LONG_TRANSACTIONS));
        }
        fail_point::reach("rebalance.held").await;
        let patience = self.patience(Users::Writers);
        let (readiness, are_decided) = tokio::try_join!(
            self.routers.readiness(self.topology.home()?, source.shard, self.stored.revision),
            routers::prepared_transactions_end(source.shard, patience)
        )?;
        if !matches!(readiness, Readiness::Ready) {
            return Ok(Err("routers that come and go"));
        } else if !are_decided {
            // The hold has just been counted as a success.
            self.failures[Users::Writers as usize] += 2;
            return Ok(Err("a prepared transaction"));
        }
        let started = Instant::now();
        let Some(rows) = self.copy(source, units, target).await? else { return Ok(Err("a table that is rewritten")) };
        self.resize_batches(rows, started.elapsed());
        fail_point::reach("rebalance.copied").await;
        if holds_readers_last && !self.hold(Users::Readers, started.elapsed()).await? {
            return Ok(Err(LONG_TRANSACTIONS));
        }
        Ok(Ok(rows))
    }

    fn patience(&self, users: Users) -> Duration {
        PATIENCE * (1 << (self.failures[users as usize] / FAILURES_PER_DOUBLING).min(MOST_DOUBLINGS))
    }

    async fn hold(&mut self, users: Users, at_least: Duration) -> Result<bool> {
        let patience = self.patience(users).max(at_least);
        let is_held = self.sessions.hold(users, patience).await?;
        let failures = &mut self.failures[users as usize];
        *failures = if is_held { failures.saturating_sub(1) } else { *failures + 1 };
        Ok(is_held)
    }

    /// Returns the number of rows. `None` if they are no longer where the scan found them.
    async fn copy(&mut self, source: &mut Source<'_>, units: &[Unit], target: ShardId) -> Result<Option<u64>> {
        let (from, to) = (source.shard, &**self.topology.shard(target)?);
        let (reader, writer) = (self.sessions.on(from.id)?, self.sessions.on(target)?);
        self.sessions.begin(from.id, target).await?;
        source.places.catch_up(&reader).await.map_err(|error| from.tag_error(error))?;
        let (layout, mut rows, mut is_exact) = (self.layout(source.colo)?, 0, true);
        for (table, places) in source.places.of(units) {
            let ShardedTable { sql, columns, .. } = table;
            for places in places.chunks(ROWS_PER_STATEMENT) {
                let delete = format!("DELETE FROM ONLY {sql} WHERE {} RETURNING {columns}", Place::condition(places));
                let check = |line: &[u8]| {
                    is_exact &= units.binary_search(&table.unit_of(layout, first_field(line).as_deref())).is_ok();
                };
                let count = pipe((from, &reader), &delete, (to, &writer), &format!("{sql} ({columns})"), check).await?;
                is_exact &= count == places.len() as u64;
                rows += count;
            }
        }
        if source.places.are_outdated(&reader).await? {
            return Ok(None);
        } else if !is_exact {
            let error = Error::new(sqlstate::DATA_CORRUPTED, "the moving rows were changed while routers were held");
            return Err(from.tag_error(error.with_hint("Write only through routers, and run the command again.")));
        }
        if source.tables.iter().any(|table| table.has_claims) {
            self.sessions.forward_claims(from.id, target).await?;
        }
        Ok(Some(rows))
    }

    fn resize_batches(&mut self, rows: u64, took: Duration) {
        let fitting = (rows as f64 * COPY_TIME.div_duration_f64(took)) as usize;
        // A small batch that was quick says nothing against a larger size, since much of its time is overhead.
        let fewest = if took < COPY_TIME { self.batch_rows } else { FEWEST_BATCH_ROWS };
        self.batch_rows = fitting.min(self.batch_rows.max(rows as usize) * 2).max(fewest);
    }

    async fn commit(&mut self, source: &mut Source<'_>, units: &[Unit], target: ShardId, rows: u64) -> Result<()> {
        let layout = self.stored.document.colos.get_mut(usize::from(source.colo.0));
        layout.into_iter().for_each(|layout| layout.assign(units, target));
        self.stored.revision += 1;
        self.sessions.commit(&mut self.stored).await?;
        fail_point::reach("rebalance.committed").await;
        source.pending.drain(..units.len());
        source.places.note_moved(units);
        self.monitor.copied(rows);
        Ok(())
    }
}
