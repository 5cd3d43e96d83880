//! Reads a database's tables as they were at one moment, and locks each only while it is read.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio_postgres::Client;

use super::ReshardPlan;
use super::monitor::Monitor;
use super::table::MovedTable;
use shardwire_base::error::{Error, Result};
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::hold::Hold;
use shardwire_cluster::shard::Shard;
use shardwire_sql::quote;
use shardwire_txn::recovery;

const RETRY_AFTER: Duration = Duration::from_secs(2);

pub struct CopySnapshot {
    session: ControlSession,
    /// Known only for the snapshots of [`Self::of_all_sources`].
    pub visible: Option<VisibleTransactions>,
}

/// The transactions that a snapshot sees: those before `next`, except the `running` ones.
pub struct VisibleTransactions {
    next: u32,
    running: Vec<u32>,
}

impl VisibleTransactions {
    /// Reads a `pg_snapshot`. Its ids have 64 bits, of which a stream of changes gives the lower half.
    fn parse(text: &str) -> Option<Self> {
        let ids =
            text.split([':', ',']).filter(|id| !id.is_empty()).map(|id| id.parse::<u64>().ok().map(|id| id as u32));
        let ids = ids.collect::<Option<Vec<_>>>()?;
        Some(Self { next: *ids.get(1)?, running: ids.get(2..)?.to_vec() })
    }

    pub fn contains(&self, xid: u32) -> bool {
        xid.wrapping_sub(self.next).cast_signed() < 0 && !self.running.contains(&xid)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Exact,
    /// The table has been rewritten since the snapshot. If that was a `TRUNCATE`, the snapshot's rows may have been
    /// missed.
    MaybeEmptied,
}

impl CopySnapshot {
    pub async fn import(shard: &Shard, name: &str) -> Result<Self> {
        Self::begin(shard, &format!("SET TRANSACTION SNAPSHOT {}", quote::literal(name))).await
    }

    pub async fn now(shard: &Shard) -> Result<Self> {
        Self::begin(shard, "SELECT").await
    }

    /// Snapshots that agree with each other, so that no unique value is in two of them. The routers are held while
    /// they are taken, as for a cutover.
    pub async fn of_all_sources(plan: &ReshardPlan, patience: Duration, monitor: &Monitor) -> Result<Vec<Self>> {
        loop {
            let sessions = try_join_all(plan.sources.iter().map(|source| source.shard.session())).await?;
            if let Some(_hold) = Hold::take(plan.from.home()?.session().await?, patience).await?
                && recovery::settle(&plan.from, &plan.logins).await? == 0
            {
                return try_join_all(sessions.into_iter().map(Self::with_visible_transactions)).await;
            }
            monitor.say("a transaction stayed open; clients go on, and the snapshots are tried again");
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn with_visible_transactions(session: ControlSession) -> Result<Self> {
        let this = Self::on(session, "SELECT").await?;
        let row = this.session.query_typed_one("SELECT pg_current_snapshot()::text", &[]).await?;
        let visible = VisibleTransactions::parse(row.try_get(0)?);
        Ok(Self { visible: Some(visible.ok_or_else(|| Error::protocol("a snapshot is unreadable"))?), ..this })
    }

    async fn begin(shard: &Shard, first: &str) -> Result<Self> {
        Self::on(shard.session().await?, first).await.map_err(|error| shard.tag_error(error))
    }

    async fn on(session: ControlSession, first: &str) -> Result<Self> {
        let sql = format!(
            "SET row_security = off; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {first}; SAVEPOINT unlocked"
        );
        session.batch_execute(&sql).await?;
        Ok(Self { session, visible: None })
    }

    pub fn client(&self) -> &Client {
        &self.session
    }

    /// Releases a table's lock after it has been read, and tells whether the rows read were surely the snapshot's.
    pub async fn unlock_table(&self, table: &MovedTable) -> Result<Reading> {
        // `relfilenode` is read as of the snapshot, and `pg_relation_filenode` gives the current value.
        let sql = "SELECT relfilenode = pg_relation_filenode(oid) FROM pg_class WHERE oid = $1::text::regclass";
        let is_same = self.session.query_one(sql, &[&table.relation.sql()]).await?.try_get(0)?;
        self.session.batch_execute("ROLLBACK TO unlocked").await?;
        Ok(if is_same { Reading::Exact } else { Reading::MaybeEmptied })
    }
}

#[cfg(test)]
mod tests {
    use super::VisibleTransactions;

    #[test]
    fn a_snapshot_sees_earlier_transactions_across_a_wraparound() {
        let visible = VisibleTransactions::parse("4294967290:4294967301:4294967290,4294967299").unwrap();
        let seen = [4294967289, 4294967290, 4294967295, 3, 4, 5].map(|xid| visible.contains(xid));
        assert_eq!(seen, [true, false, true, false, true, false]);
        assert!(VisibleTransactions::parse("7:7:").unwrap().contains(6));
    }
}
