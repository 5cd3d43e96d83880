//! Reads the rows that an insert stores, a batch at a time, and fills in the identity that they lack.

use bytes::Bytes;

use super::{WriteParameters, identity, returned};
use crate::read::{self, ReadRows};
use shardwire_base::error::Result;
use shardwire_planner::write::SourceRows;
use shardwire_txn::transaction::Transaction;

const BATCH_BYTES: usize = 4 << 20;

pub(super) struct SourceReader<'s> {
    source: &'s SourceRows,
    /// `None` once all are read.
    rows: Option<ReadRows>,
    is_paced: bool,
}

impl<'s> SourceReader<'s> {
    /// With `is_paced`, the connections are free after each batch. Each shard's portal has its snapshot from the start,
    /// so the source never sees the rows of an earlier batch.
    pub async fn open(
        source: &'s SourceRows,
        is_paced: bool,
        values: &WriteParameters,
        txn: &mut Transaction,
    ) -> Result<Self> {
        let (formats, is_paced) = (source.transport.formats(), is_paced || source.identity.is_some());
        let rows = read::open(&source.read, txn, values.binding(&formats, is_paced)).await?;
        Ok(Self { source, rows: Some(rows), is_paced })
    }

    pub fn has_more(&self) -> bool {
        self.rows.is_some()
    }

    pub async fn batch(&mut self, txn: &mut Transaction) -> Result<Vec<Bytes>> {
        let most = BATCH_BYTES.min(txn.database().server().gather_bytes_per_statement / 2);
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(mut rows) = self.rows.take() {
            let Some(row) = rows.next(txn).await? else {
                rows.finish(txn).await?;
                break;
            };
            bytes += row.len();
            batch.push(row);
            let rows = self.rows.insert(rows);
            if bytes >= most {
                if self.is_paced {
                    rows.pause(txn).await?;
                }
                break;
            }
        }
        if let Some((position, identity)) = &self.source.identity {
            let lacks_value = |row: &&mut Bytes| returned::values(row).is_ok_and(|it| it.get(*position) == Some(&None));
            let rows: Vec<&mut Bytes> = batch.iter_mut().filter(lacks_value).collect();
            let drawn = if rows.is_empty() { Vec::new() } else { identity::draw(identity, rows.len(), txn).await? };
            for (row, number) in rows.into_iter().zip(drawn) {
                let (number, mut values) = (number.to_be_bytes(), returned::values(row)?);
                *values.get_mut(*position).ok_or_else(returned::other_columns)? = Some(&number);
                *row = returned::data_row(&values);
            }
        }
        Ok(batch)
    }

    pub async fn close(self, txn: &mut Transaction) -> Result<()> {
        match self.rows {
            Some(rows) => rows.finish(txn).await,
            None => Ok(()),
        }
    }
}
