//! Finds objects by name and by OID. Unqualified names resolve in the order in which Postgres searches schemas.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Oid, SYSTEM_SCHEMA, TEMPORARY_SCHEMA};
use crate::shared_map::SharedMap;
use shardwire_sql::quote;

pub trait Named {
    fn oid(&self) -> Oid;
    fn schema(&self) -> &str;
    fn name(&self) -> &str;
}

macro_rules! named {
    ($($object:ty),*) => {$(
        impl Named for $object {
            fn oid(&self) -> Oid {
                self.oid
            }

            fn schema(&self) -> &str {
                &self.schema
            }

            fn name(&self) -> &str {
                &self.name
            }
        }
    )*};
}

named!(super::Relation, super::Function, super::Operator, super::Type);

#[derive(Debug, Clone)]
pub struct Names<T> {
    by_oid: SharedMap<Oid, Arc<T>>,
    /// The OIDs are in order.
    by_name: SharedMap<Arc<str>, SmallVec<[Oid; 4]>>,
}

impl<T> Default for Names<T> {
    fn default() -> Self {
        Self { by_oid: SharedMap::default(), by_name: SharedMap::default() }
    }
}

impl<T: Named + Clone> Names<T> {
    /// Replaces any object with the same OID.
    pub fn insert(&mut self, object: T) {
        self.remove(object.oid());
        let namesakes = self.by_name.get_or_insert_with(object.name().into(), SmallVec::new);
        namesakes.insert(namesakes.partition_point(|&oid| oid < object.oid()), object.oid());
        self.by_oid.insert(object.oid(), Arc::new(object));
    }

    /// Inserts, or removes for `None`.
    pub fn set(&mut self, oid: Oid, object: Option<T>) {
        match object {
            Some(object) => self.insert(object),
            None => self.remove(oid),
        }
    }

    fn remove(&mut self, oid: Oid) {
        let Some(name) = self.by_oid.remove(&oid).map(|object| Arc::from(object.name())) else { return };
        let Some(namesakes) = self.by_name.get_mut(&name) else { return };
        namesakes.retain(|other| *other != oid);
        if namesakes.is_empty() {
            self.by_name.remove(&name);
        }
    }

    /// The objects of this name in every schema.
    pub fn named<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.by_name.get(name).into_iter().flatten().filter_map(|&oid| self.by_oid(oid))
    }

    pub fn by_oid(&self, oid: Oid) -> Option<&T> {
        self.by_oid.get(&oid).map(|object| &**object)
    }

    pub fn by_oid_mut(&mut self, oid: Oid) -> Option<&mut T> {
        self.by_oid.get_mut(&oid).map(Arc::make_mut)
    }

    /// In the order of their OIDs.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        in_order(self.by_oid.iter())
    }

    /// The objects that are not shared with `other`, in the order of their OIDs.
    pub fn beyond<'a>(&'a self, other: &Self) -> impl Iterator<Item = &'a T> + use<'a, T> {
        in_order(self.by_oid.beyond(&other.by_oid, Arc::ptr_eq))
    }
}

fn in_order<'a, T>(objects: impl IntoIterator<Item = (&'a Oid, &'a Arc<T>)>) -> std::vec::IntoIter<&'a T> {
    let mut objects = Vec::from_iter(objects);
    objects.sort_unstable_by_key(|(oid, _)| **oid);
    Vec::from_iter(objects.into_iter().map(|(_, object)| &**object)).into_iter()
}

impl<T: Named + Clone> FromIterator<T> for Names<T> {
    fn from_iter<I: IntoIterator<Item = T>>(objects: I) -> Self {
        let mut names = Self::default();
        objects.into_iter().for_each(|object| names.insert(object));
        names
    }
}

/// SQL that names an object whatever the `search_path` is.
pub fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", quote::name(schema), quote::name(name))
}

/// The one relation or type that a name means.
pub fn first<'a, T: Named>(
    candidates: impl Iterator<Item = &'a T>,
    schema: Option<&str>,
    search_path: &[String],
) -> Option<&'a T> {
    let ranked = candidates.filter_map(|object| Some((rank(object.schema(), schema, search_path)?, object)));
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, object)| object)
}

/// All functions or operators that a name could mean, since only the types of the arguments would tell which.
pub fn visible<'a, T: Named>(
    candidates: impl Iterator<Item = &'a T>,
    schema: Option<&str>,
    search_path: &[String],
) -> Vec<&'a T> {
    candidates.filter(|object| rank(object.schema(), schema, search_path).is_some()).collect()
}

/// How early Postgres would look in `schema`, if at all.
fn rank(schema: &str, qualifier: Option<&str>, search_path: &[String]) -> Option<usize> {
    if let Some(qualifier) = qualifier {
        // A session may also call its temporary schema by its real name, such as `pg_temp_3`.
        let is_own = schema == TEMPORARY_SCHEMA && qualifier.starts_with("pg_temp_");
        return (schema == qualifier || is_own).then_some(0);
    }
    match search_path.iter().position(|listed| listed == schema) {
        Some(position) => Some(position + 2),
        None => [TEMPORARY_SCHEMA, SYSTEM_SCHEMA].iter().position(|implicit| *implicit == schema),
    }
}
