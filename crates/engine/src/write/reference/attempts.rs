//! Lets writers of a reference table run side by side, and still leave its copies equal.
//!
//! The home shard's copy is written first, so its row locks order the writers as one Postgres would. Each other copy
//! then waits for the commits that the home shard has seen. So it has the rows that the home shard changed, as they
//! were, and can differ only by a later commit that adds rows which the statement matches. The comparison of the copies
//! shows that, or else a wait for such a row's lock, which is cut short. The write then goes back to a savepoint and starts
//! again. If the copies keep differing, its last attempt keeps other writers out. If a lock stays, the write waits for it
//! on that copy alone, while it holds no row of another.

use futures_util::future::BoxFuture;

use crate::lock_wait;
use crate::shard_rows::ShardRows;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_planner::write::Copies;
use shardwire_txn::transaction::Transaction;

const RETRIES: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// No other writer may run, since the comparison would not show all that it could change.
    Alone,
    /// The other copies run the same statement.
    Repeated,
    /// The other copies are handed the rows, so no later commit matters.
    Carried,
}

pub struct Attempts<'c> {
    tables: &'c [Copies],
    sharing: Sharing,
    retries: u64,
    /// The copy on which the last attempt gave up a wait.
    contended: Option<ShardId>,
    notices: usize,
}

impl<'c> Attempts<'c> {
    pub fn new(tables: &'c [Copies], sharing: Sharing) -> Self {
        let sharing = if tables.iter().any(|copies| copies.triggers_read) { Sharing::Alone } else { sharing };
        Self { tables, sharing, retries: 0, contended: None, notices: 0 }
    }

    /// Readies the home shard. Every shard must have joined.
    pub async fn begin(&mut self, txn: &mut Transaction) -> Result<()> {
        txn.cancel_handle().check()?;
        for shard in self.with_savepoint(txn).iter() {
            txn.connection(shard)?.run("SAVEPOINT shardwire_copies");
        }
        self.turn_to(ShardId::HOME, txn).await?;
        let home = txn.connection(ShardId::HOME)?;
        self.notices = home.notice_count();
        home.settle().await
    }

    /// Readies a shard to write its copy.
    pub async fn turn_to(&self, shard: ShardId, txn: &mut Transaction) -> Result<()> {
        txn.turn_to(shard).await?;
        for copies in self.tables {
            txn.connection(shard)?.run(match self.sharing {
                Sharing::Alone => &copies.advisory_lock,
                Sharing::Repeated | Sharing::Carried => &copies.shared_lock,
            });
        }
        Ok(())
    }

    /// Runs a request on every shard but `first`, and has `read` take each one's rows. Returns `None` if one gave up a
    /// wait. Only the holder of a row on the first shard should ask for it on others, so they run at once.
    pub async fn follow<T>(
        &mut self,
        first: ShardId,
        request: &Request<'_>,
        txn: &mut Transaction,
        read: impl for<'t> Fn(ShardRows, &'t mut Transaction) -> BoxFuture<'t, Result<T>>,
    ) -> Result<Option<Vec<(ShardId, T)>>> {
        let (may_give_up, mut followers) = (self.sharing == Sharing::Repeated, Vec::new());
        for shard in txn.topology().map.all_shards().clone().iter().filter(|&shard| shard != first) {
            self.turn_to(shard, txn).await?;
            if may_give_up {
                lock_wait::limit(txn.connection(shard)?, lock_wait::growing(self.retries + 3));
            }
            followers.push((shard, ShardRows::open(txn, shard, request, false).await?));
        }
        let mut outcomes = Vec::new();
        self.contended = None;
        for (shard, rows) in followers {
            match read(rows, txn).await {
                Ok(outcome) => {
                    outcomes.push((shard, outcome));
                    if may_give_up {
                        lock_wait::restore(txn.connection(shard)?);
                    }
                }
                Err(error) if may_give_up && lock_wait::gave_up(&error) => self.contended = Some(shard),
                Err(error) => return Err(error),
            }
            // The client gets the same notices from the first shard.
            txn.connection(shard)?.take_notices();
        }
        let Some(shard) = self.contended else { return Ok(Some(outcomes)) };
        self.roll_back("ROLLBACK TO shardwire_copies", txn).await?;
        read(ShardRows::open(txn, shard, request, false).await?, txn).await?;
        txn.connection(shard)?.take_notices();
        Ok(None)
    }

    pub fn keep(self, txn: &mut Transaction) -> Result<()> {
        self.with_savepoint(txn).iter().try_for_each(|shard| txn.release_own_savepoint(shard, "shardwire_copies"))
    }

    /// Undoes an attempt whose copies differ, and returns whether another may succeed.
    pub async fn undo(&mut self, txn: &mut Transaction) -> Result<bool> {
        if self.sharing != Sharing::Repeated {
            return Ok(false);
        }
        self.roll_back("ROLLBACK TO shardwire_copies; RELEASE shardwire_copies", txn).await?;
        self.retries += u64::from(self.contended.take().is_none());
        if self.retries == RETRIES {
            self.sharing = Sharing::Alone;
        }
        Ok(true)
    }

    async fn roll_back(&self, sql: &str, txn: &mut Transaction) -> Result<()> {
        for shard in txn.topology().map.all_shards().clone().iter() {
            let connection = txn.connection(shard)?;
            connection.settle().await?;
            connection.query(sql, ReplyAction::Swallow);
            connection.settle().await?;
        }
        txn.connection(ShardId::HOME)?.drop_notices_beyond(self.notices);
        Ok(())
    }

    fn with_savepoint(&self, txn: &Transaction) -> ShardSet {
        if self.sharing == Sharing::Repeated { txn.topology().map.all_shards().clone() } else { ShardSet::default() }
    }
}
