//! The tables of the queries that enclose an expression, and which of their columns are known to hold a key.

use std::ops::Range;

use super::variables::{Shape, VariableConflict, Variables};
use crate::{Catalog, Oid, Relation};
use shardwire_base::placement::KeyType;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Expr, ExprKind};

/// Why a key value is known to belong to this shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Tie {
    /// It is the key of the row that fired the trigger.
    Row,
    /// It is the key of the current row of the table that drives the query at this depth.
    Driver(usize),
}

/// What is known of a value, whenever it is not NULL.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum Value {
    #[default]
    Unknown,
    Key(KeyType, Tie),
    Row(Vec<FromColumn>),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct FromColumn {
    pub name: Option<String>,
    /// Set if the column's type and collation are fit for a shard key, so that equal values are the same key.
    pub key_type: Option<KeyType>,
    pub tie: Option<Tie>,
}

/// An item of a `FROM` list.
#[derive(Clone, Default)]
pub struct FromItem {
    pub name: Option<String>,
    pub fields: Vec<FromColumn>,
    /// It may have more columns than `fields`, in any order.
    pub is_open: bool,
    /// The columns that a `USING` has merged into another table's.
    pub merged: Vec<String>,
    pub part: Option<Part>,
    /// An outer join may put NULLs in place of its row.
    pub is_nullable: bool,
}

/// A set of rows that is spread over the shards. This shard sees only those with its own keys.
#[derive(Clone)]
pub struct Part {
    /// The table that they come from.
    pub table: String,
    /// The positions of the columns that hold each row's key.
    pub keys: Vec<usize>,
    /// Whether the trigger runs on every shard that has some of these rows.
    pub is_covered: bool,
}

/// The `FROM` items of one query.
#[derive(Default)]
pub struct QueryLevel {
    pub sources: Vec<FromItem>,
    /// The positions of the sources that a name can refer to at present. `None` means all.
    pub visible: Option<Range<usize>>,
}

/// The position of a source in its query, and of a column in that source.
pub type ColumnPosition = (usize, usize);

pub struct Scope<'s, 'a> {
    pub catalog: &'a Catalog,
    pub variables: &'s Variables<'a>,
    pub code: Statement<'s>,
    /// The enclosing queries, innermost last.
    pub levels: Vec<QueryLevel>,
}

enum Meaning {
    Column(usize, ColumnPosition),
    Row(Value),
    /// It may be a column that is not listed, or one of several.
    Unsure,
    Nothing,
}

pub fn key_type_of(catalog: &Catalog, type_oid: Oid, collation: Option<Oid>) -> Option<KeyType> {
    KeyType::from_oid(catalog.base_type(type_oid)).filter(|_| catalog.is_deterministic(collation))
}

impl Value {
    pub fn field(self, name: &str) -> Self {
        let Self::Row(fields) = self else { return Self::Unknown };
        fields.iter().find(|field| field.name.as_deref() == Some(name)).map(FromColumn::value).unwrap_or_default()
    }

    /// The value as seen inside a function that receives it. The caller's driver is unknown there, so every tie becomes
    /// `Tie::Row`.
    pub fn passed(self) -> Self {
        match self {
            Self::Key(key_type, _) => Self::Key(key_type, Tie::Row),
            Self::Row(fields) => Self::Row(
                fields.into_iter().map(|field| FromColumn { tie: field.tie.map(|_| Tie::Row), ..field }).collect(),
            ),
            Self::Unknown => Self::Unknown,
        }
    }

    /// What is known of a value that may be either of two.
    pub fn common(self, other: Self) -> Self {
        match (self, other) {
            (Self::Row(mut own), Self::Row(others))
                if own.iter().map(|f| &f.name).eq(others.iter().map(|f| &f.name)) =>
            {
                for (field, other) in own.iter_mut().zip(others) {
                    field.tie = field.tie.filter(|_| *field == other);
                }
                Self::Row(own)
            }
            (own, other) if own == other => own,
            _ => Self::Unknown,
        }
    }
}

impl FromColumn {
    pub fn all_of(catalog: &Catalog, table: &Relation) -> Vec<Self> {
        let fields = table.columns.iter().map(|column| Self {
            name: Some(column.name.clone()),
            key_type: key_type_of(catalog, column.type_oid, column.collation),
            tie: None,
        });
        fields.collect()
    }

    pub fn of(name: Option<String>, value: &Value) -> Self {
        match *value {
            Value::Key(key_type, tie) => Self { name, key_type: Some(key_type), tie: Some(tie) },
            _ => Self { name, ..Self::default() },
        }
    }

    pub fn value(&self) -> Value {
        self.key_type.zip(self.tie).map_or(Value::Unknown, |(key_type, tie)| Value::Key(key_type, tie))
    }
}

impl FromItem {
    /// The item's [`Part`], unless a condition has narrowed the item to keys of this shard.
    pub fn untied(&self) -> Option<&Part> {
        let is_tied = |&at: &usize| self.fields.get(at).is_some_and(|field| field.tie.is_some());
        self.part.as_ref().filter(|part| !part.keys.iter().any(is_tied))
    }

    pub fn position(&self, column: &str) -> Option<usize> {
        self.fields.iter().position(|field| field.name.as_deref() == Some(column))
    }

    fn has_unknown_names(&self) -> bool {
        self.is_open || self.fields.iter().any(|field| field.name.is_none())
    }

    pub fn rename(&mut self, names: &[String]) {
        self.fields.iter_mut().zip(names).for_each(|(field, name)| field.name = Some(name.clone()));
    }

    /// The result of a set operation on two items, with the first one's column names.
    pub fn union(mut self, other: Self) -> Self {
        self.is_open |= other.is_open;
        self.fields.truncate(other.fields.len());
        for (field, other) in self.fields.iter_mut().zip(other.fields) {
            field.key_type = field.key_type.filter(|_| field.key_type == other.key_type);
            field.tie = field.tie.filter(|_| field.tie == other.tie && field.key_type.is_some());
        }
        if let (Some(part), Some(other)) = (&mut self.part, other.part) {
            part.keys.retain(|key| other.keys.contains(key));
            part.is_covered &= other.is_covered;
        }
        self
    }

    pub fn row(&self) -> Value {
        if self.is_open { Value::Unknown } else { Value::Row(self.fields.clone()) }
    }
}

impl Scope<'_, '_> {
    pub fn value(&self, expr: &Expr) -> Value {
        let common = |exprs: &mut dyn Iterator<Item = &Expr>| {
            exprs.map(|expr| self.value(expr)).reduce(Value::common).unwrap_or_default()
        };
        match (&expr.kind, &expr.args[..]) {
            (ExprKind::Column(path, _) | ExprKind::Star(path, _), _) => self.named(path),
            (ExprKind::Value(at), _) => {
                self.code.parameter(*at).and_then(|n| self.variables.get(&[format!("${n}")])).unwrap_or_default()
            }
            (ExprKind::Field(Some(name)), [row]) => self.value(row).field(name),
            (ExprKind::Field(None), [row]) => self.value(row),
            (ExprKind::Cast(to), [inner]) if !to.has_modifier && !to.is_array => {
                let shape = Shape::of_name(self.catalog, to.name.schema.as_deref(), &to.name.name);
                let value = self.value(inner);
                // A cast to a domain over `varchar(n)` cuts its value short.
                let is_plain = self.catalog.system.types.named(&to.name.name).next().is_some();
                if is_plain { shape.convert(self.catalog, value) } else { Value::Unknown }
            }
            (ExprKind::Call(call), args) if call.name.schema.is_none() && call.name.name == "coalesce" => {
                common(&mut args.iter())
            }
            (ExprKind::Case { has_else: true }, args) => {
                common(&mut args.iter().filter(|arg| self.code.is_any(arg.span.start.wrapping_sub(1), "then else")))
            }
            _ => Value::Unknown,
        }
    }

    /// The columns of the innermost query that hold a key wherever the condition is true.
    pub fn implied(&self, condition: &Expr) -> Vec<(ColumnPosition, Value)> {
        let equals = |column: &Expr, values: &[Expr]| {
            let value = values.iter().map(|value| self.value(value)).reduce(Value::common)?;
            Some((self.own_column(column)?, value))
        };
        match (&condition.kind, &condition.args[..]) {
            (ExprKind::And, all) => all.iter().flat_map(|part| self.implied(part)).collect(),
            (ExprKind::Or, any) => {
                let shared = |mut kept: Vec<_>, others: Vec<_>| {
                    kept.retain(|implied| others.contains(implied));
                    kept
                };
                any.iter().map(|part| self.implied(part)).reduce(shared).unwrap_or_default()
            }
            (ExprKind::Operator(symbol), [left, right]) if symbol == "=" => {
                let (lefts, rights) = condition.args.split_at(1);
                equals(left, rights).into_iter().chain(equals(right, lefts)).collect()
            }
            (ExprKind::In, [column, list @ ..]) => Vec::from_iter(equals(column, list)),
            _ => Vec::new(),
        }
    }

    /// The key type of the column that a name surely means.
    pub fn key_type(&self, path: &[String]) -> Option<KeyType> {
        match self.meaning(path) {
            Meaning::Column(depth, (source, field)) if self.variables.get(path).is_none() => {
                self.levels[depth].sources[source].fields[field].key_type
            }
            _ => None,
        }
    }

    fn own_column(&self, expr: &Expr) -> Option<ColumnPosition> {
        let ExprKind::Column(path, _) = &expr.kind else { return None };
        let may_be_variable = self.variables.conflict != VariableConflict::Column && self.variables.get(path).is_some();
        match self.meaning(path) {
            Meaning::Column(depth, place) if depth + 1 == self.levels.len() && !may_be_variable => Some(place),
            _ => None,
        }
    }

    fn named(&self, path: &[String]) -> Value {
        let column = match self.meaning(path) {
            Meaning::Column(depth, (source, field)) => Some(self.levels[depth].sources[source].fields[field].value()),
            Meaning::Row(row) => Some(row),
            // Postgres rejects a name that is both, unless it was told to prefer columns.
            Meaning::Unsure if self.variables.conflict == VariableConflict::Either && path.len() == 1 => None,
            Meaning::Unsure => Some(Value::Unknown),
            Meaning::Nothing => None,
        };
        match (column, self.variables.get(path), self.variables.conflict) {
            (Some(column), Some(variable), VariableConflict::Either) => column.common(variable),
            (_, Some(variable), VariableConflict::Variable) => variable,
            (column, variable, _) => column.or(variable).unwrap_or_default(),
        }
    }

    /// Looks for a column from the innermost query outwards, and then for a whole row, as Postgres does.
    fn meaning(&self, path: &[String]) -> Meaning {
        let Some((column, qualifiers)) = path.split_last() else { return Meaning::Unsure };
        let table = qualifiers.last();
        for (depth, level) in self.levels.iter().enumerate().rev() {
            let sources = || level.visible().filter(|(_, source)| table.is_none() || source.name.as_ref() == table);
            let mut found = sources()
                .filter(|(_, source)| table.is_some() || !source.merged.contains(column))
                .filter_map(|(at, source)| Some((at, source.position(column)?)));
            match (found.next(), found.next()) {
                (Some(place), None) if qualifiers.len() <= 1 => return Meaning::Column(depth, place),
                (None, _) if !sources().any(|(_, source)| table.is_some() || source.has_unknown_names()) => {}
                _ => return Meaning::Unsure,
            }
        }
        self.row(path).map_or(Meaning::Nothing, Meaning::Row)
    }

    /// The whole row of the source with this name.
    pub fn row(&self, path: &[String]) -> Option<Value> {
        let mut sources = self.levels.iter().rev().flat_map(QueryLevel::visible);
        sources.find(|(_, source)| source.name.as_slice() == path).map(|(_, source)| source.row())
    }
}

impl QueryLevel {
    fn visible(&self) -> impl Iterator<Item = (usize, &FromItem)> {
        self.sources.iter().enumerate().filter(|(at, _)| self.visible.as_ref().is_none_or(|range| range.contains(at)))
    }
}
