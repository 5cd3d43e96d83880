//! What all clients of one database share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tokio::sync::Semaphore;

use super::plan_cache::PlanCache;
use super::spool::TempFileUsage;
use crate::meter::stats::{Stats, Totals};
use shardwire_cluster::database::Database;
use shardwire_cluster::listen::Listeners;
use shardwire_cluster::workers::Workers;
use shardwire_txn::deadlock::Deadlocks;
use shardwire_txn::recovery;

pub const LONG_STATEMENT_TOKENS_AT_ONCE: usize = 2_000_000;

/// What the services of one router share.
#[derive(Clone)]
pub struct Common {
    /// Catalog generations keep the databases' entries apart.
    pub plans: Arc<PlanCache>,
    pub gathered_bytes: Arc<AtomicUsize>,
    pub temp_files: Arc<TempFileUsage>,
    /// What clients hold of large messages.
    pub message_bytes: Arc<AtomicUsize>,
    /// A permit for each token.
    pub long_statements: Arc<Semaphore>,
    pub workers: Arc<Workers>,
}

pub struct Service {
    pub database: Arc<Database>,
    pub deadlocks: Arc<Deadlocks>,
    pub listeners: Listeners,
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
        Arc::new(Self { database, deadlocks, listeners, common: common.clone(), stats, in_doubt })
    }

    pub fn totals(&self) -> Totals {
        self.stats.totals(self.database.topology().shards.iter().map(|shard| shard.pools.waits.total_micros()).sum())
    }
}
