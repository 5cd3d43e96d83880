//! Calls the router's functions on a shard, in the client's transaction. Each takes the cluster's secret first.

use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Parameter;
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_txn::block::BlockState;
use shardwire_txn::transaction::{Transaction, Upcoming};

/// Otherwise a client could have the secret shown in the context of an error, or in a plan that is sent as a notice.
const HIDE_PARAMETERS: &str = "SELECT pg_catalog.set_config('log_parameter_max_length_on_error', '0', true), \
    pg_catalog.set_config('debug_print_plan', 'off', true)";

pub type TextRow = Vec<Option<String>>;

/// Joins the shard, and returns the parameters for a call there: the secret, then `values`.
pub async fn prepare(txn: &mut Transaction, shard: ShardId, values: &[&str]) -> Result<Vec<Parameter>> {
    let shards = ShardSet::one(shard);
    // A lone statement has read nothing that a later snapshot of this shard could contradict.
    if txn.block() == BlockState::Explicit && txn.keeps_snapshots() && txn.has_snapshots() {
        txn.use_shards(&shards, Upcoming::default()).await?;
    }
    txn.join(&shards, Access::Write).await?;
    txn.connection(shard)?.send_prepared(HIDE_PARAMETERS, &[], ReplyAction::Swallow);
    Ok([txn.topology().secret.expose()].iter().chain(values).map(Parameter::text).collect())
}

/// Returns the rows of `shardwire.function(secret, values..)`.
pub async fn call(txn: &mut Transaction, shard: ShardId, function: &str, values: &[&str]) -> Result<Vec<TextRow>> {
    let parameters = prepare(txn, shard, values).await?;
    let (sql, connection) = (sql(function, values.len()), txn.connection(shard)?);
    connection.send_repeated(&Request { parameters: &parameters, ..Request::new(&sql) }, 0, ReplyAction::Keep);
    Ok(connection.answer().await.map_err(without_origin)?.rows)
}

pub fn sql(function: &str, values: usize) -> String {
    let parameters: Vec<_> = (1..=values + 1).map(|number| format!("${number}")).collect();
    format!("SELECT * FROM shardwire.{function}({})", parameters.join(", "))
}

/// One of the functions that were made for a key.
#[derive(Clone, Copy)]
pub enum KeyFunction<'a> {
    /// It works on a unique index's claims, or on the referencing table of a foreign key.
    Apply(&'a str),
    /// It works on the referenced table.
    ParentApply(&'a str),
    /// It changes the referencing rows.
    Act(&'a str),
}

impl KeyFunction<'_> {
    pub fn name(self) -> String {
        let (id, suffix) = match self {
            Self::Apply(id) => (id, "apply"),
            Self::ParentApply(id) => (id, "parent_apply"),
            Self::Act(id) => (id, "act"),
        };
        shardwire_sql::quote::name(&format!("key_{id}_{suffix}"))
    }

    /// Runs one step on `shard`, for values that `source` has posted.
    pub async fn run(
        self,
        txn: &mut Transaction,
        (source, shard): (ShardId, ShardId),
        step: &str,
        entries: &[String],
    ) -> Result<Vec<Option<String>>> {
        let rows = call(txn, shard, &self.name(), &[step, &source.0.to_string(), &json(entries)]).await?;
        Ok(rows.into_iter().map(|mut row| row.pop().flatten()).collect())
    }

    /// Runs a step that returns some of its entries.
    pub async fn filter(
        self,
        txn: &mut Transaction,
        shard: ShardId,
        step: &str,
        entries: &[String],
    ) -> Result<Vec<String>> {
        if entries.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.run(txn, (shard, shard), step, entries).await?.into_iter().flatten().collect())
    }
}

pub fn json(entries: &[String]) -> String {
    serde_json::to_string(entries).unwrap_or_default()
}

/// Removes the fields that point into the router's own functions.
pub fn without_origin(error: Error) -> Error {
    [b'W', b'P', b'p', b'q'].into_iter().fold(error, Error::without_field)
}
