//! A named point in every shard's WAL that no commit straddles, so that all shards can be restored to it.
//!
//! The points are written while the commit barrier is closed. A transaction that is prepared at that time has no
//! decision yet, so recovery rolls it back on the restored shards.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::snapshot::ClosedBarrier;
use crate::timeouts::in_time;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::Login;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::{ShardState, Stored};
use shardwire_cluster::topology::Topology;
use shardwire_sql::quote;

const LONGEST_NAME: usize = 63;
const ATTEMPTS: usize = 5;
/// How long commits may run between two attempts.
const RETRY_AFTER: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_millis(100);

const PREREQUISITES: &str = "SELECT current_setting('wal_level') <> 'minimal',
    has_function_privilege('pg_create_restore_point(text)', 'EXECUTE')
        AND has_function_privilege('pg_switch_wal()', 'EXECUTE'),
    EXISTS (SELECT FROM shardwire.restore_points WHERE name = $1)";
const CREATE: &str = "SELECT lsn::text, pg_walfile_name(lsn) FROM pg_create_restore_point($1) lsn";
const ARCHIVE: &str = "SELECT current_setting('archive_mode') <> 'off',
    coalesce(left(last_archived_wal, 24) >= $1 COLLATE \"C\", false) FROM pg_stat_archiver";

/// One sharded database, with the roles that may have prepared its transactions.
pub struct ShardedDatabase<'a> {
    pub topology: &'a Topology,
    pub logins: &'a [Login],
}

/// Where one shard's point is.
pub struct RestorePoint<'a> {
    pub shard: &'a Shard,
    pub lsn: String,
    pub wal_file: String,
}

/// Makes the point in all these databases at once, because recovery stops a whole server at the first point of a name.
pub async fn create<'a>(name: &str, databases: &[ShardedDatabase<'a>]) -> Result<Vec<RestorePoint<'a>>> {
    if name.is_empty() || name.len() > LONGEST_NAME || name.contains(char::is_control) {
        let message =
            format!("a restore point's name must be 1 to {LONGEST_NAME} bytes long, without control characters");
        return Err(Error::new(sqlstate::INVALID_PARAMETER_VALUE, message));
    }
    let shards: Vec<&Shard> = databases.iter().flat_map(|it| &it.topology.shards).map(|shard| &**shard).collect();
    try_join_all(shards.iter().map(|shard| on(shard, check_prerequisites(shard, name)))).await?;
    try_join_all(databases.iter().map(|database| check_map(database.topology))).await?;

    let barriers = close_barriers(databases).await?;
    let written = async {
        try_join_all(shards.iter().map(|shard| on(shard, in_time(reserve(shard, name))))).await?;
        let mut writes = Vec::new();
        for (database, barrier) in databases.iter().zip(&barriers) {
            let topology: &'a Topology = database.topology;
            writes.extend(topology.shards.iter().map(|shard| on(shard, in_time(write(shard, barrier, name)))));
        }
        let points = try_join_all(writes).await?;
        try_join_all(barriers.into_iter().map(ClosedBarrier::open)).await?;
        try_join_all(databases.iter().map(|database| check_map(database.topology))).await?;
        Ok(points)
    };
    written.await.map_err(|error: Error| error.with_hint("Never restore to this name. Try again with another."))
}

impl RestorePoint<'_> {
    /// Ends the point's WAL file, and waits until it is archived. Returns false if the server archives nothing.
    pub async fn archive(&self, patience: Duration) -> Result<bool> {
        let deadline = Instant::now() + patience;
        let archived = async {
            let control = self.shard.control().await?;
            control.batch_execute("SELECT pg_switch_wal()").await?;
            loop {
                let row = control.query_typed_one(ARCHIVE, &[(&self.wal_file, Type::TEXT)]).await?;
                let (is_archiving, is_archived): (bool, bool) = (row.try_get(0)?, row.try_get(1)?);
                if !is_archiving || is_archived {
                    return Ok(is_archiving);
                }
                if Instant::now() >= deadline {
                    let message = format!("the WAL file {} was not archived within {patience:?}", self.wal_file);
                    let hint =
                        "Look at pg_stat_archiver and the server's log. The point can be used once the file is there.";
                    return Err(Error::new(sqlstate::IO_ERROR, message).with_hint(hint));
                }
                sleep(LOOK_EVERY).await;
            }
        };
        on(self.shard, archived).await
    }
}

/// Names the shard in any error.
async fn on<T>(shard: &Shard, work: impl Future<Output = Result<T>>) -> Result<T> {
    work.await.map_err(|error| shard.tag_error(error))
}

async fn check_prerequisites(shard: &Shard, name: &str) -> Result<()> {
    shard.migrate().await?;
    let row = shard.control().await?.query_typed_one(PREREQUISITES, &[(&name, Type::TEXT)]).await?;
    match (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?) {
        (false, _, _) => Err(Error::new(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, "wal_level is minimal")
            .with_hint("Set wal_level to replica or logical, and restart the server.")),
        (_, false, _) => {
            let role = quote::name(&shard.url().login.role);
            let hint = format!("Run GRANT EXECUTE ON FUNCTION pg_create_restore_point, pg_switch_wal TO {role} there.");
            Err(Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, "the role may not create restore points").with_hint(hint))
        }
        (_, _, true) => Err(name_is_taken(name)),
        (true, true, false) => Ok(()),
    }
}

fn name_is_taken(name: &str) -> Error {
    Error::new(sqlstate::UNIQUE_VIOLATION, format!("the name {name:?} has been used for a restore point"))
        .with_hint("Choose another. With two points of one name, the shards could stop at different ones.")
}

/// While rows move, some are on servers that the map does not list yet.
async fn check_map(topology: &Topology) -> Result<()> {
    let stored = Stored::read(&*topology.home()?.control().await?).await?;
    if stored.state == ShardState::Ready && stored.revision == topology.stored.revision {
        return Ok(());
    }
    Err(Error::new(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, "the shard map is being changed")
        .with_hint("Wait until the command that moves rows has finished, or undo it."))
}

async fn close_barriers(databases: &[ShardedDatabase<'_>]) -> Result<Vec<ClosedBarrier>> {
    let mut attempts = 1..ATTEMPTS;
    loop {
        let closing = databases.iter().map(|database| ClosedBarrier::on_all(database.topology, database.logins));
        match try_join_all(closing).await {
            Err(_) if attempts.next().is_some() => sleep(RETRY_AFTER).await,
            outcome => return outcome,
        }
    }
}

/// Records the name before any point has it, so that it stays taken if this command fails halfway.
async fn reserve(shard: &Shard, name: &str) -> Result<()> {
    let sql = "INSERT INTO shardwire.restore_points (name) VALUES ($1)";
    match shard.control().await?.query_typed(sql, &[(&name, Type::TEXT)]).await {
        Err(error) if error.code() == Some(&SqlState::UNIQUE_VIOLATION) => Err(name_is_taken(name)),
        outcome => Ok(outcome.map(drop)?),
    }
}

/// Uses the connection that holds the barrier's lock, so that no failover can come between the two.
async fn write<'a>(shard: &'a Shard, barrier: &ClosedBarrier, name: &str) -> Result<RestorePoint<'a>> {
    let connection = barrier.connection(shard.id).ok_or_else(|| Error::internal("the commit barrier is open"))?;
    let row = connection.query_typed_one(CREATE, &[(&name, Type::TEXT)]).await?;
    Ok(RestorePoint { shard, lsn: row.try_get(0)?, wal_file: row.try_get(1)? })
}
