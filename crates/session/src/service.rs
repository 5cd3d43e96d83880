//! What all clients of one database share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::activity::Activity;
use super::client_handle::Clients;
use super::long_statements::LongStatements;
use super::statement_cache::StatementCache;
use crate::meter::stats::{Stats, Totals};
use shardwire_cluster::config::ServerConfig;
use shardwire_cluster::database::Database;
use shardwire_cluster::listen::Listeners;
use shardwire_cluster::workers::Workers;
use shardwire_engine::local_writes::LocalWrites;
use shardwire_engine::look_up::RowLocations;
use shardwire_engine::plan_cache::PlanCache;
use shardwire_txn::deadlock::Deadlocks;
use shardwire_txn::recovery;
use shardwire_txn::row_usage::RowUsage;
use shardwire_txn::settings::encoding::Encodings;
use shardwire_txn::snapshot::SnapshotManager;

/// What the services of one router share.
#[derive(Clone)]
pub struct Common {
    /// One cache serves all databases: its keys include the catalog generation, which differs between them.
    pub plans: Arc<PlanCache>,
    pub(crate) statements: Arc<StatementCache>,
    pub row_usage: Arc<RowUsage>,
    /// The bytes of large messages that all clients hold.
    pub message_bytes: Arc<AtomicUsize>,
    pub(crate) long_statements: LongStatements,
    pub workers: Arc<Workers>,
    pub clients: Arc<Clients>,
    pub(crate) encodings: Arc<Encodings>,
}

impl Common {
    pub fn new(server: &ServerConfig, workers: Arc<Workers>) -> Self {
        let statement_bytes = server.plan_cache_bytes / 8;
        Self {
            plans: Arc::new(PlanCache::new(server.plan_cache_bytes - statement_bytes)),
            statements: Arc::new(StatementCache::new(statement_bytes)),
            row_usage: Arc::default(),
            message_bytes: Arc::default(),
            long_statements: LongStatements::default(),
            workers,
            clients: Arc::default(),
            encodings: Arc::default(),
        }
    }
}

pub struct Service {
    pub database: Arc<Database>,
    pub deadlocks: Arc<Deadlocks>,
    pub snapshots: Arc<SnapshotManager>,
    pub listeners: Listeners,
    pub(crate) activity: Arc<Activity>,
    pub(crate) row_locations: RowLocations,
    pub(crate) local_writes: LocalWrites,
    pub common: Common,
    pub stats: Arc<Stats>,
    /// Overdue prepared transactions that recovery cannot finish yet.
    pub in_doubt: Arc<AtomicUsize>,
}

impl Service {
    /// Starts the database's background work, which ends with its last client once the service is dropped.
    pub fn start(database: Arc<Database>, common: &Common) -> Arc<Self> {
        let (in_doubt, stats) = (recovery::spawn(&database), Arc::new(Stats::new(database.server().slow_statement)));
        let (deadlocks, listeners) = (Deadlocks::spawn(&database), Listeners::new(Arc::clone(&database)));
        Arc::new(Self {
            activity: Activity::start(&database, &common.clients),
            database,
            deadlocks,
            snapshots: SnapshotManager::new(),
            listeners,
            row_locations: RowLocations::default(),
            local_writes: LocalWrites::default(),
            common: common.clone(),
            stats,
            in_doubt,
        })
    }

    pub fn totals(&self) -> Totals {
        self.stats.totals(self.database.topology().shards.iter().map(|shard| shard.pools.waits.total_micros()).sum())
    }
}
