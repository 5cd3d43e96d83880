//! Fills a materialized view that reads a sharded table. The router runs its query, and the home shard stores the rows.

use super::nested;
use crate::Execution;
use crate::keys::calls::{call, json};
use crate::row_store::RowStore;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_catalog::{Catalog, Oid, Relation};
use shardwire_sql::quote;
use shardwire_txn::settings::{ROLE, SettingScope};
use shardwire_txn::transaction::Transaction;

const BATCH_BYTES: usize = 1 << 20;
const OWNER: &str = "SELECT pg_catalog.pg_has_role(relowner, 'USAGE'), pg_catalog.pg_get_userbyid(relowner), \
    CURRENT_USER, pg_catalog.current_setting('role') FROM pg_catalog.pg_class WHERE oid = $1::pg_catalog.oid";

/// Returns the number of rows.
pub async fn refresh(view: Oid, is_concurrent: bool, execution: &mut Execution<'_>) -> Result<usize> {
    let (catalog, home) = (execution.txn.catalog().clone(), ShardId::HOME);
    let view = catalog.relation_by_oid(view).ok_or_else(|| Error::internal("a materialized view is gone"))?;
    execution.txn.begin_implicit();
    execution.txn.join(&ShardSet::one(home), Access::Write).await?;
    let former_role = become_owner(view, &catalog, execution.txn).await?;
    call(execution.txn, home, "lock_view", &[&view.sql()]).await?;
    let mut rows = RowStore::new(execution.txn);
    nested::run_into(&catalog.materialized_rows(view), execution, Some(&mut rows)).await?;
    let txn = &mut *execution.txn;
    if let Some(role) = former_role {
        set_role(&role, txn).await?;
    }
    stage(&mut rows, txn).await?;
    let used_temporary = call(txn, home, "refresh_view", &[&view.sql(), &is_concurrent.to_string()]).await?.concat();
    txn.participant(home)?.unpreparable |= used_temporary.into_iter().flatten().any(|value| value == "t");
    Ok(rows.row_count())
}

/// Postgres runs the query as the view's owner. Returns the role to go back to, if that is another.
async fn become_owner(view: &Relation, catalog: &Catalog, txn: &mut Transaction) -> Result<Option<String>> {
    let row = txn.query(ShardId::HOME, OWNER, &[&view.oid.to_string()]).await?.rows.concat();
    let (owner, user, role) = match &row.into_iter().flatten().collect::<Vec<_>>()[..] {
        [owns, owner, user, role] if owns == "t" => (owner.clone(), user.clone(), role.clone()),
        _ => {
            let message = format!("must be owner of materialized view {}", view.name);
            return Err(Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, message));
        }
    };
    if owner == user {
        return Ok(None);
    }
    // Postgres keeps the owner's code from taking the client's rights, which `SET ROLE` does not.
    if catalog.materialized_query(view.oid).is_opaque
        || catalog.materialized_query(view.oid).behavior.effects.changes_settings()
    {
        return Err(Error::refused(
            format!("{view} reads a sharded table and may change settings, so only its owner can refresh it"),
            "Run SET ROLE to the owner first.",
        ));
    }
    set_role(&owner, txn).await.map(|()| Some(role))
}

async fn set_role(role: &str, txn: &mut Transaction) -> Result<()> {
    txn.set(&format!("SET LOCAL ROLE {}", quote::literal(role)), &[ROLE.into()], SettingScope::Local).await
}

async fn stage(rows: &mut RowStore, txn: &mut Transaction) -> Result<()> {
    rows.seal().await?;
    for number in 0_usize.. {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some(row) = rows.next().await?
        {
            bytes += row.len();
            batch.extend(backend::row_text(&row)?.into_iter().flatten());
        }
        if batch.is_empty() {
            break;
        }
        txn.cancel_handle().check()?;
        call(txn, ShardId::HOME, "stage_view_rows", &[&number.to_string(), &json(&batch)]).await?;
    }
    Ok(())
}
