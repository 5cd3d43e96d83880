//! The SQL that asks a shard whether row security applies to a role. Each expression is NULL if it cannot tell.
//!
//! Roles belong to a server and change without notice, so the catalog holds nothing about them. Postgres applies the
//! policies as they are now, while a query in `REPEATABLE READ` may see older rows of its catalogs.

use shardwire_catalog::{Policy, Relation, RelationKind};
use shardwire_sql::quote;

const SEES_LATEST: &str = "pg_catalog.current_setting('transaction_isolation') LIKE 'read%'";

/// Whether the table's policies are skipped. `view` is the one whose definition names the table.
pub fn is_exempt(table: &Relation, view: Option<&Relation>) -> String {
    let table = oid(table, view);
    match owner(view) {
        None => format!("NOT pg_catalog.row_security_active({table})"),
        Some(owner) => format!(
            "(SELECT r.rolsuper OR r.rolbypassrls OR NOT t.relrowsecurity \
             OR NOT t.relforcerowsecurity AND pg_catalog.pg_has_role(r.oid, t.relowner, 'USAGE') \
             FROM pg_catalog.pg_roles r, pg_catalog.pg_class t WHERE r.oid = {owner} AND t.oid = {table} AND {SEES_LATEST})"
        ),
    }
}

/// Whether the role has the privileges of one that the policy names.
pub fn applies(table: &Relation, view: Option<&Relation>, policy: &Policy) -> String {
    format!(
        "(SELECT pg_catalog.bool_or(r = 0 OR pg_catalog.pg_has_role({}, r, 'USAGE')) \
         FROM pg_catalog.pg_policy p, pg_catalog.unnest(p.polroles) r \
         WHERE p.polrelid = {} AND p.polname = {} AND (p.xmax = 0 OR {SEES_LATEST}))",
        owner(view).unwrap_or_else(|| "CURRENT_USER".into()),
        oid(table, view),
        quote::literal(&policy.name),
    )
}

/// The OID of the view's owner, if its tables are read as that role.
fn owner(view: Option<&Relation>) -> Option<String> {
    let view = view.filter(|view| matches!(view.kind, RelationKind::View { security_invoker: false, .. }))?;
    Some(class_column("relowner", view))
}

/// A role that uses a view may lack the right to look up names in the schema of its table.
fn oid(table: &Relation, view: Option<&Relation>) -> String {
    match view {
        None => format!("pg_catalog.to_regclass({})", quote::literal(&table.sql())),
        Some(_) => class_column("oid", table),
    }
}

fn class_column(column: &str, relation: &Relation) -> String {
    format!(
        "(SELECT c.{column} FROM pg_catalog.pg_class c \
         WHERE c.relname = {} AND c.relnamespace = pg_catalog.to_regnamespace({}))",
        quote::literal(&relation.name),
        quote::literal(&quote::name(&relation.schema)),
    )
}
