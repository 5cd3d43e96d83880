//! Keeps the shared catalog up to date. A change made through a router is found in the log of schema changes, and one
//! made directly on a shard by that shard's fingerprint.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

use super::Database;
use super::probe::schema_fingerprint;
use crate::load_catalog::{self, ControlSource};
use crate::refresh_catalog::{CatalogSource, Suspects, match_oids, refresh};
use crate::shard::{Health, Shard};
use crate::store::CHANNEL;
use crate::store::change_log::LogPosition;
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_catalog::queries::{self, Query};
use shardwire_catalog::{Catalog, Oid};

const FINGERPRINT_TIMEOUT: Duration = Duration::from_secs(1);

/// What was read just before the catalog. A later difference means that the catalog may be stale.
#[derive(Clone, Default)]
pub struct CatalogVersion {
    position: LogPosition,
    /// The objects last taken from the log. The home shard may have committed them before the others did, so their OIDs
    /// there are read once more.
    unsettled: Vec<Oid>,
    /// Indexed by shard: its fingerprint when it was last compared as a whole. `None` if it has since failed to answer.
    fingerprints: Vec<Option<String>>,
    fingerprint_cost: Duration,
    /// The catalog is another shard's, because the home shard has not been up since the router started.
    is_provisional: bool,
}

/// What to look at besides the log.
enum Reason<'a> {
    Names(&'a [String]),
    /// This router has just committed changes to these objects, which are in order.
    Committed(&'a [Oid]),
    Everything,
}

pub async fn load(topology: &Topology, previous: Option<&Catalog>) -> Result<(Catalog, CatalogVersion)> {
    let home = topology.home()?;
    let position = LogPosition::read(&**home.control().await?).await.map_err(|error| home.tag_error(error))?;
    let started = Instant::now();
    let fingerprints = join_all(topology.shards.iter().map(|shard| fingerprint_if_up(shard))).await;
    let basis = CatalogVersion { position, fingerprints, fingerprint_cost: started.elapsed(), ..Default::default() };
    Ok((load_catalog::load(topology, previous).await?, basis))
}

/// The catalog of another shard, to serve with until the home shard is back. No schema change can commit meanwhile.
pub async fn load_provisional(source: ShardId, topology: &Topology) -> Result<(Catalog, CatalogVersion)> {
    let basis =
        CatalogVersion { fingerprints: vec![None; topology.shards.len()], is_provisional: true, ..Default::default() };
    Ok((load_catalog::load_from(source, topology).await?, basis))
}

async fn fingerprint_if_up(shard: &Shard) -> Option<String> {
    if shard.health() != Health::Up {
        return None;
    }
    timeout(FINGERPRINT_TIMEOUT, schema_fingerprint(shard)).await.ok()?.ok()
}

impl CatalogVersion {
    /// Whether the catalog needs a refresh, now that the log has this version.
    pub fn is_behind(&self, version: &str) -> bool {
        self.position.version != version || !self.unsettled.is_empty()
    }

    /// Has the OIDs of the shards that did not answer read again, once they do.
    fn distrust(&mut self, source: &ControlSource) {
        for shard in source.silent_shards() {
            self.fingerprints.get_mut(shard.index()).into_iter().for_each(|fingerprint| *fingerprint = None);
        }
    }
}

impl Database {
    /// Whether the catalog has another shard's OIDs, and will be replaced when the home shard is back.
    pub fn has_provisional_catalog(&self) -> bool {
        self.basis.load().is_provisional
    }

    /// Returns a catalog with every change that routers have committed, and with the present state of the objects that
    /// have these names.
    pub async fn refresh_catalog(&self, names: &[String]) -> Result<Arc<Catalog>> {
        self.follow_log(Reason::Names(names)).await
    }

    /// Compares every object with the home shard's. The cost grows with the size of the schema.
    pub async fn reload_catalog(&self) -> Result<Arc<Catalog>> {
        self.follow_log(Reason::Everything).await
    }

    /// Takes over a change that this router has committed on all shards, and notifies the other routers.
    pub async fn publish_changes(&self, objects: &[Oid]) -> Result<()> {
        self.follow_log(Reason::Committed(objects)).await?;
        let topology = self.topology();
        let notify = async { Ok(topology.home()?.control().await?.batch_execute(&format!("NOTIFY {CHANNEL}")).await?) };
        // The other routers also poll, so a failure only delays them.
        notify.await.or_else(|error: shardwire_base::error::Error| {
            tracing::debug!(%error, "cannot notify routers");
            Ok(())
        })
    }

    /// The shared catalog, and the objects that routers have changed since; `None` if any may have. A transaction may call
    /// this whatever it has locked.
    pub async fn catalog_with_backlog(&self) -> Result<(Arc<Catalog>, Option<Vec<Oid>>)> {
        if self.has_provisional_catalog() {
            self.reload_catalog().await?;
        }
        // The catalog is stored before its basis, so in this order it is never the older of the two.
        let (basis, catalog) = (self.basis.load_full(), self.catalog());
        let topology = self.topology();
        let home = topology.home()?;
        let backlog = basis.position.backlog(&mut *home.control().await?).await;
        Ok((catalog, backlog.map_err(|error| home.tag_error(error))?))
    }

    /// The objects that have these names on the home shard, and maybe others, in order. An index stands for its table.
    pub async fn objects_named(&self, names: &[String]) -> Result<Vec<Oid>> {
        let (topology, query) = (self.topology(), Query::suspects(&self.catalog(), names, None));
        let mut objects: Vec<Oid> = queries::parse(&ControlSource::new(&topology).ask_home(&query).await?)?;
        objects.sort_unstable();
        Ok(objects)
    }

    async fn follow_log(&self, reason: Reason<'_>) -> Result<Arc<Catalog>> {
        let _alone = self.replacing.lock().await;
        let (topology, known) = (self.topology(), self.basis.load_full());
        if known.is_provisional {
            let (catalog, basis) = load(&topology, None).await?;
            return Ok(self.replace_catalog(catalog, basis));
        }
        let home = topology.home()?;
        let advanced = known.position.advance(&**home.control().await?).await;
        let (position, objects) = advanced.map_err(|error| home.tag_error(error))?;
        let has_advanced = position.version != known.position.version;
        let committed = if let Reason::Committed(objects) = reason { objects } else { &[] };
        let unsettled = objects.iter().flatten().copied().filter(|oid| committed.binary_search(oid).is_err()).collect();
        let suspects = match reason {
            Reason::Names(names) => Suspects { objects, names, own: None },
            Reason::Committed(_) => Suspects { objects, ..Suspects::default() },
            Reason::Everything => Suspects::default(),
        };
        let mut source = ControlSource::new(&topology);
        let mut catalog = refresh(&self.catalog(), suspects, &mut source, &topology).await?;
        match_oids(&mut catalog, &[committed, &known.unsettled].concat(), &mut source).await?;
        if has_advanced || matches!(reason, Reason::Everything) {
            // A change that the catalog does not show, such as a GRANT, may still affect how a statement is described.
            catalog.renew();
        }
        let mut basis = CatalogVersion { position, unsettled, ..CatalogVersion::clone(&known) };
        basis.distrust(&source);
        Ok(self.replace_catalog(catalog, basis))
    }

    /// Looks for changes that were made directly on a shard.
    pub(super) async fn audit(&self, shard: &Arc<Shard>) -> Result<()> {
        let started = Instant::now();
        let fingerprint = Some(schema_fingerprint(shard).await?);
        let fingerprint_cost = started.elapsed();
        if self.basis.load().fingerprints.get(shard.id.index()) == Some(&fingerprint) {
            return Ok(());
        }
        let _alone = self.replacing.lock().await;
        let (topology, mut catalog) = (self.topology(), Catalog::clone(&self.catalog()));
        if !topology.has(shard) || shard.id == ShardId::HOME && self.has_provisional_catalog() {
            return Ok(());
        }
        let mut basis = CatalogVersion { fingerprint_cost, ..CatalogVersion::clone(&self.basis.load()) };
        if shard.id == ShardId::HOME {
            let mut source = ControlSource::new(&topology);
            catalog = refresh(&catalog, Suspects::default(), &mut source, &topology).await?;
            basis.distrust(&source);
        } else {
            let Some(oids) = load_catalog::ask_if_up(shard, &Query::oids(&catalog, None)).await else { return Ok(()) };
            catalog.match_oids(shard.id, None, &oids)?;
        }
        basis.fingerprints.get_mut(shard.id.index()).into_iter().for_each(|known| known.clone_from(&fingerprint));
        self.replace_catalog(catalog, basis);
        Ok(())
    }

    fn replace_catalog(&self, catalog: Catalog, basis: CatalogVersion) -> Arc<Catalog> {
        if catalog.generation != self.catalog.load().generation {
            self.catalog.store(Arc::new(catalog));
            self.change_count.fetch_add(1, SeqCst);
        }
        self.basis.store(Arc::new(basis));
        self.catalog()
    }

    pub(super) fn fingerprint_cost(&self) -> Duration {
        self.basis.load().fingerprint_cost.min(Duration::from_millis(100))
    }
}
