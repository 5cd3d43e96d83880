//! Moves the reading of a table to the front of a statement, as a `WITH` query of its own.
//!
//! That is for a table which an earlier query changes, since all must see it as it was, and for a temporary table,
//! which the other shards cannot even name.

use super::changed::{Changed, tables_in};
use super::parts::Parts;
use super::stages::Schedule;
use super::text::{Parsed, list};
use crate::bind::{Analysis, SYSTEM_COLUMNS, TableNote};
use crate::splice::Edits;
use shardwire_catalog::Catalog;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

/// What may follow a table that has no alias.
const NO_ALIAS: &str = "where join inner left right full cross natural on using group having window order limit \
    offset fetch for union intersect except returning";

/// `None` if no table has to be read first, or none can be.
pub(super) fn rewrite(parts: &Parts, schedule: &Schedule, catalog: &Catalog) -> Option<String> {
    let Parts { parsed, analysis, .. } = *parts;
    let (mut changed, mut edits, mut definitions) = (Vec::<Changed>::new(), Edits::default(), Vec::new());
    for group in schedule {
        for part in group.iter().map(|&at| &parts.list[at]) {
            let locks_rows = analysis.notes.locking.iter().any(|at| part.span.range().contains(at));
            let target = part.write.as_ref().map(|write| write.change.target.name_span.start);
            // The source of an insert is a read of its own.
            let source = part.write.as_ref().filter(|write| write.key.is_some()).map(|write| write.source_span());
            for at in part.span.range().filter(|&at| !locks_rows && Some(at) != target) {
                let Some(note) = analysis.notes.tables.get(&at) else { continue };
                let mut tables = tables_in(analysis, Span::new(at, at + 1));
                let is_changed = tables.any(|(_, table)| changed.iter().any(|earlier| earlier.shows_in(table)));
                let runs_on_shards = source.is_some_and(|source| !source.range().contains(&at));
                if is_changed || runs_on_shards && note.relation.is_temporary() {
                    let name = format!("shardwire_ahead_{at}");
                    let query = read_ahead(parsed, analysis, (at, note), &name, &mut edits);
                    definitions.extend(query.map(|query| format!("{name} AS ({query})")));
                }
            }
        }
        changed.extend(parts.writes(group).map(|write| Changed::by(write, catalog)));
    }
    if definitions.is_empty() {
        return None;
    }
    match parsed.query.with.as_ref().and_then(|with| with.ctes.first()) {
        Some(first) => edits.insert(first.span.start, format!("{},", list(definitions))),
        None => edits.insert(0, format!("WITH {}", list(definitions))),
    }
    Some(edits.apply(&parsed.statement()))
}

/// Puts `name` in the table's place, and returns a query for the rows and columns that the statement uses.
fn read_ahead(
    parsed: &Parsed,
    analysis: &Analysis,
    (at, note): (usize, &TableNote),
    name: &str,
    edits: &mut Edits,
) -> Option<String> {
    const TABLE_AND_COLUMN: usize = 3;
    let (statement, notes) = (parsed.statement(), &analysis.notes);
    let (table, after) = statement.qualified_name(statement.skip(at, "only"))?;
    let name_end = after + usize::from(statement.is_symbol(after, "*"));
    let has_alias = statement.name(name_end).is_some() && !statement.is_any(name_end, NO_ALIAS);
    let end = if has_alias { statement.skip(name_end, "as") + 1 } else { name_end };
    let is_system = |end: usize| statement.name(end.wrapping_sub(1)).is_some_and(|it| SYSTEM_COLUMNS.contains(&&*it));
    let needs_the_table = statement.is_symbol(end, "(")
        || (name_end..=end).any(|at| statement.is_word(at, "tablesample"))
        || notes.unlisted_uses().any(|used| used.level == note.level && is_system(used.span.end))
        || notes.uses_of(&note.vars).any(|used| used.span.range().len() > TABLE_AND_COLUMN);
    if needs_the_table {
        return None;
    }
    let mut used: Vec<_> = notes.uses_of(&note.vars).filter_map(|used| Some(used.var?.0 - note.vars.start.0)).collect();
    used.dedup();
    let columns = used.iter().filter_map(|&at| Some(quote::name(&note.relation.columns.get(at)?.name)));
    let columns = if used.is_empty() { "true AS shardwire_row".into() } else { list(columns) };
    let stands_alone = |filter: &&Span| notes.cte_uses_in(**filter).is_empty();
    let filters: String =
        note.filters.iter().filter(stands_alone).map(|&filter| format!(" AND ({})", parsed.text(filter))).collect();
    let keeps_name = !has_alias && !statement.is_word(at.wrapping_sub(1), "table");
    let replacement = if keeps_name { format!("{name} AS {}", quote::name(&table.name)) } else { name.into() };
    edits.replace(Span::new(at, name_end), replacement);
    Some(format!("SELECT {columns} FROM {} WHERE true{filters}", parsed.between(at, end)))
}
