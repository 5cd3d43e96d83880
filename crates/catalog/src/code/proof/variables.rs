//! Tracks which of a routine's variables always hold a key of this shard.

use foldhash::HashMap;

use super::routine::{Declared, Path, Routine};
use super::scope::{FromColumn, Tie, Value, key_type_of};
use crate::code::Resolver;
use crate::phrases::QualifiedName;
use crate::{Catalog, Oid, Relation, TypeKind};
use shardwire_base::placement::KeyType;

/// What a variable's type does to a value that is assigned to it.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    Scalar(KeyType),
    /// Fields are matched by position.
    Row(&'a Relation),
    /// It takes the value as it is.
    Any,
    /// It may change the value.
    Other,
}

/// What a name means when it is both a variable and a column.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum VariableConflict {
    /// The server's `plpgsql.variable_conflict` decides, so it may be either.
    #[default]
    Either,
    Column,
    Variable,
}

#[derive(Default)]
pub struct Variables<'a> {
    shapes: HashMap<String, Shape<'a>>,
    /// What all the assignments so far have in common.
    values: HashMap<String, Value>,
    /// The names that can qualify a variable.
    pub labels: Vec<String>,
    pub conflict: VariableConflict,
    /// Whether an assignment has changed what is known, since this was last reset.
    pub has_changed: bool,
}

impl<'a> Shape<'a> {
    pub fn of_type(catalog: &'a Catalog, oid: Oid) -> Self {
        match catalog.type_by_oid(catalog.base_type(oid)) {
            Some(of) => match of.kind {
                TypeKind::Composite { relation, .. } => {
                    catalog.relation_by_oid(relation).map_or(Self::Other, Self::Row)
                }
                TypeKind::Pseudo => Self::Any,
                _ => key_type_of(catalog, oid, catalog.type_by_oid(oid).and_then(|own| own.collation))
                    .map_or(Self::Other, Self::Scalar),
            },
            None => Self::Other,
        }
    }

    /// The shape of every type that the name could mean.
    pub fn of_name(catalog: &'a Catalog, schema: Option<&str>, name: &str) -> Self {
        if schema.is_none() && matches!(name, "int" | "integer" | "bigint" | "smallint") {
            return Self::Scalar(KeyType::Integer);
        }
        let types = catalog.system.types.named(name).chain(catalog.user.types.named(name));
        let types = types.filter(|of| schema.is_none_or(|schema| schema == of.schema));
        Self::common(types.map(|of| Self::of_type(catalog, of.oid)))
    }

    fn common(shapes: impl Iterator<Item = Self>) -> Self {
        let both = |a, b| match (a, b) {
            (Self::Scalar(x), Self::Scalar(y)) if x == y => a,
            (Self::Row(x), Self::Row(y)) if x.oid == y.oid => a,
            (Self::Any, Self::Any) => a,
            _ => Self::Other,
        };
        shapes.reduce(both).unwrap_or(Self::Other)
    }

    pub fn convert(self, catalog: &Catalog, value: Value) -> Value {
        match (self, value) {
            (Self::Any, value) => value,
            (Self::Scalar(wanted), Value::Key(key_type, tie)) if key_type == wanted => Value::Key(key_type, tie),
            (Self::Row(table), Value::Row(given)) => {
                let mut fields = FromColumn::all_of(catalog, table);
                for (field, given) in fields.iter_mut().zip(given) {
                    field.tie = given.tie.filter(|_| given.key_type == field.key_type);
                }
                Value::Row(fields)
            }
            _ => Value::Unknown,
        }
    }
}

impl<'a> Variables<'a> {
    pub fn declare(&mut self, name: &str, shape: Shape<'a>) {
        let shape = Shape::common(self.shapes.get(name).copied().into_iter().chain([shape]));
        self.shapes.insert(name.into(), shape);
    }

    pub fn declare_all(&mut self, catalog: &'a Catalog, routine: &Routine) {
        for (name, declared) in &routine.variables {
            let shape = match declared {
                Declared::Type(path) => match &path[..] {
                    [name] => Shape::of_name(catalog, None, name),
                    [.., schema, name] => Shape::of_name(catalog, Some(schema), name),
                    [] => Shape::Other,
                },
                Declared::Like(path) => self.shape_like(catalog, path),
                Declared::Any => Shape::Any,
                Declared::Unknown => Shape::Other,
            };
            self.declare(name, shape);
        }
    }

    fn shape_like(&self, catalog: &'a Catalog, path: &[String]) -> Shape<'a> {
        let of_column = |table: &Relation, column: &str| {
            let column = table.column_position(column).and_then(|at| table.columns.get(at));
            let key_type = column.and_then(|column| key_type_of(catalog, column.type_oid, column.collation));
            key_type.map_or(Shape::Other, Shape::Scalar)
        };
        match (path, path.first().and_then(|first| self.shapes.get(first))) {
            ([_], Some(shape @ (Shape::Scalar(_) | Shape::Row(_)))) => *shape,
            ([_, column], Some(Shape::Row(table))) => of_column(table, column),
            ([schema @ .., table, column], None) => {
                let name = QualifiedName { schema: schema.last().cloned(), name: table.clone() };
                Shape::common(Resolver(catalog).relations(&name).map(|table| of_column(table, column)))
            }
            _ => Shape::Other,
        }
    }

    /// `None` if the path names no variable.
    pub fn get(&self, path: &[String]) -> Option<Value> {
        let read = |path: &[String]| {
            let (name, fields) = path.split_first().filter(|(name, _)| self.shapes.contains_key(*name))?;
            let whole = self.values.get(name).cloned().unwrap_or_default();
            Some(fields.iter().fold(whole, |value, field| value.field(field)))
        };
        let labelled = path.split_first().filter(|(first, _)| self.labels.contains(first));
        [read(path), labelled.and_then(|(_, rest)| read(rest))].into_iter().flatten().reduce(Value::common)
    }

    /// Assigns a query's row, as `INTO` does.
    pub fn assign_row(&mut self, catalog: &Catalog, targets: &[Path], row: &Value) {
        for (at, target) in targets.iter().enumerate() {
            let shape = target.last().and_then(|name| self.shapes.get(name));
            let value = match row {
                _ if targets.len() == 1 && matches!(shape, Some(Shape::Row(_) | Shape::Any)) => row.clone(),
                Value::Row(fields) => fields.get(at).map(FromColumn::value).unwrap_or_default(),
                _ => Value::Unknown,
            };
            self.assign(catalog, target, value);
        }
    }

    pub fn assign(&mut self, catalog: &Catalog, path: &[String], value: Value) {
        if let Some((_, rest)) = path.split_first().filter(|(first, _)| self.labels.contains(first)) {
            self.assign_unlabelled(catalog, rest, value.clone());
        }
        self.assign_unlabelled(catalog, path, value);
    }

    fn assign_unlabelled(&mut self, catalog: &Catalog, path: &[String], value: Value) {
        let Some((name, fields)) = path.split_first() else { return };
        // A loop may declare its variable by using it.
        let shape = *self.shapes.entry(name.clone()).or_insert(Shape::Any);
        let old = self.values.get(name).cloned();
        let new = match (fields.first(), old.clone()) {
            (None, None) => shape.convert(catalog, value),
            (None, Some(old)) => old.common(shape.convert(catalog, value)),
            (Some(assigned), Some(Value::Row(mut row))) => {
                for field in row.iter_mut().filter(|field| field.name.as_ref() == Some(assigned)) {
                    field.tie = field.tie.filter(|_| field.value() == value);
                }
                Value::Row(row)
            }
            (Some(_), _) => Value::Unknown,
        };
        self.has_changed |= old.as_ref() != Some(&new);
        self.values.insert(name.clone(), new);
    }

    /// Whether this field of a trigger's `NEW` or `OLD` still holds the row's key.
    pub fn holds_key(&self, row: &str, field: &str) -> bool {
        matches!(self.values.get(row).map(|row| row.clone().field(field)), Some(Value::Key(_, Tie::Row)))
    }
}
