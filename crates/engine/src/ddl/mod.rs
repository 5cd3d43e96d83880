//! Runs schema changes and other utility statements.

mod adapt;
mod change;
mod concurrent;
mod copies;
mod foreign_keys;
mod materialized;
mod missing_keys;
mod nested;
mod observe;
mod review;
mod sequences;
mod table_locks;

use bytes::Bytes;

use super::Execution;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_catalog::{Effects, RelationKind, TEMPORARY_SCHEMA};
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::ddl::{Action, Ddl, Fill, Scope, Text};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// What the client is sent.
#[derive(Default)]
pub struct DdlOutcome {
    /// Whole `DataRow` frames.
    pub rows: Vec<Bytes>,
    pub tag: String,
}

pub async fn run(ddl: &Ddl, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    let (home, all) = (ShardSet::one(ShardId::HOME), all_shards(execution.txn));
    let text = Text::Same(execution.statement.sql().into());
    match &ddl.action {
        Action::AtHome(access) => lock_and_run(execution, &text, &home, *access, &ddl.effects).await,
        Action::Lock => lock_and_run(execution, &text, &all, Access::Read, &ddl.effects).await,
        Action::Truncate { text, restarted } => {
            let outcome = lock_and_run(execution, text, &all, Access::Write, &ddl.effects).await?;
            sequences::park(execution.txn, restarted).await.map(|()| outcome)
        }
        Action::Change(change) => change::apply(change, &ddl.effects, execution).await,
        Action::Fill(fill) => create_and_fill(fill, &ddl.effects, execution).await,
        Action::Refresh { view, is_concurrent } => {
            materialized::refresh(*view, *is_concurrent, execution).await?;
            Ok(DdlOutcome { rows: Vec::new(), tag: "REFRESH MATERIALIZED VIEW".into() })
        }
        Action::Concurrent(change) => concurrent::apply(change, execution).await,
        Action::Maintain { text, in_transaction } => {
            concurrent::maintain(text, in_transaction.as_ref(), execution).await
        }
        Action::SetSequence(set) => sequences::set(set, execution).await,
        Action::Dump(query) => sequences::dump(query, execution).await,
    }
}

async fn lock_and_run(
    execution: &mut Execution<'_>,
    text: &Text,
    shards: &ShardSet,
    access: Access,
    effects: &Effects,
) -> Result<DdlOutcome> {
    join(execution.txn, shards, access, effects).await?;
    let statement = execution.statement;
    let may_wait = !(0..statement.tokens.len()).any(|at| statement.is_word(at, "nowait"));
    // Outside a block, `LOCK` has its own error to give.
    if shards.len() > 1 && may_wait && (access == Access::Write || execution.txn.in_block()) {
        return table_locks::on_all(execution, text).await;
    }
    on_each(execution, shards, text).await
}

async fn create_and_fill(fill: &Fill, effects: &Effects, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    // The new table is found by comparing catalogs, so one that another router just made must already be in `before`.
    execution.txn.refresh_catalog(std::slice::from_ref(&fill.table.name)).await?;
    let before = execution.txn.catalog().clone();
    let outcome = change::apply(&fill.create, effects, execution).await?;
    let after = execution.txn.catalog().clone();
    let is_temporary = fill.create.scope == Scope::Temporary;
    let mut created = after
        .relations_beyond(&before)
        .filter(|table| table.name == fill.table.name && before.relation_by_oid(table.oid).is_none());
    // If there is no new table, IF NOT EXISTS skipped the statement.
    let Some(table) = created.find(|table| is_temporary == (table.schema == TEMPORARY_SCHEMA)) else {
        return Ok(outcome);
    };
    if table.kind == RelationKind::MaterializedView {
        let count = materialized::refresh(table.oid, false, execution).await?;
        return Ok(DdlOutcome { rows: Vec::new(), tag: format!("SELECT {count}") });
    }
    // Default privileges may deny the owner INSERT, which Postgres does not ask for here.
    let may_insert = "SELECT pg_catalog.has_table_privilege($1::pg_catalog.oid, 'INSERT')";
    let is_denied = value(execution.txn, ShardId::HOME, may_insert, &[&table.oid.to_string()]).await? != "t";
    let shards = if is_temporary { ShardSet::one(ShardId::HOME) } else { all_shards(execution.txn) };
    for shard in shards.iter().filter(|_| is_denied) {
        execution.txn.query(shard, &format!("GRANT INSERT ON {} TO CURRENT_USER", table.sql()), &[]).await?;
    }
    let inserted = nested::run(&format!("INSERT INTO {} {}", table.sql(), fill.query), execution).await?;
    for shard in shards.iter().filter(|_| is_denied) {
        execution.txn.query(shard, &format!("REVOKE INSERT ON {} FROM CURRENT_USER", table.sql()), &[]).await?;
    }
    Ok(DdlOutcome { rows: Vec::new(), tag: format!("SELECT {}", inserted.tag.rsplit(' ').next().unwrap_or_default()) })
}

fn all_shards(txn: &Transaction) -> ShardSet {
    txn.topology().map.all_shards().clone()
}

fn other_shards(txn: &Transaction) -> ShardSet {
    all_shards(txn).iter().filter(|&shard| shard != ShardId::HOME).collect()
}

async fn join(txn: &mut Transaction, shards: &ShardSet, access: Access, effects: &Effects) -> Result<()> {
    txn.join(shards, access).await?;
    shards.iter().try_for_each(|shard| txn.participant(shard).map(|participant| participant.expect(effects)))
}

/// Runs the client's statement on shards that have joined, in order. The client gets the home shard's result and notices.
async fn on_each(execution: &mut Execution<'_>, shards: &ShardSet, text: &Text) -> Result<DdlOutcome> {
    let texts = texts_by_shard(execution.txn, text).await?;
    let mut at_home = DdlOutcome::default();
    for (shard, sql) in all_shards(execution.txn).iter().zip(&texts).filter(|(shard, _)| shards.contains(*shard)) {
        let request = Request {
            sql,
            types: execution.parameter_types,
            parameters: execution.parameters,
            result_formats: execution.result_formats,
        };
        let outcome = send(execution.txn, shard, &request).await;
        if shard == ShardId::HOME {
            at_home = outcome?;
        } else {
            execution.txn.participant(shard)?.take_notices();
            outcome.map_err(|error| explain_difference(error, shard))?;
        }
    }
    Ok(at_home)
}

async fn send(txn: &mut Transaction, shard: ShardId, request: &Request<'_>) -> Result<DdlOutcome> {
    let connection = txn.connection(shard)?;
    connection.send(request);
    Ok(DdlOutcome::of(connection.replies().await?))
}

impl DdlOutcome {
    fn of(replies: Vec<Reply>) -> Self {
        let mut outcome = Self::default();
        for reply in replies {
            match reply {
                Reply::Row(frame) => outcome.rows.push(frame),
                Reply::Complete(tag) => outcome.tag = tag,
                _ => {}
            }
        }
        outcome
    }
}

/// Explains an error that another shard raised after the statement succeeded on the home shard.
fn explain_difference(error: Error, shard: ShardId) -> Error {
    if error.code() == sqlstate::UNDEFINED_TABLE {
        let hint = "Only the home shard has temporary tables: write the columns out. `shardwire verify` shows other differences.";
        return Error::refused(format!("{} on shard {shard}", error.message()), hint);
    }
    if error.code() != sqlstate::UNDEFINED_OBJECT || !error.message().starts_with("role ") {
        return error;
    }
    let hint =
        "If shards share a server, commit CREATE ROLE before using the role. If not, create it through the router.";
    Error::refused(format!("{} on shard {shard}", error.message()), hint)
}

async fn texts_by_shard(txn: &mut Transaction, text: &Text) -> Result<Vec<String>> {
    let shards = all_shards(txn);
    let (before, name, after) = match text {
        Text::Same(sql) => return Ok(vec![sql.clone(); shards.len()]),
        Text::Differs { home, others } => {
            return Ok(shards.iter().map(|shard| if shard == ShardId::HOME { home } else { others }.clone()).collect());
        }
        Text::NamesDatabase { before, name, after } => (before, name, after),
    };
    let mut names = Vec::new();
    for shard in &txn.topology().shards {
        let row = shard.control().await?.query_typed_one("SELECT current_database()::text", &[]).await;
        names.push(row.map_err(|error| shard.tag_error(error))?.try_get::<_, String>(0)?);
    }
    if name != txn.database().name() && names.first() != Some(name) {
        let message = format!("a statement about another database, \"{name}\", is not supported through the router");
        return Err(Error::refused(message, "Connect to that database, or run it on each shard's server directly."));
    }
    Ok(names.iter().map(|own| format!("{before} {} {after}", quote::name(own))).collect())
}

/// The value of a query of the router's own, on a shard that has joined.
async fn value(txn: &mut Transaction, shard: ShardId, sql: &str, values: &[&str]) -> Result<String> {
    Ok(txn.query(shard, sql, values).await?.value().unwrap_or_default().to_owned())
}
