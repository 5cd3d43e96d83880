//! Proves that the shards hold what the map says: rows on their key's shard, equal schemas, equal reference tables.
//! It streams, and changes nothing unless it is asked to repair claims.

mod keys;
mod rows;
pub mod schema;

use std::collections::HashSet;

pub use self::keys::{KeyFinding, check_key};
pub use self::rows::{Checksum, Extent, check_table};
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{Catalog, Relation, RelationKind};

/// A table's name as it appears in messages.
pub fn name_of(table: &Relation) -> String {
    format!("{:?}", format!("{}.{}", table.schema, table.name))
}

/// The users' tables that store rows themselves, sorted by name. Tables that belong to an extension are left out.
pub async fn tables<'a>(topology: &Topology, catalog: &'a Catalog) -> Result<Vec<&'a Relation>> {
    let sql = "SELECT oid FROM pg_class c WHERE relkind = 'r' AND relnamespace::regnamespace::text <> 'shardwire'
               AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))";
    let rows = topology.home()?.control().await?.query_typed(sql, &[]).await?;
    let oids = rows.iter().map(|row| row.try_get(0)).collect::<Result<HashSet<u32>, _>>()?;
    let mut tables: Vec<_> =
        catalog.relations().filter(|table| table.kind == RelationKind::Table && oids.contains(&table.oid)).collect();
    tables.sort_by_key(|table| (&table.schema, &table.name));
    Ok(tables)
}

/// Stops at the first row that is not where this topology would look for it.
pub async fn first_problem(topology: &Topology, table: &Relation) -> Result<Option<String>> {
    if topology.shards.len() == 1 {
        return Ok(None);
    }
    Ok(check_table(topology, table, Extent::UntilFirstProblem, &|_| {}).await?.into_iter().next())
}

/// What would give wrong answers if these databases became a cluster. Other differences are only logged.
pub async fn before_first_start(topology: &Topology, catalog: &Catalog) -> Result<Vec<String>> {
    let tables = tables(topology, catalog).await?;
    let spread: HashSet<_> = (tables.iter().filter(|table| table.distribution != Distribution::Unsharded))
        .map(|table| format!("table {}.{}", table.schema, table.name))
        .collect();
    let mut findings = Vec::new();
    for difference in schema::differences(topology).await? {
        if spread.contains(&difference.object) {
            findings.push(difference.to_string());
        } else {
            tracing::warn!("{difference}");
        }
    }
    if findings.is_empty() {
        for table in tables {
            findings.extend(first_problem(topology, table).await?);
        }
    }
    Ok(findings)
}
