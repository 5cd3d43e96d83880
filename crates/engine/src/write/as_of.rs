//! Readies a change to run on rows that the statement's earlier snapshot chooses. The planner's `AsOf` says how.

use super::WriteParameters;
use super::returned;
use crate::shard_rows::{Pace, ShardRows};
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::frontend::Subject;
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_planner::write::AsOf;
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// The cursors from which each shard's change reads the chosen rows.
pub struct ChosenRows {
    cursor: String,
    queries: Vec<(ShardId, ShardRows)>,
}

impl ChosenRows {
    /// Rewrites each shard's SQL. Does nothing if the statement holds no snapshots, or the role lacks the rights.
    pub async fn open(
        as_of: &AsOf,
        writes: &mut [(ShardId, &mut String)],
        values: &WriteParameters,
        txn: &mut Transaction,
    ) -> Result<Option<Self>> {
        let shards: ShardSet = writes.iter().map(|write| write.0).collect();
        if txn.snapshot_holder(&shards).is_none() {
            return Ok(None);
        }
        let Some(horizons) = horizons(as_of, &shards, txn).await? else { return Ok(None) };
        let chosen = writes.iter().map(|write| values.statement(&as_of.chosen_rows(write.1)?));
        let chosen = chosen.collect::<Result<Vec<_>>>()?;
        let requests: Vec<_> = shards.iter().zip(chosen.iter().map(|query| query.request(&[]))).collect();
        // At this pace nothing runs until a row is fetched, which most changes never do.
        let queries = ShardRows::open_together(None, txn, &requests, Pace::Row).await?;
        let cursor = txn.new_portal_name();
        for (((shard, sql), query), horizon) in writes.iter_mut().zip(&queries).zip(horizons) {
            // Unlike the query's own cursor, this one can be read again.
            let rows = format!("shardwire.batch({})", quote::literal(query.portal_name()));
            txn.connection(*shard)?.run(&format!(
                "DECLARE {} SCROLL CURSOR FOR SELECT * FROM {rows} AS (tables pg_catalog.oid[], places pg_catalog.tid[])",
                quote::name(&cursor)
            ));
            **sql = as_of.confined(sql, horizon, &cursor)?;
        }
        Ok(Some(Self { cursor, queries: shards.iter().zip(queries).collect() }))
    }

    pub async fn close(self, txn: &mut Transaction) -> Result<()> {
        for (shard, query) in self.queries {
            txn.connection(shard)?.close(Subject::Portal, self.cursor.as_bytes(), ReplyAction::Swallow);
            query.finish(txn).await?;
        }
        Ok(())
    }
}

async fn horizons(as_of: &AsOf, shards: &ShardSet, txn: &mut Transaction) -> Result<Option<Vec<u32>>> {
    let requests: Vec<_> = shards.iter().map(|shard| (shard, Request::new(&as_of.horizon))).collect();
    let mut found = Vec::new();
    for mut rows in ShardRows::open_together(None, txn, &requests, Pace::AtOnce).await? {
        let row = rows.next(txn).await?;
        let value = row.as_ref().map(|row| returned::values(row)).transpose()?.and_then(|row| *row.first()?);
        found.push(value.and_then(|value| str::from_utf8(value).ok()?.parse().ok()));
        rows.finish(txn).await?;
    }
    Ok(found.into_iter().collect())
}
