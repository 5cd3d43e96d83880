//! Everything that the clients of one process share.

pub mod reload;
pub mod sweep;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use shardwire_base::error::{Error, Result};
use shardwire_cluster::config::Config;
use shardwire_cluster::database::Database;
use shardwire_cluster::restricted_roles;
use shardwire_cluster::workers::Workers;
use shardwire_session::client_handle::Clients;
use shardwire_session::login::Authenticator;
use shardwire_session::service::{Common, Service};

/// By the name of their database.
type Services = BTreeMap<String, Arc<Service>>;

/// The logins in progress, oldest first. Dropping a sender ends its login.
pub type Logins = Mutex<BTreeMap<u64, oneshot::Sender<()>>>;

pub struct Router {
    config: ArcSwap<Config>,
    authenticator: ArcSwap<Authenticator>,
    services: ArcSwap<Services>,
    pub clients: Arc<Clients>,
    pub common: Common,
    pub started: SystemTime,
    /// Cancelled to start the drain.
    pub stopping: CancellationToken,
    pub logins: Logins,
    config_path: PathBuf,
    reloading: tokio::sync::Mutex<()>,
    last_reload_succeeded: AtomicBool,
}

impl Router {
    pub async fn start(config_path: &Path, config: Config) -> Result<Arc<Self>> {
        let authenticator = Authenticator::new(&config)?;
        let workers = Workers::start(config.server.threads, config.server.io_uring)
            .map_err(|error| Error::internal(format!("could not start threads: {error}")))?;
        let common = Common::new(&config.server, workers);
        let mut services = Services::default();
        for database in &config.databases {
            let opened = Database::open(database, &config.server).await?;
            restricted_roles::check(&config, &database.name, &opened.topology().shards).await?;
            services.insert(database.name.clone(), Service::start(opened, &common));
        }
        Ok(Arc::new(Self {
            config: ArcSwap::from_pointee(config),
            authenticator: ArcSwap::from_pointee(authenticator),
            services: ArcSwap::from_pointee(services),
            clients: Arc::clone(&common.clients),
            common,
            started: SystemTime::now(),
            stopping: CancellationToken::new(),
            logins: Logins::default(),
            config_path: config_path.to_owned(),
            reloading: tokio::sync::Mutex::default(),
            last_reload_succeeded: AtomicBool::new(true),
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

    /// In the order of their names.
    pub fn services(&self) -> Vec<Arc<Service>> {
        self.services.load().values().cloned().collect()
    }

    /// Installs a reloaded config. A login reads these three in the opposite order, so a user that the new
    /// authenticator accepts is in the config, and a database in the config has a service.
    fn switch_to(&self, config: Config, authenticator: Authenticator, services: Services) {
        self.services.store(Arc::new(services));
        self.config.store(Arc::new(config));
        self.authenticator.store(Arc::new(authenticator));
    }

    pub fn last_reload_succeeded(&self) -> bool {
        self.last_reload_succeeded.load(Ordering::Relaxed)
    }

    fn note_reload(&self, succeeded: bool) {
        self.last_reload_succeeded.store(succeeded, Ordering::Relaxed);
    }
}
