//! Where statements are routed, without a server. `plan_files.rs` has the plans over several shards.

use super::*;
use shardwire_base::placement::{ColoId, Key};
use shardwire_base::wire::Parameter;
use shardwire_catalog::testing::Builder;
use shardwire_catalog::{Behavior, FunctionKind, Reach, RelationKind, Tables};
use shardwire_sql::lexer::OwnedStatement;

fn catalog() -> Catalog {
    let reading = |reads| Behavior { reach: Reach { reads, ..Reach::default() }, ..Behavior::default() };
    let (sharded, unsharded) =
        (Tables { sharded: true, ..Tables::default() }, Tables { unsharded: true, ..Tables::default() });
    let view = |builder: Builder, name, columns, definition: &str| {
        builder.relation(name, columns, |view| {
            view.kind =
                RelationKind::View { definition: definition.into(), security_invoker: false, security_barrier: false };
            view.on_read = reading(sharded);
        })
    };
    let builder = Builder::default()
        .sharded("runs", ColoId(0), "k", "*k varchar, *id int4, parent varchar, cost numeric")
        .sharded("steps", ColoId(0), "k", "*k text, *id int4, ms int4")
        .sharded("orgs", ColoId(1), "id", "*id int8, home varchar")
        .reference("plans", "*id int4, label text")
        .unsharded("notes", "*id int4, about text")
        .function("count_runs", FunctionKind::Plain, reading(sharded))
        .function("note_of", FunctionKind::Plain, reading(unsharded));
    let builder =
        view(builder, "dear", "key varchar, id int4", "SELECT r.k AS key, r.id FROM public.runs r WHERE r.cost > 9");
    let builder = view(builder, "totals", "k varchar, n int8", "SELECT k, count(*) AS n FROM public.runs GROUP BY k");
    view(builder, "first", "k varchar", "SELECT k FROM public.runs ORDER BY id LIMIT 3").build()
}

struct Router {
    catalog: Catalog,
    map: ShardMap,
}

impl Router {
    fn new() -> Self {
        Self { catalog: catalog(), map: ShardMap::even(64, &["k", "orgs"]) }
    }

    fn route(&self, sql: &str) -> Result<Route, shardwire_base::error::Error> {
        let (catalog, map, search_path) = (&self.catalog, &self.map, &["public".to_owned()]);
        route(&OwnedStatement::new(sql)?.statement(), &Context { catalog, map, search_path, parameter_types: &[] })
    }

    fn send(&self, route: &Route, sql: &str, parameters: &[Parameter], types: &[u32]) -> Destination {
        let owned = OwnedStatement::new(sql).unwrap();
        route.destination(&Arguments { statement: &owned.statement(), parameters, types }, &self.map)
    }

    fn shard_of(&self, key: &str) -> Destination {
        Destination::Shard(self.map.shard_of(ColoId(0), &Key::Text(key.as_bytes().into())))
    }

    /// One line for each statement: the key whose shard it goes to, if it goes to one.
    fn table(&self, statements: &str) -> String {
        let seven = Destination::Shard(self.map.shard_of(ColoId(1), &Key::Integer(7)));
        let names = [
            (self.shard_of("a"), "a"),
            (self.shard_of("b"), "b"),
            (seven, "7"),
            (Destination::Shard(ShardId::HOME), "home"),
            (Destination::Anywhere, "any"),
            (Destination::Distributed, "several"),
        ];
        let line = |sql: &str| {
            let destination = self.send(&self.route(sql).unwrap(), sql, &[], &[]);
            let fitting: Vec<&str> = names.iter().filter(|name| name.0 == destination).map(|name| name.1).collect();
            format!("{:8}{sql}\n", fitting.join("/"))
        };
        statements.trim().lines().map(str::trim).map(line).collect()
    }
}

#[test]
fn a_key_confines_a_read_through_joins_subqueries_and_views() {
    let table = Router::new().table(
        "SELECT * FROM runs WHERE 'a' = k AND id > 1
         SELECT * FROM runs WHERE k::text = CAST('a' AS varchar)
         SELECT * FROM runs WHERE (id, k) IN ((1, 'a'), (2, 'a'))
         SELECT * FROM runs WHERE k = ANY('{a,NULL}') OR (k = ANY(ARRAY['a']) AND id = 2)
         SELECT * FROM runs WHERE k IN ('a', 'b') AND k = 'b'
         SELECT * FROM runs WHERE k = 'a' AND k = 'b'
         SELECT * FROM runs WHERE k = parent AND parent = 'a'
         SELECT * FROM orgs WHERE id = '07'
         SELECT * FROM runs r LEFT JOIN steps s ON s.k = r.k WHERE r.k = 'a'
         SELECT * FROM runs FULL JOIN steps USING (k) WHERE k = 'a'
         SELECT * FROM runs r, plans WHERE k = 'a' AND NOT EXISTS (SELECT FROM steps WHERE k = r.k)
         SELECT * FROM runs WHERE k IN (SELECT k FROM steps WHERE k = 'a')
         SELECT * FROM runs JOIN (VALUES ('a', 1), ('a', 2)) v(k, id) USING (k, id)
         SELECT * FROM runs JOIN unnest('{a}'::text[]) u(key) ON k = key
         SELECT * FROM (SELECT k, rank() OVER (PARTITION BY k) FROM runs) t WHERE k = 'a'
         SELECT * FROM (SELECT k FROM runs UNION SELECT k FROM steps) t WHERE k = 'a'
         WITH r AS (SELECT * FROM runs) SELECT * FROM r x JOIN r y USING (k) WHERE k = 'a'
         SELECT * FROM dear WHERE key = 'a'
         SELECT * FROM totals WHERE k = 'a'
         EXPLAIN (FORMAT json) SELECT * FROM runs WHERE k = 'a'",
    );
    insta::assert_snapshot!(table);
}

#[test]
fn a_key_somewhere_in_the_text_proves_nothing() {
    let table = Router::new().table(
        "SELECT * FROM runs WHERE k = 'a' OR id = 1
         SELECT * FROM runs WHERE k = 'a' IS NOT TRUE
         SELECT * FROM runs WHERE NOT k = 'a'
         SELECT * FROM runs WHERE k = 'a' || 'b'
         SELECT * FROM runs WHERE k = 'ab'::char
         SELECT * FROM runs WHERE k = 'A' COLLATE insensitive
         SELECT * FROM runs WHERE k = ALL('{}')
         SELECT * FROM runs WHERE id BETWEEN 1 AND 2 AND k IS DISTINCT FROM 'a'
         SELECT * FROM orgs WHERE id = 7.0
         SELECT * FROM runs r LEFT JOIN steps s ON s.k = r.k AND r.k = 'a'
         SELECT * FROM runs r RIGHT JOIN steps s ON s.k = r.k AND s.k = 'a'
         SELECT * FROM runs r FULL JOIN steps s ON s.k = r.k AND r.k = 'a' AND s.k = 'a'
         SELECT * FROM runs r JOIN steps s USING (id) WHERE r.k = 'a'
         SELECT * FROM runs r WHERE NOT EXISTS (SELECT FROM steps WHERE k = 'a' AND r.k = 'a')
         SELECT * FROM runs WHERE k NOT IN (SELECT k FROM steps WHERE k = 'a')
         SELECT (SELECT count(*) FROM steps) FROM runs WHERE k = 'a'
         SELECT * FROM (SELECT parent AS k FROM runs) t WHERE k = 'a'
         SELECT * FROM runs r(id, k) WHERE k = 'a'
         SELECT * FROM (SELECT k FROM runs LIMIT 1) t WHERE k = 'a'
         SELECT * FROM (SELECT k, rank() OVER (ORDER BY id) FROM runs) t WHERE k = 'a'
         SELECT * FROM (SELECT DISTINCT ON (id) k FROM runs) t WHERE k = 'a'
         WITH r AS (SELECT * FROM runs) SELECT * FROM r x, r y WHERE x.k = 'a'
         SELECT * FROM runs WHERE k = 'a' AND id IN (SELECT id FROM notes)
         SELECT note_of(id) FROM runs WHERE k = 'a'
         SELECT count_runs() FROM runs WHERE k = 'a'
         SELECT * FROM first WHERE k = 'a'
         INSERT INTO runs (id) VALUES (1)
         INSERT INTO runs VALUES ('a', 1), ('b', 1)
         INSERT INTO runs VALUES ('a', 1), (NULL, 1)
         INSERT INTO runs VALUES ('a ', 1)
         INSERT INTO runs SELECT parent, id FROM runs WHERE k = 'a'
         INSERT INTO runs VALUES ('a', 1) ON CONFLICT (k, id) DO UPDATE SET k = 'b'
         UPDATE runs SET (id, k) = (1, 'b') WHERE k = 'a'
         UPDATE dear SET key = 'b' WHERE key = 'a'
         WITH u AS (UPDATE runs SET parent = 'b' WHERE k = 'a' AND parent = 'a' RETURNING parent) INSERT INTO steps SELECT parent FROM u
         MERGE INTO runs r USING plans p ON r.k = 'a' WHEN NOT MATCHED THEN INSERT VALUES (p.label, 1)
         DELETE FROM plans",
    );
    assert_eq!(table.lines().filter(|line| !line.starts_with("several")).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_write_is_confined_by_the_keys_that_it_finds_and_stores() {
    let table = Router::new().table(
        "INSERT INTO runs (id, k) VALUES (1, 'a'), (2, 'a')
         INSERT INTO runs SELECT 'a', n FROM generate_series(1, 3) n
         INSERT INTO steps SELECT k, id FROM runs WHERE k = 'b'
         INSERT INTO runs VALUES ('a', 1) ON CONFLICT (k, id) DO UPDATE SET k = excluded.k
         INSERT INTO dear (key, id) VALUES ('a', 1)
         UPDATE runs SET k = 'a' WHERE k = 'a'
         UPDATE runs r SET cost = ms FROM steps s WHERE s.k = r.k AND s.k = 'b'
         WITH gone AS (DELETE FROM runs WHERE k = 'a' RETURNING *) INSERT INTO steps SELECT k, id FROM gone
         MERGE INTO runs r USING (VALUES ('a', 1)) v(k, id) ON r.k = v.k WHEN NOT MATCHED THEN INSERT VALUES (v.k, v.id)
         DELETE FROM orgs WHERE id = 7",
    );
    insta::assert_snapshot!(table);
}

#[test]
fn a_statement_without_sharded_tables_needs_one_shard() {
    let table = Router::new().table(
        "SELECT 1
         SELECT * FROM plans
         SELECT * FROM plans FOR UPDATE
         WITH runs AS (SELECT 1) SELECT * FROM runs
         UPDATE notes SET about = label FROM plans
         SELECT * FROM pg_class
         SELECT * FROM missing
         SELECT pg_advisory_lock(1)
         SELECT nextval('s')
         SELECT note_of(1)
         SELECT * FROM notes NOT SQL AT ALL",
    );
    insta::assert_snapshot!(table);
}

#[test]
fn one_route_serves_every_statement_of_its_shape() {
    let router = Router::new();
    let route = router.route("SELECT 1 FROM runs WHERE id = 1 AND k = 'a'").unwrap();
    assert_eq!(router.send(&route, "SELECT 2 FROM runs WHERE id = 5 AND k = E'\\142'", &[], &[]), router.shard_of("b"));
}

#[test]
fn a_parameter_is_a_key_only_in_a_type_that_compares_as_keys_do() {
    const BPCHAR: u32 = 1042;
    let (router, sql) = (Router::new(), "SELECT * FROM runs WHERE k = $1");
    let route = router.route(sql).unwrap();
    assert_eq!(router.send(&route, sql, &[Parameter::text("a")], &[]), router.shard_of("a"));
    assert_eq!(router.send(&route, sql, &[Parameter::text("a ")], &[BPCHAR]), Destination::Distributed);
    assert_eq!(router.send(&route, sql, &[], &[]), Destination::Distributed);
}

#[test]
fn long_lists_and_chains_are_routed() {
    let router = Router::new();
    for sql in [
        format!("SELECT * FROM runs WHERE k IN ('a'{})", ", 'a'".repeat(50_000)),
        format!("SELECT * FROM runs WHERE k = 'a'{}", " OR (k = 'a' AND id = 1)".repeat(5_000)),
        format!("SELECT 1 FROM runs WHERE k = 'a'{}", " UNION SELECT 1 FROM runs WHERE k = 'a'".repeat(2_000)),
        format!("INSERT INTO runs VALUES ('a', 0){}", ", ('a', 1)".repeat(20_000)),
    ] {
        assert_eq!(router.send(&router.route(&sql).unwrap(), &sql, &[], &[]), router.shard_of("a"));
    }
}

#[test]
fn the_deepest_statement_that_is_read_fits_the_stack() {
    let with_room_to_spare = std::thread::Builder::new().stack_size(shardwire_sql::STACK_BYTES / 2);
    with_room_to_spare.spawn(nest_until_refused).unwrap().join().unwrap();
}

fn nest_until_refused() {
    let router = Router::new();
    for (open, close) in [("(SELECT ", ")"), ("abs(", ")"), ("* FROM (SELECT ", ") t"), ("(", ")")] {
        let nested = |depth| format!("SELECT {}1{} FROM runs", open.repeat(depth), close.repeat(depth));
        let error = (1..).step_by(7).find_map(|depth| router.route(&nested(depth)).err()).unwrap();
        assert_eq!(error.code(), "54001");
    }
    for (open, close) in [("runs JOIN ", " ON true"), ("(", " CROSS JOIN runs)"), ("(runs JOIN ", " ON true)")] {
        let nested = |depth| format!("SELECT 1 FROM {}runs{}", open.repeat(depth), close.repeat(depth));
        let error = (1..).step_by(7).find_map(|depth| router.route(&nested(depth)).err()).unwrap();
        assert_eq!(error.code(), "54001");
    }
}

#[test]
fn a_statement_that_would_take_quadratic_work_is_an_error() {
    let (outputs, names) = (", 1".repeat(50_000), ", z".repeat(50_000));
    for sql in [
        format!("SELECT 1{outputs} FROM runs ORDER BY z{names}"),
        format!("SELECT z{names} FROM (SELECT 1{outputs} FROM runs) wide"),
        format!("SELECT *{} FROM (SELECT 1{outputs} FROM runs) wide", ", *".repeat(50_000)),
    ] {
        assert_eq!(Router::new().route(&sql).unwrap_err().code(), "54001");
    }
}

#[test]
fn set_config_calls_are_read_from_the_values() {
    let sql = "SELECT set_config('app.a', 'x', true), pg_catalog.set_config($1, 'y', $2)";
    let (route, owned) = (Router::new().route(sql).unwrap(), OwnedStatement::new(sql).unwrap());
    let parameters = &[Parameter::text("app.b"), Parameter::binary(vec![0])];
    let calls = route.set_config_calls(&Arguments { statement: &owned.statement(), parameters, types: &[] });
    assert_eq!(calls, [(Some("app.a".into()), Some(true)), (Some("app.b".into()), Some(false))]);
    assert!(route.only_settings);
}
