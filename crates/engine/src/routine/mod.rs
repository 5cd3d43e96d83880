//! Steps through functions, procedures and `DO` blocks that need more than one shard.
//!
//! Control flow runs here. Postgres evaluates every expression, and each SQL statement goes to the [`Host`], which runs
//! it as it runs a client's. Values are kept as the text that Postgres prints for them.

mod binding;
mod bound_sql;
mod cache;
mod convert;
mod definition;
mod host;
mod invoke;
mod machine;
mod plpgsql;
mod sql_function;
mod statement;
mod substitute;
mod trigger;
mod value;
mod variables;

pub use self::bound_sql::{Arguments, BoundSql};
pub use self::host::{Batch, Host, Reading, Routing};
use self::machine::Machine;
pub use self::machine::RoutineState;
pub use self::sql_function::changes_rows;
pub use self::trigger::TriggerCall;
pub use self::value::{DataType, Field, Table, record_fields, record_literal};
use crate::row_store::RowStore;
pub use crate::shard_rows::ShardRows;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, backend};
use shardwire_txn::block::BlockState;

/// Runs a client's statement that calls routines. Returns its rows in these formats, and its command tag.
/// `is_alone` says that it is the only statement of its transaction.
pub async fn run_client_statement(
    host: &mut dyn Host,
    query: &BoundSql,
    formats: &[Format],
    is_alone: bool,
) -> Result<(RowStore, String)> {
    let may_commit = host.txn().block() == BlockState::None;
    let mut machine = Machine::new(host, may_commit);
    let run = async {
        if is_alone {
            machine.fix_snapshot(query).await?;
        }
        machine.txn().begin_implicit();
        let table = machine.step(query, 0).await?;
        machine.in_formats(table, formats).await
    };
    // A position would refer to SQL that the router wrote.
    machine::measuring_stack(run).await.map_err(|error| error.without_field(b'P'))
}

/// Runs a statement of the router's own as if the client had sent it, and returns its rows.
pub async fn run_nested(host: &mut dyn Host, query: &BoundSql) -> Result<Table> {
    host.txn().begin_implicit();
    let table = machine::measuring_stack(Machine::new(host, false).run(query, 0)).await?;
    // Unlike the rows of a client's query, these are read again.
    let types: Vec<_> = table.columns.iter().map(|column| column.data_type.oid).collect();
    machine::check_text_is_exact(&types, host.txn()).map(|()| table)
}

/// Whether the query of a cursor must wait for the first `FETCH`, as its volatile calls would in Postgres.
pub async fn waits_for_fetch(host: &mut dyn Host, query: &BoundSql, is_held: bool) -> Result<bool> {
    match Machine::new(host, false).volatile_calls(query).await? {
        None => Ok(false),
        Some(calls) if calls.are_for_first_row && !calls.reads_tables && !is_held => Ok(true),
        Some(calls) => Err(calls.refusal("a cursor")),
    }
}

/// Runs a trigger's function, and returns the row that it returns.
pub async fn run_trigger(host: &mut dyn Host, call: &TriggerCall) -> Result<Option<String>> {
    host.txn().begin_implicit();
    machine::measuring_stack(Machine::new(host, false).fire(call)).await
}

impl Machine<'_> {
    /// Only Postgres can write the binary formats, so for those the rows pass through a shard once more.
    async fn in_formats(&mut self, mut table: Table, formats: &[Format]) -> Result<(RowStore, String)> {
        let mut store = RowStore::new(self.txn());
        if formats.contains(&Format::Binary) && !table.rows.is_empty() {
            for (at, column) in table.columns.iter_mut().enumerate() {
                if Format::at(formats, at) == Format::Text {
                    column.data_type = DataType::TEXT;
                }
            }
            let mut arguments = Arguments::default();
            let sql = arguments.table(&table, &self.catalog())?;
            let (query, reading) = (BoundSql { sql, arguments }, Reading { formats, ..Reading::default() });
            for row in self.open(&query, reading).await?.rows {
                store.push(&row).await?;
            }
        } else {
            for row in &table.rows {
                let mut frame = bytes::BytesMut::new();
                backend::data_row(&mut frame, row.iter().map(|value| value.as_deref().map(str::as_bytes)));
                store.push(&frame).await?;
            }
        }
        store.seal().await.map(|()| (store, table.tag))
    }
}

/// An error that Postgres would raise here, and that a handler may therefore catch.
fn postgres_error(code: &str, message: impl Into<String>) -> Error {
    Error::new(code, message).with_field(b'R', "exec_stmt").on_behalf_of_postgres()
}

/// Whether the error is one that the code would also meet on one Postgres. A handler that caught one of the router's
/// own, such as a refusal or a lost shard, would carry on as if the statement had been wrong.
fn may_be_caught(error: &Error) -> bool {
    let is_routers_own =
        ["0A", "08", "40001", "53", "54", "57P", "58", "XX"].iter().any(|it| error.code().starts_with(it));
    // A cancel that was meant for an earlier statement may have ended the portal that lends a snapshot.
    let lost_portal =
        error.code() == sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE && error.message().contains("\"shardwire.");
    !error.is_fatal() && !lost_portal && (error.is_from_postgres() || !is_routers_own)
}
