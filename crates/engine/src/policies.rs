//! Stages the rows that policies look up on the shards where a statement runs. `9_policies.sql` has what is called here.

use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;
use shardwire_cluster::connection::{Reply, Request};
use shardwire_txn::transaction::Transaction;

use crate::keys::calls::without_origin;

const APPLYING: &str = "SELECT nspname, relname, polname FROM pg_catalog.pg_policy \
    JOIN pg_catalog.pg_class c ON c.oid = polrelid JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace \
    WHERE pg_catalog.row_security_active(polrelid) AND EXISTS (SELECT FROM pg_catalog.unnest(polroles) role \
        WHERE CASE role WHEN 0 THEN true ELSE pg_catalog.pg_has_role(role, 'USAGE') END)";

/// The schema, table and name of each policy that applies to the client's role.
pub async fn applying(txn: &mut Transaction) -> Result<Vec<Vec<String>>> {
    let (_, replies) = txn.ask(|connection| connection.send(&Request::new(APPLYING))).await?;
    Ok(Reply::text_rows(&replies)?.into_iter().map(|row| row.into_iter().flatten().collect()).collect())
}

/// The look-ups that are staged for one statement.
#[derive(Default)]
pub struct Staged {
    shards: ShardSet,
    ids: Vec<String>,
}

impl Staged {
    /// `lookups` pairs each id with its rows.
    pub async fn new(
        lookups: Vec<(String, Vec<Option<String>>)>,
        shards: ShardSet,
        txn: &mut Transaction,
    ) -> Result<Self> {
        txn.join(&shards, Access::Read).await?;
        let (topology, mut ids) = (txn.topology().clone(), Vec::new());
        for (id, rows) in lookups {
            let rows = serde_json::Value::from(rows).to_string();
            for shard in shards.iter() {
                // Otherwise a client could have the secret shown in the context of a notice.
                txn.connection(shard)?.run("SET LOCAL log_parameter_max_length_on_error = 0");
                let values = [topology.secret.expose(), &id, &rows];
                txn.query(shard, "SELECT shardwire.stage_lookup($1, $2, $3)", &values).await.map_err(without_origin)?;
            }
            ids.push(id);
        }
        Ok(Self { shards, ids })
    }

    /// Keeps a later statement from judging by these rows.
    pub fn clear(self, txn: &mut Transaction) -> Result<()> {
        for (shard, id) in self.shards.iter().flat_map(|shard| self.ids.iter().map(move |id| (shard, id))) {
            txn.connection(shard)?.run(&format!("SET LOCAL shardwire.lookup_{id} = ''"));
        }
        Ok(())
    }
}
