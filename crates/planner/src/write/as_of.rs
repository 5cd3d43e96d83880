//! Keeps a change that runs after its statement's first step to the rows that the statement's snapshot chooses.
//!
//! Postgres gives a change a new snapshot. Were `DELETE FROM a WHERE NOT EXISTS (SELECT FROM b ..)` to read `b` with one
//! and `a` with a later one, it would delete a row that was inserted together with its row in `b`. So a query under the
//! statement's snapshot lists the chosen rows that may have changed since. The change then takes a recent row only if it
//! is one of those, or a later version of one, which is the rule by which Postgres follows a concurrent update.

use super::subject::Subject;
use super::text::{Parsed, alias};
use crate::splice::Edits;
use shardwire_base::error::Result;
use shardwire_catalog::Catalog;
use shardwire_sql::parse::{Action, Change, Expr};
use shardwire_sql::quote;

/// The oldest transaction whose rows the snapshot may not see.
const HORIZON: &str = "pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot())::pg_catalog.xid";

#[derive(Debug)]
pub struct AsOf {
    table: String,
    /// A query for the snapshot's horizon. It has no row if the role may not read the table's system columns.
    pub horizon: String,
    /// Whether the change's condition gives the same result when it is evaluated again.
    is_repeatable: bool,
}

impl AsOf {
    /// `None` for a view, which has no system columns, and where no condition decides which rows are meant.
    pub(super) fn of(subject: &Subject, catalog: &Catalog) -> Option<Self> {
        let is_apt = match &subject.change.action {
            Action::Insert { .. } => false,
            Action::Merge { arms, .. } => arms.iter().all(|arm| !arm.by_source),
            Action::Update { .. } | Action::Delete { .. } => subject.change.clauses.cursor.is_none(),
        };
        if !is_apt || subject.is_view() {
            return None;
        }
        let table = subject.table.sql();
        let family = catalog.family(subject.table).into_iter().filter_map(|oid| catalog.relation_by_oid(oid));
        let mut rights: Vec<String> = family
            .map(|it| format!("pg_catalog.has_table_privilege({}, 'SELECT')", quote::literal(&it.sql())))
            .collect();
        // Reading a column would bring in the `SELECT` policies.
        if subject.note.has_row_security && subject.is_blind() {
            rights.push(format!("NOT pg_catalog.row_security_active({})", quote::literal(&table)));
        }
        Some(Self {
            table,
            horizon: format!("SELECT {HORIZON} WHERE {}", rights.join(" AND ")),
            is_repeatable: condition(subject.change).is_none_or(|it| subject.analysis.notes.is_repeatable(it.span)),
        })
    }

    /// A query for one row, with the tables and the `ctid`s of the chosen rows that may have changed.
    pub fn chosen_rows(&self, sql: &str) -> Result<String> {
        let parsed = Parsed::new(sql)?;
        let (change, statement) = (parsed.change()?, parsed.statement());
        let (own, target) = (alias(change), &change.target);
        let only = if statement.is_word(target.name_span.start, "only") { "ONLY " } else { "" };
        let mut from = format!("{only}{} {}", self.table, parsed.between(target.name_span.end, target.span.end));
        let mut filter = format!("({own}.xmax <> '0' OR pg_catalog.age({own}.xmin) <= pg_catalog.age({HORIZON}))");
        if let Some(condition) = condition(change).filter(|_| self.is_repeatable) {
            let after = match &change.action {
                Action::Update { set, .. } => set.last().map_or(target.span.end, |last| last.value.span.end),
                _ => target.span.end,
            };
            let keyword = condition.span.start - 1;
            if let Some(at) = (after..keyword).find(|&at| statement.is_any(at, "from using")) {
                from = format!("{from}, {}", parsed.between(at + 1, keyword));
            }
            filter = format!("{filter} AND ({})", parsed.text(condition.span));
        }
        let with = parsed.with_before(&parsed.query);
        Ok(format!(
            "{with} SELECT pg_catalog.array_agg({own}.tableoid), pg_catalog.array_agg({own}.ctid) FROM {from} WHERE {filter}"
        ))
    }

    /// The change, confined to old rows and those that follow from the row of [`Self::chosen_rows`] in `cursor`.
    pub fn confined(&self, sql: &str, horizon: u32, cursor: &str) -> Result<String> {
        let (parsed, mut edits) = (Parsed::new(sql)?, Edits::default());
        let change = parsed.change()?;
        let (own, table, cursor) = (alias(change), &self.table, quote::literal(cursor));
        // Postgres shows a version that its snapshot lacks only to recheck a row which has passed already.
        let is_recheck = format!(
            "NOT EXISTS (SELECT FROM {table} AS shardwire_seen \
             WHERE shardwire_seen.ctid = {own}.ctid AND shardwire_seen.tableoid = {own}.tableoid OFFSET 0)"
        );
        let latest = format!("pg_catalog.currtid2({own}.tableoid::pg_catalog.regclass::pg_catalog.text, {own}.ctid)");
        let passes = format!(
            "(pg_catalog.age({own}.xmin) > pg_catalog.age('{horizon}'::pg_catalog.xid) \
             OR ({own}.tableoid, {own}.ctid) IN (SELECT * FROM shardwire.versions({cursor})) OR {is_recheck} \
             OR {latest} <> {own}.ctid AND shardwire.is_version({own}.tableoid, {own}.ctid, {cursor}))"
        );
        match condition(change) {
            Some(condition) => edits.replace(condition.span, format!("({}) AND {passes}", parsed.text(condition.span))),
            None => edits.insert(change.clauses.returning, format!("WHERE {passes}")),
        }
        Ok(edits.apply(&parsed.statement()))
    }
}

fn condition(change: &Change) -> Option<&Expr> {
    match &change.action {
        Action::Update { filter, .. } | Action::Delete { filter, .. } => filter.as_ref(),
        Action::Merge { on, .. } => Some(on),
        Action::Insert { .. } => None,
    }
}
