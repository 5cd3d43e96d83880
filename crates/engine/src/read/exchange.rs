//! Runs an exchange: reads a fragment's rows, and hands each to the shards that will read it, in bounded memory.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::ReadRows;
use super::arrays::Arrays;
use super::exact_text::check_settings;
use super::run::Run;
use super::staging::{Input, KEPT_BYTES, Spool, Spools, Stored, batch_bytes};
use crate::shard_rows::Pace;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardMap, ShardSet};
use shardwire_base::wire::backend;
use shardwire_planner::read::{Delivery, Exchange, KeyField, NodeId};
use shardwire_txn::transaction::Transaction;

/// The rows of an exchange that is running.
struct Receiver<'e> {
    exchange: &'e Exchange,
    /// The shards that may read the rows.
    readers: ShardSet,
    parts: BTreeMap<Option<ShardId>, (Arrays, Option<Spool>)>,
    pending_bytes: usize,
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
        let mut receiver = Receiver { exchange, readers, parts: BTreeMap::new(), pending_bytes: 0, input };
        let most = batch_bytes(txn);

        let mut source = self.open(&exchange.source, txn, &exchange.transport.formats(), pace).await?;
        while let Some(row) = source.next(txn).await? {
            receiver.push(row, &source, &topology.map)?;
            // An aggregate without groups gives one row for each shard, and must not be computed again.
            if receiver.pending_bytes < most
                || (pace == Pace::AtOnce && receiver.input.rows <= topology.shards.len() as u64)
            {
                continue;
            }
            if pace == Pace::AtOnce {
                return source.finish(txn).await.map(|()| None);
            }
            source.pause(txn).await?;
            txn.cancel_handle().check()?;
            receiver.spool_larger_parts(&mut self.spools, txn).await?;
        }
        source.finish(txn).await?;
        self.trace.iter().for_each(|trace| trace.note_rows(NodeId::of(&exchange.source), receiver.input.rows));

        let is_kept = |(arrays, spool): &(Arrays, Option<Spool>)| {
            spool.is_none() && self.budget.charge_if_spare(arrays.bytes(), KEPT_BYTES)
        };
        receiver.spool(|part| !is_kept(part), &mut self.spools, txn).await?;
        let stored = |(shard, (mut arrays, spool)): (_, (Arrays, Option<Spool>))| {
            (shard, spool.map_or_else(|| Stored::Arrays(arrays.take()), Stored::Spooled))
        };
        Ok(Some(Input { parts: receiver.parts.into_iter().map(stored).collect(), ..receiver.input }))
    }
}

impl Receiver<'_> {
    /// Small parts wait for more rows, so that a skewed key does not leave the other shards many tiny batches.
    async fn spool_larger_parts(&mut self, opened: &mut Spools, txn: &mut Transaction) -> Result<()> {
        let least = self.pending_bytes / (2 * self.parts.len());
        self.spool(|(arrays, _)| arrays.bytes() >= least, opened, txn).await
    }

    /// Sends the pending rows of some parts to the shards that will read them.
    async fn spool(
        &mut self,
        is_chosen: impl Fn(&(Arrays, Option<Spool>)) -> bool,
        opened: &mut Spools,
        txn: &mut Transaction,
    ) -> Result<()> {
        for (shard, part) in &mut self.parts {
            if is_chosen(part) {
                let (shards, (arrays, spool)) = (shard.map_or_else(|| self.readers.clone(), ShardSet::one), part);
                self.pending_bytes -= arrays.bytes();
                let spool = spool.get_or_insert_with(|| Spool::new(txn));
                spool.add(arrays, &self.exchange.transport, &shards, opened, txn).await?;
            }
        }
        Ok(())
    }

    fn push(&mut self, row: Bytes, source: &ReadRows, map: &ShardMap) -> Result<()> {
        let mut destination = source.origin().filter(|_| self.exchange.delivery == Delivery::Back);
        for (at, key) in self.exchange.keys.iter().enumerate() {
            let is_delivery_key = self.exchange.delivery == Delivery::ByKey(at);
            // A NULL matches no key, but its row may have to be kept, and NULLs must stay together.
            let owner = owner(&row, key, map)?.or_else(|| is_delivery_key.then(|| map.shard_of_null(key.colo)));
            self.input.owners[at].extend(owner);
            destination = if is_delivery_key { owner } else { destination };
        }
        self.input.rows += 1;
        self.input.bytes += row.len() as u64;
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
