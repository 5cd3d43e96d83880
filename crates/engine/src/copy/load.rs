//! `COPY FROM STDIN`: reads the client's data no faster than the slowest shard stores it.
//!
//! As a rule each shard runs one `COPY` for the whole load. Where rows need a [`lookup`], it runs one for each batch.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::FutureExt;

use super::lines::EndMarker;
use super::lookup;
use super::row_router::{CopyLine, RowRouter};
use super::rows::{NextRow, RowBounds, Splitter};
use super::sinks::Sinks;
use super::stream::{CopyStream, unless_gone};
use crate::Execution;
use crate::write::compare_copies;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{KeyType, ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::{HEADER_BYTES, Reader, put_frame};
use shardwire_planner::copy::{CopyIn, Format, Placement};
use shardwire_txn::transaction::Transaction;

/// Data that has already arrived is taken up to this size before the shards are sent any.
const CHUNK_BYTES: usize = 256 << 10;
const BATCH_BYTES: usize = 2 << 20;
const BATCH_ROWS: usize = 50_000;

struct Load<'p, 't> {
    plan: &'p CopyIn,
    txn: &'t mut Transaction,
    sinks: Sinks<'p>,
    splitter: Splitter,
    row_router: RowRouter<'p>,
    in_batches: bool,
    /// The values of the omitted columns that the router fills in, if they are the same for all rows.
    prefix: Vec<u8>,
    header: Header,
    data: BytesMut,
    /// The complete rows at the start of `data`, each with the line that it ends on. `row_bytes` is their total length.
    rows: Vec<(RowBounds, u64)>,
    row_bytes: usize,
}

enum Header {
    None,
    Expected,
    Read(Vec<u8>, RowBounds, u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum InputState {
    Open,
    Done,
}

/// Returns the command tag.
pub async fn load(plan: &CopyIn, execution: &mut Execution<'_>, client: &mut dyn CopyStream) -> Result<String> {
    let is_off_clock = execution.txn.clock().shard().is_some_and(|shard| shard != ShardId::HOME);
    let plan = match &plan.with_given_clock {
        Some(Ok(plan)) if is_off_clock => plan,
        Some(Err(refusal)) if is_off_clock && !execution.txn.clock().move_to(ShardId::HOME) => {
            return Err(refusal.clone());
        }
        _ => plan,
    };
    let mut load = Load::new(plan, execution.txn);
    if let Some(response) = unless_gone(client, load.start()).await? {
        send_copy_in_response(plan, &response, client.out());
        if let Err(error) = load.run(client).await {
            return Err(unless_gone(client, load.sinks.abandon(load.txn, error).map(Ok)).await?);
        }
    }
    if let Placement::Everywhere(copies) = &plan.placement {
        unless_gone(client, compare_copies(copies, load.txn)).await?;
    }
    load.count().map(|count| format!("COPY {count}"))
}

/// Sends the client the shards' `CopyInResponse`, without the columns that the router fills in.
fn send_copy_in_response(plan: &CopyIn, response: &[u8], out: &mut BytesMut) {
    let Some(&[format, high, low]) = response.get(HEADER_BYTES..).and_then(<[u8]>::first_chunk) else { return };
    let columns = u16::from_be_bytes([high, low]).saturating_sub(plan.fill.names.len() as u16);
    put_frame(out, b'G', |out| {
        out.put_u8(format);
        out.put_u16(columns);
        (0..columns).for_each(|_| out.put_u16(format.into()));
    });
}

impl<'p, 't> Load<'p, 't> {
    fn new(plan: &'p CopyIn, txn: &'t mut Transaction) -> Self {
        let options = &plan.options;
        let end_marker =
            if txn.settings().server_version() >= Some(18) { EndMarker::Since18 } else { EndMarker::Before18 };
        let columns = plan.types.len() - plan.fill.names.len();
        let has_header = options.header || options.format == Format::Binary;
        Self {
            sinks: Sinks::new(plan, plan.shards(&txn.topology().map)),
            splitter: Splitter::new(options, columns, end_marker, txn.database().server().max_message_bytes),
            row_router: RowRouter::new(plan, txn),
            in_batches: plan.fill.is_volatile || foreign_encoding(plan).is_some(),
            prefix: Vec::new(),
            header: if has_header { Header::Expected } else { Header::None },
            data: BytesMut::new(),
            rows: Vec::new(),
            row_bytes: 0,
            plan,
            txn,
        }
    }

    async fn start(&mut self) -> Result<Option<Bytes>> {
        let (plan, txn) = (self.plan, &mut *self.txn);
        if !plan.fill.names.is_empty() {
            txn.join(&ShardSet::one(ShardId::HOME), Access::Write).await?;
        }
        txn.join(&self.sinks.shards, Access::Write).await?;
        for shard in self.sinks.shards.iter() {
            txn.participant(shard)?.expect(&plan.effects);
            if let Placement::Everywhere(copies) = &plan.placement {
                txn.query(shard, &copies.lock, &[]).await?;
            }
        }
        if !plan.fill.names.is_empty() && !plan.fill.is_volatile {
            self.prefix = lookup::prefixes(plan, txn, 1).await?.concat();
        }
        self.sinks.open(txn).await
    }

    async fn run(&mut self, client: &mut dyn CopyStream) -> Result<()> {
        loop {
            let input = self.receive(client).await?;
            let scanned = self.scan(input)?;
            if scanned == InputState::Done && input == InputState::Open {
                self.send(client).await?;
                // Postgres ignores what follows the end marker, but waits for it.
                while self.receive(client).await? == InputState::Open {
                    self.data.clear();
                }
            } else if scanned == InputState::Done
                || !self.in_batches
                || self.row_bytes >= BATCH_BYTES
                || self.rows.len() >= BATCH_ROWS
            {
                self.send(client).await?;
            }
            if scanned == InputState::Done {
                return unless_gone(client, self.sinks.close(self.txn)).await;
            }
        }
    }

    /// Reads more of the client's data, or fails if a shard first rejects earlier rows.
    async fn receive(&mut self, client: &mut dyn CopyStream) -> Result<InputState> {
        self.pass_notices(client);
        client.flush().await?;
        let cancel = self.txn.cancel_handle().clone();
        let mut frame = tokio::select! {
            biased;
            error = self.sinks.rejection(self.txn) => return Err(error),
            reason = cancel.cancelled() => return Err(reason),
            frame = client.frame() => frame?,
        };
        let enough = self.data.len() + CHUNK_BYTES;
        loop {
            let body = frame.get(HEADER_BYTES..).unwrap_or_default();
            match frame.first().copied().unwrap_or_default() {
                b'd' => self.data.extend_from_slice(body),
                b'c' => return Ok(InputState::Done),
                b'H' | b'S' => {}
                b'f' => {
                    let reason = String::from_utf8_lossy(Reader(body).cstr()?).into_owned();
                    return Err(
                        self.stop(Error::new(sqlstate::QUERY_CANCELED, format!("COPY from stdin failed: {reason}")))
                    );
                }
                tag => {
                    return Err(self
                        .stop(Error::protocol(format!("unexpected message type 0x{tag:02X} during COPY from stdin"))));
                }
            }
            match (self.data.len() < enough).then(|| client.frame().now_or_never()).flatten() {
                Some(next) => frame = next?,
                None => return Ok(InputState::Open),
            }
        }
    }

    fn stop(&self, cause: Error) -> Error {
        match self.plan.placement {
            Placement::Home => cause,
            _ => self.sinks.at_line(cause, self.splitter.line() + 1),
        }
    }

    /// Finds the complete rows in the data. Returns whether more can follow.
    fn scan(&mut self, input: InputState) -> Result<InputState> {
        if self.plan.is_passed_through() {
            self.sinks.push_raw(&self.data.split());
            return Ok(input);
        }
        loop {
            let unread = self.data.get(self.row_bytes..).unwrap_or_default();
            let (row, is_last) = match self.splitter.next(unread, input == InputState::Done) {
                Ok(NextRow::Row(row)) => (row, false),
                Ok(NextRow::LastRow(row)) => (row, true),
                Ok(NextRow::Incomplete) => return Ok(InputState::Open),
                Ok(NextRow::End) => return Ok(InputState::Done),
                Err(error) => {
                    // An earlier row may be bad too, and Postgres would have stopped there.
                    if !self.in_batches {
                        self.route(&[], &[])?;
                    }
                    return Err(self.sinks.at_line(error, self.splitter.line()));
                }
            };
            if matches!(self.header, Header::Expected) {
                self.header = Header::Read(self.data.split_to(row.length).to_vec(), row, self.splitter.line());
                self.route_header()?;
            } else {
                self.rows.push((row, self.splitter.line()));
                self.row_bytes += row.length;
            }
            if is_last {
                return Ok(InputState::Done);
            }
        }
    }

    async fn send(&mut self, client: &mut dyn CopyStream) -> Result<()> {
        unless_gone(client, async {
            let (prefixes, keys) = self.look_up().await?;
            self.route(&prefixes, &keys)?;
            self.sinks.flush(self.txn).await
        })
        .await
    }

    /// Asks Postgres for each row's filled-in columns, if they differ between rows, and for the UTF-8 form of each key
    /// that is not ASCII.
    async fn look_up(&mut self) -> Result<(Vec<Vec<u8>>, Vec<Vec<u8>>)> {
        let encoding = foreign_encoding(self.plan);
        let lines = lines(&self.data, &self.rows).take_while(|_| encoding.is_some());
        let (foreign, numbers): (Vec<&[u8]>, Vec<u64>) =
            lines.filter_map(|line| Some((self.row_router.foreign_key(&line)?, line.number))).unzip();
        let fills = self.plan.fill.is_volatile && !self.rows.is_empty();
        if !fills && foreign.is_empty() {
            return Ok(Default::default());
        }
        self.sinks.close(self.txn).await?;
        let prefixes = if fills { lookup::prefixes(self.plan, self.txn, self.rows.len()).await? } else { Vec::new() };
        let mut keys = Vec::new();
        if let Some(encoding) = encoding.filter(|_| !foreign.is_empty()) {
            let converted = lookup::convert(encoding, &foreign, self.txn, &mut keys).await;
            converted.map_err(|error| self.sinks.at_line(error, numbers.get(keys.len()).copied().unwrap_or(0)))?;
        }
        self.sinks.open(self.txn).await?;
        self.route_header()?;
        Ok((prefixes, keys))
    }

    fn route_header(&mut self) -> Result<()> {
        let Header::Read(bytes, row, number) = &self.header else { return Ok(()) };
        self.row_router.route_header(CopyLine { bytes, row: *row, number: *number }, &mut self.sinks)
    }

    fn route(&mut self, prefixes: &[Vec<u8>], converted: &[Vec<u8>]) -> Result<()> {
        let (mut prefixes, mut keys) = (prefixes.iter(), converted.iter());
        for line in lines(&self.data, &self.rows) {
            let is_foreign = !converted.is_empty() && self.row_router.foreign_key(&line).is_some();
            let key = is_foreign.then(|| keys.next()).flatten().map(Vec::as_slice);
            if let Err(refusal) =
                self.row_router.route(line, prefixes.next().unwrap_or(&self.prefix), key, &mut self.sinks)
            {
                return Err(self.sinks.at_line(refusal, line.number));
            }
        }
        self.data.advance(std::mem::take(&mut self.row_bytes));
        self.rows.clear();
        Ok(())
    }

    fn pass_notices(&mut self, client: &mut dyn CopyStream) {
        let is_repeated = matches!(self.plan.placement, Placement::Everywhere(_));
        for participant in self.txn.participants_mut() {
            let notices = participant.take_notices();
            if !is_repeated || participant.shard() == ShardId::HOME {
                notices.iter().for_each(|notice| client.out().put_slice(notice));
            }
        }
    }

    fn count(&self) -> Result<u64> {
        let (fewest, most) = (self.sinks.counts().min().unwrap_or(0), self.sinks.counts().max().unwrap_or(0));
        match self.plan.placement {
            Placement::Everywhere(_) if fewest == most => Ok(most),
            Placement::Everywhere(_) => {
                let message =
                    format!("the copies of reference table \"{}\" took different numbers of rows", self.plan.table);
                Err(Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, message))
            }
            Placement::Home | Placement::ByKey(_) => Ok(self.sinks.counts().sum()),
        }
    }
}

/// The encoding of the data, if that can change the bytes of a key.
fn foreign_encoding(plan: &CopyIn) -> Option<&str> {
    let has_text_key = matches!(&plan.placement, Placement::ByKey(key) if key.column.key_type == KeyType::Text);
    plan.options.encoding.as_deref().filter(|_| has_text_key && plan.options.format != Format::Binary)
}

fn lines<'d>(mut data: &'d [u8], rows: &'d [(RowBounds, u64)]) -> impl Iterator<Item = CopyLine<'d>> {
    rows.iter().map_while(move |&(row, number)| Some(CopyLine { bytes: data.split_off(..row.length)?, row, number }))
}
