//! An exchange whose rows Postgres might never have computed, as for a subquery under a `CASE` that is not taken.
//!
//! It runs under a savepoint. If it fails, the fragments that read it get a function in place of its rows, which raises
//! the error when they are read, as the subquery itself would have.

use super::run::Run;
use super::staging::Input;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::backend::Status;
use shardwire_cluster::connection::ReplyAction;
use shardwire_planner::read::Exchange;
use shardwire_txn::transaction::Transaction;

/// The classes of errors that are about the connection, the transaction, the server or the statement's text and rights.
/// They would be raised whichever rows are needed.
const IMMEDIATE_CLASSES: [&str; 13] = ["08", "0A", "25", "28", "3B", "40", "42", "53", "55", "57", "58", "72", "XX"];

impl Run<'_> {
    pub(super) async fn exchange_on_demand(&mut self, exchange: &Exchange, txn: &mut Transaction) -> Result<Input> {
        let shards = self.shards(&exchange.source, &txn.topology().map);
        txn.join(&shards, Access::Read).await?;
        for shard in shards.iter() {
            let connection = txn.connection(shard)?;
            if connection.status() == Status::Idle {
                connection.begin("BEGIN");
            }
            connection.run("SAVEPOINT shardwire_on_demand");
        }
        let error = match self.exchange(exchange, txn).await {
            Ok(input) => {
                for shard in shards.iter() {
                    txn.release_own_savepoint(shard, "shardwire_on_demand")?;
                }
                return Ok(input);
            }
            Err(error) if can_wait(&error) => error,
            Err(error) => return Err(error),
        };
        for shard in txn.held().iter() {
            let connection = txn.connection(shard)?;
            connection.settle().await.or_else(|other| if can_wait(&other) { Ok(()) } else { Err(other) })?;
            if shards.contains(shard) {
                connection.query("ROLLBACK TO shardwire_on_demand; RELEASE shardwire_on_demand", ReplyAction::Swallow);
                connection.settle().await?;
            } else if connection.status() == Status::Failed {
                return Err(error);
            }
        }
        Ok(Input { failure: Some(error), ..Input::default() })
    }
}

fn can_wait(error: &Error) -> bool {
    error.is_from_postgres() && !IMMEDIATE_CLASSES.iter().any(|class| error.code().starts_with(class))
}
