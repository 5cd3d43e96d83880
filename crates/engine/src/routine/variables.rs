//! A routine's variables, and the nested scopes in which names find them.

use std::sync::Arc;

use super::postgres_error;
use super::value::{DataType, Value};
use shardwire_base::error::Result;
use shardwire_base::sqlstate;
use shardwire_catalog::Oid;
use shardwire_sql::plpgsql::{Cursor, VariableConflict};

#[derive(Default)]
pub struct Variables {
    pub slots: Vec<Variable>,
    /// Outermost first.
    pub scopes: Vec<Scope>,
    pub conflict: VariableConflict,
    /// That of the call's arguments, which a variable has unless it names another.
    pub collation: Option<String>,
    pub transition_tables: Vec<TransitionTable>,
}

pub struct Variable {
    pub name: String,
    /// What it was declared as. A `record` takes the type of its value.
    pub declared: DataType,
    pub value: Value,
    pub is_constant: bool,
    pub is_not_null: bool,
    /// The query that it was declared with, and how many scopes were open then.
    pub cursor: Option<(Arc<Cursor>, usize)>,
}

pub struct Scope {
    label: Option<String>,
    names: Vec<(String, usize)>,
    first_slot: usize,
}

pub struct TransitionTable {
    pub name: String,
    pub row_type: Oid,
    pub rows: Vec<String>,
}

impl Variables {
    pub fn new(label: &str) -> Self {
        let mut variables = Self::default();
        variables.open(Some(label));
        variables
    }

    pub fn open(&mut self, label: Option<&str>) {
        self.scopes.push(Scope { label: label.map(str::to_owned), names: Vec::new(), first_slot: self.slots.len() });
    }

    /// Closes scopes until this many are left.
    pub fn close_to(&mut self, depth: usize) {
        if let Some(scope) = self.scopes.get(depth) {
            self.slots.truncate(scope.first_slot);
        }
        self.scopes.truncate(depth);
    }

    /// Returns the new variable's slot.
    pub fn declare(&mut self, name: &str, value: Value) -> usize {
        let is_record = value.data_type.is_anonymous();
        let declared = if is_record { DataType::of(value.data_type.oid) } else { value.data_type.clone() };
        self.slots.push(Variable {
            name: name.to_owned(),
            declared,
            value,
            is_constant: false,
            is_not_null: false,
            cursor: None,
        });
        self.alias(name, self.slots.len() - 1);
        self.slots.len() - 1
    }

    pub fn alias(&mut self, name: &str, slot: usize) {
        self.scopes.last_mut().into_iter().for_each(|scope| scope.names.push((name.to_owned(), slot)));
    }

    /// The slot of the variable that a path starts with, and the names of fields that follow it.
    pub fn find<'p>(&self, path: &'p [String]) -> Option<(usize, &'p [String])> {
        let find_in = |scope: &Scope, path: &'p [String]| {
            let (name, fields) = path.split_first()?;
            let (_, slot) = scope.names.iter().rfind(|(own, _)| own == name)?;
            let declared = &self.slots.get(*slot)?.declared;
            (fields.is_empty() || declared.is_anonymous() || declared.fields.is_some()).then_some((*slot, fields))
        };
        self.scopes.iter().rev().find_map(|scope| {
            let labelled = path.split_first().filter(|(first, _)| scope.label.as_ref() == Some(first));
            find_in(scope, path).or_else(|| find_in(scope, labelled?.1))
        })
    }

    pub fn require<'p>(&self, path: &'p [String]) -> Result<(usize, &'p [String])> {
        let unknown =
            || postgres_error(sqlstate::SYNTAX_ERROR, format!("\"{}\" is not a known variable", path.join(".")));
        self.find(path).ok_or_else(unknown)
    }

    /// The value of a variable or of a field of one.
    pub fn get(&self, path: &[String]) -> Result<Value> {
        let (slot, fields) = self.require(path)?;
        let Variable { name, value, .. } = &self.slots[slot];
        let Some(field) = fields.first() else { return Ok(value.clone()) };
        value.field(field).ok_or_else(|| match (&value.data_type.fields, &value.text) {
            (None, None) => postgres_error(
                sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("record \"{name}\" is not assigned yet"),
            ),
            (None, Some(_)) => super::bound_sql::unknown_record(),
            _ => postgres_error(sqlstate::UNDEFINED_COLUMN, format!("record \"{name}\" has no field \"{field}\"")),
        })
    }
}
