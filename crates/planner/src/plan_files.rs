//! Plans each statement in `plans/*.sql`, and compares the plans with those in the `.snap` file beside it.
//!
//! No server takes part. The planner's questions get rough answers from the binder and from [`TABLE_ROWS`], which is
//! enough to pin down its choices. Whether the plans give the right rows is tested in `tests/cases`.

use std::fmt::Write;

use crate::bind::{self, Literals};
use crate::{Answer, Arguments, Context, Destination, Probes, Question, Wanted, plan, route};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, KeyType, ShardMap};
use shardwire_base::type_oid;
use shardwire_base::wire::Column;
use shardwire_catalog::testing::Builder;
use shardwire_catalog::{Behavior, Catalog, FunctionKind, Reach, RelationKind, Tables};
use shardwire_sql::lexer::{Kind, OwnedStatement, Statement};
use shardwire_sql::parse::{self, Body, Query};

/// On each shard.
const TABLE_ROWS: [(&str, f64); 7] = [
    ("orders", 1e5),
    ("items", 4e5),
    ("customers", 1e4),
    ("reviews", 5e4),
    ("products", 200.0),
    ("countries", 50.0),
    ("notes", 100.0),
];

fn catalog() -> Catalog {
    let reading = |reads| Behavior { reach: Reach { reads, ..Reach::default() }, ..Behavior::default() };
    let view = |builder: Builder, name, columns, definition: &str| {
        builder.relation(name, columns, |view| {
            view.kind =
                RelationKind::View { definition: definition.into(), security_invoker: false, security_barrier: false };
            view.on_read = reading(Tables { sharded: true, ..Tables::default() });
        })
    };
    let builder = Builder::default()
        .sharded("orders", ColoId(0), "id", "*id int8, customer int8, state text, total numeric, placed date")
        .sharded("items", ColoId(0), "order_id", "*order_id int8, *line int4, product int4, price numeric")
        .sharded("customers", ColoId(1), "id", "*id int8, name text, country int4, tags jsonb")
        .sharded("reviews", ColoId(1), "author", "*author int8, *product int4, stars int4")
        .sharded("products", ColoId(2), "id", "*id int4, title text, weight float8")
        .reference("countries", "*id int4, label text")
        .unsharded("notes", "*id int4, customer int8, body text")
        .function("note_of", FunctionKind::Plain, reading(Tables { unsharded: true, ..Tables::default() }));
    let builder = view(
        builder,
        "open_orders",
        "id int8, customer int8",
        "SELECT id, customer FROM public.orders WHERE state = 'open'",
    );
    let builder =
        view(builder, "states", "state text, n int8", "SELECT state, count(*) AS n FROM public.orders GROUP BY state");
    let joined = "SELECT o.id, o.state, c.name FROM public.orders o JOIN public.customers c ON c.id = o.customer";
    let builder = view(builder, "named_orders", "id int8, state text, name text", joined);
    view(builder, "boss_totals", "total numeric", "SELECT sum(total) AS total FROM public.orders").build()
}

struct Cluster {
    catalog: Catalog,
    map: ShardMap,
    search_path: [String; 1],
}

impl Cluster {
    fn new() -> Self {
        Self {
            catalog: catalog(),
            map: ShardMap::even(4, &["orders", "customers", "products"]),
            search_path: ["public".into()],
        }
    }

    fn context<'a>(&'a self, parameter_types: &'a [u32]) -> Context<'a> {
        Context { catalog: &self.catalog, map: &self.map, search_path: &self.search_path, parameter_types }
    }

    fn outline(&self, sql: &str) -> Result<Vec<String>> {
        let (owned, context) = (OwnedStatement::new(sql)?, self.context(&[]));
        let statement = owned.statement();
        let (route, arguments) =
            (route(&statement, &context)?, Arguments { statement: &statement, parameters: &[], types: &[] });
        if route.destination(&arguments, &self.map) != Destination::Distributed {
            return Ok(route.outline(&arguments, &self.map).lines());
        }
        let shard = Self::new();
        let planned = plan(&statement, &context, &mut Probes::new(move |question| shard.answer(&question)))?;
        Ok(planned.root.outline(&arguments, &self.map, &|_| Vec::new()).lines())
    }

    fn answer(&self, question: &Question) -> Result<Answer> {
        let owned = OwnedStatement::new(question.sql.trim_start_matches("EXPLAIN "))?;
        let statement = owned.statement();
        let query = parse::parse(&statement).map_err(|_| Error::internal(format!("not valid: {}", question.sql)))?;
        let row = match &question.wanted {
            Wanted::Columns => {
                return Ok(Answer { columns: self.describe(&statement, &query, &question.types)?, rows: Vec::new() });
            }
            _ if question.sql.starts_with("EXPLAIN") => {
                vec![format!("Scan (cost=0..1 rows={} width=8)", estimate(&statement))]
            }
            _ if question.sql.contains("pg_collation_for") => vec!["\"default\"".into(); 16],
            // The client may become the owner of this view, but may not read its table.
            _ if question.sql.contains("boss_totals") => ["boss", "false", "true", "false"].map(String::from).into(),
            _ => ["app", "true", "true", "true"].map(String::from).into(),
        };
        Ok(Answer { columns: Vec::new(), rows: vec![row.into_iter().map(Some).collect()] })
    }

    /// A column whose type binding does not know is `numeric`.
    fn describe(&self, statement: &Statement, query: &Query, types: &[u32]) -> Result<Vec<Column>> {
        let analysis = bind::analyze(statement, query, &self.context(types), Literals::ByValue)?;
        let is_record = |at: usize| matches!(&query.body, Body::Select(select) if select.items.get(at).is_some_and(|item| matches!(item.expr.kind, parse::ExprKind::Row)));
        let column = |(at, field): (usize, &bind::Field)| {
            let typing = analysis.graph.typing(field.var);
            let type_oid = match typing.key_type {
                _ if is_record(at) => type_oid::RECORD,
                _ if typing.oid != 0 => typing.oid,
                Some(KeyType::Integer) => type_oid::INT8,
                Some(KeyType::Text) => type_oid::TEXT,
                _ => type_oid::NUMERIC,
            };
            Column { type_oid, ..Column::text(field.name.as_deref().unwrap_or("?column?")) }
        };
        Ok(analysis.notes.queries[&query.span].fields.list.iter().enumerate().map(column).collect())
    }
}

/// The rows of the largest table or input. Each constant in a condition and each grouping keeps a fixed share of them.
fn estimate(statement: &Statement) -> f64 {
    let (mut rows, mut share) = (1.0_f64, 1.0);
    for at in 0..statement.tokens.len() {
        let table = TABLE_ROWS.iter().find(|table| statement.is_word(at, table.0)).map(|table| table.1);
        let input = statement.is_word(at, "generate_series").then(|| statement.spelling(at + 4).parse().ok()).flatten();
        rows = rows.max(table.or(input).unwrap_or(1.0));
        share *= match statement.kind(at) {
            Some(Kind::String) => 0.01,
            Some(Kind::Integer) if statement.is_symbol(at - 1, "=") => 0.0001,
            _ if statement.is_any(at, "group distinct") => 0.25,
            _ => 1.0,
        };
    }
    (rows * share).ceil()
}

fn check(name: &str, statements: &str) {
    let (cluster, mut plans) = (Cluster::new(), String::new());
    for line in statements.lines().filter(|line| !line.is_empty()) {
        writeln!(plans, "{line}").unwrap();
        if line.starts_with("--") {
            continue;
        }
        let lines = cluster.outline(line).unwrap_or_else(|error| {
            assert!(error.is_refusal(), "{line}: {error}");
            vec![format!("Refused: {}", error.message())]
        });
        // Why a table takes its shards is tested with the routes.
        let shown = lines.iter().filter(|line| !line.ends_with("has no condition on its key"));
        shown.for_each(|line| writeln!(plans, "    {line}").unwrap());
        plans.push('\n');
    }
    insta::with_settings!({ snapshot_path => "../plans", prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, plans);
    });
}

macro_rules! plan_files {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), include_str!(concat!("../plans/", stringify!($name), ".sql")));
        }
    )*};
}

plan_files!(aggregates, ctes, joins, locks, ordering, subqueries, views, writes);
