//! Runs an exchange: reads a fragment's rows, and hands each to the shards that will read it, in bounded memory.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::ReadRows;
use super::arrays::Arrays;
use super::exact_text::check_settings;
use super::run::Run;
use super::staging::{Input, Spool, Stored};
use crate::shard_rows::Pace;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardMap, ShardSet};
use shardwire_base::wire::backend;
use shardwire_planner::read::{Delivery, Exchange, KeyField};
use shardwire_txn::transaction::Transaction;

/// How much an exchange holds before it spools.
const PENDING_BYTES: usize = 4 << 20;
/// How much a statement keeps of all its exchanges together, rather than spool them.
const KEPT_BYTES: usize = 16 << 20;

/// The rows of an exchange that is running.
struct Receiver<'e> {
    exchange: &'e Exchange,
    /// The shards that may read the rows.
    readers: ShardSet,
    parts: BTreeMap<Option<ShardId>, (Arrays, Option<Spool>)>,
    pending_bytes: usize,
    rows: u64,
    input: Input,
}

impl Run<'_> {
    pub(super) async fn exchange(&mut self, exchange: &Exchange, txn: &mut Transaction) -> Result<Input> {
        check_settings(&exchange.transport, txn).await?;
        // Postgres uses no parallel workers for a query whose rows are fetched in batches.
        if exchange.source.is_likely_small
            && let Some(input) = self.receive(exchange, Pace::AtOnce, txn).await?
        {
            return Ok(input);
        }
        self.receive(exchange, Pace::Exchange, txn).await?.ok_or_else(|| Error::internal("an exchange gave up"))
    }

    /// `None` if rows that come all at once are too many to hold. A shard cannot be sent a batch while it is sending.
    async fn receive(&mut self, exchange: &Exchange, pace: Pace, txn: &mut Transaction) -> Result<Option<Input>> {
        let topology = txn.topology().clone();
        let mut readers = ShardSet::one(self.site);
        self.steps
            .readers(exchange)
            .for_each(|reader| readers.extend(self.possible_shards(reader, &topology.map).iter()));
        let input = Input { owners: vec![ShardSet::default(); exchange.keys.len()], ..Input::default() };
        let mut receiver = Receiver { exchange, readers, parts: BTreeMap::new(), pending_bytes: 0, rows: 0, input };
        let most = PENDING_BYTES.min(txn.database().server().gather_bytes_per_statement / 2);

        let mut source = self.open(&exchange.source, txn, &exchange.transport.formats(), pace).await?;
        while let Some(row) = source.next(txn).await? {
            receiver.push(row, &source, &topology.map)?;
            // An aggregate without groups gives one row for each shard, and must not be computed again.
            if receiver.pending_bytes < most || (pace == Pace::AtOnce && receiver.rows <= topology.shards.len() as u64)
            {
                continue;
            }
            if pace == Pace::AtOnce {
                return source.finish(txn).await.map(|()| None);
            }
            source.pause(txn).await?;
            self.check_time(txn).await?;
            self.spool_larger_parts(&mut receiver, txn).await?;
        }
        source.finish(txn).await?;
        self.trace.iter().for_each(|trace| trace.note_rows(&exchange.source, receiver.rows));

        for (shard, (mut arrays, spool)) in receiver.parts {
            let stored = match spool {
                None if self.budget.charge_if_spare(arrays.bytes(), KEPT_BYTES) => Stored::Arrays(arrays.take()),
                spool => {
                    let mut spool = spool.unwrap_or_else(|| Spool::new(txn));
                    let shards = shard.map_or_else(|| receiver.readers.clone(), ShardSet::one);
                    spool.add(&mut arrays, &exchange.transport, &shards, &mut self.spools, txn).await?;
                    Stored::Spooled(spool)
                }
            };
            receiver.input.parts.insert(shard, stored);
        }
        Ok(Some(receiver.input))
    }

    /// Small parts wait for more rows, so that a skewed key does not leave the other shards many tiny batches.
    async fn spool_larger_parts(&mut self, receiver: &mut Receiver<'_>, txn: &mut Transaction) -> Result<()> {
        let least = receiver.pending_bytes / (2 * receiver.parts.len());
        for (shard, (arrays, spool)) in receiver.parts.iter_mut().filter(|part| part.1.0.bytes() >= least) {
            let shards = shard.map_or_else(|| receiver.readers.clone(), ShardSet::one);
            receiver.pending_bytes -= arrays.bytes();
            let spool = spool.get_or_insert_with(|| Spool::new(txn));
            spool.add(arrays, &receiver.exchange.transport, &shards, &mut self.spools, txn).await?;
        }
        Ok(())
    }
}

impl Receiver<'_> {
    fn push(&mut self, row: Bytes, source: &ReadRows, map: &ShardMap) -> Result<()> {
        let mut destination = source.origin().filter(|_| self.exchange.delivery == Delivery::Back);
        for (at, key) in self.exchange.keys.iter().enumerate() {
            let is_delivery_key = self.exchange.delivery == Delivery::ByKey(at);
            // A NULL matches no key, but its row may have to be kept, and NULLs must stay together.
            let owner =
                owner(&row, key, map)?.or_else(|| map.shards_of(key.colo).iter().next().filter(|_| is_delivery_key));
            self.input.owners[at].extend(owner);
            destination = if is_delivery_key { owner } else { destination };
        }
        self.rows += 1;
        if destination.is_none_or(|shard| self.readers.contains(shard)) {
            let (arrays, _) =
                self.parts.entry(destination).or_insert_with(|| (Arrays::uncharged(&self.exchange.transport), None));
            let before = arrays.bytes();
            arrays.push(&row)?;
            self.pending_bytes += arrays.bytes() - before;
        }
        self.input.first_row.get_or_insert_with(|| Bytes::copy_from_slice(&row));
        Ok(())
    }
}

/// The shard that owns a row's key, unless that is NULL.
fn owner(row: &[u8], key: &KeyField, map: &ShardMap) -> Result<Option<ShardId>> {
    let Some(value) = backend::row_values(row)?.nth(key.column).transpose()?.flatten() else { return Ok(None) };
    let value = key
        .key_type
        .read_binary(value)
        .ok_or_else(|| Error::protocol("a shard sent a key of another type than it described"))?;
    Ok(Some(map.shard_of(key.colo, &value)))
}
