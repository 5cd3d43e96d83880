//! A shard key that is an identity column. Postgres fills one in for any role that may insert, but the router needs
//! the key first, and `nextval` takes a privilege on the sequence. For a role without it, the router's own role draws.

use super::defaults::default_sql;
use shardwire_catalog::{Generated, Relation};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::quote;

#[derive(Debug)]
pub struct Identity {
    /// SQL that draws a key.
    pub default: String,
    /// The same, but NULL for a role that may insert into the table and may not use the sequence.
    pub if_allowed: String,
}

impl Identity {
    pub(super) fn of(table: &Relation) -> Option<Self> {
        let (_, key) = table.key()?;
        if !matches!(key.generated, Generated::IdentityAlways | Generated::IdentityByDefault) {
            return None;
        }
        // The catalog spells the default as `nextval('sequence'::regclass)`.
        let call = OwnedStatement::new(key.default.as_deref()?).ok()?;
        let (sequence, table, default) = (call.statement().spelling(2), quote::literal(&table.sql()), default_sql(key));
        let if_allowed = format!(
            "CASE WHEN pg_catalog.has_sequence_privilege({sequence}, 'USAGE, UPDATE') \
             OR NOT pg_catalog.has_any_column_privilege({table}, 'INSERT') THEN {default} END"
        );
        Some(Self { default, if_allowed })
    }
}
