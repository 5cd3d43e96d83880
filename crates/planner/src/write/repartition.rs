//! A write whose rows come from a query: the router reads them, and hands each to the shard that owns its key.

use super::amend::Amendments;
use super::source::{Source, SourceRows};
use super::subject::Subject;
use super::text::list;
use super::{Anchored, Order, Planner, Returning, Scene};
use crate::key_column::KeyColumn;
use crate::{Footprint, Outline};
use shardwire_base::error::{Error, Result};
use shardwire_sql::parse::Action;

#[derive(Debug)]
pub struct Repartition {
    /// There are several only for the inserts of one `WITH`.
    pub inputs: Vec<Dealt>,
    /// Takes the inputs' arrays after the write's own parameters. Its footprint has the shards that have work to do
    /// even if they get no row.
    pub statement: Anchored,
    pub returning: Returning,
    /// The input in whose order the rows are returned.
    pub ordered_by: Option<usize>,
    /// Rows do not affect each other, so any number can go in batches. Otherwise Postgres must see all of a shard's rows
    /// in one statement, to notice two that change the same row, or to find a parent that follows its child.
    pub in_batches: bool,
    /// It may wait for rows that others have locked.
    pub locks_rows: bool,
}

#[derive(Debug)]
pub struct Dealt {
    pub rows: SourceRows,
    pub key: KeyColumn,
    /// Among the columns of `rows`.
    pub key_position: usize,
}

impl Planner<'_, '_> {
    pub(super) fn repartition(
        &mut self,
        subject: &Subject,
        key: KeyColumn,
        mut returning: Returning,
    ) -> Result<Repartition> {
        let source = self.source(subject)?;
        if source.items.is_empty() {
            returning.order = Order::AsSent;
        }
        let (select, suffix) = (source.select(self.types.len() + 1, &returning), returning.sql(subject.change));
        let statement = if subject.is_self_contained(subject.tail()) {
            Anchored::Local { sql: subject.with_source(&select) + &suffix, footprint: Footprint::default() }
        } else {
            self.gather_for_tail(subject, &source, Amendments { source: Some(select), suffix, captured_key: None })?
        };
        let (catalog, table) = (self.context.catalog, subject.table);
        let family = catalog.family(table);
        let mut members = family.iter().filter_map(|&oid| catalog.relation_by_oid(oid));
        let refers_to_itself = members.any(|member| member.references.iter().any(|oid| family.contains(oid)));
        Ok(Repartition {
            inputs: vec![Dealt { rows: source.rows, key, key_position: source.key_position }],
            statement,
            returning,
            ordered_by: Some(0),
            in_batches: !refers_to_itself
                && !subject.has_rules()
                && matches!(subject.change.action, Action::Insert { upsert: None, .. }),
            locks_rows: subject.change.clauses.has_conflict_clause,
        })
    }

    /// Plans the fetching of what `ON CONFLICT` and `RETURNING` read. Until then, NULLs stand in for the source.
    fn gather_for_tail(&mut self, subject: &Subject, source: &Source, amendments: Amendments) -> Result<Anchored> {
        let notes = &subject.analysis.notes;
        let ctes = notes.cte_uses_in(subject.tail()).iter().filter_map(|&(_, cte)| notes.ctes.get(cte));
        let varies = ctes.filter(|cte| !subject.tail().contains(cte.definition)).any(|cte| !cte.is_repeatable);
        if varies && !notes.cte_uses_in(subject.source_span()).is_empty() {
            return Err(Error::refused(
                "ON CONFLICT or RETURNING of an INSERT over several shards reads a WITH query that is volatile or has a \
                 LIMIT",
                "Compute the value among the inserted columns, and refer to it through EXCLUDED.",
            ));
        }
        // The binder would take a bare NULL for the key's value, and conclude that no row is joined to it.
        let null = |at| match subject.key.as_ref().filter(|_| Some(at) == subject.key_position()) {
            Some(key) => format!("COALESCE(NULL::{})", key.type_sql),
            None => "NULL".into(),
        };
        let nulls = match source.items.len() {
            0 => "SELECT".into(),
            width => format!("VALUES ({})", list((0..width).map(null))),
        };
        let own_types = self.types.len();
        self.types.extend(source.rows.transport.array_types());
        let gathering = self.gather(&format!("{} {}", subject.with, subject.with_source(&nulls)), amendments);
        self.types.truncate(own_types);
        gathering
    }
}

impl Repartition {
    pub(super) fn outline(&self, scene: &Scene) -> Outline {
        let targets = self.inputs.iter().map(|Dealt { key, .. }| format!("{} by {}", key.table, key.name));
        let outline = self.statement.outline(&format!("Send rows to {}", list(targets)), scene);
        let sources = self.inputs.iter().map(|input| scene.read(&input.rows.read));
        sources.fold(outline, Outline::child)
    }

    pub(super) fn weight(&self) -> usize {
        self.statement.weight() + self.inputs.iter().map(|input| input.rows.read.weight()).sum::<usize>()
    }
}
