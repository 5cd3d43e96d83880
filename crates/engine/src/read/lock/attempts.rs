//! Locks rows on several shards without knowing in which order one Postgres would lock them.
//!
//! Each shard locks its own rows in the query's order. So a query may wait on one shard for as long as it takes, if it
//! holds no rows on any other: it then holds only rows that Postgres would hold too. Every other wait is short, and
//! when one runs out, all shards go back to a savepoint and the query starts again, in another order of shards.

use std::future::poll_fn;
use std::task::Poll;

use super::{Locker, Taken};
use crate::lock_wait;
use crate::read::fan_out::{FanOut, ShardQuery};
use crate::shard_rows::Pace;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::connection::ReplyAction;
use shardwire_txn::transaction::Transaction;

/// Shards, and how many rows each of them may lock.
pub(super) type Share = (ShardSet, String);

/// One shard's rows, and their place in the fan-out.
#[derive(Clone, Copy)]
struct Stream {
    shard: ShardId,
    place: usize,
}

enum Outcome {
    Done,
    TimedOut(ShardId),
}

/// Sets the savepoint that attempts go back to.
pub(super) async fn begin(shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
    txn.join(shards, Access::Read).await?;
    for shard in shards.iter() {
        let connection = txn.connection(shard)?;
        if connection.status() == Status::Idle {
            connection.begin("BEGIN");
        }
        connection.run("SAVEPOINT shardwire_locks");
    }
    Ok(())
}

pub(super) fn end(shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
    shards.iter().try_for_each(|shard| txn.release_own_savepoint(shard, "shardwire_locks"))
}

/// Releases the rows that these shards have locked since [`begin`].
pub(super) async fn undo(shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
    for shard in shards.iter() {
        let connection = txn.connection(shard)?;
        // Any other error comes again in the next attempt, unless the row that it is about has changed by then.
        if let Err(error) = connection.settle().await
            && (connection.loss().is_some() || error.code() == sqlstate::QUERY_CANCELED)
        {
            return Err(error);
        }
        connection.query("ROLLBACK TO shardwire_locks", ReplyAction::Swallow);
        connection.flush().await?;
    }
    for shard in shards.iter() {
        txn.connection(shard)?.settle().await?;
    }
    Ok(())
}

impl Locker<'_> {
    /// Returns whether it had to wait for another transaction.
    pub(super) async fn take_without_deadlock(
        &self,
        shares: &[Share],
        taken: &mut Taken,
        txn: &mut Transaction,
    ) -> Result<bool> {
        let shards: ShardSet = shares.iter().flat_map(|(shards, _)| shards.iter()).collect();
        let (mut round, mut contended) = (0_u64, None);
        loop {
            let (first, patience) = lock_wait::turn(round, shards.iter().next(), contended);
            let notices: Vec<_> = txn.participants().iter().map(|it| (it.shard(), it.notice_count())).collect();
            match self.attempt(shares, first, patience, taken, txn).await? {
                Outcome::Done => return Ok(round > 0),
                Outcome::TimedOut(shard) => (round, contended) = (round + 1, Some(shard)),
            }
            undo(&shards, txn).await?;
            for (shard, count) in notices {
                txn.connection(shard)?.drop_notices_beyond(count);
            }
            *taken = Taken { may_drop: taken.may_drop, ..Taken::new(txn) };
        }
    }

    /// With a `first` shard, that runs alone and under the client's own `lock_timeout`, and then the others in order.
    /// Without one, all run at once.
    async fn attempt(
        &self,
        shares: &[Share],
        first: Option<ShardId>,
        patience: u64,
        taken: &mut Taken,
        txn: &mut Transaction,
    ) -> Result<Outcome> {
        let shards: ShardSet = shares.iter().flat_map(|(shards, _)| shards.iter()).collect();
        // At this pace a query runs only once its rows are asked for.
        let query = ShardQuery::Shares(self.fragment, shares);
        let mut fan_out = FanOut::open(txn, &shards, self.run, query, self.formats, Pace::Exchange).await?;
        let mut streams: Vec<_> = shards.iter().enumerate().map(|(place, shard)| Stream { shard, place }).collect();
        streams.sort_by_key(|stream| (Some(stream.shard) != first, stream.shard));
        for group in streams.chunks(if first.is_some() { 1 } else { streams.len().max(1) }) {
            let limited = || group.iter().map(|stream| stream.shard).filter(|&shard| Some(shard) != first);
            limited().try_for_each(|shard| txn.connection(shard).map(|it| lock_wait::limit(it, patience)))?;
            match self.read(&mut fan_out, group, taken, txn).await {
                Err((shard, error)) if Some(shard) != first && lock_wait::gave_up(&error) => {
                    return Ok(Outcome::TimedOut(shard));
                }
                outcome => outcome.map_err(|(_, error)| error)?,
            }
            limited().try_for_each(|shard| txn.connection(shard).map(lock_wait::restore))?;
        }
        fan_out.finish(txn).await.map(|()| Outcome::Done)
    }

    /// Reads these streams to their ends, side by side.
    async fn read(
        &self,
        fan_out: &mut FanOut,
        streams: &[Stream],
        taken: &mut Taken,
        txn: &mut Transaction,
    ) -> Result<(), (ShardId, Error)> {
        poll_fn(|cx| {
            let mut outcome = Poll::Ready(Ok(()));
            for &Stream { shard, place } in streams {
                loop {
                    match fan_out.poll(place, cx, txn).map_err(|error| (shard, error))? {
                        Poll::Ready(Some(row)) => self.keep(shard, row, taken).map_err(|error| (shard, error))?,
                        Poll::Ready(None) => break,
                        Poll::Pending => {
                            outcome = Poll::Pending;
                            break;
                        }
                    }
                }
            }
            outcome
        })
        .await
    }
}
