//! The state of the routines that one statement runs, and their ways to reach Postgres.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use futures_util::future::BoxFuture;

use super::cache::Cache;
use super::plpgsql::OpenRows;
use super::value::{Field, Table};
use super::{Batch, BoundSql, Host, Reading, may_be_caught};
use crate::copy::unless_gone;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::{Description, backend};
use shardwire_base::{sqlstate, type_oid};
use shardwire_catalog::{Catalog, Oid};
use shardwire_cluster::connection::{Connection, Reply, Request};
use shardwire_sql::STACK_BYTES;
use shardwire_txn::transaction::Transaction;

/// Leaves the rest of the stack to the parser and the planner.
const MOST_STACK_BYTES: usize = STACK_BYTES * 3 / 8;

thread_local! {
    /// The highest address on this thread's stack at which a routine has been polled.
    static STACK_TOP: Cell<usize> = const { Cell::new(0) };
}

/// What a session keeps for its routines. A trigger or a cursor may start one in the middle of another.
#[derive(Default)]
pub struct RoutineState {
    cache: Cache,
    /// The lines of an error's context, outermost first.
    pub(super) context: Vec<String>,
    /// Set while a routine runs as another role than the client's, to the client's own setting `role`.
    pub(super) outer_role: Option<String>,
    /// How many statements have run that may have written rows.
    pub(super) writes: u64,
    pub(super) unnamed_cursors: u64,
}

pub struct Machine<'h> {
    pub host: &'h mut dyn Host,
    /// Only procedures and `DO` blocks, called outside a transaction block, lie between the client and the present step.
    pub may_commit: bool,
    /// How many blocks with exception handlers are open.
    pub subtransactions: usize,
    /// The rows of the `FOR` loops that are running.
    pub loops: Vec<OpenRows>,
    /// For each cursor that a routine has declared, the role that it had then.
    pub cursor_roles: HashMap<String, Option<String>>,
    /// No other machine is running for the client.
    is_outermost: bool,
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        if self.is_outermost {
            self.txn().clock().statement.nested_since = None;
        }
    }
}

impl RoutineState {
    pub fn is_running(&self) -> bool {
        !self.context.is_empty()
    }

    /// Rights may have changed since the client's last statement.
    pub fn start_statement(&mut self) {
        if !self.is_running() {
            self.cache.definitions = Default::default();
        }
    }
}

fn stack_address() -> usize {
    let marker = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&marker)).addr()
}

/// Runs the outermost future of a routine, from which [`Machine::check_depth`] measures.
pub async fn measuring_stack<T>(work: impl Future<Output = T>) -> T {
    let mut work = Box::pin(work);
    poll_fn(|cx| {
        STACK_TOP.set(STACK_TOP.get().max(stack_address()));
        work.as_mut().poll(cx)
    })
    .await
}

impl<'h> Machine<'h> {
    pub fn new(host: &'h mut dyn Host, may_commit: bool) -> Self {
        let since = &mut host.txn().clock().statement.nested_since;
        let is_outermost = since.is_none();
        since.get_or_insert_with(Instant::now);
        Self { host, may_commit, subtransactions: 0, loops: Vec::new(), cursor_roles: HashMap::default(), is_outermost }
    }

    pub fn txn(&mut self) -> &mut Transaction {
        self.host.txn()
    }

    pub fn catalog(&mut self) -> Arc<Catalog> {
        Arc::clone(self.txn().catalog())
    }

    pub fn cache(&mut self) -> &mut Cache {
        let generation = self.txn().catalog().generation;
        self.host.state().cache.for_generation(generation)
    }

    pub fn check_depth(&self) -> Result<()> {
        if STACK_TOP.get().saturating_sub(stack_address()) <= MOST_STACK_BYTES {
            return Ok(());
        }
        let error = Error::new(sqlstate::STATEMENT_TOO_COMPLEX, "stack depth limit exceeded");
        Err(error
            .with_hint("The router steps through routines that need several shards. Nest their calls less deeply."))
    }

    /// Lets other clients run, and fails after a cancel or a timeout. A loop may never wait for a shard otherwise.
    pub async fn check_interrupts(&mut self) -> Result<()> {
        let (txn, client) = self.host.parts();
        let pause = async {
            tokio::task::yield_now().await;
            Ok(())
        };
        unless_gone(client, pause).await?;
        if client.is_full() {
            poll_fn(|cx| client.poll_flush(cx)).await?;
        }
        txn.cancel_handle().check()
    }

    /// Runs any statement. `max_rows` says that no more rows are needed, and 0 is all.
    pub fn run<'a>(&'a mut self, query: &'a BoundSql, max_rows: u32) -> BoxFuture<'a, Result<Table>> {
        Box::pin(async move {
            match self.needs_steps(query).await? {
                true => self.step(query, max_rows).await,
                false => self.run_as_it_is(query, max_rows).await,
            }
        })
    }

    pub async fn needs_steps(&mut self, query: &BoundSql) -> Result<bool> {
        let routing = self.host.routing(&query.trimmed()?).await?;
        self.host.state().writes += u64::from(routing.may_write && !routing.needs_steps);
        Ok(routing.needs_steps)
    }

    pub async fn run_as_it_is(&mut self, query: &BoundSql, max_rows: u32) -> Result<Table> {
        let batch = self.open(query, Reading { max_rows, ..Reading::default() }).await?;
        if let Some(portal) = &batch.portal {
            self.host.close(portal).await?;
        }
        self.table_of(&batch)
    }

    pub async fn open(&mut self, query: &BoundSql, reading: Reading<'_>) -> Result<Batch> {
        let query = query.trimmed()?;
        check_text_is_exact(&query.arguments.types, self.txn())?;
        let query = Box::pin(self.for_present_role(query)).await?;
        let roles = self.txn().roles();
        let batch = self.host.open(&query, reading).await?;
        self.txn().check_caller_snapshot()?;
        if self.host.state().outer_role.is_some() && self.txn().roles() != roles {
            let message = "cannot set parameter \"role\" within security-definer function";
            return Err(super::postgres_error(sqlstate::INSUFFICIENT_PRIVILEGE, message));
        }
        Ok(batch)
    }

    pub fn table_of(&mut self, batch: &Batch) -> Result<Table> {
        let mut table = Table::new(Field::all_of(batch.columns.as_deref(), &self.catalog()), self.txn());
        (table.tag, table.returns_rows) = (batch.tag.clone(), batch.columns.is_some());
        batch.rows.iter().try_for_each(|row| table.push(backend::row_text(row)?)).map(|()| table)
    }

    pub async fn describe(&mut self, sql: &str, types: &[Oid]) -> Result<Arc<Description>> {
        let key = Cache::key((sql, types), self.txn());
        if let Some(Some(known)) = self.cache().descriptions.get(key) {
            return Ok(known);
        }
        let (txn, client) = self.host.parts();
        let description = Arc::new(unless_gone(client, Box::pin(txn.describe(sql, types))).await?);
        self.cache().descriptions.keep(key, Some(Arc::clone(&description)));
        Ok(description)
    }

    pub async fn columns_of(&mut self, sql: &str, types: &[Oid]) -> Result<Vec<Field>> {
        let description = self.describe(sql, types).await?;
        Ok(Field::all_of(description.columns.as_deref(), &self.catalog()))
    }

    /// Like [`Self::columns_of`], but a statement that Postgres rejects gives `None` and does not fail the transaction.
    pub async fn try_columns_of(&mut self, sql: &str, types: &[Oid]) -> Result<Option<Vec<Field>>> {
        let key = Cache::key((sql, types), self.txn());
        let description = match self.cache().descriptions.get(key) {
            Some(known) => known,
            None => {
                let (txn, client) = self.host.parts();
                let found = unless_gone(client, Box::pin(txn.try_describe(sql, types))).await?;
                self.cache().descriptions.keep(key, found.map(Arc::new))
            }
        };
        Ok(description.map(|it| Field::all_of(it.columns.as_deref(), &self.catalog())))
    }

    /// The rows of requests that use no table, from any shard.
    pub async fn ask(&mut self, queue: impl Fn(&mut Connection) + Send + Sync) -> Result<Vec<super::value::Row>> {
        let (txn, client) = self.host.parts();
        Reply::text_rows(&unless_gone(client, Box::pin(txn.ask(queue))).await?.1)
    }

    /// The one value of a query that uses no table, and whose answer only a schema change can alter.
    pub async fn ask_once(&mut self, first: Option<&str>, sql: &str) -> Result<String> {
        let key = Cache::key((first, sql), self.txn());
        if let Some(known) = self.cache().texts.get(key) {
            return Ok(known);
        }
        let text = self.ask_value(first, sql).await?;
        Ok(self.cache().texts.keep(key, text))
    }

    pub async fn ask_value(&mut self, first: Option<&str>, sql: &str) -> Result<String> {
        let queue = |connection: &mut Connection| {
            first.into_iter().for_each(|first| connection.run(first));
            connection.send(&Request::new(sql));
        };
        Ok(self.ask(queue).await?.into_iter().flatten().flatten().next().unwrap_or_default())
    }

    /// Ends the subtransaction that was begun last, as `outcome` calls for. The inner error is one after which the
    /// transaction can go on.
    pub async fn end_subtransaction<T>(&mut self, outcome: Result<T>) -> Result<Result<T>> {
        match outcome.map_err(|error| self.txn().explain(error)) {
            Ok(value) => self.txn().commit_subtransaction().map(|()| Ok(value)),
            Err(error) if may_be_caught(&error) && self.roll_back_subtransaction().await.is_ok() => Ok(Err(error)),
            Err(error) => {
                if !may_be_caught(&error) {
                    self.txn().forget_subtransaction();
                }
                Err(error)
            }
        }
    }

    pub async fn roll_back_subtransaction(&mut self) -> Result<()> {
        let serial = Box::pin(self.txn().roll_back_subtransaction()).await?;
        self.host.forget_portals_since(serial);
        Ok(())
    }

    /// Adds the routines that are running to an error's context, unless an inner step has done so.
    pub fn with_context(&mut self, error: Error) -> Error {
        let (own, context) = (error.field(b'W').unwrap_or_default().into_owned(), self.context());
        if own.ends_with(&context) {
            return error;
        }
        error.without_field(b'P').with_field(b'W', if own.is_empty() { context } else { format!("{own}\n{context}") })
    }

    pub fn context(&mut self) -> String {
        self.host.state().context.iter().rev().map(String::as_str).collect::<Vec<_>>().join("\n")
    }

    /// Removes the innermost line of the context, after an error has been given it.
    pub fn leave_context<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let outcome = outcome.map_err(|error| self.with_context(error));
        self.host.state().context.pop();
        outcome
    }
}

/// Refuses the settings under which a value that Postgres has printed would read back as another.
pub fn check_text_is_exact(types: &[Oid], txn: &Transaction) -> Result<()> {
    let has_any = |oids: &[Oid]| types.iter().any(|oid| oids.contains(oid));
    let setting = |name| txn.settings().given_or_reported(name).map(str::to_ascii_lowercase);
    let floats = [type_oid::FLOAT4, type_oid::FLOAT8, type_oid::FLOAT4_ARRAY, type_oid::FLOAT8_ARRAY];
    let hint = if has_any(&floats)
        && setting("extra_float_digits").is_some_and(|it| it.parse().is_ok_and(|n: i8| n < 1))
    {
        "SET extra_float_digits = 1."
    } else if has_any(&[type_oid::TIMESTAMPTZ]) && setting("DateStyle").is_some_and(|style| !style.contains("iso")) {
        "SET DateStyle = ISO."
    } else {
        return Ok(());
    };
    Err(Error::refused("under these settings, the values of a routine that needs several shards would change", hint))
}
