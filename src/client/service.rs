//! What all clients of one database share.

use std::sync::Arc;

use super::plan_cache::PlanCache;
use crate::shard::database::Database;
use crate::shard::listen::Listeners;
use crate::txn::deadlock::Deadlocks;
use crate::txn::recovery;

pub struct Service {
    pub database: Arc<Database>,
    pub deadlocks: Arc<Deadlocks>,
    pub listeners: Listeners,
    /// Shared with the other databases too: catalog generations keep their entries apart.
    pub plans: Arc<PlanCache>,
}

impl Service {
    /// Starts the database's background work, which ends with its last client once the service is dropped.
    pub fn start(database: Arc<Database>, plans: Arc<PlanCache>) -> Arc<Self> {
        recovery::spawn(&database);
        let (deadlocks, listeners) = (Deadlocks::spawn(&database), Listeners::new(Arc::clone(&database)));
        Arc::new(Self { database, deadlocks, listeners, plans })
    }
}
