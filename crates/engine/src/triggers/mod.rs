//! The shards' side of the triggers that the router runs: what has fired there, and what the router tells them
//! beforehand. The session runs the triggers' functions. `9_triggers.sql` has what is called here.

mod firings;

pub use self::firings::{Firing, Firings};
use crate::keys::calls::call;
use shardwire_base::error::Result;
use shardwire_base::placement::{Distribution, ShardId, ShardSet};
use shardwire_catalog::{Relation, WriteCommand};
use shardwire_txn::transaction::Transaction;

/// The shards that have been told something for the coming statement.
#[derive(Default)]
pub struct Results {
    shards: ShardSet,
    /// Every copy of a reference table uses every result.
    counts_home_only: bool,
}

impl Results {
    /// Has the triggers of reference tables see the transaction's time on every shard.
    pub async fn share_clock(&mut self, txn: &mut Transaction) -> Result<()> {
        let ([start, _], all) = (txn.start_times().await?, txn.topology().map.all_shards().clone());
        let time = serde_json::json!([["", format!("{start} microseconds")]]).to_string();
        self.give(&all, ["pg_catalog.pg_class", "CLOCK", &time], txn).await
    }

    /// Says that the `BEFORE` triggers have run for the statement's rows. `rows` pairs each old row with what it becomes.
    pub async fn give_rows<'r>(
        &mut self,
        (table, command): (&Relation, WriteCommand),
        rows: impl Iterator<Item = (&'r str, Option<&'r str>)>,
        shards: &ShardSet,
        txn: &mut Transaction,
    ) -> Result<()> {
        self.counts_home_only = table.distribution == Distribution::Reference;
        let pairs = rows.chain([("", None)]).map(|(old, new)| serde_json::json!([old, new]));
        self.give(shards, [&table.sql(), command.name(), &serde_json::Value::from_iter(pairs).to_string()], txn).await
    }

    async fn give(&mut self, shards: &ShardSet, values: [&str; 3], txn: &mut Transaction) -> Result<()> {
        for shard in shards.iter() {
            call(txn, shard, "give_results", &values).await?;
            self.shards.insert(shard);
        }
        Ok(())
    }

    /// Takes it all back, and returns how many of the old rows the statement has met.
    pub async fn end(self, txn: &mut Transaction) -> Result<usize> {
        let mut used = 0;
        for shard in self.shards.iter() {
            let count = call(txn, shard, "end_results", &[]).await?.concat().pop().flatten();
            if shard == ShardId::HOME || !self.counts_home_only {
                used += count.and_then(|count| count.parse::<usize>().ok()).unwrap_or(0);
            }
        }
        Ok(used)
    }
}
