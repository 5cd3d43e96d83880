//! What shards return from a write: the client's columns, then those that the router asked for itself.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};

use super::moves::Moves;
use super::{Surroundings, WrittenRows};
use crate::budget::Budget;
use crate::row_store::RowStore;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardMap};
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, backend};
use shardwire_planner::write::{self, Order, Returning, RowId};
use shardwire_txn::transaction::Transaction;

/// Reads the rows of a statement that has a [`Returning`].
pub struct ReturningReader {
    returning: Returning,
    shown: usize,
    pub formats: Vec<Format>,
    pub tally: Tally,
    budget: Budget,
}

/// What a step has written so far.
#[derive(Default)]
pub struct Tally {
    pub count: u64,
    pub stored: StoredRows,
    /// Set if the step may leave rows on the wrong shard, which are then moved.
    pub moves: Option<Moves>,
    /// The shard of each row that an `INSERT` was given, in order, as far as that is known.
    pub dealt: Vec<ShardId>,
}

/// The rows that a statement has inserted or updated on each shard, as far as it has listed them.
#[derive(Default)]
pub struct StoredRows(BTreeMap<ShardId, Vec<RowId>>);

impl StoredRows {
    pub fn extend(&mut self, other: Self) {
        other.0.into_iter().for_each(|(shard, rows)| self.0.entry(shard).or_default().extend(rows));
    }
}

impl Surroundings<'_> {
    /// A step's SQL as this shard must run it.
    pub(super) fn sql_for(&self, shard: ShardId, sql: &str) -> Result<String> {
        match self.spared.and_then(|spared| spared.0.get(&shard)) {
            Some(rows) => write::sparing(sql, rows),
            None => Ok(sql.to_owned()),
        }
    }
}

pub struct ReturnedRow {
    /// The row with only the client's columns. `None` if it asked for none.
    pub shown: Option<Bytes>,
    /// The row's position among those that its shard was sent, counted from 0.
    pub position: Option<usize>,
}

/// Rows that are held until the write is over.
pub struct Returned(RowStore);

impl ReturningReader {
    pub fn new(returning: &Returning, mut formats: Vec<Format>, txn: &Transaction) -> Self {
        let shown = formats.len();
        formats.resize(shown + returning.hidden_columns(), Format::Binary);
        Self { returning: returning.clone(), shown, formats, tally: Tally::default(), budget: Budget::new(txn) }
    }

    /// A row whose new key belongs on another shard does not find its parent here, although that may exist.
    pub fn explain(&self, error: Error) -> Error {
        // A statement that can move rows looks for the parent itself.
        let may_lack_parent = self.returning.has_parents && self.tally.moves.is_none();
        match &self.returning.checked_key {
            Some(key) if may_lack_parent && error.code() == sqlstate::FOREIGN_KEY_VIOLATION => {
                key.moved().with_detail(error.message())
            }
            // Nor does it find the rows that a view's condition joins it to.
            Some(key) if self.returning.has_joined_check && error.code() == sqlstate::WITH_CHECK_OPTION_VIOLATION => {
                key.moved().with_detail(error.message())
            }
            _ => error,
        }
    }

    /// Fails if the row no longer belongs on the shard that returned it, and cannot be moved.
    pub fn read(&mut self, frame: Bytes, shard: ShardId, map: &ShardMap) -> Result<ReturnedRow> {
        if self.shown == self.formats.len() {
            return Ok(ReturnedRow { shown: Some(frame), position: None });
        }
        let values = values(&frame)?;
        let mut hidden = values.iter().skip(self.shown).copied();
        if let Some(key) = &self.returning.checked_key {
            let value = hidden.next().flatten();
            let owner = key.shard_of_field(value, Format::Binary, map).ok_or_else(|| key.moved())?;
            if owner != shard {
                let moves = self.tally.moves.as_mut().ok_or_else(|| key.moved())?;
                moves.add(shard, owner, value.and_then(|value| key.key_type.read_binary(value)), &self.budget)?;
            }
        }
        let position = match self.returning.order {
            Order::AsSent => None,
            Order::Marked => usize::try_from(int8(hidden.next().flatten())?.saturating_sub(1)).ok(),
        };
        if self.returning.lists_rows {
            const TEXT_BYTES: usize = 32;
            self.budget.charge(TEXT_BYTES)?;
            let table = u32::try_from(int8(hidden.next().flatten())?).map_err(|_| other_columns())?;
            let Some(&[a, b, c, d, e, f]) = hidden.next().flatten() else { return Err(other_columns()) };
            let row = RowId { table, page: u32::from_be_bytes([a, b, c, d]), item: u16::from_be_bytes([e, f]) };
            self.tally.stored.0.entry(shard).or_default().push(row);
        }
        Ok(ReturnedRow { shown: (self.shown > 0).then(|| data_row(values.iter().take(self.shown))), position })
    }
}

impl Returned {
    pub fn new(txn: &Transaction) -> Self {
        Self(RowStore::new(txn))
    }

    pub async fn keep(&mut self, row: &[u8]) -> Result<()> {
        self.0.push(row).await
    }

    pub(super) fn done(self, tally: Tally) -> WrittenRows {
        WrittenRows::Done { rows: Box::new(self.0), tally }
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
    bytes.map(i64::from_be_bytes).ok_or_else(other_columns)
}

pub fn other_columns() -> Error {
    Error::protocol("a shard returned other columns than it was asked for")
}
