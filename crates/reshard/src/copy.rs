//! Copies each source's snapshot, every row to its new owner. Only the key of a row is looked at.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::pin::{Pin, pin};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::future::try_join_all;
use futures_util::{SinkExt, TryStreamExt};
use tokio::task::JoinSet;
use tokio_postgres::{Client, CopyInSink};

use super::monitor::Monitor;
use super::snapshot::{CopySnapshot, Reading, VisibleTransactions};
use super::table::MovedTable;
use super::{ReshardPlan, target};
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::placement::ShardId;
use shardwire_catalog::Oid;
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::shard::Shard;

pub const CHUNK_BYTES: usize = 128 << 10;

/// What the copy of one source means for its stream of changes.
pub struct Copied {
    /// The tables that may have been truncated before they were read.
    pub emptied: HashSet<Oid>,
    /// Set if the snapshot is later than the slot, so that the stream begins with changes that the copy has.
    pub included: Option<VisibleTransactions>,
}

/// Copies the sources in parallel. The results are in the order of `snapshots`.
pub async fn all(plan: &Arc<ReshardPlan>, snapshots: Vec<CopySnapshot>, monitor: &Arc<Monitor>) -> Result<Vec<Copied>> {
    let (mut tasks, mut by_source) = (JoinSet::new(), BTreeMap::new());
    for (position, snapshot) in snapshots.into_iter().enumerate() {
        let (plan, monitor) = (Arc::clone(plan), Arc::clone(monitor));
        tasks.spawn(async move {
            let source = &plan.sources[position];
            let (writers, mut emptied) = (target::writers(&plan, &plan.fed_by(source)).await?, HashSet::new());
            for table in &source.tables {
                copy_table(&plan, table, (&source.shard, snapshot.client()), &writers, &monitor).await?;
                if snapshot.unlock_table(table).await.map_err(|error| source.shard.tag_error(error))?
                    == Reading::MaybeEmptied
                {
                    emptied.insert(table.relation.oid);
                }
                fail_point::reach("reshard.copying").await;
            }
            Ok::<_, Error>((position, Copied { emptied, included: snapshot.visible }))
        });
    }
    while let Some(outcome) = tasks.join_next().await {
        let (position, copied) = outcome.map_err(|error| Error::internal(error.to_string()))??;
        by_source.insert(position, copied);
    }
    Ok(by_source.into_values().collect())
}

struct Outlet<'a> {
    shard: &'a Shard,
    sink: Pin<Box<CopyInSink<Bytes>>>,
    chunk: BytesMut,
}

impl Outlet<'_> {
    async fn push(&mut self, line: &[u8]) -> Result<()> {
        self.chunk.extend_from_slice(line);
        if self.chunk.len() >= CHUNK_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<()> {
        self.sink.send(self.chunk.split().freeze()).await.map_err(|error| self.shard.tag_error(error))
    }

    async fn finish(mut self) -> Result<u64> {
        self.flush().await?;
        self.sink.as_mut().finish().await.map_err(|error| self.shard.tag_error(error))
    }
}

async fn copy_table(
    plan: &ReshardPlan,
    table: &MovedTable,
    (source, snapshot): (&Shard, &Client),
    writers: &BTreeMap<ShardId, ControlSession>,
    monitor: &Monitor,
) -> Result<()> {
    let copy = format!("COPY {} {}", table.relation.sql(), table.column_list());
    let mut outlets = BTreeMap::new();
    for (&id, writer) in writers {
        let shard = &**plan.to.shard(id)?;
        let sink = writer.copy_in(&format!("{copy} FROM STDIN")).await.map_err(|error| shard.tag_error(error))?;
        outlets.insert(id, Outlet { shard, sink: Box::pin(sink), chunk: BytesMut::new() });
    }
    let mut lines =
        pin!(snapshot.copy_out(&format!("{copy} TO STDOUT")).await.map_err(|error| source.tag_error(error))?);
    let (mut rows, mut bytes) = (0, 0);
    // Postgres sends each row as one message.
    while let Some(line) = lines.try_next().await.map_err(|error| source.tag_error(error))? {
        match table.target_of(plan, source.id, first_field(&line).as_deref())? {
            Some(id) => outlets.get_mut(&id).ok_or_else(|| Error::internal("a row has no target"))?.push(&line).await?,
            None => {
                for outlet in outlets.values_mut() {
                    outlet.push(&line).await?;
                }
            }
        }
        (rows, bytes) = (rows + 1, bytes + line.len());
        if bytes >= CHUNK_BYTES {
            monitor.copied(rows);
            (rows, bytes) = (0, 0);
        }
    }
    monitor.copied(rows);
    try_join_all(outlets.into_values().map(Outlet::finish)).await.map(drop)
}

/// Undoes the escapes that `COPY TO` writes. `None` is NULL.
pub fn first_field(line: &[u8]) -> Option<Cow<'_, [u8]>> {
    let field = &line[..memchr::memchr2(b'\t', b'\n', line).unwrap_or(line.len())];
    if !field.contains(&b'\\') {
        return Some(field.into());
    }
    let (mut bytes, mut value) = (field.iter().copied(), Vec::new());
    while let Some(byte) = bytes.next() {
        value.push(match (byte == b'\\').then(|| bytes.next()).flatten() {
            None => byte,
            Some(b'N') => return None,
            Some(b'b') => 0x08,
            Some(b'f') => 0x0c,
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b't') => b'\t',
            Some(b'v') => 0x0b,
            Some(other) => other,
        });
    }
    Some(value.into())
}
