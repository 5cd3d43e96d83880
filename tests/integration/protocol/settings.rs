//! A custom setting reaches every shard however it was made, and does not exist for other clients.

use super::start;
use crate::support::Sql;

#[tokio::test]
async fn a_custom_setting_exists_on_all_shards_for_its_client_alone() {
    const SHOWN: &str = "SELECT DISTINCT current_setting('app.n1', true) FROM items";
    let (_cluster, router) = start(1).await;
    let other = router.connect().await;
    let schema = "CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM set_config('app.n1', 'x', false); RETURN NULL; END $$;
        CREATE TABLE marked (shard_key text);
        CREATE CONSTRAINT TRIGGER mark AFTER INSERT ON marked INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION mark()";
    router.connect().await.run(schema).await;
    for (sql, expected) in [
        ("SET app.n1 = 'x'", "x"),
        ("BEGIN; SET LOCAL app.n1 = 'x'; SELECT count(*) FROM items; ROLLBACK", ""),
        ("SELECT set_config('app.n1', 'x', false)", "x"),
        ("SELECT set_config('app.n' || 1, 'x', false)", "x"),
        ("SELECT set_config('app.n' || n, 'x', false) FROM items WHERE n = 1 AND shard_key || '' = 'k2'", "x"),
        (
            "BEGIN; SELECT set_config(k, v, true) FROM json_each_text(json_build_object('app.n' || 1, 'x')) j (k, v)",
            "x",
        ),
        ("DO $$ BEGIN EXECUTE format('SET app.n1 = %L', 'x'); END $$", "x"),
        ("BEGIN; INSERT INTO marked VALUES ('k1'); COMMIT", "x"),
        ("INSERT INTO marked VALUES ('k1'), ('k2'), ('k3'), ('k4')", "x"),
    ] {
        let client = router.connect().await;
        client.run(sql).await;
        assert_eq!(client.rows(SHOWN).await, [expected], "{sql}");
        client.run("ROLLBACK").await;
        assert_eq!(other.rows(SHOWN).await, ["NULL"], "{sql}");
    }
    let failing = "SELECT set_config('app.n1', 'x', true), 1 / (n - n) FROM items WHERE shard_key = 'k1'";
    assert_eq!(router.connect().await.code(failing).await, "22012");
    assert_eq!(other.rows(SHOWN).await, ["NULL"]);
}
