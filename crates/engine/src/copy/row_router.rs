//! Completes each row of a `COPY FROM`, and queues it for the shards that must store it.

use std::sync::Arc;

use super::fields::{CopyField, FieldReader};
use super::rows::RowBounds;
use super::sinks::Sinks;
use super::{binary, lookup};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire;
use shardwire_catalog::Catalog;
use shardwire_cluster::topology::Topology;
use shardwire_planner::copy::{CopyIn, Format, KeyField, Placement};
use shardwire_txn::transaction::Transaction;

/// A row of the client's, and the line on which it ends.
#[derive(Clone, Copy)]
pub struct CopyLine<'d> {
    pub bytes: &'d [u8],
    pub row: RowBounds,
    pub number: u64,
}

pub struct RowRouter<'p> {
    plan: &'p CopyIn,
    key: Option<(&'p KeyField, FieldReader<'p>)>,
    topology: Arc<Topology>,
    catalog: Arc<Catalog>,
    /// Whether some binary value holds an OID that differs between shards.
    translates: bool,
    completed: Vec<u8>,
}

enum Verdict {
    To(ShardId),
    /// The row has no usable key, but Postgres will skip or reject it on any shard.
    Harmless,
    Unplaced,
}

impl<'p> RowRouter<'p> {
    pub fn new(plan: &'p CopyIn, txn: &Transaction) -> Self {
        let key = match &plan.placement {
            Placement::ByKey(key) => Some((key, FieldReader::new(&plan.options, key.position, &key.column.name))),
            Placement::Home | Placement::Everywhere(_) => None,
        };
        let (topology, catalog) = (Arc::clone(txn.topology()), Arc::clone(txn.catalog()));
        let mut maps = topology.map.all_shards().iter().filter_map(|shard| catalog.oids(shard));
        let translates = plan.options.format == Format::Binary
            && maps.any(|oids| plan.types.iter().any(|&oid| oids.embeds_oids(oid)));
        drop(maps);
        Self { plan, key, topology, catalog, translates, completed: Vec::new() }
    }

    /// Queues the header for every shard, so that Postgres checks it.
    pub fn route_header(&mut self, header: CopyLine, sinks: &mut Sinks) -> Result<()> {
        let names = self.plan.fill.names.iter().map(|name| Ok(Some(name.as_bytes())));
        let prefix =
            if self.plan.options.format == Format::Binary { Vec::new() } else { lookup::prefix(self.plan, names)? };
        let (bytes, row) =
            ([&prefix, header.bytes].concat(), RowBounds { body: prefix.len() + header.row.body, ..header.row });
        sinks.shards.clone().iter().for_each(|shard| _ = sinks.push(shard, &bytes, row, header.number));
        Ok(())
    }

    /// The key field of the row, if it must be converted to UTF-8 before it can be read.
    pub fn foreign_key<'d>(&self, line: &CopyLine<'d>) -> Option<&'d [u8]> {
        let position = self.key.as_ref()?.0.position.checked_sub(self.plan.fill.names.len())?;
        let raw = FieldReader::new(&self.plan.options, position, "").raw(line.bytes.get(..line.row.body)?)?;
        (!raw.is_ascii()).then_some(raw)
    }

    /// Queues a row for its shards. If it has no usable key this fails, but the row is still queued, so that Postgres
    /// can report what is wrong with it.
    #[inline]
    pub fn route(
        &mut self,
        line: CopyLine,
        prefix: &[u8],
        converted_key: Option<&[u8]>,
        sinks: &mut Sinks,
    ) -> Result<()> {
        let mut completed = std::mem::take(&mut self.completed);
        let line = if prefix.is_empty() { line } else { self.complete(line, prefix, &mut completed) };
        let outcome = match &self.key {
            Some((key, reader)) => {
                let verdict = self.place(key, reader, line, converted_key);
                let shard = if let Verdict::To(shard) = verdict { shard } else { key.column.judge(&self.topology.map) };
                self.queue(shard, line, sinks);
                if matches!(verdict, Verdict::Unplaced) { Err(key.column.unplaced()) } else { Ok(()) }
            }
            None => {
                self.plan.shards(&self.topology.map).iter().for_each(|shard| self.queue(shard, line, sinks));
                Ok::<_, Error>(())
            }
        };
        self.completed = completed;
        outcome
    }

    fn complete<'c>(&self, line: CopyLine, prefix: &[u8], out: &'c mut Vec<u8>) -> CopyLine<'c> {
        out.clear();
        let mut fields = line.bytes;
        if self.plan.options.format == Format::Binary {
            out.extend_from_slice(&(self.plan.types.len() as u16).to_be_bytes());
            fields = fields.get(2..).unwrap_or_default();
        }
        out.extend_from_slice(prefix);
        out.extend_from_slice(fields);
        let row = RowBounds { body: line.row.body + prefix.len(), length: out.len(), ..line.row };
        CopyLine { bytes: out, row, number: line.number }
    }

    #[inline]
    fn place(&self, key: &KeyField, reader: &FieldReader, line: CopyLine, converted_key: Option<&[u8]>) -> Verdict {
        let body = line.bytes.get(..line.row.body).unwrap_or_default();
        let (field, format) = match self.plan.options.format {
            Format::Binary => {
                let range = binary::fields(body).nth(key.position).flatten();
                (
                    range
                        .and_then(|range| body.get(range))
                        .map_or(CopyField::Null, |value| CopyField::Value(value.into())),
                    wire::Format::Binary,
                )
            }
            Format::Text | Format::Csv => match converted_key.or_else(|| reader.raw(body)) {
                Some(raw) => (reader.decode(raw), wire::Format::Text),
                None => return Verdict::Unplaced,
            },
        };
        match field {
            CopyField::Value(value) => match key.column.shard_of_value(&value, format, &self.topology.map) {
                Some(shard) => Verdict::To(shard),
                None if self.plan.options.skips_bad_rows && key.column.key_type.read_text(&value).is_none() => {
                    Verdict::Harmless
                }
                None => Verdict::Unplaced,
            },
            CopyField::Null => Verdict::To(self.topology.map.shard_of_null(key.column.colo)),
            CopyField::Default => Verdict::Unplaced,
        }
    }

    #[inline]
    fn queue(&self, shard: ShardId, line: CopyLine, sinks: &mut Sinks) {
        let queued = sinks.push(shard, line.bytes, line.row, line.number);
        if self.translates
            && let Some(oids) = self.catalog.oids(shard)
        {
            binary::rewrite(queued, &self.plan.types, |oid, value| oids.value_to_shard(oid, value));
        }
    }
}
