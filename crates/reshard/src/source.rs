//! Creates and drops the publication of a source's tables. No step blocks the application behind a lock for long.

use std::time::Duration;

use tokio_postgres::error::SqlState;

use super::plan::SourceShard;
use super::preflight::version;
use shardwire_base::error::Result;
use shardwire_cluster::control::ControlSession;

pub const PUBLICATION: &str = "shardwire_reshard";
const RETRY_AFTER: Duration = Duration::from_millis(300);

pub async fn publish(source: &SourceShard) -> Result<()> {
    let session = source.shard.session().await?;
    // Replica identities are set first, or updates of a table without a key would fail as soon as it is published.
    for table in source.tables.iter().filter(|table| table.replaced_identity.is_some()) {
        patiently(&session, &format!("ALTER TABLE ONLY {} REPLICA IDENTITY FULL", table.relation.sql())).await?;
    }
    let tables: Vec<_> = source.tables.iter().map(|table| format!("ONLY {}", table.relation.sql())).collect();
    let tables = if tables.is_empty() { String::new() } else { format!("FOR TABLE {}", tables.join(", ")) };
    // From 18 on, an update fails if its replica identity has a generated column that is not published.
    let options = if version(&source.shard).await? >= 18 { "WITH (publish_generated_columns = stored)" } else { "" };
    let create = format!("CREATE PUBLICATION {PUBLICATION} {tables} {options}");
    // This skips `patiently`. Its locks block only vacuum, and autovacuum yields only to a longer wait than that
    // allows.
    session.batch_execute(&create).await.map_err(|error| source.shard.tag_error(error))
}

pub fn restoring_statements(source: &SourceShard) -> Vec<String> {
    let restore = |table: &super::table::MovedTable| {
        let identity = table.replaced_identity.as_ref()?;
        Some(format!("ALTER TABLE IF EXISTS ONLY {} REPLICA IDENTITY {identity}", table.relation.sql()))
    };
    source.tables.iter().filter_map(restore).collect()
}

pub async fn unpublish(session: &ControlSession, restore: &[String]) -> Result<()> {
    session.batch_execute(&format!("DROP PUBLICATION IF EXISTS {PUBLICATION}")).await?;
    for statement in restore {
        patiently(session, statement).await?;
    }
    Ok(())
}

pub async fn patiently(session: &ControlSession, statement: &str) -> Result<()> {
    for attempt in 1u64.. {
        // Statements that overlap without a break would otherwise keep the lock away for good.
        let millis = 100 << (attempt / 50).min(5);
        match session.batch_execute(&format!("SET LOCAL lock_timeout = {millis}; {statement}")).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => tokio::time::sleep(RETRY_AFTER).await,
            outcome => return Ok(outcome?),
        }
        if attempt % 25 == 0 {
            tracing::warn!("another transaction's lock holds this up: {statement}");
        }
    }
    Ok(())
}
