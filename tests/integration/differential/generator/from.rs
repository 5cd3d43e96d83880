//! `FROM` clauses: tables, derived tables and joins, kept small enough to answer at once.

use super::Generator;
use super::expression::Value;
use super::query::Query;
use super::tables::{LINKS, TABLES, Table, Type};

#[derive(Clone, Default)]
pub struct Scope {
    pub columns: Vec<Value>,
    /// Rows that agree on these agree on everything.
    pub identity: Vec<Value>,
    /// The name and the alias of each table.
    tables: Vec<(&'static str, String)>,
}

impl Scope {
    pub fn of_query(query: &Query, alias: &str) -> Self {
        let column = |(index, &kind)| Value { sql: format!("{alias}.c{index}"), kind };
        let columns: Vec<_> = query.kinds.iter().enumerate().map(column).collect();
        Self { identity: columns.clone(), columns, tables: Vec::new() }
    }

    fn extend(&mut self, other: Self) {
        self.columns.extend(other.columns);
        self.identity.extend(other.identity);
        self.tables.extend(other.tables);
    }
}

const JOINS: [&str; 7] = ["JOIN", "JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"];

impl Generator {
    /// A table or a derived table, joined to up to two more.
    pub(super) fn joined_sources(&mut self) -> (String, Scope) {
        let (mut sql, mut scope) = self.source();
        for position in 0..self.pick(&[0, 0, 0, 1, 1, 2]) {
            let (join, other) = match self.below(10) {
                0..=2 if position == 0 => self.arbitrary_join(&scope),
                3 if self.may_nest(100) => self.lateral_join(&scope),
                _ => self.linked_join(&scope),
            };
            sql = format!("{sql} {join}");
            scope.extend(other);
        }
        (sql, scope)
    }

    fn source(&mut self) -> (String, Scope) {
        if !self.may_nest(25) {
            return self.any_cte(|_| true).unwrap_or_else(|| self.any_table(|_| true));
        }
        let (query, alias) = (self.derived_query(), self.alias());
        (format!("({}) {alias}", query.sql), Scope::of_query(&query, &alias))
    }

    /// Half of the time, one of the CTEs in scope whose columns fit.
    fn any_cte(&mut self, fits: impl Fn(&[Type]) -> bool) -> Option<(String, Scope)> {
        let fitting: Vec<Query> = self.ctes.iter().filter(|cte| fits(&cte.kinds)).cloned().collect();
        let cte = (!fitting.is_empty() && self.chance(50)).then(|| self.pick(&fitting))?;
        let alias = self.alias();
        Some((format!("{} {alias}", cte.sql), Scope::of_query(&cte, &alias)))
    }

    pub(super) fn any_table(&mut self, fits: impl Fn(&Table) -> bool) -> (String, Scope) {
        let table = self.pick(&TABLES.iter().filter(|table| fits(table)).collect::<Vec<_>>());
        let alias = self.alias();
        let column = |&(name, kind)| Value { sql: format!("{alias}.{name}"), kind };
        let columns: Vec<_> = table.columns.iter().map(column).collect();
        let identity = columns[..table.identity].to_vec();
        (format!("{} {alias}", table.name), Scope { columns, identity, tables: vec![(table.name, alias)] })
    }

    /// Another table, and a condition that matches few of its rows to each row of the scope.
    fn linked_table(&mut self, scope: &Scope) -> (String, Scope, String) {
        let has_key = |kinds: &[Type]| kinds.contains(&Type::Key) || kinds.contains(&Type::Shop);
        if let Some((sql, other)) = self.any_cte(has_key) {
            let condition = self.equality(scope, &other);
            return (sql, other, condition);
        }
        let mut links = Vec::new();
        for (name, alias) in &scope.tables {
            for &(a, b, condition) in LINKS {
                links.extend((a == *name).then(|| (b, condition.replace("{a}", alias).replace("{b}", "{}"))));
                links.extend((b == *name).then(|| (a, condition.replace("{b}", alias).replace("{a}", "{}"))));
            }
        }
        if links.is_empty() {
            let (sql, other) = self.any_table(|table| table.columns.len() < 6);
            let condition = self.equality(scope, &other);
            return (sql, other, condition);
        }
        let (name, condition) = self.pick(&links);
        let (sql, other) = self.any_table(|table| table.name == name);
        let condition = condition.replace("{}", &other.tables[0].1);
        (sql, other, condition)
    }

    fn equality(&mut self, left: &Scope, right: &Scope) -> String {
        let kinds: Vec<_> = right.columns.iter().map(|column| column.kind).collect();
        let preferred = [Type::Key, Type::Shop].into_iter().filter(|kind| kinds.contains(kind)).collect::<Vec<_>>();
        let key = if self.chance(50) { self.column_of(left, &preferred) } else { None };
        match key.or_else(|| self.column_of(left, &kinds)) {
            Some(column) => format!("{} = {}", column.sql, self.value_of(right, column.kind).sql),
            None => format!("{}::text = {}::text", self.column(left).sql, self.column(right).sql),
        }
    }

    fn linked_join(&mut self, scope: &Scope) -> (String, Scope) {
        let (sql, other, condition) = self.linked_table(scope);
        self.join(scope, (sql, other), &condition)
    }

    fn arbitrary_join(&mut self, scope: &Scope) -> (String, Scope) {
        if self.chance(15) {
            let (sql, other) = self.any_table(|table| matches!(table.name, "regions" | "notices" | "readings"));
            return (format!("CROSS JOIN {sql}"), other);
        }
        let (sql, other) = self.source();
        let condition = self.equality(scope, &other);
        self.join(scope, (sql, other), &condition)
    }

    fn join(&mut self, scope: &Scope, (sql, other): (String, Scope), condition: &str) -> (String, Scope) {
        let kind = self.pick(&JOINS);
        let side = self.pick(&[scope, &other]);
        // Postgres can plan a full join only on equalities.
        let more = self.maybe(if kind == "FULL JOIN" { 0 } else { 25 }, |g| format!(" AND {}", g.condition(side)));
        (format!("{kind} {sql} ON {condition}{more}"), other)
    }

    fn lateral_join(&mut self, scope: &Scope) -> (String, Scope) {
        let (rest, inner) = self.correlated(scope);
        let query = if self.chance(50) {
            Query::select("", &self.some(2, |g| g.exact_aggregate(&inner)), &rest)
        } else {
            let query = Query::select("", &self.some(3, |g| g.value(&inner)), &rest);
            self.limited(query)
        };
        let (kind, alias) = (self.pick(&["JOIN", "LEFT JOIN"]), self.alias());
        (format!("{kind} LATERAL ({}) {alias} ON true", query.sql), Scope::of_query(&query, &alias))
    }

    /// The `FROM` and `WHERE` of a subquery that refers to the outer row.
    pub(super) fn correlated(&mut self, outer: &Scope) -> (String, Scope) {
        let (sql, inner, condition) = self.linked_table(outer);
        let more = self.maybe(40, |g| format!(" AND {}", g.condition(&inner)));
        (format!("FROM {sql} WHERE {condition}{more}"), inner)
    }

    /// The `FROM` and `WHERE` of a subquery over a table that has a column of this type.
    pub(super) fn filtered_table(&mut self, kind: Type) -> (String, Scope) {
        let cte = self.any_cte(|kinds| kinds.contains(&kind));
        let (sql, scope) = cte.unwrap_or_else(|| self.any_table(|table| table.columns.iter().any(|c| c.1 == kind)));
        (self.filtered(&sql, &scope), scope)
    }

    pub(super) fn filtered(&mut self, sources: &str, scope: &Scope) -> String {
        format!("FROM {sources}{}", self.maybe(55, |g| format!(" WHERE {}", g.condition(scope))))
    }
}
