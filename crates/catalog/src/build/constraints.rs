//! Finds the constraints that compare rows which may lie on different shards, and that the router does not enforce.

use super::distribution;
use super::findings::WriteFault;
use crate::rows::{self, ForeignKeyAction};
use crate::{Catalog, CrossShardKey, Oid, Relation, WriteCommand};
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution::Reference;

pub(super) fn faults(catalog: &Catalog, oid: Oid) -> Vec<WriteFault> {
    let rows = catalog.rows_of(oid);
    let keys = catalog.relation_by_oid(oid).map(|table| catalog.cross_shard_keys(table)).unwrap_or_default();
    let unenforced = keys.iter().filter_map(|key| Some((key.table, key_fault(catalog, key)?)));
    let exclusions = rows.exclusions.iter().filter_map(|constraint| {
        let table = catalog.relation_by_oid(constraint.relation)?;
        let (_, key) = table.key().filter(|(_, key)| !constraint.equal_columns.contains(&key.number))?;
        let (name, key) = (&constraint.name, &key.name);
        let error = Error::refused(
            format!("exclusion constraint \"{name}\" on sharded {table} does not include its shard key \"{key}\""),
            format!(
                "Add \"{key}\" WITH = to it, so that it holds within each key; that needs the btree_gist extension."
            ),
        );
        Some((table, error.with_detail("Each shard sees only its own rows, so it cannot compare them with another's.")))
    });
    let foreign = rows.foreign_keys.iter().filter(|key| !catalog.spans_shards(key)).filter_map(|key| {
        let (table, target) = (catalog.relation_by_oid(key.relation)?, catalog.relation_by_oid(key.target)?);
        Some((table, action_fault(&format!("foreign key \"{}\"", key.name), table, target, key)?))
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
    unenforced.chain(exclusions).chain(foreign).chain(cycles).map(fault).collect()
}

fn key_fault(catalog: &Catalog, key: &CrossShardKey) -> Option<Error> {
    (catalog.needs_key_triggers && !catalog.enforces(key)).then(|| {
        Error::refused(
            format!("{key} compares rows of different shards, but was not made through the router, so is not enforced"),
            "Drop it, and create it again through the router.",
        )
    })
}

/// Each copy of a reference table runs its own actions, so one that changes a row's key would leave the row on the old key's shard.
fn action_fault(what: &str, table: &Relation, target: &Relation, foreign_key: &rows::ForeignKeyRow) -> Option<Error> {
    let (_, key) = table.key()?;
    let follows_reference = foreign_key.on_update == ForeignKeyAction::Cascade
        && target.distribution == Reference
        && foreign_key.columns.contains(&key.number);
    let strands = follows_reference || foreign_key.resets_key(table);
    strands.then(|| {
        Error::refused(
            format!("{what} of {table} has an action that would change its shard key \"{}\"", key.name),
            "Use NO ACTION, ON DELETE CASCADE, or ON DELETE SET NULL (column) with the other columns only.",
        )
    })
}
