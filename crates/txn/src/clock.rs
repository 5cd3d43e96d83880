//! A transaction's one `now()`. It is that of the first shard that ran a statement, so statements there need no change.

use std::time::Instant;

use super::block::BlockState;
use super::transaction::Transaction;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::{Format, Parameter, backend};
use shardwire_cluster::connection::{Reply, Request};

const QUERY: &str = "SELECT pg_catalog.now(), pg_catalog.statement_timestamp()";

/// Microseconds since the year 2000 began, as Postgres counts them.
pub type Timestamp = i64;

#[derive(Default)]
pub struct Clock {
    shard: Option<ShardId>,
    /// A statement may have used the time, so it can no longer be taken from another shard.
    is_read: bool,
    reading: Option<Reading>,
    pub statement: StatementClock,
}

/// The time of the client's statement, which the statements of its routines and triggers share.
#[derive(Clone, Copy, Default)]
pub struct StatementClock {
    start: Option<Timestamp>,
    /// Set while the router runs such statements, to when it began.
    pub nested_since: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Reading {
    transaction_start: Timestamp,
    /// The shard's time when it was asked, and the router's.
    asked: (Timestamp, Instant),
}

impl Clock {
    #[inline]
    pub fn shard(&self) -> Option<ShardId> {
        self.shard
    }

    /// Notes that a statement has been sent to this shard.
    #[inline]
    pub fn note_statement(&mut self, shard: ShardId, reads_clock: bool) {
        self.shard.get_or_insert(shard);
        self.is_read |= reads_clock;
    }

    /// Takes the time from this shard instead, unless a statement may have used it already.
    pub fn move_to(&mut self, shard: ShardId) -> bool {
        if !self.is_read {
            *self = Self { shard: Some(shard), statement: self.statement, ..Self::default() };
        }
        self.shard == Some(shard)
    }

    #[inline]
    pub(crate) fn end_statement(&mut self) {
        if self.statement.nested_since.is_none() {
            self.statement.start = None;
        }
    }
}

impl Transaction {
    /// When the transaction and the statement began. It costs one round trip in a transaction.
    pub async fn start_times(&mut self) -> Result<[Timestamp; 2]> {
        // Postgres gives all statements of one message the same time, and that of a transaction that starts with them.
        let starts_together = match self.block() {
            BlockState::None => self.clock().shard.is_none(),
            block => block == BlockState::Implicit,
        };
        let reading = match self.clock().reading {
            Some(reading) => reading,
            None => self.read_clock().await?,
        };
        let (clock, (then, asked)) = (self.clock(), reading.asked);
        let began = clock.statement.nested_since.unwrap_or_else(Instant::now);
        let micros = |from, to: Instant| i64::try_from(to.saturating_duration_since(from).as_micros()).unwrap_or(0);
        let present = then.saturating_add(micros(asked, began) - micros(began, asked)).max(reading.transaction_start);
        (clock.reading, clock.is_read) = (Some(reading), true);
        let start = if starts_together { reading.transaction_start } else { present };
        Ok([reading.transaction_start, *clock.statement.start.get_or_insert(start)])
    }

    /// The same, as two parameters of type `timestamptz`.
    pub async fn clock_parameters(&mut self) -> Result<[Parameter; 2]> {
        Ok(self.start_times().await?.map(|time| Parameter::binary(time.to_be_bytes().to_vec())))
    }

    async fn read_clock(&mut self) -> Result<Reading> {
        let shard = match self.clock().shard {
            Some(shard) => shard,
            None => self.join_any(Access::Read).await?,
        };
        self.join(&ShardSet::one(shard), Access::Read).await?;
        self.clock().shard = Some(shard);
        let connection = self.connection(shard)?;
        connection.send(&Request { result_formats: &[Format::Binary], ..Request::new(QUERY) });
        let replies = connection.replies().await?;
        let time = |value: Result<Option<&[u8]>>| Some(Timestamp::from_be_bytes(value.ok()??.try_into().ok()?));
        let times: Vec<_> = match replies.first() {
            Some(Reply::Row(row)) => backend::row_values(row)?.filter_map(time).collect(),
            _ => Vec::new(),
        };
        match times[..] {
            [transaction_start, then] => Ok(Reading { transaction_start, asked: (then, Instant::now()) }),
            _ => Err(Error::protocol("a shard did not tell the time")),
        }
    }
}
