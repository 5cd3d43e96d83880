//! Fetches one table: only the columns that are used, and only the rows that its own conditions keep.

use super::finish::{Draft, Finisher, Input, Site, Size};
use super::semi_join::{Filterable, MOST_FILTER_VALUES};
use crate::bind::{SYSTEM_COLUMNS, Spread, TableNote, Var};
use crate::splice::append;
use crate::value::{Form, Source, Value};
use crate::{Keys, Transport};
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::Column;
use shardwire_catalog::RelationKind;
use shardwire_sql::parse::Table;
use shardwire_sql::quote;

impl Finisher<'_, '_, '_> {
    pub fn table(&mut self, table: &Table) -> Result<()> {
        let text = self.text;
        let Some(note) = text.analysis.notes.tables.get(&table.name_span.start) else { return Ok(()) };
        let footprint = text.analysis.footprint(table.name_span);
        let is_locked = self.is_locked(table.span.start);
        match (&note.spread, self.site) {
            (Spread::Whole(_), _) => return Ok(()),
            (Spread::Apart, Site::One) => {
                self.sample(table, note);
                return Ok(());
            }
            _ => {}
        }
        if is_locked {
            return Err(Error::refused(
                format!("cannot lock rows of \"{}\" in a query that combines rows of several shards", table.name.name),
                "Select the keys first, then lock those rows in a query of that table alone.",
            ));
        }
        self.refuse_system_columns(table, note)?;
        let columns = self.used_columns(note);
        let name = |&var: &Var| note.column_name(table, var).map(quote::name);
        let list = columns.iter().filter_map(name).collect::<Vec<_>>().join(", ");
        let mut sql =
            format!("SELECT {} FROM {}", if list.is_empty() { "true AS _row" } else { &list }, text.slice(table.span));
        let by_subqueries =
            columns.iter().filter_map(|var| Some(format!("{} = ANY(${})", name(var)?, self.bounding_array(*var)?)));
        let conditions: Vec<String> = text.conditions_on(note).chain(by_subqueries).collect();
        if !conditions.is_empty() {
            sql += &format!(" WHERE {}", conditions.join(" AND "));
        }
        let page = self.pages.remove(&table.span);
        page.iter().for_each(|clauses| append(&mut sql, clauses));
        note.filters.iter().for_each(|&filter| self.replace(filter, "true".into()));
        let Some(described) = self.planner.describe(&sql) else { return Ok(()) };
        let transport = Transport::with_casts(&described, self.planner.context.catalog)?;
        let (size, joiner) = if conditions.is_empty() { (Size::Whole, " WHERE") } else { (Size::Filtered, " AND") };
        let column = |var: &Var| Some((*var, name(var)?, note.spread.key(*var).map(|key| key.colo)));
        let filterable =
            Some(Filterable { around: ("", joiner.into()), columns: columns.iter().filter_map(column).collect() });
        let (size, filterable) = if page.is_some() { (Size::Limited, None) } else { (size, filterable) };
        let input = Input::new(sql.clone(), footprint, transport, size);
        let rows =
            self.add(Draft { input, in_place: sql, provides: columns.into_iter().map(Some).collect(), filterable });
        // The fetched columns have the names that an alias's list gives them, but no longer its positions.
        text.replace_table(table, note, &rows, &format!("AS {}", quote::name(note.name(table))), &mut self.edits);
        self.moved(table.span);
        Ok(())
    }

    /// An unsharded table stays where it is, but the values of its join columns may narrow the others.
    fn sample(&mut self, table: &Table, note: &TableNote) {
        let (text, catalog) = (self.text, self.planner.context.catalog);
        if note.relation.kind != RelationKind::Table || !text.analysis.notes.is_repeatable(table.span) {
            return;
        }
        let filters: String = text.conditions_on(note).map(|condition| format!(" AND {condition}")).collect();
        for var in self.used_columns(note).into_iter().filter(|&var| text.analysis.graph.key_type(var).is_some()) {
            let column =
                Column { type_oid: catalog.base_type(text.analysis.graph.typing(var).oid), ..Column::text("") };
            let (Some(name), Ok(transport)) =
                (note.column_name(table, var).map(quote::name), Transport::new(&[column], catalog))
            else {
                continue;
            };
            let (from, most) = (text.slice(table.span), MOST_FILTER_VALUES + 1);
            let sql = format!("SELECT {name} FROM {from} WHERE {name} IS NOT NULL{filters} LIMIT {most}");
            let input = Input::new(sql.clone(), text.analysis.footprint(table.name_span), transport, Size::Sample);
            self.drafts.push(Draft { input, in_place: sql, provides: vec![Some(var)], filterable: None });
        }
    }

    /// The number of a parameter that holds a subquery's rows, among which the column's value must be.
    fn bounding_array(&self, var: Var) -> Option<usize> {
        let added = |keys: &Keys| match keys {
            Keys::Value(Value { source: Source::Parameter(at), form: Form::Array }) => {
                (*at >= self.planner.context.parameter_types.len()).then_some(at + 1)
            }
            _ => None,
        };
        match &self.text.analysis.graph.keys(var) {
            Keys::AllOf(conditions) => conditions.iter().find_map(added),
            keys => added(keys),
        }
    }

    fn used_columns(&self, note: &TableNote) -> Vec<Var> {
        let is_in_filter = |at: usize| {
            let after = note.filters.partition_point(|filter| filter.start <= at);
            note.filters[..after].last().is_some_and(|filter| at < filter.end)
        };
        let uses = self.text.analysis.notes.uses_of(&note.vars).filter(|used| !is_in_filter(used.span.start));
        let mut columns: Vec<Var> = uses.filter_map(|used| used.var).collect();
        columns.dedup();
        columns
    }

    fn refuse_system_columns(&self, table: &Table, note: &TableNote) -> Result<()> {
        let statement = self.text.statement();
        let unlisted = self.text.analysis.notes.unlisted_uses().filter(|used| used.level == note.level);
        let mut names = unlisted
            .filter(|used| !self.is_moved[used.span.start])
            .filter_map(|used| statement.name(used.span.end - 1));
        match names.find(|name| SYSTEM_COLUMNS.contains(&&**name)) {
            Some(name) => Err(Error::refused(
                format!(
                    "system column {name} cannot be used where rows of \"{}\" are moved between shards",
                    table.name.name
                ),
                "Use the table's primary key.",
            )),
            None => Ok(()),
        }
    }
}
