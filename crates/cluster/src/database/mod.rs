//! A sharded database as this router sees it. The topology and the catalog change only together with the stored ones.

mod batches;
mod catalogs;
pub mod failover_monitor;
mod live_backends;
pub mod prepared_topology;
mod probe;
mod role_settings;
pub mod roles;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use arc_swap::ArcSwap;
use futures_util::future::join;
use tokio::sync::Notify;

use self::catalogs::CatalogVersion;
pub use self::live_backends::{BACKEND_LOCK_CLASS, ask_for_live_backends};
use self::prepared_topology::PreparedTopology;
use self::roles::Roles;
use self::watch::RouterRegistration;
use super::load_catalog;
use super::store::{map_copy, mismatch};
use crate::admission::{Admission, Permit, Reason};
use crate::config::{DatabaseConfig, ServerConfig};
use crate::hold::Hold;
use crate::moves::{BatchAdmission, Users};
use crate::setup;
use crate::setup::Found;
use crate::shard::{Health, Shard};
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_catalog::Catalog;

pub struct Database {
    name: String,
    pub roles: Roles,
    config: ArcSwap<DatabaseConfig>,
    server: ArcSwap<ServerConfig>,
    topology: ArcSwap<Topology>,
    catalog: ArcSwap<Catalog>,
    /// Incremented after the topology or the catalog is replaced.
    change_count: AtomicU64,
    /// Whether a shard's URL lists several hosts.
    has_standbys: AtomicBool,
    basis: ArcSwap<CatalogVersion>,
    /// Locked while the catalog or the topology is replaced.
    replacing: tokio::sync::Mutex<()>,
    admission: Arc<Admission>,
    pub batch_admission: BatchAdmission,
    upcoming: ArcSwap<Vec<Arc<Shard>>>,
    saw_retirement: Notify,
    topology_changed: tokio::sync::watch::Sender<()>,
}

/// The topology and the catalog that a router would start with, read without changing anything.
pub struct Inspection {
    pub topology: Topology,
    pub catalog: Catalog,
    pub standing: ConfigMatch,
}

/// How a config relates to what the shards have stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigMatch {
    NeverStarted,
    Current,
    /// It has rules that the next start will store.
    NewRules,
    /// It lists shards that a reshard has retired.
    Outdated,
}

impl Database {
    /// Opens the database and starts its background tasks. One shard has to be up; at the first start, every shard does.
    pub async fn open(config: &DatabaseConfig, server: &ServerConfig) -> Result<Arc<Self>> {
        let (registration, topology, (catalog, basis)) = match establish(config, server).await {
            Ok((agreed, checked)) => {
                let (registration, newer) = RouterRegistration::join(&agreed, server).await?;
                // New servers may have other built-in objects.
                let previous = checked.filter(|_| newer.is_none());
                let topology = newer.unwrap_or(agreed);
                let loading = join(catalogs::load(&topology, previous.as_ref()), map_copy::renew_all(&topology));
                let loaded = registration.keep_alive_during(loading).await.0?;
                (Some(registration), topology, loaded)
            }
            Err(cause) => {
                let (topology, source) = setup::without_home(config, server, cause.clone()).await?;
                tracing::warn!(database = config.name, "starting from the copy of the map on shard {source}: {cause}");
                topology.home()?.set_health(Health::Down(cause));
                let loaded = catalogs::load_provisional(source, &topology).await?;
                (None, topology, loaded)
            }
        };
        for fault in catalog.faults() {
            tracing::warn!(database = config.name, "{fault}");
        }
        let database = Arc::new(Self {
            name: config.name.clone(),
            roles: Roles::default(),
            config: ArcSwap::from_pointee(config.clone()),
            server: ArcSwap::from_pointee(server.clone()),
            topology: ArcSwap::from_pointee(topology),
            catalog: ArcSwap::from_pointee(catalog),
            change_count: AtomicU64::new(0),
            has_standbys: AtomicBool::new(false),
            basis: ArcSwap::from_pointee(basis),
            replacing: tokio::sync::Mutex::default(),
            admission: Arc::default(),
            batch_admission: BatchAdmission::default(),
            upcoming: ArcSwap::default(),
            saw_retirement: Notify::new(),
            topology_changed: tokio::sync::watch::Sender::new(()),
        });
        tokio::spawn(watch::run(Arc::downgrade(&database), registration));
        database.topology().shards.iter().for_each(|shard| database.probe(shard));
        database.note_standbys();
        Ok(database)
    }

    /// Reads the map and the catalog that `open` would end up with, and changes nothing.
    pub async fn inspect(config: &DatabaseConfig, server: &ServerConfig) -> Result<Inspection> {
        let (topology, standing) = match setup::resolve(config, server).await? {
            Found::Nothing => (setup::preview(config, server)?, ConfigMatch::NeverStarted),
            Found::Cluster { topology, config_is_outdated } => {
                let shards = topology.shards.iter().map(|shard| shard.for_inspection()).collect();
                let topology = Topology::new(topology.stored, shards);
                match setup::proposed_rules(&topology, config, config_is_outdated).await? {
                    Some(proposed) => (proposed, ConfigMatch::NewRules),
                    None => (topology, if config_is_outdated { ConfigMatch::Outdated } else { ConfigMatch::Current }),
                }
            }
        };
        let catalog = load_catalog::load(&topology, None).await?;
        Ok(Inspection { topology, catalog, standing })
    }

    /// Takes a new config without dropping a client. On an error the old one stays in force.
    pub async fn reconfigure(&self, config: &DatabaseConfig, server: &ServerConfig) -> Result<()> {
        let (old, topology) = (self.config(), self.topology());
        let addressed = if (&old.shards, &old.rules, &old.colos) == (&config.shards, &config.rules, &config.colos) {
            // Certificates are read again, and no shard has to be up for that.
            Topology::at(topology.stored.clone(), topology.shards.iter().map(|shard| shard.url()).collect(), server)?
        } else {
            let is_ours = |found: &Found| matches!(found, Found::Cluster { topology: theirs, .. } if theirs.cluster_id == topology.cluster_id);
            let other = || mismatch("the new list of shards is another cluster", "Restart the router to switch to it.");
            if !is_ours(&setup::resolve(config, server).await?) {
                return Err(other());
            }
            agree(config, server).await?.ok_or_else(other)?
        };
        let pairs = topology.shards.iter().zip(&addressed.shards).filter(|(shard, new)| shard.token() == new.token());
        let pairs: Vec<_> = pairs.collect();
        for (shard, new) in &pairs {
            shard.check_readdress(new).await?;
        }
        pairs.iter().for_each(|(shard, new)| shard.readdress(new));
        self.config.store(Arc::new(config.clone()));
        self.server.store(Arc::new(server.clone()));
        self.note_standbys();
        Ok(())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn config(&self) -> Arc<DatabaseConfig> {
        self.config.load_full()
    }

    pub fn server(&self) -> Arc<ServerConfig> {
        self.server.load_full()
    }

    pub fn topology(&self) -> Arc<Topology> {
        self.topology.load_full()
    }

    /// While this stays the same, so do the topology and the catalog. Reading it writes to no shared memory.
    #[inline]
    pub fn change_count(&self) -> u64 {
        self.change_count.load(SeqCst)
    }

    #[inline]
    pub fn has_standbys(&self) -> bool {
        self.has_standbys.load(SeqCst)
    }

    fn note_standbys(&self) {
        let shards = &self.topology().shards;
        self.has_standbys.store(shards.iter().any(|shard| shard.endpoint().url.hosts.len() > 1), SeqCst);
        if self.config().replica_reads {
            shards.iter().for_each(|shard| shard.standbys.start_watching());
        }
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.load_full()
    }

    /// The shards that a reshard is about to switch to, so that `LISTEN` connections to them can be opened beforehand.
    pub fn upcoming_shards(&self) -> Vec<Arc<Shard>> {
        self.upcoming.load().to_vec()
    }

    fn expect(&self, shards: Vec<Arc<Shard>>) {
        if !(shards.is_empty() && self.upcoming.load().is_empty()) {
            self.upcoming.store(Arc::new(shards));
            self.topology_changed.send_replace(());
        }
    }

    /// Fires after each change of the topology, or of the upcoming shards.
    pub fn topology_changes(&self) -> tokio::sync::watch::Receiver<()> {
        self.topology_changed.subscribe()
    }

    /// Admits a transaction; `None` while the database is paused or held. Read the topology and the catalog only
    /// afterwards.
    pub fn try_admit(&self) -> Option<Permit> {
        self.admission.try_admit()
    }

    pub async fn admit(&self) -> Permit {
        self.admission.admit().await
    }

    /// Resolves once a pause, a hold or a move of rows waits for open transactions to end.
    pub async fn admission_closed(&self) {
        tokio::select! {
            () = self.admission.closed() => {}
            () = self.batch_admission.of(Users::Writers).closed() => {}
        }
    }

    /// Makes new transactions wait, and returns when the open ones have ended, or on `resume`.
    pub async fn pause(&self) {
        self.admission.close(Reason::Paused);
        self.admission.drained(Reason::Paused).await;
    }

    pub fn resume(&self) {
        self.admission.open(Reason::Paused);
    }

    pub fn is_paused(&self) -> bool {
        self.admission.is_closed(Reason::Paused)
    }

    /// Waits until the caller's transaction, which must have a `Permit`, is the only one open on any router.
    pub async fn hold_routers(&self) -> Result<Hold> {
        let exemption = self.admission.exempt_from_hold();
        let mut hold = Hold::take_patiently(self.topology().home()?).await?;
        hold.exemption = Some(exemption);
        Ok(hold)
    }

    fn probe(self: &Arc<Self>, shard: &Arc<Shard>) {
        tokio::spawn(probe::run(Arc::downgrade(self), Arc::clone(shard)));
    }

    async fn switch_to(
        self: &Arc<Self>,
        topology: Topology,
        prepared_topology: Option<PreparedTopology>,
    ) -> Result<()> {
        let _no_reload = self.replacing.lock().await;
        let old = self.topology();
        let (topology, (catalog, basis)) = match prepared_topology {
            Some(prepared) if prepared.topology.stored.document == topology.stored.document => {
                (Topology::new(topology.stored, prepared.topology.shards), prepared.catalog)
            }
            _ => {
                // New servers may have other built-in objects.
                let previous = (topology.map.epoch == old.map.epoch).then(|| self.catalog());
                let previous = previous.filter(|_| !self.has_provisional_catalog());
                let loaded = catalogs::load(&topology, previous.as_deref()).await?;
                (topology, loaded)
            }
        };
        let topology = Arc::new(topology);
        self.catalog.store(Arc::new(catalog));
        self.basis.store(Arc::new(basis));
        self.topology.store(Arc::clone(&topology));
        self.change_count.fetch_add(1, SeqCst);
        old.shards.iter().filter(|shard| !topology.has(shard)).for_each(|shard| shard.sever());
        topology.shards.iter().filter(|shard| !old.has(shard)).for_each(|shard| self.probe(shard));
        self.note_standbys();
        self.topology_changed.send_replace(());
        let (epoch, shards) = (topology.map.epoch.0, topology.shards.len());
        tracing::info!(database = self.name, epoch, shards, "now following the newly stored map and rules");
        Ok(())
    }
}

/// Stores the map at the first start, and the config's new rules at a later one. A first start also returns the catalog
/// that it loaded, which makes the next load cheaper.
pub async fn establish(config: &DatabaseConfig, server: &ServerConfig) -> Result<(Topology, Option<Catalog>)> {
    loop {
        if let Some(topology) = agree(config, server).await? {
            return Ok((topology, None));
        }
        if let Some((topology, catalog)) = setup::first_start(config, server).await? {
            return Ok((topology, Some(catalog)));
        }
    }
}

/// Stores the config's rules if they are new, and returns the stored topology. `None` before the first start.
async fn agree(config: &DatabaseConfig, server: &ServerConfig) -> Result<Option<Topology>> {
    loop {
        let Found::Cluster { topology, config_is_outdated } = setup::resolve(config, server).await? else {
            return Ok(None);
        };
        if !setup::adopt_rules(&topology, config, config_is_outdated).await? {
            if config_is_outdated {
                let shards: Vec<_> = topology.shards.iter().map(|shard| shard.url().without_password()).collect();
                tracing::warn!(database = config.name, ?shards, "resharded since this config was written; update it");
            }
            return Ok(Some(topology));
        }
    }
}
