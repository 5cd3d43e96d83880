//! Builds a catalog from the results of the catalog queries. A table that breaks a sharding rule gets a *fault*, the
//! error with which statements on it are refused; the other tables stay usable.

mod behaviors;
mod constraints;
mod distribution;
mod objects;
mod restrictions;
mod triggers;

use std::sync::Arc;

use foldhash::HashMap;
use serde::de::DeserializeOwned;
use serde_json::json;

pub use constraints::{foreign_key_fault, unique_fault};
pub use restrictions::Restrictions;

use super::code::{self, CallGraph};
use super::oids::BinaryLayout;
use super::{Catalog, Effects, FIRST_USER_OID, Objects, Oid, OidMap, Tables, Type, TypeKind, WriteCommand, rows};
use crate::uses::Uses;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Rules, ShardMap};

/// Run on the home shard, with `Catalog::query_argument` or `Catalog::system_argument` as its parameter.
pub const QUERY: &str = include_str!("../query.sql");
/// Run on every shard but the home shard, to read its OIDs for users' types and relations.
pub const OIDS_QUERY: &str = include_str!("../oids.sql");

/// A view's definition, reused from one catalog to the next because `pg_get_viewdef` takes locks.
#[derive(Debug)]
pub(super) struct PrintedView {
    definition: String,
    uses: Uses,
}

impl Catalog {
    /// Makes `QUERY` return the objects that come with Postgres.
    pub fn system_argument() -> String {
        json!({"first": 0, "last": FIRST_USER_OID - 1, "views": {}}).to_string()
    }

    /// Makes `QUERY` return users' objects, without what this catalog already knows.
    pub fn query_argument(&self) -> String {
        let views: serde_json::Map<_, _> = self.views.keys().map(|version| (version.clone(), json!(0))).collect();
        json!({"first": FIRST_USER_OID, "last": Oid::MAX, "views": views}).to_string()
    }

    /// A catalog of nothing but the objects that come with Postgres, to `rebuild` others from.
    pub fn of_system(picture: &str) -> Result<Self> {
        let mut picture: rows::CatalogRows = parse(picture)?;
        let (dependent, plain): (Vec<_>, _) =
            picture.functions.drain(..).partition(|row| code::depends_on_schema(&row.name));
        picture.functions = plain;
        let mut system = objects::collect(&picture, &HashMap::default());
        system.schema_dependent = dependent.iter().map(objects::function).collect();
        Ok(Self::new(Arc::new(system), Objects::default()))
    }

    /// Builds the next catalog from the results of `QUERY` (`home`) and of `OIDS_QUERY` (`oids`, indexed by shard). A
    /// shard that did not answer keeps the OID map that it has in this catalog.
    pub fn rebuild(&self, home: &str, oids: &[Option<String>], rules: &Rules, map: &ShardMap) -> Result<Self> {
        let mut picture: rows::CatalogRows = parse(home)?;
        let views = self.printed_views(&mut picture.views);
        let mut catalog = Self::new(self.system.clone(), objects::collect(&picture, &views));
        catalog.views = views;
        catalog.oids.clone_from(&self.oids);
        catalog.temporary_indexes = objects::temporary_indexes(&picture, &catalog.user);
        distribution::assign(&mut catalog, &picture, rules, map);
        let has_spread_sequences = catalog.relations().any(super::Relation::is_spread);
        for function in &self.system.schema_dependent {
            let mut function = function.clone();
            code::describe_built_in(&mut function, catalog.everything, has_spread_sequences);
            catalog.user.functions.insert(function);
        }
        let bodies = behaviors::assign(&mut catalog, &picture);
        let mut faults = constraints::faults(&catalog, &picture);
        faults.extend(triggers::faults(&catalog, &picture));
        catalog.restrictions = restrictions::find(&catalog, &picture);
        let conversions = triggers::conversion_faults(&catalog, &picture, &bodies);
        let events = triggers::event_faults(&catalog, &picture);
        catalog.faults.extend(conversions.into_iter().chain(events));
        faults.into_iter().for_each(|fault| catalog.note_write_fault(fault));
        catalog.with_oids(oids)
    }

    /// Replaces the OID maps of the shards that answered `OIDS_QUERY`.
    fn with_oids(mut self, answers: &[Option<String>]) -> Result<Self> {
        let layouts: HashMap<_, _> = self.user.types.iter().filter_map(|of| Some((of.oid, self.layout(of)?))).collect();
        let layouts = Arc::new(layouts);
        let mut maps = std::mem::take(&mut self.oids);
        maps.resize(maps.len().max(answers.len()), None);
        maps.iter_mut().flatten().for_each(|map| map.set_layouts(layouts.clone()));
        for (map, answer) in maps.iter_mut().zip(answers) {
            let Some(answer) = answer else { continue };
            let rows::ShardOids { types, relations } = parse(answer)?;
            let types = types
                .iter()
                .filter_map(|(schema, name, oid)| Some((*oid, self.type_named(Some(schema), name, &[])?.oid)));
            let relations = relations
                .iter()
                .filter_map(|(schema, name, oid)| Some((*oid, self.relation(Some(schema), name, &[])?.oid)));
            *map = OidMap::new(types, relations, layouts.clone());
        }
        self.oids = maps;
        Ok(self)
    }

    pub(super) fn new(system: Arc<Objects>, user: Objects) -> Self {
        Self {
            generation: rand::random(),
            conversion_effects: Effects::default(),
            event_trigger_effects: Effects::default(),
            has_cached_sequences: false,
            system,
            user,
            oids: Vec::new(),
            everything: Tables { unsharded: true, ..Tables::default() },
            graph: CallGraph::default(),
            views: HashMap::default(),
            temporary_indexes: Vec::new(),
            faults: Vec::new(),
            restrictions: Restrictions::default(),
        }
    }

    fn printed_views(&self, views: &mut [rows::ViewRow]) -> HashMap<String, Arc<PrintedView>> {
        let printed = |view: &mut rows::ViewRow| match view.definition.take() {
            Some(text) => {
                let definition = text.trim().trim_end_matches(';').to_owned();
                Some(Arc::new(PrintedView { definition, uses: std::mem::take(&mut view.uses) }))
            }
            None => self.views.get(&view.version).cloned(),
        };
        views.iter_mut().filter_map(|view| Some((view.version.clone(), printed(view)?))).collect()
    }

    fn layout(&self, of: &Type) -> Option<BinaryLayout> {
        match self.type_by_oid(self.base_type(of.oid))?.kind {
            TypeKind::Array { .. } => Some(BinaryLayout::Array),
            TypeKind::Composite { .. } => Some(BinaryLayout::Record),
            TypeKind::Range { element } => Some(BinaryLayout::Range { element }),
            TypeKind::Multirange { range } => match self.type_by_oid(range)?.kind {
                TypeKind::Range { element } => Some(BinaryLayout::Multirange { element }),
                _ => None,
            },
            _ => None,
        }
    }

    /// Makes a relation unusable.
    fn note_fault(&mut self, oid: Oid, error: Error) {
        self.for_self_and_ancestors(oid, |relation| _ = relation.fault.get_or_insert_with(|| error.clone()));
        self.faults.push((oid, error));
    }

    fn note_write_fault(&mut self, fault: WriteFault) {
        for (oid, command) in triggers::causes(self, &fault) {
            if let Some(relation) = self.user.relations.by_oid_mut(oid) {
                relation.on_write[command as usize].fault.get_or_insert_with(|| fault.error.clone());
            }
        }
        self.faults.push((fault.relation, fault.error));
    }

    /// Applies `change` to a relation and its ancestors, since a statement on a parent also reaches its children's
    /// rows.
    fn for_self_and_ancestors(&mut self, oid: Oid, mut change: impl FnMut(&mut super::Relation)) {
        let mut seen = foldhash::HashSet::default();
        let mut pending = vec![oid];
        while let Some(oid) = pending.pop() {
            if let Some(relation) = self.user.relations.by_oid_mut(oid).filter(|_| seen.insert(oid)) {
                change(relation);
                pending.extend(&relation.parents);
            }
        }
    }
}

/// Why some writes to a relation would go wrong.
struct WriteFault {
    relation: Oid,
    commands: Vec<WriteCommand>,
    error: Error,
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::internal(format!("could not read a shard's catalog: {error}")))
}
