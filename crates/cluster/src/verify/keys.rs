//! Proves the keys that the router enforces across shards: each unique value has its claim and each claim its row, and
//! each referencing row has its parent. It can also make the claims again.

use std::pin::pin;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;

use crate::claims::{ClaimTotals, KeyFunctions};
use crate::control::ControlSession;
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_catalog::{CrossShardKey, KeyKind};

const BATCH: usize = 2000;

/// What is to be said about a key, as a sentence.
pub enum KeyFinding {
    Wrong(String),
    Repaired(String),
}

/// The router's functions of one key, with a session on each shard.
struct KeySessions<'a> {
    key: &'a CrossShardKey<'a>,
    topology: &'a Topology,
    functions: KeyFunctions<'a>,
    sessions: Vec<ControlSession>,
}

pub async fn check_key(topology: &Topology, key: &CrossShardKey<'_>, repairs: bool) -> Result<Option<KeyFinding>> {
    let functions = KeyFunctions { id: &key.id, secret: topology.secret.expose() };
    let shards = KeySessions { key, topology, functions, sessions: connect(topology).await? };
    match key.kind {
        KeyKind::Unique { .. } => shards.check_claims(repairs).await,
        KeyKind::Foreign { is_validated: false, .. } => Ok(None),
        KeyKind::Foreign { .. } => Ok(shards.check_parents().await?.map(KeyFinding::Wrong)),
    }
}

async fn connect(topology: &Topology) -> Result<Vec<ControlSession>> {
    try_join_all(topology.shards.iter().map(|shard| shard.session())).await
}

impl KeySessions<'_> {
    /// Writers wait only if the checksums differ, which a commit between two shards' reads is enough for.
    async fn check_claims(&self, repairs: bool) -> Result<Option<KeyFinding>> {
        if self.totals().await?.agree() {
            return Ok(None);
        }
        while let Err(error) = self.lock_out_writers().await {
            if error.code() != Some(&SqlState::LOCK_NOT_AVAILABLE) {
                return Err(error.into());
            }
            self.on_each("ROLLBACK").await?;
        }
        let totals = self.totals().await?;
        if totals.agree() {
            return Ok(None);
        }
        let problem =
            format!("{} has {} values, and its {} claims do not match them", self.key, totals.values, totals.claims);
        if !repairs {
            return Ok(Some(KeyFinding::Wrong(format!("{problem}; run \"shardwire verify --repair\""))));
        }
        Ok(Some(match self.remake_claims().await? {
            Some(value) => KeyFinding::Wrong(format!(
                "{} has the value {value} in several rows; change or delete all but one, and repair again",
                self.key
            )),
            None => KeyFinding::Repaired(format!("{problem}; they have been made again")),
        }))
    }

    /// A writer may hold a later shard and wait for an earlier one, so each wait is short.
    async fn lock_out_writers(&self) -> Result<(), tokio_postgres::Error> {
        let (table, claims) = (self.key.table.sql(), self.functions.table());
        self.on_each(&format!(
            "BEGIN; SET LOCAL lock_timeout = '200ms'; LOCK ONLY {table}, {claims} IN SHARE ROW EXCLUSIVE MODE; \
             SET LOCAL lock_timeout = 0"
        ))
        .await
    }

    /// The shards commit one by one. That is safe, since each goes from its old claims to all the right ones.
    async fn remake_claims(&self) -> Result<Option<String>> {
        // An ALTER TABLE that waits for the locks above would otherwise keep the readers waiting behind it for ever.
        let readers = connect(self.topology).await?;
        try_join_all(readers.iter().map(|reader| reader.batch_execute("SET lock_timeout = '10s'"))).await?;
        self.on_each(&format!("DELETE FROM {}", self.functions.table())).await?;
        let duplicate = self.functions.claim_all(&readers, &self.sessions).await?;
        self.on_each("COMMIT").await?;
        Ok(duplicate)
    }

    async fn on_each(&self, sql: &str) -> Result<(), tokio_postgres::Error> {
        for session in &self.sessions {
            session.batch_execute(sql).await?;
        }
        Ok(())
    }

    async fn totals(&self) -> Result<ClaimTotals> {
        self.functions.totals(self.sessions.iter().map(|session| &**session)).await
    }

    async fn check_parents(&self) -> Result<Option<String>> {
        for (shard, own) in self.topology.shards.iter().zip(&self.sessions) {
            let (reader, parameters): (_, [&(dyn ToSql + Sync); 4]) =
                (shard.session().await?, [&self.functions.secret, &"values", &0i32, &"[]"]);
            let rows = pin!(reader.query_raw(&self.functions.sql("apply"), parameters).await?);
            let mut batches = rows.try_chunks(BATCH);
            while let Some(rows) = batches.try_next().await.map_err(|error| error.1)? {
                let mut missing = rows.iter().map(|row| row.try_get(0)).collect::<Result<Vec<String>, _>>()?;
                // The second round finds a parent that moved during the first.
                for session in [own].into_iter().chain(&self.sessions).chain(&self.sessions) {
                    if !missing.is_empty() {
                        missing = self.functions.call(session, ("parent_apply", "look"), shard.id, &missing).await?;
                    }
                }
                let Err(error) = self.functions.call(own, ("apply", "orphaned"), shard.id, &missing).await else {
                    continue;
                };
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
