//! The queries that read a shard's catalog. Each takes a text and an array of OIDs, and returns one JSON text.
//!
//! An *object* is whatever has a given OID: a relation with its columns, indexes, constraints, triggers, rules and
//! policies; or a function, type, operator, collation, cast, domain check, event trigger or schema.

use serde::de::DeserializeOwned;
use serde_json::json;

use crate::{Catalog, FIRST_USER_OID, Oid};
use shardwire_base::error::{Error, Result};

/// An expression for how many types and functions the transaction has inserted and updated.
pub const COUNTERS: &str = "ARRAY[pg_catalog.pg_stat_get_xact_tuples_inserted(1247), \
    pg_catalog.pg_stat_get_xact_tuples_updated(1247), pg_catalog.pg_stat_get_xact_tuples_inserted(1255), \
    pg_catalog.pg_stat_get_xact_tuples_updated(1255)]";

/// With more objects than this, a query is worth planning for them.
const MOST_FOR_NARROW: usize = 100;

pub struct Query {
    pub sql: String,
    pub argument: String,
    pub oids: Vec<Oid>,
    /// Whether it is about few objects, all of which indexes can find.
    pub is_narrow: bool,
}

/// Which objects a query is about.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    BuiltIn,
    /// All that users made.
    All,
    After(Oid),
    These(&'a [Oid]),
}

/// What a client's session may have changed, apart from which its catalog equals the shared one.
#[derive(Clone, Copy)]
pub struct OwnChanges<'a> {
    /// The value of [`COUNTERS`] from before the last statement, if that changed the schema.
    pub counters: Option<&'a str>,
}

/// An array of OIDs, as Postgres reads it.
pub fn oid_array(oids: &[Oid]) -> String {
    format!("{{{}}}", oids.iter().map(Oid::to_string).collect::<Vec<_>>().join(","))
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::internal(format!("could not read a shard's catalog: {error}")))
}

impl Query {
    /// Each `:wanted` in the template follows a column of OIDs, and becomes a condition on it.
    fn new(template: &str, wanted: Wanted, argument: String) -> Self {
        let (condition, oids) = match wanted {
            Wanted::BuiltIn => (format!("< {FIRST_USER_OID}"), Vec::new()),
            Wanted::All => (format!(">= {FIRST_USER_OID}"), Vec::new()),
            Wanted::After(oid) => ("> ($2)[1]".into(), vec![oid]),
            Wanted::These(oids) => ("= ANY ($2)".into(), oids.to_vec()),
        };
        let is_narrow = (1..=MOST_FOR_NARROW).contains(&oids.len());
        Self { sql: template.replace(":wanted", &condition), argument, oids, is_narrow }
    }

    pub fn built_in_objects() -> Self {
        Self::new(include_str!("objects.sql"), Wanted::BuiltIn, "{}".into())
    }

    /// Returns a list of OIDs, or `null`.
    pub fn suspects(catalog: &Catalog, names: &[String], own: Option<OwnChanges>) -> Self {
        let argument =
            json!({"names": names, "in_session": own.is_some(), "counters": own.and_then(|own| own.counters)});
        let template = include_str!("suspects.sql").replace(":counters", COUNTERS);
        Self::new(&template, Wanted::After(catalog.newest_oid), argument.to_string())
    }

    /// For [`Catalog::changes`].
    pub fn versions(wanted: Wanted) -> Self {
        Self::new(include_str!("versions.sql"), wanted, String::new())
    }

    pub(crate) fn dependents(of: &[Oid]) -> Self {
        Self::new(include_str!("dependents.sql"), Wanted::These(of), String::new())
    }

    pub(crate) fn objects<'a>(wanted: Wanted, view_versions: impl Iterator<Item = &'a String>) -> Self {
        let views: serde_json::Map<_, _> = view_versions.map(|version| (version.clone(), json!(0))).collect();
        Self::new(include_str!("objects.sql"), wanted, json!(views).to_string())
    }

    /// A shard's own OIDs for these relations and types of the catalog, for [`Catalog::match_oids`].
    pub fn oids(catalog: &Catalog, objects: Option<&[Oid]>) -> Self {
        let Some(objects) = objects else {
            return Self::new(include_str!("all_oids.sql"), Wanted::All, String::new());
        };
        let names = objects.iter().flat_map(|&oid| {
            let relation = catalog.relation_by_oid(oid).map(|relation| (&relation.schema, &relation.name));
            relation.into_iter().chain(catalog.type_by_oid(oid).map(|of| (&of.schema, &of.name)))
        });
        let names: Vec<_> = names.map(|(schema, name)| json!({"schema": schema, "name": name})).collect();
        Self::new(include_str!("named_oids.sql"), Wanted::These(objects), json!(names).to_string())
    }
}
