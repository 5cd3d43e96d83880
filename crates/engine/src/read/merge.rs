//! Puts shards' rows together: as they come, or in order by a merge that holds one row of each shard.

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;

use super::fan_out::{FanOut, ShardQuery};
use super::heads::Heads;
use super::lock::{Locker, RowLocks};
use super::run::Run;
use super::{ReadRows, RowSource};
use crate::shard_rows::Pace;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Key, KeyType};
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, backend};
use shardwire_planner::read::{Delivery, Fragment, Merge, Number};
use shardwire_txn::transaction::Transaction;

pub struct Merger {
    pub streams: FanOut,
    heads: Heads,
    /// The streams whose next row is not in `heads`, each with a buffer for its key.
    behind: Vec<(usize, Vec<u8>)>,
}

impl Run<'_> {
    /// Starts a fragment on its shards.
    pub(super) async fn open(
        &self,
        fragment: &Fragment,
        txn: &mut Transaction,
        formats: &[Format],
        pace: Pace,
    ) -> Result<ReadRows> {
        let shards = self.shards(fragment, &txn.topology().map);
        let merge = fragment.merge.as_ref();
        let offset = merge.and_then(|merge| merge.offset);
        let skip = self.count(offset, "OFFSET", sqlstate::INVALID_ROW_COUNT_IN_RESULT_OFFSET_CLAUSE)?.unwrap_or(0);
        let limit = merge.and_then(|merge| merge.limit);
        let limit = self.count(limit, "LIMIT", sqlstate::INVALID_ROW_COUNT_IN_LIMIT_CLAUSE)?;
        let with_hidden = merge.filter(|merge| merge.hidden > 0).map(|merge| formats_with_hidden(merge, formats));
        let formats = with_hidden.as_deref().unwrap_or(formats);
        let reached = limit.map_or(i64::MAX as u64, |limit| limit.saturating_add(skip).min(i64::MAX as u64));
        let page = |source| ReadRows { skip, take: limit.unwrap_or(u64::MAX), ..self.rows(source) };

        let (locker, runs) = (Locker { run: self, fragment, formats }, self.trace.as_ref().is_none_or(|it| it.runs()));
        let row_count = merge.map_or("ALL".into(), |_| reached.to_string());
        let locks = RowLocks::of(fragment).filter(|_| runs && shards.len() > 1);
        let knows_order = merge.is_none_or(|merge| merge.hidden == 0 || !merge.keys.is_empty());
        if let Some(locks) = locks.as_ref().filter(|_| pace == Pace::Client && knows_order) {
            let cursor = Box::pin(locker.cursor(locks, &shards, &row_count, txn)).await?;
            return Ok(page(RowSource::Locking(Box::new(cursor))));
        }
        if runs && merge.is_some_and(|merge| merge.locking.is_some()) {
            return Ok(page(RowSource::Held(Box::pin(locker.lock_first(reached, &shards, txn)).await?.into_iter())));
        }
        // Rows that are too many to hold, or whose shard must be known, are read once more when they are locked.
        if locks.is_some_and(|locks| locks.waits)
            && let Some((rows, budget)) = Box::pin(locker.lock_all(&shards, txn)).await?
            && !self.is_sent_back(fragment)
        {
            return Ok(ReadRows { _budget: budget, ..page(RowSource::Held(rows.into_iter())) });
        }
        let streams =
            FanOut::open(txn, &shards, self, ShardQuery::Fragment(fragment, &row_count), formats, pace).await?;
        Ok(page(match merge.filter(|merge| !merge.keys.is_empty()) {
            Some(merge) => RowSource::InOrder(Merger::new(streams, merge)),
            None => RowSource::AsTheyCome(streams),
        }))
    }

    fn is_sent_back(&self, fragment: &Fragment) -> bool {
        let mut sent_back = self.steps.exchanges.values().filter(|exchange| exchange.delivery == Delivery::Back);
        sent_back.any(|exchange| std::ptr::eq(&exchange.source, fragment))
    }

    /// The value of a `LIMIT` or `OFFSET`. `None` for NULL, and for a value that the shards will reject.
    fn count(&self, number: Option<Number>, clause: &str, code: &str) -> Result<Option<u64>> {
        if let Some(Number::Input(at)) = number
            && let Some(error) = self.inputs.get(&at).and_then(|input| input.failure.clone())
        {
            return Err(error);
        }
        let value = number.and_then(|number| match number {
            Number::Constant(value) => Some(value),
            Number::Input(at) => {
                let row = self.inputs.get(&at)?.first_row.as_ref()?;
                Some(i64::from_be_bytes(backend::row_values(row).ok()?.next()?.ok()??.try_into().ok()?))
            }
            Number::Parameter(at) => {
                let parameter = self.parameters.get(at)?;
                let key = match (parameter.format, parameter.value.as_ref()?) {
                    (Format::Text, text) => KeyType::Integer.read_text(text)?,
                    (Format::Binary, bytes) => KeyType::Integer.read_binary(bytes)?,
                };
                if let Key::Integer(value) = key { Some(value) } else { None }
            }
        });
        value.map(u64::try_from).transpose().map_err(|_| Error::new(code, format!("{clause} must not be negative")))
    }
}

/// The formats of the columns that are passed on, and of the hidden ones after them.
fn formats_with_hidden(merge: &Merge, formats: &[Format]) -> Vec<Format> {
    let ranking = merge.locking.as_ref().and_then(|locking| locking.ranking.as_ref());
    let hidden = ranking.map_or_else(|| vec![Format::Binary; merge.hidden], |ranking| ranking.transport.formats());
    (0..merge.width).map(|at| Format::at(formats, at)).chain(hidden).collect()
}

impl Merger {
    fn new(streams: FanOut, merge: &Merge) -> Self {
        let behind = (0..streams.len()).map(|stream| (stream, Vec::new())).collect();
        Self { streams, heads: Heads::new(merge.keys.clone(), merge.width), behind }
    }

    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        // All streams are polled together, so that one shard's error does not wait for another shard's rows.
        poll_fn(|cx| {
            for at in (0..self.behind.len()).rev() {
                let Poll::Ready(row) = self.streams.poll(self.behind[at].0, cx, txn)? else { continue };
                let (stream, key) = self.behind.swap_remove(at);
                if let Some(row) = row {
                    self.heads.push(stream, &row, key)?;
                }
            }
            if self.behind.is_empty() { Poll::Ready(Ok::<_, Error>(())) } else { Poll::Pending }
        })
        .await?;
        let Some((key, stream, row)) = self.heads.pop() else { return Ok(None) };
        self.behind.push((stream, key));
        Ok(Some(row))
    }
}
