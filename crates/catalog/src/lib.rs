//! An immutable snapshot of a database's relations, functions and types. No I/O.
//!
//! Every OID here is the home shard's. What the catalog says a piece of user code may do is an upper bound: it may
//! claim too much, never too little.
//!
//! A copy shares its objects with the original, so the next catalog is a copy to which only the changes are applied.

mod adapt;
mod behavior;
mod build;
mod changes;
mod code;
mod function;
mod keys;
mod materialized;
mod moves;
mod names;
mod oids;
pub mod phrases;
mod policy;
pub mod queries;
mod reactions;
mod relation;
mod rows;
pub mod sequences;
mod shared_map;
pub mod testing;
mod triggers;
mod types;
mod unique;
mod uses;

use std::sync::{Arc, LazyLock, OnceLock};

use foldhash::HashMap;

pub use adapt::{Adaptation, Lookup, PolicyPlan, StagedPolicy};
pub use behavior::{ANY_SEQUENCE, Behavior, Effects, Reach, Tables};
pub use changes::Changes;
pub use code::{CodeBody, EffectSummary, depends_on_server, names_in};
pub use function::{Function, FunctionKind, Operator, Volatility};
pub use keys::{CrossShardKey, KeyKind};
pub use oids::OidMap;
pub use policy::{Policy, PolicyCommand, PolicyCondition, PolicySetting};
pub use relation::{AWAITS_KEY, Generated, Relation, RelationKind, Sequence, TableColumn, WriteCommand};
pub use rows::TriggerRow as Trigger;
pub use triggers::Timing;
pub use types::{Collation, Type, TypeKind};

use names::Names;
use shardwire_base::error::Error;
use shardwire_base::placement::ShardId;
use shared_map::{SharedIndex, SharedMap};

pub type Oid = u32;

/// The schema of the objects that come with Postgres.
pub const SYSTEM_SCHEMA: &str = "pg_catalog";
/// What the catalog calls the schema of the session's own temporary objects.
pub const TEMPORARY_SCHEMA: &str = "pg_temp";
/// Objects below this OID come with Postgres, and are the same on every shard.
pub const FIRST_USER_OID: Oid = 16384;

#[derive(Debug, Clone)]
pub struct Catalog {
    /// Differs between any two catalogs of this process that say different things.
    pub generation: u64,
    /// What users' casts and domain checks may do. Any statement may run one without naming it.
    pub conversion_effects: Effects,
    pub event_trigger_effects: Effects,
    /// The built-in objects. All catalogs of a database share them, since no schema change touches them.
    system: Arc<Objects>,
    user: Objects,
    /// What users' objects were derived from.
    rows: SharedMap<Oid, Arc<rows::CatalogRows>>,
    versions: SharedMap<Oid, changes::Version>,
    /// The highest OID so far. Until Postgres's counter wraps around, new objects have higher ones.
    newest_oid: Oid,
    /// The objects that have each link.
    links: SharedIndex<build::Link, Oid>,
    /// Indexed by shard.
    oids: Vec<OidMap>,
    layouts: SharedMap<Oid, oids::BinaryLayout>,
    tally: build::Tally,
    /// Whether a key across shards is a fault while it lacks its triggers. One shard enforces every key by itself.
    needs_key_triggers: bool,
    graph: code::CallGraph,
    findings: SharedMap<Oid, Arc<build::Findings>>,
    faults: Arc<build::Faults>,
    /// Worked out when first needed, since only the command-line tools list them.
    restrictions: Arc<OnceLock<build::Restrictions>>,
}

#[derive(Debug, Clone, Default)]
struct Objects {
    relations: Names<Relation>,
    functions: Names<Function>,
    operators: Names<Operator>,
    types: Names<Type>,
    collations: SharedMap<Oid, Collation>,
    /// Built-in functions whose reach depends on which tables exist. Each catalog keeps its own copies of them among
    /// its user functions.
    schema_dependent: Vec<Function>,
}

impl Catalog {
    fn new(system: Arc<Objects>, user: Objects) -> Self {
        Self {
            generation: rand::random(),
            conversion_effects: Effects::default(),
            event_trigger_effects: Effects::default(),
            system,
            user,
            rows: SharedMap::default(),
            versions: SharedMap::default(),
            newest_oid: FIRST_USER_OID - 1,
            links: SharedIndex::default(),
            oids: Vec::new(),
            layouts: SharedMap::default(),
            tally: build::Tally::default(),
            needs_key_triggers: false,
            graph: code::CallGraph::default(),
            findings: SharedMap::default(),
            faults: Arc::default(),
            restrictions: Arc::default(),
        }
    }

    /// Resolves a name as Postgres does. Indexes are not found here.
    pub fn relation(&self, schema: Option<&str>, name: &str, search_path: &[String]) -> Option<&Relation> {
        names::first(self.system.relations.named(name).chain(self.user.relations.named(name)), schema, search_path)
    }

    pub fn relation_by_oid(&self, oid: Oid) -> Option<&Relation> {
        self.holder_of(oid).relations.by_oid(oid)
    }

    /// The relations that users made.
    pub fn relations(&self) -> impl Iterator<Item = &Relation> {
        self.user.relations.iter()
    }

    /// Users' relations that `other` lacks or may describe differently. It costs only as much as the two differ.
    pub fn relations_beyond<'a>(&'a self, other: &Self) -> impl Iterator<Item = &'a Relation> + use<'a> {
        self.user.relations.beyond(&other.user.relations)
    }

    /// The custom settings that any function, view, policy or default reads by name.
    pub fn settings_read(&self) -> Vec<String> {
        let defaults = self.relations().flat_map(|relation| &relation.columns).map(|column| &column.default_behavior);
        let stored =
            self.relations().map(|relation| &relation.on_read).chain(defaults).map(|behavior| &behavior.effects);
        let all = stored.chain(self.user.functions.iter().map(|function| &function.effects));
        all.flat_map(|effects| &effects.settings_read).filter(|name| name.contains('.')).cloned().collect()
    }

    pub fn has_spread_sequences(&self) -> bool {
        self.tally.has_spread()
    }

    /// Whether any sequence has a `CACHE` above 1.
    pub fn has_cached_sequences(&self) -> bool {
        self.tally.has_cached()
    }

    /// Every overload that a call by this name could mean, built-in ones too.
    pub fn functions(&self, schema: Option<&str>, name: &str, search_path: &[String]) -> Vec<&Function> {
        names::visible(self.system.functions.named(name).chain(self.user.functions.named(name)), schema, search_path)
    }

    /// Every user-defined operator that this symbol could mean. Built-in ones read no table, and are left out.
    pub fn operators(&self, schema: Option<&str>, symbol: &str, search_path: &[String]) -> Vec<&Operator> {
        names::visible(self.user.operators.named(symbol), schema, search_path)
    }

    /// Resolves a type's catalog name, such as `int4`. Keywords such as `integer` are translated by the parser.
    pub fn type_named(&self, schema: Option<&str>, name: &str, search_path: &[String]) -> Option<&Type> {
        names::first(self.system.types.named(name).chain(self.user.types.named(name)), schema, search_path)
    }

    pub fn type_by_oid(&self, oid: Oid) -> Option<&Type> {
        self.holder_of(oid).types.by_oid(oid)
    }

    /// The type under any domains.
    pub fn base_type(&self, mut oid: Oid) -> Oid {
        while let Some(Type { kind: TypeKind::Domain { base }, .. }) = self.type_by_oid(oid) {
            oid = *base;
        }
        oid
    }

    pub fn collation(&self, oid: Oid) -> Option<&Collation> {
        self.holder_of(oid).collations.get(&oid)
    }

    /// How this shard's OIDs relate to the home shard's; `None` when nothing differs.
    pub fn oids(&self, shard: ShardId) -> Option<&OidMap> {
        self.oids.get(shard.index()).filter(|map| !map.is_empty())
    }

    pub fn is_temporary_index(&self, name: &str) -> bool {
        let mut tables = self.links.get(&build::Link::TemporaryIndex(name.to_owned()));
        tables.next().is_some()
    }

    /// Each way in which the schema breaks the sharding rules, or needs what shards cannot enforce.
    pub fn faults(&self) -> impl Iterator<Item = &Error> {
        self.faults.all.iter().map(|(_, error)| error)
    }

    /// The faults, plus the policies and defaults because of which statements on their tables are refused.
    pub fn problems(&self) -> impl Iterator<Item = &Error> {
        self.faults().chain(&self.restrictions().tables)
    }

    /// An error for each function that statements may not call. An application that never calls one is not affected.
    pub fn refused_functions(&self) -> &[Error] {
        &self.restrictions().functions
    }

    /// A fault that is new since an earlier catalog. Renaming a table that already has one does not count.
    pub fn fault_beyond(&self, earlier: &Self) -> Option<&Error> {
        let mut surplus: HashMap<Oid, isize> = HashMap::default();
        for (catalog, weight) in [(self, 1), (earlier, -1)] {
            catalog.faults.all.iter().for_each(|(oid, _)| *surplus.entry(*oid).or_default() += weight);
        }
        let mut new = self
            .faults
            .all
            .iter()
            .filter(|fault| surplus.get(&fault.0) > Some(&0) && !earlier.faults.all.contains(fault));
        new.next().map(|(_, error)| error)
    }

    /// What a piece of code may do, apart from any dynamic SQL of its own.
    pub fn summary(&self, body: &CodeBody) -> EffectSummary {
        self.graph.total(code::Resolver(self).static_part(body))
    }

    fn rows_of(&self, oid: Oid) -> &rows::CatalogRows {
        static NONE: LazyLock<rows::CatalogRows> = LazyLock::new(Default::default);
        self.rows.get(&oid).map_or(&NONE, |rows| rows)
    }

    fn function_row(&self, oid: Oid) -> Option<&rows::FunctionRow> {
        self.rows_of(oid).functions.first()
    }

    fn is_deterministic(&self, collation: Option<Oid>) -> bool {
        collation.and_then(|oid| self.collation(oid)).is_none_or(|collation| collation.is_deterministic)
    }

    fn holder_of(&self, oid: Oid) -> &Objects {
        if oid < FIRST_USER_OID { &self.system } else { &self.user }
    }
}
