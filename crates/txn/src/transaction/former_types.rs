//! Drivers cache the OIDs of user types, and a reshard that moves the home shard changes them.

use super::Transaction;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_catalog::{Catalog, Oid};

impl Transaction {
    /// Today's OID of the type that the client means. It is closed if that is unsure, so that its driver starts afresh.
    pub fn present_type(&self, oid: Oid) -> Result<Oid> {
        let present = self.catalog();
        let meaning = |catalog: &Catalog| {
            let known = catalog.type_by_oid(oid)?;
            Some(present.type_named(Some(&known.schema), &known.name, &[])?.oid)
        };
        let mut meanings = self.former_catalogs.iter().chain([present]).filter_map(|catalog| meaning(catalog));
        let first = meanings.next().unwrap_or(oid);
        if meanings.all(|other| other == first) {
            return Ok(first);
        }
        let message = format!("terminating connection because a reshard has given OID {oid} to another type");
        Err(Error::new(sqlstate::ADMIN_SHUTDOWN, message).with_hint("Connect again.").with_severity("FATAL"))
    }
}
