//! The condition on a table's key that follows from those on other tables, so that only those rows are moved.

use super::Expr;
use super::build::Builder;
use crate::bind::{TableNote, Var};
use crate::footprint::Keys;
use crate::value::{Form, Source, Value};
use shardwire_base::placement::KeyType;
use shardwire_sql::quote;

impl Builder<'_, '_> {
    /// `None` if the table has a condition of its own on the key, or none follows.
    pub(super) fn key_filter(&self, note: &TableNote) -> Option<Expr> {
        let (&[(_, key)], None) = (&note.scans[..], &note.view) else { return None };
        let mut own = note.filters.iter().flat_map(|&span| self.notes.uses_in(span));
        if !note.vars.contains(&key) || own.any(|used| used.var == Some(key)) {
            return None;
        }
        let values = self.key_values(&self.graph.keys(key), key)?;
        Some(Expr::around(&["", &format!("= ANY ({values})")], &[key]))
    }

    /// An array with at least these keys.
    fn key_values(&self, keys: &Keys, key: Var) -> Option<String> {
        let key_type = self.graph.key_type(key)?;
        let (value, is_array) = match keys {
            Keys::All => return None,
            Keys::AllOf(conditions) => return conditions.iter().find_map(|keys| self.key_values(keys, key)),
            Keys::AnyOf(choices) => {
                let singles = choices.iter().map(|keys| match keys {
                    Keys::Value(value) if value.form == Form::Plain => self.key_value(value, key_type),
                    _ => None,
                });
                (singles.collect::<Option<Vec<_>>>()?.join(", "), false)
            }
            Keys::Value(value) => (self.key_value(value, key_type)?, value.form == Form::Array),
        };
        let element = match key_type {
            KeyType::Integer => "int8",
            KeyType::Text => "text",
            KeyType::Uuid => "uuid",
        };
        Some(format!("{}::pg_catalog.{element}[]", if is_array { value } else { format!("ARRAY[{value}]") }))
    }

    fn key_value(&self, value: &Value, key_type: KeyType) -> Option<String> {
        match (&value.source, value.form) {
            (Source::Constant(text), Form::Plain) if key_type.read_text(text).is_some() => {
                Some(quote::literal(str::from_utf8(text).ok()?))
            }
            (Source::Parameter(at), Form::Plain | Form::Array) => {
                let declared = value.form.key_type(*self.context.parameter_types.get(*at)?);
                (declared == Some(key_type)).then(|| format!("${}", at + 1))
            }
            _ => None,
        }
    }
}
