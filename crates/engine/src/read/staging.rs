//! Where an exchange's rows wait for the fragments that read them.
//!
//! A few rows stay in the router, and go with each statement as array parameters. More are *spooled* on the shards, in
//! batches. Each batch is the one row of a cursor on the client's own connection, which Postgres keeps in a temporary
//! file. Unlike a table, a cursor needs no privilege and no write, does not keep a transaction from being prepared,
//! cannot be seen by another session, and ends with the transaction however that ends.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::arrays::Arrays;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Parameter;
use shardwire_base::wire::backend::Status;
use shardwire_base::wire::frontend::Subject;
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_planner::Transport;
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// How much a statement keeps of all its exchanges together, rather than spool them.
pub const KEPT_BYTES: usize = 16 << 20;
/// The portal that holds a batch in memory while it is copied to its cursor.
const ARRIVING: &str = "shardwire.batch";
/// How many elements Postgres takes an array to have if it cannot see it.
const ASSUMED_ELEMENTS: u64 = 10;

/// All that an exchange delivered.
#[derive(Default)]
pub struct Input {
    /// By the shard that they are for. `None` stands for all.
    pub parts: BTreeMap<Option<ShardId>, Stored>,
    /// For each of the exchange's keys, the shards that own its values.
    pub owners: Vec<ShardSet>,
    pub first_row: Option<Bytes>,
    pub rows: u64,
    pub bytes: u64,
    /// Takes the place of the rows, and is raised if they are read.
    pub failure: Option<Error>,
}

pub enum Stored {
    Arrays(Vec<Parameter>),
    Spooled(Spool),
}

/// The cursors `NAME.1` to `NAME.batches`.
#[derive(Clone)]
pub struct Spool {
    name: String,
    batches: u64,
    rows: u64,
}

/// The cursors that a statement has opened.
#[derive(Default)]
pub struct Spools(Vec<(ShardId, String)>);

impl Input {
    /// A query for a shard's rows. The parameters that it takes are added to the statement's.
    pub fn read(
        &self,
        transport: &Transport,
        shard: ShardId,
        parameters: &mut Vec<Parameter>,
        types: &mut Vec<u32>,
    ) -> String {
        if let Some(error) = &self.failure {
            return failing(error, transport);
        }
        match self.parts.get(&None).or_else(|| self.parts.get(&Some(shard))) {
            None => format!("(SELECT {})", unnested(transport, |_, element| format!("NULL::{element}[]"))),
            Some(Stored::Arrays(arrays)) => {
                let first = parameters.len();
                parameters.extend(arrays.iter().cloned());
                types.extend(transport.array_types());
                format!(
                    "(SELECT {})",
                    unnested(transport, |number, element| format!("${}::{element}[]", first + number))
                )
            }
            Some(Stored::Spooled(spool)) => spool.query(transport),
        }
    }
}

/// An item of `FROM` with the one row of the cursor whose name this expression gives.
fn batch(cursor: &str, transport: &Transport) -> String {
    let columns = each_column(transport, |number, element| format!("c{number} {element}[]"));
    format!("shardwire.batch({cursor}) AS batch({columns})")
}

/// A query that raises the error.
fn failing(error: &Error, transport: &Transport) -> String {
    let fields =
        [b'C', b'M', b'D', b'H'].map(|tag| error.field(tag).map_or("NULL".into(), |text| quote::literal(&text)));
    let columns = each_column(transport, |number, element| format!("c{number} {element}"));
    format!("(SELECT * FROM shardwire.fail({}) AS failed({columns}))", fields.join(", "))
}

/// A list with an item for the number and the element type of each column.
pub fn each_column(transport: &Transport, item: impl Fn(usize, &str) -> String) -> String {
    transport.element_names().zip(1..).map(|(element, number)| item(number, element)).collect::<Vec<_>>().join(", ")
}

/// The select list that turns an array for each column into rows.
fn unnested(transport: &Transport, array: impl Fn(usize, &str) -> String) -> String {
    each_column(transport, |number, element| format!("pg_catalog.unnest({}) AS c{number}", array(number, element)))
}

/// How much of an exchange the router holds before it spools.
pub fn batch_bytes(txn: &Transaction) -> usize {
    const BATCH_BYTES: usize = 4 << 20;
    BATCH_BYTES.min(txn.database().server().gather_bytes_per_statement / 2)
}

impl Spool {
    pub fn new(txn: &mut Transaction) -> Self {
        Self { name: txn.new_portal_name(), batches: 0, rows: 0 }
    }

    /// A parenthesized query for its rows.
    pub fn query(&self, transport: &Transport) -> String {
        let Self { name, batches, rows } = self;
        // The series is longer than it need be, so that Postgres expects as many rows as there are.
        let length = (rows / ASSUMED_ELEMENTS).clamp(*batches, i32::MAX as u64);
        format!(
            "(SELECT {} FROM pg_catalog.generate_series(1, {length}) AS n, {})",
            unnested(transport, |number, _| format!("c{number}")),
            batch(&format!("CASE WHEN n <= {batches} THEN '{name}.' || n END"), transport),
        )
    }

    /// Empties the arrays into one more batch on each of these shards, whose connections must have no rows in flight.
    pub async fn add(
        &mut self,
        arrays: &mut Arrays,
        transport: &Transport,
        shards: &ShardSet,
        opened: &mut Spools,
        txn: &mut Transaction,
    ) -> Result<()> {
        (self.batches, self.rows) = (self.batches + 1, self.rows + arrays.rows());
        let (cursor, parameters, types) =
            (format!("{}.{}", self.name, self.batches), arrays.take(), transport.array_types());
        let arriving =
            format!("SELECT {}", (1..=types.len()).map(|number| format!("${number}")).collect::<Vec<_>>().join(", "));
        let declare = format!(
            "DECLARE \"{cursor}\" SCROLL CURSOR FOR SELECT * FROM {}",
            batch(&format!("'{ARRIVING}'"), transport)
        );
        for shard in shards.iter() {
            let participant = txn.participant(shard)?;
            // Waiting for the last batch keeps the router from running ahead of a slow shard.
            participant.settle().await?;
            if participant.status() == Status::Idle {
                participant.begin("BEGIN");
            }
            participant.open_portal(
                ARRIVING.as_bytes(),
                &Request { sql: &arriving, types: &types, parameters: &parameters, result_formats: &[] },
            );
            participant.run(&declare);
            participant.run(&format!("MOVE ALL IN \"{cursor}\""));
            participant.close(Subject::Portal, ARRIVING.as_bytes(), ReplyAction::Swallow);
            participant.flush().await?;
            opened.0.push((shard, cursor.clone()));
        }
        Ok(())
    }
}

impl Spools {
    /// Frees the shards' files before the transaction ends.
    pub fn close(self, txn: &mut Transaction) -> Result<()> {
        for (shard, cursor) in self.0 {
            txn.connection(shard)?.close(Subject::Portal, cursor.as_bytes(), ReplyAction::Swallow);
        }
        Ok(())
    }
}
