//! What all clients of one database share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::plan_cache::PlanCache;
use crate::shard::database::Database;
use crate::shard::listen::Listeners;
use crate::txn::deadlock::Deadlocks;
use crate::txn::recovery;
use crate::workers::Workers;

/// What the services of one router share.
#[derive(Clone)]
pub struct Common {
    /// Catalog generations keep the databases' entries apart.
    pub plans: Arc<PlanCache>,
    pub gathered_bytes: Arc<AtomicUsize>,
    pub workers: Arc<Workers>,
}

pub struct Service {
    pub database: Arc<Database>,
    pub deadlocks: Arc<Deadlocks>,
    pub listeners: Listeners,
    pub common: Common,
}

impl Service {
    /// Starts the database's background work, which ends with its last client once the service is dropped.
    pub fn start(database: Arc<Database>, common: &Common) -> Arc<Self> {
        recovery::spawn(&database);
        let (deadlocks, listeners) = (Deadlocks::spawn(&database), Listeners::new(Arc::clone(&database)));
        Arc::new(Self { database, deadlocks, listeners, common: common.clone() })
    }
}
