//! One statement running on several shards at once. Rows are read only as fast as they are taken.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::run::Run;
use super::trace::Trace;
use crate::shard_rows::{Pace, ShardRows};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Format;
use shardwire_planner::read::{Fragment, NodeId};
use shardwire_txn::transaction::Transaction;

pub struct FanOut {
    streams: Vec<ShardStream>,
    /// The stream that gave the last row. It is polled first, since it likely has more buffered.
    current: usize,
    trace: Option<(Arc<Trace>, NodeId, Instant)>,
}

struct ShardStream {
    shard: ShardId,
    rows: ShardRows,
    count: u64,
    /// The time until the stream's last row, if the statement is traced for `EXPLAIN ANALYZE`.
    took: Option<Duration>,
}

/// What the shards are sent.
#[derive(Clone, Copy)]
pub(super) enum ShardQuery<'q> {
    /// The client's own text.
    Whole(&'q str),
    /// With the number of rows that a shard may lock, or `ALL`.
    Fragment(&'q Fragment, &'q str),
    /// The same, with a number for each set of shards.
    Shares(&'q Fragment, &'q [(ShardSet, String)]),
}

impl FanOut {
    pub(super) async fn open(
        txn: &mut Transaction,
        shards: &ShardSet,
        run: &Run<'_>,
        query: ShardQuery<'_>,
        formats: &[Format],
        pace: Pace,
    ) -> Result<Self> {
        txn.cancel_handle().check()?;
        txn.join(shards, Access::Read).await?;
        let mut this = Self { streams: Vec::with_capacity(shards.len()), current: 0, trace: None };
        let (node, role) = match query {
            ShardQuery::Whole(_) => (NodeId::of(&run.steps.root), None),
            ShardQuery::Fragment(fragment, _) | ShardQuery::Shares(fragment, _) => {
                (NodeId::of(fragment), fragment.role.as_deref())
            }
        };
        let statement = |shard| match query {
            ShardQuery::Whole(sql) => run.plain(sql),
            ShardQuery::Fragment(fragment, row_count) => run.statement(fragment, shard, row_count),
            ShardQuery::Shares(fragment, shares) => {
                let share = shares.iter().find(|share| share.0.contains(shard));
                run.statement(fragment, shard, share.map_or("0", |share| &share.1))
            }
        };
        if let Some(trace) = &run.trace {
            // A plan shows the values of its parameters, which under another role may be rows that the client cannot read.
            if let Some(shard) = shards.iter().next().filter(|_| role.is_none()) {
                trace.note_plan(node, txn, shard, statement(shard)?.request(&[])).await?;
            }
            if !trace.runs() {
                return Ok(this);
            }
            this.trace = Some((Arc::clone(trace), node, Instant::now()));
        }
        let statements = shards.iter().map(statement).collect::<Result<Vec<_>>>()?;
        let requests: Vec<_> = shards.iter().zip(statements.iter().map(|sent| sent.request(formats))).collect();
        let opened = ShardRows::open_together(role, txn, &requests, pace).await?;
        this.streams.extend(shards.iter().zip(opened).map(|(shard, rows)| ShardStream {
            shard,
            rows,
            count: 0,
            took: None,
        }));
        Ok(this)
    }

    /// The shard that gave the last row of [`Self::next`].
    pub fn origin(&self) -> Option<ShardId> {
        self.streams.get(self.current).map(|stream| stream.shard)
    }

    pub fn len(&self) -> usize {
        self.streams.len()
    }

    /// A row from whichever shard has one.
    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        poll_fn(|cx| {
            let mut ended = 0;
            for _ in 0..self.len() {
                match self.poll(self.current, cx, txn)? {
                    Poll::Ready(None) => ended += 1,
                    Poll::Ready(row) => return Poll::Ready(Ok(row)),
                    Poll::Pending => {}
                }
                self.current = (self.current + 1) % self.len();
            }
            if ended == self.len() { Poll::Ready(Ok(None)) } else { Poll::Pending }
        })
        .await
    }

    pub fn poll(&mut self, stream: usize, cx: &mut Context, txn: &mut Transaction) -> Poll<Result<Option<Bytes>>> {
        let stream = &mut self.streams[stream];
        let row = ready!(stream.rows.poll_next(cx, txn))?;
        stream.count += u64::from(row.is_some());
        if let (None, Some((.., started))) = (&row, &self.trace) {
            stream.took.get_or_insert_with(|| started.elapsed());
        }
        Poll::Ready(Ok(row))
    }

    pub async fn pause(&mut self, txn: &mut Transaction) -> Result<()> {
        for stream in &mut self.streams {
            stream.rows.pause(txn).await?;
        }
        Ok(())
    }

    pub async fn finish(mut self, txn: &mut Transaction) -> Result<()> {
        while self.trace.is_some() && self.next(txn).await?.is_some() {}
        for ShardStream { shard, rows, count, took } in self.streams {
            rows.finish(txn).await?;
            if let Some((trace, node, _)) = &self.trace {
                trace.note_visit(*node, shard, count, took.unwrap_or_default());
            }
        }
        Ok(())
    }
}
