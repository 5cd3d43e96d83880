//! Turns the rows of the catalog query into catalog objects. Their distributions and behaviors are filled in later.

use std::sync::Arc;

use foldhash::HashMap;

use super::PrintedView;
use crate::*;
use shardwire_sql::quote;

/// Holds the router's own tables, which no sharding rule applies to.
pub const ROUTER_SCHEMA: &str = "shardwire";

pub fn collect(picture: &rows::CatalogRows, views: &HashMap<String, Arc<PrintedView>>) -> Objects {
    let mut objects = Objects {
        relations: picture.relations.iter().map(relation).collect(),
        functions: picture.functions.iter().map(function).collect(),
        operators: picture.operators.iter().map(operator).collect(),
        types: picture.types.iter().map(type_of).collect(),
        collations: picture.collations.iter().map(|row| (row.oid, collation(row))).collect(),
        schema_dependent: Vec::new(),
    };
    add_columns(&mut objects, picture);
    add_links(&mut objects, picture);
    add_sequences(&mut objects, picture);
    for row in &picture.views {
        if let Some(Relation { kind: RelationKind::View { definition, security_invoker, security_barrier }, .. }) =
            objects.relations.by_oid_mut(row.relation)
        {
            *definition = views.get(&row.version).map(|view| view.definition.clone()).unwrap_or_default();
            *security_invoker = row.options.iter().any(|option| option == "security_invoker");
            *security_barrier = row.options.iter().any(|option| option == "security_barrier");
        }
    }
    objects
}

pub fn temporary_indexes(picture: &rows::CatalogRows, objects: &Objects) -> Vec<String> {
    let is_temporary = |oid| objects.relations.by_oid(oid).is_some_and(|table| table.kind == RelationKind::Temporary);
    picture.indexes.iter().filter(|index| is_temporary(index.relation)).map(|index| index.name.clone()).collect()
}

fn relation(row: &rows::RelationRow) -> Relation {
    let kind = match row.kind {
        _ if row.oid < FIRST_USER_OID || row.schema == ROUTER_SCHEMA => RelationKind::System,
        'v' => RelationKind::View { definition: String::new(), security_invoker: false, security_barrier: false },
        _ if row.schema == TEMPORARY_SCHEMA => RelationKind::Temporary,
        'm' => RelationKind::MaterializedView,
        'S' => RelationKind::Sequence { is_spread: false },
        'f' => RelationKind::Foreign,
        _ => RelationKind::Table,
    };
    let mut relation = Relation::new(row.oid, row.schema.clone(), row.name.clone(), kind, Vec::new());
    relation.has_row_security = row.row_security;
    relation.policies = row.policies.clone().unwrap_or_default();
    relation.file = row.file;
    relation
}

fn add_columns(objects: &mut Objects, picture: &rows::CatalogRows) {
    let domain_defaults: HashMap<_, _> =
        picture.types.iter().filter_map(|of| Some((of.oid, of.default.as_ref()?))).collect();
    for row in &picture.columns {
        let Some(relation) = objects.relations.by_oid_mut(row.relation) else { continue };
        relation.columns.push(TableColumn {
            name: row.name.clone(),
            number: row.number,
            type_oid: row.type_oid,
            typmod: row.typmod,
            type_name: row.type_name.clone(),
            collation: given(row.collation),
            not_null: row.not_null,
            default: row.default.as_ref().or(domain_defaults.get(&row.type_oid).copied()).cloned(),
            default_behavior: Behavior::default(),
            generated: match row.identity.as_str() {
                "a" => Generated::IdentityAlways,
                "d" => Generated::IdentityByDefault,
                _ if row.is_computed => Generated::Expression,
                _ => Generated::Never,
            },
        });
    }
}

fn add_links(objects: &mut Objects, picture: &rows::CatalogRows) {
    for &rows::InheritanceRow { child, parent } in &picture.inheritance {
        // Indexes have partitions too, and another session's temporary table may inherit from a permanent one.
        if let Some(relation) = objects.relations.by_oid_mut(child) {
            relation.parents.push(parent);
            objects.relations.by_oid_mut(parent).into_iter().for_each(|relation| relation.children.push(child));
        }
    }
    for key in &picture.foreign_keys {
        objects.relations.by_oid_mut(key.relation).into_iter().for_each(|table| table.references.push(key.target));
    }
    for index in picture.indexes.iter().filter(|index| index.is_deferrable) {
        objects.relations.by_oid_mut(index.relation).into_iter().for_each(|table| table.has_deferrable_key = true);
    }
    for oid in picture.triggers.iter().map(|row| row.relation).chain(picture.rules.iter().map(|row| row.relation)) {
        objects.relations.by_oid_mut(oid).into_iter().for_each(|relation| relation.has_own_triggers = true);
    }
    for index in picture.indexes.iter().filter(|index| index.is_primary) {
        if let Some(table) = objects.relations.by_oid_mut(index.relation) {
            table.primary_key = index.columns.iter().filter_map(|&number| table.position_of_number(number)).collect();
        }
    }
}

fn add_sequences(objects: &mut Objects, picture: &rows::CatalogRows) {
    let owners = picture.sequence_users.iter().filter(|user| user.owns);
    let owners: HashMap<_, _> = owners.map(|user| (user.sequence, (user.relation, user.column))).collect();
    for &rows::SequenceRow { relation, increment, start, min, max, .. } in &picture.sequences {
        let Some(relation) = objects.relations.by_oid_mut(relation) else { continue };
        let owner = owners.get(&relation.oid).copied();
        relation.sequence = Some(Sequence { increment, start, min, max, owner });
        let next = format!("nextval({}::regclass)", quote::literal(&relation.sql()));
        let Some((table, number)) = owner else { continue };
        let columns = objects.relations.by_oid_mut(table).into_iter().flat_map(|table| &mut table.columns);
        for column in columns.filter(|column| column.number == number) {
            if matches!(column.generated, Generated::IdentityAlways | Generated::IdentityByDefault) {
                column.default = Some(next.clone());
                column.default_behavior.volatility = Volatility::Volatile;
                column.default_behavior.effects.advances_sequence = true;
            }
        }
    }
}

pub fn function(row: &rows::FunctionRow) -> Function {
    // A procedure's caller passes its OUT arguments too.
    let passed = row.argument_modes.as_ref().filter(|_| row.kind == 'p').map_or(row.argument_types.len(), Vec::len);
    let mut function = Function {
        oid: row.oid,
        schema: row.schema.clone(),
        name: row.name.clone(),
        kind: match row.kind {
            'a' => FunctionKind::Aggregate,
            'w' => FunctionKind::Window,
            'p' => FunctionKind::Procedure,
            _ => FunctionKind::Plain,
        },
        argument_types: row.argument_types.clone(),
        argument_counts: passed.saturating_sub(row.defaults)..=if row.is_variadic { usize::MAX } else { passed },
        returns_set: row.returns_set,
        volatility: match row.volatility {
            'i' => Volatility::Immutable,
            's' => Volatility::Stable,
            _ => Volatility::Volatile,
        },
        reach: Reach::default(),
        effects: Effects::default(),
    };
    if function.is_built_in() {
        code::describe_built_in(&mut function, Tables::default(), false);
    }
    function
}

fn operator(row: &rows::OperatorRow) -> Operator {
    Operator {
        oid: row.oid,
        schema: row.schema.clone(),
        name: row.name.clone(),
        operands: row.operands,
        function: row.function,
        behavior: Behavior::default(),
    }
}

fn type_of(row: &rows::TypeRow) -> Type {
    Type {
        oid: row.oid,
        schema: row.schema.clone(),
        name: row.name.clone(),
        sql: names::qualified(&row.schema, &row.name),
        kind: match row.kind {
            'd' => TypeKind::Domain { base: row.inner },
            _ if row.is_array => TypeKind::Array { element: row.inner },
            'e' => TypeKind::Enum,
            'p' => TypeKind::Pseudo,
            'c' => TypeKind::Composite { relation: row.inner, fields: row.fields.clone() },
            'r' => TypeKind::Range { element: row.inner },
            'm' => TypeKind::Multirange { range: row.inner },
            _ => TypeKind::Base,
        },
        array: given(row.array),
        collation: given(row.collation),
        has_binary_format: row.has_binary_format,
    }
}

fn collation(row: &rows::CollationRow) -> Collation {
    Collation {
        sql: names::qualified(&row.schema, &row.name),
        is_deterministic: row.is_deterministic,
        // libc's C.UTF-8 is left out: before glibc 2.35 it misplaces some characters.
        orders_by_bytes: row.provider == 'b'
            || row.provider == 'c' && matches!(row.locale.as_deref(), Some("C" | "POSIX")),
    }
}

fn given(oid: Oid) -> Option<Oid> {
    (oid != 0).then_some(oid)
}
