//! Works out which objects must be read again, from their versions on the home shard.

use foldhash::HashSet;

use crate::queries::{Query, Wanted, parse};
use crate::{Catalog, Oid};
use shardwire_base::error::Result;

/// A hash that changes whenever one of an object's rows in Postgres's catalogs does.
pub type Version = i64;

/// How the home shard differs from a catalog.
pub struct Changes {
    /// The new version of each object that has one; `None` for a dropped object.
    pub(crate) versions: Vec<(Oid, Option<Version>)>,
    /// Those objects, and the ones that spell out something of them, in order.
    pub(crate) stale: Vec<Oid>,
}

impl Catalog {
    /// Compares the result of [`Query::versions`] with this catalog.
    pub fn changes(&self, asked: Wanted, answer: &str) -> Result<Changes> {
        let found: Vec<(Oid, Version)> = parse(answer)?;
        let existing: HashSet<Oid> = found.iter().map(|(oid, _)| *oid).collect();
        let expected = match asked {
            Wanted::These(oids) => oids.iter().copied().filter(|oid| self.versions.get(oid).is_some()).collect(),
            _ => Vec::from_iter(self.versions.keys().copied()),
        };
        let dropped = expected.into_iter().filter(|oid| !existing.contains(oid)).map(|oid| (oid, None));
        let written = found.iter().filter(|(oid, version)| self.versions.get(oid) != Some(version));
        let versions: Vec<_> = written.map(|&(oid, version)| (oid, Some(version))).chain(dropped).collect();
        Ok(Changes { stale: in_order(versions.iter().map(|(oid, _)| *oid).collect()), versions })
    }

    /// The objects that were made, altered or dropped between two catalogs.
    pub fn objects_changed_since(&self, earlier: &Self) -> Vec<Oid> {
        let both_ways = [(self, earlier), (earlier, self)];
        let differing = both_ways.iter().flat_map(|(own, other)| own.versions.beyond(&other.versions, Version::eq));
        in_order(differing.map(|(oid, _)| *oid).collect())
    }
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.versions.is_empty()
    }

    pub fn objects(&self) -> &[Oid] {
        &self.stale
    }

    /// The query for [`Self::add_dependents`], if any object was altered. Whatever uses a new or a dropped object has
    /// changed itself.
    pub fn dependents_query(&self, catalog: &Catalog) -> Option<Query> {
        let is_altered = |(oid, version): &&(Oid, Option<Version>)| version.and(catalog.versions.get(oid)).is_some();
        let altered: Vec<_> = self.versions.iter().filter(is_altered).map(|(oid, _)| *oid).collect();
        (!altered.is_empty()).then(|| Query::dependents(&altered))
    }

    pub fn add_dependents(&mut self, catalog: &Catalog, answer: &str) -> Result<()> {
        let dependents = parse::<Vec<Option<Oid>>>(answer)?.into_iter().flatten();
        self.stale.extend(dependents.filter(|oid| catalog.versions.get(oid).is_some()));
        self.stale = in_order(std::mem::take(&mut self.stale));
        Ok(())
    }

    /// The query for [`Catalog::apply`], unless all the objects are gone.
    pub fn objects_query(&self, catalog: &Catalog) -> Option<Query> {
        let dropped = self.versions.iter().filter(|(_, version)| version.is_none()).count();
        let wanted = if catalog.versions.is_empty() { Wanted::All } else { Wanted::These(&self.stale) };
        let views = self.stale.iter().flat_map(|&oid| &catalog.rows_of(oid).views).map(|view| &view.version);
        (self.stale.len() > dropped).then(|| Query::objects(wanted, views))
    }
}

pub fn in_order(mut oids: Vec<Oid>) -> Vec<Oid> {
    oids.sort_unstable();
    oids.dedup();
    oids
}
