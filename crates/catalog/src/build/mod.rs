//! Derives a catalog's objects from the rows of the catalog query, for the objects that changed and those that they
//! affect. The result must not depend on the order in which the changes came.
//!
//! A table that breaks a sharding rule gets a *fault*, the error with which statements on it are refused; the other
//! tables stay usable.

mod behaviors;
mod constraints;
mod distribution;
mod findings;
mod late_checks;
mod links;
mod objects;
mod restrictions;
mod shard_oids;
mod trigger_sites;
mod triggers;

use std::sync::Arc;

use foldhash::HashSet;

pub use findings::{Faults, Findings};
pub use links::Link;
pub use objects::Tally;
pub use restrictions::Restrictions;
pub use triggers::misplaced_use;

use crate::changes::in_order;
use crate::queries::parse;
use crate::rows::CatalogRows;
use crate::{Catalog, Changes, Objects, Oid, code};
use shardwire_base::error::Result;
use shardwire_base::placement::{Rules, ShardMap};

impl Catalog {
    /// A catalog of nothing but the objects that come with Postgres, from the result of `Query::built_in_objects`.
    pub fn of_system(answer: &str) -> Result<Self> {
        Ok(Self::new(Arc::new(objects::built_in(&parse(answer)?)), Objects::default()).without_user_objects())
    }

    /// A start for a fresh load from the same server, which saves reading the built-in objects again.
    pub fn without_user_objects(&self) -> Self {
        let mut catalog = Self::new(Arc::clone(&self.system), Objects::default());
        catalog.describe_schema_dependent();
        catalog
    }

    /// Takes over the changes. `answer` is the result of `Changes::objects_query`.
    pub fn apply(&mut self, changes: &Changes, answer: Option<&str>, rules: &Rules, map: &ShardMap) -> Result<()> {
        let mut fresh = answer.map(parse::<CatalogRows>).transpose()?.unwrap_or_default().by_object();
        for &(oid, version) in &changes.versions {
            self.versions.set(oid, version);
            self.newest_oid = self.newest_oid.max(oid);
        }
        let mut former_links = Vec::new();
        for &oid in &changes.stale {
            let rows = fresh.remove(&oid).map(|rows| Arc::new(rows.completed_from(self.rows_of(oid))));
            for link in links::of(self, self.rows_of(oid)) {
                self.links.remove(&link, &oid);
                former_links.push(link);
            }
            self.rows.set(oid, rows);
            links::of(self, self.rows_of(oid)).into_iter().for_each(|link| self.links.insert(link, oid));
        }
        self.derive(&changes.stale, former_links, rules, map);
        Ok(())
    }

    /// Works everything out again, under other rules or another map.
    pub fn apply_rules(&mut self, rules: &Rules, map: &ShardMap) {
        self.oids.truncate(map.shard_count());
        self.derive(&in_order(self.rows.keys().copied().collect()), Vec::new(), rules, map);
    }

    /// Takes the keys across shards to be enforced, as they would be if the schema were made through a router.
    pub fn assume_keys_enforced(&mut self, rules: &Rules) {
        (self.restrictions, self.needs_key_triggers) = (Arc::default(), false);
        let objects = in_order(self.rows.keys().copied().collect());
        findings::review(self, &objects, rules);
    }

    /// Gives the catalog a new generation, so that nothing which was planned or described before is used with it.
    pub fn renew(&mut self) {
        self.generation = rand::random();
    }

    /// Brings up to date all that follows from the rows of the `changed` objects, which used to have `links`.
    fn derive(&mut self, changed: &[Oid], mut links: Vec<Link>, rules: &Rules, map: &ShardMap) {
        let before = self.clone();
        self.renew();
        (self.restrictions, self.needs_key_triggers) = (Arc::default(), map.shard_count() > 1);
        links.extend(changed.iter().flat_map(|&oid| links::of(self, self.rows_of(oid))));

        let rebuilt = self.to_rebuild(changed, &links);
        for &oid in &rebuilt {
            objects::rebuild(self, oid);
        }
        distribution::assign(self, &rebuilt, rules, map);
        self.follow_layouts(changed);
        rebuilt.iter().for_each(|&oid| self.tally = self.tally.replacing(oid, &before, self));

        let mut unresolved = rebuilt.clone();
        if (self.tally.everything(), self.tally.has_spread()) != (before.tally.everything(), before.tally.has_spread())
        {
            self.describe_schema_dependent();
            // Code that cannot be read is taken to use every kind of table that exists.
            unresolved.extend(self.user.functions.iter().map(|function| function.oid));
        }
        let users = unresolved.iter().flat_map(|&oid| links::to(&before, oid).chain(links::to(self, oid)));
        let users: Vec<_> = users.collect::<HashSet<_>>().iter().flat_map(|link| self.linked(link)).collect();
        unresolved.extend(users);

        let targets = links.iter().filter_map(|link| if let Link::References(oid) = link { Some(*oid) } else { None });
        let mut affected = behaviors::assign(self, &in_order(unresolved), &in_order(targets.collect()));
        // What the foreign keys that refer to a table depend on.
        let identity = |catalog: &Self, oid| {
            let table = catalog.relation_by_oid(oid)?;
            let triggers = catalog.rows_of(oid).key_triggers.iter().filter(|trigger| trigger.is_enabled);
            let keys: Vec<_> = triggers.map(|trigger| trigger.key.clone()).collect();
            Some((
                table.to_string(),
                table.distribution,
                table.key().map(|key| key.1.number),
                table.parents.clone(),
                keys,
            ))
        };
        for &oid in &rebuilt {
            if identity(&before, oid) != identity(self, oid) {
                affected.extend(self.linked(&Link::References(oid)));
            }
        }
        findings::review(self, &in_order(affected), rules);
    }

    /// The changed objects, and the relations whose own description has something of them.
    fn to_rebuild(&self, changed: &[Oid], links: &[Link]) -> Vec<Oid> {
        let (mut found, mut pending) = (HashSet::default(), changed.to_vec());
        while let Some(oid) = pending.pop() {
            if found.insert(oid) {
                pending.extend(self.linked(&Link::Inherits(oid)));
            }
        }
        // Whether a sequence is spread depends on the distributions of the tables that use it.
        let sequences = found.iter().flat_map(|&oid| distribution::sequences_of(self, oid));
        let neighbours = links.iter().filter_map(|link| match link {
            Link::Inherits(oid) | Link::OwnedBy(oid) | Link::DefaultUses(oid) => Some(*oid),
            _ => None,
        });
        in_order(found.iter().copied().chain(sequences).chain(neighbours).collect())
    }

    fn describe_schema_dependent(&mut self) {
        for function in &self.system.schema_dependent {
            let mut function = function.clone();
            code::describe_built_in(&mut function, self.tally.everything(), self.tally.has_spread());
            self.user.functions.insert(function);
        }
    }
}
