//! Additions to the `shardwire` schema of 0.1.0. They change nothing that it reads, so its routers go on working.

use tokio_postgres::{Error, GenericClient};

use super::AdvisoryLock;

/// In order. Each can be applied twice, since two routers may find it missing at once.
const MIGRATIONS: [&str; 10] = [
    include_str!("1_changed_objects.sql"),
    include_str!("2_batch.sql"),
    include_str!("3_fail.sql"),
    include_str!("4_snapshots.sql"),
    concat!(include_str!("5_session.sql"), include_str!("5_system_views.sql"), include_str!("5_map_copy.sql")),
    include_str!("6_outbox.sql"),
    concat!(
        include_str!("7_keys.sql"),
        include_str!("7_unique_keys.sql"),
        include_str!("7_foreign_keys.sql"),
        include_str!("7_stand_ins.sql"),
        include_str!("7_moves.sql")
    ),
    include_str!("8_notifications.sql"),
    concat!(include_str!("9_triggers.sql"), include_str!("9_policies.sql"), include_str!("9_materialized_views.sql")),
    include_str!("10_rebalance.sql"),
];

/// Applies those that a shard lacks, in one transaction, as the role that owns the rest of the schema.
pub async fn migrate(shard: &impl GenericClient) -> Result<(), Error> {
    let applied =
        match shard.query_typed_opt("SELECT WHERE to_regclass('shardwire.migrations') IS NOT NULL", &[]).await? {
            Some(_) => shard.query_typed("SELECT FROM shardwire.migrations", &[]).await?.len(),
            None => 0,
        };
    let Some(missing) = MIGRATIONS.get(applied..).filter(|missing| !missing.is_empty()) else { return Ok(()) };
    let script = format!(
        "SELECT pg_advisory_xact_lock({});
         SELECT set_config('role', pg_get_userbyid(relowner), true) FROM pg_class WHERE oid = 'shardwire.identity'::regclass;
         {}
         CREATE TABLE IF NOT EXISTS shardwire.migrations (number integer PRIMARY KEY);
         INSERT INTO shardwire.migrations SELECT generate_series(1, {}) ON CONFLICT DO NOTHING;
         {}",
        AdvisoryLock::Migration,
        missing.concat(),
        MIGRATIONS.len(),
        include_str!("../revoke.sql"),
    );
    shard.batch_execute(&script).await
}
