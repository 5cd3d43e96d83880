//! `COPY TO STDOUT`: one stream with one header and one trailer, however many shards give its rows.

use bytes::BufMut;

use super::binary;
use super::encode::Encoder;
use super::sinks::unexpected;
use super::stream::{CopyStream, unless_gone};
use crate::Execution;
use crate::rows::{self, Query};
use crate::write;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::frontend::COPY_DONE;
use shardwire_base::wire::{self, Column, HEADER_BYTES, put_frame};
use shardwire_cluster::connection::{Connection, Reply, Request};
use shardwire_planner::Arguments;
use shardwire_planner::copy::{CopyOut, Format, Producer};
use shardwire_txn::transaction::Transaction;

/// Writes the stream to the client.
struct Output<'a> {
    plan: &'a CopyOut,
    client: &'a mut dyn CopyStream,
    /// The binary format's file header until it is sent, which is in the same message as the first data.
    pending: &'static [u8],
    state: UnloadState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum UnloadState {
    Unopened,
    Open,
}

/// Returns the command tag.
pub async fn unload(plan: &CopyOut, execution: &mut Execution<'_>, client: &mut dyn CopyStream) -> Result<String> {
    let arguments = Arguments { statement: &execution.statement, parameters: &[], types: &[] };
    let shards = plan.shards(&arguments, &execution.txn.topology().map);
    let is_binary = plan.options.format == Format::Binary;
    let mut output =
        Output { plan, client, pending: if is_binary { binary::HEADER } else { &[] }, state: UnloadState::Unopened };
    let count = match &plan.producer {
        Producer::Shards(shards, types) => output.relay(execution.txn, shards, types).await?,
        Producer::Read(read, names) => output.encode(Query::Read(read), names, &shards, execution).await?,
        Producer::Write(write, names) => output.encode(Query::Write(write), names, &shards, execution).await?,
    };
    execution.txn.participants_mut().for_each(|participant| participant.expect(&plan.effects));
    output.pass_notices(execution.txn);
    if output.state == UnloadState::Open {
        if is_binary {
            output.data(binary::TRAILER);
        }
        output.client.out().put_slice(COPY_DONE);
    }
    Ok(format!("COPY {count}"))
}

impl Output<'_> {
    /// Relays the shards' own `COPY` output. All start at once, with snapshots that agree, and are read one after the
    /// other.
    async fn relay(&mut self, txn: &mut Transaction, shards: &ShardSet, types: &[u32]) -> Result<u64> {
        let access = if matches!(self.plan.producer, Producer::Shards(..)) { self.plan.access } else { Access::Read };
        unless_gone(self.client, txn.join(shards, access)).await?;
        let request = Request::new(&self.plan.sql);
        let start = |_, connection: &mut Connection| {
            connection.send(&request);
            Ok(())
        };
        unless_gone(self.client, txn.start_once(shards, start)).await?;
        let mut count = 0;
        for shard in shards.iter() {
            count += self.relay_one(txn, shard, types).await?;
        }
        Ok(count)
    }

    async fn relay_one(&mut self, txn: &mut Transaction, shard: ShardId, types: &[u32]) -> Result<u64> {
        let is_first = self.state == UnloadState::Unopened;
        let mut skips_row = self.plan.options.header && !is_first;
        let mut skipped_bytes = binary::HEADER.len();
        loop {
            let frame = match unless_gone(self.client, txn.connection(shard)?.reply()).await? {
                Reply::CopyOut(frame) => frame,
                Reply::Complete(tag) => return Ok(write::row_count(&tag)),
                _ => return Err(unexpected(shard)),
            };
            match frame.first() {
                Some(b'H') if is_first => {
                    self.state = UnloadState::Open;
                    self.client.out().put_slice(&frame);
                }
                Some(b'd') if self.plan.options.format == Format::Binary => {
                    let tuple = frame.get(HEADER_BYTES + std::mem::take(&mut skipped_bytes)..).unwrap_or_default();
                    self.tuple(tuple, txn, shard, types);
                }
                Some(b'd') if !std::mem::take(&mut skips_row) => self.client.out().put_slice(&frame),
                _ => {}
            }
            self.flush_if_full(txn).await?;
        }
    }

    fn tuple(&mut self, tuple: &[u8], txn: &Transaction, shard: ShardId, types: &[u32]) {
        match txn.catalog().oids(shard).filter(|oids| types.iter().any(|&oid| oids.embeds_oids(oid))) {
            _ if tuple == binary::TRAILER => {}
            Some(oids) => {
                let mut tuple = tuple.to_vec();
                binary::rewrite(&mut tuple, types, |oid, value| oids.value_to_home(oid, value));
                self.data(&tuple);
            }
            None => self.data(tuple),
        }
    }

    async fn encode(
        &mut self,
        query: Query<'_>,
        names: &[String],
        shards: &ShardSet,
        execution: &mut Execution<'_>,
    ) -> Result<u64> {
        unless_gone(self.client, execution.txn.join(shards, Access::Read)).await?;
        self.relay(execution.txn, &ShardSet::one(execution.txn.any_shard()), &[]).await?;
        let options = &self.plan.options;
        let format = if options.format == Format::Binary { wire::Format::Binary } else { wire::Format::Text };
        let columns: Vec<Column> = names.iter().map(|name| Column::text(name)).collect();
        let mut inner = Execution {
            txn: execution.txn,
            columns: Some(&columns),
            result_formats: &[format],
            paced: false,
            ..*execution
        };
        let mut rows = unless_gone(self.client, rows::open_query(query, &mut inner, None)).await?;
        let (encoder, txn) = (Encoder::new(options, names.iter().map(String::as_str)), inner.txn);
        let (mut count, mut line) = (0, Vec::new());
        while let Some(row) = unless_gone(self.client, rows.next(txn)).await? {
            line.clear();
            encoder.row(row.get(HEADER_BYTES..).unwrap_or_default(), &mut line);
            self.data(&line);
            self.flush_if_full(txn).await?;
            count += 1;
        }
        unless_gone(self.client, rows.finish(txn)).await.map(|_| count)
    }

    fn data(&mut self, bytes: &[u8]) {
        let pending = std::mem::take(&mut self.pending);
        put_frame(self.client.out(), b'd', |out| [pending, bytes].into_iter().for_each(|part| out.put_slice(part)));
    }

    async fn flush_if_full(&mut self, txn: &mut Transaction) -> Result<()> {
        if self.client.is_full() {
            self.pass_notices(txn);
            self.client.flush().await?;
            txn.cancel_handle().check()?;
        }
        Ok(())
    }

    fn pass_notices(&mut self, txn: &mut Transaction) {
        txn.take_notices().for_each(|notice| self.client.out().put_slice(&notice));
    }
}
