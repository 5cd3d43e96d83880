//! Splits an `INSERT .. VALUES` with many keys into one statement for each shard.

use std::collections::BTreeMap;

use super::shares::{Share, Shares, Timing};
use super::{Surroundings, WriteParameters, WrittenRows, identity};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Format;
use shardwire_cluster::connection::Reply;
use shardwire_planner::write::{RoutedRows, Split, Text};
use shardwire_txn::transaction::Transaction;

pub(super) async fn run(
    split: &Split,
    around: Surroundings<'_>,
    txn: &mut Transaction,
    values: &mut WriteParameters,
    formats: Vec<Format>,
) -> Result<WrittenRows> {
    let computed = computed_keys(split, txn, values).await?;
    let map = &txn.topology().map;
    let placed = split.place(&values.arguments(), &computed, map);
    let all_have_keys = placed.iter().all(|(shard, _)| shard.is_some());
    let mut by_shard: BTreeMap<ShardId, Vec<RoutedRows>> = BTreeMap::new();
    for (shard, row) in placed {
        by_shard.entry(shard.unwrap_or_else(|| split.key.judge(map))).or_default().push(row);
    }
    txn.join(&by_shard.keys().copied().collect::<ShardSet>(), Access::Write).await?;
    values.read_clock(txn).await?;
    let share = |(shard, rows): (ShardId, Vec<RoutedRows>)| {
        let text = split.statement(&rows);
        Ok(Share {
            shard,
            statement: used_by(&text, values).statement(&around.sql_for(shard, &text.sql)?)?,
            ranks: rows.iter().map(|&(rank, _)| rank).collect(),
        })
    };
    let timing = if split.locks_rows { Timing::InTurn } else { Timing::Together };
    let mut shares = Shares::new(&split.returning, formats, timing, txn);
    shares.run(&by_shard.into_iter().map(share).collect::<Result<Vec<_>>>()?, txn).await?;
    if all_have_keys { Ok(shares.done()) } else { Err(split.key.unplaced()) }
}

/// Has Postgres evaluate the keys that are not constants. It uses a side query, because holding one shard's connection
/// while waiting for another's could exhaust both pools.
async fn computed_keys(
    split: &Split,
    txn: &mut Transaction,
    values: &mut WriteParameters,
) -> Result<Vec<Option<String>>> {
    let Some(text) = split.keys_query() else { return Ok(Vec::new()) };
    if values.unread_clock.is_some_and(|clock| text.parameters.iter().any(|&used| used >= clock)) {
        txn.join(&txn.topology().map.shards_of(split.key.colo).clone(), Access::Read).await?;
        values.read_clock(txn).await?;
    }
    let query = used_by(&text, values).statement(&text.sql)?;
    let (_, replies) = txn.ask(|connection| connection.send(&query.request(&[]))).await?;
    let mut keys: Vec<_> =
        Reply::text_rows(&replies)?.into_iter().map(|row| row.into_iter().next().flatten()).collect();
    let missing = split.missing_identities(&mut keys);
    if let Some(identity) = split.identity.as_ref().filter(|_| !missing.is_empty()) {
        let drawn = identity::draw_for_role(identity, missing.len(), txn).await?;
        missing.into_iter().zip(drawn).for_each(|(key, value)| *key = Some(value.to_string()));
    }
    Ok(keys)
}

fn used_by(text: &Text, values: &WriteParameters) -> WriteParameters {
    let used =
        text.parameters.iter().filter_map(|&at| Some((values.parameters.get(at)?.clone(), *values.types.get(at)?)));
    let (parameters, types) = used.unzip();
    WriteParameters { parameters, types, ..WriteParameters::default() }
}
