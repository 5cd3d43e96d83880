//! Reloads the catalog. A reload returns a catalog whose loading began after the call, and concurrent callers share one
//! load.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

use super::Database;
use super::probe::schema_fingerprint;
use crate::load_catalog;
use crate::shard::{Health, Shard};
use crate::store::CHANNEL;
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_catalog::Catalog;

/// An SQL expression whose value changes with each schema change made through a router.
pub const VERSION: &str = "(SELECT count(*) || ':' || coalesce(max(id), 0) FROM shardwire.schema_changes)";
const FINGERPRINT_TIMEOUT: Duration = Duration::from_secs(1);

/// The schema version and fingerprints from just before the catalog was loaded. A later difference means that it is
/// stale.
#[derive(Default)]
pub struct CatalogVersion {
    pub version: String,
    /// Indexed by shard; `None` for a shard that did not answer.
    fingerprints: Vec<Option<String>>,
    fingerprint_cost: Duration,
}

pub async fn load(topology: &Topology, previous: Option<&Catalog>) -> Result<(Catalog, CatalogVersion)> {
    let home = topology.home()?;
    let version = home.control().await?.query_typed_one(&format!("SELECT {VERSION}"), &[]).await;
    let version = version.map_err(|error| home.tag_error(error))?.try_get(0)?;
    let started = Instant::now();
    let fingerprints = join_all(topology.shards.iter().map(|shard| fingerprint_if_up(shard))).await;
    let basis = CatalogVersion { version, fingerprints, fingerprint_cost: started.elapsed() };
    Ok((load_catalog::load(topology, previous).await?, basis))
}

async fn fingerprint_if_up(shard: &Shard) -> Option<String> {
    if shard.health() != Health::Up {
        return None;
    }
    timeout(FINGERPRINT_TIMEOUT, schema_fingerprint(shard)).await.ok()?.ok()
}

impl Database {
    /// Reloads the catalog, and notifies the other routers if the schema has changed.
    pub async fn reload_catalog(&self) -> Result<Arc<Catalog>> {
        let known = self.basis.load_full();
        let catalog = self.reload_quietly().await?;
        if self.basis.load().version != known.version {
            let topology = self.topology();
            let notify =
                async { Ok(topology.home()?.control().await?.batch_execute(&format!("NOTIFY {CHANNEL}")).await?) };
            // The other routers also poll, so a failure only delays their reload.
            notify
                .await
                .unwrap_or_else(|error: shardwire_base::error::Error| tracing::debug!(%error, "cannot notify routers"));
        }
        Ok(catalog)
    }

    pub(super) async fn reload_quietly(&self) -> Result<Arc<Catalog>> {
        let request = self.reloads_requested.fetch_add(1, SeqCst) + 1;
        let mut served = self.reloads_served.lock().await;
        if *served < request {
            let requested = self.reloads_requested.load(SeqCst);
            let (catalog, basis) = load(&self.topology(), Some(&self.catalog())).await?;
            self.catalog.store(Arc::new(catalog));
            self.change_count.fetch_add(1, SeqCst);
            self.basis.store(Arc::new(basis));
            *served = requested;
        }
        Ok(self.catalog())
    }

    pub(super) async fn reload_if_changed(&self, shard: &Shard) -> Result<()> {
        let now = schema_fingerprint(shard).await?;
        if self.basis.load().fingerprints.get(shard.id.index()) != Some(&Some(now)) {
            self.reload_quietly().await?;
        }
        Ok(())
    }

    pub(super) fn fingerprint_cost(&self) -> Duration {
        self.basis.load().fingerprint_cost.min(Duration::from_millis(100))
    }
}
