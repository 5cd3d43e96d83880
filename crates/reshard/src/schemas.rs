//! Notices a schema change on a source. Routers refuse those meanwhile, but one can be made directly.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use super::{ReshardPlan, preflight};
use shardwire_base::error::{Error, Result};
use shardwire_catalog::Oid;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::mismatch;

/// Each object's catalog, OID and version.
type Versions = BTreeSet<(Oid, Oid, i64)>;

/// The versions of each source's objects, from before the schema was copied.
pub struct Schemas(Vec<Versions>);

impl Schemas {
    pub async fn read(plan: &ReshardPlan) -> Result<Self> {
        try_join_all(plan.sources.iter().map(|source| versions(&source.shard))).await.map(Self)
    }

    /// Fails if a source's schema has changed. It is quick enough to run while clients wait for the cutover.
    pub async fn check_unchanged(&self, plan: &ReshardPlan) -> Result<()> {
        for ((then, now), source) in self.0.iter().zip(&Self::read(plan).await?.0).zip(&plan.sources) {
            let Some((catalog, object, _)) = now.symmetric_difference(then).next() else { continue };
            preflight::obstacles(&source.shard).await?.into_iter().next().map_or(Ok(()), Err)?;
            let describe = "SELECT coalesce('The ' || pg_describe_object($1, $2, 0) || ' is new or altered.', \
                            'Something was dropped.')";
            let row = source.shard.control().await?.query_one(describe, &[catalog, object]).await?;
            return Err(changed(&source.shard).with_detail(row.try_get::<_, &str>(0)?));
        }
        Ok(())
    }
}

async fn versions(shard: &Shard) -> Result<Versions> {
    let rows = shard.control().await?.query_typed(include_str!("versions.sql"), &[]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?))).collect()
}

pub fn changed(source: &Shard) -> Error {
    source.tag_error(mismatch("its schema was changed during the reshard", "Run the command again."))
}
