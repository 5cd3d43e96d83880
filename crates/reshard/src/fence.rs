//! Fences a source off for the cutover. It is marked as retired and then its connections are ended, so any connection
//! is either ended or sees the mark.

use std::time::Duration;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::Login;
use shardwire_cluster::control::{APPLICATION_NAME, ControlSession};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::AdvisoryLock;

/// Matches the last query of a router's listen connection. A client's own `LISTEN` never reaches a shard.
const ONLY_LISTENS: &str = r#"^((UN)?LISTEN ("[^"]*")+;)+$"#;
const POLL: Duration = Duration::from_millis(2);

pub struct Fence<'a> {
    shard: &'a Shard,
    session: ControlSession,
    logins: &'a [Login],
}

impl<'a> Fence<'a> {
    pub async fn new(shard: &'a Shard, logins: &'a [Login]) -> Result<Self> {
        let session = shard.session().await?;
        session.batch_execute("SET synchronous_commit = on").await?;
        Ok(Self { shard, session, logins })
    }

    pub async fn retire(&self, cutover: &str) -> Result<()> {
        let retired = self.session.execute("UPDATE shardwire.identity SET retired_by = $1", &[&cutover]).await;
        retired.map(drop).map_err(|error| self.shard.tag_error(error))
    }

    pub async fn lift(&self) -> Result<()> {
        let lifted = self.session.batch_execute("UPDATE shardwire.identity SET retired_by = NULL").await;
        lifted.map_err(|error| self.shard.tag_error(error))
    }

    /// Ends the other connections, and waits until they are gone. Returns an obstacle, if one cannot be ended.
    ///
    /// The routers' own connections go too: over one of them, recovery could ask this shard about a transaction that
    /// its successor decided. Only those that watch the home shard stay, and those that only listen, which would
    /// miss notifications if the cutover were given up.
    pub async fn evict(&self) -> Result<Option<String>> {
        let list = format!(
            "SELECT usename::text, array_agg(pid) FROM pg_stat_activity
             WHERE datname = current_database() AND usename IS NOT NULL AND application_name <> $1
                 AND coalesce(backend_type, 'client backend') = 'client backend'
                 AND coalesce(query, '') !~ $2
                 AND pid NOT IN (SELECT pid FROM pg_locks WHERE (classid, objid) = ({}) AND locktype = 'advisory' AND pid > 0)
             GROUP BY usename",
            AdvisoryLock::Present
        );
        let mut ended: Vec<i32> = Vec::new();
        for row in self.session.query(&list, &[&*APPLICATION_NAME, &ONLY_LISTENS]).await? {
            let (role, pids): (&str, Vec<i32>) = (row.try_get(0)?, row.try_get(1)?);
            match self.terminate(role, &pids).await {
                Err(error) if error.code() == sqlstate::INSUFFICIENT_PRIVILEGE => {
                    return Ok(Some(format!(
                        "{} has a connection of the role {role:?}, which only you can end",
                        self.shard
                    )));
                }
                outcome => outcome.map_err(|error| self.shard.tag_error(error))?,
            }
            ended.extend(pids);
        }
        let remaining = "SELECT FROM pg_stat_activity WHERE pid = ANY ($1) LIMIT 1";
        while self.session.query_opt(remaining, &[&ended]).await?.is_some() {
            tokio::time::sleep(POLL).await;
        }
        Ok(None)
    }

    /// Ends these backends, logging in as their role if needed, since any role may end its own.
    async fn terminate(&self, role: &str, pids: &[i32]) -> Result<()> {
        let sql = format!("SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.unnest(ARRAY{pids:?}) pid");
        let outcome = self.session.batch_execute(&sql).await.map_err(Error::from);
        match (outcome, self.logins.iter().find(|login| login.role == role)) {
            (Err(error), Some(login)) if error.code() == sqlstate::INSUFFICIENT_PRIVILEGE => {
                self.shard.dial(Some(login), &[]).await?.ask(&sql).await.map(drop)
            }
            (outcome, _) => outcome,
        }
    }

    /// Whether the source has a prepared transaction, from a router or not. Its commit would come too late to reach the
    /// targets.
    pub async fn has_prepared(&self) -> Result<bool> {
        let sql = "SELECT FROM pg_prepared_xacts WHERE database = current_database() LIMIT 1";
        Ok(self.session.query_typed_opt(sql, &[]).await?.is_some())
    }
}
