//! Puts shards' rows together: as they come, or in order by a merge that holds one row of each shard.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::task::Poll;

use bytes::{Bytes, BytesMut};

use super::fan_out::FanOut;
use super::{ReadRows, Run, Source, sort_key};
use crate::error::{Error, Result};
use crate::placement::{Key, KeyType};
use crate::plan::read::{Merge, Number, SortKey};
use crate::txn::transaction::Transaction;
use crate::wire::Format;

pub struct Merger {
    pub streams: FanOut,
    keys: Vec<SortKey>,
    width: usize,
    /// The next row of each stream, under its sort key.
    heads: BinaryHeap<Reverse<(Vec<u8>, usize, Bytes)>>,
    /// The streams whose next row is not in `heads`, each with a buffer for its key.
    behind: Vec<(usize, Vec<u8>)>,
    out: BytesMut,
}

impl Run {
    pub(super) async fn merge(
        self,
        merge: &Merge,
        txn: &mut Transaction,
        formats: &[Format],
        paced: bool,
    ) -> Result<ReadRows> {
        let skip = self.count(merge.offset, "OFFSET", "2201X")?.unwrap_or(0);
        let limit = self.count(merge.limit, "LIMIT", "2201W")?;
        let visible = (0..merge.width).map(|at| Format::at(formats, at));
        let with_hidden: Vec<Format> = visible.chain(std::iter::repeat_n(Format::Binary, merge.hidden)).collect();
        let formats = if merge.keys.is_empty() { formats } else { &with_hidden };
        let shards = self.shards(&merge.footprint, txn);
        let source = match (&merge.locking, limit) {
            (Some(locking), Some(limit)) if self.trace.is_none() => {
                let rows = self.lock(merge, locking, limit.saturating_add(skip), &shards, txn, formats).await?;
                Source::Held(rows.into_iter())
            }
            _ => {
                let streams = FanOut::open(txn, &shards, &self, &merge.sql, formats, paced).await?;
                if merge.keys.is_empty() {
                    Source::AsTheyCome(streams)
                } else {
                    Source::InOrder(Merger::new(streams, merge))
                }
            }
        };
        Ok(ReadRows { skip, take: limit.unwrap_or(u64::MAX), ..self.rows(source) })
    }

    /// `None` for NULL, and for a value that the shards will reject.
    fn count(&self, number: Option<Number>, clause: &str, code: &str) -> Result<Option<u64>> {
        let value = number.and_then(|number| match number {
            Number::Constant(value) => Some(value),
            Number::Parameter(at) => {
                let parameter = self.parameters.get(at)?;
                let key = match (parameter.format, parameter.value.as_ref()?) {
                    (Format::Text, text) => KeyType::Integer.from_text(text)?,
                    (Format::Binary, bytes) => KeyType::Integer.from_binary(bytes)?,
                };
                if let Key::Integer(value) = key { Some(value) } else { None }
            }
        });
        value.map(u64::try_from).transpose().map_err(|_| Error::new(code, format!("{clause} must not be negative")))
    }
}

impl Merger {
    fn new(streams: FanOut, merge: &Merge) -> Self {
        let behind = (0..streams.len()).map(|stream| (stream, Vec::new())).collect();
        Self {
            streams,
            keys: merge.keys.clone(),
            width: merge.width,
            heads: BinaryHeap::new(),
            behind,
            out: BytesMut::new(),
        }
    }

    pub async fn next(&mut self, txn: &mut Transaction) -> Result<Option<Bytes>> {
        // All are watched at once, so that one shard's error is not held up by another's work.
        poll_fn(|cx| {
            for at in (0..self.behind.len()).rev() {
                let Poll::Ready(row) = self.streams.poll(self.behind[at].0, cx, txn)? else { continue };
                let (stream, mut key) = self.behind.swap_remove(at);
                if let Some(row) = row {
                    let visible = sort_key::split(&row, self.width, &self.keys, &mut key, &mut self.out)?;
                    self.heads.push(Reverse((key, stream, visible)));
                }
            }
            if self.behind.is_empty() { Poll::Ready(Ok::<_, Error>(())) } else { Poll::Pending }
        })
        .await?;
        let Some(Reverse((key, stream, row))) = self.heads.pop() else { return Ok(None) };
        self.behind.push((stream, key));
        Ok(Some(row))
    }
}
