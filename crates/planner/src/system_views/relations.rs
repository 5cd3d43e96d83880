//! Stand-ins for system catalogs and statistics views: subqueries with the same columns.

use super::{FACT, Fact, Finder, StandIn, json, totals};
use crate::ddl::introspection::{mentions, subquery, system_columns};
use shardwire_base::type_oid;
use shardwire_catalog::{Relation, RelationKind, SYSTEM_SCHEMA, TableColumn};
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

const ESTIMATES: [&str; 3] = ["reltuples", "relpages", "relallvisible"];
const AFTER_GROUP_BY: &str = "having window order limit offset fetch union intersect except";
const OWN_DATABASE: &str = "(SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())";

/// A select list and what follows it, with the fact that it reads.
type Rows = (String, Option<Fact>);

impl Finder<'_> {
    pub(super) fn relation(&self, at: usize) -> Option<Vec<StandIn>> {
        let (statement, (span, schema)) = (self.statement, self.qualified(at));
        let relation =
            self.context.catalog.relation(schema.as_deref(), &statement.name(at)?, self.context.search_path)?;
        let before = span.start.wrapping_sub(1);
        let is_row = statement.is_symbol(at + 1, ")") && !statement.is_any(before, "from join table");
        if is_row || statement.is_symbol(at + 1, "(") || statement.is_word(before.wrapping_sub(1), "delete") {
            return None;
        }
        let (rows, fact) = match (&relation.kind, relation.name.as_str()) {
            (RelationKind::View { .. }, "pg_stat_statements") if self.has_several_shards() => statements(relation),
            (RelationKind::System, _) => self.system_rows(relation, span)?,
            _ => return None,
        };
        if statement.is_word(before, "table") {
            return Some(vec![StandIn { span: Span::new(before, span.end), sql: format!("SELECT {rows}"), fact }]);
        }
        let (span, sql) = subquery(statement, span, &rows)?;
        Some([StandIn { span, sql, fact }].into_iter().chain(self.groupings(relation, span)).collect())
    }

    /// Whether the token has the name or the alias of the relation at `span`, and qualifies a column.
    fn qualifies(&self, at: usize, span: Span) -> bool {
        let statement = self.statement;
        let alias = span.end + usize::from(statement.is_word(span.end, "as"));
        statement.is_symbol(at + 1, ".")
            && [span.end - 1, alias].iter().any(|&own| statement.name(own) == statement.name(at))
    }

    /// A query that groups by a catalog's `oid` may use its other columns. A subquery has no primary key, so those are
    /// added to the `GROUP BY`.
    fn groupings(&self, relation: &Relation, span: Span) -> Vec<StandIn> {
        let (statement, mut found, mut is_in_list) = (self.statement, Vec::new(), false);
        for at in span.end..statement.tokens.len() {
            let starts_item = statement.is_word(at - 1, "by") || statement.is_symbol(at - 1, ",");
            is_in_list |= statement.is_word(at - 1, "by") && statement.is_word(at.wrapping_sub(2), "group");
            is_in_list &=
                !statement.is_symbol(at, "(") && !statement.is_symbol(at, ")") && !statement.is_any(at, AFTER_GROUP_BY);
            if is_in_list && starts_item && self.qualifies(at, span) && statement.is_word(at + 2, "oid") {
                let used = relation.columns.iter().filter(|column| mentions(statement, &column.name));
                let sql = used.map(|column| format!("{}.{},", statement.spelling(at), column.name)).collect();
                found.push(StandIn { span: Span::new(at, at), sql, fact: None });
            }
        }
        found
    }

    fn system_rows(&self, relation: &Relation, span: Span) -> Option<Rows> {
        let name = relation.name.as_str();
        let counts_by_relation = ["pg_stat_", "pg_statio_"].iter().any(|start| name.starts_with(start))
            && ["_tables", "_indexes"].iter().any(|end| name.ends_with(end));
        match name {
            "pg_database" => {
                let rows = format!(
                    "{}listed.* FROM pg_catalog.pg_database own, pg_catalog.jsonb_array_elements({}) item, \
                     pg_catalog.jsonb_populate_record(own, item) listed WHERE own.datname = pg_catalog.current_database()",
                    system_columns(self.statement),
                    json()
                );
                Some((rows, Some(Fact::Databases { with_sizes: false })))
            }
            "pg_stat_activity" => Some((format!("* FROM {}", records(relation)), Some(Fact::Activity))),
            _ if counts_by_relation => self.has_several_shards().then(|| self.counts(relation)),
            _ => self.with_own_values(relation, span),
        }
    }

    /// The shard's own rows, with other values in those columns that the statement may read.
    fn with_own_values(&self, relation: &Relation, span: Span) -> Option<Rows> {
        let (mut fact, mut is_changed) = (None, false);
        let mut columns = Vec::new();
        for column in &relation.columns {
            let name = quote::name(&column.name);
            let value = self.value(relation, column).filter(|_| self.may_read(span, &column.name));
            columns.push(value.map_or(name.clone(), |(value, needed)| {
                (fact, is_changed) = (needed.or(fact.take()), true);
                format!("CAST({value} AS {}) AS {name}", column.type_name)
            }));
        }
        let system = if relation.name == "pg_class" { system_columns(self.statement) } else { String::new() };
        is_changed.then(|| (format!("{system}{} FROM {}.{}", columns.join(", "), relation.schema, relation.name), fact))
    }

    fn value(&self, relation: &Relation, column: &TableColumn) -> Option<(String, Option<Fact>)> {
        let (name, in_catalog) = (column.name.as_str(), relation.schema == SYSTEM_SCHEMA);
        let renamed = |to: &str| {
            let (name, to) = (quote::name(name), quote::literal(to));
            (format!("CASE WHEN {name} = pg_catalog.current_database() THEN {to} ELSE {name} END"), None)
        };
        if relation.name == "pg_class" && ESTIMATES.contains(&name) && self.has_several_shards() {
            let value =
                format!("coalesce(({} -> oid::pg_catalog.text ->> '{name}')::pg_catalog.float8, {name})", totals());
            Some((value, Some(Fact::from_each(format!("SELECT shardwire.estimates({})", self.sharded_tables())))))
        } else if in_catalog && name == "pid" {
            let holder = "CASE WHEN pid = pg_catalog.pg_backend_pid() THEN 'own' ELSE pid::pg_catalog.text END";
            Some((format!("coalesce(({} ->> {holder})::pg_catalog.int4, pid)", json()), Some(Fact::Holders)))
        } else if in_catalog && matches!(name, "datname" | "database") && column.type_name == "name" {
            Some(renamed(self.names?.configured))
        } else if !in_catalog && (name.ends_with("_catalog") || name == "catalog_name") {
            Some(renamed(self.names?.asked))
        } else {
            None
        }
    }

    /// Whether the statement names the column, or selects all columns of the relation at `span`.
    fn may_read(&self, span: Span, column: &str) -> bool {
        let statement = self.statement;
        let is_own_star = |at: usize| self.qualifies(at, span) && statement.is_symbol(at + 2, "*");
        mentions(statement, column)
            || statement.is_symbol(span.start.wrapping_sub(2), "*")
            || statement.is_word(span.start.wrapping_sub(1), "table")
            || (0..statement.tokens.len()).any(is_own_star)
    }

    /// A view such as `pg_stat_user_tables`, added up over the shards. Every copy of a reference table has had the same
    /// writes, so only its reads are added.
    fn counts(&self, view: &Relation) -> Rows {
        let is_oid = |column: &&TableColumn| column.type_oid == type_oid::OID;
        let is_read = |name: &str| ["_scan", "_read", "_fetch", "_hit"].iter().any(|end| name.ends_with(end));
        let is_write = |column: &&TableColumn| column.type_name != "name" && !is_read(&column.name);
        let list = |columns: Vec<&TableColumn>| columns.iter().map(|it| &*it.name).collect::<Vec<_>>().join(",");
        let (oids, writes) =
            (list(view.columns.iter().filter(is_oid).collect()), list(view.columns.iter().filter(is_write).collect()));
        let ask = |row: &str| {
            format!("SELECT pg_catalog.jsonb_agg({row}) FROM {} own WHERE schemaname <> 'shardwire'", view.sql())
        };
        let others = ask(&format!(
            "pg_catalog.to_jsonb(own) - CAST(CASE WHEN schemaname || '.' || relname = ANY ({}) THEN '{{{oids}}}' \
             ELSE '{{{writes}}}' END AS pg_catalog.text[])",
            self.sharded_tables()
        ));
        let column = |TableColumn { name, type_name, type_oid, .. }: &TableColumn| match *type_oid {
            _ if type_name == "name" => name.clone(),
            type_oid::OID | type_oid::TIMESTAMPTZ => format!("pg_catalog.max({name}) AS {name}"),
            _ => format!("CAST(pg_catalog.sum({name}) AS {type_name}) AS {name}"),
        };
        let rows = format!(
            "{} FROM {} GROUP BY {} HAVING pg_catalog.max(relid) IS NOT NULL",
            view.columns.iter().map(column).collect::<Vec<_>>().join(", "),
            records(view),
            list(view.columns.iter().filter(|column| column.type_name == "name").collect()),
        );
        (rows, Some(Fact::FromShards { home: ask("own"), others }))
    }
}

/// SQL for the rows of a fact that is an array of this relation's rows.
fn records(relation: &Relation) -> String {
    format!("pg_catalog.jsonb_populate_recordset(NULL::{}, {FACT}::pg_catalog.jsonb)", relation.sql())
}

/// `pg_stat_statements`, added up by role and text. A statement's `queryid` differs between shards.
fn statements(view: &Relation) -> Rows {
    let column = |TableColumn { name, type_name, .. }: &TableColumn| {
        let (function, measure) = name.split_once('_').unwrap_or_default();
        let count = if measure == "plan_time" { "own.plans" } else { "own.calls" };
        let mean_of = |value: &str| format!("pg_catalog.sum({count} * {value}) / greatest(pg_catalog.sum({count}), 1)");
        let mean = mean_of(&format!("own.mean_{measure}"));
        let value = match (name.as_str(), function) {
            ("userid", _) => "role.oid".to_owned(),
            ("dbid", _) => OWN_DATABASE.to_owned(),
            ("query" | "toplevel", _) => format!("own.{name}"),
            ("queryid", _) => "(pg_catalog.array_agg(own.queryid ORDER BY number))[1]".to_owned(),
            (_, "min" | "max") => format!("pg_catalog.{function}(own.{name})"),
            (_, "stats" | "minmax") => format!("pg_catalog.min(own.{name})"),
            (_, "mean") => mean,
            (_, "stddev") => {
                let squares = mean_of(&format!("(own.{name} ^ 2 + own.mean_{measure} ^ 2)"));
                format!("pg_catalog.sqrt(greatest({squares} - ({mean}) ^ 2, 0))")
            }
            _ => format!("pg_catalog.sum(own.{})", quote::name(name)),
        };
        format!("CAST({value} AS {type_name}) AS {}", quote::name(name))
    };
    let level = if view.columns.iter().any(|column| column.name == "toplevel") { ", own.toplevel" } else { "" };
    let rows = format!(
        "{} FROM pg_catalog.jsonb_array_elements({FACT}::pg_catalog.jsonb) WITH ORDINALITY listed (item, number) \
         CROSS JOIN pg_catalog.jsonb_populate_record(NULL::{}, item) own \
         LEFT JOIN pg_catalog.pg_roles role ON rolname = item ->> 'role' GROUP BY role.oid, own.query{level}",
        view.columns.iter().map(column).collect::<Vec<_>>().join(", "),
        view.sql()
    );
    let ask = format!(
        "SELECT pg_catalog.jsonb_agg(pg_catalog.to_jsonb(own) || pg_catalog.jsonb_build_object('role', \
         pg_catalog.pg_get_userbyid(userid))) FROM {} own WHERE dbid = {OWN_DATABASE}",
        view.sql()
    );
    (rows, Some(Fact::from_each(ask)))
}
