//! Finds objects by name and by OID. Unqualified names resolve in the order in which Postgres searches schemas.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Oid, SYSTEM_SCHEMA, TEMPORARY_SCHEMA};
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

#[derive(Debug)]
pub struct Names<T> {
    objects: Vec<T>,
    by_name: HashMap<String, SmallVec<[usize; 2]>>,
    by_oid: HashMap<Oid, usize>,
}

impl<T> Default for Names<T> {
    fn default() -> Self {
        Self { objects: Vec::new(), by_name: HashMap::default(), by_oid: HashMap::default() }
    }
}

impl<T: Named> Names<T> {
    pub fn insert(&mut self, object: T) {
        self.by_name.entry(object.name().to_owned()).or_default().push(self.objects.len());
        self.by_oid.insert(object.oid(), self.objects.len());
        self.objects.push(object);
    }

    /// The objects of this name in every schema.
    pub fn named<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.by_name.get(name).into_iter().flatten().filter_map(|&position| self.objects.get(position))
    }

    pub fn by_oid(&self, oid: Oid) -> Option<&T> {
        self.objects.get(*self.by_oid.get(&oid)?)
    }

    pub fn by_oid_mut(&mut self, oid: Oid) -> Option<&mut T> {
        self.objects.get_mut(*self.by_oid.get(&oid)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.objects.iter()
    }
}

impl<T: Named> FromIterator<T> for Names<T> {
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
