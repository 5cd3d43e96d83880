//! An identity column whose values the router needs before the rows are stored. Postgres fills one in for any role that
//! may insert, but `nextval` takes a privilege on the sequence. For a role without it, another role draws.

use super::defaults::default_sql;
use shardwire_catalog::{Generated, Relation, TableColumn};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::quote;

#[derive(Debug)]
pub struct Identity {
    /// SQL that draws a value.
    pub default: String,
    /// The same, but NULL for a role that may insert into the table and may not use the sequence.
    pub if_allowed: String,
    /// A literal with the sequence's name.
    sequence: String,
}

impl Identity {
    pub(super) fn of(target: &Relation, column: &TableColumn) -> Option<Self> {
        if !matches!(column.generated, Generated::IdentityAlways | Generated::IdentityByDefault) {
            return None;
        }
        // The catalog spells the default as `nextval('sequence'::regclass)`. A view may have given it another.
        let call = OwnedStatement::new(column.default.as_deref()?).ok()?;
        let (call, table, default) = (call.statement(), quote::literal(&target.sql()), default_sql(column));
        let sequence = call.is_word(0, "nextval").then(|| call.spelling(2).to_owned())?;
        let if_allowed = format!(
            "CASE WHEN pg_catalog.has_sequence_privilege({sequence}, 'USAGE, UPDATE') \
             OR NOT pg_catalog.has_any_column_privilege({table}, 'INSERT') THEN {default} END"
        );
        Some(Self { default, if_allowed, sequence })
    }

    /// A query that draws as the sequence's owner, and then takes up the client's role again. It gives no rows if the
    /// session may not become that owner.
    pub fn as_owner(&self, count: usize) -> String {
        let Self { default, sequence, .. } = self;
        format!(
            "WITH roles AS MATERIALIZED (\
               SELECT pg_catalog.current_setting('role') AS own, pg_catalog.pg_get_userbyid(relowner) AS owner \
               FROM pg_catalog.pg_class WHERE oid = {sequence}::pg_catalog.regclass \
               AND pg_catalog.pg_has_role(session_user, relowner, CASE \
                 WHEN pg_catalog.current_setting('server_version_num')::pg_catalog.int4 < 160000 THEN 'MEMBER' \
                 ELSE 'SET' END)\
             ), drawn AS MATERIALIZED (\
               SELECT own, CASE WHEN pg_catalog.set_config('role', owner, true) IS NOT NULL \
                 THEN ARRAY(SELECT {default} FROM pg_catalog.generate_series(1, {count})) END AS numbers FROM roles\
             ) SELECT pg_catalog.unnest(numbers) FROM drawn WHERE pg_catalog.set_config('role', own, true) IS NOT NULL"
        )
    }
}
