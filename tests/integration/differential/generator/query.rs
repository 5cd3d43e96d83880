//! Whole queries. Output columns are named `c0`, `c1` and so on, and an order covers all of them.

use rand::seq::SliceRandom;

use super::Generator;
use super::expression::Value;
use super::from::Scope;
use super::tables::Type::{self, Inexact, Int, Key, Text};

#[derive(Clone)]
pub struct Query {
    pub sql: String,
    pub kinds: Vec<Type>,
}

impl Query {
    pub fn select(modifier: &str, outputs: &[Value], rest: &str) -> Self {
        let items: Vec<_> = outputs.iter().enumerate().map(|(i, value)| format!("{} AS c{i}", value.sql)).collect();
        let kinds = outputs.iter().map(|value| value.kind).collect();
        Self { sql: format!("SELECT {modifier}{} {rest}", items.join(", ")), kinds }
    }
}

const SET_OPERATIONS: [&str; 7] =
    ["UNION", "UNION ALL", "UNION ALL", "INTERSECT", "INTERSECT ALL", "EXCEPT", "EXCEPT ALL"];

impl Generator {
    pub(super) fn top_level(&mut self) -> String {
        let query = match self.below(40) {
            0..=2 if self.ctes.is_empty() => self.common_table(),
            3 if self.ctes.is_empty() => self.recursive(),
            4..=6 => return self.hidden_order(),
            7 | 8 => return self.distinct_on().sql,
            9 => return self.with_ties(),
            10 => return self.locking(),
            _ => self.unordered(true),
        };
        match self.below(3) {
            0 => query.sql,
            1 => self.ordered(query).sql,
            _ => self.limited(query).sql,
        }
    }

    /// CTEs that any later part of the statement may read, each other included.
    pub(super) fn with_clause(&mut self) -> String {
        let define = |g: &mut Self| {
            g.subqueries += g.below(2);
            let (Query { sql, kinds }, name) = (g.derived_query(), g.alias());
            let materialized = g.pick(&["", "", "", "MATERIALIZED ", "NOT MATERIALIZED "]);
            g.ctes.push(Query { sql: name.clone(), kinds });
            format!("{name} AS {materialized}({sql})")
        };
        let definitions = self.some(3, define);
        self.subqueries += 1;
        format!("WITH {} ", definitions.join(", "))
    }

    pub(super) fn derived_query(&mut self) -> Query {
        if self.may_nest(10) {
            let outer = self.ctes.len();
            let (with, query) = (self.with_clause(), self.query_without_ctes());
            self.ctes.truncate(outer);
            return Query { sql: with + &query.sql, ..query };
        }
        self.query_without_ctes()
    }

    fn query_without_ctes(&mut self) -> Query {
        if self.chance(10) {
            return self.distinct_on();
        }
        let query = self.unordered(false);
        if self.chance(30) { self.limited(query) } else { query }
    }

    fn unordered(&mut self, is_top: bool) -> Query {
        if self.chance(10) {
            return self.set_operation();
        }
        let (sources, scope) = self.joined_sources();
        self.select_from(&sources, &scope, is_top)
    }

    fn select_from(&mut self, sources: &str, scope: &Scope, is_top: bool) -> Query {
        let rest = self.filtered(sources, scope);
        if self.chance(45) {
            return self.grouped(&rest, scope, is_top);
        }
        let mut outputs = self.some(4, |g| g.value(scope));
        if self.chance(20) {
            outputs.push(self.window(scope));
        }
        if self.may_nest(20) {
            outputs.push(self.scalar_subquery(scope));
        }
        Query::select(if self.chance(15) { "DISTINCT " } else { "" }, &outputs, &rest)
    }

    fn rows(&mut self) -> (String, Scope) {
        let (sources, scope) = self.joined_sources();
        (self.filtered(&sources, &scope), scope)
    }

    fn set_operation(&mut self) -> Query {
        let (rest, scope) = self.rows();
        let Query { mut sql, kinds } = Query::select("", &self.some(2, |g| g.value(&scope)), &rest);
        for _ in 0..self.pick(&[1, 1, 1, 2]) {
            let (rest, scope) = self.filtered_table(kinds[0]);
            let outputs: Vec<_> = kinds.iter().map(|&kind| self.value_of(&scope, kind)).collect();
            let mut side = Query::select("", &outputs, &rest);
            if self.chance(15) {
                side = self.limited(side);
            }
            sql = format!("{sql} {} ({})", self.pick(&SET_OPERATIONS), side.sql);
        }
        Query { sql, kinds }
    }

    fn common_table(&mut self) -> Query {
        let (body, name) = (self.derived_query(), self.alias());
        let mut sources = name.clone();
        if self.chance(30) {
            let again = self.alias();
            sources += &format!(" JOIN (SELECT DISTINCT c0 FROM {name}) {again} ON {name}.c0 = {again}.c0");
        }
        let Query { sql, kinds } = self.select_from(&sources, &Scope::of_query(&body, &name), true);
        let materialized = self.pick(&["", "", "MATERIALIZED ", "NOT MATERIALIZED "]);
        Query { sql: format!("WITH {name} AS {materialized}({}) {sql}", body.sql), kinds }
    }

    /// Walks down from some tickets to their children, within a key or across keys.
    fn recursive(&mut self) -> Query {
        let start = format!("SELECT shard_key, id, 0 FROM tickets WHERE id <= {}", 1 + self.below(5));
        let link = self.pick(&["child.parent_key", "child.parent_key", "child.shard_key"]);
        let step = format!(
            "SELECT child.shard_key, child.id, c2 + 1 FROM tickets child JOIN tree ON {link} = c0 AND parent_id = c1"
        );
        let sql = format!("{start} {} {step}", self.pick(&["UNION", "UNION ALL"]));
        let body = Query { sql, kinds: vec![Key, Int, Int] };
        let Query { sql, kinds } = self.select_from("tree", &Scope::of_query(&body, "tree"), true);
        Query { sql: format!("WITH RECURSIVE tree (c0, c1, c2) AS ({}) {sql}", body.sql), kinds }
    }

    fn distinct_on(&mut self) -> Query {
        let (rest, scope) = self.rows();
        let key = self.value(&scope).sql;
        let Query { sql, kinds } =
            Query::select(&format!("DISTINCT ON ({key}) "), &self.some(3, |g| g.value(&scope)), &rest);
        let sql = format!("{sql} ORDER BY {key}{}, {}", self.direction(), self.total_order(&kinds));
        Query { sql: sql + &self.maybe(30, Self::limit), kinds }
    }

    /// Sorts first by something that is not shown.
    fn hidden_order(&mut self) -> String {
        let (rest, scope) = self.rows();
        let Query { sql, kinds } = Query::select("", &self.some(3, |g| g.value(&scope)), &rest);
        let first = self.value(&scope);
        let collation =
            if first.kind == Text { self.pick(&["", r#" COLLATE "C""#, r#" COLLATE "sv-x-icu""#]) } else { "" };
        let order = format!("{}{collation}{}, {}", first.sql, self.direction(), self.total_order(&kinds));
        format!("{sql} ORDER BY {order}{}", self.maybe(70, Self::limit))
    }

    fn with_ties(&mut self) -> String {
        let (rest, scope) = self.rows();
        let query = Query::select("", &self.some(2, |g| g.value(&scope)), &rest);
        format!("{} FETCH FIRST {} ROWS WITH TIES", self.ordered(query).sql, 1 + self.below(8))
    }

    fn locking(&mut self) -> String {
        let query = Query { sql: "SELECT priority AS c0, id AS c1 FROM tickets".to_owned(), kinds: vec![Int, Int] };
        let lock = self.pick(&["UPDATE", "NO KEY UPDATE", "SHARE", "KEY SHARE"]);
        format!("{} FOR {lock}{}", self.limited(query).sql, self.pick(&["", " SKIP LOCKED", " NOWAIT"]))
    }

    fn ordered(&mut self, Query { sql, kinds }: Query) -> Query {
        let order = self.total_order(&kinds);
        // With nothing exact to sort by, there is one row at most.
        Query { sql: if order.is_empty() { sql } else { format!("{sql} ORDER BY {order}") }, kinds }
    }

    pub(super) fn limited(&mut self, query: Query) -> Query {
        let Query { sql, kinds } = self.ordered(query);
        Query { sql: sql + &self.limit(), kinds }
    }

    fn limit(&mut self) -> String {
        let offset = self.maybe(30, |g| format!(" OFFSET {}", g.pick(&[0, 1, 2, 5, 20])));
        format!(" LIMIT {}{offset}", self.pick(&["0", "1", "1", "2", "3", "3", "5", "5", "10", "10", "40", "ALL"]))
    }

    fn total_order(&mut self, kinds: &[Type]) -> String {
        let mut positions: Vec<_> = (0..kinds.len()).filter(|&position| kinds[position] != Inexact).collect();
        positions.shuffle(&mut self.random);
        let terms = positions.into_iter().map(|position| {
            let name = if self.chance(50) { format!("c{position}") } else { (position + 1).to_string() };
            name + self.direction()
        });
        terms.collect::<Vec<_>>().join(", ")
    }

    pub(super) fn direction(&mut self) -> &'static str {
        self.pick(&["", "", "", " DESC", " DESC", " NULLS FIRST", " DESC NULLS LAST"])
    }
}
