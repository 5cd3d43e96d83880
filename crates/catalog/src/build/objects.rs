//! Turns the rows of the catalog query into catalog objects. Their distributions and behaviors are filled in later.

use super::Link;
use crate::*;
use shardwire_sql::quote;

/// Holds the router's own tables, which no sharding rule applies to.
pub const ROUTER_SCHEMA: &str = "shardwire";

/// How many objects there are of the kinds that matter to the whole schema.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    sharded: usize,
    reference: usize,
    spread: usize,
    cached: usize,
    with_key_triggers: usize,
}

impl Tally {
    /// The tally after a relation has changed from how it is in one catalog to how it is in the next.
    pub fn replacing(mut self, oid: Oid, before: &Catalog, after: &Catalog) -> Self {
        let kinds = |catalog: &Catalog| {
            let Some(relation) = catalog.user.relations.by_oid(oid) else { return [false; 5] };
            let tables = Tables::of(&relation.distribution);
            let is_cached = relation.sequence.is_some_and(|own| own.is_cached);
            [tables.sharded, tables.reference, relation.is_spread(), is_cached, relation.has_key_triggers]
        };
        let counts =
            [&mut self.sharded, &mut self.reference, &mut self.spread, &mut self.cached, &mut self.with_key_triggers];
        for ((count, was), is) in counts.into_iter().zip(kinds(before)).zip(kinds(after)) {
            *count = (*count + usize::from(is)).saturating_sub(was.into());
        }
        self
    }

    /// The distributions that have tables.
    pub fn everything(self) -> Tables {
        Tables { sharded: self.sharded > 0, reference: self.reference > 0, unsharded: true }
    }

    pub fn has_spread(self) -> bool {
        self.spread > 0
    }

    pub fn has_key_triggers(self) -> bool {
        self.with_key_triggers > 0
    }

    pub fn has_cached(self) -> bool {
        self.cached > 0
    }
}

pub fn built_in(rows: &rows::CatalogRows) -> Objects {
    let (dependent, plain): (Vec<_>, Vec<_>) =
        rows.functions.iter().map(function).partition(|function| code::depends_on_schema(&function.name));
    let mut objects = Objects {
        relations: rows.relations.iter().map(relation).collect(),
        functions: plain.into_iter().collect(),
        types: rows.types.iter().map(type_of).collect(),
        schema_dependent: dependent,
        ..Objects::default()
    };
    rows.collations.iter().for_each(|row| objects.collations.insert(row.oid, collation(row)));
    for row in &rows.columns {
        objects.relations.by_oid_mut(row.relation).into_iter().for_each(|relation| relation.columns.push(column(row)));
    }
    objects
}

/// Replaces a user's object by what its rows say, or removes it if it has none.
pub fn rebuild(catalog: &mut Catalog, oid: Oid) {
    let rows = catalog.rows.get(&oid).cloned().unwrap_or_default();
    let relation = rows.relations.first().map(|row| user_relation(catalog, row, &rows));
    let objects = &mut catalog.user;
    objects.relations.set(oid, relation);
    objects.functions.set(oid, rows.functions.first().map(function));
    objects.operators.set(oid, rows.operators.first().map(operator));
    objects.types.set(oid, rows.types.first().map(type_of));
    objects.collations.set(oid, rows.collations.first().map(collation));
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
    relation.awaits_key = row.awaits_key;
    relation
}

fn user_relation(catalog: &Catalog, row: &rows::RelationRow, rows: &rows::CatalogRows) -> Relation {
    let mut table = relation(row);
    table.columns = rows.columns.iter().map(column).collect();
    for column in table.columns.iter_mut().filter(|column| column.default.is_none()) {
        column.default = match column.generated {
            Generated::IdentityAlways | Generated::IdentityByDefault => next_identity(catalog, row.oid, column.number),
            _ => catalog.rows_of(column.type_oid).types.first().and_then(|domain| domain.default.clone()),
        };
    }
    table.parents = rows.inheritance.iter().map(|row| row.parent).collect();
    table.references = rows.foreign_keys.iter().map(|key| key.target).collect();
    table.has_deferrable_key = rows.indexes.iter().any(|index| index.is_deferrable);
    table.has_own_triggers = !rows.triggers.is_empty() || !rows.rules.is_empty();
    table.has_column_grants = rows.columns.iter().any(|column| column.has_grants);
    table.rules = rows.rules.iter().map(|rule| (rule.command(), rule.is_instead)).collect();
    table.has_key_triggers = !rows.key_triggers.is_empty();
    table.children = catalog.linked(&Link::Inherits(row.oid));
    if let Some(index) = rows.indexes.iter().find(|index| index.is_primary) {
        table.primary_key = index.columns.iter().filter_map(|&number| table.position_of_number(number)).collect();
    }
    table.sequence =
        rows.sequences.first().map(|&rows::SequenceRow { increment, start, min, max, owner, cache, .. }| Sequence {
            increment,
            start,
            min,
            max,
            owner,
            is_cached: cache > 1,
        });
    if let (Some(view), RelationKind::View { definition, security_invoker, security_barrier }) =
        (rows.views.first(), &mut table.kind)
    {
        *definition = view.definition.clone().unwrap_or_default();
        *security_invoker = view.options.iter().any(|option| option == "security_invoker");
        *security_barrier = view.options.iter().any(|option| option == "security_barrier");
    }
    table
}

fn next_identity(catalog: &Catalog, table: Oid, column: rows::ColumnNumber) -> Option<String> {
    let mut owned = catalog.linked(&Link::OwnedBy(table)).into_iter().map(|oid| catalog.rows_of(oid));
    let sequence = owned.rfind(|rows| rows.sequences.iter().any(|row| row.owner == Some((table, column))))?;
    let name = sequence.relations.first().map(|row| names::qualified(&row.schema, &row.name))?;
    Some(format!("nextval({}::regclass)", quote::literal(&name)))
}

fn column(row: &rows::ColumnRow) -> TableColumn {
    TableColumn {
        name: row.name.clone(),
        number: row.number,
        type_oid: row.type_oid,
        typmod: row.typmod,
        type_name: row.type_name.clone(),
        collation: given(row.collation),
        not_null: row.not_null,
        default: row.default.clone(),
        default_behavior: Behavior::default(),
        generated: match row.identity.as_str() {
            "a" => Generated::IdentityAlways,
            "d" => Generated::IdentityByDefault,
            _ if row.is_computed => Generated::Expression,
            _ => Generated::Never,
        },
    }
}

fn function(row: &rows::FunctionRow) -> Function {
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
