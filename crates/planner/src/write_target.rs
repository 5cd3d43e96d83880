//! What a table demands of any statement that writes it: which defaults no shard may compute, and what is refused.

use crate::clock;
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{Relation, RelationKind, TableColumn, WriteCommand};
use shardwire_sql::lexer::OwnedStatement;

pub fn reads_clock(column: &TableColumn) -> bool {
    let default = column.default.as_deref().and_then(|sql| OwnedStatement::new(sql).ok());
    default.is_some_and(|default| clock::pin(&default.statement(), 1).is_some())
}

pub fn needs_home(column: &TableColumn) -> bool {
    column.default_behavior.reach.touches().unsharded
}

/// Refuses a default that calls `currval` or `lastval`, which answer for the connection that stores the row. That is
/// the one that drew the value only if the shard itself calls `nextval` in an earlier default of the same row.
pub fn recall_refusal(table: &Relation, is_defaulted: impl Fn(usize, &str) -> bool) -> Option<Error> {
    if table.distribution == Distribution::Unsharded {
        return None;
    }
    let (mut drawn, mut draws_elsewhere) = (Vec::new(), false);
    let mut recalls_in_code = table.on_write(WriteCommand::Insert).effects.reads_currval;
    for (_, column) in table.columns.iter().enumerate().filter(|(at, column)| is_defaulted(*at, &column.name)) {
        let Some(default) = column.default.as_deref().and_then(|sql| OwnedStatement::new(sql).ok()) else { continue };
        let default = default.statement();
        let is_key = table.key().is_some_and(|(_, key)| key.name == column.name);
        let runs_on_shard = !is_key && !needs_home(column);
        let effects = &column.default_behavior.effects;
        draws_elsewhere |= effects.advances_sequence && !runs_on_shard && table.key().is_some();
        recalls_in_code |=
            effects.reads_currval && !(0..default.tokens.len()).any(|at| default.is_any(at, "currval lastval"));
        for at in (0..default.tokens.len()).filter(|&at| default.is_symbol(at + 1, "(")) {
            let sequence = default.string(at + 2).map(Vec::from);
            if default.is_word(at, "nextval") && runs_on_shard {
                drawn.extend(sequence);
            } else if default.is_any(at, "currval lastval")
                && !(runs_on_shard && sequence.is_some_and(|sequence| drawn.contains(&sequence)))
            {
                return Some(Error::refused(
                    format!(
                        "the default of column \"{}\" of {table} calls {}, which cannot see a value that another \
                         connection drew",
                        column.name,
                        default.spelling(at)
                    ),
                    "Give the column's value in the statement, or compute it in a generated column or a trigger.",
                ));
            }
        }
    }
    (draws_elsewhere && recalls_in_code).then(|| {
        Error::refused(
            format!(
                "a trigger or function of {table} calls currval or lastval, which cannot see a value that another \
                 connection drew"
            ),
            "In a trigger, read the value from NEW.",
        )
    })
}

/// Each shard has its own system catalogs, with its own OIDs. An update of `pg_settings` is only a `SET`.
pub fn catalog_write_refusal(target: &Relation) -> Option<Error> {
    (target.kind == RelationKind::System && target.name != "pg_settings").then(|| {
        Error::refused(
            format!("a write to system catalog \"{}\" would reach only one shard", target.name),
            "Use the matching ALTER command, or make the change on each shard directly.",
        )
    })
}
