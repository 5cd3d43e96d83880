//! Proves the keys that the router enforces across shards: each unique value has its claim and each claim its row, and
//! each referencing row has its parent.

use std::pin::pin;

use futures_util::TryStreamExt;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use crate::control::ControlSession;
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{CrossShardKey, KeyKind};

const BATCH: usize = 2000;

/// The router's functions of one key, with a session on each shard.
struct KeySessions<'a> {
    key: &'a CrossShardKey<'a>,
    secret: &'a str,
    sessions: Vec<ControlSession>,
}

/// A sentence for what is wrong with the key, if anything is.
pub async fn check_key(topology: &Topology, key: &CrossShardKey<'_>) -> Result<Option<String>> {
    let mut sessions = Vec::new();
    for shard in &topology.shards {
        sessions.push(shard.session().await?);
    }
    let shards = KeySessions { key, secret: topology.secret.expose(), sessions };
    match key.kind {
        KeyKind::Unique { .. } => shards.check_claims().await,
        KeyKind::Foreign { is_validated: false, .. } => Ok(None),
        KeyKind::Foreign { .. } => shards.check_parents(topology).await,
    }
}

impl KeySessions<'_> {
    fn sql(&self, function: &str) -> String {
        format!("SELECT shardwire.key_{}_{function}($1, $2, 0, $3::text::json)", self.key.id)
    }

    async fn call(
        &self,
        session: &ControlSession,
        function: &str,
        step: &str,
        entries: &[String],
    ) -> Result<Vec<String>, tokio_postgres::Error> {
        let entries = serde_json::Value::from(entries).to_string();
        let rows = session.query(&self.sql(function), &[&self.secret, &step, &entries]).await?;
        rows.iter().map(|row| row.try_get(0)).collect()
    }

    /// Writers wait only if the checksums differ, which a commit between two shards' reads is enough for.
    async fn check_claims(&self) -> Result<Option<String>> {
        if self.compare_claims().await?.is_none() {
            return Ok(None);
        }
        while let Err(error) = self.lock_out_writers().await {
            if error.code() != Some(&SqlState::LOCK_NOT_AVAILABLE) {
                return Err(error.into());
            }
            for session in &self.sessions {
                session.batch_execute("ROLLBACK").await?;
            }
        }
        self.compare_claims().await
    }

    /// A writer may hold a later shard and wait for an earlier one, so each wait is short.
    async fn lock_out_writers(&self) -> Result<(), tokio_postgres::Error> {
        let (table, id) = (self.key.table.sql(), &self.key.id);
        let lock = format!(
            "BEGIN; SET LOCAL lock_timeout = '200ms'; LOCK ONLY {table}, shardwire.key_{id}_claims IN SHARE MODE"
        );
        for session in &self.sessions {
            session.batch_execute(&lock).await?;
        }
        Ok(())
    }

    async fn compare_claims(&self) -> Result<Option<String>> {
        // The count and the checksum of the claims that the rows need, and of those that there are.
        let mut totals = [0i128; 4];
        for session in &self.sessions {
            let numbers = self.call(session, "apply", "checksums", &[]).await?.join(" ");
            for (total, number) in totals.iter_mut().zip(numbers.split(' ')) {
                *total += number.parse::<i128>().map_err(|_| Error::protocol("a shard sent an unreadable checksum"))?;
            }
        }
        let [values, needed, claims, kept] = totals;
        Ok(((values, needed) != (claims, kept)).then(|| {
            format!(
                "{} has {values} values, and its {claims} claims do not match them; drop it and add it again",
                self.key
            )
        }))
    }

    async fn check_parents(&self, topology: &Topology) -> Result<Option<String>> {
        for (shard, own) in topology.shards.iter().zip(&self.sessions) {
            let (reader, parameters): (_, [&(dyn ToSql + Sync); 3]) =
                (shard.session().await?, [&self.secret, &"values", &"[]"]);
            let rows = pin!(reader.query_raw(&self.sql("apply"), parameters).await?);
            let mut batches = rows.try_chunks(BATCH);
            while let Some(rows) = batches.try_next().await.map_err(|error| error.1)? {
                let mut missing = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<String>, _>>()?;
                // The second round finds a parent that moved during the first.
                for session in [own].into_iter().chain(&self.sessions).chain(&self.sessions) {
                    if !missing.is_empty() {
                        missing = self.call(session, "parent_apply", "look", &missing).await?;
                    }
                }
                let Err(error) = self.call(own, "apply", "orphaned", &missing).await else { continue };
                let violation = error.as_db_error().filter(|error| *error.code() == SqlState::FOREIGN_KEY_VIOLATION);
                let Some(violation) = violation else { return Err(error.into()) };
                return Ok(Some(format!(
                    "{} is broken on {shard}: {}",
                    self.key,
                    violation.detail().unwrap_or_default()
                )));
            }
        }
        Ok(None)
    }
}
