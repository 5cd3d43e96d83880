//! Makes a query with a join to a unique column check, under its own snapshot, that its shard has all the joined rows.
//!
//! ```sql
//! SELECT * FROM (SELECT .. FROM tasks t JOIN projects p ON p.id = t.project WHERE t.org = 1) query
//! WHERE (SELECT shardwire.expect_rows(NOT EXISTS (<a project of the tasks of org 1 that is not here>)))
//! ```
//!
//! Postgres evaluates that condition once, before any of the query. If it is false, the function sends a notice.

use super::anchors::{Anchor, Anchored, Join};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

/// The SQLSTATE of that notice.
pub const ROW_IS_ELSEWHERE: &str = "SW002";

/// SQL, in which the client's conditions are left as tokens since their literals vary.
#[derive(Clone, Debug, Default)]
pub struct Guard(Vec<(String, Span)>);

impl Guard {
    /// `None` if the check would have to read a whole table.
    pub(super) fn of(tables: &[Anchored], statement: &Statement) -> Option<Self> {
        let mut guard = Self(vec![("SELECT * FROM (".into(), Span::new(0, statement.tokens.len()))]);
        guard.text(") query WHERE (SELECT shardwire.expect_rows(true");
        for table in tables {
            let Anchor::UniqueJoin(join) = table.anchor else { continue };
            guard.text(" AND NOT EXISTS (SELECT FROM (");
            guard.values(join, tables, statement)?;
            guard.text(&format!(
                ") wanted (value) WHERE wanted.value IS NOT NULL \
                 AND NOT EXISTS (SELECT FROM {} found WHERE found.{} = wanted.value))",
                table.note.relation.sql(),
                column(table, join.own_column)?
            ));
        }
        guard.text("))");
        Some(guard)
    }

    /// Expects no rows from these subqueries. Each is checked before the condition that starts at the given token.
    pub(super) fn before_conditions(conditions: &[(usize, Span)], statement: &Statement) -> Self {
        let (mut parts, mut text, mut copied) = (Vec::new(), "", 0);
        for &(start, rows) in conditions {
            parts.push((text.into(), Span::new(copied, start)));
            parts.push((" (SELECT shardwire.expect_rows(NOT EXISTS (".into(), rows));
            (text, copied) = ("))) AND ", start);
        }
        parts.push((text.into(), Span::new(copied, statement.tokens.len())));
        Self(parts)
    }

    pub fn apply(&self, statement: &Statement) -> String {
        self.0.iter().flat_map(|(text, tokens)| [text.as_str(), statement.slice(tokens.range())]).collect()
    }

    /// How many characters stand before the client's text, if that is in one piece.
    pub fn offset(&self) -> Option<usize> {
        self.0.first().map(|(text, _)| text.len()).filter(|&length| length > 0)
    }

    pub(super) fn weight(&self) -> usize {
        self.0.iter().map(|part| size_of_val(part) + part.0.len()).sum()
    }

    /// Adds a query for at least the values that the joined column has in the rows that matter.
    fn values(&mut self, join: Join, tables: &[Anchored], statement: &Statement) -> Option<()> {
        let table = tables.get(join.table)?;
        let alias = table.alias.map(quote::name).unwrap_or_default();
        self.text(&format!(
            "SELECT {} FROM {} {alias} WHERE true",
            column(table, join.column)?,
            table.note.relation.sql()
        ));
        // A subquery may read a `WITH` query, which is out of scope here.
        let has_query = |filter: &Span| filter.range().any(|at| statement.is_any(at, "select table"));
        let filters: Vec<Span> = table.note.filters.iter().copied().filter(|filter| !has_query(filter)).collect();
        for &filter in &filters {
            self.0.push((" AND (".into(), filter));
            self.text(")");
        }
        let (Anchor::KeyJoin(earlier) | Anchor::UniqueJoin(earlier)) = table.anchor else {
            return (!filters.is_empty()).then_some(());
        };
        self.text(&format!(" AND {} IN (", column(table, earlier.own_column)?));
        self.values(earlier, tables, statement)?;
        self.text(")");
        Some(())
    }

    fn text(&mut self, sql: &str) {
        self.0.push((sql.into(), Span::default()));
    }
}

fn column(table: &Anchored, position: usize) -> Option<String> {
    Some(quote::name(&table.note.relation.columns.get(position)?.name))
}
