//! Runs a read without the shards that are down, if one Postgres could give the same answer with their rows.

use super::run::Run;
use super::{Binding, ReadRows, open};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_cluster::shard::Health;
use shardwire_planner::Read;
use shardwire_planner::read::ShardsNeeded;
use shardwire_txn::transaction::{Transaction, Upcoming};

/// Those of its shards that a read will use, and what is wrong with one that it leaves out.
pub fn available_shards(read: &Read, shards: ShardSet, txn: &Transaction) -> (ShardSet, Option<Error>) {
    if read.shards_needed == ShardsNeeded::All {
        return (shards, None);
    }
    let (mut up, mut failure) = (ShardSet::default(), None);
    for shard in txn.topology().shards.iter().filter(|shard| shards.contains(shard.id)) {
        match shard.health() {
            Health::Up => up.insert(shard.id),
            Health::Down(error) | Health::Hung(error) => failure = Some(error),
        }
    }
    if up.is_empty() { (shards, None) } else { (up, failure) }
}

/// Like [`open`], for a read whose rows go to the client.
pub async fn open_available(read: &Read, txn: &mut Transaction, binding: Binding<'_>) -> Result<ReadRows> {
    if read.shards_needed == ShardsNeeded::All {
        return open(read, txn, binding).await;
    }
    let shards = read.shards(&Run::new(&read.steps, txn, binding).arguments(), &txn.topology().map);
    let (up, failure) = available_shards(read, txn.confined(shards), txn);
    if txn.has_snapshots() {
        // A shard may have come back since the snapshots were taken.
        txn.use_shards(&up, Upcoming::default()).await?;
    }
    let Some(failure) = failure else { return open(read, txn, binding).await };
    txn.confine(Some(up.clone()));
    let mut run = Run::new(&read.steps, txn, binding);
    run.exchanges(&up, txn).await?;
    let rows = run.open(&read.steps.root, txn, binding.formats, binding.pace).await?;
    Ok(ReadRows { shortfall: (read.shards_needed == ShardsNeeded::EnoughRows).then(|| failure.into()), ..rows })
}
