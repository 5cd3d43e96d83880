//! Brings a catalog up to date, by reading only the objects whose versions on the home shard differ from its own.
//!
//! The steps need no common snapshot. An object's version is read before its rows, so a change in between only has it
//! read again by the next refresh.

use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_catalog::queries::{self, OwnChanges, Query, Wanted};
use shardwire_catalog::{Catalog, Oid};

/// With more objects than this, one scan of a shard's OIDs is cheaper than looking each one up.
const MOST_NAMED_OIDS: usize = 2000;

/// The connections over which a catalog is read.
pub trait CatalogSource {
    fn ask_home(&mut self, query: &Query) -> impl Future<Output = Result<String>> + Send;

    /// The answers of the other shards that can be asked. The rest keep the OIDs that they had.
    fn ask_others(&mut self, query: &Query) -> impl Future<Output = Result<Vec<(ShardId, String)>>> + Send;
}

/// Where to look for changes. With names, or in a session, objects that are newer than the catalog are found too.
#[derive(Default)]
pub struct Suspects<'a> {
    /// `None` if any object may have changed.
    pub objects: Option<Vec<Oid>>,
    pub names: &'a [String],
    /// Set if the source is a client's session.
    pub own: Option<OwnChanges<'a>>,
}

/// Returns `catalog` with the changes applied. It has the same generation if there are none.
pub async fn refresh(
    catalog: &Catalog,
    suspects: Suspects<'_>,
    source: &mut impl CatalogSource,
    topology: &Topology,
) -> Result<Catalog> {
    let mut catalog = catalog.clone();
    let mut objects = suspects.objects;
    if let Some(known) = objects.take_if(|_| suspects.own.is_some() || !suspects.names.is_empty()) {
        let found = source.ask_home(&Query::suspects(&catalog, suspects.names, suspects.own)).await?;
        objects = queries::parse::<Option<Vec<Oid>>>(&found)?.map(|found| [known, found].concat());
    }
    let wanted = match objects.as_deref() {
        Some([]) => return Ok(catalog),
        Some(objects) => Wanted::These(objects),
        None => Wanted::All,
    };
    let mut changes = catalog.changes(wanted, &source.ask_home(&Query::versions(wanted)).await?)?;
    if changes.is_empty() {
        return Ok(catalog);
    }
    if let Some(query) = changes.dependents_query(&catalog) {
        changes.add_dependents(&catalog, &source.ask_home(&query).await?)?;
    }
    let rows = match changes.objects_query(&catalog) {
        Some(query) => Some(source.ask_home(&query).await?),
        None => None,
    };
    catalog.apply(&changes, rows.as_deref(), &topology.rules, &topology.map)?;
    match_oids(&mut catalog, changes.objects(), source).await?;
    Ok(catalog)
}

/// Asks the other shards for their own OIDs of these objects.
pub async fn match_oids(catalog: &mut Catalog, objects: &[Oid], source: &mut impl CatalogSource) -> Result<()> {
    let is_named = |&oid: &Oid| catalog.relation_by_oid(oid).is_some() || catalog.type_by_oid(oid).is_some();
    if !objects.iter().any(is_named) {
        return Ok(());
    }
    let objects = Some(objects).filter(|objects| objects.len() <= MOST_NAMED_OIDS);
    for (shard, answer) in source.ask_others(&Query::oids(catalog, objects)).await? {
        catalog.match_oids(shard, objects, &answer)?;
    }
    Ok(())
}
