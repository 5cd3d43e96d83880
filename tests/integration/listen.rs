//! `LISTEN` hears every shard, once, over one connection to each.

use crate::support::frame::{self, Frame};
use crate::support::{Cluster, Config, Postgres, Router, Sql, Wire, eventually};

const LISTENING: &str = "SELECT count(*) FROM pg_stat_activity \
    WHERE datname = current_database() AND state = 'idle' AND query LIKE 'LISTEN%' AND query NOT LIKE 'LISTEN shardwire%'";

async fn listener(router: &Router, sql: &str) -> Wire {
    let mut wire = router.wire().await;
    assert_eq!(frame::error_code(&wire.query(sql).await), None);
    wire
}

/// The next notification, as `channel:payload`.
async fn hear(wire: &mut Wire) -> String {
    let frame = wire.receive().await.unwrap();
    assert_eq!(frame.tag, b'A', "{frame:?}");
    Frame::new(b'A', &frame.body[4..]).strings().join(":")
}

/// All that is heard up to a last notification on `end` from every shard, sorted.
async fn hear_all(wire: &mut Wire, cluster: &Cluster) -> Vec<String> {
    cluster.on_each("NOTIFY \"end\"").await;
    let (mut heard, mut ends) = (Vec::new(), 0);
    while ends < cluster.shard_count() {
        match hear(wire).await {
            end if end == "end:" => ends += 1,
            other => heard.push(other),
        }
    }
    heard.sort();
    heard
}

#[tokio::test]
async fn each_listener_hears_each_shard_once_over_shared_connections() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster)).await;
    let listen = r#"LISTEN "end"; LISTEN "Wake ""up""; --"; LISTEN "Wake ""up""; --""#;
    let mut listeners = [listener(&router, listen).await, listener(&router, listen).await];
    assert_eq!(cluster.on_each(LISTENING).await, [["1"]; 3]);
    for shard in 0..3 {
        cluster
            .connect(shard)
            .await
            .run(&format!("SELECT pg_notify('Wake \"up\"; --', '{shard}'); NOTIFY other"))
            .await;
    }
    for wire in &mut listeners {
        let mut heard = [hear(wire).await, hear(wire).await, hear(wire).await];
        heard.sort();
        assert_eq!(heard, [0, 1, 2].map(|shard| format!("Wake \"up\"; --:{shard}")));
    }
    assert_eq!(hear_all(&mut listeners[0], &cluster).await, [""; 0]);
}

#[tokio::test]
async fn a_listener_that_leaves_takes_nothing_from_the_others() {
    let cluster = Cluster::new(2).await;
    let router = Router::start(Config::new(&cluster)).await;
    let mut staying = listener(&router, "LISTEN \"end\"; LISTEN wake").await;
    let mut leaving = listener(&router, "LISTEN \"end\"; LISTEN wake").await;
    leaving.query("UNLISTEN wake").await;
    cluster.connect(1).await.run("NOTIFY wake, 'late'").await;
    assert_eq!(hear(&mut staying).await, "wake:late");
    assert_eq!(hear_all(&mut leaving, &cluster).await, [""; 0]);

    drop((staying, leaving));
    let unlistened = LISTENING.replace("'LISTEN%", "'UNLISTEN%");
    eventually("the shards stop listening", async || cluster.on_each(&unlistened).await == [["1"]; 2]).await;
}

#[tokio::test]
async fn a_shard_that_was_down_is_listened_to_again() {
    let (steady, restarting) = (Postgres::new(&[]), Postgres::new(&[]));
    let cluster = Cluster::on(&[&steady, &restarting]).await;
    let router = Router::start(Config::new(&cluster)).await;
    let mut early = listener(&router, "LISTEN early").await;
    restarting.crash();
    let mut late = listener(&router, "LISTEN late").await;
    cluster.connect(0).await.run("NOTIFY early, 'meanwhile'").await;
    assert_eq!(hear(&mut early).await, "early:meanwhile");

    restarting.start();
    let shard = cluster.connect(1).await;
    eventually("the shard is listened to", async || shard.value(LISTENING).await == "1").await;
    shard.run("NOTIFY early, 'back'; NOTIFY late, 'back'").await;
    assert_eq!([hear(&mut early).await, hear(&mut late).await], ["early:back", "late:back"]);
}

#[tokio::test]
async fn a_listener_that_falls_too_far_behind_is_closed_and_told() {
    let cluster = Cluster::new(1).await;
    let router = Router::start(Config::new(&cluster)).await;
    let mut behind = listener(&router, "LISTEN flood").await;
    behind.query("BEGIN").await;
    let mut witness = listener(&router, "LISTEN \"end\"").await;
    let flood = "SELECT pg_notify('flood', n || repeat('x', 7000)) FROM generate_series(1, 3000) n";
    cluster.connect(0).await.run(flood).await;
    assert_eq!(hear_all(&mut witness, &cluster).await, [""; 0]);

    behind.send(&[frame::query("COMMIT")]).await;
    assert_eq!(frame::error_code(&behind.until("").await).unwrap(), "54000");
}

#[tokio::test]
async fn one_clients_notifications_keep_their_order() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster)).await;
    let (mut wire, mut sender) = (listener(&router, "LISTEN count").await, router.wire().await);
    let calls: Vec<_> = (0..200).map(|n| frame::query(&format!("SELECT pg_notify('count', '{n}')"))).collect();
    sender.send(&calls).await;
    for n in 0..200 {
        assert_eq!(hear(&mut wire).await, format!("count:{n}"));
    }
}

const RING: &str = r#"
BEGIN
    PERFORM Pg_Catalog . pg_notify('row', NEW.n::text) WHERE NEW.n > 0; -- pg_notify('no', '')
    NOTIFY "Any"
        , 'it''s /* here */';
    IF FOUND <> (NEW.n > 0) THEN RAISE 'FOUND has changed'; END IF;
    IF NEW.n = 0 THEN notify zero; ELSIF NEW.n < 0 THEN PERFORM pg_notify('', ''); END IF;
    RETURN NULL;
END "#;

#[tokio::test]
async fn triggers_and_functions_notify_once_after_a_commit_over_several_shards() {
    let cluster = Cluster::new(3).await;
    let router = Router::start(Config::new(&cluster)).await;
    let client = router.connect().await;
    let schema = format!(
        "CREATE TABLE bells (shard_key text, n int); CREATE TABLE late (LIKE bells);
         DO $do$ BEGIN
             CREATE FUNCTION ring() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog AS $${RING}$$;
         END $do$;
         CREATE TRIGGER ring AFTER INSERT ON bells FOR EACH ROW EXECUTE FUNCTION ring();
         CREATE CONSTRAINT TRIGGER ring AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION ring()"
    );
    client.run(&schema).await;
    assert_eq!(client.value("SELECT prosrc FROM pg_proc WHERE proname = 'ring'").await, RING);
    let shown = "SELECT routine_definition FROM information_schema.routines WHERE routine_name = 'ring'";
    assert_eq!(client.value(shown).await, RING);
    assert!(client.value("SELECT pg_get_functiondef('ring'::regproc)").await.contains(RING));

    let mut wire = listener(&router, r#"LISTEN "end"; LISTEN row; LISTEN "Any"; LISTEN zero"#).await;
    let insert = |table, shard, n| format!("INSERT INTO {table} VALUES ('{}', {n})", cluster.key_on(shard));
    let bells = |shard, n| insert("bells", shard, n);
    let any = "Any:it's /* here */";
    for (statements, expected) in [
        (vec![bells(1, 1)], vec![any, "row:1"]),
        (vec![bells(0, 1), bells(1, 1), bells(2, 2), bells(2, 0)], vec![any, "row:1", "row:2", "zero:"]),
        (vec![insert("late", 0, 1), insert("late", 1, 2)], vec![any, "row:1", "row:2"]),
        (
            vec![bells(0, 1), bells(1, 2), "SET CONSTRAINTS ALL IMMEDIATE".into(), bells(0, 3), bells(1, 4)],
            vec![any, "row:1", "row:2", "row:3", "row:4"],
        ),
        (
            vec![bells(0, 1), "SAVEPOINT s".into(), bells(0, 2), bells(1, 3), "ROLLBACK TO s".into(), bells(2, 4)],
            vec![any, "row:1", "row:4"],
        ),
        (
            vec![bells(1, 1), bells(2, 1), "SELECT pg_notify('zero', 'own') FROM bells; NOTIFY zero, 'own'".into()],
            vec![any, "row:1", "zero:own"],
        ),
        (vec![bells(0, 1), bells(1, 2), "ROLLBACK; BEGIN".into()], vec![]),
    ] {
        client.run(&format!("BEGIN; {}; COMMIT", statements.join("; "))).await;
        assert_eq!(hear_all(&mut wire, &cluster).await, expected, "{statements:?}");
    }
    assert_eq!(client.code(&format!("{}; {}", bells(0, 1), bells(1, -1))).await, "22023");
    assert_eq!(hear_all(&mut wire, &cluster).await, [""; 0]);

    cluster.connect(1).await.run(&bells(1, 7)).await;
    assert_eq!(hear_all(&mut wire, &cluster).await, [any, "row:7"]);
    assert_eq!(cluster.on_each("SELECT count(*) FROM shardwire.notifications").await, [["0"]; 3]);
}
