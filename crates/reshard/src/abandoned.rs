//! Ends the transactions that a frozen or cut-off router has left open. New slots and table locks would wait for them
//! for ever. Where rows leave a shard that stays in service, the router's idle connections are ended too.
//!
//! A backend does not say which router it serves. Its transaction counts as abandoned if a router at the same address
//! has fallen silent, the transaction has begun no statement since, and no running router has announced the backend.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::sleep;

use shardwire_base::error::Result;
use shardwire_cluster::config::{DatabaseConfig, ServerConfig};
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::database::{BACKEND_LOCK_CLASS, ask_for_live_backends};
use shardwire_cluster::hold::SILENCE_LIMIT;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;
use shardwire_sql::quote;

const INTERVAL: Duration = Duration::from_secs(1);
const SILENCE_SECONDS: u64 = SILENCE_LIMIT.as_secs();

/// A router process, as seen through its control connections. A running one probes each shard every second.
struct RouterProcess {
    /// Empty for a Unix socket.
    address: String,
    silent_seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ended {
    Transactions,
    Connections,
}

/// Does the work, and meanwhile ends the abandoned transactions on the database's shards.
pub async fn ending_abandoned_transactions<T>(
    config: &DatabaseConfig,
    server: &ServerConfig,
    work: impl Future<Output = T>,
) -> T {
    ending(Ended::Transactions, config, server, work).await
}

/// Does the work, and meanwhile ends all connections of silent routers to the database's shards.
pub async fn ending_silent_routers<T>(
    config: &DatabaseConfig,
    server: &ServerConfig,
    work: impl Future<Output = T>,
) -> T {
    ending(Ended::Connections, config, server, work).await
}

async fn ending<T>(ended: Ended, config: &DatabaseConfig, server: &ServerConfig, work: impl Future<Output = T>) -> T {
    let keep_watching = async {
        loop {
            sleep(SILENCE_LIMIT / 2).await;
            if let Err(error) = watch(ended, config, server).await {
                tracing::debug!(%error, "cannot look for abandoned transactions");
            }
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = keep_watching => never,
    }
}

/// Waits for a router to fall silent, then ends its transactions until it is gone.
async fn watch(ended: Ended, config: &DatabaseConfig, server: &ServerConfig) -> Result<()> {
    let topology = super::current(config, server).await?;
    while silent_routers(&topology).await?.is_empty() {
        sleep(INTERVAL).await;
    }
    let sessions = try_join_all(topology.shards.iter().map(|shard| ask_for_live_backends(shard))).await?;
    loop {
        let silent = silent_routers(&topology).await?;
        if silent.is_empty() {
            return Ok(());
        }
        for (shard, session) in topology.shards.iter().zip(&sessions) {
            let sql = termination(ended, config, &silent, &live_backends(session).await?);
            // A role may see and end only its own backends. The control connections go last, since they show the router.
            for login in config.logins.iter().map(Some).chain([None]) {
                if let [Some(pids)] = &shard.dial(login, &[]).await?.ask(&sql).await?[..] {
                    tracing::warn!("ended what a silent router left open on {shard}: pid {pids}");
                }
            }
        }
        sleep(INTERVAL).await;
    }
}

/// Asks every shard, since a router that froze while starting may have control connections to only some.
async fn silent_routers(topology: &Topology) -> Result<Vec<RouterProcess>> {
    let by_shard = try_join_all(topology.shards.iter().map(|shard| silent_routers_on(shard))).await?;
    Ok(by_shard.into_iter().flatten().collect())
}

async fn silent_routers_on(shard: &Shard) -> Result<Vec<RouterProcess>> {
    let sql = format!(
        "SELECT coalesce(host(client_addr), ''), date_part('epoch', now() - max(state_change)) FROM pg_stat_activity
         WHERE datname = current_database() AND application_name ~ '^shardwire [0-9a-f]{{8}}$'
         GROUP BY application_name, 1 HAVING max(state_change) < now() - interval '{SILENCE_SECONDS} s'"
    );
    let rows = shard.control().await?.query(&sql, &[]).await?;
    rows.iter().map(|row| Ok(RouterProcess { address: row.try_get(0)?, silent_seconds: row.try_get(1)? })).collect()
}

/// The pids of the pooled connections that running routers have announced, of their control connections, and of
/// the connections of commands.
async fn live_backends(session: &ControlSession) -> Result<Vec<i32>> {
    let sql = format!(
        "WITH own AS (
             SELECT pid FROM pg_stat_activity WHERE application_name ~ '^shardwire command '
                 OR substring(application_name FROM '^shardwire [0-9a-f]{{8}}') IN (
                 SELECT application_name FROM pg_stat_activity
                 WHERE datname = current_database() AND application_name ~ '^shardwire [0-9a-f]{{8}}$'
                     AND state_change >= now() - interval '{SILENCE_SECONDS} s')
         )
         SELECT ARRAY(SELECT pid FROM own UNION ALL
             SELECT objid::int FROM pg_locks JOIN own USING (pid)
             WHERE locktype = 'advisory' AND classid = {BACKEND_LOCK_CLASS})"
    );
    Ok(session.query_one(&sql, &[]).await?.try_get(0)?)
}

/// A query that ends the abandoned transactions of its own role, and returns their pids as one text.
fn termination(ended: Ended, config: &DatabaseConfig, silent: &[RouterProcess], live: &[i32]) -> String {
    let which = match ended {
        Ended::Transactions => "usename = session_user AND xact_start IS NOT NULL AND wait_event_type = 'Client'",
        // The config does not list the roles that log in with their own passwords.
        Ended::Connections if config.auth_query.is_some() => {
            "(usename = session_user OR current_setting('is_superuser') = 'on')"
        }
        Ended::Connections => "usename = session_user",
    };
    // The router's last probe may have come some time before it fell silent.
    let is_from = |RouterProcess { address, silent_seconds }: &RouterProcess| {
        format!(
            "coalesce(host(client_addr), '') = {} AND date_part('epoch', now() - query_start) > {silent_seconds} - {SILENCE_SECONDS}",
            quote::literal(address)
        )
    };
    format!(
        "SET search_path = pg_catalog, pg_temp;
         SELECT string_agg(pid::text, ', ') FILTER (WHERE pg_terminate_backend(pid)) FROM pg_stat_activity
         WHERE datname = current_database() AND backend_type = 'client backend'
             AND {which} AND pid <> ALL (ARRAY{live:?}::int[])
             AND query_start < now() - interval '{SILENCE_SECONDS} s' AND ({})",
        silent.iter().map(is_from).collect::<Vec<_>>().join(" OR ")
    )
}
