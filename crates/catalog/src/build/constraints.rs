//! Finds the constraints that no shard can enforce alone, because the rows that they compare may lie elsewhere.

use super::distribution;
use super::findings::WriteFault;
use crate::rows::{self, ForeignKeyAction};
use crate::{Catalog, Oid, Relation, WriteCommand};
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution::{Reference, Sharded, Unsharded};

pub(super) fn faults(catalog: &Catalog, oid: Oid) -> Vec<WriteFault> {
    let rows = catalog.rows_of(oid);
    let unique = rows.indexes.iter().filter(|index| index.is_unique).filter_map(|index| {
        let table = catalog.relation_by_oid(index.relation)?;
        let (_, key) = table.key()?;
        let mut columns = index.columns.iter().zip(&index.collations);
        let has_key =
            columns.any(|(&number, &collation)| number == key.number && catalog.is_deterministic(Some(collation)));
        let kind = if index.is_primary { "primary key" } else { "unique index" };
        (!has_key).then(|| (table, unique_fault(table, &format!("{kind} \"{}\"", index.name))))
    });
    let exclusions = rows.exclusions.iter().filter_map(|constraint| {
        let table = catalog.relation_by_oid(constraint.relation)?;
        let (_, key) = table.key().filter(|(_, key)| !constraint.equal_columns.contains(&key.number))?;
        let error = unique_fault(table, &format!("exclusion constraint \"{}\"", constraint.name));
        Some((
            table,
            error.with_hint(format!("Add \"{}\" WITH = to it; that needs the btree_gist extension.", key.name)),
        ))
    });
    let foreign = rows.foreign_keys.iter().filter_map(|key| {
        let (table, target) = (catalog.relation_by_oid(key.relation)?, catalog.relation_by_oid(key.target)?);
        let positions = |of: &Relation, numbers: &[i16]| -> Vec<_> {
            numbers.iter().filter_map(|&number| of.position_of_number(number)).collect()
        };
        let what = format!("foreign key \"{}\"", key.name);
        let columns = (positions(table, &key.columns), positions(target, &key.target_columns));
        let error = foreign_key_fault(&what, (table, &columns.0), (target, &columns.1));
        Some((table, error.or_else(|| action_fault(&what, table, target, key))?))
    });
    let is_cyclic = |&sequence: &Oid| catalog.rows_of(sequence).sequences.iter().any(|row| row.cycles);
    let cycles = distribution::sequences_of(catalog, oid).into_iter().filter(is_cyclic).filter_map(|sequence| {
        let sequence = catalog.relation_by_oid(sequence).filter(|sequence| sequence.is_spread())?;
        let table = catalog.relation_by_oid(oid).filter(|table| table.key().is_some())?;
        let message = format!("{sequence} of sharded {table} has CYCLE, so every shard would wrap to the same values");
        let hint = "Use NO CYCLE, or take the sequence out of the column's default and call nextval in the statement.";
        Some((table, Error::refused(message, hint)))
    });
    let fault = |(table, error): (&Relation, Error)| WriteFault {
        relation: table.oid,
        commands: vec![WriteCommand::Insert, WriteCommand::Update],
        error,
    };
    unique.chain(exclusions).chain(foreign).chain(cycles).map(fault).collect()
}

/// The refusal of a constraint on a sharded table that leaves the key out.
pub fn unique_fault(table: &Relation, what: &str) -> Error {
    let key = table.key().map_or("", |(_, key)| &key.name);
    Error::refused(
        format!("{what} on sharded {table} does not include its shard key \"{key}\""),
        format!("Add \"{key}\" to its columns, so that it holds within each key."),
    )
    .with_detail("Each shard sees only its own rows, so it cannot tell that another holds the same value.")
}

/// Why shards cannot enforce a foreign key. Each end is a table and positions of its columns.
pub fn foreign_key_fault(what: &str, from: (&Relation, &[usize]), to: (&Relation, &[usize])) -> Option<Error> {
    let (table, target) = (from.0, to.0);
    let (problem, hint) = match (table.distribution, target.distribution) {
        (_, Reference) | (Unsharded, Unsharded) => return None,
        (Sharded { colo, column }, Sharded { colo: target_colo, column: target_column }) if colo == target_colo => {
            if from.1.iter().zip(to.1).any(|pair| pair == (&column, &target_column)) {
                return None;
            }
            (
                "it does not match one shard key to the other",
                "Include the shard keys of both tables, at the same position.",
            )
        }
        (Sharded { .. }, Sharded { .. }) => (
            "the tables are in different colos",
            "Put both tables in one colo, or check the reference in the application.",
        ),
        (_, Sharded { .. }) => (
            "only the referenced table is sharded",
            "Shard both tables by the same key, or check the reference in the application.",
        ),
        (_, Unsharded) => (
            "the referenced rows lie on the home shard only",
            "List the referenced table in `reference_tables`, or shard both tables by the same key.",
        ),
    };
    Some(Error::refused(format!("{what} from {table} to {target} cannot be enforced by the shards: {problem}"), hint))
}

/// An action that changes a row's key would leave the row on the old key's shard.
fn action_fault(what: &str, table: &Relation, target: &Relation, foreign_key: &rows::ForeignKeyRow) -> Option<Error> {
    let (_, key) = table.key()?;
    let changes = |action, columns: &[i16]| {
        columns.contains(&key.number)
            && (action == ForeignKeyAction::SetDefault || action == ForeignKeyAction::SetNull && !key.not_null)
    };
    let follows_reference = foreign_key.on_update == ForeignKeyAction::Cascade
        && target.distribution == Reference
        && foreign_key.columns.contains(&key.number);
    let strands = follows_reference
        || changes(foreign_key.on_update, &foreign_key.columns)
        || changes(foreign_key.on_delete, &foreign_key.cleared_columns);
    strands.then(|| {
        Error::refused(
            format!("{what} of {table} has an action that would change its shard key \"{}\"", key.name),
            "Use NO ACTION, ON DELETE CASCADE, or ON DELETE SET NULL (column) with the other columns only.",
        )
    })
}
