//! Triggers, policies and materialized views that need several shards, in a database that had one.

use super::{databases, reshard, server};
use crate::support::{Config, Router, Sql};

const SCHEMA: &str = "CREATE TABLE docs (shard_key varchar, n int); CREATE TABLE audit (n int);
    INSERT INTO docs SELECT 'k' || n, n FROM generate_series(1, 12) n;
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO audit SELECT max(n) FROM changed; NOTIFY docs; RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER UPDATE ON docs REFERENCING NEW TABLE changed EXECUTE FUNCTION audit();
    CREATE MATERIALIZED VIEW total AS SELECT sum(n) FROM docs;
    GRANT SELECT ON docs, audit TO pg_monitor; ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
    CREATE POLICY unaudited ON docs USING (n NOT IN (SELECT n FROM audit))";

#[tokio::test]
async fn they_work_after_each_reshard() {
    let server = server();
    let single = databases(&server, 1).await;
    single.on_each(SCHEMA).await;
    let router = Router::start(Config::new(&single)).await;
    let client = router.connect().await;
    let generations = [databases(&server, 3).await, databases(&server, 2).await];
    for (new, round) in generations.iter().zip(1..) {
        reshard(&router.config(), &new.urls(), &["--yes"]).await.success();
        assert_eq!(client.value("TABLE total").await, (66 + 12 * round).to_string());
        client.run("UPDATE docs SET n = n + 1; REFRESH MATERIALIZED VIEW total").await;
        assert_eq!(client.value("SELECT count(*), max(n) FROM audit").await, format!("{round}|{}", 12 + round));
        client.run("SET ROLE pg_monitor").await;
        assert_eq!(client.value("SELECT count(*) FROM docs").await, (12 - round).to_string());
        client.run("RESET ROLE").await;
    }
}
