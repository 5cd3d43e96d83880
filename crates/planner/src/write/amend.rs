//! The last edits to the SQL of a change. They are made after it is planned, because they are the router's own
//! bookkeeping, which has no bearing on where the change runs, or because they depend on what has run before it.

use super::returning::captured_key;
use super::text::{Parsed, alias, change_of, list};
use crate::key_column::KeyColumn;
use crate::splice::Edits;
use shardwire_base::error::Result;
use shardwire_sql::parse::{Action, Span};

#[derive(Debug, Default)]
pub struct Amendments {
    /// Takes the place of the source of an `INSERT`.
    pub(super) source: Option<String>,
    /// The key whose new value an `UPDATE` must leave in a setting.
    pub(super) captured_key: Option<KeyColumn>,
    /// Hidden columns for `RETURNING`.
    pub(super) suffix: String,
}

/// A row's table and `ctid` on one shard.
#[derive(Clone, Copy, Debug)]
pub struct RowId {
    pub table: u32,
    pub page: u32,
    pub item: u16,
}

impl Amendments {
    pub fn apply(&self, sql: &str) -> Result<String> {
        if self.source.is_none() && self.captured_key.is_none() {
            return Ok([sql, &self.suffix].concat());
        }
        let (parsed, mut edits) = (Parsed::new(sql)?, Edits::default());
        let change = parsed.change()?;
        self.source.iter().for_each(|source| edits.replace(change.clauses.source, source));
        if let (Some(key), Action::Update { set, .. }) = (&self.captured_key, &change.action) {
            for value in set.iter().filter(|it| it.columns == [&*key.name]).map(|it| it.value.span) {
                edits.replace(value, captured_key(key, parsed.text(value)));
            }
        }
        Ok(edits.apply(&parsed.statement()) + &self.suffix)
    }

    pub(super) fn weight(&self) -> usize {
        self.source.as_ref().map_or(0, String::len) + self.suffix.len()
    }
}

/// For a `WHERE CURRENT OF` whose row has been deleted.
pub fn without_cursor(sql: &str) -> Result<String> {
    const CURRENT_OF_NAME: usize = 3;
    let (parsed, mut edits) = (Parsed::new(sql)?, Edits::default());
    let end = parsed.change()?.clauses.returning;
    edits.replace(Span::new(end.saturating_sub(CURRENT_OF_NAME), end), "false");
    Ok(edits.apply(&parsed.statement()))
}

/// Has each change wait at a gate before it finds its first row. `None` if one cannot be made to.
pub fn gated(sql: &str, key: i64) -> Result<Option<String>> {
    let (parsed, mut edits) = (Parsed::new(sql)?, Edits::default());
    let gate = format!("(SELECT shardwire.pass_gate({key}))");
    for change in parsed.changes().filter_map(change_of) {
        match &change.action {
            Action::Update { filter: Some(filter), .. }
            | Action::Delete { filter: Some(filter), .. }
            | Action::Merge { on: filter, .. } => {
                edits.replace(filter.span, format!("{gate} AND ({})", parsed.text(filter.span)));
            }
            Action::Update { .. } | Action::Delete { .. } if change.clauses.cursor.is_none() => {
                edits.insert(change.clauses.returning, format!("WHERE {gate}"));
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(edits.apply(&parsed.statement())))
}

/// Applies Postgres's rule for the rows that another part of the statement has stored: an `UPDATE` or `DELETE` leaves
/// them alone, and `ON CONFLICT DO UPDATE` fails with a cardinality violation.
pub fn sparing(sql: &str, rows: &[RowId]) -> Result<String> {
    let (parsed, mut edits) = (Parsed::new(sql)?, Edits::default());
    let change = parsed.change()?;
    let (own, tables) = (alias(change), list(rows.iter().map(|row| row.table.to_string())));
    let ctids = list(rows.iter().map(|row| format!("\"({},{})\"", row.page, row.item)));
    let stored = format!(
        "SELECT FROM ROWS FROM (pg_catalog.unnest('{{{tables}}}'::pg_catalog.oid[]), \
         pg_catalog.unnest('{{{ctids}}}'::pg_catalog.tid[])) AS shardwire_stored (relation, place) \
         WHERE shardwire_stored.relation = {own}.tableoid AND shardwire_stored.place = {own}.ctid"
    );
    let (filter, before, after) = match &change.action {
        Action::Update { filter, .. } | Action::Delete { filter, .. } => {
            (filter, format!("NOT EXISTS ({stored}) AND ("), ")")
        }
        Action::Insert { upsert: Some(upsert), .. } => {
            let twice = format!("SELECT true FROM pg_catalog.unnest(ARRAY[{own}.ctid, {own}.ctid])");
            (&upsert.filter, format!("CASE WHEN EXISTS ({stored}) THEN ({twice}) ELSE"), "END")
        }
        _ => return Ok(sql.to_owned()),
    };
    match filter {
        Some(filter) => edits.replace(filter.span, format!("{before} {} {after}", parsed.text(filter.span))),
        None => edits.insert(change.clauses.returning, format!("WHERE {before} true {after}")),
    }
    Ok(edits.apply(&parsed.statement()))
}
