//! What shards return from a write: the client's columns, then those that the router asked for itself.

use bytes::{Bytes, BytesMut};

use super::WrittenRows;
use crate::budget::Budget;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardMap};
use shardwire_base::wire::{Format, backend};
use shardwire_planner::write::{Order, Returning};
use shardwire_txn::transaction::Transaction;

/// Reads the rows of a statement that has a [`Returning`].
pub struct ReturningReader {
    returning: Returning,
    shown: usize,
    pub formats: Vec<Format>,
}

pub struct ReturnedRow {
    /// The row with only the client's columns. `None` if it asked for none.
    pub shown: Option<Bytes>,
    /// The row's position among those that its shard was sent, counted from 0.
    pub position: Option<usize>,
}

/// Rows that are held until the write is over, within the budget.
pub struct Returned {
    rows: Vec<(usize, Bytes)>,
    budget: Budget,
}

impl ReturningReader {
    pub fn new(returning: &Returning, mut formats: Vec<Format>) -> Self {
        let shown = formats.len();
        formats.resize(shown + returning.hidden_columns(), Format::Binary);
        Self { returning: returning.clone(), shown, formats }
    }

    /// Fails if the row no longer belongs on the shard that returned it.
    pub fn read(&self, frame: Bytes, shard: ShardId, map: &ShardMap) -> Result<ReturnedRow> {
        if self.shown == self.formats.len() {
            return Ok(ReturnedRow { shown: Some(frame), position: None });
        }
        let values = values(&frame)?;
        let mut hidden = values.iter().skip(self.shown).copied();
        if let Some(key) = &self.returning.checked_key {
            let value = hidden.next().flatten().ok_or_else(|| key.unplaced())?;
            if key.key_type.read_binary(value).map(|value| map.shard_of(key.colo, &value)) != Some(shard) {
                return Err(key.moved());
            }
        }
        let position = match self.returning.order {
            Order::AsSent => None,
            Order::Marked => usize::try_from(int8(hidden.next().flatten())?.saturating_sub(1)).ok(),
        };
        Ok(ReturnedRow { shown: (self.shown > 0).then(|| data_row(values.iter().take(self.shown))), position })
    }
}

impl Returned {
    pub fn new(txn: &Transaction) -> Self {
        Self { rows: Vec::new(), budget: Budget::new(txn) }
    }

    /// Holds a row until the end. Rows are returned in order of `rank`, and in order of arrival where ranks are equal.
    pub fn keep(&mut self, rank: usize, row: Bytes) -> Result<()> {
        let hint = "Return fewer columns, write fewer rows at a time, or raise the setting under [server].";
        self.budget.charge(row.len()).map_err(|error| error.with_hint(hint))?;
        self.rows.push((rank, row));
        Ok(())
    }

    pub(super) fn done(mut self, count: u64) -> WrittenRows {
        self.rows.sort_by_key(|&(rank, _)| rank);
        WrittenRows::Done { rows: self.rows.into_iter().map(|(_, row)| row).collect(), count, _budget: self.budget }
    }
}

pub fn values(frame: &[u8]) -> Result<Vec<Option<&[u8]>>> {
    backend::row_values(frame)?.collect()
}

pub fn data_row<'a>(values: impl IntoIterator<Item = &'a Option<&'a [u8]>>) -> Bytes {
    let mut frame = BytesMut::new();
    backend::data_row(&mut frame, values.into_iter().copied());
    frame.freeze()
}

pub fn int8(value: Option<&[u8]>) -> Result<i64> {
    let bytes = value.and_then(|value| value.try_into().ok());
    bytes.map(i64::from_be_bytes).ok_or_else(|| Error::protocol("a shard returned other columns than it was asked for"))
}
