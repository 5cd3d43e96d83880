//! Unique indexes and foreign keys across shards, through reshards, kills and repairs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::faults::pause_at;
use super::{assert_no_leftovers, assert_says, databases, reshard, server};
use crate::support::{Cluster, Config, Router, Sql, eventually, try_connect};

const SCHEMA: &str = "CREATE TABLE users (id int PRIMARY KEY);
    CREATE TABLE boards (shard_key varchar, id serial PRIMARY KEY, slug text UNIQUE, rank int UNIQUE DEFERRABLE);
    CREATE TABLE cards (shard_key varchar NOT NULL, id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                        board int REFERENCES boards ON DELETE CASCADE, owner int REFERENCES users);
    CREATE TABLE tags (shard_key varchar NOT NULL, n int, name text, PRIMARY KEY (shard_key, n));
    CREATE UNIQUE INDEX ON tags (lower(name)) WHERE n > 0;
    CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_notify('tags', ''); RETURN NULL; END $$;
    CREATE TRIGGER announce AFTER INSERT ON tags FOR EACH ROW EXECUTE FUNCTION announce()";

/// Judges by the shards' own rows, and then has `verify` compare the claims.
async fn assert_keys_hold(cluster: &Cluster, router: &Router) {
    let all = async |sql: &str| cluster.on_each(sql).await.concat();
    for values in ["id::text FROM boards", "slug FROM boards WHERE slug <> ''", "lower(name) FROM tags"] {
        let mut values = all(&format!("SELECT {values}")).await;
        values.sort();
        assert!(values.windows(2).all(|pair| pair[0] != pair[1]), "a duplicate among {values:?}");
    }
    for (column, parent) in [("board", "boards"), ("owner", "users")] {
        let parents = all(&format!("SELECT id FROM {parent}")).await;
        let children = all(&format!("SELECT {column} FROM cards WHERE {column} IS NOT NULL")).await;
        assert!(children.iter().all(|child| parents.contains(child)), "an orphan among {children:?}");
    }
    router.config().run(&["verify"]).await.success();
}

#[tokio::test]
async fn a_single_database_is_taken_in_and_its_values_change_hands_during_later_reshards() {
    let server = server();
    let single = databases(&server, 1).await;
    let rows = "INSERT INTO users VALUES (1);
        INSERT INTO boards (shard_key, slug, rank) SELECT 'k' || nullif(n, 7), 's' || n, n FROM generate_series(1, 40) n;
        INSERT INTO cards (shard_key, board, owner) SELECT 'c' || n, n, 1 FROM generate_series(1, 40) n;
        INSERT INTO tags SELECT 'k' || n, n, 'Tag' || n FROM generate_series(1, 40) n";
    single.on_each(&format!("{SCHEMA}; {rows}")).await;
    let router = Router::start(Config::new(&single)).await;
    let (client, config) = (router.connect().await, router.config());

    // Values pass between the sources in both directions, so the feed that is ahead meets a conflict.
    let exchange = "UPDATE boards SET slug = NULL, rank = 41 - rank; UPDATE boards SET slug = 's' || rank;
        UPDATE cards SET board = 41 - board; UPDATE boards SET shard_key = shard_key || 'x' WHERE id % 9 = 0";
    let generations = [databases(&server, 2).await, databases(&server, 3).await, databases(&server, 1).await];
    for (new, shift) in generations.iter().zip([7, 19, 0]) {
        let tags = format!(
            "TRUNCATE tags; INSERT INTO tags SELECT 'k' || n, n, 'TAG' || ((n + {shift}) % 40 + 1) FROM generate_series(1, 40) n"
        );
        let (count, changes) = (new.shard_count(), format!("{exchange}; {tags}"));
        pause_at("indexed", &config, new, &[], client.run(&changes)).await.success();
        assert_eq!(client.value("SELECT count(*) FROM boards JOIN cards ON board = boards.id").await, "40");
        assert_keys_hold(new, &router).await;
        let leftovers = "SELECT relname FROM pg_class WHERE relname ~ 'reshard_[w0-9]'";
        assert_eq!(new.on_each(leftovers).await.concat(), [""; 0]);
        for key in (0..count).map(|shard| new.key_on(shard)) {
            assert_eq!(client.code(&format!("INSERT INTO boards VALUES ('{key}', 0, 's5')")).await, "23505");
            assert_eq!(client.code(&format!("INSERT INTO tags VALUES ('{key}', 99, 'tag5')")).await, "23505");
            assert_eq!(
                client.code(&format!("INSERT INTO cards (shard_key, board) VALUES ('{key}', 0)")).await,
                "23503"
            );
        }
        assert_eq!(client.code("DELETE FROM users").await, "23503");
        // Each shard draws the numbers whose claims it owns.
        let owners = new.on_each(&format!("SELECT (nextval('boards_id_seq') - 1) % {count}")).await.concat();
        assert_eq!(owners, (0..count).map(|shard| shard.to_string()).collect::<Vec<_>>());
        if count == 1 {
            assert_eq!(new.on_each("SELECT count(*) FROM pg_proc WHERE proname ~ '^key_'").await, [["0"]]);
        }
    }
    assert!(server.log().contains("EXECUTE change_"), "no batch met a conflict");
}

/// Writes until told to stop, and connects again after each kill. Few values make the writers collide.
async fn write(url: String, mut random: StdRng, written: Arc<AtomicUsize>, stop: Arc<AtomicBool>) {
    while !stop.load(Ordering::Relaxed) {
        sleep(Duration::from_millis(20)).await;
        let Ok(client) = try_connect(&url).await else { continue };
        while !stop.load(Ordering::Relaxed) && !client.is_closed() {
            let [key, id, other] = [12, 16, 16].map(|limit| random.random_range(0..limit));
            let sql = match random.random_range(0..10) {
                0..=2 => format!("INSERT INTO boards VALUES ('k{key}', {id}, 's{other}', {key})"),
                3 | 4 => format!("DELETE FROM boards WHERE id = {id}"),
                5 => format!("UPDATE boards SET slug = 's{other}' WHERE id = {id}"),
                6 => format!("INSERT INTO users VALUES ({id}) ON CONFLICT DO NOTHING"),
                7 => format!("DELETE FROM users WHERE id = {id}"),
                _ => format!(
                    "INSERT INTO cards (shard_key, board, owner) VALUES ('k{key}', {id}, nullif({other}, {id}))"
                ),
            };
            written.fetch_add(usize::from(client.try_rows(&sql).await.is_ok()), Ordering::Relaxed);
            sleep(Duration::from_millis(25)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_writers_leave_no_duplicate_orphan_or_stale_claim_under_kills_and_a_reshard() {
    let seed = std::env::var("SHARDWIRE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, servers) = (StdRng::seed_from_u64(seed), [server(), server()]);
    let (old, new) = (Cluster::on(&servers.each_ref()).await, databases(&servers[0], 3).await);
    let config = Config::new(&old);
    let mut routers = [Router::start(config.clone()).await, Router::start(config.clone()).await];
    routers[0].connect().await.run(&format!("{SCHEMA}; INSERT INTO users SELECT generate_series(0, 15)")).await;

    let (written, stop) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
    let writer = |n: usize| write(routers[n % 2].url(), StdRng::from_rng(&mut random), written.clone(), stop.clone());
    let writers: Vec<_> = (0..6).map(writer).map(tokio::spawn).collect();
    let writes_go_on = async |count| {
        let goal = written.load(Ordering::Relaxed) + count;
        eventually("writes go on", async || written.load(Ordering::Relaxed) >= goal).await;
    };
    for kill in 1..=6 {
        writes_go_on(random.random_range(10..30)).await;
        if kill % 3 == 0 {
            servers[kill % 2].crash();
            servers[kill % 2].start();
        } else {
            routers[random.random_range(0..2)].restart().await;
        }
    }
    writes_go_on(10).await;
    let kill_a_router = async {
        writes_go_on(30).await;
        routers[1].restart().await;
    };
    pause_at("copied", &config, &new, &[], kill_a_router).await.success();
    writes_go_on(30).await;
    stop.store(true, Ordering::Relaxed);
    for writer in writers {
        writer.await.unwrap();
    }
    assert_keys_hold(&new, &routers[0]).await;
    assert_no_leftovers(&old).await;
}

#[tokio::test]
async fn verify_repairs_claims_and_names_a_duplicate() {
    let server = server();
    let (cluster, new) = (databases(&server, 2).await, databases(&server, 1).await);
    let router = Router::start(Config::new(&cluster)).await;
    let (client, config, [a, b]) = (router.connect().await, router.config(), [0, 1].map(|at| cluster.key_on(at)));
    client.run("CREATE TABLE names (shard_key varchar, name text UNIQUE)").await;
    client.run(&format!("INSERT INTO names SELECT '{a}', n FROM generate_series(1, 9) n")).await;
    assert_says(&reshard(&config, &new.urls(), &["--replace", "1"]).await.failure(), "Leave --replace out");

    let direct = cluster.connect(1).await;
    let claims = direct.value("SELECT oid::regclass FROM pg_class WHERE relname ~ '_claims$'").await;
    cluster.on_each(&format!("UPDATE {claims} SET c1 = c1 || ' is stale'")).await;
    client.run(&format!("INSERT INTO names VALUES ('{b}', '5')")).await;
    assert_says(&config.run(&["verify"]).await.failure(), "verify --repair");
    assert_says(&config.run(&["verify", "--repair"]).await.failure(), "has the value (5) in several rows");

    client.run(&format!("DELETE FROM names WHERE shard_key = '{b}'")).await;
    cluster.on_each(&format!("DELETE FROM {claims} WHERE c1 = '6'")).await;
    assert_says(&config.run(&["verify", "--repair"]).await.success(), "they have been made again");
    config.run(&["verify"]).await.success();
    for name in 5..=6 {
        assert_eq!(client.code(&format!("INSERT INTO names VALUES ('{b}', '{name}')")).await, "23505");
    }
    client.run(&format!("INSERT INTO names VALUES ('{b}', '5 is stale')")).await;
}
