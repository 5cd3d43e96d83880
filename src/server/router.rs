//! Everything that the clients of one process share.

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;

use crate::client::login::Authenticator;
use crate::client::plan_cache::PlanCache;
use crate::client::presence::Clients;
use crate::client::service::{Common, Service};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::shard::database::Database;
use crate::workers::Workers;

pub struct Router {
    config: ArcSwap<Config>,
    authenticator: ArcSwap<Authenticator>,
    services: ArcSwap<HashMap<String, Arc<Service>>>,
    pub clients: Clients,
}

impl Router {
    pub async fn start(config: Config) -> Result<Arc<Self>> {
        let authenticator = Authenticator::new(&config)?;
        let workers = Workers::start(config.server.threads)
            .map_err(|error| Error::internal(format!("could not start threads: {error}")))?;
        let common = Common {
            plans: Arc::new(PlanCache::new(config.server.plan_cache_bytes)),
            gathered_bytes: Arc::default(),
            workers,
        };
        let mut services = HashMap::default();
        for database in &config.databases {
            let opened = Database::open(database, &config.server).await?;
            services.insert(database.name.clone(), Service::start(opened, &common));
        }
        Ok(Arc::new(Self {
            config: ArcSwap::from_pointee(config),
            authenticator: ArcSwap::from_pointee(authenticator),
            services: ArcSwap::from_pointee(services),
            clients: Clients::default(),
        }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    pub fn authenticator(&self) -> Arc<Authenticator> {
        self.authenticator.load_full()
    }

    pub fn service(&self, database: &str) -> Option<Arc<Service>> {
        self.services.load().get(database).cloned()
    }
}
