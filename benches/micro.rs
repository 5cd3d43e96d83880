//! Times the lexer, the plan cache, hashing and merging, with no server. Each piece panics if it does not do its job.

use std::hint::black_box;
use std::sync::Arc;

use bytes::BytesMut;
use criterion::{Criterion, criterion_group, criterion_main};

use shardwire_base::placement::{ColoId, Key, ShardMap};
use shardwire_base::wire::backend;
use shardwire_catalog::testing::Builder;
use shardwire_engine::plan_cache::{PlanCache, PlanScope};
use shardwire_engine::read::heads::Heads;
use shardwire_planner::read::{Order, SortKey};
use shardwire_planner::{self as planner, Arguments, Context, Destination};
use shardwire_sql::lexer::{Lexed, OwnedStatement};
use shardwire_txn::settings::{SettingValues, Settings};

const SQL: &str = "SELECT status, output FROM workflows WHERE shard_key = 'tenant-42' AND workflow_id = 'order-1234'";
const STREAMS: usize = 8;
const ROWS: usize = 1000;

type Work = Box<dyn FnMut()>;

/// Each piece with its name.
fn all() -> Vec<(&'static str, Work)> {
    vec![
        ("lex a keyed select", Box::new(|| drop(black_box(Lexed::new(black_box(SQL)).unwrap())))),
        ("route on a cache hit", route(true)),
        ("route on a cache miss", route(false)),
        ("hash a text key", hash()),
        ("merge 1000 rows of 8 shards", merge()),
    ]
}

fn route(cached: bool) -> Box<dyn FnMut()> {
    let columns = "shard_key varchar, workflow_id text, status text, output text";
    let catalog = Builder::default().sharded("workflows", ColoId(0), "shard_key", columns).build();
    let (map, settings) =
        (ShardMap::even(STREAMS, &["shard_key"]), Settings::new(Arc::default(), SettingValues::new()));
    let (source, cache, search_path) = (OwnedStatement::new(SQL).unwrap(), PlanCache::new(1 << 20), ["public".into()]);
    Box::new(move || {
        let (statement, scope) =
            (&source.statement(), PlanScope { settings: &settings, generation: catalog.generation, login: None });
        let route = cache.route(statement, &[], scope).filter(|_| cached).unwrap_or_else(|| {
            let context = Context { catalog: &catalog, map: &map, search_path: &search_path, parameter_types: &[] };
            let route = Arc::new(planner::route(statement, &context).unwrap());
            cache.keep_route(statement, &[], scope, &route);
            route
        });
        let destination = route.destination(&Arguments { statement, parameters: &[], types: &[] }, &map);
        assert!(matches!(destination, Destination::Shard(_)) && route.colos == 1);
    })
}

fn hash() -> Box<dyn FnMut()> {
    let map = ShardMap::even(STREAMS, &["shard_key"]);
    Box::new(move || _ = black_box(map.shard_of(ColoId(0), &Key::Text(black_box(&b"tenant-42"[..]).into()))))
}

fn merge() -> Box<dyn FnMut()> {
    let row = |number: usize| {
        let mut frame = BytesMut::new();
        backend::data_row(&mut frame, [Some(&[b'x'; 60][..]), Some(&(number as i64).to_be_bytes())]);
        frame
    };
    let rows: Vec<_> = (0..ROWS).map(row).collect();
    Box::new(move || {
        let key = SortKey { column: 0, order: Order::Signed, descending: false, nulls_first: false };
        let mut heads = Heads::new(vec![key], 1);
        (0..STREAMS).for_each(|stream| heads.push(stream, &rows[stream], Vec::new()).unwrap());
        for number in 0..ROWS {
            let (key, stream, _) = black_box(heads.pop().unwrap());
            assert_eq!(stream, number % STREAMS);
            if let Some(next) = rows.get(number + STREAMS) {
                heads.push(stream, next, key).unwrap();
            }
        }
    })
}

fn pieces(criterion: &mut Criterion) {
    for (name, mut work) in all() {
        criterion.bench_function(name, |bencher| bencher.iter(&mut work));
    }
}

criterion_group!(benches, pieces);
criterion_main!(benches);
