//! One shard's prepared part of a transaction. Those of other clusters, databases and programs are never touched.

use std::time::Duration;

use deadpool_postgres::ClientWrapper;

use crate::decision::{Decision, PreparedName};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_cluster::config::Login;
use shardwire_cluster::connection::ReplyAction;
use shardwire_cluster::control::SETTINGS;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::target::ServerRole;
use shardwire_cluster::topology::Topology;
use shardwire_sql::quote;

const SCAN: &str = "SELECT gid, owner::text, extract(epoch FROM clock_timestamp() - prepared)::float8, \
        owner = current_user OR current_setting('is_superuser')::bool \
    FROM pg_catalog.pg_prepared_xacts WHERE database = current_database()";

const RETRY_AFTER: Duration = Duration::from_millis(10);
const RETRIES: usize = 200;

pub struct PreparedPart {
    pub name: PreparedName,
    pub age: Duration,
    /// Only a superuser or the role that prepared it may finish it. This is that role, if the router's own is neither.
    needs_role: Option<String>,
}

impl PreparedPart {
    pub async fn scan(control: &ClientWrapper, topology: &Topology, shard: ShardId) -> Result<Vec<Self>> {
        let cluster = topology.cluster_id.to_string();
        let mut found = Vec::new();
        for row in control.query(&control.prepare_cached(SCAN).await?, &[]).await? {
            let name = PreparedName::parse(row.try_get(0)?);
            let Some(name) = name.filter(|name| name.cluster == cluster && name.shard == shard) else { continue };
            // The absolute value keeps a clock that was set back from delaying recovery.
            let age = Duration::try_from_secs_f64(row.try_get::<_, f64>(2)?.abs()).unwrap_or_default();
            let owner: Option<String> = row.try_get(1)?;
            let within_rights = row.try_get::<_, Option<bool>>(3)? == Some(true);
            found.push(Self { name, age, needs_role: owner.filter(|_| !within_rights) });
        }
        Ok(found)
    }

    /// On success the transaction is finished, by this call or by somebody else's with the same outcome.
    pub async fn finish(
        &self,
        outcome: Decision,
        control: &ClientWrapper,
        shard: &Shard,
        logins: &[Login],
    ) -> Result<()> {
        if outcome == Decision::Commit {
            shard.migrate().await?;
            control.batch_execute("SELECT shardwire.mark_commit(0)").await?;
        }
        let statement = outcome.statement(&self.name);
        let mut retries = 0..RETRIES;
        loop {
            let attempt = match &self.needs_role {
                None => control.batch_execute(&statement).await.map_err(Error::from),
                Some(role) => run_as(shard, role, logins, &statement).await,
            };
            match attempt {
                Err(error) if error.code() == sqlstate::UNDEFINED_OBJECT => return Ok(()),
                Err(error)
                    if error.code() == sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE && retries.next().is_some() =>
                {
                    tokio::time::sleep(RETRY_AFTER).await;
                }
                other => return other,
            }
        }
    }
}

/// Runs the statement on a new connection, because every pooled one may be waiting for this transaction's locks.
/// A role that the config has no login for is reached by `SET ROLE`.
async fn run_as(shard: &Shard, role: &str, logins: &[Login], statement: &str) -> Result<()> {
    let login = logins.iter().find(|login| login.role == role);
    let mut connection = shard.connect(ServerRole::Primary, login).await?;
    connection.query(SETTINGS, ReplyAction::Swallow);
    connection.query(&format!("SET ROLE {}", quote::name(role)), ReplyAction::Swallow);
    connection.query(statement, ReplyAction::Swallow);
    connection.settle().await
}
