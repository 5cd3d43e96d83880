//! The columns that the router adds to `RETURNING` for itself. They are binary, and follow the client's.

use super::text::{self, Parsed};
use crate::key_column::KeyColumn;
use shardwire_sql::parse::Change;
use shardwire_sql::quote;

/// Carries a row's position from where the row is made to its `RETURNING`, which Postgres evaluates before the next.
const POSITION: &str = "'shardwire.row'";

#[derive(Clone, Debug, Default)]
pub struct Returning {
    /// The statement assigns this key, so each row returns it, to prove that the row still belongs where it is.
    pub checked_key: Option<KeyColumn>,
    pub order: Order,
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
        usize::from(self.checked_key.is_some()) + usize::from(self.order == Order::Marked)
    }

    /// What to append to the statement.
    pub(super) fn sql(&self, change: &Change) -> String {
        let key = self.checked_key.as_ref().map(|key| format!("{}.{}", text::alias(change), quote::name(&key.name)));
        let position = format!("pg_catalog.current_setting({POSITION})::pg_catalog.int8");
        appended(change, key.into_iter().chain((self.order == Order::Marked).then_some(position)))
    }

    /// The key of a row as it is inserted. `position` is SQL for an integer.
    pub(super) fn marked(&self, key: &KeyColumn, value: &str, position: &str) -> String {
        match self.order {
            Order::AsSent => value.to_owned(),
            Order::Marked => format!(
                "CASE WHEN pg_catalog.set_config({POSITION}, {position}::pg_catalog.text, true) IS NOT NULL \
                 THEN ({value})::{} END",
                key.type_sql
            ),
        }
    }

    pub(super) fn statement(&self, parsed: &Parsed, change: &Change) -> String {
        format!("{}{}", parsed.sql(), self.sql(change))
    }
}

/// Extends the `RETURNING` clause of a change, or makes one.
pub(super) fn appended(change: &Change, items: impl IntoIterator<Item = String>) -> String {
    match text::list(items) {
        items if items.is_empty() => items,
        items if change.returning.is_empty() => format!(" RETURNING {items}"),
        items => format!(", {items}"),
    }
}
