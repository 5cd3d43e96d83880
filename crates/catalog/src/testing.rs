//! Builds a catalog without a server, for tests of pure code. It knows only the commonest built-in objects. Also prints
//! a catalog, for tests that compare two.

use std::sync::Arc;

use super::*;
use shardwire_base::placement::{ColoId, Distribution, KeyType};

/// Name, OID, and OID of the array type.
const TYPES: &[(&str, Oid, Oid)] = &[
    ("bool", 16, 1000),
    ("bytea", 17, 1001),
    ("int8", 20, 1016),
    ("int2", 21, 1005),
    ("int4", 23, 1007),
    ("text", 25, 1009),
    ("float8", 701, 1022),
    ("varchar", 1043, 1015),
    ("date", 1082, 1182),
    ("timestamptz", 1184, 1185),
    ("interval", 1186, 1187),
    ("numeric", 1700, 1231),
    ("uuid", 2950, 2951),
    ("jsonb", 3802, 3807),
];

const FUNCTIONS: &[(FunctionKind, Volatility, &str)] = &[
    (
        FunctionKind::Aggregate,
        Volatility::Immutable,
        "count sum min max avg bool_and bool_or every array_agg string_agg",
    ),
    (FunctionKind::Aggregate, Volatility::Immutable, "stddev variance var_pop percentile_cont jsonb_agg"),
    (FunctionKind::Window, Volatility::Immutable, "row_number rank dense_rank lag lead"),
    (FunctionKind::Plain, Volatility::Immutable, "lower upper length abs round md5 unnest generate_series"),
    (FunctionKind::Plain, Volatility::Stable, "now concat date_trunc current_setting"),
    (FunctionKind::Plain, Volatility::Volatile, "random gen_random_uuid clock_timestamp nextval set_config pg_notify"),
    (FunctionKind::Plain, Volatility::Volatile, "pg_sleep pg_advisory_lock pg_advisory_unlock pg_advisory_xact_lock"),
];

/// Names may be qualified, and are in `public` if not. Columns are written `name type, name type`, with the names of
/// `TYPES`; a `*` before a name puts the column in the primary key.
pub struct Builder {
    system: Objects,
    user: Objects,
    last_oid: Oid,
}

impl Default for Builder {
    fn default() -> Self {
        let mut system = Objects::default();
        for &(name, oid, array) in TYPES {
            let collation = matches!(name, "text" | "varchar").then_some(Collation::DEFAULT_OID);
            system.types.insert(system_type(oid, name, TypeKind::Base, Some(array), collation));
            system.types.insert(system_type(
                array,
                &format!("_{name}"),
                TypeKind::Array { element: oid },
                None,
                collation,
            ));
        }
        let named = FUNCTIONS
            .iter()
            .flat_map(|&(kind, volatility, names)| names.split(' ').map(move |name| (kind, volatility, name)));
        for (oid, (kind, volatility, name)) in (5000..).zip(named) {
            let effects = Effects {
                session_lock: matches!(name, "pg_advisory_lock" | "pg_advisory_unlock"),
                transaction_lock: name == "pg_advisory_xact_lock",
                notifies: name == "pg_notify",
                ..Effects::default()
            };
            let behavior = Behavior { volatility, effects, reach: Reach::default() };
            system.functions.insert(function(oid, (SYSTEM_SCHEMA.into(), name.into()), kind, behavior));
        }
        let default =
            Collation { sql: r#""pg_catalog"."default""#.into(), is_deterministic: true, orders_by_bytes: true };
        system.collations.insert(Collation::DEFAULT_OID, default);
        let classes =
            Relation::new(1259, SYSTEM_SCHEMA.into(), "pg_class".into(), RelationKind::System, columns("relname text"));
        system.relations.insert(classes);
        Self { system, user: Objects::default(), last_oid: FIRST_USER_OID }
    }
}

impl Builder {
    pub fn sharded(self, name: &str, colo: ColoId, key: &str, columns: &str) -> Self {
        self.relation(name, columns, |table| {
            let column = table.column_position(key).unwrap();
            table.distribution = Distribution::Sharded { colo, column };
            table.key_type = Some(match table.columns[column].type_name.as_str() {
                "text" | "varchar" => KeyType::Text,
                "uuid" => KeyType::Uuid,
                _ => KeyType::Integer,
            });
        })
    }

    pub fn reference(self, name: &str, columns: &str) -> Self {
        self.relation(name, columns, |table| table.distribution = Distribution::Reference)
    }

    pub fn unsharded(self, name: &str, columns: &str) -> Self {
        self.relation(name, columns, |_| {})
    }

    /// Adds an unsharded table, after `adjust` has made it whatever the test needs.
    pub fn relation(mut self, name: &str, column_list: &str, adjust: impl FnOnce(&mut Relation)) -> Self {
        self.last_oid += 1;
        let (schema, name) = split(name);
        let mut relation = Relation::new(self.last_oid, schema, name, RelationKind::Table, columns(column_list));
        let marked = column_list.split(',').enumerate().filter(|(_, column)| column.trim().starts_with('*'));
        relation.primary_key = marked.map(|(position, _)| position).collect();
        adjust(&mut relation);
        self.user.relations.insert(relation);
        self
    }

    pub fn function(mut self, name: &str, kind: FunctionKind, behavior: Behavior) -> Self {
        self.last_oid += 1;
        self.user.functions.insert(function(self.last_oid, split(name), kind, behavior));
        self
    }

    pub fn build(self) -> Catalog {
        Catalog::new(Arc::new(self.system), self.user)
    }
}

/// A line for each thing that the catalog says about users' objects.
pub fn outline(catalog: &Catalog) -> std::collections::BTreeSet<String> {
    fn lines<T: std::fmt::Debug>(items: impl IntoIterator<Item = T>) -> Vec<String> {
        items.into_iter().map(|item| format!("{item:?}")).collect()
    }
    let Objects { relations, functions, operators, types, collations, .. } = &catalog.user;
    let shard_oids = catalog.oids.iter().enumerate().flat_map(|(shard, map)| {
        let own_types = types.iter().map(move |of| (shard, of.oid, map.type_to_shard(of.oid)));
        own_types.chain(map.pairs_to_home().map(move |(own, home)| (shard, home, own)))
    });
    let parts = [
        lines(relations.iter()),
        lines(functions.iter()),
        lines(operators.iter()),
        lines(types.iter()),
        lines(collations.iter()),
        lines(catalog.layouts.iter()),
        lines(shard_oids.filter(|(_, home, own)| home != own)),
        lines(
            catalog.rows.keys().flat_map(|&oid| code::Node::all_of(oid)).map(|node| (node, catalog.graph.total(node))),
        ),
        lines(catalog.problems().chain(catalog.refused_functions())),
        lines([(catalog.tally, &catalog.conversion_effects, &catalog.event_trigger_effects)]),
    ];
    parts.into_iter().flatten().collect()
}

fn split(name: &str) -> (String, String) {
    let (schema, name) = name.split_once('.').unwrap_or(("public", name));
    (schema.into(), name.into())
}

fn columns(list: &str) -> Vec<TableColumn> {
    let column = |(number, text): (i16, &str)| {
        let (name, type_name) = text.trim().split_once(' ').unwrap();
        let element = type_name.trim_end_matches("[]");
        let &(_, oid, array) = TYPES.iter().find(|known| known.0 == element).unwrap();
        TableColumn {
            name: name.trim_start_matches('*').into(),
            type_oid: if element == type_name { oid } else { array },
            number,
            typmod: -1,
            type_name: type_name.into(),
            collation: matches!(element, "text" | "varchar").then_some(Collation::DEFAULT_OID),
            not_null: name.starts_with('*'),
            default: None,
            default_behavior: Behavior::default(),
            generated: Generated::Never,
        }
    };
    (1..).zip(list.split(',')).map(column).collect()
}

fn system_type(oid: Oid, name: &str, kind: TypeKind, array: Option<Oid>, collation: Option<Oid>) -> Type {
    let sql = names::qualified(SYSTEM_SCHEMA, name);
    Type { oid, schema: SYSTEM_SCHEMA.into(), name: name.into(), sql, kind, array, collation, has_binary_format: true }
}

fn function(oid: Oid, (schema, name): (String, String), kind: FunctionKind, behavior: Behavior) -> Function {
    Function {
        oid,
        schema,
        name,
        kind,
        argument_types: Vec::new(),
        argument_counts: 0..=usize::MAX,
        returns_set: false,
        volatility: behavior.volatility,
        reach: behavior.reach,
        effects: behavior.effects,
    }
}
