//! Compares the catalog before and after a schema change, and refuses one that would leave rows on the wrong shard or a
//! constraint unenforced.

use super::{all_shards, copies, value};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Distribution, KeyType};
use shardwire_catalog::{Catalog, Relation, RelationKind, Volatility};
use shardwire_planner::ddl::{Change, Scope};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

const MOVE_THE_ROWS: &str = "Create a new table, and copy the rows to it with INSERT ... SELECT through the router.";

pub async fn check(change: &Change, before: &Catalog, txn: &mut Transaction) -> Result<()> {
    let after = txn.catalog().clone();
    if let Some(fault) = after.fault_beyond(before) {
        return Err(fault.clone());
    }
    let is_kept = |own: &Relation| after.relation(Some(&own.schema), &own.name, &[]).is_some();
    if !before.relations_beyond(&after).filter(|own| own.kind == RelationKind::System).all(is_kept) {
        let hint = "The schema \"shardwire\" holds the shard map. Leave it out of the statement.";
        return Err(Error::refused("the router's own tables cannot be dropped or renamed through the router", hint));
    }
    let converts = matches!(change.scope, Scope::Observed { converts_columns: true, .. });
    let changed = after
        .relations_beyond(before)
        .filter_map(|table| Some((table, unsound_with_rows(before.relation_by_oid(table.oid)?, table, converts)?)));
    let named =
        change.needs_empty.iter().filter_map(|(oid, error)| Some((after.relation_by_oid(*oid)?, error.clone())));
    for (table, refusal) in changed.chain(named).collect::<Vec<_>>() {
        if has_rows(txn, table, "true").await? {
            return Err(refusal);
        }
    }
    Ok(())
}

/// The error for a change that would truncate stored shard keys. This must run before the change, while the rows still
/// have the longer keys.
pub async fn cut_keys(change: &Change, txn: &mut Transaction) -> Result<Option<Error>> {
    let catalog = txn.catalog().clone();
    let limited = change.key_limit.and_then(|(oid, limit)| Some((catalog.relation_by_oid(oid)?, limit)));
    let Some((table, (_, key), limit)) = limited.and_then(|(table, limit)| Some((table, table.key()?, limit))) else {
        return Ok(None);
    };
    for shard in all_shards(txn).iter() {
        txn.query(shard, &format!("LOCK TABLE {}", table.sql()), &[]).await?;
    }
    let is_longer = format!("pg_catalog.length({}) > {limit}", quote::name(&key.name));
    Ok(has_rows(txn, table, &is_longer).await?.then(|| {
        let message = format!("cutting \"{}\" of {table} to {limit} characters may change shard keys", key.name);
        Error::refused(message, "Insert the rows with longer keys again under shorter ones, and delete them first.")
    }))
}

/// Whether a router that still has the `known` catalog would send rows of some table to the wrong shard, or miss some.
pub fn reroutes(known: &Catalog, after: &Catalog) -> bool {
    let routing = |table: &Relation| {
        let key = table.key().map(|(_, key)| (key.name.clone(), key.default.clone(), key.generated));
        (std::mem::discriminant(&table.kind), table.distribution, table.key_type, key)
    };
    let is_rerouted = |table: &Relation| {
        known.relation(Some(&table.schema), &table.name, &[]).is_some_and(|old| routing(old) != routing(table))
    };
    after.relations_beyond(known).any(is_rerouted) || allows_duplicates(known, after)
}

/// Whether a column is no longer unique, so that a look-up by it must not stop at the first row.
pub fn allows_duplicates(known: &Catalog, after: &Catalog) -> bool {
    after.relations_beyond(known).any(|table| {
        let Some(old) = known.relation(Some(&table.schema), &table.name, &[]) else { return false };
        let kept = after.unique_columns(table);
        let mut former = known.unique_columns(old).into_iter().filter_map(|(at, _)| old.columns.get(at));
        former.any(|column| table.column_position(&column.name).is_some_and(|at| kept.iter().all(|it| it.0 != at)))
    })
}

/// What decides where a table's rows lie. Renaming the key, or dropping another column, leaves it the same.
#[derive(PartialEq)]
enum Placement {
    By { colo: ColoId, column: i16, key_type: Option<KeyType> },
    Whole(Distribution),
}

impl Placement {
    fn of(table: &Relation) -> Self {
        match table.key() {
            Some((colo, key)) => Self::By { colo, column: key.number, key_type: table.key_type },
            None => Self::Whole(table.distribution),
        }
    }
}

fn describe(table: &Relation) -> String {
    match (table.key(), table.key_type) {
        (Some((_, key)), Some(key_type)) => format!("sharded by the {key_type} column \"{}\"", key.name),
        _ if table.distribution == Distribution::Reference => "a reference table".into(),
        _ => "unsharded".into(),
    }
}

/// The error for this change of a table, if it is safe only while the table is empty.
fn unsound_with_rows(old: &Relation, new: &Relation, converts_columns: bool) -> Option<Error> {
    if Placement::of(old) != Placement::of(new) {
        let message =
            format!("{old} has rows, so it cannot change from being {} to being {}", describe(old), describe(new));
        return Some(Error::refused(message, MOVE_THE_ROWS));
    }
    if converts_columns && old.file != new.file && new.distribution != Distribution::Unsharded {
        let message = format!("procedural code rewrote {old}, and may have changed its keys or made its copies differ");
        return Some(Error::refused(message, "Send the ALTER TABLE to the router as a statement of its own."));
    }
    new.columns.iter().filter(|column| old.position_of_number(column.number).is_none()).find_map(|column| {
        let (reads, volatility) = (column.default_behavior.reach.touches(), column.default_behavior.volatility);
        let problem = match new.distribution {
            Distribution::Reference if volatility != Volatility::Immutable && !copies::can_align(old, new) => {
                "would differ between the shards' copies"
            }
            _ if reads.sharded || reads.unsharded && new.distribution != Distribution::Unsharded => {
                "needs rows of other shards"
            }
            _ => return None,
        };
        Some(Error::refused(
            format!("the default of the new column \"{}\" of {new} {problem}", column.name),
            "Add the column without a default, fill it with UPDATE, then set the default.",
        ))
    })
}

/// Whether any shard may have a row that meets `condition`. Where row security or an old snapshot can hide rows, only a
/// table without any pages counts as empty.
async fn has_rows(txn: &mut Transaction, table: &Relation, condition: &str) -> Result<bool> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM {} WHERE {condition}) \
         OR pg_catalog.pg_relation_size($1::pg_catalog.text::pg_catalog.regclass) > 0 \
         AND (pg_catalog.row_security_active($1) OR pg_catalog.current_setting('transaction_isolation') NOT LIKE 'read%')",
        table.sql()
    );
    for shard in all_shards(txn).iter() {
        if value(txn, shard, &sql, &[&table.sql()]).await? == "t" {
            return Ok(true);
        }
    }
    Ok(false)
}
