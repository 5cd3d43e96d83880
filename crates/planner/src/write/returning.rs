//! The columns that the router adds to `RETURNING` for itself. They are binary, and follow the client's.
//!
//! Naming a column of the table there would take the `SELECT` privilege and bring in the `SELECT` policies. So values
//! travel in settings where they can: Postgres evaluates a row's `RETURNING` before it makes the next row.

use super::text;
use crate::key_column::KeyColumn;
use shardwire_sql::parse::Change;
use shardwire_sql::quote;

const POSITION: &str = "'shardwire.row'";
const NEW_KEY: &str = "'shardwire.new_key'";

#[derive(Clone, Debug, Default)]
pub struct Returning {
    /// The statement assigns this key, so each row returns it, to prove that the row still belongs where it is.
    pub checked_key: Option<KeyColumn>,
    /// The new key is read from a setting, and not from the row.
    pub(super) captures_key: bool,
    /// The table has a foreign key, which Postgres checks before it returns the rows.
    pub has_parents: bool,
    /// The target is a view that reads other sharded rows, as its `CHECK OPTION` does before the rows are returned.
    pub has_joined_check: bool,
    pub order: Order,
    /// Each row returns its `tableoid` and `ctid`, so that a later part of the statement can leave it alone.
    pub lists_rows: bool,
}

/// How a returned row is matched to the row that was sent, so that the client gets them in its own order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Each row that is sent returns one, or order does not matter.
    #[default]
    AsSent,
    /// Rows may be skipped, so each returns its position among its shard's, counted from 1.
    Marked,
}

impl Returning {
    pub fn hidden_columns(&self) -> usize {
        usize::from(self.checked_key.is_some())
            + usize::from(self.order == Order::Marked)
            + 2 * usize::from(self.lists_rows)
    }

    /// What to append to the statement.
    pub(super) fn sql(&self, change: &Change) -> String {
        let own = text::alias(change);
        let key = self.checked_key.as_ref().map(|key| match self.captures_key {
            true => format!("(pg_catalog.current_setting({NEW_KEY})::{}[])[1]", key.type_sql),
            false => format!("{own}.{}", quote::name(&key.name)),
        });
        let position = format!("pg_catalog.current_setting({POSITION})::pg_catalog.int8");
        let row_id = self.lists_rows.then(|| format!("{own}.tableoid::pg_catalog.int8, {own}.ctid"));
        appended(change, key.into_iter().chain((self.order == Order::Marked).then_some(position)).chain(row_id))
    }

    /// A value of a row as it is inserted. `position` is SQL for an integer.
    pub(super) fn marked(&self, value: &str, position: &str) -> String {
        match self.order {
            Order::AsSent => value.to_owned(),
            Order::Marked => format!(
                "CASE WHEN pg_catalog.set_config({POSITION}, {position}::pg_catalog.text, true) IS NOT NULL \
                 THEN {value} END"
            ),
        }
    }
}

/// The value that is assigned to a key. It is kept as an array, because a setting cannot be NULL.
pub(super) fn captured_key(key: &KeyColumn, value: &str) -> String {
    let of = &key.type_sql;
    format!("(pg_catalog.set_config({NEW_KEY}, ARRAY[({value})::{of}]::pg_catalog.text, true)::{of}[])[1]")
}

/// Extends the `RETURNING` clause of a change, or makes one.
pub(super) fn appended(change: &Change, items: impl IntoIterator<Item = String>) -> String {
    match text::list(items) {
        items if items.is_empty() => items,
        items if change.returning.is_empty() => format!(" RETURNING {items}"),
        items => format!(", {items}"),
    }
}
