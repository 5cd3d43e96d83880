//! The tables whose rows move, and the `COPY` that carries them from one shard to another.

use std::pin::pin;

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, TryStreamExt};
use tokio_postgres::Client;

use crate::copy::CHUNK_BYTES;
use crate::table::copied_columns;
use shardwire_base::error::Result;
use shardwire_base::placement::{ColoId, KeyType, Layout, Unit};
use shardwire_catalog::{Catalog, Relation};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;
use shardwire_cluster::verify;
use shardwire_sql::quote;

/// The names are SQL.
#[derive(Clone)]
pub struct ShardedTable {
    pub sql: String,
    pub key: String,
    pub key_type: KeyType,
    /// The key comes first.
    pub columns: String,
    pub has_claims: bool,
}

impl ShardedTable {
    /// The tables of each colo, in the order of the map.
    pub async fn list(topology: &Topology, catalog: &Catalog) -> Result<Vec<Vec<Self>>> {
        let mut by_colo = vec![Vec::new(); topology.map.layouts().len()];
        for table in verify::tables(topology, catalog).await? {
            let Some(((ColoId(colo), key), key_type)) = table.key().zip(table.key_type) else { continue };
            let has_claims = catalog.cross_shard_keys(table).iter().any(|key| key.parent().is_none());
            let this =
                Self { sql: table.sql(), key: quote::name(&key.name), key_type, columns: columns(table)?, has_claims };
            by_colo.get_mut(usize::from(colo)).into_iter().for_each(|tables| tables.push(this.clone()));
        }
        Ok(by_colo)
    }

    /// The unit of a row with this key, as text.
    pub fn unit_of(&self, layout: &Layout, key: Option<&[u8]>) -> Unit {
        layout.unit_of(key.and_then(|text| self.key_type.read_text(text)).as_ref())
    }
}

pub fn columns(table: &Relation) -> Result<String> {
    Ok(copied_columns(table)?.iter().map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", "))
}

/// Stores the rows of `query` in `table`, which is a name with a list of columns. `check` sees each line of the `COPY`.
pub async fn pipe(
    (source, reader): (&Shard, &Client),
    query: &str,
    (target, writer): (&Shard, &Client),
    table: &str,
    mut check: impl FnMut(&[u8]),
) -> Result<u64> {
    let (of_source, of_target) = (|error| source.tag_error(error), |error| target.tag_error(error));
    let (copy_out, copy_in) = (format!("COPY ({query}) TO STDOUT"), format!("COPY {table} FROM STDIN"));
    let (lines, sink) = tokio::join!(reader.copy_out(&copy_out), writer.copy_in::<_, Bytes>(&copy_in));
    let (mut lines, mut sink) = (pin!(lines.map_err(of_source)?), pin!(sink.map_err(of_target)?));
    let mut chunk = BytesMut::new();
    // Postgres sends each row as one message.
    while let Some(line) = lines.try_next().await.map_err(of_source)? {
        check(&line);
        chunk.extend_from_slice(&line);
        if chunk.len() >= CHUNK_BYTES {
            sink.send(chunk.split().freeze()).await.map_err(of_target)?;
        }
    }
    sink.send(chunk.freeze()).await.map_err(of_target)?;
    sink.finish().await.map_err(of_target)
}
