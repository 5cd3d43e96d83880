//! Keeps shards from generating the same sequence values, through every statement that makes, alters or sets one.
//!
//! A sequence is either spread, with different values for each shard, or parked: usable only on the home shard.

use super::{DdlOutcome, all_shards, nested, other_shards, send, value};
use crate::Execution;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::{Parameter, backend};
use shardwire_catalog::phrases::QualifiedName;
use shardwire_catalog::sequences::{Position, PreviousLayout, SequenceLayout};
use shardwire_catalog::{Catalog, Oid, Relation, RelationKind, TableColumn};
use shardwire_cluster::connection::{Request, SequenceOwner};
use shardwire_planner::ddl::{DumpQuery, SetSequence};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// Whether this transaction, or one that began later, changed a sequence.
const IS_RECENT: &str = "SELECT least(pg_catalog.age(c.xmin), pg_catalog.age(s.xmin)) <= 0 \
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_sequence s ON s.seqrelid = c.oid WHERE c.oid = $1";

/// Spreads or parks each sequence that a schema change made or altered, or that is now used by another kind of table,
/// and those in `unparked`.
pub async fn follow(txn: &mut Transaction, before: &Catalog, unparked: &[Oid]) -> Result<()> {
    let after = txn.catalog().clone();
    let mut has_changed = false;
    let is_shared = |sequence: &&Relation| matches!(sequence.kind, RelationKind::Sequence { .. });
    let is_unparked = |sequence: &&Relation| unparked.contains(&sequence.oid);
    let changed = after.relations_beyond(before).filter(|sequence| !is_unparked(sequence));
    let sequences = changed.chain(unparked.iter().filter_map(|&oid| after.relation_by_oid(oid))).filter(is_shared);
    for sequence in sequences.filter(|_| txn.topology().shards.len() > 1).collect::<Vec<_>>() {
        let old = before.relation_by_oid(sequence.oid);
        let is_due = is_unparked(&sequence) || old.is_some_and(|old| old.kind != sequence.kind);
        let differs = old.is_none_or(|old| (old.file, old.sequence) != (sequence.file, sequence.sequence));
        if is_due || differs && value(txn, ShardId::HOME, IS_RECENT, &[&sequence.oid.to_string()]).await? == "t" {
            has_changed |= lay_out(txn, sequence, old, filled_column(sequence, before, &after)).await?;
        }
    }
    if has_changed { txn.schema_changed(None).await } else { Ok(()) }
}

/// The column that a new sequence filled, when it was added to a sharded table that was there already.
fn filled_column<'a>(
    sequence: &Relation,
    before: &Catalog,
    after: &'a Catalog,
) -> Option<(&'a Relation, &'a TableColumn)> {
    let (table, number) = sequence.sequence?.owner.filter(|_| before.relation_by_oid(sequence.oid).is_none())?;
    before.relation_by_oid(table).filter(|old| old.position_of_number(number).is_none())?;
    let table = after.relation_by_oid(table).filter(|table| table.key().is_some())?;
    Some((table, table.columns.get(table.position_of_number(number)?)?))
}

/// Spreads or parks one sequence on all shards. Returns whether anything had to be changed.
async fn lay_out(
    txn: &mut Transaction,
    sequence: &Relation,
    old: Option<&Relation>,
    filled: Option<(&Relation, &TableColumn)>,
) -> Result<bool> {
    let shards = all_shards(txn);
    let mut found = positions(txn, sequence).await?;
    let Some((mut layout, mut past)) = SequenceLayout::found(sequence, &found, shards.len()) else { return Ok(false) };
    if layout.is_settled(past, &found) {
        return Ok(false);
    }
    if let Some(old) = old {
        let is_stepped =
            old.is_spread() && old.sequence.map(|of| of.increment) == sequence.sequence.map(|of| of.increment);
        layout =
            SequenceLayout::new(sequence, if is_stepped { shards.len() } else { 1 }, shards.len()).unwrap_or(layout);
        past = if old.is_spread() { PreviousLayout::Spread } else { PreviousLayout::Parked };
        for (shard, lock) in shards.iter().filter_map(|shard| Some((shard, Position::lock(sequence)?))) {
            txn.query(shard, &lock, &[]).await?;
        }
        found = positions(txn, sequence).await?;
    }
    let mut next = layout.next(past, &found);
    let filled = filled.filter(|_| found.iter().any(|position| position.is_called()));
    if filled.is_some() {
        next = layout.next_after_renumbering(next);
    }
    for shard in shards.iter() {
        // Each shard filled the new column from the sequence's start, so the values collide until they are renumbered.
        let renumber = filled.map(|(table, column)| {
            let name = quote::name(&column.name);
            format!(
                "ALTER TABLE {} ALTER {name} TYPE {} USING {}",
                table.sql(),
                column.type_name,
                layout.renumbered(shard.index(), &name)
            )
        });
        run_all(txn, shard, renumber.into_iter().chain(layout.settle(shard.index(), next))).await?;
    }
    Ok(true)
}

/// Queues statements that move these parked sequences off their limits, so that the limits can be narrowed. [`follow`]
/// parks them again.
pub fn unpark(txn: &mut Transaction, sequences: &[Oid]) -> Result<()> {
    let catalog = txn.catalog().clone();
    for layout in sequences.iter().filter_map(|&oid| SequenceLayout::new(catalog.relation_by_oid(oid)?, 1, 1)) {
        for shard in other_shards(txn).iter() {
            txn.connection(shard)?.run(&layout.unpark());
        }
    }
    Ok(())
}

/// Parks sequences again after they were restarted.
pub async fn park(txn: &mut Transaction, sequences: &[Oid]) -> Result<()> {
    let catalog = txn.catalog().clone();
    for layout in sequences.iter().filter_map(|&oid| SequenceLayout::new(catalog.relation_by_oid(oid)?, 1, 1)) {
        for shard in other_shards(txn).iter() {
            run_all(txn, shard, layout.settle(shard.index(), 0)).await?;
        }
    }
    Ok(())
}

pub async fn set(set: &SetSequence, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    let home = ShardSet::one(ShardId::HOME);
    execution.txn.join(&home, Access::Read).await?;
    let calls = if set.reads_tables {
        nested::run(&set.arguments, execution).await?
    } else {
        let request = Request {
            types: execution.parameter_types,
            parameters: execution.parameters,
            ..Request::new(&set.arguments)
        };
        send(execution.txn, ShardId::HOME, &request).await?
    };
    let mut outcome = DdlOutcome { rows: Vec::new(), tag: format!("SELECT {}", calls.rows.len()) };
    for call in &calls.rows {
        let arguments = backend::row_text(call)?;
        let parameter =
            |text: &Option<String>| Parameter { value: text.clone().map(Into::into), ..Parameter::text("") };
        let parameters: Vec<_> = arguments.iter().map(parameter).collect();
        let sql = "SELECT pg_catalog.setval($1, $2, $3)";
        let request =
            Request { parameters: &parameters, result_formats: execution.result_formats, ..Request::new(sql) };
        outcome.rows.extend(send(execution.txn, ShardId::HOME, &request).await?.rows);
        if let [Some(name), Some(value), Some(_)] = &arguments[..]
            && let (Some(name), Ok(value)) = (QualifiedName::parse(name.as_bytes()), value.parse())
        {
            set_elsewhere(execution.txn, &name, value).await?;
        }
    }
    Ok(outcome)
}

async fn set_elsewhere(txn: &mut Transaction, name: &QualifiedName, value: i64) -> Result<()> {
    let find = |txn: &Transaction| {
        txn.catalog().relation(name.schema.as_deref(), &name.name, &txn.settings().search_path).cloned()
    };
    if find(txn).is_none() {
        txn.refresh_catalog(std::slice::from_ref(&name.name)).await?;
    }
    let Some(sequence) = find(txn).filter(|sequence| sequence.is_spread()) else { return Ok(()) };
    let (others, count) = (other_shards(txn), txn.topology().shards.len());
    txn.join(&others, Access::Read).await?;
    for shard in others.iter() {
        run_all(
            txn,
            shard,
            SequenceLayout::new(&sequence, count, count).map(|layout| layout.follow(shard.index(), value)),
        )
        .await?;
    }
    Ok(())
}

/// Answers a dump's query about sequences from the home shard's catalog, with the furthest position that any shard has
/// reached.
pub async fn dump(query: &DumpQuery, execution: &mut Execution<'_>) -> Result<DdlOutcome> {
    let txn = &mut *execution.txn;
    let shards = if query.positions.is_empty() { ShardSet::one(ShardId::HOME) } else { all_shards(txn) };
    txn.join(&shards, Access::Read).await?;
    let catalog = txn.catalog().clone();
    let mut rows = vec!["(0::oid, 0::int8, false)".to_owned()];
    for sequence in query.positions.iter().filter_map(|&oid| catalog.relation_by_oid(oid)) {
        let may_read = "SELECT pg_catalog.has_sequence_privilege($1::pg_catalog.oid, 'SELECT')";
        // Asked about all sequences at once, Postgres leaves out those that the role may not read.
        if query.positions.len() == 1 || value(txn, ShardId::HOME, may_read, &[&sequence.oid.to_string()]).await? == "t"
        {
            let found = positions(txn, sequence).await?;
            rows.extend(
                Position::furthest(&found).map(|(last, is_called)| format!("({}, {last}, {is_called})", sequence.oid)),
            );
        }
    }
    let sql = match execution.statement.is_word(0, "with") {
        // No question about sequences starts like that.
        true => query.sql.clone(),
        false => {
            format!("WITH spread (oid, last_value, is_called) AS (VALUES {} OFFSET 1) {}", rows.join(", "), query.sql)
        }
    };
    let request = Request {
        sql: &sql,
        types: execution.parameter_types,
        parameters: execution.parameters,
        result_formats: execution.result_formats,
    };
    send(txn, ShardId::HOME, &request).await
}

async fn positions(txn: &mut Transaction, sequence: &Relation) -> Result<Vec<Position>> {
    let (query, mut positions) = (Position::query(sequence), Vec::new());
    for shard in all_shards(txn).iter() {
        positions.push(Position::parse(&value(txn, shard, &query, &[]).await?)?);
    }
    Ok(positions)
}

async fn run_all(txn: &mut Transaction, shard: ShardId, statements: impl IntoIterator<Item = String>) -> Result<()> {
    let connection = txn.connection(shard)?;
    // `setval` also sets `currval`, which must not show the router's own values to a client.
    connection.close_draws();
    connection.sequence_owner = SequenceOwner::Unknown;
    statements.into_iter().for_each(|sql| connection.run(&sql));
    connection.replies().await.map(drop)
}
