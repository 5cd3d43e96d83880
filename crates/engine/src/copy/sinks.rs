//! The shards that a `COPY FROM` feeds. An error is reported as one Postgres would: the earliest, with its line in the
//! client's data.

use std::future::poll_fn;
use std::task::Poll;

use super::binary;
use super::line_map::LineMap;
use super::lines::lines_in_first_row;
use super::rows::RowBounds;
use crate::write::row_count;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::copy::{CopyIn, Format};
use shardwire_txn::transaction::Transaction;

const CONTEXT: u8 = b'W';
const GIVING_UP: &str = "shardwire gave up the load";

pub struct Sinks<'p> {
    plan: &'p CopyIn,
    pub shards: ShardSet,
    /// By shard index.
    sinks: Vec<Sink>,
}

#[derive(Default)]
struct Sink {
    unsent: Vec<u8>,
    lines: Option<LineMap>,
    is_open: bool,
    count: u64,
}

impl<'p> Sinks<'p> {
    pub fn new(plan: &'p CopyIn, shards: ShardSet) -> Self {
        let count = shards.iter().last().map_or(0, |shard| shard.index() + 1);
        Self { plan, shards, sinks: std::iter::repeat_with(Sink::default).take(count).collect() }
    }

    /// Starts the statement on every shard. `None` if it needs no data from the client, and is complete.
    pub async fn open(&mut self, txn: &mut Transaction) -> Result<Option<bytes::Bytes>> {
        for shard in self.shards.iter() {
            let connection = txn.connection(shard)?;
            connection.send(&Request::new(&self.plan.sql));
            connection.flush().await?;
        }
        let mut response = None;
        for (shard, sink) in each(&self.shards, &mut self.sinks) {
            match txn.connection(shard)?.reply().await? {
                Reply::CopyIn(frame) => (response, sink.is_open, sink.lines) = (Some(frame), true, None),
                Reply::Complete(tag) => sink.count += row_count(&tag),
                _ => return Err(unexpected(shard)),
            }
        }
        Ok(response)
    }

    /// Queues a row that ends on this line of the client's data, and returns its bytes in the queue.
    #[inline]
    pub fn push(&mut self, shard: ShardId, bytes: &[u8], row: RowBounds, line: u64) -> &mut [u8] {
        let Some(sink) = self.sinks.get_mut(shard.index()) else { return &mut [] };
        match &mut sink.lines {
            Some(lines) => lines.push(row.lines, line),
            None => {
                let body = bytes.get(..row.body).unwrap_or_default();
                let own = lines_in_first_row(self.plan.options.format, body) * row.lines.min(1);
                sink.lines = Some(LineMap::new(own, line));
            }
        }
        let start = sink.unsent.len();
        sink.unsent.extend_from_slice(bytes);
        sink.unsent.split_at_mut(start).1
    }

    /// Queues bytes without splitting them into rows. The shards' line numbers are then the same as the client's.
    pub fn push_raw(&mut self, bytes: &[u8]) {
        each(&self.shards, &mut self.sinks).for_each(|(_, sink)| sink.unsent.extend_from_slice(bytes));
    }

    /// Waits until every shard has taken its rows, which is what slows a client down to the slowest shard.
    pub async fn flush(&mut self, txn: &mut Transaction) -> Result<()> {
        for (shard, sink) in
            each(&self.shards, &mut self.sinks).filter(|(_, sink)| sink.is_open && !sink.unsent.is_empty())
        {
            let connection = txn.connection(shard)?;
            connection.copy_data(&sink.unsent);
            sink.unsent.clear();
            connection.flush().await?;
        }
        Ok(())
    }

    /// Resolves only if a shard rejects data that it was sent. Nothing is lost if the future is dropped.
    pub async fn rejection(&mut self, txn: &mut Transaction) -> Error {
        let (shard, error) = poll_fn(|cx| {
            for (shard, sink) in each(&self.shards, &mut self.sinks).filter(|(_, sink)| sink.is_open) {
                let reply = txn
                    .connection(shard)
                    .map_or_else(|error| Poll::Ready(Err(error)), |connection| connection.poll_reply(cx));
                if let Poll::Ready(reply) = reply {
                    sink.is_open = false;
                    return Poll::Ready((shard, reply.err().unwrap_or_else(|| unexpected(shard))));
                }
            }
            Poll::Pending
        })
        .await;
        self.in_clients_terms(shard, error)
    }

    /// Ends the statement on every shard, and fails with the error that comes first in the data.
    pub async fn close(&mut self, txn: &mut Transaction) -> Result<()> {
        if self.plan.options.format == Format::Binary && self.sinks.iter().any(|sink| sink.lines.is_some()) {
            self.push_raw(binary::TRAILER);
        }
        self.flush(txn).await?;
        for (shard, _) in each(&self.shards, &mut self.sinks).filter(|(_, sink)| sink.is_open) {
            let connection = txn.connection(shard)?;
            connection.copy_done();
            connection.flush().await?;
        }
        self.verdicts(txn).await.into_iter().min_by_key(|error| self.rank(error)).map_or(Ok(()), Err)
    }

    /// Gives up because of `cause`. Returns that, unless a shard finds something wrong earlier in the data.
    pub async fn abandon(&mut self, txn: &mut Transaction, cause: Error) -> Error {
        if self.rank(&cause) == u64::MAX || self.flush(txn).await.is_err() {
            return cause;
        }
        for (shard, _) in each(&self.shards, &mut self.sinks).filter(|(_, sink)| sink.is_open) {
            match txn.connection(shard) {
                // The row that was refused may lack a line ending, and Postgres reads such a row only at the end.
                Ok(connection) if cause.code() == sqlstate::FEATURE_NOT_SUPPORTED => connection.copy_done(),
                Ok(connection) => connection.copy_fail(GIVING_UP),
                Err(error) => return error,
            }
        }
        let found = self.verdicts(txn).await.into_iter().filter(|error| !error.message().contains(GIVING_UP));
        // On the same line, Postgres's own complaint about a row says more than the router's.
        found.chain([cause.clone()]).min_by_key(|error| self.rank(error)).unwrap_or(cause)
    }

    async fn verdicts(&mut self, txn: &mut Transaction) -> Vec<Error> {
        let mut errors = Vec::new();
        for (shard, sink) in each(&self.shards, &mut self.sinks).filter(|(_, sink)| sink.is_open) {
            sink.is_open = false;
            match async { txn.connection(shard)?.answer().await }.await {
                Ok(answer) => sink.count += row_count(&answer.tag),
                Err(error) => errors.push((shard, error)),
            }
        }
        errors.into_iter().map(|(shard, error)| self.in_clients_terms(shard, error)).collect()
    }

    pub fn counts(&self) -> impl Iterator<Item = u64> {
        self.shards.iter().filter_map(|shard| Some(self.sinks.get(shard.index())?.count))
    }

    /// Adds the context that Postgres gives an error in the data.
    pub fn at_line(&self, error: Error, line: u64) -> Error {
        if line == 0 { error } else { error.with_field(CONTEXT, format!("COPY {}, line {line}", self.plan.table)) }
    }

    fn in_clients_terms(&self, shard: ShardId, error: Error) -> Error {
        let context = error.field(CONTEXT).unwrap_or_default().into_owned();
        let lines = self.sinks.get(shard.index()).and_then(|sink| sink.lines.as_ref());
        let Some((lines, (before, line, after))) = lines.zip(self.find_line(&context)) else { return error };
        let line =
            lines.in_file(line).map_or_else(|| format!("{line} of those for shard {shard}"), |line| line.to_string());
        error.with_field(CONTEXT, format!("{before}{line}{after}"))
    }

    /// The line of the data that an error is about. Errors without a line, such as those of foreign keys, come from the
    /// end of the statement, and so rank last.
    fn rank(&self, error: &Error) -> u64 {
        error.field(CONTEXT).and_then(|context| Some(self.find_line(&context)?.1)).unwrap_or(u64::MAX)
    }

    /// The first number after `COPY table`, whatever language the server speaks, and the text around it.
    fn find_line<'c>(&self, context: &'c str) -> Option<(&'c str, u64, &'c str)> {
        let marker = format!("COPY {}, ", self.plan.table);
        let after_marker = context.find(&marker)? + marker.len();
        let (before, rest) =
            context.split_at(after_marker + context.get(after_marker..)?.find(|c: char| c.is_ascii_digit())?);
        let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        Some((before, digits.parse().ok()?, after))
    }
}

fn each<'s>(shards: &'s ShardSet, sinks: &'s mut [Sink]) -> impl Iterator<Item = (ShardId, &'s mut Sink)> {
    (0..=u16::MAX).map(ShardId).zip(sinks).filter(|(shard, _)| shards.contains(*shard))
}

pub fn unexpected(shard: ShardId) -> Error {
    Error::protocol(format!("shard {shard} sent an unexpected reply during COPY"))
}
