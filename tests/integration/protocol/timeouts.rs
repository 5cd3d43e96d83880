//! A client's timeouts measure the client, and not its part on one shard.

use super::start;
use crate::support::{Sql, eventually};

#[tokio::test]
async fn statement_timeout_covers_all_steps_and_the_wait_for_a_connection() {
    let (cluster, router) = start(1).await;
    let (client, holder) = (router.connect().await, router.connect().await);
    let keys: Vec<_> = (0..3).map(|shard| format!("('{}', 7)", cluster.key_on(shard))).collect();
    client.run(&format!("INSERT INTO items VALUES {}", keys.join(", "))).await;
    // Each step stays within the limit, and the second cannot start before the first has ended.
    let steps = "WITH slept AS (UPDATE items SET note = pg_sleep(0.4)::text WHERE n = 7 RETURNING n) \
        INSERT INTO plain SELECT max(n) + length(pg_sleep(0.4 + 0 * max(n))::text) FROM slept";
    client.run("SET statement_timeout = '700ms'").await;
    let error = client.error(steps).await;
    assert_eq!((error.code().code(), error.message()), ("57014", "canceling statement due to statement timeout"));
    assert_eq!(holder.value("SELECT count(note) FROM items").await, "0");

    client.run("SET statement_timeout = '50ms'").await;
    holder.run("BEGIN; SELECT count(*) FROM plain").await;
    assert_eq!(client.code("SELECT count(*) FROM plain").await, "57014");
    assert_eq!(client.query("SELECT count(*) FROM plain", &[]).await.unwrap_err().code().unwrap().code(), "57014");
}

#[tokio::test]
async fn a_transaction_is_idle_only_while_its_client_is() {
    let (_cluster, router) = start(1).await;
    let client = router.connect().await;
    let busy = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '1s'; UPDATE items SET note = 'x';
        SELECT pg_sleep(1.2) FROM (SELECT count(*) FROM plain) one; COMMIT";
    client.run(busy).await;
    for idle in ["SET idle_in_transaction_session_timeout = 20; BEGIN", "SET idle_session_timeout = 20"] {
        let client = router.connect().await;
        client.run(idle).await;
        eventually("the client is disconnected", async || client.is_closed()).await;
    }
}
